"""What cannot be averaged is named, and nothing is overwritten or left half written."""

import json
import os
import signal
import subprocess
import sys

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file

import specstop
from tests.support.planted import V, losses, paper_run, write_run, write_state

ALL = {"start": 1, "end": 3}


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    for epoch in (1, 2, 3):
        save_file(weights(epoch), tmp_path / f"run/epoch_{epoch}.safetensors")
    return tmp_path / "run"


def weights(value):
    return {"a.weight": torch.full((64, 64), float(value)), "b.weight": torch.ones(64, 64)}


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (None, "has no tensor"),
        (torch.ones(64, 65), r"\(64, 65\)"),
        (torch.ones(64, 64).index_fill(0, torch.tensor(63), torch.nan), "NaN"),
        (torch.full((64, 64), torch.nan), "NaN"),
        (torch.ones(64, 64).index_fill(0, torch.tensor(0), torch.inf), "infinite"),
        (torch.ones(64, 64, dtype=torch.int8), "quantised"),
        (torch.ones(64, 64).to(torch.float8_e4m3fn), "quantised"),
    ],
)
def test_a_fault_names_the_tensor_and_the_checkpoint(tensor, cause, run):
    state = {key: t for key, t in (weights(2) | {"b.weight": tensor}).items() if t is not None}
    save_file(state, run / "epoch_2.safetensors")
    with pytest.raises(specstop.CheckpointError, match=cause) as caught:
        specstop.average(run, run.parent / "out", **ALL)
    assert "epoch_2" in caught.value.message and "'b.weight'" in caught.value.message
    assert os.listdir(run.parent) == ["run"]


def test_the_span_ends_before_weights_that_diverged(run):
    save_file(weights(torch.nan), run / "epoch_4.safetensors")
    result = specstop.average(run, dry_run=True)
    assert result.end == 3 and "epoch_4" in result.warnings[0]


def test_it_never_overwrites_and_a_dry_run_writes_nothing(run, command):
    before = (run / "epoch_1.safetensors").read_bytes()
    for taken in (run, run / "epoch_1.safetensors"):
        assert "never overwritten" in " ".join(
            command("average", run, "-o", taken, status=2).stderr.split()
        )
    assert (run / "epoch_1.safetensors").read_bytes() == before
    out = run.parent / "out"
    found = json.loads(
        command("average", run, "-o", out, "--dry-run", "--start", 2, "--json").stdout
    )
    assert (found["start"], found["end"], found["output"]) == (2, 3, None) and not out.exists()
    assert "--dry-run" in command("average", run, status=2).stderr
    assert "from 1 to 3" in command("average", run, "--dry-run", "--start", 7, status=2).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a file have no name")
@pytest.mark.parametrize("ending", ["kill", "full disk"])
def test_nothing_is_left_after(ending, run):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    kill = "progress=lambda done, total: done == total and os.kill(os.getpid(), 9)"
    code = f"import os, resource, specstop; specstop.average; {limit if ending != 'kill' else 0}\n"
    code += f"specstop.average('run', 'out', start=1, {kill if ending == 'kill' else ''})"
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=run.parent, capture_output=True)
    assert done.returncode == -signal.SIGKILL or b"OutputError: out cannot be" in done.stderr
    assert os.listdir(run.parent) == ["run"]


def test_where_a_file_must_have_a_name(run, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    specstop.average(run, run.parent / "out", **ALL)
    assert load_file(run.parent / "out/model.safetensors")["a.weight"].unique() == 2
    assert sorted(os.listdir(run.parent)) == ["out", "run"]


@pytest.mark.parametrize("name", ["mean", "checkpoint-99", "epoch_99.safetensors", "x.safetensors"])
def test_no_later_command_takes_the_output_for_a_checkpoint(name, tmp_path):
    run = write_run(tmp_path, paper_run(range(1, 9), 16))
    first = specstop.average(run, run / name, start=5)
    assert len(specstop.scan(run)) == 8 and specstop.fit(run / name).matrix.key == V
    assert specstop.average(run, dry_run=True, start=5).checkpoints == first.checkpoints


def test_a_run_in_an_object_store(run):
    fsspec.filesystem("memory").put(str(run), "/bucket/averaged", recursive=True)
    specstop.average("memory://bucket/averaged", run.parent / "out.safetensors", **ALL)
    assert load_file(run.parent / "out.safetensors")["a.weight"].unique() == 2


def test_a_record_alone_has_a_span_and_no_mean(tmp_path):
    write_state(tmp_path, losses(12, drop=0.3))
    result = specstop.average(tmp_path, dry_run=True)
    assert result.checkpoints == ()
    assert result.start < specstop.scan(tmp_path, rule="loss").verdict.known_at < result.end < 1200
    with pytest.raises(specstop.RunError, match="no checkpoints"):
        specstop.average(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(("end", "warnings"), [(3, ()), (900, ("the run ends at epoch 3.",))])
def test_an_end_past_the_run_may_be_in_the_wrong_unit(end, warnings, run):
    result = specstop.average(run, end=end, dry_run=True)
    assert tuple(warning.split(", and ")[1] for warning in result.warnings) == warnings
