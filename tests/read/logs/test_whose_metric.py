"""The metric that decides is the user's, on the checkpoints' clock."""

import json

import pytest
import torch

import specstop
from specstop.read import limits
from tests.support.planted import V, losses, paper_run, write_run, write_state


def state(folder, rows, **more):
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows} | more))
    return specstop.scan(folder)


@pytest.mark.parametrize(
    ("best", "name", "step"), [(9, "eval_odd", 30), (2, "eval_odd", 10), (1, "eval_loss", 20)]
)
def test_the_trainers_best_value_names_the_metric_and_its_direction(best, name, step, tmp_path):
    values = zip((10, 20, 30, 40), (3, 1, 4, 5), (2, 6, 9, 7), strict=True)
    rows = [{"step": s, "eval_loss": loss, "eval_odd": odd} for s, loss, odd in values]
    result = state(tmp_path, rows, best_metric=best, best_global_step=step)
    assert (result.validation.metric, result.verdict.position) == (name, step)


def test_a_reward_outranks_a_policys_loss(tmp_path):
    rows = [{"step": s, "eval_loss": (s - 2) ** 2 / 1e3, "eval_reward": s} for s in range(1, 9)]
    assert state(tmp_path, rows, best_metric=0).verdict.position == 8


def test_a_runtime_in_every_row_is_no_summary(tmp_path):
    rows = [
        {"step": step, "train_runtime": step, name: value}
        for step, error in ((10, 3), (20, 1), (30, 2))
        for name, value in (("loss", 1 / step), ("eval_loss", error))
    ]
    rows += [{"step": 30, "train_runtime": 31, "train_loss": 1}, {"step": 30, "eval_loss": 0.5}]
    assert state(tmp_path, rows).verdict.position == 20


def test_a_log_too_short_for_a_loss_gets_advice_that_can_help(tmp_path):
    write_state(write_run(tmp_path, paper_run(range(1, 3), 16)), losses()[:0])
    assert "logging_steps" in specstop.scan(tmp_path).verdict.advice


@pytest.mark.parametrize("counted", [1, 4])
def test_a_log_that_counts_batches_is_matched_to_the_steps(counted, tmp_path):
    for step in range(10, 70, 10):
        saved = {"model": {V: torch.randn(16, 16)}, "iter_num": 4 * step, "step_count": step}
        torch.save(saved, tmp_path / f"step-{step}.pt")
    rows = (f"{counted * step},{1 + abs(step - 20)}\n" for step in range(10, 70, 10))
    (tmp_path / "metrics.csv").write_text("step,val_loss\n" + "".join(rows))
    for run in (tmp_path, tmp_path / "metrics.jsonl"):
        assert specstop.scan(run, log=tmp_path / "metrics.jsonl").verdict.position == 20


def test_files_from_zero_need_no_attention_to_be_shifted(tmp_path):
    for epoch in range(6):
        torch.save({"conv.weight": torch.randn(4, 4)}, tmp_path / f"epoch{epoch}.pt")
    rows = (f"{epoch},{1 / epoch},{1 + abs(epoch - 3)}\n" for epoch in range(1, 7))
    (tmp_path / "results.csv").write_text("epoch,loss,val_loss\n" + "".join(rows))
    assert specstop.scan(tmp_path, rule="validation").verdict.path == "epoch2.pt"


def test_a_metric_by_epoch_beside_a_loss_by_step(tmp_path):
    rows = []
    for epoch in range(8):
        rows += [f"{100 * epoch + step},2," for step in range(0, 100, 10)]
        rows.append(f"{epoch},,{1 + abs(epoch - 3)}")
    write_run(tmp_path, paper_run(range(8), 16))
    (tmp_path / "metrics.csv").write_text("\n".join(["step,loss,val_loss", *rows]))
    found = specstop.scan(tmp_path, steps_per_epoch=100).validation
    assert (found.best_position, found.value, found.interpolated) == (3, 1, False)


def test_a_closing_line_that_repeats_the_history_is_passed_over(tmp_path):
    rows = [{"loss": 1 / n, "global_step/max_steps": f"{n}/5"} for n in range(1, 6)]
    text = "".join(json.dumps(row) + "\n" for row in (*rows, {"log_history": rows}))
    (tmp_path / "logging.jsonl").write_text(text)
    result = specstop.scan(tmp_path)
    assert (result.training.entries, result.finished) == (5, True)


@pytest.mark.parametrize("form", ["csv", "jsonl"])
@pytest.mark.parametrize("options", [{}, {"loss_column": "value"}])
def test_a_long_table_is_split_by_its_keys(form, options, tmp_path):
    rows = [("loss", 1 / step, step) for step in range(1, 2001)]
    rows += [("Val Loss", 1 + abs(step - 1000), step) for step in (500, 1000, 1500)]
    lines = ["key,value,step", *(",".join(map(str, row)) for row in rows)]
    if form == "jsonl":
        lines = [json.dumps({"key": key, "value": v, "step": step}) for key, v, step in rows]
    (log := tmp_path / f"export.{form}").write_text("\n".join(lines) + "\n")
    result = specstop.scan(log, **options)
    assert (result.training.entries, result.verdict.position) == (2000, 1000)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("metrics.csv", b"step,loss\n1,2\n\0\0\0\n3,1\n", "line 3 holds NUL"),
        ("log.jsonl", b"", "is empty"),
        ("metrics.csv", b"", "is empty"),
        ("export.csv", b"run_id,key,value,step\na,loss,1,1\nb,loss,2,1\n", "2 runs"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(specstop.SpecstopError, match=cause):
        specstop.scan(tmp_path / name)


def test_a_state_past_the_limit_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "trainer_state.json").open("wb") as file:
        file.write(b'{"log_history": [')
        file.truncate(limits.INDEX_BYTES + 1)
    with pytest.raises(specstop.MetricsError, match="past the limit"):
        specstop.scan(tmp_path)
