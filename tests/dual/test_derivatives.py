import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxel
from tests.oracles import HARD, T3, precise_log_ratio

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
G, G_MOVE = RNG.exponential(size=(9, 2)) - 0.8, RNG.normal(size=(9, 2))
COUNTS, COUNTS_MOVE = RNG.uniform(0.5, 3, 9), RNG.normal(size=9)


def precise_derivative(method, order, g, g_move, counts, counts_move, **options):
    def along(t):
        return precise_log_ratio(
            g + t * g_move.astype(object), method, counts + t * counts_move.astype(object)
        )

    with mpmath.workdps(60):
        return float(mpmath.diff(along, 0, order, **{"h": mpmath.mpf("1e-9")} | options))


@pytest.mark.parametrize("method", ["el", "et", "etel"])
def test_three_orders_in_g_and_counts(method):
    def along(t):
        return jaxel.solve(G + t * G_MOVE, method, COUNTS + t * COUNTS_MOVE).log_ratio

    first, second = jax.grad(along), jax.jacfwd(jax.grad(along))
    found = jax.jit(lambda t: [first(t), second(t), jax.grad(second)(t)])(0.0)
    expected = [precise_derivative(method, order, G, G_MOVE, COUNTS, COUNTS_MOVE) for order in (1, 2, 3)]
    np.testing.assert_allclose(found, expected, rtol=1e-8)


def test_multiplier_and_probabilities():
    def outputs(p):  # Two points: the probabilities are (p, 1 - p).
        s = jaxel.solve(jnp.array([1 - p, -p]))
        return s.multiplier[0], s.probabilities[0]

    p = 0.3
    slope = (-p * (1 - p) - (0.5 - p) * (1 - 2 * p)) / (p * (1 - p)) ** 2  # Of λ = (1/2 - p) / (p (1 - p)).
    np.testing.assert_allclose(jax.jit(jax.jacrev(outputs))(p), [slope, 1], rtol=1e-8)


@pytest.mark.parametrize(("method", "slope"), [("el", 0.75), ("etel", 0.764567)])
def test_inside_outside_and_singular_in_one_batch(method, slope):
    def log_ratio(theta):
        return jaxel.solve(jnp.outer(T3 - theta, jnp.array([1.0, 2.0, 0.0])), method).log_ratio

    both = jax.jit(jax.vmap(lambda t: (jax.grad(log_ratio)(t), jax.hessian(log_ratio)(t))))
    gradient, curvature = both(jnp.array([0.0, 2.0, 5.0]))
    np.testing.assert_allclose(gradient, [slope, 0, 0], rtol=1e-6)
    expected = precise_derivative(method, 2, T3[:, None], -np.ones((3, 1)), np.ones(3), np.zeros(3))
    np.testing.assert_allclose(curvature, [expected, 0, 0], rtol=1e-8)


def test_a_row_with_count_zero_has_a_derivative_in_its_count_and_spoils_no_other():
    g, counts = np.r_[T3, 1, -50], np.array([1.0, 1, 1, 0, 0])  # 1 + λg is negative in the last row.
    gradients = jax.jit(jax.grad(lambda g, c: jaxel.solve(g, counts=c).log_ratio, (0, 1)))(g, counts)
    np.testing.assert_allclose(gradients[0], np.r_[-0.25 / (1 + T3 / 4), 0, 0], rtol=1e-9)
    np.testing.assert_allclose(gradients[1], -np.log1p(np.r_[g[:4], 0] / 4), rtol=1e-9)


def test_near_the_edge_where_the_normal_equations_are_singular():
    g = np.array(HARD["on-an-edge"]["data"]["x"]) - [3 + 2.0**-30, 2.5]
    move = np.tile([-1.0, 0], (len(g), 1))
    found = jax.jit(jax.grad(lambda t: jaxel.solve(g + t * move, "etel").log_ratio))(0.0)
    ones = np.ones(len(g))
    expected = precise_derivative("etel", 1, g, move, ones, 0 * ones, h=mpmath.mpf("1e-18"))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_hessian_through_scan():
    def total(theta):
        return jax.lax.scan(lambda _, x: (None, jaxel.solve(x - theta).log_ratio), None, np.stack([T3, T3]))[
            1
        ].sum()

    np.testing.assert_allclose(jax.jit(jax.hessian(total))(0.0), 2 * -2.71875, rtol=1e-9)


def test_gradients_of_a_batch_whose_axes_broadcast():
    def total(g, counts):
        return jax.checkpoint(lambda g: jaxel.solve(g, "etel", counts).log_ratio.sum())(g)

    counts = np.stack([COUNTS, COUNTS[::-1]])
    in_g, in_counts = jax.jit(jax.grad(total, (0, 1)))(G, counts)
    expected = sum(precise_derivative("etel", 1, G, G_MOVE, one, COUNTS_MOVE) for one in counts)
    np.testing.assert_allclose((in_g * G_MOVE).sum() + (in_counts * COUNTS_MOVE).sum(), expected, rtol=1e-8)
