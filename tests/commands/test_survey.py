import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import specstop
from specstop.read import checkpoint_source, worker
from tests.support.planted import spectrum, with_spectrum


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Planted so that K is steady and heavy, Q heavy but jumpy, V random, and one is unusable."""
    folder, rng = tmp_path_factory.mktemp("survey"), np.random.default_rng(0)
    for epoch in range(1, 9):
        weights = {
            "0.self_attn.q_proj": with_spectrum(spectrum(2.0, 1 + epoch % 2, 160)),
            "0.self_attn.k_proj": with_spectrum(spectrum(2.0, 1 + epoch / 100, 160)),
            "0.self_attn.v_proj": rng.normal(size=(160, 160)),
            "0.self_attn.o_proj": rng.normal(size=(160, 160)),
            "1.self_attn.q_proj": np.zeros((20, 20)),
            "1.self_attn.k_proj": np.ones((20, 20), dtype=np.int8),
        }
        state = {f"encoder.layers.{key}.weight": weight for key, weight in weights.items()}
        save_file(state, folder / f"epoch_{epoch}.safetensors")
    return folder


def test_the_ranking_opens_each_checkpoint_once(run, monkeypatch):
    opened, original = [], worker.open_model
    for module in (checkpoint_source, worker):
        monkeypatch.setattr(
            module, "open_model", lambda c, o: opened.append(c.path) or original(c, o)
        )
    result = specstop.survey(run)
    assert len(opened) == len(set(opened)) == 8
    assert [entry.name for entry in result.matrices] == ["en.0.s.a.k", "en.0.s.a.q", "en.0.s.a.v"]
    assert [entry.heavy_share for entry in result.matrices] == [1, 1, 0]
    assert (result.default.rank, result.agreement.inconclusive) == (3, 3)
    reasons = {entry.name: entry.reason for entry in result.unfitted}
    assert "zero" in reasons["en.1.s.a.q"] and "quantised" in reasons["en.1.s.a.k"]


def test_a_survey_writes_and_reads_logs_and_thins_alike(run, tmp_path):
    log = tmp_path / "survey.jsonl"
    direct = specstop.survey(run, log=log)
    for every in (1, 3):
        ours, theirs = (specstop.survey(path, every=every).matrices for path in (run, log))
        assert [e.scan.checkpoints for e in ours] == [e.scan.checkpoints for e in theirs]
    assert [row.position for row in ours[0].scan] == [1, 4, 7]
    assert [e.name for e in specstop.survey(log).unfitted] == [e.name for e in direct.unfitted]
    assert specstop.scan(log).checkpoints == specstop.scan(run).checkpoints


def test_patterns_and_the_winners_command(run, planted, command):
    found = json.loads(
        command("survey", run, "--matrix", "*.q", "--matrix", "EN.0.*.O", "--json").stdout
    )
    assert [entry["name"] for entry in found["matrices"]] == ["en.0.s.a.q", "en.0.s.a.o"]
    assert found["winner"] is found["command"] is None  # eight checkpoints give no verdict
    words = command("survey", planted, "--min-tail", 12).stdout.splitlines()[-1].split()
    winner = json.loads(command(*words[1:], "--json").stdout)
    assert (winner["matrix"]["name"], winner["settings"]["min_tail"]) == ("en.0.s.a.v", 12)
    assert "verdict" not in winner
    lines = command("scan", run, "--matrix", "*layers.0.*_proj.weight").stdout.splitlines()
    assert [line.split()[:2] for line in lines[-4:]] == [
        [f"en.0.s.a.{p}", "inconclusive"] for p in "qkvo"
    ]
