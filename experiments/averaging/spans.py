"""Score the mean of many spans of each tuning run: python -m experiments.averaging.spans

Each run gets a file in spans/, with its training log and the held-out loss of each span's mean.
The rule of `specstop average` is chosen on these. It can be interrupted.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from experiments.averaging.recipes import HERE
from experiments.averaging.train import WORK
from experiments.config import Config, configurations
from experiments.train import DATA, Trainer

SPANS = HERE / "spans"
ENDS = (1, 0.75, 0.55, 0.4, 0.25)  # shares of the run
STARTS = (0, 0.25, 0.5, 0.75, 0.87)  # shares of the end
Weights = dict[str, torch.Tensor]


def checkpoints(run: Path) -> list[Path]:
    return sorted(path for path in run.iterdir() if path.name.startswith(("step_", "epoch_")))


def effective(path: Path) -> Weights:
    """The trained weights. Each pair of LoRA factors becomes the update that it makes."""
    if not path.is_dir():
        return load_file(path)
    weights = load_file(path / "adapter_model.safetensors")
    adapter = json.loads((path / "adapter_config.json").read_text())
    for key in [key for key in weights if ".lora_A." in key]:
        update = weights.pop(key.replace("_A.", "_B.")) @ weights.pop(key)
        update *= adapter["lora_alpha"] / adapter["r"]
        update = update.T if adapter["fan_in_fan_out"] else update
        weights[key.replace("lora_A", "base_layer")] = update
    return weights


class Judge:
    """Gives the held-out loss and accuracy of any weights of one recipe."""

    def __init__(self, config: Config) -> None:
        self._trainer = Trainer(config, DATA)
        self._parameters = dict(self._trainer.model.named_parameters())
        self._base = {k: p.clone() for k, p in self._parameters.items() if "base_layer" in k}

    @torch.no_grad()
    def __call__(self, weights: Weights) -> tuple[float, float]:
        for key, weight in weights.items():
            self._parameters[key].copy_(weight + self._base.get(key, 0))
        return self._trainer.validate()


def mean(members: list[Weights]) -> Weights:
    return {key: sum(each[key] for each in members) / len(members) for key in members[0]}


def score_spans(config: Config, run: Path) -> dict[str, object]:
    judge, weights = Judge(config), [effective(path) for path in checkpoints(run)]
    ends = {round(share * len(weights)) for share in ENDS}
    spans = {(int(share * end) + 1, end) for end in ends for share in STARTS}
    state = json.loads((run / "trainer_state.json").read_text())
    scored = [[a, b, *judge(mean(weights[a - 1 : b]))] for a, b in sorted(spans) if a < b]
    return state | {"spans": scored}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK)
    work = parser.parse_args().work / "tuning"
    SPANS.mkdir(exist_ok=True)
    for name, config in configurations(HERE / "tuning.csv").items():
        result = SPANS / f"{name}.json"
        if (work / name / "trainer_state.json").exists() and not result.exists():
            scored = score_spans(config, work / name)
            result.write_text(json.dumps(scored, separators=(",", ":")) + "\n")
            print(name, flush=True)


if __name__ == "__main__":
    main()
