"""Validation metrics lined up with a run's checkpoints, for display and backtests."""

import re
from dataclasses import dataclass, replace

import numpy as np

from specstop.analysis.results import ScanResult, Validation
from specstop.analysis.source import Source
from specstop.analysis.subject import Subject
from specstop.checkpoints.metrics import (
    NoSuchMetricError,
    Table,
    find_metrics,
    higher_is_better,
    read_metrics,
)
from specstop.checkpoints.storage import Location, PathLike, locate
from specstop.dynamics.backtest import Curve
from specstop.errors import MetricsError
from specstop.spectral.spectrum import Floats

DRAWN = re.compile(r"loss|(?<![a-z])acc")


@dataclass(frozen=True)
class Metrics:
    source: str
    name: str
    curve: Curve
    measured: list[bool]  # for each checkpoint; false where the value is interpolated
    covered: list[bool]  # false where the checkpoint lies outside the measurements
    best_position: float
    curves: dict[str, tuple[Floats, Floats]]


def metrics_file(source: Source, subject: Subject) -> Location | None:
    """Beside a log, or else in the run, in the folder around it, or in its last checkpoint."""
    if source.run is None:
        beside = source.location.parent / f"{source.location.name.rpartition('.')[0]}.csv"
        return beside if beside.is_file() else find_metrics([source.location.parent])
    folder = source.run.folder
    folders = [folder, source.where(subject.placed[-1][1].path)]
    if folder != source.run.root or "checkpoint" in folder.absolute().name.split("_")[0]:
        folders.append(folder.parent)
    return find_metrics(folders)


def load_metrics(location: Location, metric: str | None, subject: Subject) -> Metrics:
    table = read_metrics(location)
    name = table.pick(metric)
    at, values = _aligned(table, name, subject)
    if not len(at):
        raise MetricsError(
            f"{location} gives no {subject.unit} for {name}, and the run counts {subject.unit}s.",
            f"add a column named {subject.unit}.",
        )
    positions = np.array([place.position or 0 for place, _ in subject.placed], dtype=np.float64)
    covered = (positions >= at[0]) & (positions <= at[-1])
    if not covered.any():
        raise MetricsError(
            f"{location} covers {subject.unit}s {at[0]:g} to {at[-1]:g}, and no checkpoint.",
            "give --metrics the file of this run.",
        )
    higher = higher_is_better(name)
    best = int(values.argmax() if higher else values.argmin())
    curve = Curve(np.interp(positions, at, values), float(values[best]), higher)
    drawn = [column for column in table.columns if column == name or DRAWN.search(column)]
    curves = {column: _aligned(table, column, subject) for column in drawn[:8]}
    measured = np.isin(positions, at).tolist()
    return Metrics(table.source, name, curve, measured, covered.tolist(), float(at[best]), curves)


def _aligned(table: Table, name: str, subject: Subject) -> tuple[Floats, Floats]:
    """A column by position in the run's unit. The last row of a position wins."""
    places = [place for place, _ in subject.placed]
    other = "step" if subject.unit == "epoch" else "epoch"
    by_other = {getattr(place, other): place.position for place in places}
    steps = {place.step for place in places}
    found: dict[float, float] = {}
    for row in (row for row in table.rows if name in row):
        # Lightning logs a step before it counts it, and saves after.
        if "step" in row and row["step"] not in steps and row["step"] + 1 in steps:
            row = row | {"step": row["step"] + 1}
        at = row[subject.unit] if subject.unit in row else by_other.get(row.get(other, -1))
        if at is not None:
            found[at] = row[name]
    pairs = np.array(sorted(found.items()), dtype=np.float64).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]


def with_validation(
    result: ScanResult, source: Source, subject: Subject, asked: tuple[PathLike | None, str | None]
) -> ScanResult:
    """Add the metric at the recommendation. Trouble with a file nobody asked for only warns."""
    path, metric = asked
    location = locate(path) if path else metrics_file(source, subject)
    if location is None or (result[0].position is None and not path):
        if metric:
            raise no_metrics(source)
        return result
    try:
        metrics = load_metrics(location, metric, subject)
    except MetricsError as error:
        if path or metric:
            raise
        if isinstance(error, NoSuchMetricError):  # a run without validation is the usual case
            return result
        return replace(result, warnings=(*result.warnings, f"Metrics left out: {error.message}"))
    chosen = result.verdict.position
    index = next(
        (i for i, row in enumerate(result) if chosen is not None and row.position == chosen), None
    )
    value = regret = None
    if index is not None and metrics.covered[index]:
        value = float(metrics.curve.values[index])
        regret = metrics.curve.regret(index) if metrics.curve.best > 0 else None
    validation = Validation(
        metrics.source,
        metrics.name,
        value,
        metrics.curve.best,
        metrics.best_position,
        regret,
        interpolated=value is not None and not metrics.measured[index or 0],
        curves=metrics.curves,
    )
    return replace(result, validation=validation)


def no_metrics(source: Source) -> MetricsError:
    return MetricsError(
        f"{source.location} has no metrics.csv or trainer_state.json.", "pass --metrics FILE."
    )
