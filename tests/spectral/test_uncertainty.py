import numpy as np
import powerlaw
import pytest
from scipy import integrate, optimize

import specstop
from experiments.coverage import above_uniform, coverage
from specstop.spectral.bootstrap import blocks, replicate, summary
from specstop.spectral.spectrum import solve
from specstop.spectral.tail import fit_tail, search, tail_logs
from specstop.spectral.truncated import compare_with_truncated
from specstop.spectral.wide import solve_wide
from tests.support.planted import pareto


def clauset(shared, name):
    values = np.sort(np.loadtxt(shared / f"data/clauset/{name}.txt"))
    return values, fit_tail(values)


def bootstrapped(values, count):
    fit = fit_tail(values)
    drawn = [replicate(block)[1] for block in blocks(0, values, fit, (False, 10, 0), count)]
    return summary(np.concatenate(drawn), fit, 0)


def test_the_bootstrap_of_the_blackouts_is_the_reference(shared):
    found = bootstrapped(clauset(shared, "blackouts")[0], 1500)
    assert found.p == pytest.approx(0.8, abs=0.06) and found.alpha == pytest.approx(
        (1.7, 2.67), abs=0.15
    )


def test_p_is_uniform_for_true_power_laws_and_small_for_others(rng):
    found = [bootstrapped(pareto(2.5, 150, rng), 60) for _ in range(40)]
    assert np.mean([each.p for each in found]) == pytest.approx(0.5, abs=0.15)
    assert sum(each.alpha[0] < 2.5 < each.alpha[1] for each in found) >= 35
    assert bootstrapped(np.sort(rng.uniform(1, 2, 400)), 100).p < 0.1


def test_many_samples_at_once_are_each_searched_alone(rng):
    samples = np.sort(rng.choice(pareto(2, 80, rng), (20, 80)))
    for sample, found in zip(samples, search(samples, 10), strict=True):
        tried = [fit_tail(sample, x_min) for x_min in np.unique(sample)]
        best = min(filter(None, tried), key=lambda fit: fit.ks)
        assert found == pytest.approx([best.x_min, best.alpha, best.ks])


def test_the_bootstrap_follows_its_seed_and_not_the_workers(planted):
    def found(**options):
        return specstop.fit(planted, at=30, bootstrap=700, **options)[0].fit.bootstrap

    assert found(jobs=1) == found(jobs=3) != found(seed=1)
    assert found(x_min=0.2).x_min == (0.2, 0.2)


@pytest.mark.parametrize(
    ("name", "ratio", "p"),
    [("blackouts", -0.382, 0.38), ("flares", -4.52, 0.003), ("surnames", -1.36, 0.1)],
)
def test_the_cut_off_against_published_data(name, ratio, p, shared):
    values, fit = clauset(shared, name)
    found = compare_with_truncated(tail_logs(values, fit.x_min))
    assert (found.R, found.p) == pytest.approx((ratio, p), abs=0.006)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_the_cut_off_against_powerlaw(rate, rng):
    values = pareto(1.8, 1500, rng)
    values = values[rng.random(len(values)) < np.exp(-rate * values)]
    theirs = powerlaw.Fit(values, xmin=1, verbose=0).distribution_compare(
        "power_law", "truncated_power_law", nested=True
    )
    found = compare_with_truncated(np.log(values))
    assert (found.R, found.p) == pytest.approx(theirs, abs=0.02)


@pytest.mark.parametrize("shape", [0.3, 0.7, 3.0])
def test_the_cut_off_against_direct_maximisation_on_light_tails(shape, rng):
    x = np.sort(1 + rng.gamma(shape, size=200))

    def cost(checkpoint):
        total = integrate.quad(
            lambda t: t ** -checkpoint[0] * np.exp(-checkpoint[1] * t), 1, np.inf
        )[0]
        return (checkpoint[0] * np.log(x) + checkpoint[1] * x + np.log(total)).sum()

    best = optimize.minimize(cost, [1, 1], bounds=[(0, 50), (1e-6, 50)], method="Nelder-Mead").fun
    alpha = 1 + 1 / np.log(x).mean()
    expected = (np.log(alpha - 1) - alpha * np.log(x)).sum() + best
    assert pytest.approx(expected, abs=0.01) == compare_with_truncated(np.log(x)).R


def test_the_solver_for_wide_matrices_agrees_with_numpy(rng, monkeypatch):
    monkeypatch.setattr("specstop.spectral.wide.WIDE", 100)
    w = rng.standard_t(3, (300, 300))
    if solve_wide(gram := w.T @ w) is None:
        pytest.skip("this NumPy's BLAS has no two-stage solver")
    expected = np.linalg.eigvalsh(gram)
    assert solve([gram])[0] == pytest.approx(expected, abs=1e-13 * expected[-1])


def test_the_interval_holds_a_planted_alpha_where_the_standard_error_does_not():
    plain, ours = coverage(above_uniform, 256, 300)
    assert plain < 0.92 and ours >= 0.95


def test_the_interval_reaches_a_second_tail_that_fits_as_well():
    def quantiles(alpha, count):
        return (1 - (np.arange(count) + 0.5) / count) ** (-1 / (alpha - 1))

    body = quantiles(2, 128)[:112]
    values = np.r_[body, body[-1] * quantiles(7, 16)]
    fit = specstop.fit_matrix(np.diag(values**0.5), bootstrap=200)
    low, high = fit.alpha_interval
    assert low < 2.5 and high > 6 and low <= np.mean(fit.bootstrap.alpha) <= high
    fixed = specstop.fit_matrix(np.diag(values**0.5), x_min=1)
    assert np.ptp(fixed.alpha_interval) == pytest.approx(2 * 1.96 * fixed.alpha_se)
