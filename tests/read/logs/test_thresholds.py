"""The limits of the readers of logs, from both sides."""

import pytest

import specstop
from specstop.errors import MetricsError
from tests.support.planted import losses, paper_run, write_run, write_state

TABLE = "step,loss\n1,3\n2,2\n3,1\n"


def test_a_header_is_found_in_the_first_twenty_rows(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text("A title\n" * 19 + TABLE)
    assert specstop.scan(path).training.entries == 3
    path.write_text("A title\n" * 20 + TABLE)
    with pytest.raises(MetricsError, match="step"):
        specstop.scan(path)


@pytest.mark.parametrize(("folder", "found"), [("logs/a/b", True), ("logs/a/b/c", False)])
def test_a_log_is_found_three_folders_down(folder, found, tmp_path):
    write_run(tmp_path, paper_run(range(1, 9), 16))
    write_state(tmp_path / folder, losses(drop=0.3))
    assert bool(specstop.scan(tmp_path).training) == found


@pytest.mark.parametrize(("back", "expected"), [(0.01, "memorising"), (0.02, "passes_unknown")])
def test_an_epoch_may_go_back_by_its_rounding(back, expected, tmp_path):
    rows = losses(drop=0.3)
    rows[5, 1] = rows[4, 1] - back
    assert specstop.scan(write_state(tmp_path, rows)).verdict.reason_code == expected
