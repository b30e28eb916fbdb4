"""Whether the shape of a spectrum still moves. Each figure uses earlier checkpoints only."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from specstop.spectral.spectrum import Floats


@dataclass(frozen=True)
class Motion:
    """For each checkpoint. Distances are mean absolute differences between shapes."""

    look_back: NDArray[np.intp]  # the last checkpoint by two thirds of its time, or the first
    recent: Floats  # the distance from the look-back
    reach: Floats  # the distance from the farthest earlier checkpoint
    jitter: Floats  # the mean distance between neighbours since the look-back


def measure(times: Floats, shapes: Floats) -> Motion:
    look_back = np.maximum(np.searchsorted(3 * times, 2 * times, "right") - 1, 0)
    bands = shapes.shape[1]
    # Earlier checkpoints enter through a median of three, so that one odd one is no reference.
    earlier = shapes.copy()
    earlier[1:-1] = np.sort([shapes[:-2], shapes[1:-1], shapes[2:]], axis=0)[1]
    # A sum of absolute values is the largest of its signed sums. So the farthest earlier shape
    # follows from a running minimum for each choice of signs, without comparing every pair.
    signs = np.array(list(product((-1.0, 1.0), repeat=bands))).T / bands
    lowest = np.minimum.accumulate(earlier @ signs)
    reach = np.concatenate([[0.0], (shapes[1:] @ signs - lowest[:-1]).max(axis=1)])
    path = np.concatenate([[0.0], np.abs(np.diff(shapes, axis=0)).mean(axis=1).cumsum()])
    steps = np.maximum(np.arange(len(times)) - look_back, 1)
    recent = np.abs(shapes - earlier[look_back]).mean(axis=1)
    return Motion(look_back, recent, reach, (path - path[look_back]) / steps)
