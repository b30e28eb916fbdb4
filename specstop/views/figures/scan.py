"""The figure of `scan`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specstop.commands.results import ScanResult
from specstop.rules.phases import SETTLED
from specstop.spectral.spectrum import Floats
from specstop.views.figures import style
from specstop.views.figures.style import floats, line, literal
from specstop.views.verdict import headline, kept_by_spectrum

PHASE_COLOURS = {"I": style.GREY, "II": style.SKY, "III": style.ORANGE}
LEGEND_ABOVE = {
    "loc": "lower right",
    "bbox_to_anchor": (1, 1),
    "ncols": 3,
    "borderaxespad": 0,
    "borderpad": 0.1,
}


def scan_figure(result: ScanResult) -> Figure:
    curves = loss_curves(result)
    groups = {
        label: names
        for label, names in {
            "loss": [name for name in curves if "loss" in name],
            "accuracy": [name for name in curves if "loss" not in name and "acc" in name],
            "metric": [name for name in curves if "loss" not in name and "acc" not in name],
        }.items()
        if names
    }
    tests = _tests(result)
    spectral = 4 if len(result) else 0
    count = spectral + len(tests) + len(groups)
    figure = Figure(figsize=(6.5, 1.0 + (1.25 if spectral else 2) * count))
    panels = list(figure.subplots(count, sharex=True, squeeze=False)[:, 0])
    title = result.matrix.name if kept_by_spectrum(result.verdict) else result.run
    figure.suptitle(f"{literal(title, 32)}: {headline(result, with_path=False)}")
    if spectral:
        _shade_phases(panels, result)
        _spectrum(panels, result)
    for axes, (label, (x, values, limits)) in zip(panels[spectral:], tests.items(), strict=False):
        line(axes, x, 100 * values, style.BLUE, label=label)
        line(axes, x, 100 * limits, style.RED, ls="--", marker="", label="threshold")
        # A limit that soars where the test has few entries would flatten the rest.
        top = 100 * max(1.3 * np.nanmax(values), 2 * np.nanmedian(limits))
        axes.set(ylabel="%", ylim=(min(0, 110 * np.nanmin(values)), top))
        axes.legend(**LEGEND_ABOVE)
    for axes, (label, names) in zip(panels[spectral + len(tests) :], groups.items(), strict=True):
        for name, colour, dashes in zip(
            names, style.PALETTE, ["-", "--", ":", "-."] * 2, strict=False
        ):
            line(axes, *curves[name], colour, linestyle=dashes, label=literal(name, 24))
        axes.set_ylabel(label)
        axes.legend(**LEGEND_ABOVE)
    _mark_choices(figure, panels[max(0, spectral - 1) :], result)
    style.position_axis(panels[-1], result.unit)
    figure.align_ylabels()
    return figure


def loss_curves(result: ScanResult) -> dict[str, tuple[Floats, Floats]]:
    """The training loss as the rules saw it, then the metrics."""
    curves = dict(result.validation.curves) if result.validation else {}
    if not (training := result.training):
        return curves
    curves.pop(training.columns.get("loss", ""), None)
    return {"training loss": training.curve} | curves


def _tests(result: ScanResult) -> dict[str, tuple[Floats, Floats, Floats]]:
    """The numbers that the rules test, beside their limits."""
    found = {}
    if moving := [row for row in result if row.movement is not None]:
        values = floats(row.movement for row in moving)
        x = floats(row.position for row in moving)
        found["movement of the spectrum"] = x, values, np.full_like(values, SETTLED)
    if result.training and (tests := result.training.looks):
        x, values, limits = np.array([(test.time, test.step, test.limit) for test in tests]).T
        found["drop in the loss at a new epoch"] = (
            result.training.clock.positions(x),
            values,
            limits,
        )
    return found


def _spectrum(panels: list[Axes], result: ScanResult) -> None:
    x = floats(row.position or 0 for row in result)
    style.log_y(panels[0], alphas := style.alpha_line(panels[0], x, result.checkpoints, style.BLUE))
    if np.isfinite(alphas).any():  # a wide interval runs off the top, and does not flatten the line
        panels[0].set_ylim(top=min(panels[0].get_ylim()[1], 1.5 * np.nanmax(alphas)))
    panels[0].set_ylabel("α, with 95%")
    panels[1].set_title(literal(result.matrix.name), pad=2)
    values = floats(row.fit.x_min if row.fit else None for row in result)
    line(panels[1], x, values, style.BLUE)
    style.log_y(panels[1], values)
    panels[1].set_ylabel(r"$x_\min$")
    found = [row.indicator for row in result]
    line(panels[2], x, floats(i.ks if i else None for i in found), style.BLUE, label="measured")
    line(
        panels[2],
        x,
        floats(i.threshold if i else None for i in found),
        style.RED,
        ls="--",
        label="allowed",
    )
    panels[2].set_ylabel("KS distance")
    panels[2].set_title(rf"at $x_\min$ = {result.settings.x_min:.3g}", pad=2)
    panels[2].legend(**LEGEND_ABOVE)
    panels[3].axhline(0, color=style.GREY, linewidth=0.6)
    line(panels[3], x, floats(i.value if i else None for i in found), style.BLUE)
    panels[3].set_ylabel("indicator")
    if not any(found):
        style.remark(panels[3], "undefined: the tail is too short")


def _shade_phases(panels: list[Axes], result: ScanResult) -> None:
    ends = floats(end or 0 for phase in result.phases for end in (phase.first, phase.last))
    edges = np.concatenate([ends[:1], (ends[1:-1:2] + ends[2::2]) / 2, ends[-1:]])
    for phase, left, right in zip(result.phases, edges, edges[1:], strict=False):
        for axes in panels:
            axes.axvspan(left, right, color=PHASE_COLOURS[phase.phase], alpha=0.14, linewidth=0)
        name = f"Phase {phase.phase}" if right - left > 0.15 * np.ptp(edges) else phase.phase
        top = panels[0].get_xaxis_transform()
        panels[0].text((left + right) / 2, 1.03, name, transform=top, ha="center")


def _mark_choices(figure: Figure, panels: list[Axes], result: ScanResult) -> None:
    unit, verdict, peak = result.unit, result.verdict, result.peak
    marks = []
    if result.window:
        along = panels[0].get_xaxis_transform()
        ends = floats(result.window)
        marks += panels[0].plot(
            ends, [0.04] * 2, "|-", color=style.GREEN, linewidth=3, transform=along, label="window"
        )
    chosen = "recommended" if verdict.should_stop or result.finished else "best so far"
    for position, label, colour, dashes in (
        (verdict.position, chosen, style.BLACK, "-"),
        (
            peak.position if peak else None,
            f"paper's peak at $x_\\min$ = {peak.x_min if peak else 0:.3g}",
            style.PURPLE,
            ":",
        ),
    ):
        if position is not None:
            drawn = [axes.axvline(position, color=colour, linestyle=dashes) for axes in panels]
            drawn[0].set_label(f"{label}: {unit} {position}")
            marks.append(drawn[0])
    if marks:
        figure.legend(handles=marks, loc="outside lower center", ncols=3, columnspacing=1)
