"""The view of one matrix's fits."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

from specstop.commands.results import MEASURES, Checkpoint, FitResult
from specstop.naming.keys import layer_of
from specstop.spectral.tail import Comparison, OtherTail, TailFit
from specstop.views.common import (
    checkpoint_start,
    heading,
    row_start,
    run_document,
    skips_and_warnings,
    yes_no,
)
from specstop.views.machine import Document, Row, columns_of, grid_of, shape_cell
from specstop.views.text import Grid, interval, number, plural, probability, shorten, table, wrap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BOOTSTRAP_COLUMNS = ("alpha_low", "alpha_high", "x_min_low", "x_min_high", "bootstrap_p")


SUMMARY = ["position", "alpha", "alpha_from", "alpha_to", "x_min", "n_tail", "heavy_tailed"]


def notices(result: FitResult) -> list[str]:
    return skips_and_warnings([result])


def lines(result: FitResult) -> list[str]:
    if len(result) == 1:
        return [*heading(result), "", *_one_fit(result[0], result.settings.p_threshold)]
    header = [
        result.unit,
        "x_min",
        "tail",
        "α",
        "95%",
        "KS",
        "R",
        "p",
        "R logn",
        "p logn",
        "heavy",
    ]
    rows: list[list[object]] = []
    for row in result:
        if (f := row.fit) is None or f.lognormal is None:
            rows.append([row.position, f"no fit: {row.no_fit}"])
            continue
        law = [number(f.x_min), f.n_tail, marked_alpha(f), interval(f.alpha_range)]
        tests = [f"{f.R:.1f}", probability(f.p), f"{f.lognormal.R:.1f}", probability(f.lognormal.p)]
        rows.append([row.position, *law, f"{f.ks:.3f}", *tests, yes_no(f.heavy_tailed)])
    heavy = sum(row.fit.heavy_tailed for row in result if row.fit)
    legend = (
        f"Heavy-tailed at {heavy} of {len(result)}: R > 0 and p < {result.settings.p_threshold:g} "
        "against the exponential. The two marked logn are against the "
        "log-normal. KS is the distance from the power law."
    )
    return [
        *heading(result),
        "",
        *table(header, rows, left=0),
        "",
        *wrap(legend),
        *_further(result),
    ]


def _further(result: FitResult) -> list[str]:
    """The test against a cut-off, and any bootstrap, for which the first table has no room."""
    fits = [(row.position, row.fit) for row in result if row.fit]
    cut = sum(fit.truncated.p < result.settings.p_threshold for _, fit in fits if fit.truncated)
    lines = wrap(f"An exponential cut-off fits significantly better at {cut} of {len(fits)}.")
    if others := [(at, fit.other_tail) for at, fit in fits if fit.other_tail]:
        lines += wrap(
            f"* Ambiguous at {len(others)} of {len(fits)}: another tail fits about as well, and "
            f"the interval covers both. At {result.unit} {others[-1][0]} it has "
            f"{_other_tail(others[-1][1])}. --csv has the other α of each."
        )
    rows = [
        [position, from_to(found.alpha), from_to(found.x_min), probability(found.p)]
        for position, fit in fits
        if (found := fit.bootstrap)
    ]
    header = [result.unit, "α, 95%", "x_min, 95%", "goodness of fit p"]
    return lines + (["", *table(header, rows, left=0)] if rows else [])


def marked_alpha(fit: TailFit) -> str:
    return ("*" if fit.other_tail else "") + number(fit.alpha)


def _other_tail(tail: OtherTail) -> str:
    return f"α {number(tail.alpha)}, from {tail.n_tail} eigenvalues above {number(tail.x_min)}"


def from_to(ends: tuple[float, float]) -> str:
    return f"{number(ends[0])} to {number(ends[1])}"


def _one_fit(row: Checkpoint, p_threshold: float) -> list[str]:
    if (f := row.fit) is None or f.lognormal is None or f.truncated is None:
        return wrap(f"No fit: {row.no_fit}.")
    entries = {
        "checkpoint": shorten(row.path or "", 55),
        "λ_max": number(row.lambda_max, 4),
        "x_min": number(f.x_min, 4),
        "n_tail": f"{f.n_tail} of {row.n_eigenvalues}",
        "α": f"{f.alpha:.3f}",
        "α, 95%": from_to(f.alpha_range),
        **({"ambiguous": f"as good: {_other_tail(f.other_tail)}"} if f.other_tail else {}),
        "KS distance": number(f.ks),
        "exponential rate": number(f.exp_rate, 4),
        "against exponential": f"R = {f.R:.2f}, p = {f.p:.3g}",
        "against log-normal": f"R = {f.lognormal.R:.2f}, p = {f.lognormal.p:.3g}",
        "against a cut-off": f"R = {f.truncated.R:.2f}, p = {f.truncated.p:.3g}",
        "heavy-tailed": f"{yes_no(f.heavy_tailed)} (needs R > 0 and p < {p_threshold:g})",
    }
    if found := f.bootstrap:
        entries |= {
            "x_min, 95%": from_to(found.x_min),
            "goodness of fit": f"p = {found.p:.3g}, from {plural(found.replicates, 'replicate')}",
        }
    return [f"{name:<21}{value}" for name, value in entries.items()]


def summary(result: FitResult) -> tuple[str, Grid]:
    return result.matrix.name, grid_of(rows(result), SUMMARY)


def document(result: FitResult) -> Document:
    return run_document(result, [_checkpoint(row) for row in result], {})


def _checkpoint(row: Checkpoint) -> Document:
    fit = asdict(row.fit) if row.fit else {}
    beside = {"alpha_interval": fit.pop("alpha_interval", None), "label": row.label}
    other = fit.pop("other_tail", None)
    beside |= {"ambiguous": bool(other), "other_tail": other}
    measures = {name: getattr(row, name) for name in MEASURES}
    return checkpoint_start(row) | {"fit": fit or None} | measures | beside


def rows(result: FitResult) -> Iterable[Row]:
    return (_fitted(result, row) for row in result)


def _fitted(result: FitResult, row: Checkpoint) -> Row:
    fit, matrix = row.fit, result.matrix
    own = row_start(row) | columns_of(Comparison, fit and fit.lognormal, "lognormal_")
    own |= {"matrix": matrix.name} | columns_of(Comparison, fit and fit.truncated, "truncated_")
    found = fit.bootstrap if fit else None
    figures = (*found.alpha, *found.x_min, found.p) if found else (None,) * 5
    own |= dict(zip(BOOTSTRAP_COLUMNS, figures, strict=True))
    own |= {"key": matrix.key, "layer": layer_of(matrix.key), "shape": shape_cell(matrix)}
    own |= {name: getattr(row, name) for name in MEASURES}
    own["alpha_from"], own["alpha_to"] = fit.alpha_range if fit else (None, None)
    other = fit and fit.other_tail and fit.other_tail.alpha
    return own | {"label": row.label, "frozen": result.frozen, "other_alpha": other}


def figure(result: FitResult) -> "Figure":
    from specstop.views.figures.fit import fit_figure

    return fit_figure(result)
