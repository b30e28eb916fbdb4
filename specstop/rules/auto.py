"""The default rule, which follows the best evidence that a run has.

A validation metric comes first. Without one, a lost run and the spectrum's plateau end a job. The
sign of memorising does so only where the data is known to be shuffled.
"""

from dataclasses import replace

from specstop.rules import stalling
from specstop.rules.loss import LossRule
from specstop.rules.rule import LATEST, Decision, Plan, Rule
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Measurement, Status
from specstop.rules.window import WindowRule
from specstop.run.metric import Metric
from specstop.run.run import Needs

DECAYING = 0.02  # of the learning rate, over the last half of the run
LEARNING = 0.01  # of the training loss, from the run's third quarter to its fourth
STALLED = "validation_stalled"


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
        if plan.evaluations > stalling.WORSE_FOR and plan.checks > 1:
            return None
        loss, window = self._loss.why_idle(plan), self._window.why_idle(plan)
        if not (loss or plan.shuffled):
            loss = "the loader does not show that each epoch is a fresh shuffle of the same data"
        few = f"validation needs more than {stalling.WORSE_FOR} evaluations"
        return loss and window and f"{few}; {loss}; and {window}"

    def may_keep(self) -> list[float]:
        phases = self._window.phases
        has_tail = phases.second is not None and phases.reshaped
        return self._loss.may_keep() + (self._window.may_keep() if has_tail else [])

    def withdraws(self, stop: Decision) -> bool:
        metric = self.timeline.whole_metric
        if stop.code != STALLED or not metric or stop.keep is None:
            return False
        return bool(metric.times[metric.best] > stop.keep)

    def decide(self) -> Decision:
        metric = self.timeline.metric
        if lost := self._lost(metric):
            return replace(lost, by_validation=True, rule=LossRule.name)
        blind = self._without_validation()
        if metric is None or len(metric.times) < 2:
            return replace(blind, by_validation=blind.stops)
        return self._by_validation(metric, blind)

    def _lost(self, metric: Metric | None) -> Decision | None:
        if not (found := self._loss.lost):
            return self.weights_not_finite()
        # An evaluation from before a divergence says nothing about it.
        if metric and metric.times[-1] >= found.time and stalling.improvement(metric):
            return self.weights_not_finite()
        lost, sign = self._loss.dated(found), self._loss.sign
        return replace(lost, keep=min(sign.time, lost.not_after)) if sign else lost

    def _by_validation(self, metric: Metric, blind: Decision) -> Decision:
        clock, gain = self.timeline.clock, stalling.improvement(metric)
        warned, since = blind.stops or bool(self._loss.sign), len(metric.times) - 1 - metric.best
        reason = stalling.stalled(metric, clock)
        enough = 1 if blind.stops else stalling.STOOD_WITH_SIGN
        if not reason and warned and not gain and since >= enough:
            reason = f"{stalling.standing(metric, clock)} {blind.reason}"
        if reason:
            best = float(metric.times[metric.best])
            return Decision(Status.STOP, STALLED, reason, keep=best, by_validation=True)
        reason = stalling.standing(metric, clock)
        if gain:
            reason = f"{metric.name} is still improving: in the latest evaluations, by {gain}."
        elif since:
            reason += " It has not clearly stalled or worsened."
        return Decision(
            Status.CONTINUE,
            "validation_improving",
            reason,
            keep=LATEST,
            cautions=(blind.reason,) if warned else blind.cautions,
            figure=gain,
            by_validation=True,
        )

    def _without_validation(self) -> Decision:
        sign, shuffled = self._loss.sign, self.timeline.run.record.shuffled
        if sign and shuffled:
            return replace(self._loss.dated(sign), rule=LossRule.name)
        loss = _unconfirmed(sign.decision) if sign else self._loss.without_finding()
        loss = replace(loss, rule=LossRule.name)
        if not self.timeline.spectra:
            return loss
        window = replace(self._window.decide(), rule=WindowRule.name)
        if not self.timeline.curve.count:
            has_log = self.timeline.run.record.source
            return replace(window, advice=loss.advice) if has_log and window.advice else window
        objection = self._still_learning()
        if window.stops and not objection:
            if sign:
                return replace(
                    loss,
                    status=Status.STOP,
                    code=window.code,
                    reason=window.reason,
                    figure=window.figure,
                    cautions=(loss.reason,),
                    advice="",
                    label="",
                )
            return window
        if sign:
            return loss
        if window.stops and objection:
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


def _unconfirmed(sign: Decision) -> Decision:
    reason = (
        f"The training loss drops {sign.figure} each time an epoch begins, as it does when a model "
        "memorises. A log cannot prove that."
    )
    advice = (
        "If each epoch is a fresh shuffle of the same data, --rule loss stops on this sign. "
        "To measure, pass --eval-data FILE or --score COMMAND."
    )
    return replace(
        sign, status=Status.INCONCLUSIVE, reason=reason, advice=advice, label="likely overfitting"
    )


RULE = AutoRule
