"""Files that cannot be analysed, by accident or by design, get a named error."""

import json
import os
import pickle
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import specstop
from specstop.errors import SpecstopError
from tests.support.planted import V

W = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
MODULE = V.removesuffix(".weight")


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({V: W.to(torch.int8), f"{MODULE}.SCB": W[0]}, "quantised or packed"),
        ({f"{MODULE}.qweight": W.int(), f"{MODULE}.scales": W}, "quantised or packed"),
        ({V: W.reshape(-1, 1).bfloat16(), f"{V}.absmax": W[0]}, "quantised or packed"),
        ({V: W.to(torch.float8_e4m3fn), f"{V}_scale_inv": W[0]}, "float8"),
        ({V: torch.empty(0)}, "ZeRO-3"),
        ({V: W.reshape(4, 4, 16)}, "not 2-D"),
        ({V: W.to(torch.complex64)}, "not as plain floats"),
        ({"mystery.weight": W}, r"(?s)mystery.weight  16×16.*matrix=KEY"),
    ],
)
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_tensors_that_are_refused(state, cause, save, tmp_path):
    save({key: tensor.clone() for key, tensor in state.items()}, tmp_path / "epoch_1.pt")
    with pytest.raises(SpecstopError, match=f"(?s)epoch_1.pt.*{cause.removeprefix('(?s)')}"):
        specstop.scan(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["global_step5/mp_rank_00_model_states.pt", "global_step5/mp_rank_01_model_states.pt"],
        [
            "iter_0000005/mp_rank_00/model_optim_rng.pt",
            "iter_0000005/mp_rank_01/model_optim_rng.pt",
        ],
        ["consolidated.00.pth", "consolidated.01.pth"],
    ],
)
def test_tensor_parallel_shards(names, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({V: W}, tmp_path / name)
    with pytest.raises(SpecstopError, match="tensor-parallel shard"):
        specstop.scan(tmp_path)
    with pytest.raises(SpecstopError, match="tensor-parallel shard"):
        specstop.scan(tmp_path / names[0])


def test_a_tensor_parallel_shard_that_only_its_config_betrays(tmp_path):
    torch.save({V: W[:8], V.replace("v_proj", "o_proj"): W[:, :8]}, tmp_path / "epoch_1.pt")
    config = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SpecstopError, match="tensor-parallel shard"):
        specstop.scan(tmp_path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_files_that_are_not_checkpoints(tmp_path):
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), tmp_path / "script.pt")
    (tmp_path / "pointer.bin").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0"
    )
    (tmp_path / "plain.pt").write_bytes(pickle.dumps({"a": 1}))
    for name, cause in (
        ("script.pt", "TorchScript"),
        ("pointer.bin", "LFS"),
        ("plain.pt", "pickle"),
    ):
        with pytest.raises(SpecstopError, match=cause):
            specstop.fit(tmp_path / name)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_never_runs(zipped, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "w.pt"
    torch.save({"extra": Payload(), "model": {V: W}}, path, _use_new_zipfile_serialization=zipped)
    assert specstop.fit(path)[0].n_eigenvalues == 16
    assert not (tmp_path / "ran").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "ran").exists()  # so the payload was live


def safetensors_claiming(shape):
    header = json.dumps(
        {V: {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * shape[0] * shape[1]]}}
    )
    return struct.pack("<Q", len(header)) + header.encode()


PICKLES = {
    "memo index": b"\x80\x02Nr\xff\xff\xff\x7f.",
    "bytearray": b"\x80\x05\x96" + struct.pack("<Q", 2**33) + b".",
    "bytes": b"\x80\x04\x8e" + struct.pack("<Q", 2**33) + b".",
    "deep lists": b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".",
    "deep key": b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.",
    "doubling key": b"\x80\x02})" + b"2\x86" * 200 + b"Ns.",
    "doubling value": b"\x80\x02)" + b"2\x86" * 90 + b".",
    "cycle": b"\x80\x02}q\0X\x05\0\0\0modelh\0s.",
}


@pytest.mark.parametrize("name", [*PICKLES, "header", "matrix", "broadcast"])
def test_claims_are_refused_without_allocating_them(name, tmp_path):
    path = tmp_path / "w.pt"
    if name in PICKLES:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", PICKLES[name])
    elif name == "broadcast":
        torch.save({V: torch.ones(1).expand(30_000, 30_000)}, path)
    else:
        huge_header = struct.pack("<Q", 2**40) + b"{}"
        path.write_bytes(huge_header if name == "header" else safetensors_claiming([10**6, 10**6]))
    tracemalloc.start()
    with pytest.raises(SpecstopError, match=r"w\.pt"):
        specstop.fit(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * 2**20


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy", "npz", "dcp", "chunk", "index"])
def test_damaged_bytes_give_a_result_or_a_named_error(form, tmp_path):
    path, state = tmp_path / "w.npz", {V: W[:6, :6].clone(), "b": torch.ones(2)}
    if form in ("dcp", "chunk"):
        dcp.save(state, checkpoint_id=tmp_path)
        path = tmp_path / (".metadata" if form == "dcp" else "__0_0.distcp")
    elif form == "index":
        save_file(state, tmp_path / "model-1-of-1.safetensors")
        path = tmp_path / "model.safetensors.index.json"
        path.write_text(
            json.dumps({"weight_map": dict.fromkeys(state, "model-1-of-1.safetensors")})
        )
    elif form == "safetensors":
        save_file(state, path)
    elif form == "npz":
        np.savez_compressed(path, **state)
    else:
        torch.save({"model": state, "epoch": 1}, path, _use_new_zipfile_serialization=form == "zip")
    whole, rng, errors = path.read_bytes(), random.Random(form), 0
    assert specstop.scan(tmp_path)[0].n_eigenvalues == 6
    trials = int(os.environ.get("FUZZ_TRIALS", 250))
    for trial in range(trials):
        data = bytearray(whole[: rng.randrange(len(whole))] if trial % 4 == 0 else whole)
        for _ in range(trial % 4):
            data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            assert np.isfinite(specstop.scan(tmp_path)[0].eigenvalues).all()
        except SpecstopError as error:
            assert error.hint
            errors += 1
    assert errors > trials / 5
