"""One matrix over one run, fitted and ready for a rule, with what the user should know of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Any

from specstop.analysis.options import split
from specstop.analysis.request import Request
from specstop.analysis.results import Checkpoint, Skipped
from specstop.analysis.source import Source
from specstop.checkpoints.loading import said_of
from specstop.checkpoints.positions import Place
from specstop.checkpoints.reading import Reading, Series
from specstop.checkpoints.selection import MatrixInfo, Target
from specstop.checkpoints.storage import PathLike
from specstop.dynamics.trajectory import Point, Trajectory
from specstop.errors import CheckpointError, MatrixError, SpecstopError
from specstop.settings import Settings
from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import TailFit, why_no_fit


class Fits:
    """Makes trajectories, and fits each reading once however often a live run asks."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._points: dict[Reading, Point] = {}

    def trajectory(self, unit: str, placed: list[tuple[Place, Reading]]) -> Trajectory:
        self._points = {reading: self._point(place, reading) for place, reading in placed}
        return Trajectory(unit, tuple(self._points.values()))

    def _point(self, place: Place, reading: Reading) -> Point:
        if known := self._points.get(reading):
            same = (known.position, known.time) == (place.position, place.time)
            return known if same else replace(known, position=place.position, time=place.time)
        assert reading.eigenvalues is not None
        return Point.fitted(place.position, place.time, reading.eigenvalues, self._settings)


@dataclass(frozen=True)
class Subject:
    run: str
    matrix: MatrixInfo
    unit: str
    placed: list[tuple[Place, Reading]]
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]
    deleted: frozenset[Reading] = frozenset()  # their files are gone or were written over

    def spectra(self) -> list[Floats]:
        return [r.eigenvalues for _, r in self.placed if r.eigenvalues is not None]

    def trajectory(self, settings: Settings) -> Trajectory:
        return Fits(settings).trajectory(self.unit, self.placed)

    def row(
        self, index: int, fit: TailFit | None, x_min: float | None, min_tail: int
    ) -> Checkpoint:
        place, reading = self.placed[index]
        spectrum = reading.eigenvalues
        assert spectrum is not None
        reason = None if fit else why_no_fit(spectrum, x_min, min_tail)
        path = reading.path or None
        return Checkpoint(path, place.position, place.epoch, place.step, spectrum, fit, reason)


def open_source(
    path: PathLike, request: Request, options: Mapping[str, Any]
) -> tuple[Source, Settings]:
    settings, read, work = split(options)
    source = Source(path, request, read, work)
    source.refresh()
    return source, settings


def subjects(source: Source) -> tuple[list[Subject], list[tuple[Target, SpecstopError]]]:
    """Each matrix that could be read, and each that could not. Raises if none could."""
    found: list[Subject] = []
    failed: list[tuple[Target, SpecstopError]] = []
    for target, readings in source.grouped():
        try:
            found.append(subject(source, source.assemble(readings)))
        except (CheckpointError, MatrixError) as error:
            failed.append((target, error))
    if not found:
        raise failed[0][1]
    return found, failed


def subject(source: Source, series: Series) -> Subject:
    failures = [(reading.path, reading.error) for reading in series.failed if reading.error]
    if not series.placed:
        path, error = failures[0]
        raise said_of(source.where(path), error)
    first = series.placed[0][1]
    assert first.matrix
    run = source.run
    on_disk = {(c.path, c.version) for c in run.candidates} if run else None
    deleted = [r for _, r in series.placed if on_disk and (r.path, r.version) not in on_disk]
    warnings = [*source.log.warnings, *series.warnings, *first.notes, *assumptions(first.matrix)]
    if source.request.at is None:
        warnings += _history_warnings(series)
    return Subject(
        str(run.root if run else source.location),
        first.matrix,
        series.unit,
        series.placed,
        tuple(Skipped(path, error.message.rstrip(".")) for path, error in failures),
        tuple(warnings),
        frozenset(deleted),
    )


def assumptions(matrix: MatrixInfo) -> list[str]:
    return [f"Assumed for {matrix.key}: {matrix.assumed}."] if matrix.assumed else []


def _history_warnings(series: Series) -> list[str]:
    (start, first), *rest = series.placed
    if not rest:
        return []
    warnings = []
    gap = median(b.time - a.time for (a, _), (b, _) in pairwise(series.placed))
    if start.time > 2.5 * gap and start.time > 0.1 * rest[-1][0].time:
        warnings.append(
            f"The early history is missing: the first checkpoint is at {series.unit} "
            f"{start.position}. The phases need the start of training, so keep every checkpoint "
            "(unset save_total_limit), or record them with `specstop watch RUN --log FILE`."
        )
    if all(first.same_spectrum(reading) for _, reading in rest):
        warnings.append(
            "The matrix never changes: it is frozen, or these checkpoints are copies. "
            "Pick a trained one with --matrix."
        )
    return warnings
