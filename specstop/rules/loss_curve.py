"""The training loss, condensed as it arrives, and the signs that it gives.

docs/method.md explains the constants. Nothing here looks ahead.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from specstop.history.record import LOSS, PASSES, RATE, STEP
from specstop.rules.verdict import Measurement
from specstop.spectral.spectrum import Floats

BINS_A_PASS, BIN_GROWTH = 16, 1.03
FIRST_LOOK, LOOKS = 2.0, 8
LEAST_STEP, EARLY_STEP, OF_FALL = 0.03, 0.4, 0.5
DIVERGED, RISEN, SMOOTHED = 2.0, 1.15, 5
SIGMAS, MORE_LOOKS, ENOUGH = 3.15, 1.5, 20
BROKEN = 3  # entries in a row
EPSILON = 1e-6


@dataclass(frozen=True)
class MemorisingTest:
    """One test for memorising. `step` is the share by which the loss drops where a pass begins."""

    time: float
    passes: float
    step: float
    error: float
    limit: float

    @property
    def figure(self) -> Measurement:
        return Measurement("memorising", self.step, self.limit)


@dataclass(frozen=True)
class Sign:
    """A reason to stop, seen at `time`. The run was at its best near `keep`."""

    code: str
    time: float
    keep: float
    look: MemorisingTest | None = None
    rise: float | None = None


class LossCurve:
    """Entries are pooled into bins, so that the work does not depend on how often a run logs."""

    def __init__(self, unit: str) -> None:
        self._clock = PASSES if unit == "epoch" else STEP
        self.times: list[float] = []  # at the end of each bin
        self.passes: list[float] = []
        self.losses: list[float] = []
        self.rates: list[float] = []
        self.looks: list[MemorisingTest] = []
        self.sign: Sign | None = None
        self.now = 0.0
        self.negative = False
        self.coarse = False  # too few entries a pass at the latest look
        self.level = self.lowest = self.first = math.nan  # smoothed
        self.lowest_at = 0.0
        self._pending = np.empty((0, 4))
        self._marks = np.full(2, -np.inf)
        self._bad = 0
        self._next_look = FIRST_LOOK

    def extend(self, rows: Floats) -> Iterator[None]:
        """Take entries, and pause after each bin that they close."""
        rows = np.concatenate([self._pending, rows])
        times, losses = rows[:, self._clock], rows[:, LOSS]
        if not len(rows):
            return
        self.negative |= bool((losses < 0).any())
        growth = np.log(np.fmax(rows[:, STEP], 1)) / math.log(BIN_GROWTH)
        marks = np.floor(np.column_stack([rows[:, PASSES] * BINS_A_PASS, growth]) + EPSILON)
        marks = np.vstack([self._marks, np.nan_to_num(marks)])
        sound = np.isfinite(losses)
        # The Trainer logs 0 in place of NaN.
        bad = ~sound | (losses == 0)
        index = np.arange(len(rows))
        streak = index - np.maximum.accumulate(np.where(bad, -1 - self._bad, index))
        ends = np.flatnonzero((np.diff(marks, axis=0) > 0).any(axis=1) | (streak == BROKEN))
        if ends.size:
            starts, used = np.r_[0, ends[:-1] + 1], ends[-1] + 1
            totals = np.add.reduceat(np.where(sound, losses, 0)[:used], starts)
            counts = np.add.reduceat(sound[:used].astype(np.int64), starts)
            for end, total, count in zip(ends.tolist(), totals, counts, strict=True):
                self.now = float(times[end])
                if streak[end] == BROKEN and not self.sign:
                    self._broke(float(times[max(0, end - BROKEN + 1)]), bool(sound[end]))
                if count and not bad[end]:
                    self._add(rows[end], float(total / count))
                yield
            self._marks, self._bad = marks[used], int(streak[used - 1])
            self._pending = rows[used:]
        else:
            self._pending = rows
        self.now = float(times[-1])

    def _broke(self, since: float, zero: bool) -> None:
        if self.losses and (not zero or self.losses[-1] > self.losses[0] / 10):
            self.sign = Sign("diverged", self.now, min(self.times[-1], since - EPSILON))

    def _add(self, row: Floats, loss: float) -> None:
        self.times.append(self.now)
        self.passes.append(passes := float(row[PASSES]))
        self.losses.append(loss)
        self.rates.append(float(row[RATE]))
        if self.negative or len(self.times) < SMOOTHED:
            return
        self._follow_level()
        # The last entry before a look's time serves it, so that a checkpoint there need not wait.
        reach = 2 * passes - self.passes[-2] - EPSILON
        if reach > self._next_look:
            pace = 2 ** max(-2, math.floor(math.log2(self._next_look / LOOKS)))
            look_at = max(self._next_look, (passes + EPSILON) // pace * pace)
            self._next_look = look_at + pace
            self._look(look_at)

    def _follow_level(self) -> None:
        start = min(bisect_left(self.times, self.now * 7 / 8), len(self.times) - SMOOTHED)
        recent = self.losses[start :: (len(self.times) - start) // 64 + 1]
        self.level = median(recent)
        if math.isnan(self.first):
            self.first = self.level
        if not self.level > self.lowest:
            self.lowest, self.lowest_at = self.level, self.times[(start + len(self.times)) // 2]
        # Near zero, a large ratio means little.
        rise = min(recent) / (self.lowest + self.first / 10)
        if rise > DIVERGED and not self.sign:
            self.sign = Sign("diverged", self.now, self.lowest_at, rise=rise)

    @property
    def has_risen(self) -> bool:
        return self.level > RISEN * self.lowest + self.first / 20

    @property
    def best_time(self) -> float:
        """Where to keep a checkpoint without a stop: the latest, unless the loss has risen."""
        return self.lowest_at if self.has_risen else math.inf

    def _look(self, t: float) -> None:
        first = min(
            bisect_left(self.passes, min(t / 2, t - 1.6) + EPSILON), len(self.passes) - ENOUGH
        )
        first = max(1, first, bisect_left(self.passes, 0.4 + EPSILON))
        edges = np.array(self.passes[first - 1 :])
        widths, losses = np.diff(edges), np.array(self.losses[first:])
        edges, losses = np.r_[edges[0], edges[1:][widths > 0]], losses[widths > 0]
        widths = widths[widths > 0]
        self.coarse = not len(widths) or bool(np.median(widths) > 0.51)
        if self.coarse or len(widths) < 6:
            return
        saw = np.diff(edges // 1 / 2 + (edges % 1) ** 2 / 2) / widths
        x = np.log((edges[1:] - widths / 2) / t)
        design, y = np.column_stack([x**0, x, x**2, saw]), np.log(losses + 0.05 * losses.mean())
        inverse = np.linalg.pinv(design.T @ design, hermitian=True)
        fit = inverse @ (design.T @ y)
        freedom = len(y) - 4
        error = math.sqrt(((y - design @ fit) ** 2).sum() / freedom * inverse[3, 3])
        # More looks need a higher bar, and an error from few entries is itself unsure.
        z2 = SIGMAS**2 + MORE_LOOKS * math.log(t / FIRST_LOOK)
        sigmas = math.sqrt(freedom * math.expm1(z2 / freedom))
        span = max(1, t / 4)
        before, last = (self._mean(self.passes, t - n * span, t - (n - 1) * span) for n in (2, 1))
        fall = math.log(before / last) / span
        limit = max(LEAST_STEP, EARLY_STEP / t, sigmas * error, OF_FALL * fall)
        self.looks.append(
            look := MemorisingTest(self.now, t, -math.expm1(-fit[3]), error, -math.expm1(-limit))
        )
        if look.step > look.limit and not self.sign:
            self.sign = Sign("memorising", self.now, self.time_of(t // 1), look)

    def time_of(self, passes: float) -> float:
        """That of a number of passes, which may lie a little ahead."""
        near = min(max(1, bisect_left(self.passes, passes)), len(self.passes) - 1)
        width = self.passes[near] - self.passes[near - 1]
        pace = (self.times[near] - self.times[near - 1]) / width if width > 0 else 0
        return self.times[near] + (passes - self.passes[near]) * pace

    def _mean(self, clock: list[float], start: float, end: float) -> float:
        first, last = (bisect_right(clock, at + EPSILON) for at in (start, end))
        first = min(first, len(clock) - 1)
        last = max(last, first + 1)
        widths = np.diff(clock[first:last], prepend=clock[first - 1] if first else 0)
        return float(np.average(self.losses[first:last], weights=widths + EPSILON))

    @property
    def fall(self) -> float | None:
        """The share by which the loss fell from the third quarter of the run to the fourth."""
        if self.negative or len(self.times) - bisect_right(self.times, self.now / 2) < 2:
            return None
        before, last = (
            self._mean(self.times, self.now * a / 4, self.now * (a + 1) / 4) for a in (2, 3)
        )
        return 1 - last / before

    @property
    def decay(self) -> float | None:
        """The share by which the learning rate is below that of half the run ago."""
        then = self.rates[bisect_left(self.times, self.times[-1] / 2)] if self.times else math.nan
        return 1 - self.rates[-1] / then if then > 0 and self.rates[-1] >= 0 else None
