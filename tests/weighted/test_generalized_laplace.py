import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import special, stats

import jaxel
from jaxel.families import GeneralizedLaplace, log_bessel_k
from jaxel.weighted import bessel

pytestmark = pytest.mark.filterwarnings("ignore::jaxel.CollapseWarning")

COV = np.array([[1, 1.5], [1.5, 3]])
ORDERS = np.array([0, 1e-7, 0.005, -0.3, 0.5, 0.95, 1.2, 1.6, 10, 40])


def log_density(deviations, shape, skew, cov):
    """The textbook formula, in SciPy. It is NaN at the location."""
    d, precision = len(cov), np.linalg.inv(cov)
    order, c = shape - d / 2, np.sqrt(2 + skew @ precision @ skew)
    q = np.sqrt(np.einsum("...i,ij,...j", deviations, precision, deviations))
    with np.errstate(all="ignore"):
        varying = (
            deviations @ precision @ skew + order * np.log(q / c) + np.log(special.kve(order, q * c)) - q * c
        )
    return (
        varying
        + np.log(2)
        - d / 2 * np.log(2 * np.pi)
        - special.gammaln(shape)
        - np.log(np.linalg.det(cov)) / 2
    )


def own_term_out(x, shape, skew, cov):
    """Each row's log likelihood as a candidate, with extra copies scored at the nearest distinct row."""
    matrix = log_density(x[None] - x[:, None], shape, skew, cov)
    gaps = np.linalg.norm(x[None] - x[:, None], axis=-1)
    nearest = np.where(gaps > 0, gaps, np.inf).argmin(1)
    return (
        np.where(gaps > 0, matrix, 0).sum(1) + ((gaps == 0).sum(1) - 1) * matrix[np.arange(len(x)), nearest]
    )


def test_bessel_values_and_derivatives(x64):
    z = np.array([1e-300, 1e-20, 1e-15, 1e-7, 0.01, 1, 30, 700, 1e8])
    exact = np.array([[float(mpmath.log(mpmath.besselk(v, one))) for one in z] for v in ORDERS])
    np.testing.assert_allclose(log_bessel_k(ORDERS[:, None], z), exact, rtol=1e-11, atol=1e-11)
    gradient = jax.jit(jax.grad(log_bessel_k, (0, 1)))
    for point in (0.3, 1e-20), (-1.2, 0.5), (0.0, 2.0), (7.0, 30.0):
        with mpmath.workdps(50):
            steps = [(1e-12, 0), (0, 1e-12 * point[1])]
            at = [
                [
                    mpmath.besselk(*(mpmath.mpf(p) + sign * h for p, h in zip(point, step, strict=True)))
                    for sign in (1, -1)
                ]
                for step in steps
            ]
            expected = [
                float(mpmath.log(up / down) / (2 * max(step)))
                for (up, down), step in zip(at, steps, strict=True)
            ]
        np.testing.assert_allclose(gradient(*point), expected, rtol=1e-9, atol=1e-12)


def test_the_table_matches_scipy(x64):
    z = np.geomspace(1e-7, 1e8, 999)
    found = jax.jit(jax.vmap(lambda order: bessel.tabulated(order, jnp.float64)(jnp.log(z))))(ORDERS[:-1])
    np.testing.assert_allclose(found, np.log(special.kve(ORDERS[:-1, None], z)), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("y", "skew", "cov", "shape", "expected"),
    [
        (0.5, -1, 1, 0.2, -2.510192),
        (0, 0, 1, 0.75, 0.165803),
        (0, 1, 1, 1.6, -1.302231),
        (0, 1, 1, 0.5, np.inf),
        ([1, 1], [2, 3], COV, 0.55, -2.272268),
    ],
)
def test_known_densities(y, skew, cov, shape, expected):
    matrix = jaxel.log_likelihood_matrix([y], GeneralizedLaplace(shape, skew, cov), [np.zeros_like(y)])
    np.testing.assert_allclose(matrix, [[expected]], atol=1e-6)
    assert GeneralizedLaplace(shape, skew, cov).log_density([y], np.zeros_like(y))[0] == pytest.approx(
        matrix[0, 0], rel=1e-14
    )


def test_the_mode_moves_along_the_skew_for_a_large_shape():
    candidates = jaxel.weighted_estimate([0.0, 1.0], GeneralizedLaplace(2, 1), "single").candidates
    np.testing.assert_allclose(candidates, np.array([0, 1]) - 0.7887, atol=1e-4)


def test_the_sampler():
    x = GeneralizedLaplace(0.55, [2, 3], COV).sample(0, 200_000, location=[1, -1])
    np.testing.assert_allclose(x.mean(0), [1 + 1.1, -1 + 1.65], atol=0.03)
    np.testing.assert_allclose(np.cov(x.T), 0.55 * (COV + np.outer([2, 3], [2, 3])), rtol=0.03)
    assert stats.kstest(GeneralizedLaplace(1, cov=2).sample(1, 5000), stats.laplace.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("shape", "skew", "cov"), [(0.2, [-1], [[1]]), (0.75, [0.5], [[2]]), (0.55, [2, 3], COV)]
)
def test_agreement_with_brute_force_in_any_unit(shape, skew, cov):
    skew, cov = np.array(skew, float), np.array(cov, float)
    x = GeneralizedLaplace(shape, skew, cov).sample(0, 30)
    weights = special.softmax(own_term_out(x, shape, skew, cov))
    for unit in 2.0**-500, 1, 2.0**500:
        result = jaxel.weighted_estimate(
            x * unit, GeneralizedLaplace(shape, skew * unit, cov * unit**2), "single"
        )
        np.testing.assert_allclose(result.weights, weights, atol=1e-10)
        np.testing.assert_allclose(result.estimate / unit, weights @ x, rtol=1e-9)


def test_float32():
    x, family = np.float32(np.random.default_rng(0).normal(size=40)), GeneralizedLaplace(1.7, 0.5)
    result = jaxel.weighted_estimate(jnp.asarray(x), family, "single")
    assert result.estimate.dtype == jnp.float32
    np.testing.assert_allclose(
        result.estimate, jaxel.weighted_estimate(x, family, "single").estimate, atol=1e-4
    )


def test_ties_are_scored_at_the_nearest_neighbour_whatever_the_unit():
    x = np.array([0.1, 0.1, 0.25, 0.25, 0.7, -0.4, 0.12])[:, None]
    expected = special.softmax(own_term_out(x, 0.2, np.array([0.5]), np.eye(1)))
    rounded, results = np.array([1, 2, 2, 3, 5, 5, 6, 4]) / 100, []
    for unit in 1, 1e-3, 7:
        family = GeneralizedLaplace(0.2, 0.5 * unit, unit**2)
        with pytest.warns(jaxel.TiesWarning):
            results.append(
                [
                    jaxel.weighted_estimate(data * unit, family, "single").weights
                    for data in (x[:, 0], rounded)
                ]
            )
        np.testing.assert_allclose(results[-1][0], expected, rtol=1e-9)
        np.testing.assert_allclose(results[-1][1], results[0][1], rtol=1e-9)


def test_location_with_shape_on_a_grid():
    x, shapes = GeneralizedLaplace(0.75).sample(0, 20), [0.3, 0.8, 2.0]
    weights = special.softmax(
        np.array([own_term_out(x[:, None], shape, np.zeros(1), np.eye(1)) for shape in shapes]).T.ravel()
    )
    for candidates in "single", jaxel.product_grid(x, shapes):
        result = jaxel.weighted_estimate(x, GeneralizedLaplace(shapes), candidates)
        assert result.names == ("location", "shape")
        np.testing.assert_allclose(result.weights, weights, atol=1e-10)


@pytest.mark.parametrize("shape", [0.3, 2.0])
def test_gradients_in_the_data_and_every_parameter(shape, x64):
    x, move = np.random.default_rng(0).normal(size=(2, 8))

    def estimate(t):
        return jaxel.weighted_estimate(
            x + t * move, GeneralizedLaplace(shape + t, 0.5 + t, 1 + t), "single"
        ).estimate

    np.testing.assert_allclose(
        jax.jit(jax.grad(estimate))(0.0), (estimate(1e-6) - estimate(-1e-6)) / 2e-6, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("shape", "skew", "cov", "n", "rmse"),
    [
        (0.2, -1, 1, 10, 0.032),
        (0.55, [2, 3], COV, 10, 0.30),
        (0.75, 0, 1, 10, 0.22),
        (0.75, 0, 1, 100, 0.056),
    ],
)
def test_the_error_matches_a_separate_simulation(shape, skew, cov, n, rmse, x64):
    family = GeneralizedLaplace(shape, skew, cov)
    x = family.sample(0, 60_000)
    errors = jax.jit(jax.vmap(lambda x: jaxel.weighted_estimate(x, family, "single").estimate))(
        x.reshape(-1, n, *x.shape[1:])
    )
    np.testing.assert_allclose(
        np.sqrt((errors**2).sum() / len(errors)), rmse, rtol=0.25 if shape < 0.7 else 0.12
    )
