"""The power law against a power law with an exponential cut-off, x^(−α) e^(−λx)."""

import math
from functools import cache

import numpy as np

from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import Comparison

NEGLIGIBLE = 45.0  # e to the minus this
STEPS = 200


@cache
def _quadrature() -> tuple[Floats, Floats]:
    nodes, weights = np.polynomial.legendre.leggauss(96)
    return (nodes + 1) / 2, weights / 2


def compare_with_truncated(logs: Floats) -> Comparison:
    """The likelihood-ratio test from `tail_logs`. The laws are nested, so R ≤ 0 and p is χ²'s.

    With u the log, the density is proportional to exp((1 − α) u − λ (eᵘ − 1)). That is an
    exponential family, so the likelihood is concave and Newton's method finds its maximum.
    """
    means = np.array([logs.mean(), np.expm1(logs).mean()])
    power_law = -math.log(means[0]) - 1
    if means[0] < 1 and means[1] >= means[0] / (1 - means[0]):  # any cut-off would fit worse
        return Comparison(0.0, 1.0)

    def at(checkpoint: Floats) -> tuple[float, Floats, Floats]:
        """The mean log-likelihood at (α − 1, λ), its gradient and its curvature."""
        end = min(math.log1p(NEGLIGIBLE / checkpoint[1]), NEGLIGIBLE / max(checkpoint[0], 1e-9))
        u = _quadrature()[0] * end
        terms = np.array([u, np.expm1(u)])
        mass = _quadrature()[1] * end * np.exp(-checkpoint @ terms)
        expected = terms @ mass / mass.sum()
        spread = terms - expected[:, np.newaxis]
        return (
            -float(checkpoint @ means) - math.log(mass.sum()),
            expected - means,
            spread * mass @ spread.T / mass.sum(),
        )

    checkpoint = np.array([-1.0, 1 / means[1]])  # the exponential, which is the best law with α = 0
    best, slope, curvature = at(checkpoint)
    for _ in range(STEPS if slope[0] > 0 else 0):
        step = np.linalg.lstsq(curvature, slope, rcond=None)[0]
        if step @ slope < 1e-13:
            break
        step *= min(1, 0.9 * checkpoint[1] / abs(step[1])) if step[1] < 0 else 1
        while (found := at(checkpoint + step))[0] < best and np.abs(step).max() > 1e-12:
            step /= 2
        checkpoint, (best, slope, curvature) = checkpoint + step, found
    ratio = min(0.0, len(logs) * (power_law - best))
    return Comparison(ratio, math.erfc(math.sqrt(-ratio)))
