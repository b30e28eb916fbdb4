"""Train one row of configurations.csv; keep its attention weights and metrics.

python -m experiments.train NAME --out DIR
"""

import argparse
import csv
import math
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim import Optimizer

from experiments.config import HERE, Config, configurations
from experiments.models import PAD, build_model
from experiments.tasks import Batch, by_length, endless, load_task

DATA = HERE.parent.parent / "shared" / "data"
WARMUP = 200


def build_optimizers(model: nn.Module, config: Config) -> list[Optimizer]:
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    lr, decay = config.lr, config.decay
    if config.optimizer == "sgd":
        return [torch.optim.SGD(weights.values(), lr, momentum=0.9, weight_decay=decay)]
    optimizers: list[Optimizer] = []
    if config.optimizer == "muon":
        hidden = [name for name, p in weights.items() if p.ndim == 2 and ".layers." in name]
        matrices = [weights.pop(name) for name in hidden]
        optimizers.append(torch.optim.Muon(matrices, lr, decay, adjust_lr_fn="match_rms_adamw"))
    return [*optimizers, torch.optim.AdamW(weights.values(), lr, weight_decay=decay, fused=True)]


def rate_factor(config: Config, step: int) -> float:
    done = step / (config.batches * config.epochs)
    after_warmup = {
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "rsqrt": math.sqrt(WARMUP / max(step, WARMUP)),
    }
    return min(1.0, (step + 1) / WARMUP) * after_warmup[config.schedule]


class Trainer:
    """A model with its data and optimisers."""

    def __init__(self, config: Config, data: Path) -> None:
        torch.manual_seed(config.seed)
        task = load_task(config, data)
        self.config = config
        self.model = build_model(config, task.inputs, task.outputs)
        self.optimizers = build_optimizers(self.model, config)
        self.batches = endless(task.train, config.batch, config.seed)
        self.validation = by_length(task.validation[: config.scored], 128)
        self.step = 0

    def train_epoch(self) -> tuple[float, float]:
        self.model.train()
        return self._pass(islice(self.batches, self.config.batches))

    @torch.no_grad()
    def validate(self) -> tuple[float, float]:
        self.model.eval()
        return self._pass(self.validation)

    def _pass(self, batches: Iterable[Batch]) -> tuple[float, float]:
        """Mean loss and accuracy for each label."""
        total = correct = count = 0.0
        for *inputs, labels in batches:
            logits = self.model(*inputs).flatten(0, 1)
            labels = labels.flatten()
            loss = nn.functional.cross_entropy(logits, labels, ignore_index=PAD)
            if self.model.training:
                self._update(loss)
            real = labels != PAD
            total += loss.item() * int(real.sum())
            guesses = torch.from_numpy(logits.detach().numpy().argmax(1))
            correct += int((real & (guesses == labels)).sum())
            count += int(real.sum())
        return total / count, correct / count

    def _update(self, loss: torch.Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = self.config.lr * rate_factor(self.config, self.step)
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1


def train(config: Config, out: Path, data: Path = DATA) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    trainer = Trainer(config, data)
    out.mkdir(parents=True, exist_ok=True)
    with (out / "metrics.csv").open("w", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["epoch", "train_loss", "train_accuracy", "val_loss", "val_accuracy"])
        for epoch in range(1, config.epochs + 1):
            figures = (*trainer.train_epoch(), *trainer.validate())
            attention = {
                name: weight.half()
                for name, weight in trainer.model.state_dict().items()
                if weight.ndim == 2 and ("_attn." in name or ".attention." in name)
            }
            save_file(attention, out / f"epoch_{epoch:03}.safetensors")
            table.writerow([epoch, *(f"{figure:.5f}" for figure in figures)])


def main() -> None:
    table = configurations()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=table, metavar="NAME", help="a row of configurations.csv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder with the corpora")
    arguments = parser.parse_args()
    started = time.monotonic()
    train(table[arguments.name], arguments.out, arguments.data)
    print(f"{arguments.name}: {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
