"""What a restart means for checkpoints, logs and folders: which belong to the latest job.

A restarted job goes back to an earlier step. What it writes replaces what was there from that step
on. Other modules find and read files; they ask here which of them still count.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from statistics import median

import numpy as np

from specstop.errors import SpecstopError
from specstop.read.checkpoints.discovery import NoCheckpointsError, Run
from specstop.read.checkpoints.numbering import arrange
from specstop.read.checkpoints.saved import SavedCheckpoint
from specstop.read.storage import FileInfo, Location
from specstop.run.order import Ordered
from specstop.run.reading import FittedCheckpoint, Snapshot
from specstop.spectral.spectrum import Floats

# How far a matrix moves between two checkpoints, over how far it moves beside them. Below the
# first, one job wrote both. Above the second, two jobs did.
SMOOTH, BROKEN = 1.5, 3.0
RERUN = 3  # checkpoints that a job must have written again, to count as begun afresh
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


def shared_start(ours: Sequence[Snapshot], theirs: Sequence[Snapshot]) -> int:
    """How many checkpoints two histories have in common before they branch."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    differing = (i for i, (a, b) in pairs if a.counters != b.counters or not a.same_spectrum(b))
    return next(differing, min(len(ours), len(theirs)))


def idle_seconds(checkpoints: list[FittedCheckpoint], now: float) -> float:
    """For how long a job that saved at a trainer's pace has been overdue to save, or else 0."""
    times = [checkpoint.snapshot.modified for checkpoint in checkpoints[-10:]]
    gaps = [b - a for a, b in pairwise(times)]
    if not gaps or min(gaps) < 1:  # a copy's times say nothing
        return 0
    return now - times[-1] if now - times[-1] > max(IDLE_SECONDS, 3 * max(gaps)) else 0


def predates_job(log: Sequence[FileInfo], checkpoints: list[FittedCheckpoint]) -> bool:
    """Whether a trainer's log ended long before the job's first save."""
    start = min((checkpoint.snapshot.modified for checkpoint in checkpoints), default=0)
    return max(part.modified for part in log) < start - IDLE_SECONDS


def predates_save(state: FileInfo, last: Snapshot) -> bool:
    """Whether a Trainer's state may be an earlier job's, which this one has yet to replace."""
    return state.modified <= last.modified - PAUSE_SECONDS


def state_continues(early: Location, late: Location) -> bool:
    """Whether the log in one trainer_state.json is the start of that in another."""
    with suppress(SpecstopError):
        first, second = (state.read_json().get("log_history") for state in (early, late))
        return not first or repr(first) == repr((second or [])[: len(first)])
    return False


def replaced_rows(clock: Floats, rows: np.ndarray) -> np.ndarray:
    """Marks each row of a log that is replaced because the clock later goes back among `rows`."""
    rows = rows[~np.isnan(clock[rows])]
    back = rows[1:][np.diff(clock[rows]) < 0]
    limits = np.full(len(clock) + 1, np.inf)
    limits[back] = clock[back]
    replaced: np.ndarray = clock >= np.minimum.accumulate(limits[::-1])[::-1][1:]
    return replaced


def resume_order(clocks: Sequence[Floats]) -> list[int] | None:
    """The order in which logs continue one another, by the steps in each. None if they do not."""
    known = [np.unique(clock[~np.isnan(clock)]) for clock in clocks]
    if not all(map(len, known)):
        return None
    order = sorted(range(len(known)), key=lambda index: known[index][0])
    for before, after in pairwise(known[index] for index in order):
        paces = [np.diff(steps).max(initial=1) for steps in (before, after)]
        if not before[0] + min(paces) < after[0] <= before[-1] + 2 * max(paces):
            return None
    return order


def join_runs(parts: list[Run]) -> Run:
    """A run that was resumed into new folders. Each replaces the last from its first save on."""
    found: list[SavedCheckpoint] = []
    for part in parts:
        starts = [saved.counters for saved in part.candidates if saved.numbered]
        found = [s for s in found if s.numbered and all(map(s.counters.is_before, starts))]
        found += part.candidates
    *earlier, last = (part.folder for part in parts)
    return Run(parts[0].root, last, found, None, tuple(earlier))


def check_is_newest(run: Run) -> None:
    """A running job has an empty version_1, say, so what is in version_0 is an earlier job's."""

    def split(name: str) -> tuple[str, list[int]]:
        return re.sub(r"[\d\W_]+", "", name), [int(digits) for digits in re.findall(r"\d+", name)]

    folder = run.folder
    while folder != run.root:
        words, numbers = split(folder.name)
        for other in folder.parent.entries():
            if other.is_dir and split(other.name)[0] == words and split(other.name)[1] > numbers:
                raise NoCheckpointsError(
                    f"{other.location} is newer than {run.folder}, and has saved nothing yet."
                )
        folder = folder.parent
