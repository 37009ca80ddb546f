"""Each numerical method, compiled and on the host, against answers in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

from jaxel.numerics.backtracking import backtrack, contraction, meets_armijo
from jaxel.numerics.bfgs import updated_inverse
from jaxel.numerics.bisection import bisect
from jaxel.numerics.bounds import Box, ShearedBox
from jaxel.runtime.arrays import on_host

WIDE = [(-1e15, 1e15), (-1e15, np.inf), (-np.inf, 1e15), (-5, 1e100), (-1.7e308, 1.7e308), (-np.inf, 7)]


@pytest.fixture(params=["compiled", "on the host"])
def run(request, x64):
    def stepped(function, *arguments):
        with on_host():
            return function(*map(np.asarray, arguments))

    def compiled(function, *arguments):
        return jax.jit(function)(*map(np.asarray, arguments))

    return compiled if request.param == "compiled" else stepped


def test_bisection_brackets_square_roots_from_either_side(run):
    squares = np.array([2.0, 1e-4, 81])
    rising = run(lambda a, b: bisect(lambda x: x**2 < squares, a, b, 30), np.zeros(3), np.full(3, 16.0))
    falling = run(lambda a, b: bisect(lambda x: x**2 >= squares, a, b, 30), np.full(3, 16.0), np.zeros(3))
    assert (rising.inside < squares**0.5).all()
    assert (squares**0.5 <= rising.outside).all()
    np.testing.assert_array_equal(rising.outside - rising.inside, 2.0**-26)
    np.testing.assert_array_equal(rising, falling[::-1])


def test_bisection_does_not_overflow(run):
    ends = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    found = run(lambda a, b: bisect(lambda k: k < ends[1] - 5, a, b, 64), *ends)
    assert (found.inside, found.outside) == (ends[1] - 6, ends[1] - 5)
    found = run(lambda a, b: bisect(lambda x: x < 1.5e308, a, b, 50).middle, 1e308, 1.7e308)
    np.testing.assert_allclose(found, 1.5e308)


def test_backtracking_stops_at_the_first_length_that_serves_or_at_the_shortest(run):
    def too_long(length):  # From x = 1 down the gradient of 10 x², where Armijo's condition is length < 0.1.
        return ~meets_armijo(10.0, 10 * (1 - 20 * length) ** 2, 400 * length)

    assert run(lambda length: backtrack(too_long, length, 1e-9), 1.0) == 1 / 16
    assert run(lambda length: backtrack(too_long, length, 0.3), 1.0) == 1 / 4


def test_armijo_allows_for_noise_but_not_for_walls(run):
    after = np.array([1 + 1e-13, 1 + 1e-11, np.inf, np.nan])
    assert run(meets_armijo, 1.0, after, 0.0, 1e-12).tolist() == [True, False, False, False]
    assert not run(meets_armijo, np.inf, np.inf, 0.0)


def test_the_contraction_is_exact_for_a_parabola_within_its_safeguards(run):
    lowest = np.array([0.3, 0.01, 0.9])  # Of (x - lowest)², stepping from 0 to 1.
    np.testing.assert_allclose(run(contraction, lowest**2, (1 - lowest) ** 2, 2 * lowest), [0.3, 0.1, 0.5])
    assert run(contraction, 1.0, np.inf, 1.0) == 0.25


def test_the_bfgs_update_is_scipys_and_is_skipped_without_curvature(run):
    move, change = np.array([1.0, -2, 0.5]), np.array([3.0, -1, 2])
    theirs = optimize.BFGS(init_scale=1.0)
    theirs.initialize(3, "inv_hess")
    inverse = np.eye(3)
    for step in (move, change), (change, move + change):
        theirs.update(*step)
        inverse = run(updated_inverse, inverse, *step)
        np.testing.assert_allclose(inverse, theirs.get_matrix())
    for bad in -change, 0 * change, np.nan * change:
        np.testing.assert_array_equal(run(updated_inverse, inverse, move, bad), inverse)
    np.testing.assert_array_equal(run(updated_inverse, np.eye(3), move, -change, np.eye(3)), 2 * np.eye(3))


def test_a_box_is_the_logistic_map_or_the_exponential(run):
    free, shear = np.linspace(-30, 30, 14).reshape(7, 2), np.array([[1.0, 0], [-1, 1]])
    unit = np.zeros(2), np.ones(2), np.full(2, 0.5)  # The map has slope 1 at the anchor.
    np.testing.assert_allclose(run(lambda z: Box(*unit).constrain(z)[0], free), special.expit(4 * free))
    sheared = ShearedBox(*unit, shear, np.linalg.inv(shear))
    np.testing.assert_allclose(
        run(lambda z: sheared.constrain(z)[0], free), special.expit(4 * free) @ shear.T
    )
    positive = run(lambda z: Box.positive(np.array([True, False]), z.dtype).constrain(z)[0], free)
    np.testing.assert_allclose(positive, np.c_[np.exp(free[:, 0]), free[:, 1]])


def test_a_box_has_its_inverse_and_its_slope(x64):
    box = Box.around(jnp.array([*WIDE, (0, 1), (0, np.inf), (-np.inf, np.inf)]).T, jnp.full(9, 0.3), 0.01)
    for free in jnp.outer(jnp.array([-3, -0.1, 0, 1e-3, 2.5]), jnp.ones(9)):
        (theta, log_slopes), (slopes, _) = jax.jvp(box.constrain, (free,), (jnp.ones(9),))
        np.testing.assert_allclose(box.unconstrain(theta), free, atol=1e-9)
        np.testing.assert_allclose(np.exp(log_slopes), slopes, rtol=1e-9)
    assert 0 < box.constrain(jnp.full(9, -100.0))[0][6] < 1e-200
