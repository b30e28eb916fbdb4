"""A run up to one moment: all that a rule may see."""

import math

from specstop.history.history import History
from specstop.history.snapshot import FittedCheckpoint
from specstop.rules.loss_curve import EPSILON, LossCurve
from specstop.runs.positions import Position


class Timeline:
    """A time counts completed epochs or steps. A position is the run's own number for one."""

    def __init__(self, history: History, patience: int) -> None:
        self.unit, self.settings, self.patience = history.unit, history.settings, patience
        self.checkpoints: list[FittedCheckpoint] = []
        self.not_finite: list[Position] = []  # later checkpoints, whose weights hold NaN
        self.curve = LossCurve(self.unit)
        self.now = 0.0
        self.offset = history.offset

    def position(self, time: float, up: bool = False) -> int:
        return (math.ceil(time - EPSILON) if up else round(time)) - self.offset

    def label(self, time: float) -> str:
        return f"{self.unit} {self.position(time)}"
