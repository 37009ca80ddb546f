"""The search alone, on functions of (t, u) whose profile over u is known. Each runs in both ways."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

from jaxel.runtime.arrays import on_host, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.execute import Effort
from jaxel.runtime.precision import float64_scope
from jaxel.runtime.status import Status
from jaxel.search.landscape import NUM_DIRECTIONS, Jagged, Landscape, Probe, Smooth, Survey
from jaxel.search.path import Trail
from jaxel.search.pieces import Queries, Ray, Splitting, explore
from jaxel.search.restarts import least_minimum

LEVEL = 3.84


@pytest.fixture(params=["stepped", "compiled"])
def run(request):
    def drive(work):
        with float64_scope():
            if request.param == "compiled":
                return jax.device_get(jax.jit(work)())
            with on_host():
                return work()

    return drive


def landscape(function, free=(0.0, 1.0), jagged=False, valleys=False):
    """A relaxation moves the function along t."""

    @compiled
    def probe(z, relaxation, near):
        value, gradient = jax.value_and_grad(lambda z: function(z[0] - relaxation[0], z[1]))(z)
        return Probe(value, gradient, relaxation, jnp.array(False))

    @compiled
    def values(cloud, relaxation):
        return function(*cloud.T), jnp.zeros(len(cloud), bool)

    def along_u(point, distance, in_doubt):
        return Survey(xp.array(True), xp.tile(xp.array([0.0, 1.0]), (NUM_DIRECTIONS, 1)))

    return Landscape(
        function=Jagged(values) if jagged else Smooth(probe),
        free=xp.diag(xp.array(free)),
        minimum=xp.array(0.0),
        resolution=xp.array(1e-14),
        q=1,
        relaxation=lambda z: z[:1],
        is_out_of_bounds=lambda z: xp.array(False),
        survey=along_u if valleys else None,
    )


def trails(function, tests=(), splits=False, **options):
    """Of the lower and upper ends, and then of a test at each of these values of t."""
    targets = xp.array([-1.0, 1.0, *tests])
    is_test = xp.arange(len(targets)) >= 2
    queries = Queries(
        xp.where(is_test, xp.inf, LEVEL), is_test, xp.zeros_like(is_test), xp.ones_like(is_test)
    )

    def ray_of(index):
        direction = xp.array([1.0, 0.0]) * xp.sign(targets[index])
        return Ray(landscape(function, **options), xp.zeros(2), direction, abs(targets[index]))

    splitting = Splitting(rival=xp.array(0.0), has_valleys=False) if splits else None
    return explore(ray_of, queries, Trail.blank(2, 1, np.float64), splitting, Effort.PLAIN)


def test_a_curved_valley_that_ends_in_a_wall(run):
    def function(t, u):
        return jnp.where(t < 1.5, t**2 + (u - t**2 / 2) ** 2, jnp.inf)

    found = run(lambda: trails(function, tests=[-9.0, 2.0]))
    assert found.status.tolist() == [Status.CONVERGED] * 3 + [Status.INFEASIBLE]
    np.testing.assert_allclose(found.distance[:2], [LEVEL**0.5, 1.5], atol=1e-8)
    np.testing.assert_allclose(found.point.z[0], [-(LEVEL**0.5), LEVEL / 2], atol=1e-4)
    np.testing.assert_allclose([found.point.value[2], found.point.z[2, 1]], [81, 40.5], atol=1e-4)


def test_a_set_in_pieces_on_one_side_and_unbounded_on_the_other(run):
    def profile(t):
        return jnp.where(t > 0, t**2 * jnp.exp(-(t**2) / 20) + (t / 30) ** 2, 2 * t**2 / (2 + t**2))

    found = run(lambda: trails(lambda t, u: profile(t) + u**2, splits=True))
    assert found.status.tolist() == [Status.CONVERGED] * 2
    assert found.num_crossings.tolist() == [0, 3]
    with float64_scope():
        expected = [brentq(lambda t: profile(t) - LEVEL, *ends) for ends in [(0, 4), (4, 20), (20, 99)]]
    np.testing.assert_allclose(found.crossings[1, :3], expected, rtol=1e-7)


def two_valleys(t, u):
    return jnp.minimum(t**2 + u**2, 2 + t**2 / 9 + (u - 4) ** 2)


def test_restarts_find_the_lower_valley_that_one_path_misses(run):
    alone, restarted = run(lambda: [trails(two_valleys, [3.0], valleys=flag) for flag in (False, True)])
    np.testing.assert_allclose([alone.distance[1], alone.point.value[2]], [LEVEL**0.5, 9], atol=1e-7)
    np.testing.assert_allclose(restarted.distance[:2], 3 * (LEVEL - 2) ** 0.5, atol=1e-7)
    np.testing.assert_allclose(restarted.point.value[2], 3, atol=1e-7)


@pytest.mark.parametrize("starts", [[[5.0, -1.0], [0.5, 6.0]], [[0.5, 6.0], [-0.5, -2.0]]])
def test_the_least_of_several_minima_even_from_a_start_behind_a_wall(run, starts):
    def function(t, u):
        return jnp.where(abs(t) < 1, two_valleys(t, u), jnp.inf)

    starts = np.array(starts)
    best, rival = run(lambda: least_minimum(landscape(function, free=(1.0, 1.0)), starts, Effort.PLAIN))
    assert best.status == Status.CONVERGED
    np.testing.assert_allclose([*best.point.z, rival], [0, 0, 2], atol=1e-6)


def test_a_step_function_crosses_at_its_jump(run):
    def function(t, u):
        return (jnp.floor(4 * t) ** 2 + jnp.round(4 * (u - t / 3)) ** 2) / 16

    found = run(lambda: trails(function, tests=[1.3], jagged=True))
    np.testing.assert_allclose(found.distance[:2], [1.75, 2], atol=1e-3)
    assert found.point.value[2] == 25 / 16
