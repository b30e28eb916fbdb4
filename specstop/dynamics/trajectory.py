"""Positions and their eigenvalues: what every source becomes, and all that a rule may see."""

from dataclasses import dataclass, field
from functools import cached_property

from specstop.settings import Settings
from specstop.spectral.indicator import Indicator, indicator
from specstop.spectral.profile import Profile, profile
from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import TailFit, fit_tail


@dataclass(frozen=True, eq=False)
class Point:
    """One checkpoint. `time` is the number of completed epochs or steps; `fit` is the free fit."""

    position: int | None
    time: float
    eigenvalues: Floats
    fit: TailFit | None
    _indicators: dict[tuple[float, float, int], Indicator | None] = field(default_factory=dict)

    @classmethod
    def fitted(
        cls, position: int | None, time: float, eigenvalues: Floats, settings: Settings
    ) -> "Point":
        fit = fit_tail(eigenvalues, None, settings.min_tail, settings.p_threshold)
        return cls(position, time, eigenvalues, fit)

    @cached_property
    def profile(self) -> Profile | None:
        return profile(self.eigenvalues)

    def indicator(self, x_min: float, settings: Settings) -> Indicator | None:
        """A live run asks again after every new checkpoint, so the latest two are remembered."""
        key, known = (x_min, settings.C, settings.min_tail), self._indicators
        known[key] = known.pop(key) if key in known else indicator(self.eigenvalues, *key)
        if len(known) > 2:
            del known[next(iter(known))]
        return known[key]


@dataclass(frozen=True)
class Trajectory:
    unit: str  # epoch or step
    points: tuple[Point, ...]

    def until(self, count: int) -> "Trajectory":
        """The run as it stood after its first `count` checkpoints."""
        return Trajectory(self.unit, self.points[:count])

    def label(self, index: int) -> str:
        return f"{self.unit} {self.points[index].position}"
