"""The default: the training loss first, then the spectrum unless the record objects."""

from dataclasses import replace

from specstop.rules.loss import Loss
from specstop.rules.rule import Plan, Rule
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Measurement, Status, Verdict
from specstop.rules.window import Window

DECAYING, LEARNING = 0.02, 0.01


class Auto(Rule):
    name = "auto"
    works_without_weights = True

    def why_idle(self, plan: Plan) -> str | None:
        loss, window = Loss().why_idle(plan), Window().why_idle(plan)
        return loss and window and f"{loss}. And {window}"

    def may_keep(self, timeline: Timeline) -> list[float]:
        has_tail = timeline.phases.second is not None and timeline.phases.reshaped
        return Loss().may_keep(timeline) + (Window().may_keep(timeline) if has_tail else [])

    def decide(self, timeline: Timeline) -> Verdict:
        loss = Loss().decide(timeline)
        if loss.should_stop or not timeline.checkpoints:
            return loss
        window = Window().decide(timeline)
        if not timeline.curve.times:
            return window
        keep = timeline.curve.best_time
        if window.should_stop:
            if not (objection := _objection(timeline)):
                return window
            reason, figure = objection
            plateau = "The spectrum has saturated, which alone would be a stop."
            cautions = (plateau, *loss.cautions)
            verdict = timeline.verdict(Status.CONTINUE, "still_learning", reason)
            return replace(timeline.keeping(verdict, keep), cautions=cautions, figure=figure)
        if loss.status is Status.INCONCLUSIVE and window.status is Status.CONTINUE:
            return replace(timeline.keeping(window, keep), window=None, cautions=loss.cautions)
        return loss


def _objection(timeline: Timeline) -> tuple[str, Measurement] | None:
    decay, fall = timeline.curve.decay, timeline.curve.fall
    if decay is not None and decay > DECAYING:
        figure = Measurement("lr_decay", decay, DECAYING)
        return (
            f"The learning rate is still decaying, by {figure} over the last half of the run.",
            figure,
        )
    if fall is not None and fall > LEARNING:
        figure = Measurement("loss_fall", fall, LEARNING)
        return (
            f"The training loss is still falling, by {figure} in the last quarter of the run.",
            figure,
        )
    return None
