"""Cross-validate the loss rule's thresholds: python -m experiments.tuning FOLDER...

Each folder holds runs named GROUP-N, each with a trainer_state.json. Five times, the best of a grid
is chosen on four fifths of the groups and scored on the rest.
"""

import sys
from itertools import product
from pathlib import Path
from unittest.mock import patch

import specstop
from experiments.scoring import Score, mean, score
from specstop.rules import memorising

GRID = {
    "LEAST_DROP": (0.02, 0.03, 0.05),
    "EARLY_DROP": (0.3, 0.4, 0.6),
    "SHARE_OF_FALL": (0.25, 0.5),
}
FOLDS = 5
WORTH_OF_SAVING = 0.1  # ten points saved are worth one of regret


def scores(runs: list[Path], rule: str = "loss") -> dict[str, Score]:
    return {run.parent.name: score(specstop.backtest(run).runs[0].trials, rule) for run in runs}


def cross_validated(tried: list[dict[str, Score]]) -> dict[str, Score]:
    groups = sorted({name.partition("-")[0] for name in tried[0]})
    held_out = {}
    for fold in range(FOLDS):
        own = {name for name in tried[0] if name.partition("-")[0] in groups[fold::FOLDS]}
        rest = [mean({name: s for name, s in each.items() if name not in own}) for each in tried]
        costs = [found.regret - WORTH_OF_SAVING * found.saved for found in rest]
        held_out |= {name: tried[costs.index(min(costs))][name] for name in own}
    return held_out


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        runs, tried = sorted(folder.glob("*/trainer_state.json")), []
        for values in product(*GRID.values()):
            with patch.multiple(memorising, **dict(zip(GRID, values, strict=True))):
                tried.append(scores(runs))
        rows = {
            "last": scores(runs, "last"),
            "as set": scores(runs),
            "cross-validated": cross_validated(tried),
        }
        for name, found in rows.items():
            figures = (f"{key} {value:.1%}" for key, value in mean(found)._asdict().items())
            print(f"{folder.name}, {name}:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
