"""The view of a backtest."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from specstop.backtesting.trials import METHODS, MODES, Summary, Trial
from specstop.commands.backtest import BacktestResult
from specstop.views.machine import Document, Row
from specstop.views.text import WIDTH, Grid, number, percent, plural, shorten, table, wrap

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def notices(result: BacktestResult) -> Sequence[str]:
    return result.warnings


def lines(result: BacktestResult) -> list[str]:
    modes = " " * 12 + "with the whole run known".center(34) + "live".center(34).rstrip()
    lines = []
    for run in result.runs:
        ending = "; it overfits" if run.overfits else ""
        extreme = "lowest" if run.goal == "min" else "highest"
        best = f"{number(run.best, 4)} at {run.unit} {run.best_position:.10g}{ending}"
        about = f"{run.matrix.name or 'no weights'}; {extreme} {run.metric} {best}"
        source = run.source.replace(f"{run.run}/", "")
        lines += [shorten(run.run, WIDTH), *wrap(f"{about}; from {source}"), modes]
        trials = {(trial.rule, trial.mode): trial for trial in run.trials}
        rows = [
            [rule, *(cell for mode in MODES for cell in _trial_cells(trials[rule, mode]))]
            for rule in METHODS
        ]
        lines += [*table(["rule", *["verdict", run.unit, "regret", "saved"] * 2], rows), ""]
    lines.append(f"Summary of {plural(len(result.runs), 'run')}")
    note = (
        "Regret is the metric at the chosen checkpoint against the run's best. The means are over "
        "all runs, with a regret counted as 25% at most; the worst is among the stops. A stop "
        "helps or harms if its regret is 5 points from the last checkpoint's. Live, the "
        f"saving counts from the decision; peak and patience wait {result.patience} checkpoints. "
        "The fractions need the run's length, and patience needs validation data."
    )
    return [*lines, *table(*summary_table(result.summary), left=2), "", *wrap(note)]


def _trial_cells(trial: Trial) -> tuple[object, ...]:
    return trial.status, trial.position, percent(trial.regret, 1), percent(trial.saved)


def summary_table(summary: Sequence[Summary]) -> Grid:
    return ["mode", "rule", "stops", "mean regret", "worst", "mean saved", "helps", "harms"], [
        [
            s.mode,
            s.rule,
            f"{s.stops} of {s.runs}",
            percent(s.mean_regret, 1),
            percent(s.worst_regret, 1),
            percent(s.mean_saved),
            str(s.helps),
            str(s.harms),
        ]
        for s in summary
    ]


def summary(result: BacktestResult) -> tuple[str, Grid]:
    live = [each for each in result.summary if each.mode == "live"]
    return "Each rule and baseline, live", summary_table(live)


def document(result: BacktestResult) -> Document:
    document = asdict(result)
    for run in document["runs"]:
        run["matrix"] = run["matrix"] if run["matrix"]["key"] else None
    return document


def rows(result: BacktestResult) -> Iterable[Row]:
    return ({"run": run.run} | vars(trial) for run in result.runs for trial in run.trials)


def figure(result: BacktestResult) -> "Figure":
    from specstop.views.figures.backtest import backtest_figure

    return backtest_figure(result.runs)
