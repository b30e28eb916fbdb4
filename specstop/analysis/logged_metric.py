"""Finds the validation metric in a trainer's logs, and lines it up with the run."""

import re
from dataclasses import dataclass

import numpy as np

from specstop.errors import MetricsError
from specstop.hints import flag, say
from specstop.read.logs.alignment import Alignment
from specstop.read.logs.meanings import NoSuchColumnError, find_metric, higher_is_better
from specstop.read.logs.trainer_logs import TrainerLogs
from specstop.run.ledger import History
from specstop.run.metric import SAME, Metric
from specstop.spectral.spectrum import Floats


@dataclass(frozen=True)
class LoggedMetric:
    alignment: Alignment
    metric: Metric
    offset: float  # a time minus its position

    @property
    def best(self) -> float:
        return float(self.metric.values[self.metric.best])

    @property
    def best_position(self) -> float:
        return round(float(self.metric.times[self.metric.best]) - self.offset, 3)

    @property
    def goal(self) -> str:
        return "max" if self.metric.higher_is_better else "min"

    def regrets(self, values: Floats) -> Floats:
        if self.best <= 0:
            return np.full_like(values, np.nan)
        return np.abs(values / self.best - 1)


def load_metric(
    trainer_logs: TrainerLogs, run: object, history: History, notes: list[str]
) -> LoggedMetric:
    options = trainer_logs.options
    lacking = NoSuchColumnError(
        f"{run} has no log of metrics.", say("pass {}.", flag("metrics", "FILE"))
    )
    for index, (alignment, group) in enumerate(trainer_logs.aligned(history, notes)):
        table = alignment.log.table
        if name := find_metric(table, options.metric):
            break
        if not index:
            offered = ", ".join(sorted(table.columns, key=_unlikely)[:15])
            lacking = NoSuchColumnError(
                f"{table.source} has no values for {options.metric or 'a validation loss'}.",
                say("pass {} with one of: {}.", flag("metric"), offered or "none found"),
            )
        if trainer_logs.is_given(group) and "loss" not in alignment.log.used:
            raise MetricsError(lacking.message, lacking.hint)
    else:
        cause = trainer_logs.first_error or lacking
        raise NoSuchColumnError(cause.message, cause.hint)
    metric = metric_in(alignment, name, options.metric_goal)
    if np.isnan(metric.values).all():
        raise MetricsError(
            f"{table.source} has no finite value of {name}.",
            say("pick another {}.", flag("metric")),
        )
    positions = [checkpoint.at for checkpoint in history.checkpoints]
    offset = history.offset
    if positions and not any(
        metric.times[0] - SAME <= p.time <= metric.times[-1] + SAME for p in positions
    ):
        first, last = metric.times[[0, -1]] - offset
        raise MetricsError(
            f"{table.source} covers {history.unit}s {first:g} to {last:g}, and no checkpoint.",
            say("give {} the file of this run.", flag("metrics")),
        )
    notes += alignment.notes
    return LoggedMetric(alignment, metric, offset)


def _unlikely(name: str) -> bool:
    return not re.search("val|test|dev|metric|acc|map", name)


def metric_in(alignment: Alignment, name: str, goal: str | None) -> Metric:
    series = alignment.series(name)
    values = np.where(np.isfinite(series.values), series.values, np.nan)
    return Metric(name, higher_is_better(name, goal), series.times, values)
