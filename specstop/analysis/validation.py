"""Validation metrics at a run's checkpoints, for display and backtests. No rule sees them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from specstop.analysis.results import ScanResult, Validation
from specstop.analysis.source import Source
from specstop.analysis.trainer_logs import left_out
from specstop.errors import MetricsError
from specstop.history.history import History
from specstop.records.alignment import Alignment, Series
from specstop.records.meanings import NoSuchColumnError, find_metric, higher_is_better
from specstop.spectral.spectrum import Floats

SAME = 1e-3  # epochs or steps
CLEARLY = 0.02  # of regret


@dataclass(frozen=True)
class Metrics:
    alignment: Alignment
    name: str
    series: Series
    higher: bool
    offset: float  # of a time over its position

    @property
    def _best(self) -> int:
        values = self.series.values
        return int(np.nanargmax(values) if self.higher else np.nanargmin(values))

    @property
    def best(self) -> float:
        return float(self.series.values[self._best])

    @property
    def best_position(self) -> float:
        return round(float(self.series.times[self._best]) - self.offset, 3)

    def at(self, times: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """The values, NaN beyond the rows or beside a NaN; and whether each was measured."""
        known, values = self.series.times, self.series.values
        nearest = np.searchsorted(known, times - SAME).clip(max=len(known) - 1)
        measured = np.abs(known[nearest] - times) <= SAME
        between = np.interp(times, known, values, left=np.nan, right=np.nan)
        return np.where(measured, values[nearest], between), measured

    def regrets(self, values: Floats) -> Floats:
        if self.best <= 0:
            return np.full_like(values, np.nan)
        return np.abs(values / self.best - 1)


def load_metrics(source: Source, history: History, notes: list[str]) -> Metrics:
    options, trainer_logs = source.options.record, source.trainer_logs
    lacking = NoSuchColumnError(f"{source.location} has no log of metrics.", "pass --metrics FILE.")
    for index, (alignment, group) in enumerate(trainer_logs.aligned(history, notes)):
        table = alignment.log.table
        if name := find_metric(table, options.metric):
            break
        if not index:
            lacking = NoSuchColumnError(
                f"{table.source} has no values for {options.metric or 'a validation loss'}.",
                f"pass --metric with one of: {', '.join([*table.columns][:15]) or 'none found'}.",
            )
        if trainer_logs.is_given(group) and "loss" not in alignment.log.used:
            raise MetricsError(lacking.message, lacking.hint)
    else:
        raise lacking
    series = alignment.series(name)
    series = replace(series, values=np.where(np.isfinite(series.values), series.values, np.nan))
    if np.isnan(series.values).all():
        raise MetricsError(
            f"{table.source} has no finite value of {name}.", "pick another --metric."
        )
    places = [checkpoint.at for checkpoint in history.checkpoints]
    offset = places[0].time - (places[0].position or 0) if places else 0
    if places and not any(
        series.times[0] - SAME <= p.time <= series.times[-1] + SAME for p in places
    ):
        first, last = series.times[[0, -1]] - offset
        raise MetricsError(
            f"{table.source} covers {history.unit}s {first:g} to {last:g}, and no checkpoint.",
            "give --metrics the file of this run.",
        )
    notes += alignment.notes
    return Metrics(alignment, name, series, higher_is_better(name, options.metric_goal), offset)


def with_validation(result: ScanResult, source: Source, history: History) -> ScanResult:
    """Add the metric at the recommendation. Trouble with a file nobody asked for only warns."""
    options, notes = source.options.record, list(result.warnings)
    if history.checkpoints and result[0].position is None and not (options.files or options.metric):
        return result
    try:
        metrics = load_metrics(source, history, notes)
    except MetricsError as error:
        lacking = isinstance(error, NoSuchColumnError)  # a run without validation is the usual case
        if options.metric or (options.files and not lacking):
            raise
        notes += [] if lacking else [left_out("Metrics", error)]
        return replace(result, warnings=tuple(dict.fromkeys(notes)))
    chosen = np.nan if result.verdict.position is None else result.verdict.position
    values, measured = metrics.at(np.array([chosen + metrics.offset]))
    value, regret = (
        None if np.isnan(v[0]) else float(v[0]) for v in (values, metrics.regrets(values))
    )
    better = None
    if history.checkpoints:
        at_each = metrics.regrets(metrics.at(np.array([p.time for p in history.checkpoints]))[0])
        at_each[[checkpoint.snapshot in history.deleted for checkpoint in history.checkpoints]] = (
            np.nan
        )
        if not np.isnan(at_each).all() and (regret or 0) > np.nanmin(at_each) + CLEARLY:
            better = history.checkpoints[int(np.nanargmin(at_each))].position
    elif (regret or 0) > CLEARLY:
        better = round(metrics.best_position)
    drawn = metrics.alignment.drawn(metrics.name)
    validation = Validation(
        metrics.alignment.source,
        metrics.name,
        value,
        metrics.best,
        metrics.best_position,
        regret,
        interpolated=value is not None and not measured[0],
        curves={name: (s.times - metrics.offset, s.values) for name, s in drawn.items()},
        goal="max" if metrics.higher else "min",
        better=better,
    )
    return replace(result, validation=validation, warnings=tuple(dict.fromkeys(notes)))
