"""backtest: how each rule would have done on past runs."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Unpack

from specstop.analysis.options import Options
from specstop.analysis.request import Request
from specstop.analysis.subject import Subject, open_source, subjects
from specstop.analysis.validation import Metrics, load_metrics, metrics_file, no_metrics
from specstop.checkpoints.selection import MatrixInfo, is_pattern
from specstop.checkpoints.storage import PathLike, locate
from specstop.dynamics.backtest import PLATEAU, Summary, Trial, summarise, trials
from specstop.errors import MetricsError, OptionError
from specstop.settings import PATIENCE, Settings, check_count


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
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class BacktestResult:
    settings: Settings
    patience: int
    runs: tuple[RunTrials, ...]
    summary: tuple[Summary, ...]
    warnings: tuple[str, ...]


def backtest(
    runs: PathLike | Iterable[PathLike],
    matrix: str | None = None,
    *,
    metrics: PathLike | None = None,
    metric: str | None = None,
    patience: int = PATIENCE,
    **options: Unpack[Options],
) -> BacktestResult:
    """Regret and saving of each rule and baseline, in hindsight and live, on runs or logs."""
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    check_count("--patience", patience)
    if not paths:
        raise OptionError("there is no run to backtest.", "give one or more runs or logs.")
    if is_pattern(matrix):
        raise OptionError("backtest takes one matrix.", "give --matrix a name or key without *.")
    if len(paths) > 1 and (metrics or options.get("log")):
        raise OptionError(
            "--metrics and --log each belong to one run, and there are several.",
            "keep a metrics.csv in each run, or NAME.csv beside each NAME.jsonl.",
        )
    results, warnings = [], []
    for path in paths:
        source, settings = open_source(path, Request.of(matrix), options)
        (subject,), _ = subjects(source)
        if (location := locate(metrics) if metrics else metrics_file(source, subject)) is None:
            raise no_metrics(source)
        measured = load_metrics(location, metric, subject)
        results.append(
            replace(try_rules(subject, measured, settings, patience), run=str(source.location))
        )
        notes = [*subject.warnings, *(f"Skipped {s.path}: {s.reason}." for s in subject.skipped)]
        if missing := measured.measured.count(False):
            notes.append(
                f"{missing} checkpoints have no {measured.name}; the nearest values stand in."
            )
        warnings += [f"{source.location}: {note}" for note in notes]
    summary = summarise([result.trials for result in results])
    return BacktestResult(settings, patience, tuple(results), tuple(summary), tuple(warnings))


def try_rules(subject: Subject, metrics: Metrics, settings: Settings, patience: int) -> RunTrials:
    curve = metrics.curve
    if curve.best <= 0:
        raise MetricsError(
            f"{metrics.source} has a best {metrics.name} of {curve.best:g}, and regret is a ratio.",
            "pick a positive metric with --metric.",
        )
    return RunTrials(
        subject.run,
        subject.matrix,
        subject.unit,
        metrics.name,
        curve.best,
        metrics.best_position,
        overfits=curve.regret(-1) > PLATEAU,
        trials=tuple(trials(subject.trajectory(settings), curve, settings, patience)),
    )
