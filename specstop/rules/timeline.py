"""A History as it stood at one moment: all that a rule is given."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

from specstop.history.history import History
from specstop.history.snapshot import FittedCheckpoint
from specstop.rules.loss_curve import EPSILON, LossCurve
from specstop.rules.phases import Phases
from specstop.rules.verdict import Status, Verdict
from specstop.runs.positions import Position
from specstop.settings import PAPER_X_MIN


class Timeline:
    """It is fed in order, and keeps what it has worked out, so a checkpoint costs its own work."""

    def __init__(self, history: History, patience: int) -> None:
        self.unit, self.settings, self.patience = history.unit, history.settings, patience
        self.checkpoints: list[FittedCheckpoint] = []
        self.lost: list[Position] = []
        self.phases = Phases(self.settings)
        self.curve = LossCurve(self.unit)
        self.now: Position | None = None
        self.pace = 0.0  # the longest wait for a checkpoint so far
        self._peaks: dict[float, tuple[int, int | None]] = {}  # how far it has looked, and the best

    def add(self, checkpoint: FittedCheckpoint) -> None:
        self.pace = max(
            self.pace, checkpoint.time - (self.checkpoints[-1].time if self.checkpoints else 0)
        )
        self.checkpoints.append(checkpoint)
        self.phases.add(checkpoint)
        self.now = checkpoint.at

    def label(self, place: Position) -> str:
        return f"{self.unit} {place.position}"

    def position(self, time: float, up: bool = False) -> int:
        """A time of the training record as the checkpoints would name it."""
        first = self.checkpoints[0].at if self.checkpoints else None
        whole = math.ceil(time - EPSILON) if up else round(time)
        return whole - (int(first.time - (first.position or 0)) if first else 0)

    def keeping(self, verdict: Verdict, time: float, before: bool = False) -> Verdict:
        """With the checkpoint nearest to a time, or the last before it, as the one to keep."""
        if not self.checkpoints:
            return replace(verdict, position=self.position(min(time, self.curve.now)))
        after = bisect_right(self.checkpoints, time, key=lambda checkpoint: checkpoint.time)
        near = self.checkpoints[max(0, after - 1) : max(1, after + (not before))]
        keep = min(near, key=lambda checkpoint: abs(checkpoint.time - time))
        return replace(verdict, position=keep.position, path=keep.snapshot.path or None)

    @property
    def papers_x_min(self) -> float:
        return self.settings.fixed_x_min or PAPER_X_MIN

    def peak(self, x_min: float) -> int | None:
        """The index of the largest indicator so far."""
        seen, best = self._peaks.pop(x_min, (0, None))
        best = self.largest(
            [*([] if best is None else [best]), *range(seen, len(self.checkpoints))], x_min
        )
        self._peaks[x_min] = len(self.checkpoints), best
        return best

    def largest(self, among: Iterable[int], x_min: float) -> int | None:
        """The earliest on a tie, which rounding must not break: a rescaled copy agrees."""
        found = (
            (self.checkpoints[index].indicator(x_min, self.settings), index) for index in among
        )
        values = {index: indicator.value for indicator, index in found if indicator}
        best = max(values.values(), default=0.0)
        return next((index for index, value in values.items() if value > best - 1e-9), None)

    def if_positive(self, index: int | None, x_min: float) -> FittedCheckpoint | None:
        found = None if index is None else self.checkpoints[index].indicator(x_min, self.settings)
        return self.checkpoints[index] if index is not None and found and found.value > 0 else None

    def verdict(
        self, status: Status, code: str, reason: str, keep: FittedCheckpoint | None = None
    ) -> Verdict:
        position, path = (keep.position, keep.snapshot.path or None) if keep else (None, None)
        known_at = self.now.position if self.now and status is Status.STOP else None
        return Verdict(status, position, path, known_at, code, reason)
