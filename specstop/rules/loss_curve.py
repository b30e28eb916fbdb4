"""The training loss, pooled into bins as it arrives. Nothing here looks ahead."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from statistics import median

import numpy as np

from specstop.run.clock import EPSILON
from specstop.run.record import LOSS, PASSES, RATE, STEP
from specstop.spectral.spectrum import Floats

BINS_AN_EPOCH, BIN_GROWTH = 16, 1.03  # a bin also ends when the step count has grown by 3%
FALLEN = 0.9  # times the loss at the start
GROWN = 1.5  # times the loss at the start, which it never fell from
SMOOTHED = 5  # the fewest bins in a smoothed level
GAP_ENTRIES, GAP_SHARE = 8, 0.05  # a gap is long from this many entries and this share of the run


class LossCurve:
    """Pooling makes the rules' work independent of how often a run logs.

    An entry that is NaN, infinite or exactly 0 is a gap, and enters no bin. The Hugging Face
    Trainer logs 0 in place of NaN.
    """

    def __init__(self, unit: str) -> None:
        self._clock = PASSES if unit == "epoch" else STEP
        self.times: list[float] = []  # these four have a value for each bin, at its end
        self.epochs: list[float] = []
        self.losses: list[float] = []
        self.rates: list[float] = []
        self.now = 0.0
        self.count = 0  # of entries
        self.negative = False
        self.long_gap: str | None = None  # "nan" or "zero", while the latest entries are one
        self.last_value_at = 0.0  # the time of the latest entry that is no gap
        self.had_zero = False  # before the latest value
        self.recent: list[float] = []  # the bins of the last eighth of the run
        self.level = self.lowest = self.first = math.nan  # medians of `recent`
        self.lowest_at = 0.0
        self._rows = np.empty((0, 4))  # every entry so far
        self._binned = 0  # how many of them are in closed bins
        self._marks = np.full(2, -np.inf)
        self._gap = 0
        self._zero = False

    def extend(self, rows: Floats) -> Iterator[None]:
        """Take the record up to some entry, and pause after each bin that this closes."""
        self._rows, done = rows, self._binned
        if not len(rows := rows[done:]):
            return
        times, losses, index = rows[:, self._clock], rows[:, LOSS], np.arange(len(rows))
        growth = np.log(np.fmax(rows[:, STEP], 1)) / math.log(BIN_GROWTH)
        marks = np.floor(np.column_stack([rows[:, PASSES] * BINS_AN_EPOCH, growth]) + EPSILON)
        marks = np.vstack([self._marks, np.nan_to_num(marks)])
        sound = np.isfinite(losses) & (losses != 0)
        gap = index - np.maximum.accumulate(np.where(sound, index, -1 - self._gap))
        long = gap >= np.maximum(GAP_ENTRIES, GAP_SHARE * (done + index + 1))
        ends = np.flatnonzero(
            (np.diff(marks, axis=0) > 0).any(axis=1) | (long & (gap == GAP_ENTRIES))
        )
        if ends.size:
            starts, used = np.r_[0, ends[:-1] + 1], int(ends[-1]) + 1
            columns = np.where(sound, losses, 0), sound, losses < 0, losses == 0
            sums = (np.add.reduceat(c[:used].astype(float), starts).tolist() for c in columns)
            for end, total, count, negative, zero in zip(ends.tolist(), *sums, strict=True):
                self.now, self.count = float(times[end]), done + end + 1
                self.negative |= bool(negative)
                self.long_gap = ("zero" if losses[end] == 0 else "nan") if long[end] else None
                self._zero |= bool(zero)
                self.had_zero |= self._zero and bool(sound[end])
                if count:
                    self.last_value_at = float(times[end - gap[end]])
                    self._add(rows[end], total / count)
                yield
            self._marks, self._gap, self._binned = marks[used], int(gap[used - 1]), done + used
        self.now = float(times[-1])

    def _add(self, row: Floats, loss: float) -> None:
        self.times.append(self.now)
        self.epochs.append(float(row[PASSES]))
        self.losses.append(loss)
        self.rates.append(float(row[RATE]))
        if self.negative or len(self.times) < SMOOTHED:
            return
        start = min(bisect_left(self.times, self.now * 7 / 8), len(self.times) - SMOOTHED)
        self.recent = self.losses[start :: (len(self.times) - start) // 64 + 1]
        self.level = median(self.recent)
        if math.isnan(self.first):
            self.first = self.level
        if not self.level > self.lowest:
            self.lowest, self.lowest_at = self.level, self.times[(start + len(self.times)) // 2]

    def entries(self, since: float, most: int) -> tuple[Floats, Floats]:
        """The epochs and losses of the latest entries after an epoch, without the gaps."""
        rows = self._rows[max(0, self.count - most) : self.count]
        rows = rows[(rows[:, PASSES] > since + EPSILON) & (rows[:, LOSS] > 0)]
        rows = rows[np.isfinite(rows[:, LOSS])]
        return rows[:, PASSES], rows[:, LOSS]

    def mean(self, clock: list[float], start: float, end: float) -> float:
        """The mean loss between two readings of `times` or of `epochs`."""
        first, last = (bisect_right(clock, at + EPSILON) for at in (start, end))
        first = min(first, len(clock) - 1)
        last = max(last, first + 1)
        widths = np.diff(clock[first:last], prepend=clock[first - 1] if first else 0)
        return float(np.average(self.losses[first:last], weights=widths + EPSILON))

    @property
    def not_a_fit(self) -> tuple[str, str] | None:
        """The code and the reason, if the loss does not measure how well the model fits."""
        if self.negative:
            return "loss_negative", "The training loss goes below 0"
        if not self.times:
            return "loss_not_a_fit", "The training loss is always 0 or NaN"
        if self.lowest >= FALLEN * self.first and self.level > GROWN * self.first:
            return "loss_not_a_fit", "The training loss has grown from its start"
        return None

    @property
    def never_was_a_fit(self) -> bool:
        """As in RL. A level loss that collapses late has also grown, but did measure the fit."""
        grew = bool(self.times and self.not_a_fit) and self.lowest_at < self.now / 4
        return self.negative or grew

    @property
    def fall(self) -> float | None:
        """The share by which the loss fell from the third quarter of the run to the fourth."""
        if self.negative or len(self.times) - bisect_right(self.times, self.now / 2) < 2:
            return None
        before, last = (
            self.mean(self.times, self.now * a / 4, self.now * (a + 1) / 4) for a in (2, 3)
        )
        return 1 - last / before

    @property
    def decay(self) -> float | None:
        """The share by which the learning rate is below that of half the run ago."""
        then = self.rates[bisect_left(self.times, self.times[-1] / 2)] if self.times else math.nan
        return 1 - self.rates[-1] / then if then > 0 and self.rates[-1] >= 0 else None
