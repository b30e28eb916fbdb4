"""The figure of `compare`."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specstop.commands.results import ScanResult
from specstop.views.compare import run_names
from specstop.views.figures import style
from specstop.views.figures.scan import loss_curves
from specstop.views.figures.style import floats, line, literal

LABELS = (
    "α, with 95%",
    r"$x_\min$",
    r"$d^* - \tilde d$",
    "R, against the exponential",
    "p",
    "loss (training dashed)",
)


def compare_figure(runs: Sequence[ScanResult]) -> Figure:
    """The runs overlaid, each with a line where its verdict would keep a checkpoint."""
    figure = Figure(figsize=(7.6, 8.6))
    halves = figure.add_gridspec(2, height_ratios=[3.6, 1])
    top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    panels = list(top.subplots(3, 2, sharex=True).flat)
    one_unit = len({result.unit for result in runs}) == 1
    names = [literal(name, 28) for name in run_names(runs)]
    handles = []
    for result, name, colour in zip(runs, names, cycle(style.PALETTE)):
        _overlay(panels, result, colour, one_unit)
        handles += panels[0].plot([], color=colour, label=f" {name}")
    for axes, label in zip(panels, LABELS, strict=True):
        axes.set_ylabel(label)
    for axes in panels[:2]:
        style.log_y(
            axes,
            np.concatenate(
                [
                    floats([]),
                    *(drawn.get_ydata() for drawn in axes.lines if drawn.get_linestyle() != ":"),
                ]
            ),
        )
    for axes, level in zip(panels[2:5], (0, 0, runs[0].settings.p_threshold), strict=True):
        axes.axhline(level, color=style.GREY, linewidth=0.6)
    for axes in panels[4:]:
        style.position_axis(axes, runs[0].unit if one_unit else "share of the run (%)")
    handles += panels[0].plot([], ":", color=style.BLACK, label="recommended stop")
    top.legend(handles=handles, loc="outside upper center", ncols=min(4, len(handles)))

    alphas = [floats(row.fit.alpha for row in result if row.fit) for result in runs]
    pooled = np.concatenate(alphas)
    edges = np.histogram_bin_edges(
        pooled.clip(max=np.quantile(pooled, 0.95)) if pooled.size else [1, 2], 20
    )
    row = bottom.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)[0]
    for axes, values, name, colour in zip(row, alphas, names, cycle(style.PALETTE)):
        axes.hist(values[values <= edges[-1]], edges, color=colour)
        beyond = int((values > edges[-1]).sum())
        axes.set(xlabel=f"α ({beyond} beyond)" if beyond else "α", title=name[-100 // len(runs) :])
    row[0].set_ylabel("checkpoints")
    return figure


def _overlay(panels: list[Axes], result: ScanResult, colour: str, one_unit: bool) -> None:
    curves = loss_curves(result)
    x, fits = floats(row.position or 0 for row in result), [row.fit for row in result]
    scale = (
        1
        if one_unit
        else 100 / max(1, *x, *(t for times, _ in curves.values() for t in times[-1:]))
    )
    x *= scale
    style.alpha_line(panels[0], x, result.checkpoints, colour)
    line(
        panels[2],
        x,
        floats(row.indicator.value if row.indicator else None for row in result),
        colour,
    )
    for index, name in ((1, "x_min"), (3, "R"), (4, "p")):
        line(panels[index], x, floats(getattr(fit, name, None) for fit in fits), colour)
    for name, dashes in (
        ("training loss", "--"),
        (result.validation.metric if result.validation else "", "-"),
    ):
        if "loss" in name and name in curves:
            panels[5].plot(
                curves[name][0] * scale, curves[name][1], color=colour, linestyle=dashes, lw=1
            )
    if result.verdict.should_stop and result.verdict.position is not None:
        for axes in panels:
            axes.axvline(result.verdict.position * scale, color=colour, linestyle=":")
