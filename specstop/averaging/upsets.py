"""Checkpoints saved while the training loss had jumped: in a spike, or after a collapse."""

from collections.abc import Sequence

import numpy as np

from specstop.rules.timeline import Timeline
from specstop.run.clock import EPSILON
from specstop.run.record import LOSS

SPIKE, COLLAPSE = 1.5, 2.0  # times the loss of late; times the lowest
OF_LATE, FEWEST = 0.7, 4  # the entries since this share of the time, and at least so many
SMALL = 0.05  # of the first loss: a rise below this is none


def in_spikes(timeline: Timeline, times: Sequence[float]) -> set[float]:
    return {time for time in times if _is_high(timeline, time, None)}


def before_collapse(timeline: Timeline, times: Sequence[float]) -> float | None:
    """The last sound checkpoint, if the loss has since stayed far above its lowest."""
    curve = timeline.curve
    if not curve.level > COLLAPSE * curve.lowest + SMALL * curve.first:
        return None
    sound = (
        t for t in times[::-1] if not _is_high(timeline, t, curve.lowest) or t <= curve.lowest_at
    )
    return next(sound, None)


def _is_high(timeline: Timeline, time: float, lowest: float | None) -> bool:
    record, curve = timeline.run.record, timeline.curve
    if not curve.times or curve.never_was_a_fit:
        return False
    clock, losses = record.times(timeline.clock.unit), record.rows[:, LOSS]
    end = min(int(np.searchsorted(clock, time - EPSILON)), len(clock) - 1)
    if clock[end] - time > (time - clock[end - 1] if end else np.inf):  # take the nearer entry
        end -= 1
    before = losses[max(0, min(end - FEWEST, int(np.searchsorted(clock, OF_LATE * time)))) : end]
    if len(before := before[before > 0]) < FEWEST:
        return False
    # One batch's loss is noisy, so where every step is logged, take several.
    now = np.median(losses[min(end, int(np.searchsorted(clock, 0.995 * time))) : end + 1])
    usual = float(np.quantile(before, 0.25)) if lowest is None else lowest
    noise = float(np.median(np.abs(np.diff(before[np.isfinite(before)][-200:]))))
    return bool(
        now > SPIKE * usual + (3 * noise if lowest is None else 0) + SMALL * curve.losses[0]
    )
