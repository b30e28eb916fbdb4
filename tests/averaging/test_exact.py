"""The mean agrees with one taken in float64 by torch, and the user's framework loads it."""

import argparse
import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import specstop
from specstop.averaging import mean
from specstop.read.formats.tensor import as_bits
from tests.support import trainers
from tests.support.models import trained

WHOLE = {"start": 0, "end": 10**6}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(mean, "PIECE", 96)
    monkeypatch.setattr(mean, "BLOCK_BYTES", 64)


def reference(states):
    last = states[-1]
    return {
        key: torch.stack([s[key].double() for s in states]).mean(0).to(tensor.dtype)
        if tensor.is_floating_point()
        else tensor
        for key, tensor in last.items()
    }


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)


def drawn(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)

    def near_the_others(*shape):
        shared = torch.randn(*shape, generator=torch.Generator().manual_seed(100))
        return (shared + torch.randn(*shape, generator=generator)).to(dtype)

    return {
        "fc.weight": near_the_others(17, 13),
        "conv.weight": near_the_others(4, 3, 2, 5),
        "scale": torch.randn((), generator=generator).to(dtype),
        "nothing": torch.zeros(0, 3),
        "steps": torch.tensor(2**60 + seed),
        "flags": torch.arange(5) < seed,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_each_type_is_summed_wide_and_rounded_once(dtype, suffix, tmp_path):
    states = [drawn(seed, dtype) for seed in range(4)]
    for epoch, state in enumerate(states, 1):
        (torch.save if suffix == ".pt" else save_file)(state, tmp_path / f"epoch_{epoch}{suffix}")
    for name in (f"mean{suffix}", "flat.safetensors", "folder"):
        result = specstop.average(tmp_path, tmp_path / name, start=2, end=4)
        assert result.checkpoints == tuple(f"epoch_{n}{suffix}" for n in (2, 3, 4))
        path = tmp_path / name / f"model{suffix}" if name == "folder" else tmp_path / name
        found = torch.load(path, mmap=True) if path.suffix == ".pt" else load_file(path)
        assert_same(found, reference(states[1:]))
    with safe_open(tmp_path / "flat.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"
        assert json.loads(file.metadata()["specstop_average"])["start"] == 2


@given(st.floats(2**-100, 2**100), st.sampled_from([0, 2**-30, -(2**-30)]))
def test_bfloat16_is_the_nearest_even_where_float32_would_make_a_tie(value, nudge):
    low = torch.tensor(value, dtype=torch.float64).bfloat16()
    high = (low.view(torch.int16) + 1).view(torch.bfloat16)
    near_tie = (low.item() + high.item()) / 2 * (1 + nudge)
    best = min(
        (low, high),
        key=lambda x: (abs(Fraction(x.item()) - Fraction(near_tie)), int(x.view(torch.int16)) % 2),
    )
    assert as_bits(np.array([near_tie]), "bfloat16")[0] == int(best.view(torch.int16))


@pytest.mark.parametrize(
    "saving", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]
)
def test_a_nested_file_keeps_its_settings_views_and_ties_but_no_optimiser(saving, tmp_path):
    settings, states = argparse.Namespace(sizes={1, 2}, by={(1, 2): 0.5}), []
    for epoch in (1, 2, 3):
        state = drawn(epoch)
        state["tied.weight"], state["turned"] = state["fc.weight"], state["fc.weight"].T[1:]
        state["conv.weight"] = state["conv.weight"].to(memory_format=torch.channels_last)
        state["mask"] = torch.tensor([-torch.inf, epoch, 0, -torch.inf]).roll(epoch)
        extra = {"optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}, "ema": drawn(9)}
        saved = {"model": state, "args": settings, "epoch": epoch} | extra
        torch.save(saved, tmp_path / f"ckpt_{epoch}.pt", **saving)
        states.append(state)
    specstop.average(tmp_path, tmp_path / "mean.pt", **WHOLE)
    found = torch.load(tmp_path / "mean.pt", weights_only=False)
    assert_same(model := found.pop("model"), reference(states) | {"mask": states[-1]["mask"]})
    assert_same(found.pop("ema"), drawn(9))
    assert found == {"args": settings, "epoch": 3}
    assert model["tied.weight"].data_ptr() == model["fc.weight"].data_ptr()

    specstop.average(tmp_path, tmp_path / "of-ema.pt", within="ema", **WHOLE)
    found = torch.load(tmp_path / "of-ema.pt", weights_only=False)
    assert_same(found["ema"], drawn(9))
    assert "model" not in found


def test_a_whole_module_with_batch_norm(tmp_path):
    states = []
    for epoch in (1, 2):
        module = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
        module(torch.randn(4, 2, 3, 3))
        torch.save(module, tmp_path / f"epoch_{epoch}.pth")
        states.append(module.state_dict())
    result = specstop.average(tmp_path, tmp_path / "mean.pth", **WHOLE)
    found = torch.load(tmp_path / "mean.pth", weights_only=False)
    assert_same(found.state_dict(), reference(states))
    assert type(found[0].weight) is torch.nn.Parameter
    assert any("not recomputed" in warning for warning in result.warnings)


@pytest.mark.parametrize("shard", ["1GB", "6KB"])
def test_a_transformers_folder_loads_with_every_key(shard, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config, states = (
        GPT2Config(
            vocab_size=50,
            n_positions=8,
            n_embd=16,
            n_layer=2,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        ),
        [],
    )
    for step in (10, 20, 30):
        model, folder = (
            trained(lambda: GPT2LMHeadModel(config), step).bfloat16(),
            tmp_path / f"run/checkpoint-{step}",
        )
        model.save_pretrained(folder, max_shard_size=shard)
        for name in ("optimizer.pt", "rng_state.pth", "training_args.bin", "tokenizer.json"):
            (folder / name).write_text("{}")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        states.append(model.state_dict())
    specstop.average(tmp_path / "run", out := tmp_path / "out", **WHOLE)
    model, info = GPT2LMHeadModel.from_pretrained(out, output_loading_info=True)
    assert_same(model.state_dict(), reference(states))
    assert not any(info.values())
    assert {path.name for path in out.iterdir() if "model" not in path.name} == {
        *("config.json", "generation_config.json", "tokenizer.json", "specstop_average.json")
    }


@pytest.mark.parametrize("averaging", [False, True])
def test_lightning_loads_the_mean_of_the_raw_weights(averaging, tmp_path):
    from lightning.pytorch import Callback, callbacks

    def training_step(self, batch):
        return self.net.head(batch["x"]).square().sum()

    callback = callbacks.WeightAveraging() if averaging else Callback()
    arguments = {"max_epochs": 3, "overrides": {"training_step": training_step}}
    module = trainers.lightning(tmp_path, callback, **arguments).lightning_module
    key = "current_model_state" if averaging else "state_dict"
    states = [torch.load(path)[key] for path in sorted(tmp_path.rglob("*.ckpt"))]
    result = specstop.average(tmp_path, tmp_path / "mean.ckpt", **WHOLE)
    assert (result.start, result.end) == (0, 2)
    assert averaging == any("current_model_state" in warning for warning in result.warnings)
    loaded = type(module).load_from_checkpoint(tmp_path / "mean.ckpt")
    torch.testing.assert_close(dict(loaded.state_dict()), reference(states), rtol=1e-15, atol=0)
    assert "optimizer_states" not in torch.load(tmp_path / "mean.ckpt")


def test_every_run_of_the_zoo_is_averaged_or_refused(zoo, tmp_path):
    refused = set()
    for run in (folder for folder in sorted(zoo.iterdir()) if folder.is_dir()):
        try:
            specstop.average(run, tmp_path / run.name, **WHOLE)
        except specstop.SpecstopError:
            refused.add(run.name)
        else:
            assert specstop.matrices(
                tmp_path / run.name,
                all=True,
                **({"base": zoo / "lora_base"} if run.name == "lora" else {}),
            )
    assert refused == {"damaged", "dcp", "dcp_chunked", "lora_base", "npz"}
