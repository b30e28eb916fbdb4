"""What the second release offered and stored. Nothing in the folder e44c4a2 may be changed."""

import json
import shutil

import pytest

import specstop
from tests.release.second_program import STORED, make_run, observe
from tests.support.models import SPECTRA, Planted

THEN = json.loads((STORED / "seen.json").read_text())


def test_a_program_of_that_release_sees_all_that_it_saw(tmp_path):
    now = observe(make_run(tmp_path))
    assert now["status"] == THEN["status"]
    for kind in ("attributes", "exports"):
        assert set(THEN[kind]) - set(now[kind]) == set()
    for kind in ("json", "flags"):
        for name, offered in THEN[kind].items():
            assert set(offered) - set(now[kind][name]) == set(), name
    for line, header in THEN["csv"].items():
        assert f"{now['csv'][line]},".startswith(f"{header},")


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
