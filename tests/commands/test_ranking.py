from dataclasses import replace
from math import log

import pytest

from specstop.spectral.ranking import Score, score
from specstop.spectral.tail import fit_tail
from tests.support.planted import spectrum


def test_the_score_is_over_the_later_half():
    base = fit_tail(spectrum(2.5, 0.1))
    later = [(2, 1, True), (4, 1, False), (4, 0.5, True)]
    fits = [replace(base, alpha=a, x_min=x, heavy_tailed=heavy) for a, x, heavy in later]
    found = score([base, None, base, base, *fits, None])
    assert (found.heavy_share, found.unsteadiness) == (0.5, pytest.approx(log(2)))


def test_shares_tie_within_a_tenth_and_then_steadiness_decides():
    ranked = [Score(0.96, 9), Score(0.86, 0.1), Score(0.94, 0.2), Score(0.9, None), Score(0.2, 0)]
    worst_first = ranked[::-1]
    assert sorted(worst_first, key=lambda found: found.order) == ranked
