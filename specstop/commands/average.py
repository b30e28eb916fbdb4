"""average: the mean of a span of a run's checkpoints."""

import os
from dataclasses import dataclass
from typing import Any

from specstop.averaging.draft import check_free
from specstop.averaging.span import Span, choose_span, members_of
from specstop.averaging.write import Input, Recipe, write_mean
from specstop.commands.run_summary import readable
from specstop.errors import OptionError, RunError
from specstop.hints import flag, named, say
from specstop.options import Options, PathLike, ReadOptions, public
from specstop.read.checkpoints.discovery import find_run
from specstop.read.checkpoints.numbering import arrange
from specstop.read.reader import Source
from specstop.read.request import Request
from specstop.read.weights.loading import IS_A_MEAN, with_path
from specstop.rules.keep import best_by_metric
from specstop.rules.loss_curve import EPSILON
from specstop.rules.replay import Replay
from specstop.run.ledger import History, Save
from specstop.version import __version__


@dataclass(frozen=True, repr=False)
class AverageResult:
    """`start` and `end` are positions, both included. `checkpoints` are paths from `run`."""

    _view = "average"

    run: str
    unit: str
    start: int | None
    end: int | None
    checkpoints: tuple[str, ...]
    reason_code: str
    reason: str
    output: str | None  # None after a dry run
    warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        span = f"{len(self.checkpoints)} checkpoints, {self.unit}s {self.start} to {self.end}"
        return f"<AverageResult of {self.run!r}: {span}>"


@public("average")
def average(
    run: PathLike = ".",
    output: PathLike | None = None,
    **options: Any,
) -> AverageResult:
    """Write the mean of a span of a run's checkpoints to `output`, which must not exist.

    The training loss picks the span, unless `start` or `end` do. `dry_run` writes nothing.
    """
    checked = Options.of({**options, "rule": "loss"})
    start, end, dry_run = checked.own.start, checked.own.end, checked.own.dry_run
    _check(output, start, end, dry_run)
    target = None if dry_run or output is None else os.path.expanduser(output)
    if target:
        check_free(target)
    source = Source(run, Request(record=True, sampled=True), checked).refresh()
    (history,), _ = readable(source)
    span = _span(history, start, end)
    saves = _members(history, span, source, asked=(start, end) != (None, None))
    if target and not saves:
        raise RunError(
            f"{source.location} has a record of the training, and no checkpoints to average.",
            say(
                "give the folder of the checkpoints, or pass {} for the span alone.",
                flag("dry_run"),
            ),
        )
    first, last = _positions(history, span, saves)
    found = source.spectra.run
    root, paths = str(found.root if found else source.location), [str(s.path) for s in saves]
    warnings = [*source.notes, *history.warnings, *_skipped(history, span, source)]
    warnings += _against_validation(source, history, saves)
    if history.on_disk and end is not None and end + history.offset > history.on_disk[-1].time:
        warnings.append(f"--end is {end}, and the run ends at {history.unit} {last}.")
    if saves:
        record = {"specstop": __version__, "run": root, "unit": history.unit, "start": first}
        record |= {"end": last, "checkpoints": paths, "reason": span.reason}
        recipe = Recipe([_input(source, path) for path in paths], checked.read, record)
        warnings += write_mean(recipe, target, checked.work.jobs, checked.work.progress)
    why = span.code, span.reason
    return AverageResult(root, history.unit, first, last, (*paths,), *why, target, (*warnings,))


def _check(output: PathLike | None, start: int | None, end: int | None, dry_run: bool) -> None:
    if not dry_run and not str(output or "").strip():
        raise OptionError(
            "there is nowhere to write the mean.",
            say("pass {}, or {}.", flag("output", "OUT"), flag("dry_run")),
        )
    if start is not None and end is not None and start > end:
        raise OptionError(
            say("{} is {}, which is after {}.", named("start"), start, flag("end")), "swap the two."
        )


def _span(history: History, start: int | None, end: int | None) -> Span:
    """Where the user gives one end, the rule still gives the other."""
    first, last = (None if at is None else at + history.offset for at in (start, end))
    if first is not None and last is not None:
        return Span(first - 0.5, last, "given", "You gave this span.")
    span = choose_span(Replay(history).catch_up(), [s.time for s in history.on_disk or ()], last)
    if first is None:
        return span
    run_end = history.on_disk[-1].time if history.on_disk else max(first, span.end)
    return Span(
        first - 0.5, span.end if span.end >= first else run_end, "given", "You gave its start."
    )


def _members(history: History, span: Span, source: Source, asked: bool) -> list[Save]:
    if source.spectra.run and history.checkpoints and history.on_disk is None:
        raise RunError(
            f"{source.location} is one checkpoint, so there is nothing to average.",
            "give the folder that holds the run's checkpoints.",
        )
    if not (saves := history.on_disk or []):
        return []
    if asked and not any(span.start < save.time <= span.end for save in saves):
        first, last = (round(saves[i].time - history.offset) for i in (0, -1))
        raise OptionError(
            f"{source.location} has no checkpoint in that span.",
            say(
                "give {} and {} in {}s, from {} to {}.",
                flag("start"),
                flag("end"),
                history.unit,
                first,
                last,
            ),
        )
    times = members_of(span, [save.time for save in saves])
    return [save for save in saves if save.time in times]


def _positions(history: History, span: Span, saves: list[Save]) -> tuple[int, int]:
    end = int(span.end + EPSILON)
    times = (saves[0].time, saves[-1].time) if saves else (min(end, int(span.start) + 1), end)
    first, last = (round(time - history.offset) for time in times)
    return first, last


def _skipped(history: History, span: Span, source: Source) -> list[str]:
    """A checkpoint that cannot be read is an error inside the span, and a warning outside it."""
    failed = [s for s in history.failed if s.error and s.error.message != IS_A_MEAN]
    sound = [checkpoint.snapshot for checkpoint in history.checkpoints]
    positions = arrange([s.counters for s in (*failed, *sound)])[1]
    warnings = []
    for snapshot, at in zip(failed, positions, strict=False):
        assert snapshot.error
        error = with_path(source.where(snapshot.path), snapshot.error)
        if at.position is not None and span.start < at.time <= span.end:
            raise error
        warnings.append(f"Skipped: {error.message}")
    return warnings


def _against_validation(source: Source, history: History, saves: list[Save]) -> list[str]:
    metric = source.metric and source.metric.metric
    best = metric and history.on_disk and best_by_metric(metric, history.on_disk)
    if not (metric and best and saves and best.time < saves[0].time):
        return []
    return [
        f"The span is chosen without {metric.name}, which was best before it, at {best.path}. "
        "Compare the two, or end the span near there with --end."
    ]


def _input(source: Source, path: str) -> Input:
    assert source.spectra.run
    where = source.where(path)
    known = (saved for saved in source.spectra.run.candidates if saved.path == path)
    return Input(str(where), next(known, None) or find_run(where, ReadOptions()).candidates[0])
