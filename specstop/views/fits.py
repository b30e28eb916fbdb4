"""The view of the fits of several matrices, or of every layer."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from specstop.commands.results import FitResult
from specstop.views import fit
from specstop.views.common import heading, shape, skips_and_warnings, yes_no
from specstop.views.fit import marked_alpha
from specstop.views.machine import Document, Row
from specstop.views.text import Grid, columns, interval, named_table, number, wrap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

notices = skips_and_warnings


def lines(results: Sequence[FitResult], every_layer: bool = False) -> list[str]:
    if every_layer:
        return _layers(results)
    return [line for result in results for line in ("", *fit.lines(result))][1:]


def _layers(results: Sequence[FitResult]) -> list[str]:
    header, rows = layer_table(results)
    shown = range(len(header)) if columns() >= 100 else (0, 1, 2, 3, 4, 7)
    header, cells = [header[i] for i in shown], [[row[i] for i in shown] for row in rows]
    labels = Counter(result[-1].label or "too unsure for one" for result in results)
    counts = ", ".join(f"{count} {label}" for label, count in sorted(labels.items()))
    frozen, last = sum(result.frozen for result in results), results[0][-1].position
    notes = [
        f"Labels: {counts}. They follow WeightWatcher's convention: α below 2 is over-trained, "
        "and above 6 under-trained. One is given only if the whole 95% interval agrees, and that "
        "allows for the choice of x_min.",
    ]
    if any(own.other_tail for result in results if (own := result[-1].fit)):
        notes.append("A * marks an ambiguous fit: another tail, with another α, is about as good.")
    if frozen:
        notes.append(f"{frozen} of {len(results)} are frozen: the training left them as they were.")
    meanings = "Rank is the stable rank."
    if "outliers" in header:
        meanings += (
            " α log λ is α times log10 λ_max. Outliers lie above every eigenvalue of the same "
            "entries shuffled."
        )
    earlier = (
        f", and the checkpoints before {results[0].unit} {last}" if len(results[0]) > 1 else ""
    )
    notes.append(f"{meanings} --csv has whole keys and more columns{earlier}.")
    legend = [line for note in notes for line in wrap(note)]
    return [heading(results[0])[0], "", *named_table(header, cells), "", *legend]


def layer_table(results: Sequence[FitResult]) -> Grid:
    """Each matrix at its last checkpoint."""
    header = ["matrix", "shape", "α", "95%", "label", "heavy", "α log λ", "rank", "outliers"]
    rows: list[list[object]] = []
    for result in results:
        row, fit = result[-1], result[-1].fit
        law = [marked_alpha(fit), interval(fit.alpha_range)] if fit else [None, None]
        words = [row.label, fit and yes_no(fit.heavy_tailed)]
        figures = [number(row.alpha_weighted), number(row.stable_rank), row.above_shuffled]
        name = result.matrix.name.removesuffix(".weight") + (" (frozen)" if result.frozen else "")
        rows.append([name, shape(result.matrix), *law, *words, *figures])
    return header, rows


def summary(results: Sequence[FitResult]) -> tuple[str, Grid]:
    return results[0].run, layer_table(results)


def document(results: Sequence[FitResult]) -> Document:
    return {"results": [fit.document(result) for result in results]}


def rows(results: Sequence[FitResult]) -> Iterable[Row]:
    return (row for result in results for row in fit.rows(result))


def figure(results: Sequence[FitResult]) -> "Figure":
    from specstop.views.figures.layers import layers_figure

    return layers_figure(results) if results[1:] else fit.figure(results[0])
