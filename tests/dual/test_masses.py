"""Support, and tiny counts: rows whose probability λ does not give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxel
from jaxel import Status

ENDS = np.array([0.0, 1.0])


def is_feasible(g, support):
    """Whether some balance gives every observed row a weight of at least 1."""
    rows = np.vstack([g, support])
    bounds = [(1, None)] * len(g) + [(0, None)] * len(support)
    return linprog(np.zeros(len(rows)), A_eq=rows.T, b_eq=np.zeros(rows.shape[1]), bounds=bounds).status == 0


def assert_optimal(solution, rows, counts, tolerance):
    """The probabilities balance the rows and reach the log ratio, which a feasible λ shows to be the most."""
    solved = solution.status == Status.CONVERGED
    p, rows, counts = solution.probabilities[solved], rows[solved], counts[solved]
    n, size = counts.shape[1], counts.sum(1, keepdims=True)
    assert (p >= 0).all()
    np.testing.assert_allclose(np.einsum("bn,bnq->bq", p, rows), 0, atol=tolerance)
    reached = (counts * (np.log(p[:, :n]) + np.log(size / counts))).sum(1)
    np.testing.assert_allclose(solution.log_ratio[solved], reached, atol=tolerance)
    slacks = 1 + np.einsum("bnq,bq->bn", rows, solution.multiplier[solved])
    assert (slacks[p > 0] > -tolerance).all()
    bound = -(counts * np.log(np.maximum(slacks[:, :n], 1e-300))).sum(1)
    np.testing.assert_allclose(bound, reached, atol=1e3 * tolerance)


def test_no_events_give_the_binomial_ratio_up_to_the_very_edges():
    rates = np.array([0, 1e-9, 0.05, 0.5, 1 - 1e-9, -1e-30, 1, 1.5])[:, None]
    solution = jaxel.solve((np.zeros(30) - rates)[..., None], support=(ENDS - rates)[..., None])
    assert solution.status.tolist() == [Status.CONVERGED] * 5 + [Status.INFEASIBLE] * 3
    assert (solution.rank == 1).all()
    np.testing.assert_allclose(solution.log_ratio[:5], 30 * np.log1p(-rates[:5, 0]), atol=1e-12)
    np.testing.assert_allclose(solution.support_probability, [*rates[:5, 0], *[np.nan] * 3], atol=1e-13)
    assert (solution.log_ratio[5:] == -np.inf).all()


def test_verdicts_and_optimality_where_rows_tie_lie_on_faces_or_do_not_span():
    rng = np.random.default_rng(0)
    g, support = (rng.integers(-2, 3, (160, rows, 3)).astype(float) for rows in (6, 5))
    g[:40], support[:40] = rng.normal(0.5, 1, (40, 6, 3)), rng.normal(0, 3, (40, 5, 3))
    g[40:80, :, 2] = 0
    g[80:120, 1:] = g[80:120, :1] * rng.integers(-1, 3, (40, 5, 1))
    feasible = np.array([is_feasible(*pair) for pair in zip(g, support, strict=True)])
    turns = rng.normal(size=(160, 3, 3))  # So that no face lies along an axis.
    g, support = g @ turns, support @ turns
    solution = jaxel.solve(g, support=support)
    assert 5 < (~feasible).sum() < 80
    np.testing.assert_array_equal(solution.status, np.where(feasible, Status.CONVERGED, Status.INFEASIBLE))
    assert_optimal(solution, np.hstack([g, support]), np.ones((160, 6)), 1e-9)
    assert (solution.support_probability[feasible] > 0.01).sum() > 40


@pytest.mark.parametrize("tiny", [None, 1e-300])
def test_derivatives_are_those_of_the_closed_form(x64, tiny):
    """Rows at 1 and 2 with counts 3 and c, and a possible one at `low`, which pins λ at 1 / (θ - low)."""

    def solved(v):
        theta, low, count = v
        g, counts = jnp.array([1.0, 2, 7]) - theta, jnp.array([3, count, 0])
        if tiny is None:
            solution = jaxel.solve(g, counts=counts, support=jnp.array([low, low, 9]) - theta)
            return solution.log_ratio, solution.support_probability
        solution = jaxel.solve(g.at[2].set(low - theta), counts=counts.at[2].set(tiny))
        return solution.log_ratio, solution.probabilities[2]

    def exact(v):
        theta, low, count = v
        counts, shrink = jnp.array([3, count]), (theta - low) / (jnp.array([1.0, 2]) - low)
        return counts @ jnp.log(shrink), 1 - counts @ shrink / counts.sum()

    def derivatives(function):
        log_ratio = lambda v: function(v)[0]  # noqa: E731
        both = jax.jit(lambda v: (function(v), jax.jacrev(function)(v), jax.hessian(log_ratio)(v)))
        return np.hstack([np.ravel(x) for x in jax.tree.leaves(both(np.array([0.4, -1, 2.5])))])

    np.testing.assert_allclose(derivatives(solved), derivatives(exact), rtol=1e-9, atol=1e-11)


def test_traced_in_float32_inside_on_the_edge_and_outside():
    def log_ratio(rate):
        return jaxel.solve(jnp.zeros(30) - rate, support=jnp.array([0, 1.0]) - rate).log_ratio

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_ratio)))(jnp.array([0.1, 0, -0.1]))
    np.testing.assert_allclose(values, [30 * np.log(0.9), 0, -np.inf], atol=1e-4)
    np.testing.assert_allclose(slopes, [-30 / 0.9, 0, 0], rtol=1e-4)


def test_gaussian_kernel_weights_are_all_solved():
    x = np.linspace(-1, 1, 400)
    g = np.random.default_rng(0).normal(0, 0.3, (400, 2)) + 1.5 * np.c_[x, x**2 - 0.3]
    counts = np.exp(-(((x[::10, None] - x) / 0.1) ** 2) / 2)
    solution = jaxel.solve(g, counts=counts)
    assert (solution.status == Status.CONVERGED).all()
    assert_optimal(solution, np.broadcast_to(g, (40, 400, 2)), counts, 1e-6)


def test_counts_of_every_size_leave_the_verdict_to_the_hull():
    rng = np.random.default_rng(0)
    g = rng.normal(0.3, 1, (160, 8, 2))
    counts = 10 ** -(rng.uniform(0, 1, (160, 8)) * rng.choice([12, 20, 40, 300], (160, 1)))
    counts[:, 0] = 1
    feasible = np.array([is_feasible(rows, rows[:0]) for rows in g])
    solution = jaxel.solve(g, counts=counts)
    np.testing.assert_array_equal(solution.status, np.where(feasible, Status.CONVERGED, Status.INFEASIBLE))
    assert_optimal(solution, g, counts, 1e-6)


@pytest.mark.parametrize("method", ["el", "et", "etel"])
def test_two_rows_have_their_probabilities_fixed_whatever_their_counts(method):
    counts = np.c_[np.full(6, 5.0), 10.0 ** -np.array([0, 9, 14, 30, 100, 300])]
    p, size = np.array([0.25, 0.75]), counts.sum(1, keepdims=True)
    logs = np.log(p * size) - np.log(counts)
    expected = -size[:, 0] * (logs @ p) if method == "et" else (counts * logs).sum(1)
    solution = jaxel.solve([3.0, -1], method, counts)
    np.testing.assert_allclose(solution.log_ratio, expected, rtol=1e-9)
    np.testing.assert_allclose(solution.probabilities, np.tile(p, (6, 1)), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"support": [-1.0], "method": "et"}, "support is for method='el', not ET"),
        ({"support": [-1.0], "method": "adjusted"}, "support is for method='el', not Adjusted"),
        ({"support": np.ones((2, 3))}, r"support must have shape \(\.\.\., m, 1\)"),
        ({"support": np.ones((2, 1, 1)), "counts": np.ones((3, 2))}, "batch axes of support"),
        ({"support": [np.nan]}, "support"),
    ],
)
def test_bad_support_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxel.solve([1.0, 2.0], **options)
