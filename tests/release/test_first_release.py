"""What the first release stored. Nothing in the folder 6fb81ad may be changed."""

import json
import shutil
from pathlib import Path

import pytest

import specstop
from specstop.live import lightning, transformers
from tests.support import trainers
from tests.support.models import SPECTRA, Planted

STORED = Path(__file__).with_name("6fb81ad")
STORED_EPOCHS = 12


def spectra(state):
    return [line["eigenvalues"] for line in state["readings"]]


def test_its_log_opens_and_is_carried_on_without_being_rewritten(planted, tmp_path):
    log = shutil.copy(STORED / "log.jsonl", tmp_path)
    assert [row.eigenvalues for row in specstop.scan(log)] == [
        pytest.approx(SPECTRA[epoch]) for epoch in range(1, 10)
    ]
    assert specstop.scan(planted, log=log).verdict == specstop.scan(planted).verdict
    assert len(specstop.scan(log)) == 60
    assert (tmp_path / "log.jsonl").read_bytes().startswith((STORED / "log.jsonl").read_bytes())


def test_its_monitor_state_loads():
    state = json.loads((STORED / "monitor.json").read_text())
    monitor = specstop.Monitor(Planted())
    monitor.load_state_dict(state)
    assert monitor.latest.position == STORED_EPOCHS
    assert spectra(monitor.state_dict()) == spectra(state)


@pytest.mark.parametrize("framework", ["trainer", "trainer restoring callbacks", "lightning"])
def test_its_trainer_checkpoints_resume_with_their_history(framework, replayed, tmp_path):
    if framework == "lightning":
        callback = lightning.SpecstopCallback()
        trainers.lightning(tmp_path, callback, STORED / "epoch=11-step=24.ckpt")
    else:
        callback = transformers.SpecstopCallback()
        resume = shutil.copytree(STORED / "checkpoint-24", tmp_path / "checkpoint-24")
        restore = framework != "trainer"
        trainer = trainers.hugging_face(
            tmp_path, callback, resume, restore_callback_states_from_checkpoint=restore
        )
        (callback,) = (c for c in trainer.callback_handler.callbacks if type(c) is type(callback))
    found = spectra(trainers.stored(callback))
    assert len(found) >= replayed["window"][1]
    assert found[:STORED_EPOCHS] == [pytest.approx(SPECTRA[e + 1]) for e in range(STORED_EPOCHS)]
