"""Posteriors and Bayes factors of a quantile, on data with ties."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxel
from jaxel import bayes, models

LIKERT = stats.rv_discrete(values=([1, 2, 3, 4, 5], [0.1, 0.15, 0.3, 0.3, 0.15]))
COUNTS = np.random.default_rng(0).poisson(4, 40).astype(float)


def ratios_at(values, x, level):
    """R at each value: the binomial ratio for the nearer of F(θ−) ≤ level ≤ F(θ)."""
    n = len(x)
    below = np.clip(n * level, (x < values[:, None]).sum(1), (x <= values[:, None]).sum(1))
    return np.exp(-special.rel_entr(below, n * level) - special.rel_entr(n - below, n * (1 - level)))


def test_each_value_has_its_likelihood_and_the_prior_mass_of_its_cell():
    rng, prior, values = np.random.default_rng(1), dist.Normal(3.0, 2.0), np.arange(1.0, 6.0)
    x, y = LIKERT.rvs(size=(2, 30), random_state=rng)
    cells = np.diff(stats.norm(3, 2).cdf(np.arange(0.5, 6)))
    of_x, of_y = ratios_at(values, x, 0.3), ratios_at(values, y, 0.3)
    posterior = bayes.quantile_posterior(values, 0.3, prior, counts=np.bincount(x)[1:])
    np.testing.assert_allclose(posterior.masses, of_x * cells / (of_x @ cells))
    np.testing.assert_allclose(
        [bayes.quantile_bayes_factor(x, null=null, prior=prior, level=0.3) for null in values],
        of_x @ cells / of_x,
    )
    np.testing.assert_allclose(
        bayes.quantile_bayes_factor(x, y, prior=prior, level=0.3),
        (of_x @ cells) * (of_y @ cells) / (of_x * of_y @ cells),
    )


@pytest.mark.parametrize("population", [stats.poisson(4), stats.poisson(0.5), LIKERT])
@pytest.mark.parametrize("n", [30, 1000])
def test_intervals_cover_and_bayes_factors_spare_a_true_null(population, n):
    rng, median, prior = np.random.default_rng(2), population.median(), dist.Normal(3.0, 3.0)
    samples = population.rvs(size=(40, 2, n), random_state=rng)
    ends = np.array([bayes.quantile_posterior(x).interval() for x, _ in samples])
    assert ((ends[:, 0] <= median) & (median <= ends[:, 1])).mean() >= 0.925
    for x, y in samples[:8]:
        assert bayes.quantile_bayes_factor(x, null=median, prior=prior) < 3
        assert bayes.quantile_bayes_factor(x, y, prior=prior) < 3
    if n == 1000:
        assert bayes.quantile_bayes_factor(x, null=median + 2, prior=prior) > 100
        assert bayes.quantile_bayes_factor(x, y + 2, prior=prior) > 10


def test_a_median_at_the_end_of_the_prior_is_in_its_interval():
    x, prior = np.repeat([0.0, 1, 2], [28, 9, 3]), dist.Exponential(1.0)
    assert bayes.quantile_posterior(x, prior=prior).interval()[0] == 0
    assert jaxel.sample(models.quantile(x), prior).interval()[0, 0] == 0


def test_a_repeated_value_in_continuous_data_gets_no_cell():
    x = np.random.default_rng(3).normal(size=100)
    np.testing.assert_array_equal(bayes.quantile_posterior(np.r_[x, x[:3]]).edges, np.sort(x))


@pytest.mark.parametrize("traced", [False, True])
def test_sampling_agrees_with_the_exact_posterior(traced, x64):
    def analyse(x):
        posterior = jaxel.sample(models.quantile(x), dist.Exponential(1.0))
        return posterior.draws, posterior.log_marginal_likelihood

    draws, evidence = (jax.jit(analyse) if traced else analyse)(COUNTS)
    exact = bayes.quantile_posterior(COUNTS, prior=dist.Exponential(1.0))
    assert stats.kstest(draws.ravel(), exact.cdf).statistic < 0.05
    np.testing.assert_allclose(evidence, exact.log_marginal_likelihood, atol=0.05)


def test_the_log_posterior_is_constant_on_a_cell():
    function = jaxel.log_posterior(models.quantile(COUNTS))
    expected = np.log(ratios_at(np.array([3.0, 3.0, 5.0]), COUNTS, 0.5))
    np.testing.assert_allclose([function(theta) for theta in (2.6, 3.4, 5.0)], expected, atol=1e-9)


def test_two_levels_may_share_a_value():
    x = np.repeat([1.0, 2, 3], [20, 160, 20])
    posterior = jaxel.sample(models.quantile(x, [0.25, 0.75]))
    np.testing.assert_allclose(posterior.interval(), [[1.525, 2.475]] * 2, atol=0.03)


def test_a_smoothed_quantile_by_quadrature():
    posterior = bayes.quadrature(models.quantile(np.tile(COUNTS, 25), bandwidth="auto"))
    np.testing.assert_allclose(posterior.interval(), np.median(COUNTS) + np.array([-0.5, 0.5]), atol=0.1)
