"""The power law against a power law with an exponential cut-off, x^(−α) e^(−λx)."""

import math
from functools import cache

import numpy as np

from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import Comparison

NEGLIGIBLE = 45.0  # e to the minus this


@cache
def _quadrature() -> tuple[Floats, Floats]:
    nodes, weights = np.polynomial.legendre.leggauss(96)
    return (nodes + 1) / 2, weights / 2


def compare_with_truncated(logs: Floats) -> Comparison:
    """The likelihood-ratio test from `tail_logs`. The laws are nested, so R ≤ 0 and p is χ²'s.

    With u the log, the density is proportional to exp((1 − α) u − λ (eᵘ − 1)). That is an
    exponential family, so the likelihood is concave, and has one maximum.
    """
    from scipy.optimize import minimize

    means = np.array([logs.mean(), np.expm1(logs).mean()])
    power_law = -math.log(means[0]) - 1
    if means[0] < 1 and means[1] >= means[0] / (1 - means[0]):  # any cut-off would fit worse
        return Comparison(0.0, 1.0)

    def cost(parameters: Floats) -> tuple[float, Floats]:
        """Minus the mean log-likelihood at (α − 1, ln λ), and its gradient."""
        excess, rate = parameters[0], math.exp(parameters[1])
        end = min(math.log1p(NEGLIGIBLE / rate), NEGLIGIBLE / max(excess, 1e-9))
        nodes, weights = _quadrature()
        terms = np.array([nodes * end, np.expm1(nodes * end)])
        mass = weights * end * np.exp(-np.array([excess, rate]) @ terms)
        gradient = (means - terms @ mass / mass.sum()) * [1, rate]
        return excess * means[0] + rate * means[1] + math.log(mass.sum()), gradient

    start = -math.log(means[1])  # the exponential, which is the best law with α = 0
    bounds = [(-1, None), (start - NEGLIGIBLE, start + 1)]
    exact = {"ftol": 1e-15, "gtol": 1e-10}
    best = minimize(cost, [-1, start], jac=True, bounds=bounds, options=exact)
    ratio = min(0.0, len(logs) * (power_law + float(best.fun)))
    return Comparison(ratio, math.erfc(math.sqrt(-ratio)))
