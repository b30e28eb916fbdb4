"""The three phases, and the window in which the default rule looks for its checkpoint.

Nothing here looks ahead, so later checkpoints never undo a Phase III. docs/method.md gives the
reasons for the constants, and docs/evidence.md how they were chosen.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from specstop.dynamics.motion import measure
from specstop.dynamics.trajectory import Point
from specstop.settings import PAPER_X_MIN, Settings

MIN_CHECKPOINTS = 10
STREAK = 3
HEAVY_ALPHA = 3.0
DOMINANCE = 10.0  # a square random matrix has about 6
RESHAPED = 0.1
SETTLED = 0.14
X_MIN_RISE = 1.25
MATURITY = 10.0

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Phases:
    """Indices are into the run's points. The figures are as of `known_at`, or else of the end."""

    usable: int
    x_min: float
    second: int | None = None
    third: int | None = None
    known_at: int | None = None
    reshaped: bool = False
    window: tuple[int, ...] = ()
    movement: float | None = None  # recent over reach
    growth: float = 1.0  # of the eigenvalues since the look-back
    # Why a plateau at the end is no Phase III: the paper's tail, too soon, or the indicator.
    obstacle: Literal["tail", "soon", "indicator"] | None = None
    x_min_rose: bool = False  # which is what began Phase III


def find_phases(points: Sequence[Point], settings: Settings) -> Phases:
    usable = {i: point for i, point in enumerate(points) if point.fit and point.profile}
    if len(usable) >= STREAK and (search := _Search(usable, settings)).second is not None:
        return search.phases(search.second)
    return Phases(len(usable), settings.fixed_x_min or PAPER_X_MIN)


def _holds_since(flags: Flags, starts: NDArray[np.intp]) -> Flags:
    """For each index, whether every flag from its start up to it is set."""
    failures = np.concatenate([[0], np.cumsum(~flags)])
    return np.asarray((starts >= 0) & (failures[1:] == failures[np.maximum(starts, 0)]))


class _Search:
    """Indices here count the usable checkpoints only."""

    def __init__(self, usable: dict[int, Point], settings: Settings) -> None:
        self.indices, self.points, self.settings = list(usable), list(usable.values()), settings
        fits = [point.fit for point in self.points if point.fit]
        profiles = [point.profile for point in self.points if point.profile]
        self.x_mins = np.array([fit.x_min for fit in fits])
        self.levels = np.array([profile.level for profile in profiles])
        self.paper_tail = np.array([2 <= fit.alpha < HEAVY_ALPHA and fit.R > 0 for fit in fits])
        self.times = np.array([point.time for point in self.points], dtype=np.float64)
        self.motion = measure(self.times, np.array([profile.shape for profile in profiles]))
        self.reshaped = self.motion.reach >= RESHAPED
        self.moved = np.maximum(self.motion.recent, self.motion.jitter)
        self.streak_starts = np.arange(len(fits)) - (STREAK - 1)

        alpha = np.minimum([fit.alpha for fit in fits], [profile.alpha for profile in profiles])
        tailed = (alpha < HEAVY_ALPHA) & np.array([p.dominance >= DOMINANCE for p in profiles])
        stable = _holds_since(tailed, self.streak_starts) & (
            alpha >= 0.9 * alpha[self.streak_starts]
        )
        self.second = int(self.streak_starts[stable.argmax()]) if stable.any() else None

    def phases(self, second: int) -> Phases:
        motion, count = self.motion, len(self.points)
        order = np.arange(count)
        still = self.moved < SETTLED * motion.reach
        settled = self.reshaped & still & (order >= second + STREAK)
        starts = motion.look_back
        plateau = _holds_since(settled, starts)
        # A lull soon after the tail has formed is no saturation.
        mature = self.times[starts] >= MATURITY * self.times[second]
        last_plateau = np.maximum.accumulate(np.where(plateau, order, -1))

        for now in np.flatnonzero((last_plateau >= 0) & (order >= MIN_CHECKPOINTS - 1)).tolist():
            end, streak = int(last_plateau[now]), now - STREAK + 1
            if end == now and mature[now] and not self._in_papers_second_phase(now):
                third, rose = int(starts[now]), False
            elif end >= motion.look_back[streak] and self._x_min_rose(second, streak):
                third, rose = streak, True
            else:
                continue
            x_min = self._x_min(second, third)
            window = self._window(range(starts[end], end + 1))
            found = (self.points[i].indicator(x_min, self.settings) for i in window)
            if any(indicator and indicator.value > 0 for indicator in found):
                return replace(self._result(now, window, x_min, third), x_min_rose=rose)

        window = self._window(i for i in range(second, count) if self.reshaped[i])
        so_far = self._result(count - 1, window, self._x_min(second, count))
        if not plateau[-1]:
            return so_far
        if self._in_papers_second_phase(count - 1):
            return replace(so_far, obstacle="tail")
        return replace(so_far, obstacle="indicator" if mature[-1] else "soon")

    def _in_papers_second_phase(self, now: int) -> bool:
        """The paper's runs went on improving while a power law with α near 2.5 stood still."""
        return bool(self.paper_tail[self.motion.look_back[now] : now + 1].mean() > 0.5)

    def _x_min_rose(self, second: int, streak: int) -> bool:
        usual = np.median(self.x_mins[second:streak])
        return bool((self.x_mins[streak : streak + STREAK] > X_MIN_RISE * usual).all())

    def _x_min(self, second: int, third: int) -> float:
        return self.settings.fixed_x_min or float(np.median(self.x_mins[second:third]))

    def _window(self, candidates: Iterable[int]) -> list[int]:
        """The last few, without any whose scale is off fourfold: a faulty save."""
        last = list(candidates)[-STREAK:]
        usual = np.median(self.levels[: last[-1] + 1][-STREAK:]) if last else 0.0
        return [i for i in last if abs(self.levels[i] - usual) < math.log(4)]

    def _result(
        self, now: int, window: list[int], x_min: float, third: int | None = None
    ) -> Phases:
        motion, indices = self.motion, self.indices
        reshaped = _holds_since(self.reshaped, self.streak_starts)
        drift = float(self.levels[now] - self.levels[motion.look_back[now]])
        return Phases(
            len(indices),
            x_min,
            second=None if self.second is None else indices[self.second],
            third=None if third is None else indices[third],
            known_at=None if third is None else indices[now],
            reshaped=third is not None or bool(reshaped.any()),
            window=tuple(indices[i] for i in window),
            movement=float(self.moved[now] / motion.reach[now]) if self.reshaped[now] else None,
            growth=math.exp(min(drift, 100)),
        )
