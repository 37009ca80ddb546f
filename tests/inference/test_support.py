"""Models with support: 0/1 data against the binomial likelihood, and bounded data against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxel
from jaxel import Status, models
from tests.textbook import chi2_fit, chi2_fit_many

CHI2 = {"calibration": "chi2"}
CRITICAL = stats.chi2.ppf(0.95, 1)
NONE_IN_30 = -np.expm1(-CRITICAL / 60)


def events(k, n=30):
    return (np.arange(n) < k) * 1.0


def binomial_statistic(k, rate, n=30):
    return 2 * (stats.binom.logpmf(k, n, k / n) - stats.binom.logpmf(k, n, rate))


def difference_statistic(first, second, difference):
    def statistic(rate):
        return binomial_statistic(first, rate) + binomial_statistic(second, np.clip(rate + difference, 0, 1))

    ends = max(0, -difference), min(1, 1 - difference)
    inner = optimize.minimize_scalar(statistic, bounds=ends, options={"xatol": 1e-12})
    return min(inner.fun, *map(statistic, ends))


@pytest.mark.parametrize("k", [0, 1, 12, 30])
def test_a_proportion_has_the_binomial_likelihood(k):
    fit = chi2_fit(models.mean(events(k)))
    for end, edge in zip(fit.confint("mean", **CHI2), (0, 1), strict=True):
        assert end == edge if k == 30 * edge else binomial_statistic(k, end) == pytest.approx(CRITICAL)
    for rate in 0, 0.1, 1:
        assert fit.test(rate, **CHI2).statistic == pytest.approx(binomial_statistic(k, rate), abs=1e-10)
    assert fit.test(-1e-9, **CHI2).status == Status.INFEASIBLE
    assert fit.probabilities_under(0.1).sum() == pytest.approx({0: 0.9, 30: 0.1}.get(k, 1))


@pytest.mark.parametrize(("first", "second"), [(0, 2), (2, 0), (0, 1), (0, 0), (0, 30), (7, 30), (5, 9)])
def test_two_proportions_have_the_binomial_likelihood(first, second):
    fit = chi2_fit(models.two_sample(events(first), events(second)))
    test = fit.test({"difference": 0}, **CHI2)
    assert test.statistic == pytest.approx(difference_statistic(first, second, 0), abs=1e-8)
    np.testing.assert_allclose(test.params, [(first + second) / 60, 0], atol=1e-10)
    for end in fit.confint("difference", **CHI2):
        expected = 0 if (first, second, end) == (0, 30, 1) else CRITICAL
        assert difference_statistic(first, second, end) == pytest.approx(expected, abs=1e-6)
    for which, k in ("mean", first), ("mean + difference", second):
        alone = chi2_fit(models.mean(events(k))).confint("mean", **CHI2)
        np.testing.assert_allclose(fit.confint(which, **CHI2), alone, atol=1e-8)
        assert np.isinf(fit.test(f"{which} = 0", **CHI2).statistic) == (k > 0)


def risk_ratio(theta):
    return (theta[0] + theta[1]) / theta[0]


@pytest.mark.parametrize(("first", "second"), [(0, 2), (2, 0), (25, 30), (30, 30), (5, 9)])
def test_a_risk_ratio_has_the_binomial_likelihood(first, second):
    def exact(ratio):
        def statistic(rate):
            return binomial_statistic(first, rate) + binomial_statistic(second, min(ratio * rate, 1))

        highest = 1 / max(ratio, 1)
        inner = optimize.minimize_scalar(statistic, bounds=(0, highest), options={"xatol": 1e-12})
        return min(inner.fun, statistic(highest))

    fit = chi2_fit(models.two_sample(events(first), events(second)))
    test = fit.test(lhs=risk_ratio, rhs=0.8, **CHI2)
    assert (test.statistic, risk_ratio(test.params)) == pytest.approx((exact(0.8), 0.8))
    lower, upper = fit.confint(risk_ratio, **CHI2)
    assert lower == 0 if second == 0 else exact(lower) == pytest.approx(CRITICAL)
    assert upper == np.inf if first == 0 else exact(upper) == pytest.approx(CRITICAL)


def test_a_function_of_the_shares_of_categories_when_one_is_empty():
    fit = chi2_fit(models.mean(np.eye(3)[np.repeat([0, 1], [10, 20])]))
    for share in fit.confint(lambda shares: shares[0] ** 2, **CHI2) ** 0.5:
        assert binomial_statistic(10, share) == pytest.approx(CRITICAL)


def test_a_region_ends_at_its_level_or_at_the_edge_of_the_rates():
    mean, difference = chi2_fit(models.two_sample(events(2), events(0))).region(points=8, **CHI2).T
    other = np.maximum(mean + difference, 0)
    statistics = binomial_statistic(2, mean) + binomial_statistic(0, other)
    on_level = np.isclose(statistics, stats.chi2.ppf(0.95, 2))
    assert on_level.sum() >= 3
    assert (on_level | (abs(mean + difference) < 1e-9)).all()


def test_bounded_data_give_the_far_end_its_probability():
    """Beyond the data, λ is pinned by the end of the support, which gives the ratio in closed form."""
    x = np.array([3.0, 5, 5, 12])
    expected = np.log((100 - 40) / (100 - x)).sum()
    assert models.mean(x, support=(0, 100)).log_ratio(40) == pytest.approx(expected)
    subgroup = models.conditional_mean([*x, -7], [1, 1, 1, 1, 0], support=(0, 100))
    assert subgroup.log_ratio(40) == pytest.approx(expected)
    own = jaxel.Model(lambda theta, row: row["x"] - theta, {"x": x, "unread": x}, 1.0, support={"x": [100]})
    assert own.log_ratio(40) == pytest.approx(expected)
    assert models.mean(x).log_ratio(40) == -np.inf


def test_constant_bounded_data_have_an_interval():
    fit = chi2_fit(models.mean(np.full(30, 0.1 * 3), support=(-1, 100)))
    expected = 0.3 + NONE_IN_30 * np.array([-1.3, 99.7])
    np.testing.assert_allclose(fit.confint("mean", **CHI2), expected, rtol=1e-7)


def test_vector_means_with_an_empty_column_or_no_discordant_pairs():
    fit = chi2_fit(models.mean(np.c_[events(9), events(9), events(0)]))
    alone = chi2_fit(models.mean(events(9))).confint("mean", **CHI2)
    np.testing.assert_allclose(fit.confint(**CHI2), [alone, alone, [0, NONE_IN_30]], atol=1e-8)
    np.testing.assert_allclose(fit.confint([1, -1, 0], **CHI2), [-NONE_IN_30, NONE_IN_30], atol=1e-8)

    categories, shares = np.eye(3)[np.repeat([0, 1], [10, 20])], np.array([0.3, 0.6, 0.1])
    test = chi2_fit(models.mean(categories)).test(shares, **CHI2)
    assert test.df == 2
    assert test.statistic == pytest.approx(stats.power_divergence([10, 20, 0], 30 * shares, lambda_=0)[0])


def test_when_support_is_automatic():
    x = events(0)
    assert models.mean(x).support.binary
    assert models.mean([0, 1], counts=[30, 0]).log_ratio(0.1) == pytest.approx(30 * np.log(0.9))
    assert models.mean(x, support=(0, 1)).support.binary
    assert not models.mean(x, support=(0, 2)).support.binary
    for options in {"support": False}, {"cluster": np.arange(30)}, {"sampling_weights": np.ones(30)}:
        assert models.mean(x, **options).support is None
    assert models.mean(x + 0.5).support is None
    assert models.mean(x).log_ratio(0.1, "et") == -np.inf
    with pytest.raises(ValueError, match="support is for"):
        chi2_fit(models.mean(x, support=(0, 1)), "extended")

    def has_support(x):
        return jnp.array(models.two_sample(x, x).support is not None)

    assert jax.jit(has_support)(x > 0)
    assert not jax.jit(has_support)(x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.mean([1, 101], support=(0, 100)), r"x is 101 at row 1.*support \(0, 100\)"),
        (lambda: models.two_sample([0, 1], [0, -1], support=(0, 1)), "y is -1 at row 1"),
        (lambda: models.mean([[0, 3], [1, 4]], support=[(0, 1), (0, 3)]), r"is 4 at row 1.*\(0, 3\)"),
        (lambda: models.mean([1, 2], support=(0, None)), "two finite ends"),
        (lambda: models.mean([1, 2], support=(3, 0)), "lower end of the support"),
        (lambda: models.mean([0, 1], bounds=(2, 3)), "bounds exclude every value"),
        (lambda: models.mean([1, 2], support=True), "support must be 'auto', False"),
        (lambda: models.mean(np.ones((2, 11)), support=(0, 1)), "at most 10 columns"),
        (lambda: models.mean([0, 1], support=(0, 1), cluster=[1, 2]), "needs independent rows"),
        (lambda: models.mean([0, 1], support=(0, 1)).log_ratio(0.5, "et"), "support is for method='el'"),
        (lambda: chi2_fit(models.mean([0, 1], support=(0, 1)), "gmm"), "support is for method='el'"),
        (lambda: jaxel.Model(jnp.subtract, np.ones((3, 2)), [0, 0], support=[1]), "rows of shape"),
    ],
)
def test_bad_support_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_rounding_is_not_variation():
    for k in 1, 2:
        frame = pd.DataFrame({"event": np.r_[events(0), events(k)], "arm": np.repeat([0, 1], 30)})
        assert chi2_fit(models.regression("event ~ arm", frame)).test({"arm": 0}, **CHI2).statistic == np.inf


def test_the_bootstrap_does_not_trust_resamples_that_cannot_vary():
    upper = chi2_fit(models.mean(events(0))).confint("mean", calibration="bootstrap")[1]
    assert upper == pytest.approx(NONE_IN_30, rel=0.15)


def test_the_bootstrap_of_two_proportions_is_that_of_two_binomials():
    fit = chi2_fit(models.two_sample(events(2), events(5)))
    found = fit.test({"difference": 0}, calibration="bootstrap", resamples=999).p_value
    counts = np.arange(12)
    statistics = np.array([[difference_statistic(a, b, 0.1) for b in counts] for a in counts])
    chances = np.outer(stats.binom.pmf(counts, 30, 2 / 30), stats.binom.pmf(counts, 30, 5 / 30))
    assert found == pytest.approx(chances[statistics >= difference_statistic(2, 5, 0)].sum(), abs=0.06)


def test_traced_and_batched_fits(x64):
    def upper(x):
        return chi2_fit(models.two_sample(x[:30], x[30:])).confint("difference", **CHI2)[1]

    cells = [(0, 0), (2, 0), (0, 2), (4, 9)]
    samples = np.array([np.r_[events(a), events(b)] for a, b in cells])
    for cell, end in zip(cells, jax.jit(jax.vmap(upper))(samples > 0), strict=True):
        assert difference_statistic(*cell, float(end)) == pytest.approx(CRITICAL, abs=1e-6)


def test_fit_many_sees_that_its_data_are_binary():
    samples = np.array([events(k) for k in (0, 3, 30)])
    statistics = chi2_fit_many(models.mean, samples).test(0.1, **CHI2).statistic
    np.testing.assert_allclose(statistics, binomial_statistic(np.array([0, 3, 30]), 0.1), atol=1e-9)
    assert np.isinf(chi2_fit_many(models.mean, 2 * samples).test(0.1, **CHI2).statistic[0])


def test_the_derivative_of_an_end_in_the_support(x64):
    def upper(highest):
        return chi2_fit(models.mean(np.zeros(30), support=(0, highest))).confint("mean", **CHI2)[1]

    np.testing.assert_allclose(
        jax.jit(jax.value_and_grad(upper))(5.0), [5 * NONE_IN_30, NONE_IN_30], rtol=1e-6
    )


@pytest.mark.parametrize("k", [0, 3])
def test_a_flat_prior_gives_the_beta_posterior(k):
    exact = stats.beta(k + 1, 31 - k)
    found = jaxel.bayes.quadrature(models.mean(events(k))).interval()
    np.testing.assert_allclose(found, exact.interval(0.95), rtol=1e-4)


def test_draws_with_no_events_follow_the_beta_posterior():
    draws = np.ravel(jaxel.sample(models.mean(events(0))).draws)
    assert stats.kstest(draws, stats.beta(1, 31).cdf).statistic < 0.04


def test_draws_of_two_proportions_follow_two_beta_posteriors():
    draws = np.reshape(jaxel.sample(models.two_sample(events(2), events(0))).draws, (-1, 2))
    for rates, k in (draws[:, 0], 2), (draws.sum(1), 0):
        assert stats.kstest(rates, stats.beta(k + 1, 31 - k).cdf).statistic < 0.04
