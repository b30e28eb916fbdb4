"""Which stretch of a run to average, by its training loss alone.

Early checkpoints spoil a mean while the model is still learning, and improve it once the loss falls
mostly by memorising. docs/average.md has the rule, and docs/evidence.md how it was chosen.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from specstop.rules.keep import nearest
from specstop.rules.loss import LossRule
from specstop.rules.loss_curve import LossCurve
from specstop.rules.replay import Replay
from specstop.run.clock import EPSILON
from specstop.run.run import Save

WIDE, HALF, NARROW = 0.3, 0.5, 0.8  # where a span starts, as a share of its end
BEFORE_STOP, AFTER_STOP = 0.6, 1.5  # a span around the stop, as shares of the stop's time
RISEN = 2.0  # times the lowest loss
LEAST_DROP = 0.02  # at each new epoch, less one standard error
MEMORISED = 0.55  # the share of a quarter's fall that the drops must explain
UNSLOWED = 0.9  # the last quarter's fall, over that of the one before
LEAST_FALL, MANY_EPOCHS = 0.05, 4
STEEP = 0.2  # the fall of the log loss into the last quarter
STEADY, DECAYED = 0.9, 0.5  # the learning rate, over that at half the time
FROM_THE_START = "The loss fell mostly by memorising, so the span starts with the run."


@dataclass(frozen=True)
class Span:
    """The times after `start`, up to and including `end`."""

    start: float
    end: float
    code: str
    reason: str


def choose_span(replay: Replay, times: Sequence[float], end: float | None = None) -> Span:
    """`times` are those of the checkpoints, and `end` one at which the user wants it to end."""
    loss, curve, label = replay.get(LossRule), replay.timeline.curve, replay.timeline.clock.label
    last, decision = times[-1] if times else curve.now, loss.decide()
    if end is not None:
        span = _ending_at(min(end, last), loss, curve)
        span = replace(span, end=end, reason=f"You gave its end. {span.reason}")
    elif decision.code == "memorising":
        span = _after_memorising(last, loss, curve, label(loss.sign.time if loss.sign else 0))
    elif decision.code == "diverged" and decision.not_after is not None:
        before = [time for time in times if time <= decision.not_after + EPSILON]
        span = _ending_at(before[-1] if before else decision.not_after, loss, curve)
        reason = f"The training diverged, so the span ends at {label(span.end)}. {span.reason}"
        span = replace(span, code="diverged", reason=reason)
    else:
        span = _ending_at(last, loss, curve)
    if times and span.start < span.end and len(members_of(span, times)) == 1:
        reason = f"{span.reason} A mean needs more checkpoints from there than the run has."
        return replace(span, reason=reason)
    return span


def members_of(span: Span, times: Sequence[float]) -> list[float]:
    """The times in the span or, if none is, the one nearest to its end."""
    inside = [time for time in times if span.start + EPSILON < time <= span.end + EPSILON]
    return inside or [nearest([*map(Save, times)], span.end, span.end).time]


def _after_memorising(last: float, loss: LossRule, curve: LossCurve, when: str) -> Span:
    stop, reason = (
        min(last, loss.sign.time if loss.sign else last),
        f"The model is memorising its data by {when}.",
    )
    if any(_memorised(stop, loss, curve)[:1]):
        return Span(0, stop, "memorising", f"{reason} {FROM_THE_START} It ends there.")
    if curve.level > RISEN * curve.lowest:  # it went on, and may have diverged
        last = min(last, max(stop, curve.lowest_at))
    reason += " It was still learning too, so the span lies around that point."
    return Span(BEFORE_STOP * stop, min(last, AFTER_STOP * stop), "memorising", reason)


def _ending_at(end: float, loss: LossRule, curve: LossCurve) -> Span:
    if not (falls := _falls(end, curve)):
        reason = "No training loss shows how this run went, so the span is its last fifth."
        return Span(NARROW * end, end, "no_training_record", reason)
    if any(memorised := _memorised(end, loss, curve)):
        later = "Of late it falls mostly by memorising, so the span is the later half."
        reason = "The training loss drops each time an epoch begins. "
        reason += FROM_THE_START if memorised[0] else later
        return Span(0 if memorised[0] else HALF * end, end, "may_overfit", reason)
    at = bisect_right(curve.times, end + EPSILON) - 1
    halfway = curve.rates[bisect_left(curve.times, end / 2)]
    rate = curve.rates[at] / halfway if halfway > 0 else math.nan
    unslowed = falls[2] > max(LEAST_FALL, UNSLOWED * falls[1])
    if unslowed and rate > STEADY and curve.epochs[at] > MANY_EPOCHS - 0.1:
        reason = (
            "After several epochs the training loss falls as fast as before, as it does when a "
            "model overfits. A wide span makes up for that."
        )
        return Span(WIDE * end, end, "may_overfit", reason)
    if rate < DECAYED:
        reason = "The learning rate has decayed, so the last checkpoint is as good as any mean."
        return Span(end, end, "rate_decayed", reason)
    if falls[2] > STEEP:
        reason = "The training loss still falls fast, so earlier checkpoints would spoil a mean."
        return Span(end, end, "still_learning", reason)
    reason = "The training loss has slowed, and a mean of the last fifth takes out the noise."
    return Span(NARROW * end, end, "settled", reason)


def _falls(end: float, curve: LossCurve) -> list[float]:
    """Of the log loss, from each quarter of the time to the next. Empty if one has no loss."""
    edges = [end * quarter / 4 for quarter in range(5)]
    counts = [bisect_right(curve.times, edge + EPSILON) for edge in edges]
    if curve.negative or any(a == b for a, b in pairwise(counts)):
        return []
    levels = [curve.mean(curve.times, a, b) for a, b in pairwise(edges)]
    return [math.log(earlier / later) for earlier, later in pairwise(levels)]


def _memorised(end: float, loss: LossRule, curve: LossCurve) -> list[bool]:
    """For each of the falls, whether the drops at new epochs explain most of it."""
    test = next((test for test in loss.tests[::-1] if test.time <= end + EPSILON), None)
    if not test or test.look_alike or (drop := test.step - test.error) < LEAST_DROP:
        return []
    return [drop * test.passes / 4 > MEMORISED * fall for fall in _falls(end, curve)]
