"""A LoRA fine-tune that the callback stops with no validation set: python -m experiments.lora

Afterwards, held-out text shows which of the saved adapters a validation set would have chosen.
"""

import tempfile
from contextlib import chdir
from pathlib import Path

import peft
import torch
import transformers

from experiments.train import DATA
from specstop.live.transformers import SpecstopCallback

MODEL, EXAMPLES, HELD_OUT, LENGTH, EPOCHS = "distilbert/distilgpt2", 480, 320, 10, 10


def main() -> None:
    transformers.set_seed(0)
    torch.set_flush_denormal(True)
    rows = (DATA / "tatoeba-en-zh.tsv").read_text("utf-8").splitlines()
    sentences = sorted({row.split("\t")[0] for row in rows})
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(sentences)["input_ids"]
    spans = torch.tensor([sentence for sentence in tokens if len(sentence) == LENGTH])
    spans, held_out = spans[torch.randperm(len(spans))][: EXAMPLES + HELD_OUT].split(EXAMPLES)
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
    for path in sorted(Path("out").glob("checkpoint-*"), key=lambda path: int(path.name[11:])):
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(path)))
        with torch.no_grad():
            losses = [model.eval()(input_ids=part, labels=part).loss for part in held_out.split(32)]
        print(f"{path}: validation loss {torch.stack(losses).mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()
