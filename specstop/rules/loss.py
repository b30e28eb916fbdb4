"""Stop when the training loss shows memorising, or that the run is lost."""

import math
from dataclasses import replace
from statistics import median

from specstop.rules.look_alikes import EXPLANATIONS
from specstop.rules.loss_curve import SMOOTHED
from specstop.rules.memorising import FIRST_TEST, LEAST_DROP, MemorisingTest, MemorisingTests
from specstop.rules.rule import LATEST, Decision, Plan, Rule
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Measurement, Status
from specstop.run.run import Needs

BLOWN_UP = 10.0  # times the loss at the start
RISEN = 1.15  # times the lowest loss
FALLEN = 0.9  # times the loss at the start
GROWN = 1.5  # times the loss at the start, which it never fell from
NEAR_ZERO = 0.02  # times the loss at the start
USE_VALIDATION = "Decide by a validation metric, with --rule validation."


class LossRule(Rule):
    name = "loss"
    needs = Needs()
    evidence = "Training loss"

    def __init__(self, timeline: Timeline) -> None:
        super().__init__(timeline)
        self._curve = timeline.curve
        self._tests = MemorisingTests(self._curve)
        self._stop: Decision | None = None
        self.stopped_at = math.inf  # the time at which the loss first called for a stop

    @property
    def tests(self) -> list[MemorisingTest]:
        return self._tests.made

    @property
    def urgent(self) -> bool:
        return self._stop is not None

    def on_loss(self) -> None:
        if len(self._curve.times) >= SMOOTHED and not self._not_a_fit():
            self._tests.update()
        if not self._stop and (stop := self._diverged() or self._memorising()):
            self._stop, self.stopped_at = stop, self._curve.now

    def why_idle(self, plan: Plan) -> str | None:
        if plan.epochs <= FIRST_TEST:
            return "memorising shows only after two epochs"
        if plan.checks < 2:
            return f"there is no check before the end; set a lower {plan.checks_setting}"
        if plan.losses < 2 * plan.epochs < math.inf or plan.losses < 8:
            return f"the loss must be logged ten times an epoch; set a lower {plan.losses_setting}"
        return None

    def may_keep(self) -> list[float]:
        curve = self._curve
        if self._stop or not curve.times:
            return [self._stop.keep] if self._stop and self._stop.keep is not None else []
        times = [curve.lowest_at, curve.last_value_at]
        if (done := curve.epochs[-1]) >= 1:
            times += [curve.time_of(epoch) for epoch in _keepable(done)]
        return times

    def decide(self) -> Decision:
        return self._latched_stop() or self.weights_not_finite() or self._no_stop()

    def _latched_stop(self) -> Decision | None:
        seen = self.timeline.saves
        if self._stop and seen and seen[0].time > 1.5 * self.stopped_at:
            # The checkpoints of that time are gone, so the loss alone dates the stop.
            return replace(
                self._stop, known_at=self.timeline.clock.position(self.stopped_at, up=True)
            )
        return self._stop

    def _memorising(self) -> Decision | None:
        if not (self.tests and (test := self.tests[-1]).positive):
            return None
        reason = (
            f"The model is memorising its data: by epoch {test.passes:g}, the training loss drops "
            f"{test.figure} each time an epoch begins."
        )
        keep = self._curve.time_of(epoch_to_keep(test.passes))
        end = self._curve.time_of(math.ceil(test.passes) - 1)
        return Decision(Status.STOP, "memorising", reason, "", keep, end, figure=test.figure)

    def _diverged(self) -> Decision | None:
        curve = self._curve
        if not curve.losses:
            return None
        sudden = not (curve.had_zero or curve.negative)
        sudden = sudden and curve.losses[-1] > NEAR_ZERO * curve.losses[0]
        if curve.long_gap == "nan" or (curve.long_gap and sudden):
            what = "NaN or infinite" if curve.long_gap == "nan" else "0, as the Trainer logs NaN"
            reason, last = f"The training has diverged: its loss stays {what}.", curve.last_value_at
            return Decision(Status.STOP, "diverged", reason, keep=last, not_after=last)
        if curve.negative or not curve.lowest < FALLEN * curve.first:
            return None
        rise, half = min(curve.recent) / max(curve.first, curve.losses[0]), len(curve.recent) // 2
        if rise <= BLOWN_UP or median(curve.recent[half:]) < FALLEN * median(curve.recent[:half]):
            return None
        figure, best = Measurement("loss_rise", rise, BLOWN_UP), curve.lowest_at
        reason = f"The training has diverged: its loss stays at {figure} times its start."
        return Decision(Status.STOP, "diverged", reason, "", best, best, figure=figure)

    def _not_a_fit(self) -> tuple[str, str] | None:
        """The code and the reason, if the loss does not measure how well the model fits."""
        curve = self._curve
        if curve.negative:
            return "loss_negative", "The training loss goes below 0"
        if not curve.times:
            return "loss_not_a_fit", "The training loss is always 0 or NaN"
        if curve.lowest >= FALLEN * curve.first and curve.level > GROWN * curve.first:
            return "loss_not_a_fit", "The training loss has grown from its start"
        return None

    def _no_stop(self) -> Decision:
        curve = self._curve
        if not curve.count:
            reason = "There is no record of the training loss."
            advice = "Pass the trainer's log with --metrics FILE."
            return Decision(Status.INCONCLUSIVE, "no_training_record", reason, advice)
        if odd := self._not_a_fit():
            reason = f"{odd[1]}, as it may in RL or a GAN. Such a loss gives no verdict."
            return Decision(Status.INCONCLUSIVE, odd[0], reason, USE_VALIDATION)
        decision = self._tested() if self.tests and not self._tests.too_coarse else self._untested()
        if curve.level > RISEN * curve.lowest + curve.first / 20:
            rise = (
                f"The training loss is {curve.level / curve.lowest - 1:.0%} above its lowest, near "
                f"{self.timeline.clock.label(curve.lowest_at)}. If no change of the data or the "
                "settings explains that, a checkpoint from there may be better."
            )
            return replace(decision, cautions=(*decision.cautions, rise))
        return decision

    def _tested(self) -> Decision:
        test, cautions = self.tests[-1], []
        drops = f"drops {test.figure} where an epoch begins" if test.step >= 5e-4 else None
        reason = f"No clear memorising: the training loss {drops or 'has no drop at a new epoch'}."
        if test.look_alike:
            reason = f"The training loss {drops}, but {EXPLANATIONS[test.look_alike]}."
        elif earlier := next((t.look_alike for t in self.tests[::-1] if t.look_alike), None):
            cautions.append(f"It dropped more in earlier epochs, but {EXPLANATIONS[earlier]}.")
        elif test.step > max(LEAST_DROP, 2 * test.error):
            cautions.append(
                "The model may be starting to memorise; the sign is too weak to act on."
            )
        decision = Decision(Status.CONTINUE, "not_memorising", reason, keep=LATEST)
        return replace(decision, cautions=tuple(cautions), figure=test.figure)

    def _untested(self) -> Decision:
        fall, epochs = self._curve.fall, self._curve.epochs[-1]
        status, keep = Status.INCONCLUSIVE, None
        if math.isnan(epochs):
            code, advice = "passes_unknown", "Log the epoch too, or pass --steps-per-epoch N."
            reason = "The training loss has no epochs, so memorising cannot be seen."
        elif epochs >= FIRST_TEST:
            code, advice = "too_few_entries", "Log the training loss ten times an epoch."
            reason = "The training loss is logged too seldom within an epoch to show memorising."
        else:
            code, advice = "too_few_passes", "Decide by a validation metric, or train for longer."
            reason = "Memorising shows only after two epochs."
            if epochs <= 1:
                reason = "In one epoch nothing is seen twice, so nothing is memorised."
            if fall and fall > 0:
                status, keep = Status.CONTINUE, LATEST
        if fall is not None and abs(fall) >= 5e-4:
            reason += f" Of late the loss has {'fallen' if fall > 0 else 'risen'} {abs(fall):.1%}."
        return Decision(status, code, reason, advice, keep)


def epoch_to_keep(shown_at: float) -> int:
    """The last epoch before the two that showed the drop. Stopping after one is too soon."""
    return max(2, math.ceil(shown_at) - 2)


def _keepable(done: float) -> range:
    """The epochs so far that a later stop for memorising may keep."""
    return range(min(epoch_to_keep(max(done, FIRST_TEST)), math.floor(done)), math.floor(done) + 1)


RULE = LossRule
