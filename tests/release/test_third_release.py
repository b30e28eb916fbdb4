"""What version 0.3.0 stored. Nothing in the folder 8ed6723 may be changed.

Each file is of the planted model, whose V at every epoch is known.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import specstop
from specstop.live import lightning, transformers
from tests.support import trainers
from tests.support.models import SPECTRA, Planted
from tests.support.planted import V, with_spectrum, write_run

STORED = Path(__file__).with_name("8ed6723")


def mean_of(first, last):
    weights = [with_spectrum(SPECTRA[epoch]) for epoch in range(first, last + 1)]
    return torch.from_numpy(sum(weights) / len(weights))


def test_a_killed_trainer_resumes_with_its_running_mean(tmp_path):
    """It was killed in epoch 18, when the trainer had only the checkpoint of epoch 17 left."""
    run = shutil.copytree(STORED / "out", tmp_path / "moved")
    callback = transformers.SpecstopCallback(average=True, stop=False)
    settings = {"save_total_limit": 1, "num_train_epochs": 20, "logging_steps": 1}
    trainers.hugging_face(run, callback, run / "checkpoint-34", **settings)
    mean = callback.averaged
    assert mean.start <= 17 and mean.end == 20
    torch.testing.assert_close(
        load_file(f"{mean.output}/model.safetensors")[V], mean_of(mean.start, mean.end)
    )


def test_a_finished_lightning_job_is_continued_with_its_running_mean(tmp_path):
    run = shutil.copytree(STORED / "lightning", tmp_path / "moved")
    (written,) = run.glob("_specstop/*/average/mean.ckpt")
    before = written.read_bytes()
    callback = lightning.SpecstopCallback(average=True, stop=False)
    resume = run / "epoch=9-step=20.ckpt"
    trainers.lightning(tmp_path, callback, resume, saving={"dirpath": run}, max_epochs=11)
    mean = callback.averaged
    assert mean.start <= 9 and mean.end == 10  # Lightning counts from 0
    found = torch.load(mean.output)["state_dict"][f"net.{V}"]
    torch.testing.assert_close(found, mean_of(mean.start + 1, mean.end + 1))
    assert written.read_bytes() == before


def test_a_monitor_state_loads_with_its_running_mean():
    monitor = specstop.Monitor(Planted().requires_grad_(True), average=True)
    monitor.load_state_dict(torch.load(STORED / "monitor.pt"))
    first, *_, last = monitor.averaged_positions
    assert (monitor.latest.position, monitor.verdict.kept_by, last) == (20, "validation", 20)
    torch.testing.assert_close(monitor.averaged_state_dict()[V], mean_of(first, last))


@pytest.mark.parametrize("kept_in", ["state", "log"])
def test_the_history_of_a_model_with_no_attention_goes_on(kept_in, tmp_path):
    """Five epochs of a loss that drops by 30% at each."""
    log = shutil.copy(STORED / "no-matrix.jsonl", tmp_path) if kept_in == "log" else None
    monitor = specstop.Monitor(torch.nn.Linear(2, 2), rule="loss", log=log)
    if kept_in == "state":
        monitor.load_state_dict(json.loads((STORED / "no-matrix.json").read_text()))
    assert (monitor.verdict.reason_code, monitor.verdict.known_at) == ("memorising", 3)
    monitor.record(0.1)
    monitor.update(6)
    assert monitor.state_dict()["record"]["record"]["passes"][-2:] == [5, 6]
    if log:
        assert specstop.scan(log, rule="loss").verdict.reason_code == "memorising"


def test_a_written_mean_is_read_alone_and_never_as_a_checkpoint(tmp_path):
    (row,) = specstop.fit(STORED / "mean")
    assert row.lambda_max == pytest.approx(torch.linalg.svdvals(mean_of(3, 5))[0].item() ** 2)
    run = write_run(tmp_path, {epoch: SPECTRA[epoch] for epoch in range(1, 6)})
    shutil.copytree(STORED / "mean", run / "epoch_6")
    shutil.copy(STORED / "mean/model.safetensors", run / "epoch_7.safetensors")
    assert [row.position for row in specstop.scan(run)] == [1, 2, 3, 4, 5]
