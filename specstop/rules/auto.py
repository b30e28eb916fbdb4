"""The default: the training loss first, then the spectrum unless the record objects."""

from dataclasses import replace

from specstop.rules.loss import Loss
from specstop.rules.past import Past
from specstop.rules.rule import Plan, Rule
from specstop.rules.verdict import Figure, Status, Verdict
from specstop.rules.window import Window

DECAYING, LEARNING = 0.02, 0.01


class Auto(Rule):
    name = "auto"
    works_without_weights = True

    def why_idle(self, plan: Plan) -> str | None:
        loss, window = Loss().why_idle(plan), Window().why_idle(plan)
        return loss and window and f"{loss}. And {window}"

    def may_keep(self, past: Past) -> list[float]:
        has_tail = past.phases.second is not None and past.phases.reshaped
        return Loss().may_keep(past) + (Window().may_keep(past) if has_tail else [])

    def decide(self, past: Past) -> Verdict:
        loss = Loss().decide(past)
        if loss.should_stop or not past.points:
            return loss
        window = Window().decide(past)
        if not past.curve.times:
            return window
        keep = past.curve.best_time
        if window.should_stop:
            if not (objection := _objection(past)):
                return window
            reason, figure = objection
            plateau = "The spectrum has saturated, which alone would be a stop."
            cautions = (plateau, *loss.cautions)
            verdict = past.verdict(Status.CONTINUE, "still_learning", reason)
            return replace(past.keeping(verdict, keep), cautions=cautions, figure=figure)
        if loss.status is Status.INCONCLUSIVE and window.status is Status.CONTINUE:
            return replace(past.keeping(window, keep), window=None, cautions=loss.cautions)
        return loss


def _objection(past: Past) -> tuple[str, Figure] | None:
    decay, fall = past.curve.decay, past.curve.fall
    if decay is not None and decay > DECAYING:
        figure = Figure("lr_decay", decay, DECAYING)
        return (
            f"The learning rate is still decaying, by {figure} over the last half of the run.",
            figure,
        )
    if fall is not None and fall > LEARNING:
        figure = Figure("loss_fall", fall, LEARNING)
        return (
            f"The training loss is still falling, by {figure} in the last quarter of the run.",
            figure,
        )
    return None
