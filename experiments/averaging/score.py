"""Score `specstop average` on the test runs: python -m experiments.averaging.score

Each trained run gets a file in results/, with its log and its scores. The product itself picks and
writes each mean. It chooses on one half of the held-out examples, and is judged on the other.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

import specstop
from experiments.averaging.recipes import HALF_OF_TATOEBA, HERE
from experiments.averaging.spans import Weights, checkpoints, effective, mean
from experiments.averaging.tables import RESULTS
from experiments.averaging.train import WORK
from experiments.config import Config, configurations
from experiments.models import PAD, build_model
from experiments.tasks import by_length, load_task
from experiments.train import DATA

SHARES = (1 / 16, 1 / 4, 1)  # of the examples to choose on


class Halves:
    """The loss of any weights of one recipe, on each example of either half."""

    def __init__(self, config: Config) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(config.seed)
        task = load_task(config, DATA)
        self._model = build_model(config, task.inputs, task.outputs).eval()
        self._parameters = dict(self._model.named_parameters())
        self.start = {key: weight.detach().clone() for key, weight in self._parameters.items()}
        size = min(config.scored, HALF_OF_TATOEBA)
        self._halves = task.validation[:size], task.validation[size : 2 * size]

    @torch.no_grad()
    def __call__(self, weights: Weights, half: int) -> np.ndarray:
        """A row for each example: its summed loss, and its labels."""
        for key, weight in weights.items():
            self._parameters[key].copy_(weight + (self.start[key] if "base_layer" in key else 0))
        examples, rows = self._halves[half], []
        for *inputs, labels in by_length(examples, 64):
            logits = self._model(*inputs).flatten(0, 1)
            losses = torch.nn.functional.cross_entropy(
                logits, labels.flatten(), ignore_index=PAD, reduction="none"
            )
            rows.append(np.column_stack([losses.view(labels.shape).sum(1), (labels != PAD).sum(1)]))
        order = sorted(range(len(examples)), key=lambda at: max(map(len, examples[at])))
        return np.concatenate(rows)[np.argsort(order)]


def loss_of(rows: np.ndarray) -> float:
    return round(float(rows[:, 0].sum() / rows[:, 1].sum()), 6)


def score_run(config: Config, run: Path, scratch: Path) -> dict[str, Any]:
    halves, paths = Halves(config), checkpoints(run)
    state = json.loads((run / "trainer_state.json").read_text())
    logged = [row["eval_loss"] for row in state["log_history"] if "eval_loss" in row]
    positions = [int(path.stem.partition("_")[2]) for path in paths]
    trained = effective(paths[0]).keys()
    base = {key: halves.start[key] for key in trained if not key.startswith("head.")}

    @cache
    def judged(start: int, end: int, base_share: float = 0) -> float:
        """A candidate, made again here with torch."""
        weights = mean(
            [effective(p) for p in paths[positions.index(start) : positions.index(end) + 1]]
        )
        for key, original in base.items() if base_share else ():
            weights[key] = (1 - base_share) * weights[key] + base_share * original * (
                "base_layer" not in key
            )
        return loss_of(halves(weights, 1))

    methods: dict[str, dict[str, Any]] = {}
    for name, at in (("last", len(paths) - 1), ("best", int(np.argmin(logged)))):
        methods[name] = {"chosen_on": logged[at], "judged_on": judged(positions[at], positions[at])}
    seen: list[np.ndarray] = []

    def score(path: str) -> float:
        seen.append(halves(effective(Path(path)), 0))
        return loss_of(seen[-1])

    measuring = {"score": score, "no_validation": True}
    if config.init == "pretrained":
        save_file(base, scratch / "base.safetensors")
        measuring["base"] = scratch / "base.safetensors"
    ways = {"validation": {}, "training_loss": {"no_validation": True}, "score": measuring}
    for name, options in ways.items():
        output = scratch / (name if config.init == "lora" else f"{name}.safetensors")
        result = specstop.average(run, output, jobs=1, **options)
        weights = effective(output)
        methods[name] = {
            "chosen_on": result.measurement.value
            if result.measurement
            else loss_of(halves(weights, 0)),
            "judged_on": loss_of(halves(weights, 1)),
            **{key: getattr(result, key) for key in ("start", "end", "base_share", "reason_code")},
        }
    fewer = []
    for count in (round(share * len(seen[0])) for share in SHARES):
        ranked = sorted(zip(result.scores, seen, strict=True), key=lambda p: loss_of(p[1][:count]))
        winner = ranked[0][0]
        single = next(s for s, _ in ranked if s.start == s.end and not s.with_base)
        losses = [judged(s.start, s.end, s.base_share or 0) for s in (winner, single)]
        fewer.append({"examples": count, "model": losses[0], "checkpoint": losses[1]})
    assert abs(fewer[-1]["model"] / methods["score"]["judged_on"] - 1) < 2e-3, config.name
    scores = [[s.start, s.end, s.base_share, s.value] for s in result.scores]
    return {"methods": methods, "scores": scores, "fewer_examples": fewer, "log": state}


def complete(config: Config, run: Path, result: Path) -> None:
    if (run / "trainer_state.json").exists() and not result.exists():
        with tempfile.TemporaryDirectory() as scratch:
            found = score_run(config, run, Path(scratch))
        result.write_text(json.dumps(found, separators=(",", ":")) + "\n")
        print(config.name, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=("test", "tuning"), default="test")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, one core each")
    parser.add_argument("--work", type=Path, default=WORK)
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    given.results.mkdir(exist_ok=True)
    with ProcessPoolExecutor(given.jobs) as pool:
        jobs = [
            pool.submit(
                complete, config, given.work / given.set / name, given.results / f"{name}.json"
            )
            for name, config in configurations(HERE / f"{given.set}.csv").items()
        ]
        for job in jobs:
            job.result()


if __name__ == "__main__":
    main()
