import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxel
from jaxel import Status
from jaxel.families import Cauchy, Exponential, Normal
from tests.oracles import HARD


def brute_force(log_densities, candidates):
    weights = special.softmax(log_densities.sum(0))
    estimate = weights @ candidates
    return weights, estimate, np.sqrt(weights @ (candidates - estimate) ** 2)


def problem(name, n, unit=1.0):
    """The sample, its family, and SciPy's matrix with its candidates, both in units of 1."""
    x = getattr(np.random.default_rng(0), f"standard_{name}")(n)
    if name == "exponential":
        return x * unit, Exponential(), stats.expon.logpdf(x[:, None], scale=x), 1 / x
    family, law = (Normal, stats.norm) if name == "normal" else (Cauchy, stats.cauchy)
    return x * unit, family(scale=0.7 * unit), law.logpdf(x[:, None], x, 0.7), x


def test_answers_by_hand():
    result = jaxel.weighted_estimate([1, 2, 4], Exponential())
    np.testing.assert_allclose(result.weights, [0.123198, 0.509969, 0.366833], atol=1e-6)
    np.testing.assert_allclose(result.estimate, 0.469891, atol=1e-6)
    np.testing.assert_allclose(
        jaxel.weighted_estimate([-1, 0, 3], Cauchy(scale=1.0)).estimate, -4 / 29, rtol=1e-13
    )


@pytest.mark.parametrize("unit", [1e-150, 1, 1e150])
@pytest.mark.parametrize("n", [7, 1500])
@pytest.mark.parametrize("name", ["exponential", "normal", "cauchy"])
def test_agreement_with_brute_force(name, n, unit):
    x, family, matrix, candidates = problem(name, n, unit)
    weights, estimate, sd = brute_force(matrix, candidates)
    result, unit = jaxel.weighted_estimate(x, family), 1 / unit if name == "exponential" else unit
    np.testing.assert_allclose(result.weights, weights, atol=1e-10)
    np.testing.assert_allclose([result.estimate / unit, result.sd / unit], [estimate, sd], rtol=1e-9)
    np.testing.assert_allclose(result.ess, 1 / (weights**2).sum(), rtol=1e-9)
    ends = np.quantile(candidates, [0.1, 0.9], weights=weights, method="inverted_cdf")
    np.testing.assert_allclose(result.interval(0.8) / unit, ends, rtol=1e-12)


@pytest.mark.parametrize("name", ["exponential", "normal", "cauchy"])
def test_the_matrix_and_a_users_candidates(name):
    x, family, matrix, candidates = problem(name, 11)
    np.testing.assert_allclose(
        jaxel.log_likelihood_matrix(x, family, candidates[:4]), matrix[:, :4], rtol=1e-12
    )
    weights, _, _ = brute_force(matrix[:, :4], candidates[:4])
    np.testing.assert_allclose(
        jaxel.weighted_estimate(x, family, candidates[:4]).weights, weights, atol=1e-12
    )


def test_where_every_likelihood_underflows():
    case = HARD["likelihood-weights-underflow"]
    result = jaxel.weighted_estimate(case["data"]["x"], Cauchy(scale=case["query"]["scale"]))
    np.testing.assert_allclose(result.estimate, case["expect"]["estimate"]["value"], rtol=1e-10)


def test_modes_so_distant_that_products_overflow():
    x = np.random.default_rng(0).standard_cauchy(40) + np.repeat([0, 1e12], 20)
    weights, _, _ = brute_force(stats.cauchy.logpdf(x[:, None], x), x)
    np.testing.assert_allclose(jaxel.weighted_estimate(x, Cauchy(1.0)).weights, weights, atol=1e-11)
    bulk = jaxel.weighted_estimate(np.r_[x[:20], 1e200], Cauchy(1.0))
    np.testing.assert_allclose(
        bulk.estimate, brute_force(stats.cauchy.logpdf(x[:20, None], x[:20]), x[:20])[1]
    )


def test_an_exponential_zero_counts_as_data_but_not_as_a_candidate():
    x = np.array([0, 1.0, 2, 4])
    _, estimate, _ = brute_force(stats.expon.logpdf(x[:, None], scale=x[1:]), 1 / x[1:])
    np.testing.assert_allclose(jaxel.weighted_estimate(x, Exponential()).estimate, estimate)


@pytest.mark.parametrize("name", ["exponential", "normal", "cauchy"])
def test_float32_batches_with_a_faulty_sample(name):
    x, family, matrix, candidates = problem(name, 40)
    batch = jnp.array([x, np.r_[np.nan, x[1:]]])
    result = jax.jit(jax.vmap(lambda x: jaxel.weighted_estimate(x, family)))(batch)
    assert result.estimate.dtype == jnp.float32
    assert result.status.tolist() == [Status.CONVERGED, Status.NON_FINITE]
    np.testing.assert_allclose(result.estimate, [brute_force(matrix, candidates)[1], np.nan], atol=1e-5)
    assert np.isnan(result.interval()[1]).all()


@pytest.mark.parametrize(("family", "law"), [(Cauchy, stats.cauchy), (Normal, stats.norm)])
def test_gradients_in_the_data_and_the_scale(family, law, x64):
    x, move = np.random.default_rng(0).normal(size=(2, 12))

    def expected(t):
        moved = x + t * move
        return sum(brute_force(law.logpdf(moved[:, None], moved, 1 + t), moved)[1:])

    def found(t):
        result = jaxel.weighted_estimate(x + t * move, family(scale=1 + t))
        return result.estimate + result.sd

    np.testing.assert_allclose(jax.grad(found)(0.0), (expected(1e-6) - expected(-1e-6)) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_the_matrix_is_never_stored(transform, x64):
    n = 50_000
    function = jax.jit(transform(lambda x: jaxel.weighted_estimate(x, Cauchy(1.0)).estimate))
    assert function.lower(jnp.zeros(n)).compile().memory_analysis().temp_size_in_bytes < 8 * n * n / 100


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: jaxel.weighted_estimate([1, -2], Exponential()),
            "row 1 is outside the support of Exponential",
        ),
        (lambda: jaxel.weighted_estimate([0, 0], Exponential()), "likelihood zero"),
        (lambda: jaxel.weighted_estimate([1, 2], Exponential(), [-1, 0]), "likelihood zero"),
        (lambda: jaxel.weighted_estimate([1, np.nan], Cauchy(1)), "non-finite.*row 1"),
        (lambda: jaxel.weighted_estimate([], Cauchy(1)), "no rows"),
        (lambda: jaxel.weighted_estimate(np.ones((3, 2)), Cauchy(1)), "vector"),
        (lambda: jaxel.weighted_estimate([1], "cauchy"), "jaxel.families"),
        (lambda: jaxel.weighted_estimate([1], Cauchy(1), "singel"), "did you mean 'single'"),
        (lambda: jaxel.weighted_estimate([1], Cauchy(1)).interval(95), "level"),
        (lambda: Normal(scale=0), "positive"),
        (Normal, "known scale"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
