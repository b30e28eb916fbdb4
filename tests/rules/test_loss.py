import numpy as np
import pytest

import specstop
from experiments.nulls import decide_on_noise
from specstop.rules.loss import LossRule
from specstop.rules.verdict import Measurement
from tests.support.planted import losses, paper_run, replay, settling, write_run, write_state


def decide(rows, spectra=None, **settings):
    return replay(spectra or {}, rows, shuffled=True, **settings).verdict()


def test_a_planted_step_is_measured_and_the_time_of_the_sign_is_kept():
    verdict = decide(losses(drop=0.3))
    assert (verdict.reason_code, verdict.position, verdict.path) == (
        "memorising",
        verdict.known_at,
        None,
    )
    assert 400 <= verdict.known_at <= 450
    assert verdict.figure.value == pytest.approx(1 - np.exp(-0.3), rel=0.1)
    assert decide(losses(12, drop=0.3, since=6)).position in range(1400, 1800)
    assert decide(losses(drop=0.01)).reason_code == "not_memorising"


@pytest.mark.parametrize("seed", range(3))
def test_a_stop_is_known_when_it_says_and_no_sooner(seed):
    rows = losses(12, drop=0.15, since=3, noise=0.05, seed=seed)
    final = decide(rows)
    assert final.should_stop and decide(rows[rows[:, 0] <= final.known_at]) == final
    assert not decide(rows[rows[:, 0] < final.known_at]).should_stop


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_the_scale_of_the_loss_changes_nothing(scale):
    rows = losses(drop=0.1, noise=0.03)
    ours, theirs = decide(rows), decide(rows * [1, 1, scale, 1])
    assert ours.should_stop and (ours.position, ours.known_at) == (theirs.position, theirs.known_at)


def test_noise_alone_is_seldom_a_stop():
    stops = [
        decide_on_noise(10, entries, 0.2, seed).should_stop
        for entries in (4, 20)
        for seed in range(100)
    ]
    assert sum(stops) <= 2


@pytest.mark.parametrize(
    ("rows", "status", "code"),
    [
        (losses(1, 200), "continue", "too_few_passes"),
        (losses(30, 1, drop=0.3), "inconclusive", "too_few_entries"),
        (losses(drop=0.3) * [1, np.nan, 1, 1], "inconclusive", "passes_unknown"),
        (losses(drop=0.3) - [0, 0, 1, 0], "inconclusive", "loss_negative"),
    ],
)
def test_where_it_cannot_see_it_says_why(rows, status, code):
    assert (decide(rows).status, decide(rows).reason_code) == (status, code)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 90])
@pytest.mark.parametrize("passes", [1, 8])
def test_a_diverged_run_keeps_a_checkpoint_from_before(value, passes):
    rows = losses(passes, 160 // passes)
    rows[100:, 2] = value
    verdict = decide(rows)
    assert verdict.reason_code == "diverged" and 800 <= verdict.position <= 1000 < verdict.known_at


@pytest.mark.parametrize("value", [np.nan, 50])
def test_one_bad_entry_is_no_divergence(value):
    rows = losses()
    rows[100, 2] = value
    assert decide(rows).status == "continue"


def test_auto_lets_the_record_object_to_a_plateau():
    spectra, flat = settling(2, 60), losses(60, 4, fall=0)
    alone = decide(None, spectra)
    assert alone.should_stop and alone == decide(None, spectra, rule="window") == decide(
        flat, spectra
    )
    decaying, falling = flat.copy(), flat.copy()
    decaying[:, 3] *= 1 - flat[:, 1] / 61
    falling[:, 2] *= np.exp(-flat[:, 1] / 100)
    for rows, figure in ((decaying, "lr_decay"), (falling, "loss_fall")):
        verdict = decide(rows, spectra)
        assert (verdict.reason_code, verdict.figure.name) == ("still_learning", figure)
        assert "saturated" in verdict.cautions[0] and decide(rows, spectra, rule="window") == alone


def test_with_checkpoints_it_stops_at_one_and_names_one(tmp_path):
    write_state(write_run(tmp_path, paper_run(range(1, 9), 16)), losses(drop=0.3, since=4))
    verdict = specstop.scan(tmp_path, rule="loss").verdict
    assert (verdict.reason_code, verdict.path, verdict.known_at) == (
        "memorising",
        "epoch_5.safetensors",
        6,
    )
    for epoch in range(1, 8):
        (tmp_path / f"epoch_{epoch}.safetensors").unlink()
    verdict = specstop.scan(tmp_path, rule="loss").verdict
    assert (verdict.position, verdict.known_at) == (8, 8) and "epoch 6" in verdict.cautions[0]


def test_a_figure_never_reads_as_its_limit():
    assert str(Measurement("movement", 0.13996, 0.14)) == "13.996% (threshold 14.000%)"


@pytest.mark.parametrize("seed", range(10))
def test_the_stop_is_the_first_positive_test(seed):
    found = replay({}, losses(12, drop=0.25, noise=0.15, seed=seed), rule="loss")
    first = next(look for look in found.get(LossRule).tests if look.positive)
    assert found.verdict().known_at == first.time


@pytest.mark.parametrize(("drop", "stops"), [(0.025, False), (0.035, True)])
def test_a_drop_must_reach_three_percent(drop, stops):
    assert decide(losses(40, drop=drop, fall=0)).should_stop == stops


@pytest.mark.parametrize(("drop", "early", "late"), [(0.2, 2, 3), (0.1, 4, 5), (0.05, 8, 10)])
def test_a_small_drop_must_wait_until_the_epochs_times_it_reach_four_tenths(drop, early, late):
    assert early <= decide(losses(12, drop=drop, fall=0)).known_at / 200 <= late


@pytest.mark.parametrize(("slope", "stops"), [(0.09, True), (0.11, False)])
def test_a_drop_must_be_half_of_what_the_loss_falls_in_an_epoch(slope, stops):
    rows = losses(8, drop=0.1, fall=0)
    rows[:, 2] *= np.exp(-slope * rows[:, 1])
    assert decide(rows).should_stop == stops


@pytest.mark.parametrize(("factor", "code"), [(8, "not_memorising"), (12, "diverged")])
def test_a_loss_has_diverged_above_ten_times_its_start(factor, code):
    rows = losses()
    rows[80:, 2] = factor * rows[0, 2]
    assert decide(rows).reason_code == code


@pytest.mark.parametrize(("factor", "cautioned"), [(1.15, False), (1.45, True)])
def test_a_rise_is_a_caution(factor, cautioned):
    rows = losses()
    rows[110:, 2] *= factor
    verdict = decide(rows)
    assert not verdict.should_stop
    assert any("above its lowest" in caution for caution in verdict.cautions) == cautioned


@pytest.mark.parametrize(("entries", "stops"), [(7, False), (8, True)])
def test_eight_entries_without_a_value_are_a_divergence(entries, stops):
    rows = losses(4)
    rows[-entries:, 2] = np.nan
    assert decide(rows).should_stop == stops


@pytest.mark.parametrize(("entries", "stops"), [(70, False), (90, True)])
def test_in_a_long_run_they_must_be_a_twentieth_of_it(entries, stops):
    rows = losses(8, 200)
    rows[-entries:, 2] = np.nan
    assert decide(rows).should_stop == stops


def test_nothing_later_takes_a_stop_back():
    rows = losses(drop=0.3)
    before = decide(rows)
    rows[-1, 2] = -0.001
    assert before.should_stop and decide(rows) == before
