"""scan: the phases of a run, and where to stop."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Unpack, overload

from specstop.analysis.options import ScanOptions
from specstop.analysis.request import Request
from specstop.analysis.results import Checkpoint, FitResult, Peak, Phase, Rows, ScanResult, Training
from specstop.analysis.run_summary import left_out, open_source, readable, row_of, summarise_run
from specstop.analysis.validation import with_validation
from specstop.display import Results
from specstop.history.record import PASSES
from specstop.history.snapshot import FittedCheckpoint
from specstop.rules import EVIDENCE
from specstop.rules.loss_curve import EPSILON
from specstop.rules.replay import Replay
from specstop.rules.verdict import Verdict
from specstop.runs.discovery import Run
from specstop.runs.storage import PathLike


@overload
def scan(
    run: PathLike = ".", matrix: None = None, **options: Unpack[ScanOptions]
) -> ScanResult: ...
@overload
def scan(
    run: PathLike, matrix: list[str] | tuple[str, ...], **options: Unpack[ScanOptions]
) -> Results[ScanResult]: ...
@overload
def scan(
    run: PathLike = ".", matrix: str | None = None, **options: Unpack[ScanOptions]
) -> ScanResult | Results[ScanResult]: ...
def scan(
    run: PathLike = ".", matrix: str | Sequence[str] | None = None, **options: Unpack[ScanOptions]
) -> ScanResult | Results[ScanResult]:
    """The phases and verdict of a run or spectrum log.

    With several names in `matrix`, or with `*`, a list with a result for each match.
    """
    source = open_source(run, Request.of(matrix).with_record(), options)
    histories, failed = readable(source)
    results: Results[ScanResult] = Results()
    for history in histories:
        result = scan_result(
            summarise_run(source, history, left_out(failed)), Replay(history).catch_up()
        )
        result = _named(result, source.run) if source.bare and source.run else result
        results.append(with_validation(result.whole(), source, history))
    return results if source.request.patterns else results[0]


def _named(result: ScanResult, run: Run) -> ScanResult:
    """A checkpoint that could not be read can still be kept."""
    saves = {
        c.counters.step: c.path
        for c in run.candidates
        if c.numbered and c.counters.step is not None
    }
    if not saves or result.unit != "step" or (wanted := result.verdict.position) is None:
        return result
    before = [step for step in saves if step <= wanted and result.verdict.reason_code == "diverged"]
    step = min(before or saves, key=lambda step: abs(step - wanted))
    return replace(result, verdict=replace(result.verdict, position=step, path=saves[step]))


def scan_rows(replay: Replay) -> Rows:
    """The rows as they stand now, each worked out only if it is asked for."""
    timeline, x_min = replay.timeline, replay.rule.x_min(replay.timeline)
    starts = [
        start for start in (timeline.phases.second, timeline.phases.third) if start is not None
    ]

    def row(index: int) -> Checkpoint:
        checkpoint = timeline.checkpoints[index]
        looks = timeline.curve.looks
        seen = bisect_right(looks, checkpoint.time + EPSILON, key=lambda look: look.time)
        return replace(
            row_of(checkpoint, checkpoint.fit, None, timeline.settings),
            phase="I" * (1 + sum(index >= start for start in starts)),
            indicator=checkpoint.indicator(x_min, timeline.settings),
            movement=timeline.phases.movements[index],
            memorising=looks[seen - 1] if seen else None,
        )

    return Rows(len(timeline.checkpoints), row)


def scan_result(head: FitResult, replay: Replay) -> ScanResult:
    """The scan as it stands at the replay's moment."""
    timeline, verdict = replay.timeline, replay.verdict()
    places = [0, timeline.phases.second, timeline.phases.third]
    edges = [*(start for start in places if start is not None), len(timeline.checkpoints)]
    phases = [
        Phase(
            "I" * number,
            timeline.checkpoints[start].position,
            timeline.checkpoints[end - 1].position,
        )
        for number, (start, end) in enumerate(pairwise(edges), 1)
        if start < end
    ]
    peak, x_min = None, replay.rule.peak_x_min(timeline)
    index = timeline.peak(x_min)
    if index is not None and (
        found := timeline.checkpoints[index].indicator(x_min, timeline.settings)
    ):
        peak = Peak(timeline.checkpoints[index].position, x_min, found.value)
    return ScanResult(
        head.run,
        head.matrix,
        head.unit,
        replace(head.settings, x_min=replay.rule.x_min(timeline)),
        scan_rows(replay),
        head.skipped,
        head.warnings + _deletion(replay, verdict),
        tuple(phases),
        peak,
        verdict.window,
        verdict,
        verdict.cautions,
        evidence={name: replay.verdict(name) for name in EVIDENCE},
        training=_training(replay),
        finished=replay.history.record.finished,
    )


def _training(replay: Replay) -> Training | None:
    record, curve = replay.history.record, replay.timeline.curve
    if not len(record):
        return None
    passes = float(record.rows[-1, PASSES])
    return Training(
        record.source,
        record.columns,
        len(record),
        None if math.isnan(passes) else passes,
        record.planned,
        tuple(curve.looks),
        (curve.times[:], curve.losses[:]),
        -replay.timeline.position(0),
    )


def best_left(verdict: Verdict, left: list[FittedCheckpoint]) -> FittedCheckpoint:
    """In place of a checkpoint that is gone: the nearest in time, and the later of two."""
    return min(reversed(left), key=lambda p: abs((p.position or 0) - (verdict.position or 0)))


def _deletion(replay: Replay, verdict: Verdict) -> tuple[str, ...]:
    history = replay.history
    if not verdict.should_stop or not history.deleted:
        return ()
    left = [
        checkpoint
        for checkpoint in history.checkpoints
        if checkpoint.snapshot not in history.deleted
    ]
    if any(checkpoint.position == verdict.position for checkpoint in left):
        return ()
    gone = f"The recommended checkpoint, {verdict.path}, has been deleted or written over."
    if not left:
        return (gone,)
    best = best_left(verdict, left)
    return (
        f"{gone} The best one left is {best.snapshot.path} ({replay.timeline.label(best.at)}).",
    )
