"""Moments that jump."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import jaxel
from jaxel import models
from tests.oracles import CRITICAL, el_statistic
from tests.textbook import chi2_fit

RNG = np.random.default_rng(4)
X = 1e6 + 1e3 * RNG.normal(size=380)


def exact_interval(x, level, counts=1):
    """From the binomial likelihood ratio at each observation."""
    x = np.sort(np.repeat(x, counts))
    n, k = len(x), np.searchsorted(x, x, "right")
    statistic = 2 * (special.xlogy(k, k / (n * level)) + special.xlogy(n - k, (n - k) / (n * (1 - level))))
    inside = np.flatnonzero((statistic <= CRITICAL) & (k < n))
    return [x[inside[0]], x[inside[-1] + 1]]


def median(theta, x):
    return (x <= theta) - 0.5


@pytest.mark.parametrize("level", [0.03, 0.5, 0.9])
@pytest.mark.parametrize(
    "x", [X[:47], RNG.poisson(30, 47) - 28.0, 1e-9 * RNG.lognormal(size=47)], ids=["far", "tied", "tiny"]
)
def test_a_quantiles_ends_are_observations(x, level):
    fit = chi2_fit(models.quantile(x, level))
    assert fit.params[0] == np.quantile(x, level, method="inverted_cdf")
    assert fit.confint("quantile").tolist() == exact_interval(x, level)
    assert 0 < fit.std_errors[0] < np.ptp(x)


@pytest.mark.parametrize("init", [0.0, 1e6, -1e9])
def test_a_users_own_step_is_detected_from_any_start(init):
    fit = chi2_fit(jaxel.Model(median, X, init))
    assert np.sort(X)[189] <= fit.params[0] < np.sort(X)[190]
    np.testing.assert_allclose(fit.std_errors, 1e3 * np.sqrt(np.pi / 2 / 380), rtol=0.3)
    assert fit.confint()[0].tolist() == exact_interval(X, 0.5)


def test_a_users_own_step_under_vmap_and_its_derivative(x64):
    def analyse(x):
        fit = chi2_fit(jaxel.Model(median, x, 0.0))
        return fit.confint()[0], fit.params[0]

    samples = X[:300].reshape(6, 50)
    (ends, _), (_, slopes) = jax.jit(lambda x: jax.jvp(jax.vmap(analyse), (x,), (x,)))(samples)
    assert ends.tolist() == [exact_interval(x, 0.5) for x in samples]
    assert np.isnan(slopes).all()  # Autodiff would say 0.


def test_a_jump_beside_a_slope_is_detected_and_a_kink_is_not():
    x = (X - 1e6) / 1e3

    def trimmed(theta, x):
        return jnp.where(abs(x - theta) < 1, x - theta, 0)

    def huber(theta, x):
        return jnp.where(abs(x - theta) < 1, x - theta, jnp.sign(x - theta))

    # The slope of E ψ is P(|x| < 1) - 2 φ(1). Autodiff misses the second term, and gives 0.04.
    slope = 2 * stats.norm.cdf(1) - 1 - 2 * stats.norm.pdf(1)
    np.testing.assert_allclose(
        chi2_fit(jaxel.Model(trimmed, x, 0.1)).std_errors, (380 * slope) ** -0.5, rtol=0.4
    )

    fit = chi2_fit(jaxel.Model(huber, x, 0.1))
    root = optimize.brentq(lambda theta: np.clip(x - theta, -1, 1).sum(), -1, 1, xtol=1e-14)
    error = np.linalg.norm(np.clip(x - root, -1, 1)) / (abs(x - root) < 1).sum()
    np.testing.assert_allclose([fit.params[0], fit.std_errors[0]], [root, error], rtol=1e-8)


def test_a_users_own_quantile_regression():
    z = RNG.uniform(2000, 2020, 380)
    x = np.c_[np.ones(380), z]
    y = 500 + 3 * z + 10 * RNG.normal(size=380)
    fit = chi2_fit(
        jaxel.Model(lambda beta, row: ((row[1] <= row[0] @ beta) - 0.75) * row[0], (x, y), [0.0, 0.0])
    )
    theirs = sm.QuantReg(y, x).fit(0.75, max_iter=10_000)
    np.testing.assert_allclose((fit.params - theirs.params) / theirs.bse, 0, atol=0.4)
    np.testing.assert_allclose(fit.std_errors, theirs.bse, rtol=0.35)

    def profile(slope):
        """Exactly: the statistic changes only where the intercept passes a residual."""
        residuals = y - slope * z
        return jaxel.solve(
            ((residuals <= np.sort(residuals)[250:320, None]) - 0.75)[..., None] * x
        ).statistic.min()

    for end, outwards in zip(fit.confint("theta[1]"), [-1, 1], strict=True):
        assert (
            profile(end - outwards * 1e-3 * theirs.bse[1])
            <= CRITICAL
            < profile(end + outwards * 0.05 * theirs.bse[1])
        )
    np.testing.assert_allclose(fit.test({"theta[1]": 3.1}).statistic, profile(3.1), atol=1e-6)


def test_a_smoothed_quantile():
    x = (X[:47] - 1e6) / 1e3

    def moments(theta):
        u = np.clip((theta - x) / 0.3, -1, 1)
        return 0.5 + 0.75 * u - 0.25 * u**3 - 0.25

    fit = chi2_fit(models.quantile(x, 0.25, bandwidth=0.3))
    np.testing.assert_allclose(moments(fit.params[0]).mean(), 0, atol=1e-6)
    np.testing.assert_allclose(
        [el_statistic(moments(end)) for end in fit.confint("quantile")], CRITICAL, rtol=1e-6
    )


def test_a_heap_of_ties_never_gives_a_zero_standard_error():
    ratings = np.repeat([1.0, 2, 3, 4, 5], [2, 5, 30, 7, 3])
    fit = chi2_fit(models.quantile(ratings))
    assert (fit.params[0], *fit.confint("quantile")) == (3, 3, 3)
    assert fit.std_errors[0] > 0.01
    with pytest.raises(ValueError, match="too many ties"):
        chi2_fit(models.quantile(np.minimum(ratings, 3)))
