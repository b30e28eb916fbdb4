"""The figure of `backtest`."""

from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.figure import Figure

from specstop.analysis.backtest import RunTrials
from specstop.dynamics.backtest import METHODS, MODES
from specstop.dynamics.rules import Status
from specstop.render.figures import style

TITLES = {"hindsight": "With the whole run known", "live": "Live: saved from the decision on"}


def backtest_figure(runs: Sequence[RunTrials]) -> Figure:
    """One mark for each run that a rule stopped."""
    figure = Figure(figsize=(7.2, 3.9))
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    worst = 5.0
    for axes, mode in zip(panels, MODES, strict=True):
        for layer, (rule, colour, marker) in enumerate(
            zip(METHODS, style.PALETTE, "o^sDvx", strict=False)
        ):
            stops = [
                (100 * trial.saved, 100 * (trial.regret or 0))
                for run in runs
                for trial in run.trials
                if (trial.rule, trial.mode, trial.status) == (rule, mode, Status.STOP)
            ]
            saved, regret = zip(*stops, strict=True) if stops else ((), ())
            worst = max((worst, *regret))
            fill = colour if rule == "window" else "none"
            axes.plot(
                saved, regret, marker, color=colour, mfc=fill, ms=5, zorder=9 - layer, label=rule
            )
        axes.set(title=TITLES[mode], xlabel="share of the run saved (%)", xlim=(-4, 102))
        axes.grid(axis="y", linewidth=0.3)
    axes = panels[0]
    axes.set_yscale("symlog", linthresh=2)
    axes.set_yticks([0, 1, 2, 5, 10, 20, 50, 100, 200, 500])
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set(ylim=(-0.2, 1.3 * worst), ylabel="regret (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure
