"""Monte Carlo calibration of the constant C in d* = C / √n."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from specstop.display import Displayed
from specstop.errors import OptionError
from specstop.keywords import public
from specstop.settings import check_count, check_number
from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import BLOCK, ks_distance

QUANTILES = (0.5, 0.9, 0.95, 0.99)
POOLED_QUANTILE = 0.9999
MAX_TAIL = 10**7
MAX_TRIALS = 10**7


@dataclass(frozen=True)
class Cell:
    """The statistic S = d̃ √n over the trials for one exponent and tail size."""

    alpha: float
    n_tail: int
    trials: int
    max: float
    quantiles: dict[str, float]
    samples: Floats = field(repr=False, compare=False)


@dataclass(frozen=True)
class Calibration(Displayed):
    """`pooled` is the `quantile` of S over all cells, and C follows from it."""

    C: float
    quantile: float
    pooled: float
    seed: int
    cells: tuple[Cell, ...] = field(repr=False)


@public
def calibrate_c(
    *,
    alpha: float | Iterable[float] = (1.5, 2.0, 2.5, 3.0),
    n_tail: int | Iterable[int] = (100, 200, 300),
    trials: int = 10_000,
    seed: int = 0,
    quantile: float | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Calibration:
    """Simulate S for true power laws.

    C is the pooled 99.99% quantile rounded up to a multiple of 0.5, or `quantile` unrounded.
    """
    alphas = tuple(alpha) if isinstance(alpha, Iterable) else (alpha,)
    sizes = tuple(n_tail) if isinstance(n_tail, Iterable) else (n_tail,)
    if not alphas or not sizes:
        raise OptionError("there is no cell to simulate.", "give an --alpha and an --n-tail.")
    for exponent in alphas:
        check_number("--alpha", exponent, above=1, below=1e6)
    for size in sizes:
        check_count("--n-tail", size, 2, MAX_TAIL)
    check_count("--trials", trials, 1, MAX_TRIALS)
    check_count("--seed", seed, 0)
    if quantile is not None:
        check_number("--quantile", quantile, below=1)

    rng = np.random.default_rng(seed)
    cells: list[Cell] = []
    for exponent, size in product(alphas, sizes):
        cells.append(_simulate(float(exponent), int(size), trials, rng))
        if progress:
            progress(len(cells), len(alphas) * len(sizes))
    level = quantile or POOLED_QUANTILE
    pooled = float(np.quantile(np.concatenate([cell.samples for cell in cells]), level))
    constant = pooled if quantile else math.ceil(2 * pooled) / 2
    return Calibration(constant, level, pooled, seed, tuple(cells))


def _simulate(alpha: float, n: int, trials: int, rng: "np.random.Generator") -> Cell:
    rows = max(1, BLOCK // n)
    samples = np.empty(trials)
    for start in range(0, trials, rows):
        uniform = rng.random((min(rows, trials - start), n))
        uniform.sort()
        # ln x for x = (1 − u)^(−1 / (α − 1)): the fit needs nothing else, and x may overflow.
        logs = np.log(1 - uniform) * (-1 / (alpha - 1))
        samples[start : start + rows] = ks_distance(logs) * math.sqrt(n)
    quantiles = {str(level): float(np.quantile(samples, level)) for level in QUANTILES}
    return Cell(alpha, n, trials, float(samples.max()), quantiles, samples)
