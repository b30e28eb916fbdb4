"""How sure a fit is: Clauset, Shalizi and Newman's two bootstraps, in blocks of replicates."""

from dataclasses import dataclass

import numpy as np

from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import Bootstrap, TailFit, is_fittable, ks_distance, search, tail_logs

VALUES_A_BLOCK = 20_000


@dataclass(frozen=True)
class Block:
    """Its draws depend on the seed and on `first` alone, and so not on who works on it."""

    owner: int
    values: Floats
    fit: TailFit
    fixed: bool  # x_min was given, so no replicate searches for it
    min_tail: int
    seed: int
    first: int
    count: int


def blocks(
    owner: int, spectrum: Floats, fit: TailFit, how: tuple[bool, int, int], total: int
) -> list[Block]:
    values = spectrum[spectrum > 0]
    size = max(1, VALUES_A_BLOCK // len(values))
    return [Block(owner, values, fit, *how, i, min(size, total - i)) for i in range(0, total, size)]


def replicate(block: Block) -> tuple[int, Floats]:
    """For each replicate: x_min and α of a resample, and KS of a sample of the fitted law."""
    rng, values, fit = np.random.default_rng([block.seed, block.first]), block.values, block.fit
    resampled = rng.choice(values, (block.count, len(values)))
    # What falls below x_min stays as drawn; the rest is drawn anew from the power law.
    synthetic = rng.choice(values, resampled.shape)
    in_tail = synthetic >= fit.x_min
    synthetic[in_tail] = fit.x_min * np.exp(
        rng.exponential(1 / (fit.alpha - 1), in_tail.sum()).clip(max=600)
    )
    first, second = (_fits(np.sort(samples), block) for samples in (resampled, synthetic))
    return block.owner, np.column_stack([first[:, :2], second[:, 2]])


def _fits(samples: Floats, block: Block) -> Floats:
    if not block.fixed:
        return search(samples, block.min_tail)
    x_min, found = block.fit.x_min, np.full((len(samples), 3), np.nan)
    for row, logs in zip(found, (tail_logs(sample, x_min) for sample in samples), strict=True):
        if is_fittable(logs, 2):
            row[:] = x_min, 1 + 1 / logs.mean(), ks_distance(logs)
    return found


def summary(replicates: Floats, fit: TailFit, seed: int) -> Bootstrap | None:
    x_mins, alphas, distances = (column[~np.isnan(column)] for column in replicates.T)
    if not (alphas.size and distances.size):
        return None
    (a, b), (c, d) = (np.quantile(values, [0.025, 0.975]).tolist() for values in (alphas, x_mins))
    return Bootstrap((a, b), (c, d), float((distances >= fit.ks).mean()), len(replicates), seed)
