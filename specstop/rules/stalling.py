"""What `auto` reads in a validation metric. docs/method.md explains the constants."""

import numpy as np

from specstop.rules.verdict import Measurement
from specstop.run.clock import Clock
from specstop.run.metric import Metric

IMPROVING = 0.005  # the share that the latest evaluations must gain on the earlier ones
WORSE, NOISES = 0.03, 3.0  # a share of the best value; standard deviations of the metric's noise
WORSE_FOR, WORSE_LENGTH = 3, 1.25  # evaluations; the run's length over that at the best
STOOD_FOR, STOOD_LENGTH = 5, 3.0
STOOD_WITH_SIGN = 2


def margin(metric: Metric) -> float:
    """By how much a value must be off the best to be clearly worse, in the metric's own units."""
    best = abs(metric.best_value)
    if metric.is_loss:
        return WORSE * best
    if metric.higher_is_better:  # of an accuracy, what counts is the errors that are left
        best = min(best, abs((1 if best <= 1 else 100) - best))
    bends = np.abs(np.diff(metric.values, 2))
    # A search scores a few checkpoints that lie far apart, where the curve itself bends.
    gaps = np.diff(metric.times)
    close = np.maximum(gaps[1:], gaps[:-1]) <= 1.5 * gaps.min(initial=np.inf)
    bends = bends[np.isfinite(bends) & (close | (not metric.measured))]
    # The median of such second differences is 1.65 standard deviations of independent noise.
    return max(WORSE * best, NOISES * float(np.median(bends)) / 1.65 if bends.size else 0)


def stalled(metric: Metric, clock: Clock) -> str | None:
    """The reason, if the metric alone shows that the run is past its best."""
    costs, best = metric.costs(metric.values), metric.best
    worse = costs[best + 1 :] > costs[best] + margin(metric)
    then, now = metric.times[[best, -1]]
    if len(worse) >= WORSE_FOR and worse[-WORSE_FOR:].all() and now >= WORSE_LENGTH * then:
        return (
            f"{metric.name} has worsened from {metric.best_value:.4g} at {clock.label(then)} to "
            f"{metric.values[-1]:.4g}, and was clearly worse in each of the last {WORSE_FOR} "
            "evaluations."
        )
    # A metric that has never moved, as an error rate of 100% at first, has yet to start.
    has_moved = (np.abs(costs - costs[best]) > margin(metric)).any()
    if len(worse) >= STOOD_FOR and now >= STOOD_LENGTH * then and has_moved:
        return f"{standing(metric, clock)} The run is over {STOOD_LENGTH:g} times as long as then."
    return None


def standing(metric: Metric, clock: Clock) -> str:
    if not (since := len(metric.times) - 1 - metric.best):
        return f"{metric.name} is at its best in the latest evaluation."
    evaluations = f"{since} evaluations" if since > 1 else "one evaluation"
    return f"{metric.name} was best at {clock.label(metric.times[metric.best])}, {evaluations} ago."


def improvement(metric: Metric) -> Measurement | None:
    """What the latest evaluations have gained, if that is clear and has not been lost again."""
    costs = metric.costs(metric.values)
    if len(costs) < 2 or not np.isfinite(costs[-1]):
        return None
    recent = min(len(costs) - 1, max(2, len(costs) // 4))
    before, best = costs[:-recent].min(), costs[-recent:].min()
    scale = abs(before if np.isfinite(before) else best) or 1.0
    gain = min(1.0, float(before - best) / scale)
    holds = costs[-1] - best <= IMPROVING * scale or costs[-1] < (before + best) / 2
    return Measurement("validation_gain", gain, IMPROVING) if gain > IMPROVING and holds else None
