"""average: the mean of a span of a run's checkpoints."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from specstop.averaging.draft import check_free
from specstop.averaging.plan import Input, Recipe
from specstop.averaging.span import Span, choose_span, members_of, weights_of
from specstop.averaging.write import write_mean
from specstop.commands.scan import as_judged
from specstop.errors import OptionError, RunError
from specstop.hints import flag, named, say
from specstop.options import Options, PathLike, Settings, public
from specstop.read.checkpoints.discovery import one_checkpoint
from specstop.read.reader import Reader
from specstop.read.request import Request
from specstop.read.weights.loading import IS_A_MEAN, with_path
from specstop.rules.replay import Replay
from specstop.run.clock import EPSILON, arrange
from specstop.run.run import Needs, Run, Save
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
    rests_on: str = "training_loss"  # or "score", "validation", "options" or "nothing"
    weights: tuple[float, ...] = ()  # each checkpoint's share
    rank_error: float | None = None  # the share of the mean update that an adapter misses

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

    A validation metric or else the training loss picks the span, unless `start` or `end` do.
    `dry_run` writes nothing.
    """
    checked = Options.of(options)
    start, end, dry_run = checked.own.start, checked.own.end, checked.own.dry_run
    _check(output, start, end, dry_run)
    target = None if dry_run or output is None else os.path.expanduser(output)
    if target:
        check_free(target)
    reader = Reader(run, Request(no_matrix=True).with_record(Needs(reads_validation=True)), checked)
    found = as_judged(reader.poll(), checked)
    span = _span(found, checked)
    saves = _members(found, span, asked=(start, end) != (None, None))
    if target and not saves:
        raise RunError(
            f"{found.name} has a record of the training, and no checkpoints to average.",
            say(
                "give the folder of the checkpoints, or pass {} for the span alone.",
                flag("dry_run", value=True),
            ),
        )
    times = [save.time for save in found.on_disk]
    shares = weights_of([save.time for save in saves], times) if saves else []
    result = mean_result(found, span, saves, shares, target)
    warnings = [*found.warnings, *_skipped(found, span, reader)]
    if found.on_disk and end is not None and found.clock.time(end) > found.on_disk[-1].time:
        warnings.append(f"--end is {end}, and the run ends at {result.unit} {result.end}.")
    if saves:
        inputs = [_input(reader, *pair) for pair in zip(result.checkpoints, shares, strict=True)]
        recipe = Recipe(inputs, checked.read, record_of(result), rank=checked.own.rank)
        plan = write_mean(recipe, target, checked.work.jobs, checked.work.progress)
        result, warnings = replace(result, rank_error=plan.rank_error), warnings + plan.notes
    return replace(result, warnings=tuple(warnings))


def mean_result(
    run: Run, span: Span, saves: Sequence[Save], shares: Sequence[float], output: str | None
) -> AverageResult:
    end = int(span.end + EPSILON)
    times = (
        (saves[0].time, saves[-1].time) if saves else (min(end, int(span.start + EPSILON) + 1), end)
    )
    return AverageResult(
        run=run.name,
        unit=run.clock.unit,
        start=run.clock.position(times[0], up=True),
        end=run.clock.position(times[1], up=True),
        checkpoints=tuple(str(save.path) for save in saves),
        reason_code=span.code,
        reason=span.reason,
        output=output,
        rests_on=span.rests_on,
        weights=tuple(shares),
    )


def record_of(result: AverageResult) -> dict[str, Any]:
    """What a written mean says that it was made from."""
    names = "run", "unit", "start", "end", "checkpoints", "weights", "reason"
    return {"specstop": __version__} | {name: getattr(result, name) for name in names}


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


def _span(run: Run, options: Options) -> Span:
    """Where the user gives one end, the rule still gives the other."""
    first, last = (
        None if at is None else run.clock.time(at) for at in (options.own.start, options.own.end)
    )
    if first is not None and last is not None:
        return Span(first - 0.5, last, "given", "You gave this span.", "options")
    span = choose_span(
        Replay(Settings("validation"), also=["loss"]).catch_up(run),
        [s.time for s in run.on_disk],
        last,
    )
    if first is None:
        return span
    run_end = run.on_disk[-1].time if run.on_disk else max(first, span.end)
    return Span(
        first - 0.5,
        span.end if span.end >= first else run_end,
        "given",
        "You gave its start.",
        "options",
    )


def _members(run: Run, span: Span, asked: bool) -> list[Save]:
    if run.on_disk and run.is_lone_model:
        raise RunError(
            f"{run.name} is one checkpoint, so there is nothing to average.",
            "give the folder that holds the run's checkpoints.",
        )
    if not (saves := run.on_disk):
        return []
    if asked and not any(span.start < save.time <= span.end for save in saves):
        first, last = (run.clock.position(saves[i].time) for i in (0, -1))
        raise OptionError(
            f"{run.name} has no checkpoint in that span.",
            say(
                "give {} and {} in {}s, from {} to {}.",
                flag("start"),
                flag("end"),
                run.clock.unit,
                first,
                last,
            ),
        )
    times = members_of(span, [save.time for save in saves])
    return [save for save in saves if save.time in times]


def _skipped(run: Run, span: Span, reader: Reader) -> list[str]:
    """A checkpoint that cannot be read is an error inside the span, and a warning outside it."""
    failed = [s for s in run.skipped if s.error and s.error.message != IS_A_MEAN]
    sound = [save.reading for save in run.saves if save.reading and save.finite]
    positions = arrange([s.counters for s in (*failed, *sound)])[1]
    warnings = []
    for reading, at in zip(failed, positions, strict=False):
        assert reading.error
        error = with_path(reader.locate(reading.path), reading.error)
        if at.position is not None and span.start < at.time <= span.end:
            raise error
        warnings.append(f"Skipped: {error.message}")
    return warnings


def _input(reader: Reader, path: str, share: float) -> Input:
    assert reader.source.listing
    where = reader.locate(path)
    known = (saved for saved in reader.source.listing.candidates if saved.path == path)
    return Input(str(where), next(known, None) or one_checkpoint(where), share)
