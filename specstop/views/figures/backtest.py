"""The figure of `backtest`."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from specstop.backtesting.trials import METHODS, MODES, kept
from specstop.commands.backtest import RunTrials
from specstop.options import Settings
from specstop.views.figures import style

COLOURS = (
    style.GREEN,
    style.PURPLE,
    style.BLUE,
    style.SKY,
    style.BLACK,
    style.GREY,
    style.ORANGE,
    style.RED,
)
TITLES = {"hindsight": "With the whole run known", "live": "Live: saved from the decision on"}


def backtest_figure(runs: Sequence[RunTrials]) -> Figure:
    """A mark for each rule on each run. One that did not stop saves nothing."""
    figure = Figure(figsize=(7.2, 4.1))
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    worst = 5.0
    for axes, mode in zip(panels, MODES, strict=True):
        marks = zip(METHODS, cycle(COLOURS), cycle("s^oD+x1v2"))
        for layer, (rule, colour, marker) in enumerate(marks):
            own = [
                kept(run.trials, t)
                for run in runs
                for t in run.trials
                if (t.rule, t.mode) == (rule, mode)
            ]
            saved = [100 * trial.saved for trial in own]
            regret = [np.nan if trial.regret is None else 100 * trial.regret for trial in own]
            worst = float(np.nanmax([worst, *regret]))
            # Those that saved nothing are set apart, or each would hide the others.
            x = [share or -1.5 * (1 + layer) for share in saved]
            fill = colour if rule == Settings().rule else "none"
            axes.plot(
                x, regret, marker, color=colour, mfc=fill, ms=5, zorder=20 - layer, label=rule
            )
        axes.axvspan(-16, 0, color=style.GREY, alpha=0.12, linewidth=0)
        axes.set_xticks([-8, 20, 40, 60, 80, 100], ["none", "20", "40", "60", "80", "100"])
        axes.set(title=TITLES[mode], xlabel="share of the run saved (%)", xlim=(-16, 102))
        axes.grid(axis="y", linewidth=0.3)
    axes = panels[0]
    axes.set_yscale("symlog", linthresh=2)
    axes.set_yticks([0, 1, 2, 5, 10, 20, 50, 100, 200, 500])
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set(ylim=(-0.2, 1.3 * worst), ylabel="regret (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure
