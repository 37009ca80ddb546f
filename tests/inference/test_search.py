"""What the searches over θ must not get wrong: the hypothesis itself, other optima, and derivatives."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxel
from jaxel import Status, models
from jaxel.inference.profile import answer_queries
from jaxel.inference.queries import Query
from jaxel.runtime.execute import Effort
from tests.oracles import CRITICAL, el_statistic, least
from tests.textbook import chi2_fit

CHI2 = {"calibration": "chi2"}


def euler(theta, row):
    return (theta[0] * row["growth"] ** -theta[1] * row["return"] - 1) * row["instruments"]


def economy(seed):
    """A discount near 0 and a huge risk aversion can balance these moments, but a discount of 0 cannot."""
    shocks, log_growth = np.random.default_rng(seed).normal(size=(2, 201)), np.zeros(201)
    for t in range(1, 201):
        log_growth[t] = 0.4 * log_growth[t - 1] + 0.02 * shocks[0, t]
    growth, returns = np.exp(log_growth), np.exp(2 * log_growth + 0.03 * shocks[1] - 0.03**2 / 2) / 0.97
    instruments = np.c_[np.ones(200), growth[:-1], returns[:-1]]
    return {"growth": growth[1:], "return": returns[1:], "instruments": instruments}


def euler_fit(data):
    return chi2_fit(jaxel.Model(euler, data, np.array([0.9, 1.0]), names=["discount", "risk"]))


@pytest.mark.parametrize("seed", [0, 2, 4, 6, 8, 10])
def test_an_answer_satisfies_its_hypothesis_exactly(seed):
    data = economy(seed)
    fit = euler_fit(data)
    at_zero = fit.test("discount = 0", **CHI2)
    assert (at_zero.status, at_zero.statistic) == (Status.INFEASIBLE, np.inf)

    near_zero = fit.test({"discount": 1e-6}, **CHI2)
    assert near_zero.params[0] == 1e-6
    columns = {name: values.reshape(200, -1) for name, values in data.items()}
    expected = el_statistic(euler(near_zero.params, columns)) - el_statistic(euler(fit.params, columns))
    np.testing.assert_allclose(near_zero.statistic, expected, rtol=1e-6)


def discount_of(theta):
    return theta[0]


def test_a_hypothesis_that_only_rounding_makes_feasible_is_not_accepted():
    for seed in 0, 2, 4, 6, 8, 10:
        try:
            statistic = euler_fit(economy(seed)).test(lhs=discount_of, **CHI2).statistic
        except jaxel.NumericalError:
            statistic = np.nan
        assert not np.isfinite(statistic)


def two_roots(theta, row):
    return row[0] - theta[0] ** 2, row[1] - theta[0], row[2] - theta[1]


def test_a_value_that_fits_better_than_the_estimate_is_reported():
    x = np.random.default_rng(1).normal(size=(100, 3))
    x = (x - x.mean(0)) * [1.5, 30, 1] + [4, -2, 0]  # The moments balance exactly at (-2, 0).
    fit = chi2_fit(jaxel.Model(two_roots, x, np.array([2.0, 0.0]), names=["a", "b"]))
    assert fit.params[0] > 0
    for question in (
        lambda: fit.test("a = -2", **CHI2),
        lambda: fit.test([-2, 0], **CHI2),
        lambda: fit.confidence_set("a", **CHI2),
    ):
        with pytest.raises(jaxel.NumericalError, match="fits the moments better than the estimate"):
            question()
    refitted = chi2_fit(jaxel.Model(two_roots, x, np.array([-2.5, 0.0]), names=["a", "b"]))
    np.testing.assert_allclose(refitted.test("a = -2", **CHI2).statistic, 0, atol=1e-9)

    # The worse root is then a second piece of the set, past a stretch that is infeasible.
    _, piece = refitted.confidence_set("a", **CHI2)
    for end in piece:
        found, _ = least(lambda b, a=end: el_statistic(np.c_[two_roots([a, b[0]], x.T)]), 0, 0.1)
        np.testing.assert_allclose(found, CRITICAL, rtol=1e-5)


def weakly_instrumented(seed):
    rng = np.random.default_rng(seed)
    z, (u, v) = rng.normal(size=60), rng.normal(size=(2, 60))
    x = z * np.sqrt([1, 3, 6][seed % 3] / 60) + 0.8 * u + 0.6 * v + [0, 0, 0.3, 1][seed % 4]
    return x + u, np.c_[np.ones(60), x], np.c_[np.ones(60), z]


@pytest.mark.parametrize("seed", [2, 38, 82, 109, 118, 140])
def test_an_intercepts_set_has_both_half_lines(seed):
    """In these samples, one half-line lies in a valley of the profile that does not hold the estimate."""
    y, x, z = weakly_instrumented(seed)
    fit = chi2_fit(models.iv(y, x, z))

    def profile(intercept):
        def statistic(angle):
            rest = (y - intercept) / max(abs(intercept), 1)
            return el_statistic(z * (np.cos(angle) * rest - np.sin(angle) * x[:, 1])[:, None])

        angles = np.linspace(0, np.pi, 60)  # Every slope, as a tangent.
        best = min(angles, key=statistic)
        return optimize.minimize_scalar(statistic, bounds=(best - 0.06, best + 0.06)).fun

    pieces = fit.confidence_set("beta[0]", **CHI2)
    ends = np.ravel(pieces)
    assert (ends[0], ends[-1]) == (-np.inf, np.inf)
    np.testing.assert_allclose([profile(end) for end in ends[1:-1]], CRITICAL, rtol=1e-4)
    for value in fit.params[0] + fit.std_errors[0] * np.array([-100, -10, -2, 2, 10, 100]):
        inside = any(lower <= value <= upper for lower, upper in pieces)
        assert inside == (profile(value) <= CRITICAL)
        assert inside == (fit.test({"beta[0]": value}, **CHI2).p_value >= 0.05)
    with warnings.catch_warnings(category=jaxel.PiecesWarning, action="ignore"):
        np.testing.assert_array_equal(fit.confint("beta[0]", **CHI2), [-np.inf, np.inf])


def test_the_ends_for_equal_values_move_with_their_mean():
    @jax.jit
    @jax.jacrev
    def slopes(x, counts, weights):
        return chi2_fit(models.mean(x, counts=counts, sampling_weights=weights)).confint("mean", **CHI2)

    uneven, even = np.arange(10.0) % 4, np.ones(10)
    for value in 0.0, np.log(2):
        for counts, weights in (even, even), (uneven, even), (even, uneven):
            shares = counts * weights / (counts @ weights)
            np.testing.assert_allclose(
                slopes(np.full(10, value, np.float32), counts, weights), [shares] * 2, atol=1e-6
            )


def test_the_ends_of_a_difference_move_with_a_group_of_equal_values(x64):
    y = np.random.default_rng(0).exponential(size=12)

    def ends(x):
        return chi2_fit(models.two_sample(x, y)).confint("difference", **CHI2)

    np.testing.assert_allclose(jax.jit(jax.jacfwd(ends))(jnp.full(8, 0.3)), np.full((2, 8), -1 / 8))


def test_an_end_is_differentiable_in_the_critical_value(x64):
    objective = chi2_fit(models.iv(*weakly_instrumented(5)))._fitted.objective
    no = np.zeros(2, bool)

    def ends(critical):
        queries = Query(
            np.array([[[0.0, 1]]] * 2), np.array([[-1.0], [1]]), jnp.full(2, critical), no, no, ~no
        )
        return answer_queries(objective, queries, None, Effort.PLAIN).end[:, 0]

    with_slopes = jax.jit(lambda critical: jax.jvp(ends, (critical,), (1.0,)))
    differences = (with_slopes(1.001)[0] - with_slopes(0.999)[0]) / 0.002
    np.testing.assert_allclose(with_slopes(1.0)[1], differences, rtol=1e-4)
    assert differences[0] < 0 < differences[1]


def test_a_useless_instrument_leaves_a_gap_far_narrower_than_a_standard_error():
    z, v, noise = np.random.default_rng(0).normal(size=(3, 50))
    z -= z.mean()
    x = v - 0.99 * z * (z @ v) / (z @ z)
    fit = chi2_fit(models.iv("y ~ [x ~ z]", {"y": 1.8 * x + 0.6 * noise + 0.2 * z, "x": x, "z": z}))
    (_, below), (above, _) = fit.confidence_set("x", 0.8)
    assert below < 1.8 < above < below + fit.std_errors[1] / 100
    np.testing.assert_allclose([fit.test({"x": end}).p_value for end in (below, above)], 0.2, rtol=1e-3)
