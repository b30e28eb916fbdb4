"""Whose checkpoints these are, judged by what they hold and when they were written."""

import math
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import numpy as np

from specstop.history.order import Ordered
from specstop.history.snapshot import FittedCheckpoint, Snapshot
from specstop.runs.positions import arrange

# The step across a boundary, over the steps beside it.
SMOOTH, BROKEN = 1.5, 3.0
RERUN = 3  # checkpoints
PAUSE_SECONDS, IDLE_SECONDS = 60, 600


def placed(snapshots: list[Snapshot]) -> Ordered:
    pairs = zip(arrange([s.counters for s in snapshots])[1], snapshots, strict=True)
    return sorted((p for p in pairs if p[0].position is not None), key=lambda p: p[0].time)


def jump_between(before: Ordered, after: Ordered) -> float:
    """How far the matrix jumps from `before` to `after`. NaN where that cannot be judged."""
    (start, left), (end, right) = before[-1], after[0]
    if left.matrix is None or right.matrix is None or left.matrix.shape != right.matrix.shape:
        return math.nan
    beside = [(a, b) for a, b in (*pairwise(before[-2:]), *pairwise(after[:2]))]
    paces = [b[0].time - a[0].time for a, b in beside]
    if not beside or min(paces) <= 0 or not 0 < end.time - start.time <= 3 * max(paces):
        return math.nan

    def ratio(values: Callable[[Snapshot], np.ndarray | None]) -> float:
        def distance(a: Snapshot, b: Snapshot) -> float:
            ours, theirs = values(a), values(b)
            if ours is None or theirs is None or ours.shape != theirs.shape:
                return 0.0
            return float(np.linalg.norm(ours - theirs))

        usual = max(
            distance(a[1], b[1]) * max(1, (end.time - start.time) / pace)
            for (a, b), pace in zip(beside, paces, strict=True)
        )
        return distance(left, right) / usual if usual else math.inf if distance(left, right) else 0

    # One step's change in the eigenvalues varies far more than that in the weights.
    return max(ratio(lambda s: s.sample), ratio(lambda s: s.eigenvalues) / 2)


def left_by_earlier_job(run: Ordered) -> tuple[list[Snapshot], bool]:
    """The checkpoints that the latest job has yet to write over, and whether that is certain.

    A copy can have any file times, so the times only raise the suspicion. The weights settle it.
    """
    by_time = sorted(run, key=lambda pair: (pair[1].modified, pair[0].time))
    start = len(by_time) - 1
    while start > 0 and by_time[start - 1][0].time < by_time[start][0].time:
        start -= 1
    older, fresh = by_time[:start], by_time[start:]
    if not older:
        return [], False
    written = [snapshot.modified for _, snapshot in older]
    pause = fresh[0][1].modified - written[-1]
    pace = median([b - a for a, b in pairwise(written)] or [0])
    trained = all(a[0].time <= b[0].time for a, b in pairwise(older))
    paused = pause > max(PAUSE_SECONDS, 2 * pace if trained else written[-1] - written[0])

    older.sort(key=lambda pair: pair[0].time)
    stale = [pair for pair in older if pair[0].time >= fresh[0][0].time]
    kept = older[: len(older) - len(stale)]
    if stale[-1][0].time <= fresh[-1][0].time and not paused:
        return [], False
    jump = jump_between(kept + fresh, stale)
    # A rerun with the same seed leaves no seam, but it starts from the first of a trainer's saves.
    rerun = trained and pace >= 1 and not kept and len(fresh) >= RERUN
    if jump > BROKEN or (paused and (rerun or not jump < SMOOTH)):
        foreign = kept and jump_between(kept, fresh) > BROKEN  # begun afresh, and not resumed
        return [snapshot for _, snapshot in (older if foreign else stale)], True
    return [snapshot for _, snapshot in stale if paused], False


def is_same_run(logged: list[Snapshot], found: list[Snapshot]) -> bool:
    """Whether checkpoints are a log's own: they agree where the two meet, or carry it on."""
    by_stamp = {(s.target.identity, s.counters.key): s for s in logged if s.error is None}
    found = [s for s in found if s.error is None]
    pairs = [(s, by_stamp.get((s.target.identity, s.counters.key))) for s in found]
    if agree := [ours.same_spectrum(theirs) for ours, theirs in pairs if theirs]:
        return all(agree)
    for identity in {s.target.identity for s in found} & {key[0] for key in by_stamp}:
        both = placed([s for s in (*by_stamp.values(), *found) if s.target.identity == identity])
        new = set(found)
        before, after = ([p for p in both if (p[1] in new) == side] for side in (False, True))
        return bool(before and after) and jump_between(before, after) < SMOOTH
    return False


def idle_seconds(checkpoints: list[FittedCheckpoint], now: float) -> float:
    """For how long a job that saved at a trainer's pace has been overdue to save, or else 0."""
    times = [checkpoint.snapshot.modified for checkpoint in checkpoints[-10:]]
    gaps = [b - a for a, b in pairwise(times)]
    if not gaps or min(gaps) < 1:  # a copy's times say nothing
        return 0
    return now - times[-1] if now - times[-1] > max(IDLE_SECONDS, 3 * max(gaps)) else 0
