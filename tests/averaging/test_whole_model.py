"""A mean is of the whole model, and of nothing else."""

import argparse
import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import specstop
from specstop.read.storage import RemoteLocation
from tests.support.planted import V

WHOLE = {"start": 1, "end": 3}
START = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))


def run_of(folder, parts=("model.safetensors",), texts=()):
    """The weights of step n are START + n, so their mean is START + 2."""
    for step in (1, 2, 3):
        for name in (*parts, *texts):
            (path := folder / f"checkpoint-{step}" / name).parent.mkdir(parents=True, exist_ok=True)
            if name in parts:
                (save_file if "safe" in name else torch.save)({V: START + step}, path)
            else:
                path.write_text(texts[name])
    return folder


def names_in(folder):
    found = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return found - {"specstop_average.json"}


@pytest.mark.parametrize(
    "parts",
    [
        ("text_encoder/model.safetensors", "unet/diffusion_pytorch_model.safetensors"),
        ("model.safetensors", "2_Dense/model.safetensors", "value_head.bin"),
        ("generator.pt", "discriminator.pt"),
        (
            "model.safetensors",
            "model_1.safetensors",
            "model_2.safetensors",
            "ema/model.safetensors",
        ),
    ],
)
def test_every_part_is_averaged(parts, tmp_path):
    specstop.average(run_of(tmp_path / "run", parts), out := tmp_path / "out", **WHOLE)
    assert names_in(out) == set(parts)
    for name in parts:
        found = (load_file if "safe" in name else torch.load)(out / name)
        torch.testing.assert_close(found[V], START + 2)
    with pytest.raises(specstop.OutputError, match=parts[1]):
        specstop.average(tmp_path / "run", tmp_path / "flat.safetensors", **WHOLE)


def test_a_part_that_one_checkpoint_lacks_is_named(tmp_path):
    run = run_of(tmp_path / "run", ("model.safetensors", "head/model.safetensors"))
    (run / "checkpoint-2/head/model.safetensors").unlink()
    with pytest.raises(specstop.CheckpointError, match=r"checkpoint-2 .*head/model"):
        specstop.average(run, tmp_path / "out", **WHOLE)


def test_only_the_models_own_files_are_copied(tmp_path):
    own = {
        "config.json": json.dumps({"auto_map": {"AutoModel": "modeling_x.Model"}}),
        "modeling_x.py": "import torch\nfrom .optimized_ops import (\n fast,\n)",
        "optimized_ops.py": "from . import kernels",
        "kernels.py": "",
        "tokenizer_config.json": json.dumps({"vocab_file": "/elsewhere/pieces.dat"}),
        "pieces.dat": "",
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}]',
        "1_Pooling/config.json": "{}",
    }
    others = ("token", "secrets.yaml", "wandb_config.json", "train.py", "notes/config.json")
    run = run_of(tmp_path / "run", texts=own | dict.fromkeys(others, "{}"))
    (tmp_path / "data").mkdir()
    save_file({V: START}, tmp_path / "data/model.safetensors")
    (tmp_path / "blob").write_text("{}")
    (run / "checkpoint-3/data").symlink_to(tmp_path / "data")
    (run / "checkpoint-3/tokenizer.json").symlink_to(tmp_path / "blob")
    result = specstop.average(run, tmp_path / "out", **WHOLE)
    assert names_in(tmp_path / "out") == {*own, "tokenizer.json", "model.safetensors"}
    assert all(name in result.warnings[-1] for name in (*others, "data/"))


def test_a_final_model_in_the_root_brings_nothing_of_the_run(tmp_path):
    run = run_of(tmp_path / "run")
    for name in ("model.safetensors", "export/model.safetensors"):
        (run / name).parent.mkdir(exist_ok=True)
        save_file({V: START + 4}, run / name)
    (run / "trainer_state.json").write_text('{"global_step": 4, "log_history": []}')
    (run / "train.parquet").touch()
    specstop.average(run, tmp_path / "out", start=1, end=4)
    assert names_in(tmp_path / "out") == {"model.safetensors"}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors")[V], START + 2.5)


def test_all_but_an_optimiser_stays_in_a_nested_file(tmp_path):
    """OpenNMT's loader reads `opt` and `generator`, and fairseq's reads `optimizer_history`."""
    adam = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 1}]}
    kept = {"opt": argparse.Namespace(heads=4), "optimizer_history": [{"num_updates": 1}]}
    for step in (1, 2, 3):
        weights = {"model": {V: START + step}, "generator": {"weight": START - step}}
        trainer = {"optim": {"training_step": 7, "optimizer": adam}, "more": {"d": [adam]}}
        torch.save(
            weights | kept | trainer | {"best": torch.tensor(step / 7)},
            tmp_path / f"step_{step}.pt",
        )
    for name in ("mean.pt", "mean.safetensors"):
        specstop.average(tmp_path, tmp_path / name, **WHOLE)
    found = torch.load(tmp_path / "mean.pt", weights_only=False)
    torch.testing.assert_close(found.pop("generator")["weight"], START - 2)
    del found["model"]
    assert found == kept | {"optim": {"training_step": 7}, "more": {}, "best": torch.tensor(3 / 7)}
    assert set(load_file(tmp_path / "mean.safetensors")) == {V, "generator.weight"}


def test_tensors_in_odd_places_and_of_odd_kinds(tmp_path):
    for step in (1, 2, 3):
        module = torch.nn.Linear(2, 2)
        module.offsets, module.shift = START + step, partial(torch.add, START - step)
        module.register_buffer("ids", torch.tensor([step, 9], dtype=torch.uint16))
        module.register_buffer("kept", torch.arange(4.0).roll(step).clamp(max=1))
        module.register_buffer("seen", torch.tensor(float(step**2)))
        torch.save(module, tmp_path / f"step_{step}.pt")
    specstop.average(tmp_path, tmp_path / "mean.pt", **WHOLE)
    found = torch.load(tmp_path / "mean.pt", weights_only=False)
    torch.testing.assert_close([found.offsets, found.shift(0)], [START + 2, START - 2])
    torch.testing.assert_close(dict(found.named_buffers()), dict(module.named_buffers()))


@pytest.mark.parametrize(("shared", "related"), [(0, False), (0.1, False), (0.4, True)])
def test_unrelated_weights_are_refused_whatever_their_names(shared, related, tmp_path):
    torch.manual_seed(1)
    for step in (1, 2, 3):
        own = shared**0.5 * START + (1 - shared) ** 0.5 * torch.randn(32, 32)
        save_file({V: own, "frozen.weight": START.clone()}, tmp_path / f"step_{step}.safetensors")
    if related:
        assert len(specstop.average(tmp_path, dry_run=True, **WHOLE).checkpoints) == 3
    else:
        with pytest.raises(specstop.RunError, match="unrelated"):
            specstop.average(tmp_path, dry_run=True, **WHOLE)


def test_empty_placeholders_are_refused(tmp_path):
    for step in (1, 2, 3):
        torch.save({V: torch.empty(0), "bias": START[0] + step}, tmp_path / f"step_{step}.pt")
    with pytest.raises(specstop.CheckpointError, match="ZeRO-3"):
        specstop.average(tmp_path, tmp_path / "out", **WHOLE)


@pytest.mark.parametrize("name", ["style.safetensors", "step_4/lit_model.pth.lora"])
def test_a_checkpoint_with_an_odd_name_is_counted_or_named(name, tmp_path):
    for step in (1, 2, 3):
        path = tmp_path / name.replace("4", str(step)).replace("style", f"style-{step:06}")
        path.parent.mkdir(exist_ok=True)
        torch.save({V: START + step}, path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    torch.save({V: START + 4}, tmp_path / name)
    result = specstop.scan(tmp_path)
    assert len(result) == 4 or any(name in warning for warning in result.warnings)
    assert len(result) >= 3


def test_merged_weights_beside_their_adapter_need_no_base(tmp_path):
    run = run_of(
        tmp_path, texts={"adapter_config.json": '{"peft_type": "LORA", "r": 2, "lora_alpha": 2}'}
    )
    for step in (1, 2, 3):
        factors = {"v.lora_A.weight": START[:2] + step, "v.lora_B.weight": START[:, :2] + step}
        save_file(factors, run / f"checkpoint-{step}/adapter_model.safetensors")
    assert specstop.scan(run)[0].lambda_max == pytest.approx(
        torch.linalg.svdvals(START + 1)[0].item() ** 2, 1e-5
    )
    specstop.average(run, run / "out", **WHOLE)
    assert json.loads((run / "out/adapter_config.json").read_text())["r"] == 6


def test_an_empty_folder_stays_as_it_is(tmp_path, monkeypatch):
    run = run_of(tmp_path / "run")
    (out := tmp_path / "out").mkdir(0o700)
    before = out.stat()
    monkeypatch.chdir(out)
    specstop.average(run, ".", **WHOLE)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert sorted(os.listdir()) == ["model.safetensors", "specstop_average.json"]


def test_more_shards_than_files_may_be_open(tmp_path):
    for step in (1, 2, 3):
        (folder := tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        for n in range(1, 101):
            save_file({f"w{n}": START + step}, folder / f"model-{n:05}-of-00100.safetensors")
    code = "import resource, specstop; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
    code += "specstop.average('run', 'out', start=1, end=3)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert len(names_in(tmp_path / "out")) == 100


def test_a_store_that_refuses_is_not_blamed_on_a_file(tmp_path, monkeypatch):
    import fsspec

    class Expired(Exception):
        pass

    def read(*_):
        raise Expired("the token has expired")

    def expire(done, total):
        monkeypatch.setattr(
            type(RemoteLocation("memory://x/checkpoint-1/model.safetensors").open()),
            "read",
            read,
            raising=False,
        )

    fsspec.filesystem("memory").put(
        str(run_of(tmp_path / "run", texts={"config.json": "{}"})), "/x", recursive=True
    )
    with pytest.raises(specstop.CheckpointError, match="cannot be read: the token has expired"):
        specstop.average("memory://x", tmp_path / "out", progress=expire, **WHOLE)


def test_a_mean_of_torchs_storage_writer_is_read(tmp_path):
    from torch.distributed import checkpoint

    for step in (1, 2, 3):
        writer = checkpoint.HuggingFaceStorageWriter(str(tmp_path / f"run/step_{step}"))
        checkpoint.save({V: START + step}, storage_writer=writer, no_dist=True)
    for name in ("out", "out.safetensors"):
        specstop.average(tmp_path / "run", tmp_path / name, **WHOLE)
        (row,) = specstop.fit(tmp_path / name)
        assert row.lambda_max == pytest.approx(torch.linalg.svdvals(START + 2)[0].item() ** 2, 1e-5)
