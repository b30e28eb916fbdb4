"""compare, fit --all, and results in a notebook."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import specstop
from specstop.backtesting.trials import METHODS
from specstop.views.figures.backtest import backtest_figure
from tests.support.planted import paper_run, rotation, squared_singular_values, write_run

FUSED, MLP = "layers.1.self_attn.in_proj_weight", "layers.1.mlp.weight"


@pytest.fixture
def model(tmp_path, rng):
    spiked = rng.normal(size=(64, 64)) + 60 * rotation(64)[:, :3] @ rotation(64, 1)[:3]
    tensors = {
        FUSED: rng.normal(size=(96, 32)),
        MLP: spiked,
        "<b>.weight": rng.normal(size=(50, 20)),
    }
    save_file(tensors | {"norm.weight": np.ones(9)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors", tensors


def test_every_matrix_has_a_row(model, command, tmp_path):
    path, tensors = model
    for source in (path, tmp_path / "log.jsonl"):
        words = ["--all", "--csv", "--log", tmp_path / "log.jsonl", "--plot", tmp_path / "f.png"]
        rows = list(csv.DictReader(command("fit", source, *words).stdout.splitlines()))
        assert sorted(row["key"] for row in rows) == ["<b>.weight", MLP, FUSED, FUSED, FUSED]
        (row,) = (row for row in rows if row["key"] == MLP)
        values = squared_singular_values(tensors[MLP])
        assert (row["layer"], row["shape"], row["above_shuffled"]) == ("1", "64x64", "3")
        assert float(row["stable_rank"]) == pytest.approx(values.sum() / values[-1])
        assert float(row["log_norm"]) == pytest.approx(np.log10((tensors[MLP] ** 2).sum()))
    assert max(map(len, command("fit", path, "--all").stdout.splitlines())) <= 80


def test_a_pattern_says_what_it_leaves_out(model):
    assert "Q and K are left out" in str(specstop.fit(model[0], "*weight")[0].warnings)
    assert "left out" not in str(specstop.fit(model[0], "*.v")[0].warnings)


def test_runs_and_logs_side_by_side(planted, tmp_path, command):
    slow = write_run(tmp_path / "slow", paper_run(range(1, 41), 64, pace=2))
    specstop.scan(slow, log=(log := tmp_path / "slow.jsonl"))
    found = json.loads(
        command("compare", planted, log, "--json", "--plot", tmp_path / "f.svg").stdout
    )
    assert found == {
        "schema": 1,
        "runs": [json.loads(command("scan", run, "--json").stdout) for run in (planted, log)],
    }
    lines = command("compare", planted, log).stdout.splitlines()
    assert max(map(len, lines)) <= 80 and "stop" in lines[1] and "continue" in lines[2]
    command("report", planted, log, "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "2 runs side by side" in page and page.count("How far to trust it") == 2


def test_several_positions_are_each_drawn(planted, command):
    rows = json.loads(command("fit", planted, "--at", 50, "--at", 3, "--json").stdout)[
        "checkpoints"
    ]
    assert [row["position"] for row in rows] == [3, 50]
    titles = [axes.get_title("left") for axes in specstop.fit(planted, at=[3, 50]).plot().axes]
    assert titles[::2] == ["Spectrum at epoch 3", "Spectrum at epoch 50"]


@pytest.mark.parametrize("name", ["scan", "fit", "survey", "backtest", "compare"])
def test_a_result_is_the_csv_in_pandas_and_shows_itself_briefly(name, sample, command):
    result = getattr(specstop, name)(sample)
    ours, theirs = (
        result.to_pandas(),
        pd.read_csv(io.StringIO(command(name, sample, "--csv").stdout)),
    )
    assert (list(ours.columns), len(ours)) == (list(theirs.columns), len(theirs))
    numbers = theirs.select_dtypes("number").columns
    np.testing.assert_allclose(ours[numbers].astype(float), theirs[numbers])
    assert 1 < result._repr_html_().count("<tr>") <= 14 and len(repr(result)) < 2000
    assert result.plot().axes


def test_names_stay_text_in_a_notebook(model):
    assert "&lt;b&gt;" in specstop.fit(model[0], all=True)._repr_html_()


def test_the_backtest_figure_has_every_rule(sample):
    live = backtest_figure(specstop.backtest(sample, C=1e-6).runs).axes[1]
    assert {line.get_label() for line in live.lines if np.isfinite(line.get_ydata()).all()} == set(
        METHODS
    )
