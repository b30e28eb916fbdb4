"""A LoRA fine-tune that the callback stops with no validation set: python -m experiments.lora

It then runs `scan`, `diff` and `average --eval-data`, and judges each model on still other text.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import peft
import torch
import transformers

import specstop
from experiments.train import DATA
from specstop.live.transformers import SpecstopCallback

MODEL, EXAMPLES, HELD_OUT, LENGTH, EPOCHS = "distilbert/distilgpt2", 480, 320, 10, 10


def main() -> None:
    transformers.set_seed(0)
    torch.set_flush_denormal(True)
    rows = (DATA / "tatoeba-en-zh.tsv").read_text("utf-8").splitlines()
    sentences = sorted({row.split("\t")[0] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(sentences)["input_ids"]
    spans = torch.tensor([sentence for sentence in tokens if len(sentence) == LENGTH])
    spans = spans[torch.randperm(len(spans))][: EXAMPLES + 2 * HELD_OUT]
    spans, held_out, unseen = spans.split([EXAMPLES, HELD_OUT, HELD_OUT])
    Path("held-out.txt").write_text("\n".join(tokenizer.batch_decode(held_out)), "utf-8")
    adapter = peft.LoraConfig(
        r=64, lora_alpha=128, target_modules="all-linear", fan_in_fan_out=True
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), adapter)
    args = transformers.TrainingArguments(
        "out",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=16,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="epoch",
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": span, "labels": span} for span in spans]
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[SpecstopCallback()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    print(f"trained for {trainer.state.epoch:g} of {EPOCHS} epochs")
    kept = os.path.relpath(specstop.scan("out").verdict.checkpoint)
    for line in ("scan out", f"diff {kept}", "average out -o best --eval-data held-out.txt"):
        print(f"$ specstop {line}", flush=True)
        subprocess.run([sys.executable, "-m", "specstop", *line.split()], check=True)
    saved = sorted(Path("out").glob("checkpoint-*"), key=lambda path: int(path.name[11:]))
    for path in (*saved, Path("best")):
        base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        model = peft.PeftModel.from_pretrained(base, path).eval()
        with torch.no_grad():
            losses = [model(input_ids=part, labels=part).loss for part in unseen.split(32)]
        print(f"{path}: loss on unseen text {torch.stack(losses).mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()
