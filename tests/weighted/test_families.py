"""Single-observation candidates, against a brute-force evaluation in SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

import jaxel
from jaxel import Status, families
from jaxel.families import Cauchy, Exponential, Normal
from tests.oracles import HARD

pytestmark = pytest.mark.filterwarnings("ignore::jaxel.CollapseWarning")

LOGISTIC_BEST = optimize.brentq(lambda z: z * np.tanh(z / 2) - 1, 1, 2, xtol=1e-15)
COV = np.array([[1, 1.5], [1.5, 3]])


def location(family, law, row_shape=()):
    return (
        lambda unit: family(scale=0.7 * unit),
        law,
        lambda x: x,
        lambda x, a: law.logpdf((x - a) / 0.7) - np.log(0.7),
        1,
        row_shape,
    )


def scale(family, law, best=1):
    return (
        lambda unit: family(loc=0.1 * unit),
        law,
        lambda x: abs(x - 0.1) / best,
        lambda x, a: law.logpdf((x - 0.1) / a) - np.log(a),
        1,
        (),
    )


def rate(family, law, shape):
    return lambda unit: family, law, lambda x: shape / x, lambda x, a: law.logpdf(x * a) + np.log(a), -1, ()


def elliptical(family, law):
    return lambda unit: family(cov=COV * unit**2), law, lambda x: x, lambda x, a: law.logpdf(x - a), 1, ()


# The family in a given unit, a law to draw from, the candidates, the log density, θ's power of the unit,
# and the shape to draw each row in.
FAMILIES = {
    "normal": location(Normal, stats.norm),
    "cauchy": location(Cauchy, stats.cauchy),
    "laplace": location(families.Laplace, stats.laplace),
    "logistic": location(families.Logistic, stats.logistic),
    "t": location(lambda scale: families.StudentT(3, scale), stats.t(3)),
    "exponential": rate(Exponential(), stats.expon, 1),
    "gamma": rate(families.Gamma(2.5), stats.gamma(2.5), 2.5),
    "normal scale": scale(Normal, stats.norm),
    "cauchy scale": scale(Cauchy, stats.cauchy),
    "logistic scale": scale(families.Logistic, stats.logistic, LOGISTIC_BEST),
    "cauchy 3d": location(Cauchy, stats.cauchy, (3,)),
    "normal cov": elliptical(Normal, stats.multivariate_normal([0, 0], COV)),
    "cauchy cov": elliptical(Cauchy, stats.multivariate_t([0, 0], COV, df=1)),
}


def problem(name, n):
    """The sample, its candidates and their matrix of log densities, all in units of 1."""
    _, law, single, log_density, _, row_shape = FAMILIES[name]
    x = law.rvs(size=(n, *row_shape), random_state=0)
    return x, single(x), np.array([log_density(x, a).reshape(n, -1).sum(1) for a in single(x)]).T


def brute_force(matrix, candidates):
    weights = special.softmax(matrix.sum(0))
    estimate = weights @ candidates
    return weights, estimate, np.sqrt(weights @ (candidates - estimate) ** 2)


def test_answers_by_hand():
    result = jaxel.weighted_estimate([1, 2, 4], Exponential(), "single")
    np.testing.assert_allclose(result.weights, [0.123198, 0.509969, 0.366833], atol=1e-6)
    np.testing.assert_allclose(result.estimate, 0.469891, atol=1e-6)
    np.testing.assert_allclose(
        jaxel.weighted_estimate([-1, 0, 3], Cauchy(scale=1.0), "single").estimate, -4 / 29, rtol=1e-13
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_agreement_with_brute_force_in_any_unit(name):
    x, candidates, matrix = problem(name, 1100)  # Every likelihood underflows.
    weights, estimate, sd = brute_force(matrix, candidates)
    family, power = FAMILIES[name][0], FAMILIES[name][4]
    for unit in 1e-150, 1, 1e150:
        result = jaxel.weighted_estimate(x * unit, family(unit), "single")
        np.testing.assert_allclose(result.weights, weights, atol=1e-9)
        np.testing.assert_allclose(result.estimate / unit**power, estimate, rtol=1e-9)
        np.testing.assert_allclose(result.ess, 1 / (weights**2).sum(), rtol=1e-9)
        np.testing.assert_allclose(
            result.sd / unit**power, sd * np.nan if result.collapsed else sd, rtol=1e-9
        )
    np.testing.assert_allclose(
        jaxel.log_likelihood_matrix(x, family(1), candidates[:4]), matrix[:, :4], rtol=1e-11
    )


def test_the_result_is_a_posterior():
    x, candidates, matrix = problem("cauchy", 200)
    weights, estimate, sd = brute_force(matrix, candidates)
    result = jaxel.weighted_estimate(x, Cauchy(0.7), "single")
    quantiles = np.quantile(candidates, [0.1, 0.5, 0.9], weights=weights, method="inverted_cdf")
    np.testing.assert_array_equal(result.quantile([0.1, 0.5, 0.9]), quantiles)
    np.testing.assert_array_equal(result.interval(0.8), quantiles[::2])
    points, width = np.linspace(-0.3, 0.3, 5), 1.06 * sd * (weights**2).sum() ** 0.2
    np.testing.assert_allclose(
        result.density(points), stats.norm.pdf(points[:, None], x, width) @ weights, rtol=1e-8
    )
    draws = result.draws(20_000, key=jax.random.key(1))
    assert draws.dtype == np.float64
    assert set(draws) <= set(x)
    np.testing.assert_allclose([draws.mean(), draws.std()], [estimate, sd], atol=0.03 * sd)


def test_a_users_candidates():
    x, candidates, matrix = problem("normal", 11)
    weights, _, _ = brute_force(matrix[:, :4], candidates[:4])
    np.testing.assert_allclose(
        jaxel.weighted_estimate(x, Normal(0.7), candidates[:4]).weights, weights, atol=1e-12
    )
    grid = jaxel.product_grid(x, [0.5, 1, 2, -1])
    assert grid[:2].tolist() == [[x[0], 0.5], [x[0], 1]]
    for family, law in (Normal(), stats.norm), (Cauchy(), stats.cauchy):
        log_likelihoods = np.nan_to_num(law.logpdf(x[:, None], *grid.T), nan=-np.inf)
        result = jaxel.weighted_estimate(x, family, grid)
        assert result.names == ("location", "scale")
        np.testing.assert_allclose(result.estimate, brute_force(log_likelihoods, grid)[1], rtol=1e-10)


def test_the_stored_case_where_every_likelihood_underflows():
    case = HARD["likelihood-weights-underflow"]
    result = jaxel.weighted_estimate(case["data"]["x"], Cauchy(scale=case["query"]["scale"]), "single")
    np.testing.assert_allclose(result.estimate, case["expect"]["estimate"]["value"], rtol=1e-10)


def test_modes_so_distant_that_products_overflow():
    x = np.random.default_rng(0).standard_cauchy(40) + np.repeat([0, 1e12], 20)
    weights, _, _ = brute_force(stats.cauchy.logpdf(x[:, None], x), x)
    np.testing.assert_allclose(jaxel.weighted_estimate(x, Cauchy(1.0), "single").weights, weights, atol=1e-11)
    bulk = jaxel.weighted_estimate(np.r_[x[:20], 1e200], Cauchy(1.0), "single")
    np.testing.assert_allclose(
        bulk.estimate, brute_force(stats.cauchy.logpdf(x[:20, None], x[:20]), x[:20])[1]
    )


def test_pruning_keeps_both_of_two_distant_modes():
    half = np.random.default_rng(0).standard_cauchy(6000) + 500
    x = np.r_[half, 1e-5 - half]
    weights = special.softmax([-np.log1p((x - a) ** 2).sum() for a in x])
    result = jaxel.weighted_estimate(x, Cauchy(1.0), "single")
    assert 0.4 < weights[:6000].sum() < 0.6
    np.testing.assert_allclose(result.weights, weights, rtol=1e-8, atol=1e-300)


def test_an_exponential_zero_counts_as_data_but_not_as_a_candidate():
    x = np.array([0, 1.0, 2, 4])
    _, estimate, _ = brute_force(stats.expon.logpdf(x[:, None], scale=x[1:]), 1 / x[1:])
    np.testing.assert_allclose(jaxel.weighted_estimate(x, Exponential(), "single").estimate, estimate)


@pytest.mark.parametrize(
    ("family", "law", "single"),
    [
        (
            families.FromDistribution(lambda t: dist.Gumbel(t, 2.0)),
            lambda a: stats.gumbel_r(a, 2),
            lambda x: x,
        ),
        (
            families.FromDistribution(lambda t: dist.Gamma(3.0, t), 1.0),
            lambda a: stats.gamma(3, scale=1 / a),
            lambda x: 3 / x,
        ),
        (
            families.FromDistribution(lambda t: dist.Uniform(0.0, t), 1.0),
            lambda a: stats.uniform(0, a),
            lambda x: x,
        ),
        (families.FromDensity(lambda x, t: -abs(x - t - 5)), lambda a: stats.laplace(a + 5), lambda x: x - 5),
    ],
    ids=["gumbel", "gamma", "uniform", "kinked"],
)
def test_a_users_family_finds_its_own_candidates(family, law, single):
    x = np.random.default_rng(0).gamma(3, size=30)
    result = jaxel.weighted_estimate(x, family, "single")
    np.testing.assert_allclose(result.candidates, single(x), rtol=1e-10)
    np.testing.assert_allclose(
        result.estimate, brute_force(law(single(x)).logpdf(x[:, None]), single(x))[1], rtol=1e-9
    )


def test_a_users_infinite_density_leaves_out_its_own_term():
    x = np.random.default_rng(0).normal(size=12)
    family = families.FromDensity(lambda x, t: -jnp.log(abs(x - t)) / 2 - abs(x - t))
    gaps = abs(x[:, None] - x) + np.eye(12)
    np.testing.assert_allclose(
        jaxel.weighted_estimate(x, family, "single").estimate, brute_force(-np.log(gaps) / 2 - gaps, x)[1]
    )


@pytest.mark.parametrize("name", ["exponential", "normal", "cauchy"])
def test_float32_batches_with_a_faulty_sample(name):
    x, candidates, matrix = problem(name, 40)
    family, batch = FAMILIES[name][0](1), jnp.array([x, np.r_[np.nan, x[1:]]])
    result = jax.jit(jax.vmap(lambda x: jaxel.weighted_estimate(x, family, "single")))(batch)
    assert result.estimate.dtype == jnp.float32
    assert result.status.tolist() == [Status.CONVERGED, Status.NON_FINITE]
    np.testing.assert_allclose(result.estimate, [brute_force(matrix, candidates)[1], np.nan], atol=1e-5)
    assert np.isnan(result.interval()).tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize(
    ("family", "law", "shift"),
    [
        (Cauchy, stats.cauchy, 0),
        (Normal, stats.norm, 0),
        (lambda s: families.FromDistribution(lambda t: dist.Gumbel(t + s, s)), stats.gumbel_r, 1),
    ],
)
def test_gradients_in_the_data_and_the_scale(family, law, shift, x64):
    x, move = np.random.default_rng(0).normal(size=(2, 12))

    def expected(t):
        moved = x + t * move
        return sum(brute_force(law.logpdf(moved[:, None], moved, 1 + t), moved - shift * (1 + t))[1:])

    def found(t):
        result = jaxel.weighted_estimate(x + t * move, family(1 + t), "single")
        return result.estimate + result.sd

    np.testing.assert_allclose(
        jax.jit(jax.grad(found))(0.0), (expected(1e-6) - expected(-1e-6)) / 2e-6, rtol=1e-6
    )


def test_a_users_density_may_close_over_a_traced_value():
    def estimate(shift):
        family = families.FromDensity(lambda x, t: -((x - t - shift) ** 2), 0.0, lambda x: x - shift)
        return jaxel.weighted_estimate([0.1, 0.5, 0.7], family, "single").estimate

    np.testing.assert_allclose(jax.grad(estimate)(2.0), -1, rtol=1e-4)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_the_matrix_is_never_stored(transform, x64):
    n = 100_000
    function = jax.jit(transform(lambda x: jaxel.weighted_estimate(x, Cauchy(1.0), "single").estimate))
    assert function.lower(jnp.zeros(n)).compile().memory_analysis().temp_size_in_bytes < 2000 * n


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: jaxel.weighted_estimate([1, -2], Exponential()),
            "row 1 is outside the support of Exponential",
        ),
        (
            lambda: jaxel.weighted_estimate([1, -2], families.FromDistribution(dist.Exponential, 1.0)),
            "row 1 is outside",
        ),
        (lambda: jaxel.weighted_estimate([0, 0], Exponential()), "likelihood zero"),
        (lambda: jaxel.weighted_estimate([1, 2], Exponential(), [-1, 0]), "likelihood zero"),
        (lambda: jaxel.weighted_estimate([1, np.nan], Cauchy(1)), "non-finite.*row 1"),
        (lambda: jaxel.weighted_estimate([], Cauchy(1)), "no rows"),
        (lambda: jaxel.weighted_estimate(np.ones((3, 2)), Exponential()), "vector"),
        (lambda: jaxel.weighted_estimate(np.ones((3, 2)), Normal([1, 1, 1])), "scale has shape"),
        (lambda: jaxel.weighted_estimate([1, 2], Normal(), "single"), "one observation does not determine"),
        (lambda: jaxel.weighted_estimate([1, 2], Normal(), [1, 2]), r"shape \(2,\)"),
        (lambda: jaxel.weighted_estimate([1, 2], Normal(), "subsets", subset_size=3), "subset_size"),
        (lambda: jaxel.weighted_estimate([1], Normal(1), "bootstrap"), "too few"),
        (lambda: jaxel.weighted_estimate([1], "cauchy"), "jaxel.families"),
        (lambda: jaxel.weighted_estimate([1], Cauchy(1), "singel"), "did you mean 'single'"),
        (lambda: jaxel.weighted_estimate([1], Cauchy(1)).interval(95), "level"),
        (lambda: Normal(scale=0), "positive"),
        (lambda: Normal(1, loc=0), "at most one"),
        (lambda: Normal(cov=[[1, 2], [2, 1]]), "positive definite"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
