"""What the second release stored. Nothing in the folder e44c4a2 may be changed."""

import json
import shutil
from pathlib import Path

import pytest

import specstop
from specstop.live import lightning, transformers
from tests.support import trainers
from tests.support.models import SPECTRA, Planted

STORED = Path(__file__).with_name("e44c4a2")


def test_its_log_opens_with_its_training_record(tmp_path):
    result = specstop.scan(shutil.copy(STORED / "log.jsonl", tmp_path))
    assert [row.eigenvalues for row in result] == [pytest.approx(SPECTRA[e + 1]) for e in range(12)]
    assert (result.training.entries, result.verdict.reason_code) == (240, "memorising")


def test_its_monitor_state_loads_with_the_losses_that_were_waiting():
    state = json.loads((STORED / "monitor.json").read_text())
    monitor = specstop.Monitor(Planted(), rule="loss")
    monitor.load_state_dict(state)
    assert json.loads(json.dumps(monitor.state_dict())) == state
    assert len(state["waiting"]) == 3


@pytest.mark.parametrize("stop", [True, False])
@pytest.mark.parametrize("framework", ["out", "lightning"])
@pytest.mark.filterwarnings("ignore:specstop")
def test_its_stopped_jobs_resume_and_their_kept_copies_stay(framework, stop, tmp_path):
    run, options = tmp_path / "moved", {"rule": "peak", "patience": 2, "stop": stop}
    shutil.copytree(STORED / framework, run)
    (kept,) = (run / "specstop-kept").iterdir()
    if framework == "out":
        callback = transformers.SpecstopCallback(**options)
        trainers.hugging_face(
            run, callback, run / "checkpoint-18", save_total_limit=1, num_train_epochs=12
        )
    else:
        callback, saving = lightning.SpecstopCallback(**options), {"save_top_k": 1, "dirpath": run}
        resume = run / "epoch=8-step=18.ckpt"
        trainers.lightning(tmp_path, callback, resume, saving=saving, max_epochs=12)
    assert len(trainers.stored(callback)["readings"]) == (9 if stop else 12)
    assert trainers.batches_in(callback.verdict.path) == trainers.batches_in(str(kept)) == 14
