"""The default rule: the training loss first, then the spectrum unless the loss objects."""

from dataclasses import replace

from specstop.rules.loss import Loss
from specstop.rules.rule import LATEST, Decision, Plan, Rule
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Measurement, Status
from specstop.rules.window import Window

DECAYING = 0.02  # of the learning rate, over the last half of the run
LEARNING = 0.01  # of the training loss, from the run's third quarter to its fourth


class Auto(Rule):
    name = "auto"
    uses = ("loss", "window")
    works_without_weights = True

    def __init__(self, timeline: Timeline, loss: Loss, window: Window) -> None:
        super().__init__(timeline)
        self._loss, self._window = loss, window

    @property
    def urgent(self) -> bool:
        return self._loss.urgent

    def why_idle(self, plan: Plan) -> str | None:
        loss, window = self._loss.why_idle(plan), self._window.why_idle(plan)
        return loss and window and f"{loss}. And {window}"

    def may_keep(self) -> list[float]:
        phases = self._window.phases
        has_tail = phases.second is not None and phases.reshaped
        return self._loss.may_keep() + (self._window.may_keep() if has_tail else [])

    def decide(self) -> Decision:
        loss, curve = self._loss.decide(), self.timeline.curve
        if loss.stops or not self.timeline.checkpoints:
            return loss
        window = self._window.decide()
        if not curve.times:
            return window
        if window.stops:
            if not (objection := self._still_learning()):
                return window
            plateau = "The spectrum has saturated, which alone would be a stop."
            return replace(objection, keep=LATEST, cautions=(plateau, *loss.cautions))
        if loss.status is Status.INCONCLUSIVE and window.status is Status.CONTINUE:
            return replace(window, keep=LATEST, window=None, cautions=loss.cautions)
        return loss

    def _still_learning(self) -> Decision | None:
        decay, fall = self.timeline.curve.decay, self.timeline.curve.fall
        if decay is not None and decay > DECAYING:
            figure = Measurement("lr_decay", decay, DECAYING)
            reason = f"The learning rate is still decaying: over the last half, by {figure}."
        elif fall is not None and fall > LEARNING:
            figure = Measurement("loss_fall", fall, LEARNING)
            reason = f"The training loss is still falling: over the last quarter, by {figure}."
        else:
            return None
        return Decision(Status.CONTINUE, "still_learning", reason, figure=figure)


RULE = Auto
