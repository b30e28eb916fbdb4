"""Stop when the training loss shows memorising, or has diverged."""

import math
from dataclasses import replace

from specstop.rules.loss_curve import DIVERGED, FIRST_LOOK, LEAST_STEP, LossCurve, Sign
from specstop.rules.rule import Plan, Rule, lost_weights
from specstop.rules.timeline import Timeline
from specstop.rules.verdict import Measurement, Status, Verdict

NO_RECORD = "no_training_record"


class Loss(Rule):
    name = "loss"
    works_without_weights = True
    reads_weights = False

    def why_idle(self, plan: Plan) -> str | None:
        if plan.passes <= FIRST_LOOK:
            return "memorising shows only after two passes over the data"
        if plan.looks < 2:
            return f"there is no look before the end; set a lower {plan.looks_setting}"
        if plan.entries < 2 * plan.passes < math.inf or plan.entries < 8:
            return f"the loss needs ten entries an epoch; set a lower {plan.entries_setting}"
        return None

    def may_keep(self, timeline: Timeline) -> list[float]:
        curve = timeline.curve
        times = [curve.lowest_at, curve.now]
        if curve.passes and curve.passes[-1] >= 1:
            times.append(curve.time_of(curve.passes[-1] // 1))
        return times + super().may_keep(timeline)

    def decide(self, timeline: Timeline) -> Verdict:
        curve = timeline.curve
        if curve.sign:
            return _stop(timeline, curve.sign)
        if lost := lost_weights(timeline):
            return lost
        if not curve.times:
            reason = "There is no record of the training loss."
            return timeline.verdict(Status.INCONCLUSIVE, NO_RECORD, reason)
        look = curve.looks[-1] if curve.looks and not curve.coarse else None
        if look:
            status, code = Status.CONTINUE, "not_memorising"
            reason = f"No clear memorising: at a new pass the loss drops {look.figure}."
        else:
            status, code, reason = _cannot_see(curve)
        verdict = timeline.verdict(status, code, reason)
        cautions = []
        if look and look.step > max(LEAST_STEP, 2 * look.error):
            cautions.append(
                "The model may be starting to memorise, but the sign is too weak to act on."
            )
        if curve.has_risen:
            cautions.append(
                f"The training loss is {curve.level / curve.lowest - 1:.0%} above its lowest."
            )
        if curve.has_risen or status is Status.CONTINUE:
            verdict = timeline.keeping(verdict, curve.best_time)
        return replace(verdict, cautions=tuple(cautions), figure=look.figure if look else None)


def _stop(timeline: Timeline, sign: Sign) -> Verdict:
    figure = None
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
    verdict = timeline.verdict(Status.STOP, sign.code, reason)
    verdict = replace(timeline.keeping(verdict, sign.keep, before=not sign.look), figure=figure)
    if timeline.checkpoints and timeline.checkpoints[0].time > 1.5 * sign.time:
        late = (
            f"The loss pointed at {timeline.unit} {timeline.position(sign.keep)}, long before the first "
            "checkpoint that is left."
        )
        return replace(verdict, known_at=timeline.position(sign.time, up=True), cautions=(late,))
    return verdict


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
