import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import specstop
from specstop.errors import LogError
from specstop.read import checkpoint_source, worker
from specstop.views.scan import document
from tests.support.planted import paper_run, spectrum, write_checkpoint, write_run

VERSION_1 = Path(__file__).parent.parent / "fixtures" / "log-v1.jsonl"


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", paper_run(range(1, 5), 32))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "spectra.jsonl"


@pytest.fixture
def opened(monkeypatch):
    paths, original = [], worker.open_model

    def noting(candidate, options):
        paths.append(candidate.path)
        return original(candidate, options)

    for module in (checkpoint_source, worker):
        monkeypatch.setattr(module, "open_model", noting)
    return paths


def test_a_log_gives_the_results_of_its_run_with_nothing_opened_or_solved(
    planted, tmp_path, log, opened, monkeypatch
):
    run = shutil.copytree(planted, tmp_path / "run")
    (run / "epoch_61.safetensors").touch()
    direct = specstop.scan(run, log=log)
    fits = specstop.fit(run)
    opened.clear()
    monkeypatch.delattr(np.linalg, "eigvalsh")
    logged = specstop.scan(log)
    assert document(logged) | {"run": ""} == document(direct) | {"run": ""}
    assert all((a.eigenvalues == b.eigenvalues).all() for a, b in zip(logged, direct, strict=True))
    assert specstop.fit(log).checkpoints == fits.checkpoints
    assert specstop.matrices(log)[0].key == direct.matrix.key
    assert len(logged.skipped) == 1 and not opened


def test_only_what_is_missing_or_rewritten_is_read(run, log, opened):
    specstop.scan(run, log=log)
    before = log.read_bytes()
    opened.clear()
    specstop.scan(run, log=log)
    assert (opened, log.read_bytes()) == ([], before)

    write_checkpoint(run, 2, spectrum(2, 7, 32))
    write_checkpoint(run, 5, spectrum(3, 1, 32))
    result = specstop.scan(run, log=log)
    assert sorted(opened) == ["epoch_2.safetensors", "epoch_5.safetensors"]
    assert log.read_bytes().startswith(before)
    assert result.checkpoints == specstop.scan(run).checkpoints == specstop.scan(log).checkpoints


def test_other_reading_options_do_not_reuse_a_line(run, log, opened):
    specstop.scan(run, log=log)
    opened.clear()
    specstop.scan(run, log=log, heads=2)
    assert len(opened) == 4


def test_deleted_checkpoints_stay_until_a_restart_replaces_them(run, log):
    specstop.scan(run, log=log)
    for epoch in (1, 3, 4):
        (run / f"epoch_{epoch}.safetensors").unlink()
    assert [row.position for row in specstop.scan(run, log=log)] == [1, 2, 3, 4]
    write_checkpoint(run, 3, spectrum(2, 7, 32))
    assert [row.position for row in specstop.scan(run, log=log)] == [1, 2, 3]
    assert [row.position for row in specstop.scan(log)] == [1, 2, 3]


def test_a_kill_at_any_moment_loses_nothing_earlier(run, log):
    expected = specstop.scan(run, log=log, jobs=1).checkpoints
    whole = log.read_bytes()
    ends = [i + 1 for i, byte in enumerate(whole) if byte == 10]
    for cut in sorted(
        {*range(0, len(whole), 97), 1, *(e + d for e in ends for d in (-2, -1, 0, 1))}
    ):
        log.write_bytes(whole[:cut])
        if complete := sum(end - 1 <= cut for end in ends):
            assert specstop.scan(log).checkpoints == expected[:complete]
        assert specstop.scan(run, log=log).checkpoints == expected
        assert log.read_bytes().splitlines() == whole.splitlines()


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_other_line_endings_lose_nothing(ending, run, log):
    specstop.scan(run, log=log)
    log.write_bytes(converted := log.read_bytes().replace(b"\n", ending))
    write_checkpoint(run, 5, spectrum(3, 1, 32))
    specstop.scan(run, log=log)
    assert log.read_bytes().startswith(converted) and len(specstop.scan(log)) == 5


def test_a_damaged_line_is_named_and_the_rest_is_read(run, log):
    specstop.scan(run, log=log)
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join([lines[0], lines[1][:50] + b"\n", *lines[2:]]))
    result = specstop.scan(log)
    assert len(result) == 3 and "damaged lines, which were passed over: 2" in result.warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"format": "specstop-log", "version": 99}) + "\n", "upgrade specstop"),
        ("my notes", "not a spectrum log"),
        ('{"loss": 1}\n', "not a spectrum log"),
    ],
)
def test_a_newer_version_or_another_file_is_refused_and_left_alone(text, cause, run, log):
    log.write_text(text)
    for attempt in (lambda: specstop.scan(log), lambda: specstop.scan(run, log=log)):
        with pytest.raises(LogError, match=cause):
            attempt()
    assert log.read_text() == text


def test_version_1_opens_whole():
    """The fixture is kept for good. It holds a rewritten, a dropped and a skipped checkpoint."""
    result = specstop.scan(VERSION_1)
    assert (result.matrix.name, result.matrix.shape, result.unit) == (
        "en.0.s.a.v",
        (32, 32),
        "epoch",
    )
    expected = paper_run([1, 2], 32) | {3: spectrum(2, 7, 32)}
    for row, (epoch, values) in zip(result, expected.items(), strict=True):
        assert (row.position, row.eigenvalues) == (epoch, pytest.approx(values))
    assert [(s.path, s.reason) for s in result.skipped] == [("epoch_9.safetensors", "is empty")]
    assert not result.warnings
