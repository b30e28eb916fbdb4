"""The figure of `survey`."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from specstop.commands.results import ScanResult
from specstop.naming.keys import NAME, layer_of
from specstop.spectral.spectrum import Floats
from specstop.views.figures import style
from specstop.views.figures.style import floats, line, literal

HIGHLIGHTED = 3
ACROSS, MOST_KINDS = 3, 12  # heat maps
GROUPS = 12


def survey_figure(scans: Sequence[ScanResult], default: str | None = None) -> Figure:
    """The first few scans and the default are drawn in colour."""
    if not scans:
        return style.only_remark("No matrix has a fit.")
    kinds = _by_layer(scans)
    deepest = max(map(len, kinds.values()))
    map_height = 0.5 + math.ceil(len(kinds) / ACROSS) * min(3, 0.9 + 0.09 * deepest)
    figure = Figure(figsize=(7.2, map_height + 6.2))
    halves = figure.add_gridspec(2, height_ratios=[map_height, 6.2])
    top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    positions = sorted({row.position or 0 for scan in scans for row in scan})
    names = [scan.matrix.name for scan in scans]
    grids = {quantity: _grid(scans, positions, quantity) for quantity in ("alpha", "x_min")}
    _maps(top, grids["alpha"], kinds, positions, scans[0].unit)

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
        style.position_axis(column[2], scans[0].unit, x)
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


def _by_layer(scans: Sequence[ScanResult]) -> dict[str, dict[int, int]]:
    """For each kind of matrix, such as en.*.s.a.v, the index of each layer's scan."""
    kinds: dict[str, dict[int, int]] = defaultdict(dict)
    for index, scan in enumerate(scans):
        name = scan.matrix.name
        layer = int(name.split(".")[1]) if NAME.fullmatch(name) else layer_of(scan.matrix.key)
        kinds[re.sub(rf"(?<![a-z\d]){layer}(?!\d)", "*", name, count=1)][layer or 0] = index

    def order(kind: str) -> tuple[bool, bool, str, int]:
        return kind[:2] != "en", ".s." not in kind, kind[:-1], "qkvo".find(kind[-1])

    return {kind: kinds[kind] for kind in sorted(list(kinds)[:MOST_KINDS], key=order)}


def _maps(
    part: SubFigure,
    alpha: Floats,
    kinds: dict[str, dict[int, int]],
    positions: list[int],
    unit: str,
) -> None:
    """α by layer and time. A column reaches halfway to the checkpoints beside it."""
    grid = part.subplots(math.ceil(len(kinds) / ACROSS), min(ACROSS, len(kinds)), squeeze=False)
    low, high = np.nanquantile(alpha, [0.02, 0.95])
    for axes, (kind, indices) in zip(grid.flat, kinds.items(), strict=False):
        layers = range(min(indices), max(indices) + 1) if len(indices) > 1 else list(indices)
        values = [alpha[indices[n]] if n in indices else np.nan * alpha[0] for n in layers]
        style.position_axis(axes, unit, positions)
        x = _edges(axes, floats(positions))
        y = np.arange(len(layers) + 1) + layers[0] - 0.5
        image = axes.pcolormesh(x, y, values, cmap="cividis", vmin=low, vmax=high, rasterized=True)
        axes.set(title=literal(kind, 28), xlim=(x[0], x[-1]))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
    for axes in grid[:, 0]:
        axes.set_ylabel("layer")
    for unused in grid.flat[len(kinds) :]:
        unused.remove()
    part.colorbar(image, ax=part.axes, label="α (white: no fit)", extend="both")


def _edges(axes: Axes, positions: Floats) -> Floats:
    scale = axes.xaxis.get_transform()
    x = scale.transform(positions)
    halves = np.diff(x) / 2 if len(x) > 1 else np.array([0.5])
    edges = [x[0] - halves[0], *(x[:-1] + halves[: len(x) - 1]), x[-1] + halves[-1]]
    return np.asarray(scale.inverted().transform(np.array(edges)))


def _curves(axes: Axes, x: Floats, grid: Floats, labels: dict[int, str], name: str) -> None:
    others = [row for row in range(len(grid)) if row not in labels]
    if others:
        faint = max(0.08, min(0.6, 12 / len(others)))
        axes.plot(x, grid[others].T, color=style.GREY, lw=0.6, alpha=faint, rasterized=True)
        axes.plot([], color=style.GREY, lw=0.6, label=f"{len(others)} others")
    for (row, label), colour in zip(labels.items(), style.PALETTE, strict=False):
        line(axes, x, grid[row], colour, label=label)
    axes.set_ylabel(name)
