"""Results as CSV. The columns do not depend on the data."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields

from specstop.analysis.backtest import BacktestResult
from specstop.analysis.matrices import Listed
from specstop.analysis.results import FitResult
from specstop.analysis.survey import SurveyResult
from specstop.render import wording
from specstop.render.text import safe
from specstop.spectral.calibration import Calibration
from specstop.spectral.indicator import Indicator
from specstop.spectral.tail import Comparison, TailFit

Row = dict[str, object]
CHECKPOINT_COLUMNS = ("path", "position", "epoch", "step", "n_eigenvalues", "lambda_max")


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
    names = [field.name for field in fields(kind) if field.name != "lognormal"]
    return {prefix + name: getattr(record, name, None) for name in names}


def checkpoints(results: Sequence[FitResult]) -> Iterable[Row]:
    for result in results:
        for row in result:
            own = {name: getattr(row, name) for name in CHECKPOINT_COLUMNS}
            own |= _columns(TailFit, row.fit)
            if row.phase is None:
                own |= _columns(Comparison, row.fit and row.fit.lognormal, "lognormal_")
            else:
                own |= {"phase": row.phase} | _columns(Indicator, row.indicator, "indicator_")
            yield own | {"matrix": result.matrix.name}


def calibration(result: Calibration) -> Iterable[Row]:
    for cell in result.cells:
        own: Row = {"alpha": cell.alpha, "n_tail": cell.n_tail, "trials": cell.trials}
        quantiles = {f"q{level}": value for level, value in cell.quantiles.items()}
        yield own | quantiles | {"max": cell.max, "C": result.C}


def matrices(listed: Sequence[Listed]) -> Iterable[Row]:
    return (vars(matrix) | {"shape": wording.shape(matrix).replace("×", "x")} for matrix in listed)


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
