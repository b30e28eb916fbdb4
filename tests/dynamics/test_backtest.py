import numpy as np
import pytest

from specstop.dynamics.backtest import Curve, summarise, trials
from specstop.settings import Settings
from tests.support.planted import spectrum, trajectory

LOSSES = np.array([9, 8, 4, 5, 5, 5, 3, 3, 2, 2.5, 2.5, 3], dtype=float)


def peaked():
    """The indicator's records are at epochs 2 and 8: there the tail is nearest a power law."""
    misfit = {2: 0.2, 8: 0.0}
    run = {t: spectrum(2.5, 0.1 * (1 + misfit.get(t, 0.4))) for t in range(1, 13)}
    return trials(trajectory(run), Curve(LOSSES, 2.0), Settings(), patience=3)


@pytest.mark.parametrize(
    ("rule", "mode", "position", "regret", "saved"),
    [
        ("peak", "hindsight", 8, 0.5, 4 / 12),
        ("peak", "live", 2, 3.0, 7 / 12),  # stood from 2 to 5, and never saw 8
        ("last", "live", 12, 0.5, 0),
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


def test_the_summary_counts_only_stops():
    rows = {(row.rule, row.mode): row for row in summarise([peaked(), peaked()])}
    assert (rows["peak", "live"].stops, rows["peak", "live"].worst_regret) == (2, 3.0)
    none = rows["window", "live"]
    assert (none.runs, none.stops, none.median_regret) == (2, 0, None)
