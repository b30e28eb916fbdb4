"""backtest: how each rule would have done on past runs."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specstop.analysis.logged_metric import LoggedMetric, load_metric
from specstop.backtesting.baselines import FinishedRun
from specstop.backtesting.trials import Summary, Trial, summarise, trials
from specstop.commands.run_summary import readable, summarise_run
from specstop.display import Displayed
from specstop.errors import MetricsError, OptionError
from specstop.hints import flag, named, say
from specstop.naming.targets import MatrixInfo
from specstop.options import Options, PathLike, Settings, public
from specstop.read.reader import Source
from specstop.read.request import Request
from specstop.rules.phases import MIN_CHECKPOINTS
from specstop.run.ledger import History
from specstop.run.record import PASSES

OVERFITS = 0.1
FEW = 4


@dataclass(frozen=True)
class RunTrials:
    """`overfits` is true where the run ends more than 10% from its best."""

    run: str
    matrix: MatrixInfo
    unit: str
    metric: str
    best: float
    best_position: float
    overfits: bool
    trials: tuple[Trial, ...] = field(repr=False)
    source: str = ""
    goal: str = "min"


@dataclass(frozen=True, repr=False)
class BacktestResult(Displayed):
    _view = "backtest"

    settings: Settings
    patience: int
    runs: tuple[RunTrials, ...]
    summary: tuple[Summary, ...]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<BacktestResult of {len(self.runs)} runs>"


@public("backtest")
def backtest(
    runs: PathLike | Iterable[PathLike],
    matrix: str | None = None,
    **options: Any,
) -> BacktestResult:
    """Regret and saving of each rule and baseline, in hindsight and live, on runs or logs."""
    checked, request = Options.of(options), Request.of_one(matrix, "backtest").with_record()
    patience = checked.settings.patience
    results, warnings = [], []
    for path in several(runs, checked):
        source = Source(path, request, checked).refresh()
        (history,), _ = readable(source)
        head = summarise_run(source, history)
        history.on_disk = history.metric = None  # the rules are tried blind, on the whole run
        notes = [*head.warnings, *(f"Skipped {s.path}: {s.reason}." for s in head.skipped)]
        metrics = load_metric(source.trainer_logs, source.location, history, notes)
        course = _finished_run(history, metrics, notes)
        known = course.regrets[~np.isnan(course.regrets)]
        results.append(
            RunTrials(
                str(source.location),
                head.matrix,
                history.unit,
                metrics.metric.name,
                metrics.best,
                metrics.best_position,
                bool(known.size and known[-1] > OVERFITS),
                tuple(trials(history, course, patience)),
                metrics.alignment.source,
                metrics.goal,
            )
        )
        warnings += [f"{source.location}: {note}" for note in dict.fromkeys(notes)]
    summary = summarise([result.trials for result in results])
    return BacktestResult(
        checked.settings, patience, tuple(results), tuple(summary), tuple(warnings)
    )


def several(runs: PathLike | Iterable[PathLike], options: Options) -> list[PathLike]:
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not paths:
        raise OptionError("there is no run.", "give one or more runs or logs.")
    if len(paths) > 1 and (options.logs.metrics or options.work.log):
        raise OptionError(
            say(
                "{} and {} each belong to one run, and there are several.",
                flag("metrics"),
                named("log"),
            ),
            "keep a metrics.csv in each run, or NAME.csv beside each NAME.jsonl.",
        )
    return paths


def _finished_run(history: History, metrics: LoggedMetric, notes: list[str]) -> FinishedRun:
    """A job can end at a checkpoint or, in a run without weights, at an evaluation."""
    name = metrics.metric.name
    if metrics.best <= 0:
        raise MetricsError(
            f"{metrics.alignment.source} has a best {name} of {metrics.best:g}, and regret is a "
            "ratio.",
            say("pick a positive metric with {}.", flag("metric")),
        )
    series, record = metrics.alignment.series(name), history.record
    saved = [*(checkpoint.at for checkpoint in history.checkpoints), *history.not_finite]
    times = np.array([at.time for at in saved]) if saved else series.times
    positions = [at.position for at in saved] or [round(time) for time in times.tolist()]
    values, measured = metrics.metric.at(times)
    if between := int((~measured & ~np.isnan(values)).sum()):
        notes.append(f"{between} checkpoints lie between values of {name}, which is interpolated.")
    if missing := int(np.isnan(values).sum()):
        notes.append(
            f"{missing} checkpoints have no regret: {name} is NaN there, or its rows "
            "do not cover them. In the mean they count as 25%."
        )
    if len(times) < (MIN_CHECKPOINTS if saved and not len(record) else FEW):
        kind = "checkpoints" if saved else "evaluations"
        notes.append(
            f"With only {len(times)} {kind}, too few to choose among, these figures mean little."
        )
    passes = times
    if history.unit == "step":
        known = (
            (record.times("step"), record.rows[:, PASSES])
            if len(record)
            else (series.times, series.passes)
        )
        passes = np.interp(times, *known)
    return FinishedRun(positions, times, metrics.regrets(values), passes)
