"""The Trainer callback's share of a training's time: python -m benchmarks.update"""

import tempfile
import time
from functools import wraps
from typing import Any

import torch
import transformers

from specstop.live.transformers import SpecstopCallback

STEPS, SAVE_STEPS = 200, 20
HOOKS = ("on_step_end", "on_log", "on_epoch_end", "on_save")


def main() -> None:
    config = transformers.GPT2Config(vocab_size=512, n_embd=256, n_layer=4, n_head=4)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (400, 64))]
    callback, spent = SpecstopCallback(stop=False), []

    def timed(hook: Any) -> Any:
        @wraps(hook)
        def run(*args: Any, **kwargs: Any) -> None:
            started = time.perf_counter()
            hook(*args, **kwargs)
            spent.append(time.perf_counter() - started)

        return run

    for name in HOOKS:
        setattr(callback, name, timed(getattr(callback, name)))
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "max_steps": STEPS,
            "save_steps": SAVE_STEPS,
            "save_total_limit": 1,
            "logging_steps": 5,
        }
        args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config), args, train_dataset=data, callbacks=[callback]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        whole = trainer.train().metrics["train_runtime"]
    step, ours = 1000 * whole / STEPS, 1000 * sum(spent) / STEPS
    print(f"a step takes {step:.0f} ms, and the callback {ours:.2f} ms of it: {ours / step:.2%}")


if __name__ == "__main__":
    main()
