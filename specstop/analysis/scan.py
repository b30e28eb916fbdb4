"""scan: the phases of a run, and where to stop."""

from dataclasses import replace
from itertools import groupby
from typing import Any, Unpack

from specstop.analysis.options import Options
from specstop.analysis.results import Checkpoint, Peak, Phase, ScanResult, Verdict
from specstop.analysis.subject import Subject, open_source, request_for, subjects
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
    source, settings = open_source(run, request_for(matrix), options)
    found, failed = subjects(source)
    results = [
        with_validation(scan_subject(subject, settings), source, subject, (metrics, metric))
        for subject in with_failures(found, failed)
    ]
    return results if is_pattern(matrix) else results[0]


def with_failures(found: list[Subject], failed: list[tuple[Target, SpecstopError]]) -> list[Subject]:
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
    points, chosen, window = trajectory.points, decision.outcome.chosen, decision.phases.window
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
        subject.warnings + _deletions(subject, trajectory, decision, settings),
        phases=tuple(Phase(s[0].phase or "", s[0].position, s[-1].position) for s in stretches),
        peak=peak,
        window=(points[window[0]].position, points[window[-1]].position) if has_window else None,
        verdict=verdict_of(trajectory, decision, None if chosen is None else rows[chosen].path),
        cautions=tuple(cautions(trajectory, decision, settings)),
    )


def best_left(
    subject: Subject, trajectory: Trajectory, decision: Decision, settings: Settings
) -> int | None:
    """Where the recommended checkpoint is gone: the best on disk, from the window on if any is."""
    chosen = decision.outcome.chosen
    left = _still_there(subject)
    if chosen is None or chosen in left or not left:
        return None
    start = min((chosen, *decision.phases.window)) if settings.rule == "window" else 0
    late = [index for index in left if index >= start] or left[-1:]
    best = largest_indicator(trajectory, late, decision.x_min, settings)
    return late[0] if best is None else best


def _still_there(subject: Subject) -> list[int]:
    # Of the readings of a file that is written over, such as last.ckpt, only the latest exists.
    latest = {reading.path: index for index, (_, reading) in enumerate(subject.placed)}
    return [i for path, i in latest.items() if subject.on_disk is None or path in subject.on_disk]


def _deletions(
    subject: Subject, trajectory: Trajectory, decision: Decision, settings: Settings
) -> tuple[str, ...]:
    chosen = decision.outcome.chosen
    if chosen is None or decision.outcome.status is not Status.STOP or chosen in _still_there(subject):
        return ()
    best = best_left(subject, trajectory, decision, settings)
    instead = "None is left." if best is None else (
        f"The best one left is {subject.placed[best][1].path} ({trajectory.label(best)})."
    )
    path = subject.placed[chosen][1].path
    return (f"The recommended checkpoint, {path}, has been deleted or written over. {instead}",)
