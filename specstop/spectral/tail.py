"""Algorithm 1: fit a power law to the tail of a spectrum and test it against an exponential."""

import math
from dataclasses import dataclass

import numpy as np

from specstop.spectral.spectrum import Floats

# A tail narrower than this factor is rounding noise around one value, and its α is unbounded.
MIN_SPAN = 1.001
BLOCK = 1 << 16  # distances held at once by the search
PROBES = 12


@dataclass(frozen=True)
class Comparison:
    """Vuong's test of the power law against another law. R > 0 favours the power law."""

    R: float
    p: float


@dataclass(frozen=True)
class Bootstrap:
    """95% intervals, and the share of true power laws that fit no better than the data."""

    alpha: tuple[float, float]
    x_min: tuple[float, float]
    p: float
    replicates: int
    seed: int


@dataclass(frozen=True)
class OtherTail:
    """A tail of another length that fits about as well, with another α: the fit is ambiguous."""

    alpha: float
    x_min: float
    n_tail: int
    interval_without: tuple[float, float]  # of the fit's own α, were it not for this tail


@dataclass(frozen=True)
class TailFit:
    """The outputs of Algorithm 1. R and p compare the power law with the exponential."""

    x_min: float
    n_tail: int
    alpha: float
    alpha_se: float
    exp_rate: float
    ks: float
    R: float
    p: float
    heavy_tailed: bool
    lognormal: Comparison | None = None
    truncated: Comparison | None = None
    bootstrap: Bootstrap | None = None
    alpha_interval: tuple[float, float] | None = None  # allows for the choice of x_min
    other_tail: OtherTail | None = None

    @property
    def alpha_range(self) -> tuple[float, float]:
        """The best 95% interval at hand. With neither of the two above, it takes x_min as known."""
        if self.bootstrap:
            return self.bootstrap.alpha
        reach = 1.96 * self.alpha_se
        return self.alpha_interval or (max(1, self.alpha - reach), self.alpha + reach)


def tail_logs(spectrum: Floats, x_min: float) -> Floats:
    """ln(x / x_min) over the tail of an ascending spectrum: exponential under a power law."""
    return np.asarray(np.log(spectrum[np.searchsorted(spectrum, x_min) :]) - np.log(x_min))


def ks_distance(logs: Floats) -> Floats:
    """The KS distance for each row of ascending `tail_logs`, with α fitted to that row."""
    n = logs.shape[-1]
    cdf = 1 - np.exp(logs * (-1 / logs.mean(axis=-1, keepdims=True)))
    # The distance to the middle of a step, plus half its height, covers both of its sides.
    return np.asarray(np.abs(cdf - (np.arange(n) + 0.5) / n).max(axis=-1) + 0.5 / n)


def vuong(ratios: Floats) -> Comparison:
    total, spread = float(ratios.sum()), float(ratios.std())
    p = math.erfc(abs(total) / (spread * math.sqrt(2 * len(ratios)))) if spread else 1.0
    return Comparison(total, p)


def is_fittable(logs: Floats, min_tail: int) -> bool:
    return len(logs) >= min_tail and bool(logs[-1] > math.log(MIN_SPAN))


def fit_tail(
    spectrum: Floats, x_min: float | None = None, min_tail: int = 10, p_threshold: float = 0.1
) -> TailFit | None:
    """Algorithm 1 on an ascending spectrum, at `x_min` or at the best threshold."""
    if x_min is None and (x_min := best_x_min(spectrum, min_tail)) is None:
        return None
    logs = tail_logs(spectrum, x_min)
    if not is_fittable(logs, min_tail):
        return None
    n = len(logs)
    alpha = 1 + 1 / float(logs.mean())
    excess = spectrum[-n:] - x_min
    scale = float(excess.mean())
    power_law = math.log(alpha - 1) - math.log(x_min) - alpha * logs
    test = vuong(power_law + math.log(scale) + excess / scale)
    return TailFit(
        x_min=x_min,
        n_tail=n,
        alpha=alpha,
        alpha_se=(alpha - 1) / math.sqrt(n),
        exp_rate=1 / scale,
        ks=float(ks_distance(logs)),
        R=test.R,
        p=test.p,
        heavy_tailed=test.R > 0 and test.p < p_threshold,
    )


def best_x_min(spectrum: Floats, min_tail: int) -> float | None:
    """The candidate with the least KS distance, the smallest on a tie."""
    x = spectrum[spectrum > 0]
    if len(x) < min_tail:
        return None
    found = float(search(x[np.newaxis], min_tail)[0, 0])
    return None if math.isnan(found) else found


def search(x: Floats, min_tail: int) -> Floats:
    """The best x_min, α and KS distance for each row of ascending positive values, or NaN.

    The search is exact. The distance at a few points of a tail is a lower bound on its KS
    distance, and only the candidates whose bound beats the best so far need every point.
    """
    count, n = x.shape
    logs = np.log(x) - np.log(x[:, -1:])
    size = n - np.arange(n)
    allowed = (np.diff(x, prepend=0.0) > 0) & (size >= min_tail) & (x < x[:, -1:] / MIN_SPAN)
    excess = np.cumsum(logs[:, ::-1], axis=1)[:, ::-1] - size * logs
    rates = size / np.where(allowed, excess, 1.0)

    def distance(rise: Floats, rate: Floats, rank: np.ndarray, tail: np.ndarray) -> Floats:
        gaps = np.abs(
            1 - np.exp(rise * -rate[..., np.newaxis]) - (rank + 0.5) / tail[:, np.newaxis]
        )
        return np.asarray(gaps.max(axis=-1) + 0.5 / tail)

    def exact(rows: np.ndarray, starts: np.ndarray) -> Floats:
        first = starts.min()
        rise = np.maximum(logs[rows, first:] - logs[rows, starts, np.newaxis], 0)
        rank = np.maximum(np.arange(first, n) - starts[:, np.newaxis], 0)
        return distance(rise, rates[rows, starts], rank, size[starts])

    ranks = size[:, np.newaxis] * (2 * np.arange(PROBES) + 1) // (2 * PROBES)
    probed = logs[:, np.arange(n)[:, np.newaxis] + ranks] - logs[..., np.newaxis]
    bounds = np.where(allowed, distance(probed, rates, ranks, size), np.inf)
    each = np.arange(count)
    rows, starts = np.nonzero(bounds <= exact(each, bounds.argmin(axis=1))[:, np.newaxis] + 1e-12)
    found, block = np.full(x.shape, np.inf), max(1, BLOCK // n)
    for at in (slice(i, i + block) for i in range(0, len(rows), block)):
        found[rows[at], starts[at]] = exact(rows[at], starts[at])
    best = each, found.argmin(axis=1)
    fits = np.column_stack([x[best], 1 + rates[best], found[best]])
    return np.where(np.isfinite(fits[:, 2:]), fits, np.nan)


def why_no_fit(spectrum: Floats, x_min: float | None, min_tail: int) -> str:
    """The reason for which `fit_tail` gave None."""
    rank = int(np.count_nonzero(spectrum))
    if not rank:
        return "the matrix is zero"
    if rank < min_tail:
        return f"the matrix has rank {rank}, and a tail needs {min_tail} eigenvalues"
    if x_min is not None and (n := len(tail_logs(spectrum, x_min))) < min_tail:
        return f"{n} eigenvalues reach x_min = {x_min:g}, and a tail needs {min_tail}"
    return "the eigenvalues are all equal, as for an orthogonal matrix"
