"""The files are those that the real libraries wrote: see tests/fixtures/write_jax_and_keras.py."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

import specstop
from specstop.errors import CheckpointError, SpecstopError
from tests.support.planted import V, losses, squared_singular_values, write_state

RUNS = {
    "orbax": "Orbax",
    "orbax_zarr3_bfloat16": "Orbax",
    "orbax_stacked": "Orbax",
    "orbax_stacked_second": "Orbax",
    "orbax_nnx": "Orbax",
    "flax_legacy": "Flax",
    "flax_stacked_dense_in_chunks": "Flax",
    "keras_whole": "Keras",
    "keras_weights": "Keras",
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    with tarfile.open(Path(__file__).parents[2] / "fixtures" / "jax_and_keras.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_spectrum(row, kernel):
    expected = squared_singular_values(kernel.reshape(len(kernel), -1))
    np.testing.assert_allclose(row.eigenvalues, expected, rtol=1e-7)


@pytest.mark.parametrize("name", RUNS)
def test_each_v_is_the_librarys_own(written, name):
    values, scanned = np.load(written / f"{name}.npy"), specstop.scan(written / name)
    assert (scanned.unit, [row.position for row in scanned]) == ("step", [10, 20, 30])
    for layer, rows in enumerate((scanned, specstop.fit(written / name, "en.1.s.a.v"))):
        for row, kernels in zip(rows, values, strict=True):
            assert_spectrum(row, kernels[layer])
    surveyed = specstop.survey(written / name, min_tail=3)
    assert {m.name for m in (*surveyed.matrices, *surveyed.unfitted)} == {
        f"en.{n}.s.a.{p}" for n in "01" for p in "qkv"
    }


@pytest.mark.parametrize("name", RUNS)
def test_diff_compares_layer_by_layer(written, name):
    first, _, last = np.load(written / f"{name}.npy")
    found = specstop.diff(min((written / name).iterdir()), written / name).matrices
    changes = {m.layer: m.change for m in found if "value" in m.key or "v_proj" in m.key}
    expected = [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in zip(first, last, strict=True)]
    assert changes == pytest.approx(dict(enumerate(expected)))
    assert not any("opt" in m.key for m in found)


@pytest.mark.parametrize(("name", "kind"), RUNS.items())
def test_average_refuses_them_by_name(written, tmp_path, name, kind):
    with pytest.raises(CheckpointError, match=f"is an? {kind} .* cannot average"):
        specstop.average(written / name, tmp_path / "mean")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", RUNS)
def test_a_truncated_checkpoint_is_skipped_and_an_unfinished_one_ignored(written, tmp_path, name):
    run = Path(shutil.copytree(written / name, tmp_path / "run"))
    (run / "step_40.orbax-checkpoint-tmp").mkdir()
    damaged = sorted(run.iterdir())[1]
    for file in (damaged, *damaged.rglob("*")):
        if file.is_file() and (file == damaged or file.parent.name in ("d", "0")):
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    result = specstop.fit(run)
    assert ([row.position for row in result], [s.path for s in result.skipped]) == (
        [10, 30],
        [damaged.name],
    )


def test_a_missing_chunk_is_not_read_as_zeros(written, tmp_path):
    shutil.copytree(written / "orbax_zarr3_bfloat16" / "step_10", tmp_path / "model")
    shutil.rmtree(next((tmp_path / "model").glob("Block_0*value.kernel")) / "c")
    with pytest.raises(CheckpointError):
        specstop.fit(tmp_path / "model")


def test_neither_jax_nor_keras_is_imported_and_a_missing_extra_is_named(written):
    code = (
        "import sys, specstop\n"
        "sys.modules.update(jax=None, keras=None, flax=None, h5py=None)\n"
        "print(len(specstop.fit('orbax')), len(specstop.fit('flax_legacy')), flush=True)\n"
        "try: specstop.fit('keras_whole')\n"
        "except specstop.CheckpointError as error: print(error.hint)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=written, capture_output=True, text=True)
    assert done.stdout.startswith("3 3\n") and "[keras]" in done.stdout, done.stderr


def test_a_dataset_in_another_file_is_not_read(tmp_path):
    (tmp_path / "private").write_bytes(bytes(range(64)))
    with h5py.File(tmp_path / "model.weights.h5", "w") as file:
        outside = [(str(tmp_path / "private"), 0, 64)]
        file.create_dataset("attention/value_dense/vars/0", (4, 4), "f4", external=outside)
    with pytest.raises(SpecstopError, match="another file"):
        specstop.fit(tmp_path / "model.weights.h5")


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
@pytest.mark.parametrize(
    ("shape", "output", "layer"),
    [
        ((16, 2, 4), None, lambda kernel: kernel),
        ((16, 2, 16), (2, 16, 16), lambda kernel: kernel),  # heads as wide as the model
        ((16, 2, 16), (16, 2, 16), lambda kernel: kernel[:, 0]),  # the same shape, as a stack
        ((3, 16, 8), None, lambda kernel: kernel[0]),
        ((24, 16, 8), (24, 8, 16), lambda kernel: kernel[0]),  # deeper than it is wide
        ((3, 16, 2, 4), None, lambda kernel: kernel[0]),
        ((16, 3, 2, 4), (2, 3, 4, 16), lambda kernel: kernel[:, 0]),
    ],
)
def test_kernels_are_known_in_any_format(tmp_path, rng, suffix, shape, output, layer):
    shapes = {"value": shape, "out": output} if output else {"value": shape}
    arrays = {f"encoder/layers/attention/{k}/kernel": rng.normal(size=s) for k, s in shapes.items()}
    path = tmp_path / f"model.{suffix}"
    np.savez(path, **arrays) if suffix == "npz" else save_file(arrays, path)
    (row,) = specstop.fit(path, "en.0.s.a.v")
    assert_spectrum(row, layer(arrays["encoder/layers/attention/value/kernel"]))


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["step_1.gguf", "step_2.gguf", "losses.npy"], "GGUF"),
        (["checkpoint-1/model.onnx", "checkpoint-2/model.onnx"], "ONNX"),
        (["ckpt-1.data-00000-of-00001", "ckpt-1.index"], "TensorFlow"),
        (["tf_model.h5"], "older Keras"),
        (["m.weights.json", "m_00000.weights.h5", "m_00001.weights.h5"], "sharded"),
        (["checkpoint_100/target.kernel/.zarray"], "Zarr"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, names, kind):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\0 something else")
    for path in (tmp_path, tmp_path / names[0]):
        for function in (specstop.scan, specstop.fit, specstop.matrices):
            with pytest.raises(SpecstopError, match=f"does not read: .*{kind}"):
                function(path)
    assert kind in specstop.scan(write_state(tmp_path, losses())).warnings[-1]


def test_scan_offers_no_mean_that_average_would_refuse(tmp_path, rng):
    for suffix, offered in (("safetensors", True), ("npz", False)):
        run = write_state(tmp_path / suffix, losses(drop=0.3, since=4))
        for epoch in range(1, 9):
            arrays, path = {V: rng.normal(size=(16, 16))}, run / f"epoch_{epoch}.{suffix}"
            np.savez(path, **arrays) if suffix == "npz" else save_file(arrays, path)
        assert specstop.scan(run, rule="loss").worth_averaging == offered
