"""A smooth summary of a spectrum's larger half. Unlike the free fit, it does not jump."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from specstop.spectral.spectrum import Floats

BAND_EDGES = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # shares of the eigenvalues, from the top


@dataclass(frozen=True, eq=False)
class Profile:
    """The mean of ln λ in bands that double in size is `level` + `shape`.

    So `shape` is the tail's outline on log–log axes, and does not depend on the weights' scale.
    """

    shape: Floats
    level: float
    alpha: float  # of the largest quarter
    dominance: float  # λ_max over the median eigenvalue


def profile(spectrum: Floats) -> Profile | None:
    """None where the larger half holds a zero."""
    n = len(spectrum)
    if n < 4 or not spectrum[n // 2] > 0:
        return None
    logs = np.log(spectrum[n // 2 :][::-1])
    edges = sorted({math.ceil(n * share) for share in BAND_EDGES})  # np.unique imports numpy.ma
    bands = np.array([logs[start:end].mean() for start, end in pairwise(edges)])
    excess = float(logs[: n // 4].mean() - logs[n // 4])
    middle = float(spectrum[(n - 1) // 2] + spectrum[n // 2]) / 2
    level = float(bands.mean())
    return Profile(bands - level, level, 1 + 1 / max(excess, 1e-9), float(spectrum[-1]) / middle)
