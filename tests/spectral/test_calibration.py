import numpy as np
import pytest

import specstop


@pytest.mark.parametrize("n", [100, 300])
def test_the_statistic_meets_stephens_critical_values(n):
    (cell,) = specstop.calibrate_c(alpha=2.5, n_tail=n, trials=20_000).cells
    modified = (cell.samples / np.sqrt(n) - 0.2 / n) * (np.sqrt(n) + 0.26 + 0.5 / np.sqrt(n))
    assert np.quantile(modified, [0.9, 0.95, 0.99]) == pytest.approx(
        [0.990, 1.094, 1.308], abs=0.03
    )


@pytest.mark.parametrize("seed", [0, 1])
def test_the_defaults_give_the_papers_constant(seed):
    found = specstop.calibrate_c(seed=seed)
    assert (found.C, len(found.cells)) == (2.0, 12)


def test_a_quantile_is_not_rounded_and_a_seed_repeats():
    first, again, other = (
        specstop.calibrate_c(trials=500, quantile=0.95, seed=seed).C for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first == pytest.approx(1.08, abs=0.03)
