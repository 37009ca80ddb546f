"""Small integer problems, in which boundaries and ties abound. `--hypothesis-profile=long` tries more."""

import jax
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import jaxel
from jaxel import Status
from tests.oracles import are_inside, el_statistic, is_inside, precise_log_ratio

METHODS = st.sampled_from(["el", "etel"])


def integers(shape, lowest=-3, highest=3):
    return arrays(np.int64, shape, elements=st.integers(lowest, highest), fill=st.nothing())


PROBLEMS = st.integers(2, 9).flatmap(lambda n: integers((n, 3)))


def assert_same(found, expected):
    np.testing.assert_array_equal(found.status, expected.status)
    np.testing.assert_allclose(found.log_ratio, expected.log_ratio, rtol=1e-8, atol=1e-10)


@given(PROBLEMS, integers((3, 3), -1, 1), METHODS)
def test_the_verdict_is_the_exact_one(g, mixing, method):
    g = g @ mixing
    inside, solution = are_inside(g[None])[0], jaxel.solve(g, method)
    assert inside == is_inside(g)
    assert solution.status == (Status.CONVERGED if inside else Status.INFEASIBLE)
    assert solution.rank == np.linalg.matrix_rank(g)
    if inside and solution.rank == 3:
        np.testing.assert_allclose(solution.log_ratio, float(precise_log_ratio(g, method)), 1e-8, 1e-10)


@given(PROBLEMS, integers((3, 3), -9, 9), st.randoms(use_true_random=False), METHODS)
def test_maps_row_order_and_repeated_columns_change_nothing(g, mixing, random, method):
    assume(abs(np.linalg.det(mixing)) > 0.5)
    order = random.sample(range(len(g)), len(g))
    assert_same(jaxel.solve((g @ mixing)[order] * [1, 2.0**-40, 2.0**70], method), jaxel.solve(g, method))
    assert_same(jaxel.solve(g[:, [0, 1, 0]], method), jaxel.solve(g * [1, 1, 0], method))


@given(integers((7, 3)), integers(7, 0, 2), METHODS)
def test_counts_are_repeated_rows_and_uncounted_padding_is_nothing(g, counts, method):
    assume(counts.any())
    padded = np.where(counts[:, None] > 0, g, 1e200)
    assert_same(jaxel.solve(padded, method, counts), jaxel.solve(np.repeat(g, counts, 0), method))


@given(integers((8, 3)), integers((5, 8, 3)), st.integers(0, 5), st.sampled_from([1, 1e300, np.nan]))
def test_the_rest_of_a_batch_changes_nothing(g, others, place, factor):
    batch, alone = jaxel.solve(np.insert(others * factor, place, g, 0)), jaxel.solve(g)
    assert batch.status[place] == alone.status
    np.testing.assert_allclose(batch.log_ratio[place], alone.log_ratio, rtol=1e-10, atol=1e-12)


@given(st.integers(3, 30).flatmap(lambda n: integers(n, 0, 5)), st.floats(0.5, 0.999))
def test_a_test_at_an_end_gives_the_intervals_level(x, level):
    assume(np.ptp(x) > 0)
    fit = jaxel.fit(jaxel.models.mean(x))
    for end in np.ravel(fit.confint(level=level)):
        np.testing.assert_allclose(fit.test(end).p_value, 1 - level, rtol=1e-5)
    for end in np.ravel(fit.confint(level=level, calibration="chi2")):
        np.testing.assert_allclose(fit.test(end, calibration="chi2").p_value, 1 - level, rtol=1e-5)
        np.testing.assert_allclose(el_statistic(x - end), stats.chi2.ppf(level, 1), rtol=1e-5)


gradient = jax.jit(jax.grad(lambda g: jaxel.solve(g).log_ratio))


@given(integers((6, 2)), integers((9, 2)))
def test_derivatives_match_differences(x64, rows, direction):
    g, step = np.vstack([rows, [[1, 0], [0, 1], [-1, -1]]]) * 1.0, 1e-6  # The last rows surround 0.
    ahead, behind = (-el_statistic(g + side * step * direction) / 2 for side in (1, -1))
    np.testing.assert_allclose((gradient(g) * direction).sum(), (ahead - behind) / (2 * step), 1e-5, 1e-6)
