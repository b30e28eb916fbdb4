"""Thresholds of the rules from both sides, at the values that docs/method.md gives."""

import numpy as np
import pytest

from specstop.history.validation import Metric
from specstop.rules import look_alikes
from specstop.rules.replay import Replay
from specstop.rules.validation import improvement
from tests.support.planted import history, losses, replay, settling, spectrum


def code(rows, spectra=None, **settings):
    return replay(spectra or {}, rows, **settings).verdict().reason_code


def metric(*values):
    return Metric("eval_loss", False, np.arange(1.0, len(values) + 1), np.array(values))


@pytest.mark.parametrize(("gain", "improves"), [(0.004, False), (0.006, True)])
def test_a_metric_improves_by_half_a_percent(gain, improves):
    assert bool(improvement(metric(2, 1, 1, 1 - gain))) == improves


@pytest.mark.parametrize(("last", "improves"), [(0.89, True), (0.91, False)])
def test_a_metric_must_hold_most_of_its_gain(last, improves):
    assert bool(improvement(metric(2, 1, 0.8, last))) == improves


@pytest.mark.parametrize(("last", "cautioned"), [(1.019, False), (1.021, True)])
def test_a_metric_two_percent_off_its_best_is_a_caution(last, cautioned):
    run = history({}, losses())
    run.set_metric(metric(2, 1, last))
    assert ("worsened" in " ".join(Replay(run).catch_up().verdict().cautions)) == cautioned


@pytest.mark.parametrize(
    ("column", "share", "expected"),
    [
        (3, 0.015, "saturated"),
        (3, 0.025, "still_learning"),
        (2, 0.008, "saturated"),
        (2, 0.012, "still_learning"),
    ],
)
def test_a_decaying_rate_or_a_falling_loss_objects_to_a_plateau(column, share, expected):
    rows = losses(60, 4, fall=0)
    # The rate falls by this share whenever the time doubles, and the loss from 5/8 to 7/8 of it.
    rows[:, column] *= rows[:, 1] ** (np.log1p(-share) / np.log(2 if column == 3 else 7 / 5))
    assert code(rows, settling(2, 60)) == expected


def stages(*levels):
    rows = losses(1, 60 * len(levels))
    rows[:, 2] = np.repeat(levels, 60)
    return rows


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ((1, 1.4), "too_few_passes"),
        ((1, 1.6), "loss_not_a_fit"),
        ((1, 0.92, 20), "loss_not_a_fit"),
        ((1, 0.88, 20), "diverged"),
        ((1, 0.019, 0), "too_few_passes"),
        ((1, 0.021, 0), "diverged"),
    ],
)
def test_a_loss_diverges_only_if_it_had_fallen_and_zero_only_if_it_is_sudden(levels, expected):
    assert code(stages(*levels)) == expected


@pytest.mark.parametrize(("bins", "expected"), [(1.9, "too_few_entries"), (2, "not_memorising")])
def test_the_test_needs_two_entries_an_epoch(bins, expected):
    rows = losses(20, 2)
    rows[:, 1] *= 2 / bins
    assert code(rows) == expected


@pytest.mark.parametrize(
    ("ratio", "narrow", "found"),
    [(2.0, False, False), (2.5, False, True), (1.35, True, False), (1.7, True, True)],
)
def test_a_running_mean_is_rougher_early_in_an_epoch(ratio, narrow, found):
    epochs = np.arange(1, 4001) / 1000
    size = np.where((epochs - 1e-9) % 1 < 0.5, ratio, 1)
    noise = 0.01 * size * np.random.default_rng(0).normal(size=4000)
    assert (look_alikes.in_entries(epochs, np.exp(noise), 0.1, narrow) == "running_mean") == found


@pytest.mark.parametrize(("correlation", "found"), [(0.44, False), (0.56, True)])
def test_a_fixed_order_repeats_its_ups_and_downs(correlation, found, rng):
    noise = correlation**0.5 * np.tile(rng.normal(size=1000), 4)
    noise += (1 - correlation) ** 0.5 * rng.normal(size=4000)
    cause = look_alikes.in_entries(np.arange(1, 4001) / 1000, np.exp(noise / 100), 0.1, False)
    assert (cause == "fixed_order") == found


@pytest.mark.parametrize(("cut", "expected"), [(0.27, "memorising"), (0.33, "not_memorising")])
def test_a_cut_of_thirty_percent_in_the_rate_explains_a_drop(cut, expected):
    rows = losses(5, drop=0.3, noise=0.01)
    rows[:, 3] *= (1 - cut) ** np.ceil(rows[:, 1] - 1e-9)
    assert code(rows) == expected


@pytest.mark.parametrize(("count", "enough"), [(9, False), (10, True)])
def test_the_spectrum_needs_ten_checkpoints(count, enough):
    assert (code(None, settling(2, count, 64)) != "too_few_checkpoints") == enough


@pytest.mark.parametrize(("alpha", "heavy"), [(2.8, True), (3.3, False)])
def test_a_heavy_tail_has_an_alpha_under_three(alpha, heavy):
    spectra = {t: spectrum(alpha + 0.01 / t, 0.1) for t in range(1, 13)}
    for values in spectra.values():
        values[-1] *= 5  # so that it is dominant on either side
    assert (code(None, spectra) != "no_heavy_tail") == heavy


@pytest.mark.parametrize(("dominance", "heavy"), [(9, False), (11, True)])
def test_a_heavy_tail_reaches_ten_times_the_median(dominance, heavy):
    spectra = {t: spectrum(2 + 0.01 / t, 0.1, 64) for t in range(1, 13)}
    capped = {
        t: np.minimum(v, dominance * np.median(v) * (1 + v / 1e4)) for t, v in spectra.items()
    }
    assert (code(None, capped) != "no_heavy_tail") == heavy
