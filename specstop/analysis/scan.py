"""scan: the phases of a run, and where to stop."""

from dataclasses import replace
from itertools import groupby
from typing import Any, Unpack

from specstop.analysis.options import Options
from specstop.analysis.request import Request
from specstop.analysis.results import Checkpoint, Peak, Phase, ScanResult, Verdict
from specstop.analysis.subject import Subject, open_source, subjects
from specstop.analysis.validation import with_validation
from specstop.checkpoints.selection import Target, is_pattern
from specstop.checkpoints.storage import PathLike
from specstop.dynamics.cautions import cautions
from specstop.dynamics.rules import Decision, Status, decide, largest_indicator
from specstop.dynamics.trajectory import Trajectory
from specstop.errors import SpecstopError
from specstop.settings import Settings


def scan(
    run: PathLike = ".",
    matrix: str | None = None,
    *,
    metrics: PathLike | None = None,
    metric: str | None = None,
    **options: Unpack[Options],
) -> Any:
    """The phases and verdict of a run or spectrum log, as a ScanResult.

    With `*` in `matrix`, a list with one for each match.
    """
    source, settings = open_source(run, Request.of(matrix), options)
    found, failed = subjects(source)
    results = [
        with_validation(scan_subject(subject, settings), source, subject, (metrics, metric))
        for subject in with_failures(found, failed)
    ]
    return results if is_pattern(matrix) else results[0]


def with_failures(
    found: list[Subject], failed: list[tuple[Target, SpecstopError]]
) -> list[Subject]:
    notes = tuple(f"{target.label} is left out: {error.message}" for target, error in failed)
    return [replace(subject, warnings=subject.warnings + notes) for subject in found]


def scan_subject(subject: Subject, settings: Settings) -> ScanResult:
    trajectory = subject.trajectory(settings)
    return scan_result(subject, trajectory, decide(trajectory, settings), settings)


def verdict_of(trajectory: Trajectory, decision: Decision, path: str | None = None) -> Verdict:
    outcome = decision.outcome
    chosen, known_at = (
        None if index is None else trajectory.points[index].position
        for index in (outcome.chosen, outcome.known_at)
    )
    return Verdict(outcome.status, chosen, path, known_at, outcome.reason_code, outcome.reason)


def scan_row(
    subject: Subject, trajectory: Trajectory, decision: Decision, settings: Settings, index: int
) -> Checkpoint:
    point = trajectory.points[index]
    return replace(
        subject.row(index, point.fit, None, settings.min_tail),
        phase=decision.phase(index),
        indicator=point.indicator(decision.x_min, settings),
    )


def scan_result(
    subject: Subject, trajectory: Trajectory, decision: Decision, settings: Settings
) -> ScanResult:
    """The scan as it stood at a decision, which may have seen only part of the trajectory."""
    points = trajectory.points[: decision.seen]
    chosen, window = decision.outcome.chosen, decision.phases.window
    rows = tuple(scan_row(subject, trajectory, decision, settings, i) for i in range(len(points)))
    stretches = [list(group) for _, group in groupby(rows, key=lambda row: row.phase)]
    peak = None
    if decision.peak is not None:
        indicator = points[decision.peak].indicator(decision.peak_x_min, settings)
        assert indicator
        peak = Peak(points[decision.peak].position, decision.peak_x_min, indicator.value)
    has_window = settings.rule == "window" and window and chosen is not None
    return ScanResult(
        subject.run,
        subject.matrix,
        subject.unit,
        replace(settings, x_min=decision.x_min),
        rows,
        subject.skipped,
        subject.warnings + _deletion(subject, trajectory, decision, settings),
        phases=tuple(Phase(s[0].phase or "", s[0].position, s[-1].position) for s in stretches),
        peak=peak,
        window=(points[window[0]].position, points[window[-1]].position) if has_window else None,
        verdict=verdict_of(trajectory, decision, None if chosen is None else rows[chosen].path),
        cautions=tuple(cautions(trajectory, decision, settings).values()),
    )


def _deletion(
    subject: Subject, trajectory: Trajectory, decision: Decision, settings: Settings
) -> tuple[str, ...]:
    """Where the checkpoint of a stop is gone, name the best that is left."""
    chosen = decision.outcome.chosen
    if chosen is None or decision.outcome.status is not Status.STOP:
        return ()
    if (reading := subject.placed[chosen][1]) not in subject.deleted:
        return ()
    gone = f"The recommended checkpoint, {reading.path}, has been deleted or written over."
    left = [index for index, (_, r) in enumerate(subject.placed) if r not in subject.deleted]
    if not left:
        return (gone,)
    # The rule looks no earlier than its window, and an early milestone is no better for surviving.
    start = decision.phases.window[0] if settings.rule == "window" else 0
    late = [index for index in left if index >= start] or left[-1:]
    best = largest_indicator(trajectory, late, decision.x_min, settings)
    best = late[0] if best is None else best
    return (
        f"{gone} The best one left is {subject.placed[best][1].path} ({trajectory.label(best)}).",
    )
