"""The figure of `survey`."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from specstop.commands.results import ScanResult
from specstop.spectral.spectrum import Floats
from specstop.views.figures import style
from specstop.views.figures.style import floats, line, literal

HIGHLIGHTED = 3
LABELLED_ROWS = 40
GROUPS = 12


def survey_figure(scans: Sequence[ScanResult], default: str | None = None) -> Figure:
    """The first few scans and the default are drawn in colour."""
    map_height = 1.2 + 0.14 * min(len(scans), LABELLED_ROWS)
    figure = Figure(figsize=(7.2, map_height + 6.2))
    if not scans:
        style.remark(figure.subplots(), "no matrix has a fit")
        return figure
    halves = figure.add_gridspec(2, height_ratios=[map_height, 6.2])
    top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    positions = sorted({row.position or 0 for scan in scans for row in scan})
    names = [scan.matrix.name for scan in scans]
    grids = {quantity: _grid(scans, positions, quantity) for quantity in ("alpha", "x_min")}
    _map(top, grids["alpha"], names, positions, scans[0].unit)

    chosen = list(
        dict.fromkeys(
            [
                *range(min(HIGHLIGHTED, len(names))),
                *([names.index(default)] if default in names else []),
            ]
        )
    )
    labels = {
        i: literal(names[i], 24) + (" (default)" if names[i] == default else "") for i in chosen
    }
    size = max(2, math.ceil(len(positions) / GROUPS))
    x = floats(positions)
    centres = _grouped(x[np.newaxis], size)[0][0]
    panels = bottom.subplots(3, 2, sharex=True)
    for column, symbol, grid in zip(panels.T, ("α", r"$x_\min$"), grids.values(), strict=True):
        mean, deviation = _grouped(grid, size)
        _curves(column[0], x, grid, labels, symbol)
        _curves(column[1], centres, mean, labels, f"mean {symbol}, groups of {size}")
        _curves(column[2], centres, deviation, labels, f"deviation of {symbol}")
        style.log_y(column[0], grid)
        style.log_y(column[1], mean)
        style.position_axis(column[2], scans[0].unit)
    bottom.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _grid(scans: Sequence[ScanResult], positions: list[int], quantity: str) -> Floats:
    fits = [{row.position or 0: row.fit for row in scan} for scan in scans]
    return np.array(
        [floats(getattr(own.get(p), quantity, None) for p in positions) for own in fits]
    )


def _grouped(grid: Floats, size: int) -> tuple[Floats, Floats]:
    """The mean and standard deviation of each row's groups of consecutive checkpoints."""
    parts = np.array_split(np.ma.masked_invalid(grid), max(1, grid.shape[1] // size), axis=1)
    means = np.ma.stack([part.mean(axis=1) for part in parts], axis=1)
    deviations = np.ma.stack([part.std(axis=1) for part in parts], axis=1)
    return means.filled(np.nan), deviations.filled(np.nan)


def _map(part: SubFigure, alpha: Floats, names: list[str], positions: list[int], unit: str) -> None:
    axes = part.subplots()
    known = alpha[np.isfinite(alpha)]
    low, high = np.quantile(known, [0.02, 0.95]) if len(known) else (1, 6)
    image = axes.imshow(
        alpha, "cividis", aspect="auto", interpolation="nearest", vmin=low, vmax=high
    )
    part.colorbar(image, ax=axes, label="α (white: no fit)", extend="both")
    rows = range(0, len(names), math.ceil(len(names) / LABELLED_ROWS))
    axes.set_yticks(rows, [literal(names[row], 30) for row in rows], fontsize=7)
    columns = ticker.MaxNLocator(8, integer=True).tick_values(0, len(positions) - 1)
    shown = sorted({int(column) for column in columns if 0 <= column < len(positions)})
    axes.set_xticks(shown, [str(positions[column]) for column in shown])
    axes.set(xlabel=unit, ylabel="matrix")


def _curves(axes: Axes, x: Floats, grid: Floats, labels: dict[int, str], name: str) -> None:
    others = [row for row in range(len(grid)) if row not in labels]
    if others:
        faint = max(0.08, min(0.6, 12 / len(others)))
        axes.plot(x, grid[others].T, color=style.GREY, lw=0.6, alpha=faint, rasterized=True)
        axes.plot([], color=style.GREY, lw=0.6, label=f"{len(others)} others")
    for (row, label), colour in zip(labels.items(), style.PALETTE, strict=False):
        line(axes, x, grid[row], colour, label=label)
    axes.set_ylabel(name)
