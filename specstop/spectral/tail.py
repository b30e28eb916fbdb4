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


def tail_logs(spectrum: Floats, x_min: float) -> Floats:
    """ln(x / x_min) over the tail of an ascending spectrum: exponential under a power law."""
    return np.asarray(np.log(spectrum[np.searchsorted(spectrum, x_min) :]) - np.log(x_min))


def ks_distance(logs: Floats) -> Floats:
    """d̃ for each row of ascending `tail_logs`, with α fitted to that row."""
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
    """The candidate with the least d̃, the smallest on a tie. The search is exact.

    The distance at a few points of a tail is a lower bound on its d̃. Only the candidates whose
    bound does not exceed a d̃ already found need the distance at every point.
    """
    x = spectrum[spectrum > 0]
    n = len(x)
    if n < min_tail:
        return None
    distinct = np.flatnonzero(np.diff(x, prepend=0.0))
    starts = distinct[(distinct <= n - min_tail) & (x[distinct] < x[-1] / MIN_SPAN)]
    if not len(starts):
        return None
    logs = np.log(x) - np.log(x[-1])
    sums = np.cumsum(logs[::-1])[::-1]

    def distances(start: np.ndarray, at: np.ndarray) -> Floats:
        start = start[:, np.newaxis]
        size = n - start
        rate = size / (sums[start] - size * logs[start])
        cdf = 1 - np.exp((logs[start] - logs[at]) * rate)
        return np.asarray((np.abs(cdf - (at - start + 0.5) / size) + 0.5 / size).max(axis=1))

    def exact(start: np.ndarray) -> Floats:
        return distances(start, np.maximum(np.arange(start[0], n), start[:, np.newaxis]))

    offsets = (n - starts[:, np.newaxis]) * (2 * np.arange(PROBES) + 1) // (2 * PROBES)
    bounds = distances(starts, starts[:, np.newaxis] + offsets)
    left = starts[bounds <= exact(starts[[bounds.argmin()]])[0] + 1e-12]
    rows = max(1, BLOCK // n)
    found = np.concatenate([exact(left[i : i + rows]) for i in range(0, len(left), rows)])
    return float(x[left[found.argmin()]])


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
