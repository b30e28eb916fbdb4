"""The test for memorising: a drop in the training loss that comes back at every new epoch.

docs/method.md explains the constants.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from specstop.rules import look_alikes
from specstop.rules.loss_curve import LossCurve
from specstop.rules.sawtooth import Sawtooth
from specstop.rules.verdict import Measurement
from specstop.run.clock import EPSILON

FIRST_TEST = 2.0  # epochs
LEAST_DROP, EARLY_DROP, SHARE_OF_FALL = 0.03, 0.4, 0.5
SIGMAS, MORE_TESTS = 3.15, 1.5
BINS, FEWEST_BINS, WIDEST_BIN = 20, 6, 0.51
ENTRIES = 20_000  # the most that are searched for a look-alike


@dataclass(frozen=True)
class MemorisingTest:
    """`step` is the share by which the loss drops where an epoch begins, after `passes` epochs."""

    time: float
    passes: float
    step: float
    error: float
    limit: float
    look_alike: str | None = None  # what else explains a step that is over the limit

    @property
    def figure(self) -> Measurement:
        return Measurement("memorising", self.step, self.limit)

    @property
    def positive(self) -> bool:
        return self.step > self.limit and not self.look_alike


class MemorisingTests:
    """Tests the curve every quarter of an epoch, and less often as the run grows long."""

    def __init__(self, curve: LossCurve) -> None:
        self._curve = curve
        self.made: list[MemorisingTest] = []
        self.too_coarse = False  # the loss was logged too seldom for the latest test
        self._next = FIRST_TEST

    def update(self) -> None:
        epochs = self._curve.epochs
        # The last entry before a test's time serves it, so that a checkpoint there need not wait.
        if len(epochs) > 1 and 2 * epochs[-1] - epochs[-2] - EPSILON > self._next:
            pace = 2 ** max(-2, math.floor(math.log2(self._next / 8)))
            epoch = max(self._next, (epochs[-1] + EPSILON) // pace * pace)
            self._next = epoch + pace
            test = self._test(epoch)
            self.too_coarse = test is None
            self.made += [test] if test else []

    def _test(self, t: float) -> MemorisingTest | None:
        curve = self._curve
        first = min(
            bisect_left(curve.epochs, min(t / 2, t - 1.6) + EPSILON), len(curve.epochs) - BINS
        )
        first = max(1, first, bisect_left(curve.epochs, 0.4 + EPSILON))
        starts, ends = np.array(curve.epochs[first - 1 : -1]), np.array(curve.epochs[first:])
        wide = ends > starts
        if wide.sum() < FEWEST_BINS or np.median((ends - starts)[wide]) > WIDEST_BIN:
            return None
        sawtooth = Sawtooth(starts[wide], ends[wide], np.array(curve.losses[first:])[wide])
        drop, error = sawtooth.fit()
        # More tests need a higher bar, and an error from few bins is itself unsure.
        freedom, z2 = wide.sum() - 4, SIGMAS**2 + MORE_TESTS * math.log(t / FIRST_TEST)
        sigmas = math.sqrt(freedom * math.expm1(z2 / freedom))
        span = max(1, t / 4)
        before, last = (curve.mean(curve.epochs, t - n * span, t - (n - 1) * span) for n in (2, 1))
        fall = math.log(before / last) / span
        limit = max(LEAST_DROP, EARLY_DROP / t, sigmas * error, SHARE_OF_FALL * fall)
        other = None
        if drop > limit and fall < 0:
            other = "rising"
        elif drop > limit:
            entries = curve.entries(starts[0], ENTRIES)
            other = look_alikes.in_entries(*entries, drop)
            other = other or look_alikes.in_bins(sawtooth, np.array(curve.rates[first:])[wide])
        return MemorisingTest(curve.now, t, -math.expm1(-drop), error, -math.expm1(-limit), other)
