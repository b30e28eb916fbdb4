"""Stop when the training loss shows memorising, or has diverged."""

import math
from dataclasses import replace

from specstop.rules.loss_curve import (
    DIVERGED,
    FIRST_LOOK,
    LEAST_STEP,
    LossCurve,
    MemorisingTest,
    Sign,
)
from specstop.rules.rule import Decision, Plan, Rule
from specstop.rules.verdict import Measurement, Status

ADVICE = {
    "too_few_entries": "Log the training loss ten times an epoch, or decide by validation loss.",
    "passes_unknown": "Log the epoch beside the loss, or pass --steps-per-epoch N.",
    "too_few_passes": "Scan again later, or decide by validation loss.",
    "loss_negative": "Decide by validation loss.",
}


class Loss(Rule):
    name = "loss"
    works_without_weights = True
    reads_weights = False

    @property
    def tests(self) -> list[MemorisingTest]:
        return self.timeline.curve.looks

    @property
    def urgent(self) -> bool:
        return self.timeline.curve.sign is not None

    def why_idle(self, plan: Plan) -> str | None:
        if plan.epochs <= FIRST_LOOK:
            return "memorising shows only after two epochs"
        if plan.checks < 2:
            return f"there is no check before the end; set a lower {plan.checks_setting}"
        if plan.losses < 2 * plan.epochs < math.inf or plan.losses < 8:
            return f"the loss must be logged ten times an epoch; set a lower {plan.losses_setting}"
        return None

    def may_keep(self) -> list[float]:
        curve = self.timeline.curve
        times = [curve.lowest_at, curve.now]
        if curve.passes and curve.passes[-1] >= 1:
            times.append(curve.time_of(curve.passes[-1] // 1))
        return times

    def decide(self) -> Decision:
        curve = self.timeline.curve
        if curve.sign:
            return self._stop(curve.sign)
        if lost := self.weights_not_finite():
            return lost
        if not curve.times:
            reason = "There is no record of the training loss."
            advice = "Pass the trainer's log with --metrics FILE."
            return Decision(Status.INCONCLUSIVE, "no_training_record", reason, advice)
        look = curve.looks[-1] if curve.looks and not curve.coarse else None
        if look:
            status, code = Status.CONTINUE, "not_memorising"
            reason = f"No clear memorising: at a new pass the loss drops {look.figure}."
        else:
            status, code, reason = _cannot_see(curve)
        cautions = []
        if look and look.step > max(LEAST_STEP, 2 * look.error):
            cautions.append(
                "The model may be starting to memorise, but the sign is too weak to act on."
            )
        if curve.has_risen:
            cautions.append(
                f"The training loss is {curve.level / curve.lowest - 1:.0%} above its lowest."
            )
        keep = curve.best_time if curve.has_risen or status is Status.CONTINUE else None
        figure = look.figure if look else None
        advice = ADVICE.get(code, "")
        return Decision(status, code, reason, advice, keep, cautions=(*cautions,), figure=figure)

    def _stop(self, sign: Sign) -> Decision:
        timeline, figure = self.timeline, None
        if sign.look:
            figure = sign.look.figure
            reason = (
                f"The model is memorising: by pass {sign.look.passes:g}, its training loss drops "
                f"{figure} where a new pass begins."
            )
        elif sign.rise:
            figure = Measurement("loss_rise", sign.rise, DIVERGED)
            reason = f"The training has diverged: its loss has risen by a factor of {figure}."
        else:
            reason = "The training has diverged: its loss is NaN, infinite or suddenly 0."
        end = math.inf if sign.look else sign.keep
        stop = Decision(Status.STOP, sign.code, reason, "", sign.keep, end, figure=figure)
        if timeline.checkpoints and timeline.checkpoints[0].time > 1.5 * sign.time:
            late = (
                f"The loss pointed at {timeline.label(sign.keep)}, long before the first "
                "checkpoint that is left."
            )
            return replace(stop, known_at=timeline.position(sign.time, up=True), cautions=(late,))
        return stop


def _cannot_see(curve: LossCurve) -> tuple[Status, str, str]:
    """Why memorising cannot be tested, and what the loss says all the same."""
    fall, passes = curve.fall, curve.passes[-1]
    trend = ""
    if fall is not None:
        trend = f" Of late it has {'fallen' if fall > 0 else 'risen'} by {abs(fall):.1%}."
    if curve.negative:
        return (
            Status.INCONCLUSIVE,
            "loss_negative",
            "The training loss goes below 0, so its ratios mean nothing.",
        )
    if math.isnan(passes):
        reason = "The training loss has no epochs, so memorising cannot be seen."
        return Status.INCONCLUSIVE, "passes_unknown", reason + trend
    if passes < FIRST_LOOK:
        reason = "Memorising shows only after two passes."
        if passes <= 1:
            reason = (
                "In a single pass nothing is seen twice, so the training loss is a held-out loss."
            )
        status = Status.CONTINUE if fall and fall > 0 else Status.INCONCLUSIVE
        return status, "too_few_passes", reason + trend
    reason = "The training loss is logged too seldom within a pass to show memorising."
    return Status.INCONCLUSIVE, "too_few_entries", reason + trend


RULE = Loss
