"""Results as a DataFrame, a figure and a short HTML table."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape
from itertools import islice
from typing import TYPE_CHECKING, Any

from specstop.commands.backtest import BacktestResult
from specstop.commands.compare import CompareResult
from specstop.commands.diff import DiffResult
from specstop.commands.matrices import Listed
from specstop.commands.results import FitResult, ScanResult
from specstop.commands.survey import SurveyResult
from specstop.errors import OptionError, import_extra
from specstop.spectral.calibration import Calibration
from specstop.views import spreadsheet, tables, wording
from specstop.views.diff import group_table
from specstop.views.diff import headline as diff_headline
from specstop.views.text import NONE, safe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_ROWS = 12
TABLES: dict[type, Callable[[Any], Iterable[spreadsheet.Row]]] = {
    BacktestResult: spreadsheet.backtest,
    Calibration: spreadsheet.calibration,
    CompareResult: spreadsheet.compare,
    DiffResult: spreadsheet.diff,
    SurveyResult: spreadsheet.survey,
}


def _rows(result: Any) -> Iterable[spreadsheet.Row]:
    if not isinstance(result, list):
        return TABLES[type(result)](result) if type(result) in TABLES else _rows([result])
    listed = bool(result) and isinstance(result[0], Listed)
    return spreadsheet.matrices(result) if listed else spreadsheet.checkpoints(result)


def to_pandas(result: object) -> Any:
    return import_extra("pandas", "pandas", "to_pandas").DataFrame(list(_rows(result)))


def drawing(result: Any) -> "Callable[[], Figure]":
    from specstop.views.figures import (
        backtest,
        calibration,
        compare,
        diff,
        fit,
        layers,
        scan,
        survey,
    )

    match result:
        case ScanResult():
            return partial(scan.scan_figure, result)
        case FitResult():
            return partial(fit.fit_figure, result)
        case BacktestResult():
            return partial(backtest.backtest_figure, result.runs)
        case Calibration():
            return partial(calibration.calibration_figure, result)
        case CompareResult():
            return partial(compare.compare_figure, result.runs)
        case DiffResult():
            return partial(diff.diff_figure, result)
        case SurveyResult():
            default = result.default.name if result.default else None
            return partial(survey.survey_figure, [entry.scan for entry in result.matrices], default)
        case [FitResult() as only]:
            return drawing(only)
        case [ScanResult(), *_]:
            return partial(survey.survey_figure, result)
        case [FitResult(), *_]:
            return partial(layers.layers_figure, result)
    raise OptionError("a list of matrices has no figure.", "plot fit(path, all=True).")


def plot(result: object) -> "Figure":
    from specstop.views.figures import style

    figure = style.styled(drawing(result))
    # A notebook draws a Figure by itself only once pyplot has been used.
    figure._repr_png_ = partial(style.render, lambda: figure, "png")  # type: ignore[attr-defined]
    return figure


def to_html(result: object) -> str:
    caption, (header, rows) = _summary(result)
    lines = [f"<caption>{escape(safe(caption))}</caption>", _line("th", header)]
    lines += [_line("td", row) for row in islice(rows, SHOWN_ROWS)]
    if len(rows) > SHOWN_ROWS:
        lines.append(_line("td", [f"and {len(rows) - SHOWN_ROWS} more: see to_pandas()"]))
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</table>'


def _summary(result: Any) -> tuple[str, tuple[Sequence[str], Sequence[Sequence[object]]]]:
    match result:
        case ScanResult():
            caption = " ".join([wording.headline(result), *wording.explanation(result)])
            return caption, tables.phase_table(result)
        case BacktestResult():
            return "Each rule and baseline, live", tables.summary_table(
                [s for s in result.summary if s.mode == "live"]
            )
        case CompareResult():
            return "Runs side by side", tables.comparison_table(result.runs)
        case DiffResult():
            return diff_headline(result), group_table("kind", result.by_kind)
        case SurveyResult():
            return result.run, tables.ranking_table(result)
        case [FitResult() as first, *_]:
            return first.run, tables.layer_table(result)
    rows = list(_rows(result))
    fitted = isinstance(result, FitResult)
    header = (
        ["position", "alpha", "alpha_from", "alpha_to", "x_min", "n_tail", "heavy_tailed"]
        if fitted
        else [*rows[0]]
    )
    return result.matrix.name if fitted else "", (
        header,
        [[row[name] for name in header] for row in rows],
    )


def _line(tag: str, cells: Sequence[object]) -> str:
    texts = (NONE if c is None else f"{c:.4g}" if isinstance(c, float) else safe(c) for c in cells)
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"
