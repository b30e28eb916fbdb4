"""The tables of a result, as a header and rows, for the terminal, the report and a notebook."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING

from specstop.backtesting.trials import Summary
from specstop.commands.results import FitResult, ScanResult
from specstop.views.text import interval, number, percent, signed, span
from specstop.views.wording import INDICATOR, PHASE_MEANINGS, shape, status_word, yes_no

if TYPE_CHECKING:
    from specstop.commands.survey import SurveyResult


def comparison_table(runs: Sequence[ScanResult]) -> tuple[list[str], list[list[object]]]:
    header = ["run", "unit", "I", "II", "III", "verdict", "keep", "peak", "regret"]
    rows: list[list[object]] = []
    for name, result in zip(run_names(runs), runs, strict=True):
        spans = {phase.phase: span(phase.first, phase.last) for phase in result.phases}
        choices = [result.verdict.position, result.peak and result.peak.position]
        regret = percent(result.validation.regret if result.validation else None, 1)
        rows.append(
            [
                name,
                result.unit,
                *map(spans.get, PHASE_MEANINGS),
                status_word(result),
                *choices,
                regret,
            ]
        )
    return header, rows


def run_names(runs: Sequence[FitResult]) -> list[str]:
    """Without the folders that all of them share at either end."""
    paths = [result.run.removesuffix(".jsonl").split("/") for result in runs]
    for end in (0, -1):
        while min(map(len, paths)) > 1 and len({path[end] for path in paths}) == 1:
            paths = [path[:-1] if end else path[1:] for path in paths]
    return ["/".join(path) for path in paths]


def layer_table(results: Sequence[FitResult]) -> tuple[list[str], list[list[object]]]:
    """Each matrix at its last checkpoint."""
    header = ["matrix", "shape", "α", "95%", "label", "heavy", "α log λ", "rank", "outliers"]
    rows: list[list[object]] = []
    for result in results:
        row, fit = result[-1], result[-1].fit
        law = [number(fit.alpha), interval(fit.alpha_range)] if fit else [None, None]
        words = [row.label, fit and yes_no(fit.heavy_tailed)]
        figures = [number(row.alpha_weighted), number(row.stable_rank), row.above_shuffled]
        name = result.matrix.name.removesuffix(".weight") + " (frozen)" * result.frozen
        rows.append([name, shape(result.matrix), *law, *words, *figures])
    return header, rows


def phase_table(result: ScanResult) -> tuple[list[str], list[list[str]]]:
    header = ["phase", f"{result.unit}s", "median α", "x_min", INDICATOR, "heavy-tailed"]
    rows = []
    for phase in result.phases:
        own = [row for row in result if row.phase == phase.phase]
        fits = [row.fit for row in own if row.fit]
        values = [row.indicator.value for row in own if row.indicator]
        rows.append(
            [
                f"{phase.phase:<3} {PHASE_MEANINGS[phase.phase]}",
                span(phase.first, phase.last),
                number(median(fit.alpha for fit in fits) if fits else None),
                number(median(fit.x_min for fit in fits) if fits else None),
                signed(median(values) if values else None),
                f"{sum(fit.heavy_tailed for fit in fits)} of {len(own)}",
            ]
        )
    return header, rows


def checkpoint_table(result: ScanResult) -> tuple[list[str], list[list[object]]]:
    header = [result.unit, "phase", "α", "x_min", "n_tail", "heavy", "KS allowed", "KS", INDICATOR]
    rows: list[list[object]] = []
    for row in result:
        if (fit := row.fit) is None:
            rows.append([row.position, row.phase, f"no fit: {row.no_fit}"])
            continue
        found = row.indicator
        fixed = (
            [number(found.threshold), number(found.ks), signed(found.value)]
            if found
            else [None] * 3
        )
        free = [number(fit.alpha), number(fit.x_min), fit.n_tail, yes_no(fit.heavy_tailed)]
        rows.append([row.position, row.phase, *free, *fixed])
    return header, rows


def ranking_table(result: SurveyResult) -> tuple[list[str], list[list[object]]]:
    header = ["rank", "matrix", "verdict", result.unit, "heavy-tailed", "jumps", "last α"]
    rows: list[list[object]] = []
    for entry in result.matrices:
        verdict, fit = entry.scan.verdict, entry.scan[-1].fit
        figures = [
            percent(entry.heavy_share),
            number(entry.unsteadiness),
            number(fit.alpha if fit else None),
        ]
        rows.append([entry.rank, entry.name, verdict.status, verdict.position, *figures])
    return header, rows


def summary_table(summary: Sequence[Summary]) -> tuple[list[str], list[list[str]]]:
    return ["mode", "rule", "stops", "mean regret", "worst", "mean saved", "helps", "harms"], [
        [
            s.mode,
            s.rule,
            f"{s.stops} of {s.runs}",
            percent(s.mean_regret, 1),
            percent(s.worst_regret, 1),
            percent(s.mean_saved),
            str(s.helps),
            str(s.harms),
        ]
        for s in summary
    ]
