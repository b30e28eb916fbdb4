"""Draw the recipes of tuning.csv and test.csv: python -m experiments.averaging.recipes

Both tables come from one distribution, with different seeds. Half of the recipes make many passes
over little data, and so may overfit.
"""

import csv
import random
from dataclasses import asdict, fields
from itertools import cycle, islice
from pathlib import Path

from experiments.config import Config

HERE = Path(__file__).parent
SETS = {"tuning": (72, 1000), "test": (48, 3000)}  # runs, first seed
KINDS = (
    ("lm", "scratch"), ("tune-bert", "pretrained"), ("tune-pythia", "pretrained"),
    ("translate", "scratch"), ("tune-bert", "lora"), ("tune-pythia", "lora"),
    ("classify", "scratch"), ("tune-gpt", "lora"), ("lm", "scratch"),
    ("tune-bert", "pretrained"), ("translate", "scratch"), ("tune-gpt", "pretrained"),
)  # fmt: skip
# For each task: the examples that a minute or two can train on, the batch, the held-out examples.
SIZES = {
    "lm": (60_000, 24, 1024),
    "translate": (80_000, 32, 1024),
    "classify": (100_000, 32, 2639),
    "tune-bert": (8_000, 16, 1024),
    "tune-pythia": (10_000, 8, 384),
    "tune-gpt": (960, 4, 128),
}
RATES = {
    "scratch": (0.001, 0.002, 0.003),
    "pretrained": (0.00002, 0.00005, 0.0001, 0.0002),
    "lora": (0.0003, 0.001, 0.002),
}
LARGEST_TRAINING_SET = 23_000
HALF_OF_TATOEBA = 1319  # of its held-out part: as many examples again are left to judge on


def draw(number: int, task: str, start: str, seed: int) -> Config:
    rng = random.Random(seed)
    scratch, overfit = start == "scratch", rng.random() < 0.5
    budget, batch, scored = SIZES[task]
    few, many = ((3, 4, 6, 8), (16, 24, 40)) if scratch else ((1, 2, 3, 4), (5, 6, 8, 12))
    passes = rng.choice(many if overfit else few)
    steps_a_pass = min(budget // passes, LARGEST_TRAINING_SET) // batch
    return Config(
        name=f"{number:02}-{task.removeprefix('tune-')}-{start.replace('pretrained', 'full')}",
        meant_to="overfit" if overfit else "learn",
        task=task,
        width=rng.choice((64, 96)) if scratch else 384 if task == "tune-bert" else 0,
        depth=rng.choice((1, 2)) if scratch else 0,
        norm=rng.choice(("pre", "post")),
        init=rng.choice(("default", "normal", "xavier")) if scratch else start,
        optimizer="adam",
        lr=rng.choice(RATES[start]),
        decay=rng.choice((0, 0.01, 0.1)),
        schedule=rng.choice(("constant", "constant", "cosine", "linear")),
        dropout=rng.choice((0, 0.1)),
        examples=steps_a_pass * batch,
        batch=batch,
        passes=passes,
        checkpoints=rng.choice((12, 16, 24, 40) if scratch else (8, 10, 12, 16)),
        log_every=max(1, min(25, steps_a_pass // rng.choice((4, 8, 16)))),
        scored=min(scored, HALF_OF_TATOEBA) if seed > SETS["test"][1] else scored,
        seed=seed,
    )


def main() -> None:
    for name, (count, first_seed) in SETS.items():
        with (HERE / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, [f.name for f in fields(Config)], lineterminator="\n")
            writer.writeheader()
            for number, kind in enumerate(islice(cycle(KINDS), count), 1):
                writer.writerow(asdict(draw(number, *kind, first_seed + number)))


if __name__ == "__main__":
    main()
