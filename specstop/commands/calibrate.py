"""calibrate-C: how far a true power law strays from its fit."""

import math
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from specstop.display import Displayed
from specstop.errors import OptionError
from specstop.hints import named, say
from specstop.options import Options, as_tuple, public
from specstop.spectral.calibration import Cell, simulate

POOLED_QUANTILE = 0.9999


@dataclass(frozen=True)
class Calibration(Displayed):
    """`pooled` is the `quantile` of S over all cells, and C follows from it."""

    _view = "calibration"

    C: float
    quantile: float
    pooled: float
    seed: int
    cells: tuple[Cell, ...] = field(repr=False)


@public("calibrate_c")
def calibrate_c(**options: Any) -> Calibration:
    """Simulate S for true power laws.

    C is the pooled 99.99% quantile rounded up to a multiple of 0.5, or `quantile` unrounded.
    """
    checked = Options.of(options)
    own, progress = checked.own, checked.work.progress
    if not (grid := list(product(as_tuple(own.alpha), as_tuple(own.n_tail)))):
        hint = say("give {} and {} a value.", named("alpha"), named("n_tail"))
        raise OptionError("there is no cell to simulate.", hint)
    rng, cells = np.random.default_rng(own.seed), []
    for alpha, size in grid:
        cells.append(simulate(float(alpha), int(size), own.trials, rng))
        if progress:
            progress(len(cells), len(grid))
    level = own.quantile or POOLED_QUANTILE
    pooled = float(np.quantile(np.concatenate([cell.samples for cell in cells]), level))
    constant = pooled if own.quantile else math.ceil(2 * pooled) / 2
    return Calibration(constant, level, pooled, own.seed, tuple(cells))
