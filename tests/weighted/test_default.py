"""`candidates="auto"`, against exact posteriors and by its coverage."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxel
from jaxel import Status
from jaxel.families import (
    Cauchy,
    Exponential,
    FromDensity,
    FromDistribution,
    GeneralizedLaplace,
    Laplace,
    Normal,
)

X = np.random.default_rng(0).normal(size=8)
ENDS = [0.025, 0.975]


def assert_posterior(result, grid, log_density, entry=0, tolerance=0.02):
    """The mean, sd and interval are those on an even grid, to within `tolerance` standard deviations."""
    weights = special.softmax(log_density)
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    ends = np.quantile(grid, ENDS, weights=weights, method="inverted_cdf")
    found = np.c_[np.ravel(result.estimate), np.ravel(result.sd), np.reshape(result.interval(), (-1, 2))]
    np.testing.assert_allclose(found[entry], [mean, sd, *ends], atol=tolerance * sd)


def cell_log_likelihood(law, x, width=1):
    values, counts = np.unique(x, return_counts=True)
    return counts @ np.log(law.cdf(values[:, None] + width / 2) - law.cdf(values[:, None] - width / 2))


@pytest.mark.parametrize(("unit", "scale"), [(1, 1), (1e150, 1), (1e-150, 1), (1, 1e9), (1, 1e-9)])
def test_a_normal_mean_in_any_unit(unit, scale):
    result = jaxel.weighted_estimate(X * unit, Normal(scale * unit))
    standardised = (result.interval() / unit - X.mean()) * 8**0.5 / scale
    np.testing.assert_allclose(standardised, stats.norm.ppf(ENDS), atol=0.01)


def test_an_exponential_rate_has_the_exact_interval():
    result = jaxel.weighted_estimate(abs(X[:3]), Exponential())
    np.testing.assert_allclose(result.interval(), stats.gamma.ppf(ENDS, 3) / abs(X[:3]).sum(), rtol=0.01)


def test_a_cauchy_location_has_pitmans_posterior_and_covers():
    x, grid = np.array([-7, -6.5, 0.2, 9, 9.4]), np.linspace(-100, 100, 40_001)
    result = jaxel.weighted_estimate(x, Cauchy(1.0))
    assert_posterior(result, grid, stats.cauchy.logpdf(x[:, None], grid).sum(0))
    distant = jaxel.weighted_estimate(np.r_[X[:4], 1e9 - X[:4]], Cauchy(1.0))
    np.testing.assert_allclose(distant.weights[distant.candidates > 5e8].sum(), 0.5, atol=0.01)
    samples = np.random.default_rng(0).standard_cauchy((600, 5))
    lower, upper = np.transpose([jaxel.weighted_estimate(x, Cauchy(1.0)).interval() for x in samples])
    assert 0.925 < ((lower < 0) & (upper > 0)).mean() < 0.975


def test_counts_have_jeffreys_posterior_and_tied_candidates_count_once():
    family = FromDistribution(dist.Poisson, 1.0, positive=True)
    x = np.random.default_rng(0).poisson(2.3, 200)
    for counts in x, np.arange(200) == 0:
        expected = stats.gamma.ppf(ENDS, counts.sum() + 0.5) / 200
        np.testing.assert_allclose(jaxel.weighted_estimate(counts, family).interval(), expected, rtol=0.01)
    np.testing.assert_allclose(
        jaxel.weighted_estimate(0 * x, family).interval()[1], np.log(40) / 200, rtol=0.02
    )

    with pytest.warns(jaxel.CollapseWarning, match="1.0 distinct candidates"):
        published = jaxel.weighted_estimate(np.repeat([1, 2, 3], [10, 50, 30]), Normal(1.0), "single")
    assert published.estimate == pytest.approx(2)
    assert np.isnan(published.interval()).all()
    for x in np.array([1.0, 2, 1, 2]), jnp.array([1.0, 2, 1, 2]):
        assert jax.jit(lambda x: jaxel.weighted_estimate(x, Normal(1.0), "single").ess)(x) == pytest.approx(2)


@pytest.mark.parametrize("step", [1, 5, 0.1])
@pytest.mark.parametrize(
    ("family", "law"),
    [(Laplace, stats.laplace), (lambda scale: GeneralizedLaplace(1, cov=2 * scale**2), stats.laplace)],
    ids=["Laplace", "generalized"],
)
def test_rounded_values_are_scored_by_their_cells(family, law, step):
    x, grid = np.random.default_rng(0).laplace(2.3, size=200).round(), np.linspace(1.5, 3, 3000)
    result = jaxel.weighted_estimate(x * step, family(step))
    assert_posterior(result, grid * step, cell_log_likelihood(law(grid), x))
    assert f"rounded to steps of {step}." in str(result)


def test_a_scale_does_not_shrink_onto_ties():
    x = np.repeat([1, 2, 3, 4, 9], [3, 30, 12, 2, 1])
    grid = jaxel.product_grid(np.linspace(1.7, 2.7, 300), np.geomspace(0.03, 1, 300))
    result = jaxel.weighted_estimate(x, Cauchy())
    for entry in 0, 1:
        assert_posterior(result, grid[:, entry], cell_log_likelihood(stats.cauchy(*grid.T), x), entry, 0.25)


def test_a_logistic_slope():
    def log_density(row, slope):
        return row[1] * slope * row[0] - jnp.logaddexp(0, slope * row[0])

    rng, grid = np.random.default_rng(0), np.linspace(-1, 3, 4000)
    z = rng.normal(size=200)
    y = rng.random(200) < special.expit(0.9 * z)
    chances = special.expit(z[:, None] * grid)
    jeffreys = np.log(z**2 @ (chances * (1 - chances))) / 2
    expected = stats.bernoulli.logpmf(y[:, None], chances).sum(0) + jeffreys
    assert_posterior(jaxel.weighted_estimate(np.c_[z, y], FromDensity(log_density)), grid, expected)


def test_degrees_of_freedom_whose_likelihood_levels_off():
    family = FromDistribution(lambda df: dist.StudentT(df), 5.0, positive=True)
    x = np.random.default_rng(0).standard_t(4, 500)
    grid = np.linspace(2, 60, 6000)
    terms = stats.t.logpdf(x[:, None], grid)
    information = (np.gradient(terms, grid, axis=1) ** 2).sum(0)
    assert_posterior(jaxel.weighted_estimate(x, family), grid, terms.sum(0) + np.log(information) / 2)
    lower, upper = jaxel.weighted_estimate(stats.norm.ppf(np.arange(1, 501) / 501), family).interval()
    assert 10 < lower < 100 < upper


def test_a_parameter_that_the_data_do_not_determine_is_refused():
    with pytest.raises(ValueError, match="do not determine it"):
        jaxel.weighted_estimate([1.0], GeneralizedLaplace(0.2))


def test_a_shape_beyond_the_grid():
    x, family = 10 * GeneralizedLaplace(1).sample(0, 48), GeneralizedLaplace()
    for refused in lambda: jaxel.weighted_estimate(x, family, "single"), lambda: family.mle(x):
        with pytest.raises(ValueError, match="end of the grid"):
            refused()
    # So large a shape is nearly a normal variance.
    lower, upper = jaxel.weighted_estimate(x, family).interval()[1]
    np.testing.assert_allclose([lower, upper], 48 * x.var() / stats.chi2.isf(ENDS, 47), rtol=0.1)


def test_a_float32_batch_of_rounded_exact_and_faulty_samples():
    x = np.random.default_rng(0).laplace(2.3, size=24)
    batch = jnp.array([x.round(), x, np.r_[np.nan, x[1:]]])
    result = jax.jit(jax.vmap(lambda x: jaxel.weighted_estimate(x, Laplace(1.0))))(batch)
    assert result.estimate.dtype == jnp.float32
    assert result.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.NON_FINITE]
    assert result.rounding[:2].tolist() == [1, 0]
    grid = np.linspace(0, 5, 5000)
    heights = cell_log_likelihood(stats.laplace(grid), x.round()), -abs(x[:, None] - grid).sum(0)
    np.testing.assert_allclose(result.estimate[:2], special.softmax(heights, 1) @ grid, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (Normal(1.0), np.full(8, 1 / 8)),
        (
            FromDistribution(lambda top: dist.Uniform(0.0, top), 1.0, positive=True),
            8 / 7 * (abs(X) == abs(X).max()),
        ),
    ],
    ids=["normal", "uniform"],
)
def test_the_gradient_is_the_posterior_means(family, expected, x64):
    gradient = jax.jit(jax.grad(lambda x: jaxel.weighted_estimate(x, family).estimate))(abs(X))
    np.testing.assert_allclose(gradient, expected, atol=2e-3)
