"""The figure of a measured `average`: each checkpoint as a point, and each mean as its span."""

import numpy as np
from matplotlib.figure import Figure

from specstop.commands.average import AverageResult, Gain
from specstop.views.figures import style
from specstop.views.figures.style import literal


def scores_figure(result: AverageResult, found: Gain) -> Figure:
    figure = Figure(figsize=(6.5, 4))
    axes = figure.subplots()
    singles = sorted(
        (s.start or 0, s.value) for s in result.scores if s.start == s.end and not s.with_base
    )
    x, y = np.array(singles).T
    axes.plot(x, y, "o-", color=style.GREY, label="checkpoints")
    labels = {False: "means", True: "mixed with the base"}
    for score in result.scores:
        ends, chosen = [score.start or 0, score.end or 0], score.value == found.value
        if score.start != score.end or score.with_base:
            colour = style.ORANGE if score.with_base else style.BLUE
            axes.plot(
                ends,
                [score.value] * 2,
                "|-",
                color=colour,
                markersize=7,
                label=labels.pop(score.with_base, None),
            )
        if chosen and (score.start, score.end) == (result.start, result.end):
            axes.plot(
                np.mean(ends), score.value, "*", color=style.BLACK, markersize=11, label="chosen"
            )
    # A checkpoint that is far off would flatten the differences that matter.
    values = np.array([score.value for score in result.scores])
    if (reach := 6 * np.median(np.abs(values - found.value))) and reach < np.ptp(values):
        sign = 1 if found.goal == "min" else -1
        axes.set_ylim(*sorted((found.value - sign * reach / 15, found.value + sign * reach)))
    axes.set(
        ylabel=literal(found.metric),
        title=f"{literal(result.run, 40)}: {len(values)} models scored",
    )
    style.position_axis(axes, result.unit, x)
    figure.legend(loc="outside lower center", ncols=4)
    return figure
