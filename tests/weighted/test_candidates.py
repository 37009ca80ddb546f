import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

import jaxel
from jaxel import families
from jaxel.families import Cauchy, Normal

X = np.random.default_rng(0).normal(3, 2, 50)


def replicate(family, samples, *arguments, **options):
    def one(sample):
        result = jaxel.weighted_estimate(sample[0], family, *arguments, key=sample[1], **options)
        return result.estimate, result.sd, result.ess, result.interval()

    return jax.device_get(jax.jit(lambda *both: jax.lax.map(one, both))(samples, jnp.arange(len(samples))))


def coverage(intervals, truth=0):
    return ((intervals[..., 0] <= truth) & (truth <= intervals[..., 1])).mean(0)


@pytest.mark.parametrize("candidates", ["auto", "leave_one_out", "bootstrap"])
@pytest.mark.parametrize(
    ("family", "law", "d"), [(Normal, "normal", 1), (Normal, "normal", 5), (Cauchy, "cauchy", 5)]
)
def test_default_intervals_are_honest(family, law, d, candidates, x64):
    samples = getattr(np.random.default_rng(0), f"standard_{law}")(
        (3000 if (d, candidates) == (1, "auto") else 600 // d, 50, d)
    )
    *_, intervals = replicate(family(1.0), samples, candidates, num_candidates=600)
    assert 0.9 < coverage(intervals).mean() < 0.98


@pytest.mark.parametrize(
    ("options", "sd_ratio"),
    [
        ({"candidates": "subsets", "subset_size": 25}, 0.5**0.5),
        ({"candidates": "bootstrap", "corrected": False}, 0.5**0.5),
        ({"candidates": "leave_one_out", "corrected": False}, 50**-0.5),
        ({"candidates": "bootstrap"}, 1),
        ({"candidates": "leave_one_out"}, 1),
    ],
)
def test_how_much_each_rule_narrows_a_normal_mean(options, sd_ratio):
    x = (X - X.mean()) / X.std(ddof=1)
    result = jaxel.weighted_estimate(x, Normal(1.0), **options, num_candidates=20_000)
    np.testing.assert_allclose(result.sd * 50**0.5, sd_ratio, rtol=0.04)
    assert abs(result.estimate) < 0.01


def test_candidates_are_a_users_fits_to_the_right_rows():
    left_out = jaxel.weighted_estimate(X, Normal(2.0), "leave_one_out", fit=jnp.mean, corrected=False)
    np.testing.assert_allclose(left_out.candidates, (X.sum() - X) / 49)
    sums = jaxel.weighted_estimate(
        [1, 2, 4, 8, 16], Normal(50.0), "subsets", fit=jnp.sum, subset_size=3
    ).candidates
    subsets, counts = np.unique(sums, return_counts=True)
    assert [int(subset).bit_count() for subset in subsets] == [3] * 10
    assert stats.chisquare(counts).pvalue > 0.001


def test_a_fit_written_in_numpy_keeps_float64_and_refuses_gradients():
    def estimate(x):
        return jaxel.weighted_estimate(x, Normal(), "leave_one_out", fit=stats.norm.fit, corrected=False)

    expected = [stats.norm.fit(np.delete(X, i)) for i in range(50)]
    np.testing.assert_allclose(estimate(X).candidates, expected, rtol=1e-14)
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda x: estimate(x).estimate[0])(X)


@pytest.mark.parametrize(
    "family",
    [Normal(), families.FromDistribution(lambda t: dist.Normal(*t), [0.0, 1.0], positive=[False, True])],
    ids=["built in", "user's"],
)
def test_location_with_scale_gives_the_exact_posterior(family):
    result = jaxel.weighted_estimate(X, family, num_candidates=20_000)
    np.testing.assert_allclose(
        result.interval()[0], stats.t.interval(0.95, 49, X.mean(), stats.sem(X)), atol=0.02
    )
    np.testing.assert_allclose(
        result.interval()[1], X.std(ddof=1) * np.sqrt(49 / stats.chi2.ppf([0.975, 0.025], 49)), rtol=0.01
    )
    assert result.draws(7).shape == (7, 2)


@pytest.mark.parametrize(("family", "law"), [(Cauchy(), stats.cauchy), (families.Laplace(), stats.laplace)])
def test_refinement_matches_quadrature_in_any_unit(family, law):
    grid = jaxel.product_grid(np.linspace(1, 6, 300), np.geomspace(0.5, 4, 300))
    weights = special.softmax(law.logpdf(X[:, None], *grid.T).sum(0))
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    for unit in 1e-150, 1, 1e150:
        result = jaxel.weighted_estimate(X * unit, family)
        np.testing.assert_array_less(abs(result.estimate / unit - mean), 0.06 * sd)
        np.testing.assert_allclose(result.sd / unit, sd, rtol=0.08)


def test_refinement_keeps_both_of_two_distant_modes():
    half = np.random.default_rng(0).standard_cauchy((15, 2)) + 100
    result = jaxel.weighted_estimate(np.r_[half, -half], Cauchy(cov=np.eye(2)))
    np.testing.assert_allclose(result.weights[result.candidates[:, 0] > 0].sum(), 0.5, atol=0.05)
    assert result.ess > 200


def test_single_candidates_in_several_dimensions_collapse_and_say_so():
    x = np.random.default_rng(0).normal(size=(100, 5))
    with pytest.warns(jaxel.CollapseWarning, match="no sd or interval"):
        result = jaxel.weighted_estimate(x, Normal(1.0), "single")
    np.testing.assert_allclose(result.estimate, special.softmax(-50 * ((x - x.mean(0)) ** 2).sum(1)) @ x)
    assert result.collapsed
    assert np.isnan(result.sd).all()
    assert np.isnan(result.interval()).all()


@pytest.mark.parametrize(("d", "ess", "mse_ratio"), [(1, 14, 1.03), (2, 2.6, 1.45), (5, 1, 10)])
def test_single_candidates_lose_efficiency_with_dimension(d, ess, mse_ratio, x64):
    samples = np.random.default_rng(0).normal(size=(2000, 100, d))
    estimates, _, sizes, _ = replicate(Normal(1.0), samples, "single")
    np.testing.assert_allclose(
        [np.median(sizes), (estimates**2).mean() / (samples.mean(1) ** 2).mean()], [ess, mse_ratio], rtol=0.1
    )


def test_the_gradient_of_a_refined_estimate_is_the_posterior_means(x64):
    x = X.reshape(25, 2)
    gradient = jax.jit(
        jax.grad(lambda x: jaxel.weighted_estimate(x, Normal(2.0), num_candidates=20_000).estimate[0])
    )(x)
    np.testing.assert_allclose(gradient, np.tile([1 / 25, 0], (25, 1)), atol=0.002)


@pytest.mark.parametrize(
    ("family", "log_density", "start"),
    [
        (Cauchy(), lambda x, t: stats.cauchy.logpdf(x, *t), [3, 1]),
        (families.Logistic(), lambda x, t: stats.logistic.logpdf(x, *t), [3, 1]),
        (families.StudentT(4, loc=3), lambda x, t: stats.t.logpdf(x, 4, 3, t), [1]),
        (
            families.GeneralizedLaplace(2),
            lambda x, t: np.log1p(2**0.5 * abs(x - t)) - 2**0.5 * abs(x - t),
            [3],
        ),
    ],
)
def test_maximum_likelihood_matches_scipy(family, log_density, start):
    best = optimize.minimize(lambda t: -log_density(X, t).sum(), start, method="Nelder-Mead", tol=1e-10).x
    np.testing.assert_allclose(family.mle(X), best.squeeze(), rtol=1e-5)


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [("subsets", [0.90, 0.92]), ("leave_one_out", [0.20, 0.19]), ("bootstrap", [0.81, 0.79])],
)
def test_plain_weights_undercover_as_a_separate_simulation_found(candidates, expected, x64):
    samples = np.random.default_rng(0).normal(size=(600, 50))
    *_, intervals = replicate(Normal(), samples, candidates, corrected=False)
    np.testing.assert_allclose(coverage(intervals, np.array([0, 1])), expected, atol=0.05)
