"""A LoRA fine-tune that the callback stops with no validation set: python -m experiments.lora

A second training, to its end and with a validation set, shows what that would have chosen.
"""

import tempfile
from contextlib import chdir

import peft
import torch
import transformers

from experiments.train import DATA
from specstop.live.transformers import SpecstopCallback

MODEL, EXAMPLES, HELD_OUT, LENGTH = "distilbert/distilgpt2", 256, 128, 24


def train(folder: str, callbacks: list, validate: bool) -> transformers.Trainer:
    transformers.set_seed(0)
    torch.set_flush_denormal(True)
    text = (DATA / "tiny-shakespeare.txt").read_text()[:60_000]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    spans = torch.tensor(tokens[: (EXAMPLES + HELD_OUT) * LENGTH]).view(-1, LENGTH)
    data = [{"input_ids": span, "labels": span} for span in spans[torch.randperm(len(spans))]]
    adapter = peft.LoraConfig(
        r=128, lora_alpha=256, target_modules="all-linear", fan_in_fan_out=True
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), adapter)
    args = transformers.TrainingArguments(
        folder,
        num_train_epochs=6,
        learning_rate=5e-4,
        logging_steps=1,
        lr_scheduler_type="constant",
        save_strategy="epoch",
        save_total_limit=1,
        eval_strategy="epoch" if validate else "no",
        label_names=["labels"],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        args,
        train_dataset=data[:EXAMPLES],
        eval_dataset=data[EXAMPLES:],
        callbacks=callbacks,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        stopped = train("out", [SpecstopCallback()], validate=False)
        print(f"trained for {stopped.state.epoch:g} of 6 epochs", flush=True)
        log = train("whole", [], validate=True).state.log_history
        print(
            "validation loss by epoch:", *(f"{e['eval_loss']:.3f}" for e in log if "eval_loss" in e)
        )


if __name__ == "__main__":
    main()
