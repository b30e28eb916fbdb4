"""What every result says of its run: the matrix, the skipped files and the warnings."""

from collections.abc import Mapping
from itertools import pairwise
from statistics import median
from typing import Any

from specstop.commands.results import NO_MATRIX, Checkpoint, FitResult, Skipped
from specstop.errors import SpecstopError
from specstop.naming.targets import MatrixInfo, Target
from specstop.options import Module, Options, PathLike, Settings
from specstop.read.checkpoints.discovery import NoCheckpointsError
from specstop.read.reader import Source
from specstop.read.request import Request
from specstop.read.weights.loading import with_path
from specstop.run.ledger import History
from specstop.run.reading import FittedCheckpoint
from specstop.spectral.tail import TailFit, why_no_fit


def open_source(path: PathLike | Module, request: Request, options: Mapping[str, Any]) -> Source:
    return Source(path, request, Options.of(options)).refresh()


def readable(source: Source) -> tuple[list[History], dict[Target, SpecstopError]]:
    """Each matrix that could be read, and each that could not. Raises if none could."""
    failed: dict[Target, SpecstopError] = {}
    if source.record_only:
        return [source.record_only], failed
    for target, history in source.spectra.histories.items():
        if history.error:
            failed[target] = history.error
        elif not history.checkpoints:
            errors = (with_path(source.where(s.path), s.error) for s in history.failed if s.error)
            empty = NoCheckpointsError(f"{source.location} holds no checkpoint of this job.")
            failed[target] = next(errors, empty)
    if len(failed) == len(source.spectra.histories):
        raise next(iter(failed.values()))
    return [
        history for target, history in source.spectra.histories.items() if target not in failed
    ], failed


def left_out(failed: dict[Target, SpecstopError]) -> tuple[str, ...]:
    return tuple(f"{target.label} is left out: {error.message}" for target, error in failed.items())


def summarise_run(source: Source, history: History, notes: tuple[str, ...] = ()) -> FitResult:
    """A result that has yet to be given its checkpoints."""
    if not history.checkpoints:
        run = str(source.location)
        return FitResult(
            run,
            NO_MATRIX,
            history.unit,
            history.settings,
            (),
            (),
            tuple(dict.fromkeys(source.notes)),
        )
    first = history.checkpoints[0].snapshot
    assert first.matrix
    warnings = [
        *source.spectra.log.warnings,
        *source.notes,
        *history.warnings,
        *first.notes,
        *assumptions(first.matrix),
    ]
    warnings += (
        source.request.remarks(list(source.spectra.histories)) if source.request.patterns else []
    )
    if not source.request.at:
        warnings += _about_the_past(history, source)
    return FitResult(
        str(source.spectra.run.root if source.spectra.run else source.location),
        first.matrix,
        history.unit,
        history.settings,
        (),
        tuple(Skipped(s.path, s.error.message.rstrip(".")) for s in history.failed if s.error),
        tuple(dict.fromkeys([*warnings, *source.spectra.notes, *notes])),
        frozen=first.target.trains is False or history.frozen_since() is history.checkpoints[0],
    )


def row_of(
    checkpoint: FittedCheckpoint, fit: TailFit | None, x_min: float | None, settings: Settings
) -> Checkpoint:
    at, spectrum = checkpoint.at, checkpoint.eigenvalues
    reason = None if fit else why_no_fit(spectrum, x_min, settings.min_tail)
    path = checkpoint.snapshot.path or None
    above = (
        None
        if (top := checkpoint.snapshot.shuffled) is None
        else int((spectrum > top * (1 + 1e-5)).sum())
    )
    return Checkpoint(
        path, at.position, at.epoch, at.step, spectrum, fit, reason, above_shuffled=above
    )


def assumptions(matrix: MatrixInfo) -> list[str]:
    return [f"Assumed for {matrix.key}: {matrix.assumed}."] if matrix.assumed else []


def _about_the_past(history: History, source: Source) -> list[str]:
    checkpoints, warnings = history.checkpoints, []
    if len(checkpoints) < 2:
        return []
    start, gap = checkpoints[0].at, median(b.time - a.time for a, b in pairwise(checkpoints))
    if start.time > 2.5 * gap and start.time > 0.1 * checkpoints[-1].time:
        warnings.append(
            f"The early history is missing: the first checkpoint is at {history.unit} "
            f"{start.position}. The phases need the start of training, so keep every checkpoint "
            "(unset save_total_limit), or record them with `specstop watch RUN --log FILE`."
        )
    if not source.request.everything and (frozen := history.frozen_since()):
        how = f"has been frozen since {history.unit} {frozen.position}"
        if frozen is checkpoints[0]:
            how = "never changes: it is frozen, or these checkpoints are copies"
        other = (
            source.spectra.changing_matrix()
            if frozen is checkpoints[0] and not source.request.patterns
            else None
        )
        advice = (
            f"Pass --matrix {other}, which changes."
            if other
            else "Pick a trained one with --matrix."
        )
        warnings.append(f"The matrix {frozen.snapshot.target.label} {how}. {advice}")
    return warnings
