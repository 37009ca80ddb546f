import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxel
from jaxel import Status
from tests.oracles import HARD, is_inside, precise_log_ratio, root_log_ratio

METHODS = ["el", "et", "etel"]


def skewed(*shape, seed=0):
    return np.random.default_rng(seed).exponential(size=shape) - 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "q"), [(9, 1), (61, 3), (700, 8), (333, 9), (2000, 50), (40_001, 2)])
def test_every_layout_agrees_with_a_general_root_finder(n, q, method):
    g = skewed(n, q)
    s = jaxel.solve(g, method)
    np.testing.assert_allclose(s.log_ratio, root_log_ratio(g, method), rtol=1e-8)
    np.testing.assert_allclose(s.probabilities @ g, 0, atol=1e-10)
    assert s.rank == q


@pytest.mark.parametrize(
    ("n", "q", "method"), [(30, 2, "el"), (30, 2, "etel"), (90, 10, "et"), (35_000, 1, "el")]
)
def test_counts_are_repeated_rows(n, q, method):
    g, counts = skewed(n, q), np.random.default_rng(1).integers(0, 4, n)
    s = jaxel.solve(g, method, counts)
    np.testing.assert_allclose(s.log_ratio, root_log_ratio(np.repeat(g, counts, 0), method), rtol=1e-8)
    np.testing.assert_allclose(s.probabilities @ np.c_[np.ones(n), g], [1] + [0] * q, atol=1e-10)
    assert (s.probabilities[counts == 0] == 0).all()


@pytest.mark.parametrize("method", ["el", "etel"])
def test_units_maps_and_repeated_columns_change_nothing(method):
    g = skewed(30, 3)
    expected = float(precise_log_ratio(g, method))
    units = np.array([[1e-300, 1, 1e300], [1e-160] * 3, [1e160] * 3, [-1e-9, 1e9, 1]])
    mixed = g @ [[1, 1, 1], [0, 1e-5, 0], [0, 0, 1e-5]]
    s = jaxel.solve(np.stack([*(g * units[:, None]), mixed, g[::-1]]), method)
    np.testing.assert_allclose(s.log_ratio, expected, rtol=1e-8)
    np.testing.assert_allclose(s.multiplier[:4] * units, np.tile(s.multiplier[-1], (4, 1)), rtol=1e-8)
    repeated = jaxel.solve(np.c_[g[:, 0], 2 * g[:, 0], g[:, 1:], g.sum(1) / 3], method)
    assert repeated.rank == 3
    np.testing.assert_allclose(repeated.log_ratio, expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("q", "dtype", "reach"), [(3, np.float64, 160), (9, np.float64, 160), (3, np.float32, 22)]
)
def test_units_whose_squares_are_at_the_ends_of_the_range(q, dtype, reach):
    g, exponents = skewed(60, q), np.linspace(reach - 10, reach, 200)
    batch = np.tile(g, (400, 1, 1))
    batch[..., 1] *= 10 ** np.r_[exponents, -exponents][:, None]
    s = jaxel.solve(batch if dtype is np.float64 else jnp.asarray(batch), "etel")
    np.testing.assert_allclose(
        s.log_ratio, root_log_ratio(g, "etel"), rtol=1e-9 if dtype is np.float64 else 1e-4
    )


def test_shares_that_sum_to_one_only_after_rounding_lose_a_rank():
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 30)
    s = jaxel.solve(shares - [0.3, 0.3, 0.4])
    assert s.rank == 2
    np.testing.assert_allclose(s.log_ratio, root_log_ratio(shares[:, :2] - 0.3), rtol=1e-8)


def test_an_outlier_does_not_hide_the_rank_of_the_other_rows():
    g = skewed(30, 3)
    g[0, :2] = 1e13
    s = jaxel.solve(g)
    assert s.rank == 3
    np.testing.assert_allclose(s.log_ratio, float(precise_log_ratio(g)), rtol=1e-3)


def test_tilting_past_an_outlier():
    case = HARD["outlier-1e8"]
    g = np.array(case["data"]["x"]) - [-0.3, 0.1]
    np.testing.assert_allclose(
        jaxel.solve(g, "etel").log_ratio, float(precise_log_ratio(g, "etel")), rtol=1e-9
    )


@pytest.mark.parametrize(("method", "dtype"), [("el", np.float64), ("etel", np.float64), ("el", np.float32)])
def test_verdicts_on_integer_problems_match_a_linear_program(method, dtype):
    rng = np.random.default_rng(0)
    g = rng.integers(-2, 4, (400, 7, 3)) * (rng.random((400, 7, 3)) < 0.75)
    g[:200, :, 0] = abs(g[:200, :, 0]) * (rng.random((200, 7)) < 0.3)  # These have 0 on a face.
    g[::2] = g[::2] @ rng.integers(-3, 4, (200, 3, 3))
    inside = np.array([is_inside(one) for one in g])
    assert 50 < inside.sum() < 350
    s = jaxel.solve(g if dtype is np.float64 else jnp.asarray(g, dtype), method)
    np.testing.assert_array_equal(s.status, np.where(inside, Status.CONVERGED, Status.INFEASIBLE))
    np.testing.assert_array_equal(s.rank, np.linalg.matrix_rank(g))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(50, 2), (400, 12), (200_000, 2)])
def test_float32_keeps_its_dtype_and_most_of_its_digits(shape, method):
    g = jnp.asarray(skewed(*shape) + 2 / np.sqrt(np.prod(shape)), jnp.float32)
    s = jaxel.solve(g, method)
    assert s.log_ratio.dtype == s.statistic.dtype == s.probabilities.dtype == jnp.float32
    np.testing.assert_allclose(s.log_ratio, root_log_ratio(np.float64(g), method), rtol=2e-4)


def awkward_batch(size, n, q):
    """Skewed problems, among them infeasible, singular and non-finite ones."""
    g = np.random.default_rng(2).lognormal(size=(size, n, q)) - np.exp(0.5)
    g[::7] += 3
    g[3::11, :, -1] = g[3::11, :, 0]
    g[5, 0, 0] = np.nan
    return g


@pytest.mark.parametrize(("size", "n", "q"), [(700, 12, 2), (13, 600, 2), (50, 70, 10)])
def test_a_batch_equals_a_loop(size, n, q, x64):
    g = awkward_batch(size, n, q)
    looped = [jaxel.solve(one) for one in np.delete(g, 5, 0)]
    for batch in jaxel.solve(g), jax.jit(jax.vmap(jaxel.solve))(g):
        assert batch.status[5] == Status.NON_FINITE
        assert np.isnan(batch.log_ratio[5])
        for field in "log_ratio", "status", "multiplier":
            expected = [getattr(one, field) for one in looped]
            np.testing.assert_allclose(
                np.delete(np.asarray(getattr(batch, field)), 5, 0), expected, 1e-8, 1e-10
            )


def test_a_batch_split_over_threads_keeps_its_order():
    p = np.linspace(0.05, 0.95, 30_001)
    s = jaxel.solve(np.repeat([1.0, 0.0], [30, 70])[:, None] - p[:, None, None])
    np.testing.assert_allclose(s.log_ratio, 30 * np.log(p / 0.3) + 70 * np.log((1 - p) / 0.7), 1e-10, 1e-12)


def test_g_and_counts_broadcast_against_each_other(x64):
    g, counts = skewed(3, 25, 2), np.random.default_rng(3).integers(0, 4, (150, 25))
    expected = [jaxel.solve(np.tile(one, (150, 1, 1)), counts=counts).log_ratio for one in g]

    def log_ratio(g, counts):
        return jaxel.solve(g, counts=counts).log_ratio

    np.testing.assert_allclose(expected[1][0], root_log_ratio(np.repeat(g[1], counts[0], 0)), rtol=1e-8)
    np.testing.assert_allclose(log_ratio(g[:, None], counts), expected, rtol=1e-10)
    np.testing.assert_allclose(log_ratio(g[0], counts), expected[0], rtol=1e-10)
    nested = jax.vmap(jax.vmap(log_ratio, (None, 1)), (0, None))
    np.testing.assert_allclose(nested(g, counts.T), expected, rtol=1e-10)


def test_vmap_reaches_one_batched_solve_without_copying_a_shared_g():
    g = jnp.zeros((25, 2))
    compiled = jax.jit(jax.vmap(lambda c: jaxel.solve(g, counts=c).log_ratio)).lower(jnp.ones((999, 25)))
    assert "999x25x2" not in compiled.as_text()
    assert "999x25x" in compiled.as_text()


def test_an_empty_batch():
    assert jaxel.solve(np.zeros((0, 5, 2))).multiplier.shape == (0, 2)
    assert jax.jit(jaxel.solve)(jnp.zeros((0, 5, 2))).log_ratio.shape == (0,)


def test_nearby_sizes_share_compiled_code(compilations):
    jax.clear_caches()
    with compilations() as seen:
        for n in range(50, 501):
            jaxel.solve(skewed(n, 1))
    assert 1 <= len(seen) <= 10
