import tracemalloc
import warnings

import numpy as np
import powerlaw
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import specstop
from specstop.errors import MatrixError
from specstop.spectral.indicator import indicator
from specstop.spectral.lognormal import compare_with_lognormal
from specstop.spectral.spectrum import eigenvalues, eigenvalues_on
from specstop.spectral.tail import fit_tail, tail_logs, why_no_fit
from tests.support.planted import pareto, rotation, spectrum, squared_singular_values, with_spectrum


def ks_by_scipy(values, x_min):
    tail = values[values >= x_min]
    shape = len(tail) / np.log(tail / x_min).sum()
    return stats.kstest(tail, stats.pareto(shape, scale=x_min).cdf, method="asymp").statistic


@pytest.mark.parametrize("shape", [(40, 40), (30, 70), (70, 30)])
def test_eigenvalues_are_the_squared_singular_values(shape, rng):
    weight = rng.normal(size=shape)
    assert eigenvalues(weight) == pytest.approx(squared_singular_values(weight), abs=1e-10)
    assert eigenvalues_on("cpu", weight) == pytest.approx(
        squared_singular_values(weight), abs=1e-10
    )


@pytest.mark.parametrize("alpha", [1.8, 2.5, 4.0])
def test_fit_recovers_a_planted_exponent(alpha, rng):
    fit = fit_tail(pareto(alpha, 5000, rng), x_min=1.0)
    assert fit.alpha == pytest.approx(alpha, abs=4 * fit.alpha_se)
    assert fit.heavy_tailed


def test_the_free_fit_finds_a_planted_threshold():
    fit = specstop.fit_matrix(with_spectrum(spectrum(2.5, 0.1)))
    assert fit.x_min == pytest.approx(0.1, rel=0.15)
    assert fit.alpha == pytest.approx(2.5, abs=2 * fit.alpha_se)


def test_an_exponential_tail_is_not_heavy(rng):
    fit = fit_tail(np.sort(1 + rng.exponential(2.0, 2000)), x_min=1.0)
    assert fit.exp_rate == pytest.approx(0.5, rel=0.1)
    assert fit.R < 0 and not fit.heavy_tailed


@pytest.mark.parametrize(
    ("name", "x_min", "alpha", "n_tail", "exponential", "lognormal"),
    [  # Clauset, Shalizi and Newman (2009); see docs/method.md for the two departures
        ("blackouts", 230_000, 2.3, 59, 1.43, -0.412),
        ("flares", 323, 1.79, 1711, 13.7, -0.803),
        ("quakes", 794, 1.64, 11_697, 11.6, -7.14),
        ("surnames", 111_920, 2.5, 239, 2.89, -0.836),
        ("cities", 52_648, 2.37, 576, 3.65, -0.090),
    ],
)
def test_the_published_fits(shared, name, x_min, alpha, n_tail, exponential, lognormal):
    values = np.sort(np.loadtxt(shared / "data" / "clauset" / f"{name}.txt"))
    fit = fit_tail(values)
    against = compare_with_lognormal(tail_logs(values, fit.x_min))
    assert (fit.x_min, fit.n_tail) == (pytest.approx(x_min, rel=1e-3), n_tail)
    assert fit.alpha == pytest.approx(alpha, abs=0.03)
    for test, z in ((fit, exponential), (against, lognormal)):
        assert np.sign(test.R) * stats.norm.isf(test.p / 2) == pytest.approx(z, rel=0.025, abs=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_a_fixed_fit_agrees_with_powerlaw_and_scipy(seed):
    values = np.sort(np.random.default_rng(seed).lognormal(size=300))
    x_min = values[150]
    fit = fit_tail(values, x_min)
    with warnings.catch_warnings(action="ignore"):
        oracle = powerlaw.Fit(values, xmin=x_min, parameter_ranges={"alpha": [1, None]}, verbose=0)
        R, p = oracle.distribution_compare("power_law", "exponential")
    assert fit.alpha == pytest.approx(oracle.power_law.alpha, rel=1e-4)
    assert (fit.R, fit.p) == pytest.approx((R, p), abs=0.02)
    assert fit.ks == pytest.approx(ks_by_scipy(values, x_min))


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 12]))
def test_the_search_equals_trying_every_candidate(seed, decimals):
    values = np.sort(np.random.default_rng(seed).lognormal(size=45).round(decimals))
    candidates = [x for x in np.unique(values) if x > 0 and (values >= x).sum() >= 10]
    assert fit_tail(values).x_min == min(candidates, key=lambda x: ks_by_scipy(values, x))


def test_the_search_needs_linear_memory(rng):
    values = pareto(2.5, 20_000, rng)
    tracemalloc.start()
    fit_tail(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * values.nbytes  # all the distances at once would take 20,000 times


def test_the_lognormal_is_at_its_maximum(rng):
    values = np.sort(rng.lognormal(size=400))[200:]
    logs = tail_logs(values, values[0])

    def minus_likelihood(checkpoint):
        law = stats.norm(checkpoint[0], np.exp(checkpoint[1]))
        return -(law.logpdf(logs) - law.logsf(0)).sum()

    best = optimize.minimize(minus_likelihood, [0, 0], method="Nelder-Mead").fun
    expected = stats.expon(scale=logs.mean()).logpdf(logs).sum() + best
    assert pytest.approx(expected, abs=1e-4) == compare_with_lognormal(logs).R


def test_the_lognormal_at_its_limit_is_the_power_law(rng):
    found = compare_with_lognormal(np.sort(rng.gamma(0.3, size=200)))
    assert (found.R, found.p) == (0, 1)


def test_the_indicator_is_the_threshold_less_the_distance(rng):
    values = pareto(2.5, 100, rng)
    assert indicator(values, 1.0, 2.0, 10).value == pytest.approx(0.2 - ks_by_scipy(values, 1.0))
    assert indicator(values, values[-9], 2.0, 10) is None


@given(st.integers(0, 10**6), st.floats(1e-3, 1e3))
def test_scaling_transposing_and_rotating_change_no_alpha(seed, scale):
    weight = np.random.default_rng(seed).standard_t(3, size=(48, 32))
    alpha = specstop.fit_matrix(weight).alpha
    for other in (scale * weight, weight.T, rotation(48, seed) @ weight @ rotation(32, seed)):
        assert specstop.fit_matrix(other).alpha == pytest.approx(alpha, rel=1e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_degenerate_matrices_have_no_fit_and_say_why(dtype):
    low_rank = rotation(64)[:, :4] @ rotation(64, 1)[:4]
    for weight, why in (
        (np.zeros((64, 64)), "zero"),
        (rotation(64), "equal"),
        (low_rank, "rank 4"),
    ):
        assert specstop.fit_matrix(weight.astype(dtype)) is None
        assert why in why_no_fit(eigenvalues(weight.astype(dtype).astype(float)), None, 10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "weight", [np.ones(5), np.full((9, 9), np.nan), np.full((9, 9), 1e200), "text", np.eye(3) * 1j]
)
def test_what_is_no_finite_matrix_is_refused(weight):
    with pytest.raises(MatrixError):
        specstop.fit_matrix(weight)
