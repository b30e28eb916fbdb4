"""fit: Algorithm 1 on each checkpoint, or on one array."""

from dataclasses import replace
from typing import Any, Unpack

from specstop.analysis.options import Options
from specstop.analysis.request import Request
from specstop.analysis.results import FitResult
from specstop.analysis.scan import with_failures
from specstop.analysis.subject import Subject, open_source, subjects
from specstop.checkpoints.selection import is_pattern
from specstop.checkpoints.storage import PathLike
from specstop.errors import OptionError
from specstop.settings import Settings, check_count
from specstop.spectral.lognormal import compare_with_lognormal
from specstop.spectral.spectrum import Floats, as_matrix, eigenvalues
from specstop.spectral.tail import TailFit, fit_tail, tail_logs


def fit(
    path: PathLike = ".",
    matrix: str | None = None,
    *,
    at: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Algorithm 1 on every checkpoint, or on the one at position `at`, as a FitResult.

    With `*` in `matrix`, a list with one for each match.
    """
    if at is not None:
        check_count("--at", at, least=0)
    source, settings = open_source(path, Request.of(matrix, at), options)
    results = [_fit_subject(subject, at, settings) for subject in with_failures(*subjects(source))]
    return results if is_pattern(matrix) else results[0]


def fit_matrix(
    weight: Any, x_min: float | None = None, *, p_threshold: float = 0.1, min_tail: int = 10
) -> TailFit | None:
    """Algorithm 1 on a 2-D array or tensor. None where its spectrum has no tail to fit."""
    settings = Settings(x_min=x_min, p_threshold=p_threshold, min_tail=min_tail)
    return _full_fit(eigenvalues(as_matrix(weight)), settings)


def _full_fit(spectrum: Floats, settings: Settings) -> TailFit | None:
    found = fit_tail(spectrum, settings.fixed_x_min, settings.min_tail, settings.p_threshold)
    if found is None:
        return None
    return replace(found, lognormal=compare_with_lognormal(tail_logs(spectrum, found.x_min)))


def _fit_subject(subject: Subject, at: int | None, settings: Settings) -> FitResult:
    positions = [place.position for place, _ in subject.placed]
    if at is not None and at not in positions:
        known = sorted((p for p in positions if p is not None), key=lambda p: abs(p - at))
        nearest = ", ".join(map(str, sorted(known[:4])))
        raise OptionError(
            f"{subject.run} has no readable checkpoint at {subject.unit} {at}.",
            f"the nearest are: {nearest}." if known else "leave out --at.",
        )
    rows = tuple(
        subject.row(i, _full_fit(spectrum, settings), settings.fixed_x_min, settings.min_tail)
        for i, spectrum in enumerate(subject.spectra())
        if at in (None, positions[i])
    )
    used = replace(settings, x_min=settings.fixed_x_min)
    return FitResult(
        subject.run, subject.matrix, subject.unit, used, rows, subject.skipped, subject.warnings
    )
