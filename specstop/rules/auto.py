"""The default rule: the training loss first, then the spectrum unless the loss objects.

A validation metric picks the checkpoint, and holds a stop back while it clearly improves.
"""

from dataclasses import replace

from specstop.rules.loss import LossRule
from specstop.rules.rule import LATEST, Decision, Plan, Rule
from specstop.rules.timeline import Timeline
from specstop.rules.validation import improvement, worsening
from specstop.rules.verdict import Measurement, Status
from specstop.rules.window import WindowRule
from specstop.run.run import Needs

DECAYING = 0.02  # of the learning rate, over the last half of the run
LEARNING = 0.01  # of the training loss, from the run's third quarter to its fourth


class AutoRule(Rule):
    name = "auto"
    uses = ("loss", "window")
    needs = Needs(reads_weights=True, reads_validation=True)

    def __init__(self, timeline: Timeline, loss: LossRule, window: WindowRule) -> None:
        super().__init__(timeline)
        self._loss, self._window = loss, window

    @property
    def urgent(self) -> bool:
        return self._loss.urgent and self.decide().stops

    def why_idle(self, plan: Plan) -> str | None:
        loss, window = self._loss.why_idle(plan), self._window.why_idle(plan)
        return loss and window and f"{loss}. And {window}"

    def may_keep(self) -> list[float]:
        phases = self._window.phases
        has_tail = phases.second is not None and phases.reshaped
        return self._loss.may_keep() + (self._window.may_keep() if has_tail else [])

    def decide(self) -> Decision:
        decision = self._without_validation()
        if (metric := self.timeline.metric) is None:
            return replace(decision, by_validation=decision.stops)
        if not decision.stops:
            cautions = decision.cautions + worsening(metric, self.timeline)
            return replace(decision, by_validation=True, cautions=cautions)
        # An evaluation from before a divergence says nothing about it.
        stale = decision.code == "diverged" and (
            self.timeline.not_finite or metric.times[-1] < self._loss.stopped_at
        )
        if stale or not (gain := improvement(metric)):
            return replace(decision, by_validation=True)
        return Decision(
            Status.CONTINUE,
            "validation_improving",
            f"{metric.name} is still improving: in the latest evaluations, by {gain}.",
            keep=LATEST,
            cautions=(f"Without that, this would be a stop. {decision.reason}",),
            figure=gain,
            by_validation=True,
        )

    def _without_validation(self) -> Decision:
        loss = replace(self._loss.decide(), rule=LossRule.name)
        if loss.stops or not self.timeline.spectra:
            return loss
        window = replace(self._window.decide(), rule=WindowRule.name)
        if not self.timeline.curve.count:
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


RULE = AutoRule
