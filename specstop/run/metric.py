"""A run's validation metric over time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specstop.spectral.spectrum import Floats

SAME = 1e-3  # epochs or steps


@dataclass(frozen=True)
class Series:
    """A column by time: completed epochs or steps, as the run counts."""

    times: Floats
    values: Floats
    passes: Floats


@dataclass(frozen=True, eq=False)
class Metric:
    """`values` has NaN where the trainer logged no finite number."""

    name: str
    higher_is_better: bool
    times: Floats
    values: Floats
    source: str = ""
    assumed: bool = False  # the user did not name it to specstop
    measured: bool = False  # by specstop, and not logged

    @property
    def is_loss(self) -> bool:
        return "loss" in self.name or (self.measured and not self.higher_is_better)

    @property
    def goal(self) -> str:
        return "max" if self.higher_is_better else "min"

    @property
    def best_value(self) -> float:
        return float(self.values[self.best])

    def regrets(self, values: Floats) -> Floats:
        """A ratio to the best, and so NaN unless that is positive."""
        return np.abs(values / self.best_value - 1) if self.best_value > 0 else values * np.nan

    def until(self, time: float) -> "Metric":
        end = int(np.searchsorted(self.times, time + SAME))
        return replace(self, times=self.times[:end], values=self.values[:end])

    def costs(self, values: Floats) -> Floats:
        """Values turned so that lower is better, with NaN as the worst."""
        return np.where(np.isnan(values), np.inf, -values if self.higher_is_better else values)

    @property
    def best(self) -> int:
        """The index of the best value, and the earliest of several."""
        return int(self.costs(self.values).argmin())

    def at(self, times: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """The values, NaN beyond the evaluations or beside a NaN; and whether each was measured."""
        nearest = np.searchsorted(self.times, times - SAME).clip(max=len(self.times) - 1)
        measured = np.abs(self.times[nearest] - times) <= SAME
        between = np.interp(times, self.times, self.values, left=np.nan, right=np.nan)
        return np.where(measured, self.values[nearest], between), measured

    def as_plain(self) -> dict[str, Any]:
        values = [None if np.isnan(value) else value for value in self.values.tolist()]
        return {
            "name": self.name,
            "higher_is_better": self.higher_is_better,
            "assumed": self.assumed,
            "times": self.times.tolist(),
            "values": values,
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Metric":
        times, values = np.array([plain["times"], plain["values"]], dtype=np.float64)
        return cls(
            plain["name"],
            plain["higher_is_better"],
            times,
            values,
            assumed=plain.get("assumed", False),
        )

    def agrees_with(self, other: "Metric") -> bool:
        return (
            self.name == other.name
            and np.array_equal(self.times, other.times)
            and np.array_equal(self.values, other.values, equal_nan=True)
        )
