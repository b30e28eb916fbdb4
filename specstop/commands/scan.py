"""scan: the phases of a run, and where to stop."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, overload

from specstop.averaging.span import choose_span, members_of
from specstop.commands.results import Checkpoint, FitResult, Peak, Phase, Rows, ScanResult, Training
from specstop.commands.run_summary import left_out, open_source, readable, row_of, summarise_run
from specstop.commands.validation import with_validation
from specstop.display import Results
from specstop.options import PathLike, public
from specstop.read.request import Request
from specstop.rules import peak
from specstop.rules.loss import Loss
from specstop.rules.loss_curve import EPSILON
from specstop.rules.replay import Replay
from specstop.rules.verdict import Verdict
from specstop.rules.window import Window
from specstop.run.ledger import History
from specstop.run.record import PASSES

EVIDENCE = ("window", "loss")  # the rules whose own verdicts stand beside every verdict


@overload
def scan(run: PathLike = ".", matrix: None = None, **options: Any) -> ScanResult: ...
@overload
def scan(
    run: PathLike, matrix: list[str] | tuple[str, ...], **options: Any
) -> Results[ScanResult]: ...
@overload
def scan(
    run: PathLike = ".", matrix: str | None = None, **options: Any
) -> ScanResult | Results[ScanResult]: ...
@public("scan")
def scan(
    run: PathLike = ".", matrix: str | Sequence[str] | None = None, **options: Any
) -> ScanResult | Results[ScanResult]:
    """The phases and verdict of a run or spectrum log.

    With several names in `matrix`, or with `*`, a list with a result for each match.
    """
    source = open_source(run, Request.of(matrix).with_record(), options)
    histories, failed = readable(source)
    results: Results[ScanResult] = Results([], "scans")
    for history in histories:
        result = scan_result(
            summarise_run(source, history, left_out(failed)), scan_replay(history).catch_up()
        )
        results.append(with_validation(result.whole(), source))
    return results if source.request.patterns else results[0]


def scan_replay(history: History, patience: int | None = None) -> Replay:
    """A replay with the rules whose numbers every scan shows."""
    return Replay(history, patience, (*EVIDENCE, "peak"))


def _x_min(replay: Replay) -> float:
    """The threshold of the indicator that is shown beside the verdict."""
    rule = replay.rule
    return rule.x_min if isinstance(rule, peak.Peak) else replay.get(Window).phases.x_min


def scan_rows(replay: Replay) -> Rows:
    """The rows as they stand now, each worked out only if it is asked for."""
    timeline, phases, x_min = replay.timeline, replay.get(Window).phases, _x_min(replay)
    tests = replay.get(Loss).tests
    starts = [start for start in (phases.second, phases.third) if start is not None]

    def row(index: int) -> Checkpoint:
        checkpoint = timeline.checkpoints[index]
        made = bisect_right(tests, checkpoint.time + EPSILON, key=lambda test: test.time)
        return replace(
            row_of(checkpoint, checkpoint.fit, None, timeline.settings),
            phase="I" * (1 + sum(index >= start for start in starts)),
            indicator=checkpoint.indicator(x_min, timeline.settings),
            movement=phases.movements[index],
            memorising=tests[made - 1] if made else None,
        )

    return Rows(len(timeline.checkpoints), row)


def scan_result(head: FitResult, replay: Replay) -> ScanResult:
    """The scan as it stands at the replay's moment."""
    verdict = replay.verdict()
    return ScanResult(
        head.run,
        head.matrix,
        head.unit,
        replace(head.settings, x_min=_x_min(replay)),
        scan_rows(replay),
        head.skipped,
        head.warnings,
        _phases(replay),
        _papers_peak(replay),
        verdict.window,
        verdict,
        verdict.cautions,
        evidence={name: replay.verdict(name) for name in EVIDENCE},
        training=_training(replay),
        finished=replay.history.record.finished,
        worth_averaging=_worth_averaging(replay, verdict),
    )


def _worth_averaging(replay: Replay, verdict: Verdict) -> bool:
    """At the end of a run, unless the validation metric was best before the span."""
    history = replay.history
    if not (history.on_disk and len(history.record)):
        return False
    if not (verdict.should_stop or history.record.finished):
        return False
    times = [save.time for save in history.on_disk]
    members = members_of(choose_span(replay, times), times)
    too_late = (
        verdict.kept_by == "validation" and (verdict.position or 0) + history.offset < members[0]
    )
    return len(members) > 1 and not too_late


def _phases(replay: Replay) -> tuple[Phase, ...]:
    seen, phases = replay.timeline.checkpoints, replay.get(Window).phases
    edges = [*(start for start in (0, phases.second, phases.third) if start is not None), len(seen)]
    return tuple(
        Phase("I" * number, seen[start].position, seen[end - 1].position)
        for number, (start, end) in enumerate(pairwise(edges), 1)
        if start < end
    )


def _papers_peak(replay: Replay) -> Peak | None:
    rule = replay.get(peak.Peak)
    x_min = rule.x_min if rule is replay.rule else rule.papers_x_min
    best, value = rule.largest(x_min)
    return Peak(best.position, x_min, value) if best else None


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
        tuple(replay.get(Loss).tests),
        (curve.times[:], curve.losses[:]),
        replay.timeline.offset,
    )
