"""What the callbacks see for themselves: the loader, each step's loss and the user's metric."""

import gc
import time
import warnings

import pytest
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils import data
from transformers import TrainerCallback

import specstop
from specstop.live import lightning, transformers
from specstop.live.shuffling import is_fresh_shuffle
from tests.support import trainers
from tests.support.trainers import MEMORISING, batches_in, memorising_trainer


def valley(batches):
    return 1 + abs(batches - 8) / 10


class ByLength(data.RandomSampler):
    pass


ROWS = list(range(8))


@pytest.mark.parametrize(
    ("arguments", "fresh"),
    [
        ({"shuffle": True}, True),
        ({"shuffle": True, "batch_size": None}, True),
        ({"sampler": data.DistributedSampler(ROWS, 2, 0)}, True),
        ({"sampler": data.DistributedSampler(ROWS, 2, 0, shuffle=False)}, False),
        ({}, False),
        ({"sampler": ByLength(ROWS)}, False),
        ({"sampler": data.RandomSampler(ROWS, replacement=True)}, False),
        ({"batch_sampler": [[1, 0], [3, 2]]}, False),
    ],
)
def test_only_a_known_sampler_counts_as_a_fresh_shuffle(arguments, fresh):
    assert is_fresh_shuffle(data.DataLoader(ROWS, **arguments)) == fresh


def test_a_trainer_in_a_fixed_order_goes_on_and_a_scan_agrees(tmp_path):
    callback = transformers.SpecstopCallback()
    trainer = memorising_trainer(tmp_path, callback, train_sampling_strategy="sequential")
    assert trainer.state.global_step == 96
    for verdict in (callback.verdict, specstop.scan(tmp_path).verdict):
        assert (verdict.status, verdict.reason_code, verdict.position) == (
            "inconclusive",
            "memorising",
            2,
        )


@pytest.mark.parametrize("accumulated", [1, 2])
def test_each_steps_loss_is_seen_and_the_users_log_is_as_it_was(accumulated, tmp_path):
    def run(name, callback):
        settings = {
            "logging_steps": 7,
            "num_train_epochs": 3,
            "gradient_accumulation_steps": accumulated,
        }
        trainer = memorising_trainer(tmp_path / name, callback, **settings)
        assert "training_step" not in vars(trainer)
        return [(row["step"], row["loss"]) for row in trainer.state.log_history if "loss" in row]

    callback = transformers.SpecstopCallback(stop=False)
    assert run("ours", callback) == run("plain", [])
    planted = torch.arange(3).mul(-0.4).exp().repeat_interleave(8 // accumulated)
    assert trainers.stored(callback)["record"]["record"]["loss"] == pytest.approx(planted.tolist())


@pytest.mark.parametrize(
    "evaluations",
    [
        {"eval_strategy": "epoch"},
        {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_strategy": "steps",
            "batches": 40,
            "num_train_epochs": 1,
        },
    ],
)
def test_an_eval_set_decides_at_the_default_logging_steps(evaluations, tmp_path):
    callback = transformers.SpecstopCallback()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        settings = {"num_train_epochs": 9, "validation": valley} | evaluations
        trainer = trainers.hugging_face(tmp_path, callback, **settings)
    assert not [w for w in caught if "no rule" in str(w.message)]
    assert (callback.verdict.reason_code, trainer.state.global_step) == ("validation_stalled", 14)


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_the_direction_that_the_user_gave_the_trainer_holds_in_a_scan_too(framework, tmp_path):
    def peak(batches):
        return 3 - valley(batches)

    if framework == "lightning":
        callback, saving = lightning.SpecstopCallback(), {"monitor": "val_loss", "mode": "max"}
        trainers.lightning(tmp_path, callback, validation=peak, saving=saving)
    else:
        callback = transformers.SpecstopCallback()
        ranking = {"metric_for_best_model": "loss", "greater_is_better": True}
        trainers.hugging_face(tmp_path, callback, validation=peak, eval_strategy="epoch", **ranking)
    for verdict in (callback.verdict, specstop.scan(tmp_path).verdict):
        assert (verdict.reason_code, batches_in(verdict.checkpoint)) == ("validation_stalled", 8)


def test_a_save_that_is_written_late_keeps_its_own_epoch(tmp_path):
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.15)
            super().save_checkpoint(*args, **kwargs)

    callback = lightning.SpecstopCallback()
    trainers.lightning(tmp_path, callback, plugins=[AsyncCheckpointIO(Slow())], **MEMORISING)
    assert (callback.verdict.position, batches_in(callback.verdict.path)) == (1, 16)


def test_a_frozen_garbage_collector_hides_nothing(tmp_path):
    class Freeze(TrainerCallback):
        def on_init_end(self, *_, **__):
            gc.freeze()

    try:
        last = memorising_trainer(tmp_path, [Freeze(), transformers.SpecstopCallback()]).state
        with pytest.warns(UserWarning, match="stop=False"):
            resume = tmp_path / f"checkpoint-{last.global_step}"
            again = memorising_trainer(
                tmp_path, [Freeze(), transformers.SpecstopCallback()], resume
            )
    finally:
        gc.unfreeze()
    assert again.state.global_step == last.global_step == 24


def test_a_start_that_was_killed_before_it_saved_leaves_no_copies(tmp_path):
    def run(resume, killed_at):
        class Kill(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == killed_at:
                    raise KeyboardInterrupt

        callbacks = [transformers.SpecstopCallback(), Kill()]
        trainers.hugging_face(tmp_path, callbacks, resume, save_total_limit=1, num_train_epochs=8)

    for resume, step in ((None, 9), (tmp_path / "checkpoint-8", 9)):
        with pytest.raises(KeyboardInterrupt):
            run(resume, step)
    assert len(list(tmp_path.glob("_specstop/*"))) == 2
    run(tmp_path / "checkpoint-8", None)
    assert list(tmp_path.glob("_specstop/*/checkpoint-*")) == []
