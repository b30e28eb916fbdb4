"""Healthy jobs go on, and the verdict names what looked like memorising."""

import runpy

import numpy as np

from experiments.wrong_stops import first_stop, reference_rows
from tests.support.planted import losses, replay


def said(rows):
    verdict = replay({}, rows).verdict()
    assert verdict.reason_code != "memorising"
    return " ".join([verdict.reason, *verdict.cautions])


def test_a_running_mean():
    rows = losses(6, 50, noise=0.2, fall=0)
    falling = (rows[:, 2] * np.exp(-0.4 * rows[:, 1])).reshape(6, 50)
    rows[:, 2] = (falling.cumsum(axis=1) / np.arange(1, 51)).ravel()
    assert "running mean" in said(rows)


def test_a_fixed_order_but_not_the_same_drop_with_fresh_noise(rng):
    rows = losses(8, fall=0)
    rows[:, 2] *= 1 + 0.4 * ((rows[:, 1] - 1e-9) % 1)
    rows[:, 2] *= np.exp(-0.01 * rows[:, 1])
    fixed = rows.copy()
    fixed[:, 2] *= np.tile(rng.lognormal(0, 0.03, 20), 8)
    rows[:, 2] *= rng.lognormal(0, 0.03, 160)
    assert "fixed order" in said(fixed) and first_stop(rows) == "memorising"


def test_cuts_in_the_rate_but_not_the_same_drops_without_them():
    rows = losses(8, drop=0.3, noise=0.01)
    assert first_stop(rows) == "memorising"
    rows[:, 3] *= 0.5 ** np.ceil(rows[:, 1] - 1e-9)
    assert "rate is cut" in said(rows)


def test_one_event():
    rows = losses(5, noise=0.01)
    rows[rows[:, 1] > 3, 2] /= 2
    assert "one event" in said(rows)


def test_a_penalty_that_grows_from_zero_gets_no_verdict(rng):
    rows = losses()
    rows[:, 2] = -0.01 * np.expm1(-rows[:, 1] / 3) * rng.lognormal(0, 0.1, len(rows))
    verdict = replay({}, rows).verdict()
    assert (verdict.status, verdict.reason_code) == ("inconclusive", "loss_not_a_fit")


def test_scattered_nan_hides_neither_health_nor_memorising():
    for drop, code in ((0, None), (0.3, "memorising")):
        rows = losses(6, 200, drop=drop, noise=0.05)
        rows[::50, 2] = np.nan
        assert first_stop(rows) == code


def test_the_reference_logs(shared):
    kinds = runpy.run_path(str(shared / "healthy.py"))

    def stops(kind, rule="auto"):
        jobs = (reference_rows(kinds["made"](kind, seed)) for seed in range(500, 504))
        return [first_stop(rows, rule) for rows in jobs]

    assert {kind: stops(kind) for kind in kinds["HEALTHY"] if any(stops(kind))} == {}
    caught = [stop == code for kind, code in kinds["SICK"].items() for stop in stops(kind, "loss")]
    assert np.mean(caught) >= 0.9
