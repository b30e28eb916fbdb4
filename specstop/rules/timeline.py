"""A run up to one moment: all that a rule may see."""

import math

import numpy as np

from specstop.read.checkpoints.numbering import Position
from specstop.rules.loss_curve import EPSILON, LossCurve
from specstop.run.ledger import History, Save
from specstop.run.metric import Metric
from specstop.run.reading import FittedCheckpoint


class Timeline:
    """A time counts completed epochs or steps. A position is the run's own number for one."""

    def __init__(self, history: History, patience: int) -> None:
        self.unit, self.settings, self.patience = history.unit, history.settings, patience
        self.checkpoints: list[FittedCheckpoint] = []
        self.not_finite: list[Position] = []  # later checkpoints, whose weights hold NaN
        self.curve = LossCurve(self.unit)
        self.now = 0.0
        self.saves: list[Save] = []  # one for each checkpoint, on disk or not
        self._history = history
        self.offset = history.offset

    @property
    def metric(self) -> Metric | None:
        """The validation metric so far, once it has a value."""
        metric = self._history.metric and self._history.metric.until(self.now)
        return metric if metric and np.isfinite(metric.values).any() else None

    def position(self, time: float, up: bool = False) -> int:
        return (math.ceil(time - EPSILON) if up else round(time)) - self.offset

    def label(self, time: float) -> str:
        return f"{self.unit} {self.position(time)}"
