"""The figure of `fit --all`: α by depth."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle

from matplotlib.figure import Figure

from specstop.commands.results import FitResult
from specstop.naming.keys import layer_of
from specstop.views.figures import style
from specstop.views.figures.style import floats, literal

LEGEND = 21


def layers_figure(results: Sequence[FitResult]) -> Figure:
    """A line for each kind of matrix, at the last checkpoint."""
    kinds: dict[str, list[FitResult]] = defaultdict(list)
    for result in results:
        name, inside = result.matrix.name, layer_of(result.matrix.key) is not None
        kinds[re.sub(r"(?<![a-z\d])\d+", "*", name, count=1) if inside else name].append(result)
    figure = Figure(figsize=(7.6, 4.4))
    axes = figure.subplots()
    looks = ((colour, mark) for mark in cycle("osD^v") for colour in style.PALETTE)
    for index, ((kind, own), (colour, mark)) in enumerate(zip(kinds.items(), looks, strict=False)):
        fitted = [(layer_of(r.matrix.key), fit) for r in own if (fit := r[-1].fit)]
        fitted.sort(key=lambda pair: pair[0] or 0)
        x = floats(-1 if layer is None else layer for layer, _ in fitted) + 0.5 * (
            index / len(kinds) - 0.5
        )
        label = literal(kind.removesuffix(".weight"), 30)
        if fitted:
            axes.plot(
                x,
                [fit.alpha for _, fit in fitted],
                marker=mark,
                color=colour,
                lw=0.8,
                label=f" {label}",
            )
            low, high = zip(*(fit.alpha_range for _, fit in fitted), strict=True)
            axes.vlines(x, low, high, color=colour, lw=0.6)
    style.log_y(axes, floats(last.alpha for r in results if (last := r[-1].fit)))
    style.position_axis(axes, "layer (−1: outside the layers)")
    end = results[0][-1].position
    title = literal(results[0].run) + ("" if end is None else f" at {results[0].unit} {end}")
    axes.set(ylabel="α, with 95%", title=title)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles[:LEGEND], labels[:LEGEND], loc="outside right upper")
    return figure
