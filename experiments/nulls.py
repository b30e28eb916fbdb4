"""Matrices that learn nothing, and losses with no step. No rule of ours should stop on one."""

from collections.abc import Callable, Iterator

import numpy as np

from experiments.replays import verdict_on_losses, verdict_on_spectra
from specstop.rules.verdict import Verdict
from specstop.run.clock import Counters
from specstop.spectral.spectrum import Floats, eigenvalues

Draw = Callable[[], Floats]
# The next matrix, from the last one, its number, and a source of Gaussian and heavy-tailed ones.
Step = Callable[[Floats, int, Draw, Draw], Floats]

# For each case: whether it starts heavy-tailed, and its step.
NULLS: dict[str, tuple[bool, Step]] = {
    "independent random matrices": (False, lambda w, t, noise, heavy: noise()),
    "random walk": (False, lambda w, t, noise, heavy: w + noise()),
    "random walk, small steps": (False, lambda w, t, noise, heavy: w + 0.1 * noise()),
    "frozen": (True, lambda w, t, noise, heavy: w),
    "only rescaled": (True, lambda w, t, noise, heavy: w * (1 + 1 / t**2)),
    "heavy-tailed, barely moving": (True, lambda w, t, noise, heavy: w + 0.01 * noise()),
    "independent heavy-tailed matrices": (True, lambda w, t, noise, heavy: heavy()),
    "random walk under weight decay": (False, lambda w, t, noise, heavy: 0.95 * w + 0.1 * noise()),
    "random walk with a decaying step": (False, lambda w, t, noise, heavy: w + noise() / t),
}


def null_run(name: str, width: int, length: int, seed: int) -> Iterator[Floats]:
    rng = np.random.default_rng(seed)

    def noise() -> Floats:
        return rng.normal(size=(width, width))

    def heavy() -> Floats:
        return rng.standard_t(2.5, size=(width, width))

    starts_heavy, step = NULLS[name]
    weight = heavy() if starts_heavy else noise()
    for time in range(1, length + 1):
        yield (weight := step(weight, time, noise, heavy))


def decide_on_null(name: str, width: int, length: int, seed: int) -> Verdict:
    weights = enumerate(null_run(name, width, length, seed), 1)
    return verdict_on_spectra((Counters(time), eigenvalues(weight)) for time, weight in weights)


def decide_on_noise(passes: int, entries: int, noise: float, seed: int) -> Verdict:
    """A smooth training loss with log-normal noise, at so many entries a pass."""
    t = np.arange(1, passes * entries + 1) / entries
    loss = (1 + 2 / (t + 0.5)) * np.exp(noise * np.random.default_rng(seed).normal(size=len(t)))
    return verdict_on_losses(np.column_stack([10 * entries * t, t, loss, np.ones_like(t)]), "loss")
