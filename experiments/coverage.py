"""How often an interval holds a planted α: python -m experiments.coverage

The constants of the interval were set on another seed, and on the first kind of spectrum alone.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from specstop.spectral.interval import with_interval
from specstop.spectral.spectrum import Floats, eigenvalues
from specstop.spectral.tail import fit_tail

Planted = Callable[[np.random.Generator, int], tuple[float, Floats]]


def above_uniform(rng: np.random.Generator, width: int) -> tuple[float, Floats]:
    alpha, tail = rng.choice([1.8, 2.5, 4, 7]), int(width * rng.choice([0.15, 0.5, 1]))
    return alpha, np.r_[rng.uniform(0, 1, width - tail), 1 + rng.pareto(alpha - 1, tail)]


def above_exponential(rng: np.random.Generator, width: int) -> tuple[float, Floats]:
    """Clauset, Shalizi and Newman's test case: the density and its slope are continuous."""
    alpha = rng.choice([1.8, 2.5, 4])
    body, tail = np.expm1(alpha) / alpha, 1 / (alpha - 1)
    count = rng.binomial(width, tail / (body + tail))
    below = -np.log1p(rng.uniform(size=width - count) * np.expm1(-alpha)) / alpha
    return alpha, np.r_[below, 1 + rng.pareto(alpha - 1, count)]


def of_a_matrix(rng: np.random.Generator, width: int) -> tuple[float, Floats]:
    """The smallest eigenvalues of a square Gaussian matrix give its inverse a tail of α = 1.5."""
    return 1.5, eigenvalues(np.linalg.solve(*rng.normal(size=(2, width, width))))


KINDS: dict[str, Planted] = {
    "A power law above a uniform bulk": above_uniform,
    "A power law that bends out of an exponential": above_exponential,
    "A random matrix times another's inverse": of_a_matrix,
}


def coverage(kind: Planted, width: int, count: int) -> tuple[float, float]:
    """Of α ± 1.96 standard errors, and of the interval that allows for x_min."""
    rng, hits = np.random.default_rng(2026), []
    for _ in range(count):
        alpha, values = kind(rng, width)
        fit = fit_tail(values := np.sort(values))
        ranges = fit.alpha_range, with_interval(fit, values, 10).alpha_range
        hits.append([low <= alpha <= high for low, high in ranges])
    plain, ours = np.mean(hits, axis=0)
    return plain, ours


def main() -> None:
    for (name, kind), width in product(KINDS.items(), (128, 768)):
        plain, ours = coverage(kind, width, 100 if kind is of_a_matrix else 400)
        print(f"| {name} | {width} | {plain:.0%} | {ours:.0%} |", flush=True)


if __name__ == "__main__":
    main()
