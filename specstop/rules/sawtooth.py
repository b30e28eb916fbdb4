"""Fits a smooth trend, plus an equal drop at each epoch's start, to a stretch of the loss."""

import math
from collections.abc import Iterable

import numpy as np

from specstop.run.clock import EPSILON
from specstop.spectral.spectrum import Floats


class Sawtooth:
    """Each loss is the mean from its start to its end, both in epochs."""

    def __init__(self, starts: Floats, ends: Floats, losses: Floats) -> None:
        self.starts, self.ends = starts, ends
        self._logs = np.log(losses + 0.05 * losses.mean())  # a loss near 0 must not dominate
        x = np.log((starts + ends) / 2 / ends[-1])
        ramp = (_area(ends) - _area(starts)) / (ends - starts)  # falls back by 1 at each epoch
        self._design = np.column_stack([ramp, x**0, x, x**2])

    @property
    def boundaries(self) -> range:
        """The epochs' ends that have data on both sides."""
        return range(math.floor(self.starts[0] + EPSILON) + 1, math.ceil(self.ends[-1] - EPSILON))

    def change_at(self, boundary: int) -> float:
        """The change in ln(loss) from the two bins before a boundary to the two after it."""
        at = int(np.searchsorted(self.ends, boundary + EPSILON))
        return float(
            self._logs[at : at + 2].mean() - self._logs[max(0, at - 2) : max(1, at)].mean()
        )

    def fit(self, free: Iterable[int] = (), rows: np.ndarray | None = None) -> tuple[float, float]:
        """The drop in ln(loss) and its standard error.

        Each `free` boundary gets a drop of its own.
        """
        after = [((self.ends - at) / (self.ends - self.starts)).clip(0, 1) for at in free]
        design, logs = np.column_stack([self._design, *after]), self._logs
        if rows is not None:
            design, logs = design[rows], logs[rows]
        if (freedom := len(logs) - design.shape[1]) < 1:
            return 0.0, math.inf
        inverse = np.linalg.pinv(design.T @ design, hermitian=True)
        found = inverse @ (design.T @ logs)
        variance = ((logs - design @ found) ** 2).sum() / freedom
        return float(found[0]), math.sqrt(variance * inverse[0, 0])


def _area(epochs: Floats) -> Floats:
    """The integral of the fractional part."""
    return epochs // 1 / 2 + (epochs % 1) ** 2 / 2
