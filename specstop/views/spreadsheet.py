"""Results as CSV. The columns do not depend on the data."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import product
from typing import TYPE_CHECKING

from specstop.commands.results import FIT_ONLY, MEASURES, Checkpoint, FitResult, ScanResult
from specstop.naming.keys import layer_of
from specstop.naming.targets import MatrixInfo
from specstop.rules.verdict import Measurement
from specstop.spectral.indicator import Indicator
from specstop.spectral.tail import Comparison, TailFit
from specstop.views import wording
from specstop.views.text import safe

if TYPE_CHECKING:
    from specstop.commands.average import AverageResult
    from specstop.commands.backtest import BacktestResult
    from specstop.commands.compare import CompareResult
    from specstop.commands.diff import DiffResult
    from specstop.commands.matrices import Listed
    from specstop.commands.survey import SurveyResult
    from specstop.spectral.calibration import Calibration

Row = dict[str, object]
CHECKPOINT_COLUMNS = ("path", "position", "epoch", "step", "n_eigenvalues", "lambda_max")
BOOTSTRAP_COLUMNS = ("alpha_low", "alpha_high", "x_min_low", "x_min_high", "bootstrap_p")
FIGURES = ("movement", "memorising")


def dumps(rows: Iterable[Row], header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for index, row in enumerate(rows):
        if header and not index:
            writer.writerow(row)
        writer.writerow(map(_cell, row.values()))
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    # A spreadsheet would run a cell that starts like a formula.
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + safe(value)


def _columns(kind: type, record: object, prefix: str = "") -> Row:
    names = [field.name for field in fields(kind) if field.name not in FIT_ONLY]
    return {prefix + name: getattr(record, name, None) for name in names}


def checkpoints(results: Sequence[FitResult]) -> Iterable[Row]:
    for result in results:
        if isinstance(result, ScanResult):
            yield from (scanned(result, row) for row in result)
            yield from _loss_tests(result) if not len(result) else ()
        else:
            yield from (_fitted(result, row) for row in result)


def _start(row: Checkpoint | None) -> Row:
    own = {name: getattr(row, name, None) for name in CHECKPOINT_COLUMNS}
    return own | _columns(TailFit, row and row.fit)


def scanned(result: ScanResult, row: Checkpoint | None, figures: Sequence[Measurement] = ()) -> Row:
    own = _start(row) | {"phase": row and row.phase}
    own |= _columns(Indicator, row and row.indicator, "indicator_")
    own["matrix"] = result.matrix.name or None
    return own | figure_columns(row.figures if row else figures)


def watched(result: ScanResult) -> Row:
    """The latest row with the verdict so far, whose column came before those of the figures."""
    row = scanned(result, result[-1] if len(result) else None)
    figures = {name: row.pop(name) for name in figure_columns(())}
    return row | {"status": result.verdict.status} | figures


def figure_columns(figures: Sequence[Measurement]) -> Row:
    own: Row = dict.fromkeys(name + end for name in FIGURES for end in ("", "_limit"))
    for figure in figures:
        own |= {figure.name: figure.value, f"{figure.name}_limit": figure.limit}
    return own


def _loss_tests(result: ScanResult) -> Iterable[Row]:
    """Without checkpoints, a row for each test of the training loss."""
    for test in result.training.looks if result.training else ():
        yield scanned(result, None, [test.figure]) | {
            "position": round(test.time),
            "epoch": test.passes,
        }
    if not (result.training and result.training.looks):
        yield scanned(result, None)


def _fitted(result: FitResult, row: Checkpoint) -> Row:
    fit, matrix = row.fit, result.matrix
    own = _start(row) | _columns(Comparison, fit and fit.lognormal, "lognormal_")
    own |= {"matrix": matrix.name} | _columns(Comparison, fit and fit.truncated, "truncated_")
    found = fit.bootstrap if fit else None
    figures = (*found.alpha, *found.x_min, found.p) if found else (None,) * 5
    own |= dict(zip(BOOTSTRAP_COLUMNS, figures, strict=True))
    own |= {"key": matrix.key, "layer": layer_of(matrix.key), "shape": _shape(matrix)}
    own |= {name: getattr(row, name) for name in MEASURES}
    own["alpha_from"], own["alpha_to"] = fit.alpha_range if fit else (None, None)
    return own | {"label": row.label, "frozen": result.frozen}


def _shape(matrix: MatrixInfo) -> str:
    return "x".join(map(str, matrix.shape))


def compare(result: CompareResult) -> Iterable[Row]:
    for run in result.runs:
        own: Row = {"run": run.run, "matrix": run.matrix.name or None, "unit": run.unit}
        phases = {phase.phase: phase for phase in run.phases}
        for name, end in product(wording.PHASE_MEANINGS, ("first", "last")):
            own[f"phase_{name}_{end}"] = getattr(phases.get(name), end, None)
        own |= {
            key: getattr(run.verdict, key)
            for key in ("status", "position", "known_at", "reason_code")
        }
        yield own | {
            "peak": run.peak and run.peak.position,
            "regret": run.validation and run.validation.regret,
            "path": run.verdict.path,
            "kept_by": run.verdict.kept_by,
            "finished": run.finished,
        }


def average(result: AverageResult) -> Iterable[Row]:
    """A row for each checkpoint of the mean."""
    shared = {name: getattr(result, name) for name in ("unit", "start", "end", "reason_code")}
    for path in result.checkpoints or [None]:
        yield {"path": path, **shared, "output": result.output}


def diff(result: DiffResult) -> Iterable[Row]:
    return (vars(m) | {"shape": "x".join(map(str, m.shape))} for m in result.matrices)


def calibration(result: Calibration) -> Iterable[Row]:
    for cell in result.cells:
        own: Row = {"alpha": cell.alpha, "n_tail": cell.n_tail, "trials": cell.trials}
        quantiles = {f"q{level}": value for level, value in cell.quantiles.items()}
        yield own | quantiles | {"max": cell.max, "C": result.C}


def matrices(listed: Sequence[Listed]) -> Iterable[Row]:
    return (vars(matrix) | {"shape": _shape(matrix)} for matrix in listed)


def survey(result: SurveyResult) -> Iterable[Row]:
    names = ("rank", "name", "key", "heavy_share", "unsteadiness", "status", "position", "reason")
    for entry in result.matrices:
        verdict = entry.scan.verdict
        own = (entry.rank, entry.name, entry.scan.matrix.key, entry.heavy_share, entry.unsteadiness)
        yield dict(
            zip(names, (*own, verdict.status, verdict.position, verdict.reason), strict=True)
        )
    for unfitted in result.unfitted:
        yield dict.fromkeys(names) | vars(unfitted)


def backtest(result: BacktestResult) -> Iterable[Row]:
    return ({"run": run.run} | vars(trial) for run in result.runs for trial in run.trials)
