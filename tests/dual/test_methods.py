"""The other divergences, the hull repairs, and a user's own of each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxel
from jaxel import Status
from tests.oracles import T3, el_statistic

X = np.random.default_rng(3).lognormal(size=(12, 2))
G = X - X.mean(0) * [1.2, 0.9]


def primal(g, gamma):
    """The least divergence, and its probabilities, straight from the definition."""
    n = len(g)
    balance = optimize.LinearConstraint(np.vstack([np.ones(n), g.T]), *[np.r_[n, np.zeros(g.shape[1])]] * 2)
    found = optimize.minimize(
        lambda r: 2 * (r ** (gamma + 1) - 1).sum() / (gamma * (gamma + 1)),
        np.ones(n),
        jac=lambda r: 2 * r**gamma / gamma,
        method="SLSQP",
        bounds=[(1e-12, None)] * n,
        constraints=balance,
        tol=1e-14,
    )
    return found.fun, found.x / n


@pytest.mark.parametrize(
    ("method", "probabilities", "statistic"),
    [
        ("hellinger", [0.440126, 0.339811, 0.220063], 0.229865),
        ("euclidean", np.array([6, 5, 3]) / 14, 3 / 14),
        (jaxel.CressieRead(1), np.array([6, 5, 3]) / 14, 3 / 14),
        (jaxel.CressieRead(0), [0.435977, 0.346035, 0.217988], 0.224381),
        (jaxel.CressieRead(-1), np.array([4, 3, 2]) / 9, 0.235566),
    ],
)
def test_three_points(method, probabilities, statistic):
    s = jaxel.solve(T3, method)
    np.testing.assert_allclose([*s.probabilities, s.statistic], [*probabilities, statistic], atol=1e-6)


@pytest.mark.filterwarnings("ignore:Values in x were outside bounds")  # From the oracle, in SciPy 1.15.
@pytest.mark.parametrize("gamma", [-3, 2 / 3, 2])
def test_cressie_read_solves_the_primal_problem_even_where_weights_reach_zero(gamma):
    far = X - (0.15 * X.mean(0) + 0.85 * X[X[:, 0].argmax()])
    for g in G, far:
        s, (statistic, probabilities) = jaxel.solve(g, jaxel.CressieRead(gamma)), primal(g, gamma)
        np.testing.assert_allclose(s.statistic, statistic, rtol=1e-6)
        np.testing.assert_allclose(s.probabilities, probabilities, atol=1e-5)
    assert (s.probabilities == 0).any() == (gamma > 0)
    assert jaxel.solve(X - X.min(0), jaxel.CressieRead(gamma)).status == Status.INFEASIBLE


def test_euclidean_is_hotelling_with_no_hull_limit():
    for g in G, X + 1e7:
        mean = g.mean(0)
        s = jaxel.solve(g, "euclidean")
        np.testing.assert_allclose(
            s.statistic, 12 * mean @ np.linalg.solve(np.cov(g.T, ddof=0), mean), rtol=1e-8
        )
    assert jaxel.solve(X + 5, "euclidean").probabilities.min() < 0
    assert jaxel.solve(np.c_[X[:, 0], np.full(12, 0.1)], "euclidean").status == Status.INFEASIBLE
    assert jaxel.solve(G[:, [0, 0]], "euclidean").rank == 1


def balanced_rows(g):
    mean = g.mean(0)
    reach = 1.9 * mean / np.sqrt(mean @ np.linalg.solve(np.cov(g.T), mean))
    return np.vstack([g, -reach, 2 * mean + reach])


def test_balanced_el_adds_its_two_rows():
    for g in G, X + 5:
        s = jaxel.solve(g, "balanced")
        np.testing.assert_allclose(s.statistic, el_statistic(balanced_rows(g)))
        np.testing.assert_allclose(s.probabilities @ balanced_rows(g), 0, atol=1e-9)
    assert jaxel.solve(np.array([-1.0, 0, 1]), "balanced").statistic == 0


def test_adjusted_el_levels_off_at_its_bound():
    np.testing.assert_allclose(jaxel.solve(1e9 + np.arange(20.0), "adjusted").log_ratio, -7.12302, atol=1e-5)


@pytest.mark.parametrize("method", ["hellinger", "euclidean", "adjusted", "balanced"])
def test_counts_are_repeated_rows_and_derivatives_match_differences(method, x64):
    counts = np.r_[0, 1 + np.arange(11) % 3]
    expected = jaxel.solve(G.repeat(counts, 0), method).log_ratio
    log_ratio = jax.jit(jax.value_and_grad(lambda t: jaxel.solve(G - t, method, counts).log_ratio))
    value, slope = log_ratio(0.0)
    np.testing.assert_allclose(value, expected, rtol=1e-9)
    np.testing.assert_allclose(slope, (log_ratio(1e-5)[0] - log_ratio(-1e-5)[0]) / 2e-5, rtol=1e-6)


class Rescaled(jaxel.Divergence):
    def rho(self, v):
        return 7 + 3 * jnp.log(2 + 5 * v)


class Mirrored(jaxel.Augmentation):
    def extra_rows(self, g, counts):
        return -counts @ g / counts.sum()


def test_a_users_own_divergence_and_augmentation():
    near_the_edge = X - (0.001 * X.mean(0) + 0.999 * X[X[:, 0].argmax()])
    for g in G, near_the_edge, X:
        np.testing.assert_allclose(jaxel.solve(g, Rescaled()).statistic, el_statistic(g), rtol=1e-8)
        np.testing.assert_allclose(
            jaxel.solve(g, Mirrored()).statistic, el_statistic(np.vstack([g, -g.mean(0)]))
        )


@pytest.mark.parametrize(
    "build", [lambda: jaxel.Adjusted(0), lambda: jaxel.Balanced(-1), lambda: jaxel.CressieRead(np.nan)]
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match="must be a"):
        build()
