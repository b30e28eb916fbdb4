"""The live mean is the plain mean of the checkpoints that it names, though they are gone."""

import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

import specstop
from specstop.live import lightning, transformers
from tests.support import trainers
from tests.support.models import SPECTRA, Planted
from tests.support.planted import with_spectrum

V = "encoder.layers.0.self_attn.v_proj.weight"


def mean_of(epochs):
    return torch.from_numpy(sum(with_spectrum(SPECTRA[epoch]) for epoch in epochs) / len(epochs))


class Killed(TrainerCallback):
    """Counts the parts on disk at each step, and ends the process at one."""

    def __init__(self, step=None):
        self.step, self.most = step, 0

    def on_step_begin(self, args, state, control, **_):
        paths = Path(args.output_dir).glob("_specstop/*/average/*/model.safetensors")
        self.most = max(self.most, len({path.stat().st_ino for path in paths}))
        if state.global_step == self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("kill", [None, 35])
def test_a_trainer_that_rotates_gets_the_mean_of_the_whole_run(kill, tmp_path):
    arguments = {"num_train_epochs": 20, "logging_steps": 1, "logging_first_step": True}
    trainers.hugging_face(tmp_path / "whole", [], **arguments)
    offline = specstop.average(tmp_path / "whole", dry_run=True)

    def train(counter, resume=None):
        callback = transformers.SpecstopCallback(average=True, stop=False)
        run = tmp_path / "run"
        trainers.hugging_face(run, [callback, counter], resume, save_total_limit=1, **arguments)
        return callback.averaged

    if kill:
        with pytest.raises(KeyboardInterrupt):
            train(Killed(kill))
    live = train(counter := Killed(), kill and tmp_path / "run/checkpoint-34")
    assert live.checkpoints == offline.checkpoints and len(live.checkpoints) > 3
    found = load_file(f"{live.output}/model.safetensors")[V]
    torch.testing.assert_close(found, mean_of(range(live.start, live.end + 1)))
    assert counter.most == 4


def test_lightning_averages_up_to_its_stop_and_a_requeued_job_finds_that(tmp_path):
    arguments = {"batches": 8, "drop": 0.06, "saving": {"dirpath": tmp_path}, "max_epochs": 20}
    callback = lightning.SpecstopCallback(average=True)
    trainers.lightning(tmp_path, callback, **arguments)
    live = callback.averaged
    assert callback.verdict.reason_code == live.reason_code == "memorising"
    found = torch.load(live.output)["state_dict"][f"net.{V}"]
    torch.testing.assert_close(found, mean_of(range(live.start + 1, live.end + 2)))
    assert len(live.checkpoints) > 4 and [*Path(live.output).parent.iterdir()] == [
        Path(live.output)
    ]

    with pytest.warns(UserWarning, match="had stopped"):
        again = lightning.SpecstopCallback(average=True)
        trainers.lightning(tmp_path, again, next(tmp_path.glob("*.ckpt")), **arguments)
    assert again.averaged == live


def test_a_monitor_through_resumes():
    model = Planted().requires_grad_(True)
    model.tied = model.encoder["layers"][0]["self_attn"]["v_proj"]
    monitor = specstop.Monitor(model, V, average=True)
    for epoch in range(1, 41):
        model.plant(epoch), model.batches.fill_(epoch)
        monitor.update(epoch)
        torch.save(monitor.state_dict(), saved := io.BytesIO())
        monitor = specstop.Monitor(model, V, average=True)
        monitor.load_state_dict(state := torch.load(io.BytesIO(saved.getvalue())))
        assert len(state["average"]) <= 4 and "tied.weight" not in state["average"][0]["weights"]
    positions = monitor.averaged_positions
    model.load_state_dict(monitor.averaged_state_dict())
    assert positions == list(range(positions[0], 41)) and 10 < positions[0] < 40
    torch.testing.assert_close(model.tied.weight.data, mean_of(positions))
    assert model.batches == 40


def test_adapters_on_disk_are_joined_and_in_memory_refused(tmp_path):
    import peft
    from transformers import Trainer, TrainingArguments

    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
        return peft.get_peft_model(Planted(), config)

    with pytest.raises(specstop.OptionError, match="higher rank"):
        specstop.Monitor(adapted(), rule="loss", average=True)
    callback = transformers.SpecstopCallback(average=True, rule="loss")
    options = {"save_steps": 1, "max_steps": 40, "weight_decay": 0.1, "learning_rate": 0.3}
    args = TrainingArguments(
        tmp_path, remove_unused_columns=False, lr_scheduler_type="constant", **options
    )
    Trainer(adapted(), args, train_dataset=trainers.data(), callbacks=[callback]).train()

    def update(path):
        model = peft.PeftModel.from_pretrained(Planted(), path)
        return model.head.get_delta_weight("default")

    members = [update(tmp_path / name) for name in callback.averaged.checkpoints]
    assert 1 < len(members) <= 4
    torch.testing.assert_close(update(callback.averaged.output), sum(members) / len(members))
