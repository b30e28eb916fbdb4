"""The figure of `scan`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specstop.analysis.results import ScanResult
from specstop.render import wording
from specstop.render.figures import style
from specstop.render.figures.style import floats, line, literal

PHASE_COLOURS = {"I": style.GREY, "II": style.SKY, "III": style.ORANGE}
LEGEND_ABOVE = {
    "loc": "lower right",
    "bbox_to_anchor": (1, 1),
    "ncols": 3,
    "borderaxespad": 0,
    "borderpad": 0.1,
}


def scan_figure(result: ScanResult) -> Figure:
    curves = result.validation.curves if result.validation else {}
    groups = {
        label: names
        for label, names in {
            "loss": [name for name in curves if "loss" in name],
            "accuracy": [name for name in curves if "loss" not in name and "acc" in name],
            "metric": [name for name in curves if "loss" not in name and "acc" not in name],
        }.items()
        if names
    }
    figure = Figure(figsize=(6.5, 1.0 + 1.4 * (4 + len(groups))))
    panels = figure.subplots(4 + len(groups), sharex=True)
    figure.suptitle(f"{literal(result.matrix.name, 40)}: {wording.headline(result)}")
    x = floats(row.position or 0 for row in result)
    _shade_phases(panels, result)

    for axes, name, label in ((panels[0], "alpha", "α"), (panels[1], "x_min", r"$x_\min$")):
        values = floats(getattr(row.fit, name, None) for row in result)
        line(axes, x, values, style.BLUE)
        style.log_y(axes, values)
        axes.set_ylabel(f"{label} (free fit)")

    found = [row.indicator for row in result]
    line(panels[2], x, floats(i.ks if i else None for i in found), style.BLUE, label=r"$\tilde d$")
    line(
        panels[2],
        x,
        floats(i.threshold if i else None for i in found),
        style.RED,
        ls="--",
        label="$d^*$",
    )
    panels[2].set_ylabel("KS distance")
    panels[2].set_title(rf"at $x_\min$ = {result.settings.x_min:.3g}", pad=2)
    panels[2].legend(**LEGEND_ABOVE)
    panels[3].axhline(0, color=style.GREY, linewidth=0.6)
    line(panels[3], x, floats(i.value if i else None for i in found), style.BLUE)
    panels[3].set_ylabel(r"$d^* - \tilde d$")
    if not any(found):
        style.remark(panels[3], "undefined: the tail is too short")

    for axes, (label, names) in zip(panels[4:], groups.items(), strict=True):
        for name, colour, dashes in zip(
            names, style.PALETTE, ["--", "-", ":", "-."] * 2, strict=False
        ):
            line(axes, *curves[name], colour, linestyle=dashes, label=literal(name, 24))
        axes.set_ylabel(label)
        axes.legend(**LEGEND_ABOVE)
    _mark_choices(figure, panels[3:], result)
    style.position_axis(panels[-1], result.unit)
    figure.align_ylabels()
    return figure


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
    chosen = "recommended" if verdict.should_stop else "best so far"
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
