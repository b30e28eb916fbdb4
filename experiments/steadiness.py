"""Whether a stop of `window` holds when checkpoints are missing.

python -m experiments.steadiness LOG...
"""

import sys
from collections import defaultdict

import numpy as np

import specstop
from experiments.replays import counters_of, verdict_on_spectra

WITHIN = 0.25
DRAWS = 5


def known_at(result: specstop.ScanResult, kept: list[int]) -> int | None:
    spectra = [(counters_of(result, result[i]), result[i].eigenvalues) for i in kept]
    return verdict_on_spectra(spectra, "window").known_at


def survivals(result: specstop.ScanResult, rounded: int | None = 0) -> dict[str, list[bool]]:
    """Nothing for a run without a stop. `rounded` is its stop in bfloat16, if that was tried."""
    if not (known := result.verdict.known_at):
        return {}
    every, rng = list(range(len(result))), np.random.default_rng(0)
    tenths = [sorted(rng.permutation(every)[len(every) // 10 :].tolist()) for _ in range(DRAWS)]
    changes = {
        "The first missing": [every[1:]],
        "A tenth missing": tenths,
        "Every second missing": [every[::2], every[1::2]],
    }
    stops = {name: [known_at(result, kept) for kept in ways] for name, ways in changes.items()}
    stops |= {} if rounded == 0 else {"Rounded to bfloat16": [rounded]}
    return {
        name: [abs((at or 0) / known - 1) <= WITHIN for at in found]
        for name, found in stops.items()
    }


if __name__ == "__main__":
    counts = defaultdict(list)
    for log in sys.argv[1:]:
        for change, survived in survivals(specstop.scan(log, rule="window")).items():
            counts[change] += survived
    print(*(f"{name}: {sum(found)} of {len(found)}" for name, found in counts.items()), sep="\n")
