"""The three phases, found from the shape of the spectrum. docs/method.md explains the constants.

Nothing here looks ahead, so later checkpoints never undo a Phase III.
"""

import math
from bisect import bisect_right, insort
from dataclasses import dataclass
from statistics import median

import numpy as np

from specstop.options import PAPER_X_MIN, Settings
from specstop.run.reading import Spectrum
from specstop.spectral.profile import Profile
from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import TailFit

MIN_CHECKPOINTS = 10
STREAK = 3
HEAVY_ALPHA = 3.0
DOMINANCE = 10.0  # a square random matrix has about 6
RESHAPED = 0.1
SETTLED = 0.03
MATURITY = 10.0
X_MIN_RISE, ALPHA_RISE = 1.25, 1.03


@dataclass(frozen=True)
class _Seen:
    index: int  # among all checkpoints
    time: float
    fit: TailFit
    profile: Profile
    sums: Floats  # of the outer products of (1, ln t, the paper's tail?, shape) up to here

    @property
    def alpha(self) -> float:
        return min(self.fit.alpha, self.profile.alpha)

    @property
    def tailed(self) -> bool:
        return self.alpha < HEAVY_ALPHA and self.profile.dominance >= DOMINANCE


class Phases:
    """Indices are into the run's checkpoints. Each attribute is as of the latest."""

    def __init__(self, settings: Settings) -> None:
        self.second: int | None = None
        self.third: int | None = None
        self.x_min = settings.fixed_x_min or PAPER_X_MIN
        self.movements: list[float | None] = []
        self.reshaped = False
        self.frozen_since: int | None = None
        self.saturated: str | None = None  # how the latest shows it: "plateau" or "rise"
        self.obstacle: str | None = None  # why a plateau is no saturation: "tail" or "soon"
        self.window: list[int] = []
        self.rise = 1.0  # of x_min over its median in Phase II
        self.usable: list[_Seen] = []
        self._fixed = settings.fixed_x_min
        self._x_mins: list[float] = []  # of Phase II, sorted
        self._still: list[_Seen] = []
        self._tail_time = math.inf
        self._bounds: tuple[Floats, Floats] | None = None

    @property
    def has_stood_still(self) -> bool:
        return bool(self._still)

    def add(self, spectrum: Spectrum) -> None:
        self.movements.append(None)
        if not (spectrum.fit and spectrum.profile):
            return
        fit, usable, time = spectrum.fit, self.usable, max(spectrum.time, 1e-3)
        papers_tail = 2 <= fit.alpha < HEAVY_ALPHA and fit.R > 0
        row = np.array([1, math.log(time), papers_tail, *spectrum.profile.shape])
        sums = np.outer(row, row) + (usable[-1].sums if usable else 0)
        usable.append(now := _Seen(len(self.movements) - 1, time, fit, spectrum.profile, sums))
        if now.tailed:
            self._tail_time = min(self._tail_time, time)
        self.saturated = self.obstacle = None
        self.window = [seen.index for seen in usable[-STREAK:]]
        if len(usable) >= STREAK:
            self._follow_start(usable[-STREAK:])
            self._follow_end(now)

    def _follow_start(self, streak: list[_Seen]) -> None:
        first, before, now = streak
        # The median of three, so that one odd checkpoint reshapes nothing.
        shapes = np.sort([seen.profile.shape for seen in streak], axis=0)
        low, high = self._bounds or (first.profile.shape, first.profile.shape)
        self._bounds = low, high = np.minimum(low, shapes[1]), np.maximum(high, shapes[1])
        self.reshaped = bool((high - low).mean() >= RESHAPED)
        moved = np.abs(now.profile.shape - before.profile.shape).mean()
        if moved > max(1e-14, 1e-4 * abs(now.profile.level - before.profile.level)):
            self.frozen_since = None
        elif self.frozen_since is None:
            self.frozen_since = before.index

        tailed = all(seen.tailed for seen in streak)
        if self.second is None and tailed and now.alpha >= 0.9 * first.alpha:
            self.second = first.index
            self._x_mins = sorted([first.fit.x_min, before.fit.x_min])
        if self.second is not None and self.third is None:
            insort(self._x_mins, now.fit.x_min)
            count = len(self._x_mins)
            self.x_min = self._fixed or median(self._x_mins[(count - 1) // 2 : count // 2 + 1])

    def _follow_end(self, now: _Seen) -> None:
        usable = self.usable
        start = min(bisect_right(usable, now.time / 2, key=lambda s: s.time) - 1, len(usable) - 4)
        if start < 1:
            return
        sums = now.sums - usable[start - 1].sums
        self.movements[-1] = movement = _movement(sums)
        if self.second is None or not self.reshaped or len(usable) < MIN_CHECKPOINTS:
            return
        if movement < SETTLED:
            if sums[0, 2] > sums[0, 0] / 2:
                # The paper's runs went on improving while a power law with α near 2.5 stood still.
                self.obstacle = "tail"
                self._still.append(now)
            elif now.time < MATURITY * self._tail_time or now.index < self.second + STREAK:
                self.obstacle = "soon"
            elif self.frozen_since is None:
                self.saturated = "plateau"
                self.third = self.third or max(usable[start].index, self.second + STREAK)
        streak = usable[-STREAK:]
        plateau = [seen for seen in self._still[-2 * STREAK :] if seen.index < streak[0].index]
        if not self.saturated and self.frozen_since is None and self._rose(plateau, streak):
            self.saturated, self.window = "rise", [seen.index for seen in plateau[-STREAK:]]
            self.third = self.third or streak[0].index

    def _rose(self, plateau: list[_Seen], streak: list[_Seen]) -> bool:
        """The paper's sign: after its Phase II has stood still, x_min drifts up and α rebounds."""
        if not plateau or plateau[-1].time < streak[0].time / 2:
            return False
        usual = self._x_mins[len(self._x_mins) // 2]
        self.rise = min(seen.fit.x_min for seen in streak) / usual
        rebound = min(seen.profile.alpha for seen in streak) / self._still[0].profile.alpha
        return self.rise > X_MIN_RISE and rebound > ALPHA_RISE


def _movement(sums: Floats) -> float:
    """How far the shape drifts as time doubles, or scatters about that drift if that is more."""
    count = sums[0, 0]
    spread = sums - np.outer(sums[0], sums[0]) / count
    slopes = spread[1, 3:] / spread[1, 1]
    left = np.maximum(np.diag(spread)[3:] - slopes * spread[1, 3:], 0)
    return float(max(np.abs(slopes).mean() * math.log(2), np.sqrt(left / (count - 2)).mean()))
