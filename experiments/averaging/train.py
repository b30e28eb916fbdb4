"""Train the recipes that have not been trained: python -m experiments.averaging.train SET...

Every trained weight of every checkpoint is kept, about 25 GB for a set. It can be interrupted.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from safetensors.torch import save_file
from torch import nn

from experiments.averaging.recipes import HERE, SETS
from experiments.config import Config, configurations
from experiments.models import LORA_ALPHA, LORA_RANK
from experiments.train import train

WORK = HERE.parent / ".runs"


def save_trained_weights(model: nn.Module, config: Config, stem: Path) -> None:
    """One safetensors file, or for LoRA a folder as PEFT writes it."""
    weights = {
        name.replace(".default.", "."): weight.detach().contiguous()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    if config.init != "lora":
        save_file(weights, stem.with_suffix(".safetensors"))
        return
    stem.mkdir(exist_ok=True)
    save_file(weights, stem / "adapter_model.safetensors")
    adapter = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_ALPHA}
    adapter["fan_in_fan_out"] = config.task == "tune-gpt"
    (stem / "adapter_config.json").write_text(json.dumps(adapter))


def complete(config: Config, run: Path) -> None:
    if not (run / "trainer_state.json").exists():
        started = time.process_time()
        train(config, run, save=save_trained_weights)
        print(f"{run.parent.name}/{run.name}: {time.process_time() - started:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, one core each")
    parser.add_argument("--work", type=Path, default=WORK)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs) as pool:
        jobs = [
            pool.submit(complete, config, arguments.work / name / config.name)
            for name in arguments.sets
            for config in configurations(HERE / f"{name}.csv").values()
        ]
        for job in jobs:
            job.result()


if __name__ == "__main__":
    main()
