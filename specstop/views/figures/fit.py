"""The figures of `fit`: one spectrum, and Algorithm 1 over a run."""

from statistics import median
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specstop.commands.results import Checkpoint, FitResult
from specstop.options import PAPER_X_MIN
from specstop.spectral.spectrum import Floats, Shape
from specstop.spectral.tail import TailFit, fit_tail
from specstop.views.figures import style
from specstop.views.figures.style import floats, line, literal

EACH = 6  # spectra in one figure


def fit_figure(result: FitResult) -> Figure:
    """The spectrum of each of a few checkpoints; for a run, the last and the course of the fit."""
    if not (fitted := [row for row in result if row.fit]):
        return style.only_remark(f"{literal(result.matrix.name)} has no fit: {result[-1].no_fit}.")
    shown = fitted if len(result) <= EACH else fitted[-1:]
    rows = len(shown) + 3 * (len(result) > EACH)
    figure = Figure(figsize=(7.2, 0.5 + 2.5 * rows))
    panels = figure.subplots(rows, 2, squeeze=False)
    figure.suptitle(literal(result.matrix.name))
    for pair, row in zip(panels, shown, strict=False):
        _spectrum(pair, result, row)
    if len(result) > EACH:
        _finished_run(panels[1], result)
        _tests(panels[2], result)
        _exponents(panels[3], result)
    return figure


def _finished_run(panels: list[Axes], result: FitResult) -> None:
    x, fits = floats(row.position for row in result), [row.fit for row in result]
    how = ", by the bootstrap" if any(fit and fit.bootstrap for fit in fits) else ""
    style.alpha_axis(panels[0], style.alpha_line(panels[0], x, result.checkpoints, style.BLUE))
    panels[0].set(ylabel="α", title=f"With its 95% interval{how}")
    line(panels[1], x, values := floats(fit.x_min if fit else None for fit in fits), style.BLUE)
    style.log_y(panels[1], values)
    panels[1].set_ylabel(r"$x_\min$")
    for axes in panels:
        style.position_axis(axes, result.unit, x)


def spectrum_figure(result: FitResult, row: Checkpoint) -> Figure:
    figure = Figure(figsize=(6.5, 2.9))
    _spectrum(figure.subplots(1, 2), result, row)
    return figure


def random_survival(shape: Shape, total: float) -> tuple[Floats, Floats]:
    """P(λ ≥ x) for a random matrix of this shape whose eigenvalues sum to `total`.

    This is the Marchenko–Pastur law, in the angle that makes its density smooth at both edges.
    """
    ratio = min(shape) / max(shape)
    angle = (np.arange(2000) + 0.5) * np.pi / 2000
    x = 1 + ratio + 2 * np.sqrt(ratio) * np.cos(angle)
    mass = np.sin(angle) ** 2 / x
    return x * (total / min(shape)), np.cumsum(mass) / mass.sum()


def _spectrum(panels: list[Axes], result: FitResult, row: Checkpoint) -> None:
    density, tail = panels
    values, fit, n = row.eigenvalues[row.eigenvalues > 0], row.fit, row.n_eigenvalues
    at = "" if row.position is None else f" at {result.unit} {row.position}"
    density.set(xlabel="eigenvalue λ", ylabel="density", title=f"Spectrum{at}")
    tail.set(xlabel="eigenvalue λ", ylabel="share of eigenvalues ≥ λ", title="Its tail")
    if fit is None:
        style.remark(density, "no fit")
        style.remark(tail, (row.no_fit or "").replace(", ", ",\n"))
        return
    # A heavy tail would squeeze the bulk into one bar; the other panel shows the rest.
    end = min(values[-1], max(4 * fit.x_min, 1.5 * float(np.quantile(values, 0.9))))
    counts, edges = np.histogram(values, bins=int(np.clip(n // 4, 10, 60)), range=(0, end))
    density.stairs(counts / (n * edges[1]), edges, fill=True, color=style.SKY, label="eigenvalues")
    share, x = fit.n_tail / n, np.geomspace(fit.x_min, values[-1], 200)
    power_law = share * (x / fit.x_min) ** (1 - fit.alpha)
    label = "α = {:.2f} ({:.2f} to {:.2f})".format(fit.alpha, *fit.alpha_range)
    if fit.other_tail:
        label += f"\nambiguous: or {fit.other_tail.alpha:.2f}"
    density.plot(x, power_law * (fit.alpha - 1) / x, color=style.RED, label=label)
    density.axvline(fit.x_min, color=style.BLACK, ls=":", label=rf"$x_\min$ = {fit.x_min:.3g}")
    density.set_xlim(0, end)
    density.legend(loc="upper right")
    if beyond := int((values > end).sum()):
        text = f"{beyond} more, up to {values[-1]:.3g} →"
        density.text(1, 0.12, text, transform=density.transAxes, ha="right", fontsize=8)

    above = np.arange(len(values), 0, -1) / n
    tail.loglog(values, above, ".", color=style.BLUE, label="eigenvalues")
    tail.plot(x, power_law, color=style.RED, label="power law")
    exponential = share * np.exp(-np.minimum(fit.exp_rate * (x - fit.x_min), 50))
    tail.plot(x, exponential, "--", color=style.GREEN, label="exponential")
    noise = random_survival(result.matrix.shape, float(values.sum()))
    tail.plot(*noise, "-.", color=style.GREY, label="random matrix")
    start = min(fit.x_min / 2, float(np.median(values)))
    tail.set(xlim=(start, 1.3 * max(values[-1], noise[0][0])), ylim=(0.5 / n, 1.3))
    style.log_ticks(tail.xaxis, tail.get_xlim()[1] / start)
    style.log_ticks(tail.yaxis, 2 * n)
    tail.legend(loc="lower left")


def _tests(panels: list[Axes], result: FitResult) -> None:
    x = floats(row.position for row in result)
    fits = [row.fit for row in result]
    against: dict[str, list[Any]] = {
        "exponential": fits,
        "log-normal": [fit and fit.lognormal for fit in fits],
        "cut-off": [fit and fit.truncated for fit in fits],
    }
    for (law, tests), colour, dashes in zip(
        against.items(), style.PALETTE, ("-", "--", ":"), strict=False
    ):
        for axes, name in zip(panels, "Rp", strict=True):
            values = floats(getattr(test, name, None) for test in tests)
            line(axes, x, values, colour, linestyle=dashes, label=f"against {law}")
    panels[0].axhline(0, color=style.GREY, linewidth=0.6)
    panels[0].set(ylabel="log-likelihood ratio R", title="R > 0 favours the power law")
    panels[0].legend()
    level = result.settings.p_threshold
    panels[1].axhline(level, color=style.BLACK, linestyle=":")
    panels[1].set(ylabel="p", ylim=(-0.03, 1.03), title=f"Significant below {level:g} (dotted)")
    for axes in panels:
        style.position_axis(axes, result.unit, x)


def _exponents(panels: list[Axes], result: FitResult) -> None:
    settings = result.settings

    def fits_at(x_min: float | None) -> list[TailFit]:
        if x_min == settings.fixed_x_min:  # the result holds these already
            return [row.fit for row in result if row.fit]
        return [
            fit for row in result if (fit := fit_tail(row.eigenvalues, x_min, settings.min_tail))
        ]

    free = fits_at(None)
    x_min = settings.fixed_x_min or (median(fit.x_min for fit in free) if free else PAPER_X_MIN)
    fixed = fits_at(x_min)
    titles = (r"$x_\min$ free", rf"$x_\min$ fixed at {x_min:.3g}")
    for axes, fits, title in zip(panels, (free, fixed), titles, strict=True):
        axes.set(xlabel="α", ylabel="checkpoints", title=title)
        axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        if fits:
            bins = int(np.clip(len(fits) // 3, 5, 40))
            axes.hist([round(fit.alpha, 6) for fit in fits], bins, color=style.SKY)
        else:
            axes.remove()
