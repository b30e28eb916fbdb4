"""A run's unit and order. Positions, times and epochs are converted only here.

A *position* is a checkpoint's own number. A *time* counts the epochs or steps that are done, so
Lightning's epoch 0 is the time 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from specstop.run.record import PASSES, STEP, TrainingRecord
from specstop.spectral.spectrum import Floats

EPSILON = 1e-6  # two times that differ by less are the same


@dataclass(frozen=True)
class Counters:
    """What is known of when a checkpoint was saved. `number` is one in its name with no label."""

    epoch: float | None = None
    step: int | None = None
    number: int | None = None
    from_zero: bool = False  # the epoch is the index of the one just run, as in Lightning
    by_step: bool = False  # the name counts steps, whatever epoch the loop was in
    batches: int | None = field(default=None, compare=False)  # where several make a step

    def __bool__(self) -> bool:
        return (self.epoch, self.step, self.number) != (None, None, None)

    @property
    def key(self) -> tuple[float, float, float]:
        """For sorting. The epoch comes first, since some loops count each one's steps afresh."""
        return self.epoch or 0, self.step or 0, self.number or 0

    def is_before(self, other: "Counters") -> bool:
        pairs = (self.epoch, other.epoch), (self.step, other.step), (self.number, other.number)
        return next((a < b for a, b in pairs if a is not None and b is not None and a != b), False)


@dataclass(frozen=True)
class Position:
    position: int | None
    time: float  # completed epochs or steps
    epoch: float | None
    step: int | None
    batches: int | None = None


@dataclass(frozen=True)
class Clock:
    unit: str = "step"
    offset: int = 0  # a time minus its position

    @classmethod
    def of(cls, unit: str, first: Position | None) -> "Clock":
        return cls(unit, int(first.time - (first.position or 0)) if first else 0)

    def position(self, time: float, up: bool = False) -> int:
        return (math.ceil(time - EPSILON) if up else round(time)) - self.offset

    def positions(self, times: Floats) -> Floats:
        """Unrounded, as for a curve."""
        return times - self.offset

    def time(self, position: float) -> float:
        return position + self.offset

    def label(self, time: float) -> str:
        return f"{self.unit} {self.position(time)}"

    def epochs(self, times: Floats, record: TrainingRecord) -> Floats:
        """The epochs that are done at these times. NaN where the record does not say."""
        if self.unit == "epoch" or not len(record):
            return times if self.unit == "epoch" else times * np.nan
        return np.interp(times, record.rows[:, STEP], record.rows[:, PASSES])

    def time_by_name(self, counters: Counters, record: TrainingRecord) -> float | None:
        """When a checkpoint was saved, from its name alone."""
        step, epoch = counters.step, counters.epoch
        steps, epochs = record.rows[-1, [STEP, PASSES]] if len(record) else (0, 0)
        if epoch is not None:
            epoch += counters.from_zero
        elif step is None and (number := counters.number) is not None:
            step, epoch = (None, number) if number <= epochs + 1 else (number, None)
        own, other = (step, epoch) if self.unit == "step" else (epoch, step)
        if own is not None or other is None:
            return own
        known, wanted = (epochs, steps) if self.unit == "step" else (steps, epochs)
        time = other * wanted / known if known else np.nan
        return None if np.isnan(time) else round(time, 0 if self.unit == "step" else 3)


def arrange(all_counters: Sequence[Counters]) -> tuple[str, list[Position], bool]:
    """The run's unit, each checkpoint's position, and whether the unit is only a guess.

    The unit is the first of epoch, step and bare number that tells the most checkpoints apart.
    """
    columns: dict[str, list[float | None]] = {
        "epoch": [
            s.epoch if s.epoch is not None and s.epoch % 1 == 0 else None for s in all_counters
        ],
        "step": [s.step for s in all_counters],
        "number": [s.number for s in all_counters],
    }
    if all_counters and all(
        counters.by_step or counters.epoch is None for counters in all_counters
    ):
        columns["epoch"] = []
    kind = max(columns, key=lambda name: len(set(columns[name]) - {None}))
    positions = [None if v is None else int(v) for v in columns[kind] or [None] * len(all_counters)]
    if kind == "step":
        positions = _counted_on(all_counters) or positions
    known = sorted({position for position in positions if position is not None})
    unit = kind
    if kind == "number":
        unit = "epoch" if any(b - a == 1 for a, b in pairwise(known)) else "step"
    from_zero = unit == "epoch" and (known[:1] == [0] or any(s.from_zero for s in all_counters))
    arranged = [
        Position(
            position,
            (position or 0) + from_zero,
            position if unit == "epoch" else counters.epoch,
            position if unit == "step" else counters.step,
            counters.batches,
        )
        for counters, position in zip(all_counters, positions, strict=True)
    ]
    return unit, arranged, kind == "number"


def _counted_on(all_counters: Sequence[Counters]) -> list[int | None]:
    """Steps that start again in each epoch as one count, or nothing if they never do."""
    pairs = sorted(
        (s.epoch, s.step) for s in all_counters if s.epoch is not None and s.step is not None
    )
    if not any(a[0] < b[0] and a[1] > b[1] and b[0] % 1 == 0 for a, b in pairwise(pairs)):
        return []
    first, length = min(1, pairs[0][0]), max(step for _, step in pairs)
    return [
        None if s.epoch is None or s.step is None else int(s.epoch - first) * length + s.step
        for s in all_counters
    ]
