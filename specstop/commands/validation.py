"""Validation metrics at a run's checkpoints, beside its verdict."""

from dataclasses import replace

import numpy as np

from specstop.commands.results import ScanResult, Validation
from specstop.read.reader import Source
from specstop.rules.keep import best_by_metric
from specstop.run.ledger import Save

CLEARLY = 0.02  # of regret


def with_validation(result: ScanResult, source: Source) -> ScanResult:
    """Add the metric at the recommended checkpoint, if the run has one."""
    if (logged := source.metric) is None:
        return result
    metric, offset, history = logged.metric, logged.offset, source.longest
    saves = history.on_disk or [Save(checkpoint.time) for checkpoint in history.checkpoints]
    chosen = np.nan if result.verdict.position is None else result.verdict.position
    values, measured = metric.at(np.array([chosen + offset]))
    value, regret = (
        None if np.isnan(v[0]) else float(v[0]) for v in (values, logged.regrets(values))
    )
    better = None
    if best := best_by_metric(metric, saves):
        least = logged.regrets(metric.at(np.array([best.time]))[0])[0]
        better = round(best.time - offset) if (regret or 0) > least + CLEARLY else None
    drawn = logged.alignment.drawn(metric.name)
    validation = Validation(
        logged.alignment.source,
        metric.name,
        value,
        logged.best,
        logged.best_position,
        regret,
        interpolated=value is not None and not measured[0],
        curves={name: (s.times - offset, s.values) for name, s in drawn.items()},
        goal=logged.goal,
        better=better,
    )
    return replace(result, validation=validation)
