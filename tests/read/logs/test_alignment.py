"""Rows against checkpoints. The validation loss is 1 at the third, and grows by 0.1 either side."""

import json

import pytest
import torch

import specstop
from specstop.errors import MetricsError, RunError
from tests.support.planted import V, paper_run, with_spectrum, write_run

SPECTRA = paper_run(range(1, 25), 16)
LOSSES = {epoch: round(1 + abs(epoch - 3) / 10, 1) for epoch in range(1, 9)}


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path, {epoch: SPECTRA[epoch] for epoch in LOSSES})


def tried(run, rows=None, header="epoch,val_loss"):
    if rows:
        (run / "metrics.csv").write_text("\n".join([header, *rows]) + "\n")
    result = specstop.backtest(run)
    regrets = {t.rule: t.regret and round(t.regret, 6) for t in result.runs[0].trials}
    return result.runs[0].best_position, regrets, " ".join(result.warnings)


def save(folder, epoch, step):
    folder.mkdir(parents=True, exist_ok=True)
    state = {V: torch.from_numpy(with_spectrum(SPECTRA[step // 2 % 24 + 1]))}
    torch.save({"state_dict": state}, folder / f"epoch={epoch}-step={step}.ckpt")


def test_an_evaluation_after_the_training_is_not_the_last_checkpoints(run):
    log = [{"epoch": e, "step": 5 * e, "eval_loss": loss} for e, loss in LOSSES.items()]
    log += [{"epoch": 8, "step": 40, "train_runtime": 1}, {"epoch": 8, "step": 40, "eval_loss": 1}]
    (run / "trainer_state.json").write_text(json.dumps({"log_history": log}))
    assert tried(run)[1]["last"] == 0.5


@pytest.mark.parametrize("ending", [[f"{epoch},nan" for epoch in (6, 7, 8)], []])
def test_no_regret_for_a_nan_or_beyond_the_rows(ending, run):
    _, regrets, warnings = tried(run, [f"{e},{LOSSES[e]}" for e in range(1, 6)] + ending)
    assert (regrets["half"], regrets["last"]) == (0.1, None) and "3 checkpoints have no" in warnings


def test_rows_that_count_from_zero_or_begin_with_an_untrained_model(run):
    best, _, warnings = tried(run, [f"{e - 1},{loss}" for e, loss in LOSSES.items()])
    assert best == 3 and "counts epochs from 0" in warnings
    best, _, warnings = tried(run, ["0,9", *(f"{e},{loss}" for e, loss in LOSSES.items())])
    assert best == 3 and "counts epochs" not in warnings and "too few" in warnings


def test_a_second_header_is_followed_and_a_restart_replaces_later_rows(run):
    first = [f"{e},{LOSSES[e] if e < 4 else 0.5},0.1" for e in range(1, 7)]
    second = ["epoch,train_loss,val_loss", *(f"{e},0.1,{LOSSES[e]}" for e in range(4, 9))]
    best, regrets, _ = tried(run, first + second, "epoch,val_loss,train_loss")
    assert (best, regrets["last"]) == (3, 0.5)


def with_optimisers(count, folder):
    for index in LOSSES:
        save(folder / "checkpoints", (index - 1) // 2, 3 * count * index)
    rows = [f"{(i - 1) // 2},{3 * i - 1},{loss}" for i, loss in LOSSES.items()]
    return tried(folder, rows, "epoch,step,val_loss")


@pytest.mark.parametrize("count", [2, 4])
def test_names_that_count_the_steps_of_several_optimisers(count, tmp_path):
    best, regrets, warnings = with_optimisers(count, tmp_path)
    assert (best, regrets["half"]) == (9 * count, 0.1) and f"{count} steps for each" in warnings


def test_more_than_four_are_a_contradiction(tmp_path):
    with pytest.raises(MetricsError, match="contradicts"):
        with_optimisers(5, tmp_path)


@pytest.mark.parametrize("resumed", [True, False])
def test_a_second_folder_is_joined_only_if_its_log_carries_on(resumed, tmp_path):
    for version, epochs in enumerate([range(6), range(4 * resumed, 8)]):
        folder = tmp_path / f"version_{version}"
        for epoch in epochs[-3:] if version and not resumed else epochs:
            save(folder / "checkpoints", epoch, 2 * epoch + 2)
        rows = "".join(f"{e},{2 * e + 1},{LOSSES[e + 1]}\n" for e in epochs)
        (folder / "metrics.csv").write_text("epoch,step,val_loss\n" + rows)
    if resumed:
        assert [row.path[8] for row in specstop.scan(tmp_path)] == list("00001111")
        best, regrets, _ = tried(tmp_path)
        assert (best, regrets["last"]) == (2, 0.5)
    else:
        with pytest.raises(RunError, match="2 runs"):
            specstop.scan(tmp_path)
