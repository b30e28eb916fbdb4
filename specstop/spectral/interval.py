"""An interval for α that allows for the choice of x_min, at the cost of no resampling."""

from dataclasses import replace

import numpy as np

from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import MIN_SPAN, OtherTail, TailFit

TAILS = 64  # lengths that are tried, evenly spaced in their logarithm
CLOSE, REACH = 0.35, 1.5  # set on planted tails and against the bootstrap: see docs/method.md
OVER_TRAINED, UNDER_TRAINED = 2.0, 6.0  # WeightWatcher's limits for α


def with_interval(fit: TailFit, spectrum: Floats, min_tail: int) -> TailFit:
    """Widen the fit's own 95% interval to the α of every tail that fits about as well.

    Another draw of the eigenvalues could have made any of those the best.
    """
    x = spectrum[spectrum > 0]
    sizes = np.unique(np.geomspace(min_tail, len(x), TAILS).round().astype(int))
    sizes = sizes[x[-sizes] < x[-1] / MIN_SPAN]
    logs = np.maximum(np.log(x) - np.log(x[-sizes])[:, np.newaxis], 0)
    rates = sizes / logs.sum(axis=1)
    ranks = np.maximum(np.arange(len(x)) - (len(x) - sizes)[:, np.newaxis], 0)
    gaps = np.abs(-np.expm1(-rates[:, np.newaxis] * logs) - (ranks + 0.5) / sizes[:, np.newaxis])
    excess = gaps.max(axis=1) + 0.5 / sizes - fit.ks
    excess /= CLOSE * np.sqrt(1 / sizes + 1 / fit.n_tail)
    alphas, reach, close = 1 + rates, REACH * rates / np.sqrt(sizes), excess <= 1
    low, high = replace(fit, bootstrap=None, alpha_interval=None).alpha_range

    def interval(tails: np.ndarray) -> tuple[float, float]:
        start = (alphas - reach)[tails].min(initial=low)
        return max(1.0, float(start)), float((alphas + reach)[tails].max(initial=high))

    # The fit's neighbours are those that no poorly fitting length separates from it.
    near = close & (np.cumsum(~close) == (~close & (sizes <= fit.n_tail)).sum())
    own, other = interval(near), None
    if (apart := close & ((alphas < own[0]) | (alphas > own[1]))).any():
        at = np.where(apart, excess, np.inf).argmin()
        other = OtherTail(float(alphas[at]), float(x[-sizes[at]]), int(sizes[at]), own)
    return replace(fit, alpha_interval=interval(close), other_tail=other)


def label(fit: TailFit | None) -> str | None:
    """WeightWatcher's word for a layer. None unless the whole interval of α agrees on one."""
    if fit is None:
        return None
    low, high = fit.alpha_range
    if high < OVER_TRAINED:
        return "over-trained"
    if low > UNDER_TRAINED:
        return "under-trained"
    return "in range" if low >= OVER_TRAINED and high <= UNDER_TRAINED else None
