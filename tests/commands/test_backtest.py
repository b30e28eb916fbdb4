import numpy as np
import pytest

from specstop.backtesting.baselines import FinishedRun
from specstop.backtesting.trials import summarise, trials
from specstop.options import Settings
from tests.support.planted import run_of, spectrum

LOSSES = np.array([9, 8, 4, 5, 5, 5, 3, 3, 2, 2.5, 2.5, 3], dtype=float)


def peaked():
    """The indicator's records are at epochs 2 and 8: there the tail is nearest a power law."""
    misfit = {2: 0.2, 8: 0.0}
    run = {t: spectrum(2.5, 0.1 * (1 + misfit.get(t, 0.4))) for t in range(1, 13)}
    times = np.arange(1.0, 13)
    return trials(
        run_of(run), FinishedRun(list(run), times, LOSSES / 2 - 1, times), Settings(patience=3)
    )


@pytest.mark.parametrize(
    ("rule", "mode", "position", "regret", "saved"),
    [
        ("peak", "hindsight", 8, 0.5, 4 / 12),
        ("peak", "live", 2, 3.0, 7 / 12),  # stood from 2 to 5, and never saw 8
        ("last", "live", 12, 0.5, 0),
        ("three passes", "live", 3, 1.0, 9 / 12),
        ("half", "live", 6, 1.5, 1 / 2),
        ("two-thirds", "hindsight", 8, 0.5, 1 / 3),
        ("patience", "hindsight", 3, 1.0, 9 / 12),
        ("patience", "live", 3, 1.0, 6 / 12),
    ],
)
def test_a_backtest_worked_by_hand(rule, mode, position, regret, saved):
    (trial,) = (t for t in peaked() if (t.rule, t.mode) == (rule, mode))
    assert (trial.status, trial.position) == ("stop", position)
    assert (trial.regret, trial.saved) == pytest.approx((regret, saved))


@pytest.mark.parametrize(
    ("half", "last", "effect"),
    [(0, 0.049, None), (0, 0.051, "helps"), (0.049, 0, None), (0.051, 0, "harms")],
)
def test_a_stop_helps_or_harms_from_five_points(half, last, effect):
    run, times = {t: spectrum(2.5, 0.1, 32) for t in range(1, 5)}, np.arange(1.0, 5)
    found = trials(
        run_of(run),
        FinishedRun(list(run), times, np.r_[1, half, 0, last], times),
        Settings(patience=3),
    )
    assert {trial.effect for trial in found if trial.rule == "half"} == {effect}


def test_the_summary_of_stops_and_of_all_runs():
    rows = {(row.rule, row.mode): row for row in summarise([peaked(), peaked()])}
    assert (rows["peak", "live"].stops, rows["peak", "live"].worst_regret) == (2, 3.0)
    none = rows["window", "live"]
    assert (none.runs, none.stops, none.median_regret) == (2, 0, None)
    assert (none.mean_regret, none.mean_saved, none.harms) == (0.25, 0, 0)  # 50%, capped
    assert (rows["peak", "live"].helps, rows["peak", "live"].harms) == (0, 2)
