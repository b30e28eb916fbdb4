"""Each threshold of history/, from both sides."""

import json

import numpy as np
import pytest

import specstop
from specstop.naming.targets import MatrixInfo, Target
from specstop.run import restarts
from specstop.run.clock import Counters
from specstop.run.metric import Metric
from specstop.run.reading import Reading, sample_of
from specstop.run.run import Save
from tests.support.planted import paper_run, write_run


def reading(epoch, value, written=0.0):
    matrix = MatrixInfo("v", "v", (1, 1))
    return Reading(
        f"epoch_{epoch}", Counters(epoch), Target("v"), matrix, np.ones(1),
        modified=written, sample=np.array([value], dtype=float),
    )  # fmt: skip


@pytest.mark.parametrize(("jump", "certain"), [(2.9, False), (3.1, True)])
def test_a_jump_of_three_usual_moves_shows_an_earlier_job(jump, certain):
    fresh = [reading(epoch, epoch, 10 + epoch) for epoch in (1, 2)]
    old = [reading(3 + i, 2 + jump + i, i) for i in (0, 1)]
    found = restarts.left_by_earlier_job(restarts.placed(fresh + old))
    assert found == ((old, True) if certain else ([], False))


@pytest.mark.parametrize(("jump", "same"), [(1.4, True), (1.6, False)])
def test_checkpoints_carry_a_log_on_if_the_matrix_moves_as_usual(jump, same):
    found = [reading(3 + i, 2 + jump + i) for i in (0, 1)]
    assert restarts.is_same_run([reading(1, 1), reading(2, 2)], found) == same


def test_a_restart_replaces_the_rows_of_every_column(tmp_path):
    rows = ["1,9,", "2,8,", "3,7,", "3,,0.1", "4,6,", "2,8,", "3,7,", "4,6,", "4,,2", "5,5,1"]
    (tmp_path / "metrics.csv").write_text("\n".join(["step,loss,val_loss", *rows]))
    result = specstop.scan(tmp_path)
    assert (result.training.entries, result.validation.best) == (5, 1)


@pytest.mark.parametrize(("pause", "suspected"), [(55, False), (65, True)])
def test_a_pause_of_a_minute_makes_older_checkpoints_suspect(pause, suspected):
    old = [reading(epoch, epoch, epoch) for epoch in (3, 4)]
    fresh = [reading(epoch, epoch, 3 + pause + epoch) for epoch in (1, 2)]
    assert restarts.left_by_earlier_job(restarts.placed(old + fresh)) == (old * suspected, False)


@pytest.mark.parametrize(("written_again", "certain"), [(2, False), (3, True)])
def test_three_checkpoints_written_again_show_a_rerun_with_the_same_seed(written_again, certain):
    run = [reading(n, n, n + 1000 * (n <= written_again)) for n in range(1, 7)]
    assert restarts.left_by_earlier_job(restarts.placed(run)) == (run[written_again:], certain)


@pytest.mark.parametrize(("gap", "waited", "idle"), [(9, 590, 0), (9, 610, 610), (300, 890, 0)])
def test_a_job_is_idle_after_ten_minutes_and_three_of_its_gaps(gap, waited, idle):
    run = [Save(n, reading=reading(n, n, n * gap)) for n in (1, 2)]
    assert restarts.idle_seconds(run, 2 * gap + waited) == idle


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize(("apart", "measured"), [(0.0009, True), (0.0011, False)])
def test_an_evaluation_within_a_thousandth_of_an_epoch_is_the_checkpoints(apart, measured, side):
    metric = Metric("val_loss", False, np.array([1, 2 + side * apart, 3]), np.array([3.0, 2, 1]))
    assert metric.at(np.array([2.0]))[1].tolist() == [measured]


def test_a_log_is_written_as_version_two(tmp_path):
    run = write_run(tmp_path / "run", paper_run(range(1, 3), 32))
    specstop.scan(run, log=tmp_path / "log.jsonl")
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    assert {json.loads(line)["version"] for line in lines} == {2}


def test_a_sample_is_taken_where_stored_logs_took_theirs():
    """Entry k lies at the fractional part of k times the golden ratio, of the flattened matrix."""
    sample = sample_of(np.arange(1000.0).reshape(20, 50))
    assert (len(sample), sample[:5].tolist(), sample[-1]) == (64, [0, 618, 236, 854, 472], 936)
