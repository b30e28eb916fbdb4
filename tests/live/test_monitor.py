import io
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import specstop
from specstop.errors import LogError, MatrixError
from specstop.run import ledger
from tests.support.models import SPECTRA, Planted
from tests.support.planted import squared_singular_values


def train(model, monitor, epochs):
    for epoch in epochs:
        model.plant(epoch)
        if monitor.update(epoch).should_stop:
            break
    return monitor.verdict.position, epoch


@pytest.mark.parametrize("rule", ["window", "peak"])
def test_it_stops_where_the_replay_does_and_fits_each_position_once(rule, replayed, monkeypatch):
    fits, original = [], ledger.fit_tail
    monkeypatch.setattr(ledger, "fit_tail", lambda *args: fits.append(1) or original(*args))
    model = Planted()
    assert train(model, specstop.Monitor(model, rule=rule), SPECTRA) == replayed[rule]
    assert len(fits) == replayed[rule][1]


def test_state_survives_a_weights_only_load_and_a_log_resumes(replayed, tmp_path):
    model, log = Planted(), tmp_path / "log.jsonl"
    first = specstop.Monitor(model, log=log)
    train(model, first, range(1, 11))
    torch.save(first.state_dict(), saved := io.BytesIO())
    train(model, first, range(11, 16))

    second = specstop.Monitor(model, log=log)
    assert second.latest.position == 15
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert second.latest.position == len(specstop.scan(log)) == 10
    assert train(model, second, range(11, 61)) == replayed["window"]
    assert specstop.scan(log).verdict == second.verdict


def test_an_earlier_position_replaces_the_later_ones(tmp_path):
    model = Planted()
    monitor = specstop.Monitor(model, log=tmp_path / "log.jsonl")
    train(model, monitor, [1, 2, 3, 4, 2])
    assert [row.position for row in specstop.scan(tmp_path / "log.jsonl")] == [1, 2]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_it_reads_any_float_type_through_compile_and_changes_nothing(dtype):
    model = torch.nn.TransformerEncoderLayer(32, 2, 8).to(dtype)

    def everything():
        weights = [p.detach().double().tolist() for p in model.parameters()]
        generators = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
        return weights, generators, model.training

    compiled, before = torch.compile(model, backend="eager"), everything()
    monitor = specstop.Monitor(compiled)
    monitor.update(1)
    v = model.self_attn.in_proj_weight.detach()[64:].double()
    assert monitor.latest.eigenvalues == pytest.approx(squared_singular_values(v), abs=1e-10)
    assert everything() == before


def test_mistakes_fail_at_construction():
    with pytest.raises(MatrixError, match=r"nearest are: en\.0\.s\.a\.v"):
        specstop.Monitor(Planted(), "en.1.s.a.v")
    with pytest.raises(LogError):
        specstop.Monitor(Planted()).load_state_dict({"epoch": 1})
    other = specstop.Monitor(Planted(), "head.weight")
    other.update(1)
    with pytest.raises(MatrixError, match="another matrix"):
        specstop.Monitor(Planted()).load_state_dict(other.state_dict())
    flattened = Planted()
    flattened._flat_param = torch.nn.Parameter(torch.ones(9))
    with pytest.raises(MatrixError, match="FSDP"):
        specstop.Monitor(flattened)


def test_a_non_finite_matrix_warns_and_the_training_goes_on():
    model = Planted()
    monitor = specstop.Monitor(model)
    train(model, monitor, [1, 2])
    next(model.parameters()).data[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="NaN"):
        assert not monitor.update(3).should_stop
    assert monitor.latest.position == 2


def test_no_framework_is_imported_unasked():
    code = (
        "import sys, specstop; specstop.Monitor, specstop.watch\n"
        "print({'torch', 'transformers', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("first", [0, 1])
def test_one_added_call_gives_it_the_training_loss_through_a_resume(first):
    model = Planted(8, drop=0.4)
    monitor = specstop.Monitor(model, rule="loss")
    for epoch in range(first, 20):
        for batch in range(8):
            monitor.record(model(torch.ones(2))["loss"])
            if batch == 3:
                state, monitor = monitor.state_dict(), specstop.Monitor(model, rule="loss")
                monitor.load_state_dict(json.loads(json.dumps(state)))
        if monitor.update(epoch).should_stop:
            break
    assert (monitor.verdict.reason_code, monitor.verdict.position, epoch) == (
        "memorising",
        1 + first,
        2 + first,
    )


def test_a_validation_metric_picks_the_position_through_a_resume_and_a_rewind():
    model, options = Planted(), {"rule": "validation", "patience": 2, "metric": "Val/Accuracy"}
    monitor = specstop.Monitor(model, **options)
    for epoch, accuracy in [(1, 0.5), (2, 0.6), (3, 0.9), (3, 0.55), (4, float("nan"))]:
        state, monitor = (
            json.dumps(monitor.state_dict(), allow_nan=False),
            specstop.Monitor(model, **options),
        )
        monitor.load_state_dict(json.loads(state))
        model.plant(epoch)
        verdict = monitor.update(epoch, validation=accuracy)
        assert verdict.should_stop == (epoch == 4)
    assert (verdict.position, verdict.kept_by) == (2, "validation")
