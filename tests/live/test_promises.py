"""The promises of docs/live.md, in the real frameworks.

With MEMORISING, the loss drops at each new pass, so epoch 2 is the one to keep.
"""

import json
import warnings
from pathlib import Path

import pytest

import specstop
from specstop.live import lightning, transformers
from specstop.live.live_run import LiveRun
from tests.support import trainers
from tests.support.trainers import MEMORISING, batches_in, memorising_trainer

BY_STEPS = {"save_strategy": "steps", "save_steps": 4}


def ours(caught):
    return [str(w.message) for w in caught if "specstop" in str(w.message)]


@pytest.mark.parametrize(
    "saving",
    [
        {},
        BY_STEPS,
        {"logging_steps": 500},
        {"stream": True, "max_steps": 96},
        {"stream": True, "max_steps": 96} | BY_STEPS,
    ],
)
def test_a_trainer_keeps_the_checkpoint_and_stops_where_the_replay_does(saving, tmp_path):
    rule = "loss" if "stream" in saving else "auto"  # a stream is not known to be shuffled
    observer = transformers.SpecstopCallback(stop=False, rule=rule)
    memorising_trainer(tmp_path / "whole", observer, **saving)
    replayed = specstop.scan(tmp_path / "whole", rule=rule).verdict
    callback = transformers.SpecstopCallback(rule=rule)
    trainer = memorising_trainer(tmp_path / "run", callback, save_total_limit=1, **saving)
    assert callback.verdict.reason_code == replayed.reason_code == "memorising"
    assert batches_in(callback.verdict.path) == batches_in(f"{tmp_path}/whole/{replayed.path}") < 40
    assert observer.verdict.known_at == callback.verdict.known_at
    last = tmp_path / f"run/checkpoint-{trainer.state.global_step}"
    assert trainer.state.global_step in (replayed.known_at, 8 * replayed.known_at) and last.exists()
    assert len(list(tmp_path.glob("run/_specstop/*/checkpoint-*"))) <= 1

    requeued = transformers.SpecstopCallback(rule=rule)
    with pytest.warns(UserWarning, match="stop=False"):
        again = memorising_trainer(tmp_path / "run", requeued, last, save_total_limit=1, **saving)
    assert int(again.model.batches) == again.state.global_step == trainer.state.global_step
    assert requeued.verdict.path == callback.verdict.path and Path(callback.verdict.path).exists()


def test_a_stop_before_the_first_save_saves(tmp_path):
    callback = transformers.SpecstopCallback()
    trainer = memorising_trainer(tmp_path, callback, save_strategy="steps", save_steps=500)
    assert batches_in(callback.verdict.path) == trainer.state.global_step < 96


def test_a_plateau_is_a_stop_whose_checkpoint_survives(tmp_path, monkeypatch):
    from tests.support import models
    from tests.support.planted import replay, settling

    monkeypatch.setattr(models, "SPECTRA", spectra := settling(2, 60, 64))
    expected = replay(spectra).verdict()
    callback = transformers.SpecstopCallback()
    trainer = trainers.hugging_face(tmp_path, callback, save_total_limit=1, logging_steps=1)
    assert "has settled" in callback.verdict.reason and trainer.state.epoch == expected.known_at
    assert batches_in(callback.verdict.path) == 2 * expected.position


def test_the_users_word_holds_through_a_resume(tmp_path):
    first = memorising_trainer(tmp_path, transformers.SpecstopCallback())
    callback = transformers.SpecstopCallback(stop=False)
    resume = tmp_path / f"checkpoint-{first.state.global_step}"
    trainer = memorising_trainer(
        tmp_path, callback, resume, restore_callback_states_from_checkpoint=True
    )
    assert (trainer.state.global_step, callback.verdict.position) == (96, 2)


def test_resumes_lose_no_epoch_and_count_none_that_was_cut(tmp_path):
    def looks(resume=None, **arguments):
        callback = transformers.SpecstopCallback(stop=False)
        memorising_trainer(tmp_path, callback, resume, save_strategy="steps", **arguments)
        return [line["position"] for line in trainers.stored(callback)["readings"]]

    assert looks(max_steps=20, save_steps=16) == [1, 2]
    assert looks(tmp_path / "checkpoint-16", max_steps=40, save_steps=2) == [1, 2, 3, 4, 5]


def test_the_state_of_two_callbacks_grows_linearly(tmp_path):
    callbacks = [transformers.SpecstopCallback(m, stop=False) for m in (None, "head.weight")]
    memorising_trainer(tmp_path, callbacks)
    states = (
        json.loads((tmp_path / f"checkpoint-{n}/trainer_state.json").read_text()) for n in (48, 96)
    )
    half, whole = (len(json.dumps(state["stateful_callbacks"])) for state in states)
    assert 1.7 < whole / half < 2.1


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_failure_of_ours_warns_once_and_the_training_goes_on(framework, tmp_path, monkeypatch):
    monkeypatch.setattr(LiveRun, "check", lambda *_: 1 / 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if framework == "lightning":
            steps = trainers.lightning(
                tmp_path, lightning.SpecstopCallback(), max_epochs=12
            ).global_step
        else:
            steps = memorising_trainer(
                tmp_path, transformers.SpecstopCallback(), batches=2
            ).state.global_step
    assert steps == 24 and len(ours(caught)) == 1 and "division by zero" in ours(caught)[0]


def test_settings_under_which_nothing_can_decide_are_named(tmp_path):
    with pytest.warns(UserWarning, match="no rule can ever decide.*two epochs"):
        memorising_trainer(tmp_path, transformers.SpecstopCallback(), num_train_epochs=2)
    with pytest.warns(UserWarning, match="no rule can ever decide.*every_n_steps"):
        trainers.lightning(tmp_path, lightning.SpecstopCallback(), max_epochs=1)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {"saving": {"save_top_k": 1}}),
        ({"rule": "loss"}, {"saving": {"save_top_k": 1}, "stream": True, "log_every_n_steps": 1}),
        ({"every_n_steps": 4}, {"saving": {"every_n_train_steps": 4}}),
        ({}, {"accumulate_grad_batches": 2}),
    ],
)
def test_lightning_keeps_the_checkpoint_and_its_stop_is_final(options, arguments, tmp_path):
    arguments = MEMORISING | {"max_epochs": 12} | arguments
    callback = lightning.SpecstopCallback(**options)
    trainer = trainers.lightning(tmp_path, callback, **arguments)
    assert callback.verdict.reason_code == "memorising" and batches_in(callback.verdict.path) == 16
    last = max(tmp_path.glob("*/*/checkpoints/*.ckpt"), key=lambda path: batches_in(str(path)))
    assert batches_in(str(last)) == int(trainer.lightning_module.net.batches) <= 32

    requeued = lightning.SpecstopCallback(**options)
    with pytest.warns(UserWarning, match="stop=False"):
        again = trainers.lightning(tmp_path, requeued, last, **arguments)
    assert again.global_step == trainer.global_step and batches_in(requeued.verdict.path) == 16


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_a_scan_replays_lightnings_stop_from_its_log(logger, tmp_path):
    from lightning.pytorch import loggers

    callback = lightning.SpecstopCallback(stop=False)
    trainers.lightning(
        tmp_path, callback, max_epochs=8, logger=getattr(loggers, logger)(tmp_path), **MEMORISING
    )
    scanned = specstop.scan(tmp_path).verdict
    assert (scanned.reason_code, scanned.position, scanned.known_at) == ("memorising", 1, 2)
    assert (callback.verdict.position, callback.verdict.known_at) == (1, 2)
