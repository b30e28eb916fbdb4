"""One look for every figure, and the way from a figure to a file."""

import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from specstop.commands.results import Checkpoint
from specstop.options import PathLike, Settings
from specstop.spectral.interval import with_interval
from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import TailFit
from specstop.views.output import write_output
from specstop.views.text import shorten

# Okabe and Ito's palette, which the common kinds of colour blindness leave distinct.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, BLACK, GREY = "#56B4E9", "#CC79A7", "#000000", "#999999"
PALETTE = (BLUE, RED, GREEN, PURPLE, ORANGE, SKY, BLACK)
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.titlesize": 10,
    "figure.constrained_layout.use": True,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
    "svg.hashsalt": "specstop",
    "text.usetex": False,
    "text.parse_math": True,
}


def render(draw: Callable[[], Figure], kind: str) -> bytes:
    """The same bytes for the same result: no date is stored."""
    metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        buffer = io.BytesIO()
        draw().savefig(buffer, format=kind, dpi=150, metadata=metadata)
    return buffer.getvalue()


def styled(draw: Callable[[], Figure]) -> Figure:
    with matplotlib.rc_context(STYLE):
        return draw()


def save(draw: Callable[[], Figure], path: PathLike) -> None:
    write_output(path, render(draw, Path(path).suffix[1:].lower()))


def literal(text: object, width: int = 60) -> str:
    """A name as a label that matplotlib does not take for mathematics."""
    return shorten(text, width).replace("$", r"\$")


def floats(values: Iterable[float | None]) -> Floats:
    return np.array([np.nan if value is None else value for value in values], dtype=np.float64)


def line(axes: Axes, x: Floats, y: Floats, color: str, **style: Any) -> None:
    """Points get markers while there are few, or where they have no neighbour to join."""
    known = np.pad(np.isfinite(y), 1)
    marked = known[1:-1] if len(x) <= 40 else known[1:-1] & ~known[:-2] & ~known[2:]
    thin: dict[str, Any] = {"linewidth": 0.7} if len(x) > 300 else {}
    dots = {"marker": "o", "markevery": marked.tolist()} if marked.any() else {}
    axes.plot(x, y, color=color, **(thin | dots | style))


def alpha_line(
    axes: Axes, x: Floats, rows: Sequence[Checkpoint], color: str, **style: Any
) -> Floats:
    """α with its 95% interval. Where a second tail would stretch that, a ring marks the fit."""
    fits = [
        with_interval(row.fit, row.eigenvalues, min(Settings.min_tail, row.fit.n_tail))
        if row.fit and not row.fit.alpha_interval
        else row.fit
        for row in rows
    ]
    values = floats(fit.alpha if fit else None for fit in fits)
    low, high = (floats(_band(fit)[end] if fit else None for fit in fits) for end in (0, 1))
    line(axes, x, values, color, **style)
    if len(x) < 4:
        axes.vlines(x, low, high, color=color, linewidth=0.8)
    else:
        axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    others = floats(fit.other_tail.alpha if fit and fit.other_tail else None for fit in fits)
    if (marked := np.isfinite(others)).any():
        ends = dict.fromkeys(f"{end:.2g}" for end in (np.nanmin(others), np.nanmax(others)))
        label = f"ambiguous: or α = {' to '.join(ends)}"
        axes.scatter(x[marked], values[marked], 14, "none", edgecolors=color, lw=0.6, label=label)
    return values


def _band(fit: TailFit) -> tuple[float, float]:
    other = None if fit.bootstrap else fit.other_tail
    return other.interval_without if other else fit.alpha_range


def alpha_axis(axes: Axes, values: Floats) -> None:
    """A wide interval runs off the top, and does not flatten the line."""
    log_y(axes, values)
    if np.isfinite(values).any():
        axes.set_ylim(top=min(axes.get_ylim()[1], 1.5 * np.nanmax(values)))
    axes.set_ylabel("α, with 95%")
    if rings := [each for each in axes.collections if str(each.get_label())[0] != "_"]:
        axes.legend(handles=rings, loc="upper right")


def log_y(axes: Axes, values: Floats) -> None:
    """A logarithmic axis with plain labels, where the values span enough to need one."""
    known = values[np.isfinite(values) & (values > 0)]
    if not len(known) or (reach := known.max() / known.min()) < 4:
        return
    axes.set_yscale("log")
    log_ticks(axes.yaxis, reach)


def log_ticks(axis: Axis, reach: float) -> None:
    """Several plain labels, however little of a decade the axis spans."""
    if reach < 1000:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5) if reach < 20 else (1, 3)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def is_log_spaced(positions: Iterable[float | None]) -> bool:
    """Whether the first saves would fall on one spot of a linear axis, as the gaps grow."""
    x = np.unique([position for position in positions if position is not None])
    if len(x) < 5 or x[2] - x[0] > np.ptp(x) / 50:
        return False
    return bool(np.median(np.diff(x)[-3:]) >= 8 * np.diff(x)[:2].max())


def position_axis(axes: Axes, unit: str, positions: Iterable[float | None] = ()) -> None:
    axes.set_xlabel(unit)
    if not is_log_spaced(known := [position for position in positions if position is not None]):
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    elif min(known) > 0:
        axes.set_xscale("log")
    else:
        first = min(position for position in known if position > 0)
        axes.set_xscale("symlog", linthresh=first, linscale=0.7)
        axes.set_xlim(-first / 2, 1.5 * max(known))


def only_remark(text: str) -> Figure:
    """In place of a figure whose every panel would be empty."""
    figure = Figure(figsize=(6.5, 1))
    figure.text(0.5, 0.5, text, ha="center", va="center", wrap=True)
    return figure


def remark(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", wrap=True)
