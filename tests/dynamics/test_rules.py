import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specstop
from experiments.nulls import NULLS, decide_on_null
from specstop.dynamics.cautions import cautions
from specstop.dynamics.motion import measure
from specstop.dynamics.rules import decide
from specstop.settings import Settings
from specstop.spectral.spectrum import eigenvalues
from tests.support.planted import (
    PAPER_EPOCHS,
    paper_run,
    rotation,
    spectrum,
    trajectory,
    with_spectrum,
)


def outline(spectra, settings=None):
    """The verdict, the chosen epoch, and the epochs at which Phases II and III begin."""
    decision, epochs = decide(trajectory(spectra), settings or Settings()), list(spectra)
    found = decision.outcome.chosen, decision.phases.second, decision.phases.third
    return decision.outcome.status, *(None if index is None else epochs[index] for index in found)


def settling(time_constant=6, length=90, growth=1.0):
    """A tail that grows heavier than the paper's and levels off, with no rise in x_min."""
    return {
        t: spectrum(1.7 + 4 * np.exp(-t / time_constant), 0.1 * growth**t, 128)
        for t in range(1, length + 1)
    }


@pytest.mark.parametrize("name", NULLS)
@pytest.mark.parametrize(
    ("width", "length", "seeds"), [(32, 15, 8), (32, 100, 3), (128, 40, 1), (400, 24, 1)]
)
def test_nothing_learned_is_never_a_stop(name, width, length, seeds):
    for seed in range(seeds):
        assert decide_on_null(name, width, length, seed).outcome.status != "stop"


def test_a_run_like_the_papers_stops_where_the_paper_does():
    status, chosen, second, third = outline(paper_run())
    assert (status, second, third) == ("stop", 25, 150)
    assert 100 <= chosen <= 105
    assert outline(paper_run(PAPER_EPOCHS[:61]))[0] == "continue"  # to epoch 105: still Phase II


@pytest.mark.parametrize("epoch", [1, 2, 12, 25, 26, 55, *range(100, 106), 150, 151, 152, 205])
@pytest.mark.parametrize("scale", [100, 0.01])
def test_one_checkpoint_out_of_scale_changes_no_verdict(epoch, scale):
    spectra = paper_run()
    spectra[epoch] = spectra[epoch] * scale**2
    status, chosen, *_ = outline(spectra)
    assert status == "stop" and 100 <= chosen <= 105 and chosen != epoch


@pytest.mark.parametrize("scale", [0.01, 100])
def test_scaling_a_real_run_changes_nothing(scale, sample):
    spectra = {row.position: row.eigenvalues for row in specstop.scan(sample)}
    assert outline({t: values * scale**2 for t, values in spectra.items()}) == outline(spectra)


@given(st.floats(1e-3, 1e3), st.integers(0, 10**6), st.booleans())
def test_scaling_rotating_or_transposing_changes_no_verdict(scale, seed, transpose):
    spectra, turn = paper_run(range(1, 41), 64, pace=4), rotation(64, seed)
    weights = {t: scale * with_spectrum(values) @ turn for t, values in spectra.items()}
    moved = {t: eigenvalues(w.T if transpose else w) for t, w in weights.items()}
    assert outline(moved) == outline(spectra) and outline(spectra)[0] == "stop"


def test_a_slower_run_stops_later_and_a_run_that_still_moves_goes_on():
    (_, fast, *_), (_, slow, *_) = outline(settling(2, 200)), outline(settling(4, 200))
    assert 10 < fast < slow
    assert outline(settling(30, 100))[0] == "continue"


def test_a_lull_soon_after_the_tail_has_formed_is_no_stop():
    status, _, second, third = outline(settling(2, 200))
    assert status == "stop" and third >= 10 * second
    early = decide(trajectory(settling(2, 12 * second)), Settings()).outcome
    assert early.status == "continue" and "too soon" in early.reason


def test_a_plateau_without_a_positive_indicator_says_so():
    outcome = decide(trajectory(settling(2, 200)), Settings(C=1e-6)).outcome
    assert (outcome.status, outcome.chosen) == ("continue", None)
    assert "indicator is not positive" in outcome.reason


def test_a_stop_is_never_taken_back(sample):
    real = {row.position: row.eigenvalues for row in specstop.scan(sample)}
    for spectra in (real, paper_run()):
        run = trajectory(spectra)
        final = decide(run, Settings()).outcome
        for count in range(1, len(spectra) + 1):
            outcome = decide(run.until(count), Settings()).outcome
            assert outcome == final if count > final.known_at else outcome.status != "stop"


@pytest.mark.parametrize(
    ("spectra", "code"),
    [
        ({}, "too_few_checkpoints"),
        (paper_run(range(20, 29)), "too_few_checkpoints"),
        (paper_run(range(1, 16)), "no_heavy_tail"),
        (paper_run(range(30, 60)), "not_reshaped"),
    ],
)
def test_inconclusive_says_why(spectra, code):
    outcome = decide(trajectory(spectra), Settings()).outcome
    assert (outcome.status, outcome.reason_code, outcome.chosen) == ("inconclusive", code, None)


def test_the_papers_rule_takes_the_earliest_peak():
    peak = Settings(rule="peak")
    assert outline(paper_run(), peak)[:2] == ("stop", 25)
    assert outline(paper_run(range(1, 26)), peak)[:2] == ("continue", 25)
    assert outline(paper_run(range(1, 5)), peak)[:2] == ("inconclusive", None)


def test_reach_is_the_distance_to_the_farthest_earlier_shape(rng):
    shapes = np.sort(rng.normal(size=(30, 5)), axis=0) * [
        1,
        -1,
        1,
        1,
        -1,
    ]  # no median changes these
    motion = measure(np.arange(1.0, 31), shapes)
    assert motion.reach[1:] == pytest.approx(
        [np.abs(shapes[:i] - shapes[i]).mean(1).max() for i in range(1, 30)]
    )
    assert motion.recent[29] == pytest.approx(np.abs(shapes[29] - shapes[19]).mean())


def test_signs_of_failure_are_named():
    def signs(spectra, rule="window"):
        run, settings = trajectory(spectra), Settings(rule=rule)
        return set(cautions(run, decide(run, settings), settings))

    assert "growing" in signs(settling(30, 100, growth=1.02)) - signs(
        settling(30, 100, growth=0.98)
    )
    assert "unseen start" in signs(
        {1: spectrum(2.9, 0.1, 128)} | dict.fromkeys(range(2, 40), spectrum(1.7, 0.1, 128))
    ) - signs(settling(2, 200))
    assert "early peak" in signs(paper_run(), "peak") - signs(paper_run(range(1, 30)), "peak")
