"""`fit` under `jit`, `vmap` and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxel
from jaxel import Status, models
from tests.oracles import table
from tests.textbook import chi2_fit

X = table("skewed.csv").x.to_numpy()
DIRECTION = np.random.default_rng(0).normal(size=40)


def central_difference(function, step=1e-4):
    return (function(step) - function(-step)) / (2 * step)


def test_a_batch_in_float32_gives_each_its_answer_or_its_status():
    samples = np.stack([X, X**2, np.where(np.arange(40) == 3, np.nan, X), 100 + X]).astype(np.float32)

    def analyse(x):
        fit = chi2_fit(models.mean(x))
        test = fit.test(3.0, calibration="f")
        return fit.params[0], fit.confint("mean"), test.p_value, fit.p_values(), fit.status, test.status

    *numbers, statuses, test_statuses = jax.jit(jax.vmap(analyse))(samples)
    assert statuses.tolist() == [0, 0, Status.NON_FINITE, 0]
    assert test_statuses.tolist() == [0, 0, Status.NON_FINITE, Status.INFEASIBLE]
    for i in 0, 1, 3:
        for found, expected in zip(numbers, analyse(samples[i]), strict=False):
            assert found.dtype == np.float32
            np.testing.assert_allclose(found[i], expected, rtol=2e-4)
    assert all(np.isnan(found[2]).all() for found in numbers)


def test_the_upper_end_for_a_mean_loss_has_the_worst_case_weights_as_its_gradient(x64):
    def upper(x):
        return chi2_fit(models.mean(x)).confint("mean")[1]

    def second_order(x):  # Inside `scan`, where JAX 0.10 forgets a custom derivative after one use.
        return jax.lax.scan(lambda _, x: (None, upper(x)), None, x[None])[1][0]

    gradient, curvature = jax.jit(lambda x: jax.jvp(jax.grad(second_order), (x,), (DIRECTION,)))(X)

    def weights(t):
        return jaxel.solve(X + t * DIRECTION - upper(X + t * DIRECTION)).probabilities

    np.testing.assert_allclose(gradient, weights(0), rtol=1e-6)
    np.testing.assert_allclose(curvature, central_difference(weights), atol=1e-7)


def unit_variance(theta, x):
    deviation = x - theta[0]
    return deviation, deviation**2 - theta[1], deviation**3 / 20 - 1


@pytest.mark.parametrize("method", ["el", "gmm"])
def test_every_result_of_an_overidentified_fit_is_differentiable(method, x64):
    def results(t):
        fit = chi2_fit(jaxel.Model(unit_variance, X + t * DIRECTION, [3.0, 5.0]), method)
        numbers = [fit.params, fit.std_errors, fit.overidentification.statistic]
        if method == "el":
            numbers += [fit.confint("theta[0]"), fit.test({"theta[1]": 4 + t}).statistic]
        return jnp.hstack(numbers)

    values, slopes = jax.jit(lambda t: jax.jvp(results, (t,), (1.0,)))(0.0)
    np.testing.assert_allclose(values, results(0.0), rtol=1e-6)
    np.testing.assert_allclose(slopes, central_difference(results, 1e-3), rtol=1e-4, atol=1e-6)


def test_moments_may_close_over_a_traced_value(x64):
    def estimate(power):
        return chi2_fit(jaxel.Model(lambda theta, x: x**power - theta, X, 0.0)).params[0]

    np.testing.assert_allclose(jax.jit(jax.grad(estimate))(0.5), (X**0.5 * np.log(X)).mean())


def test_a_fit_made_eagerly_answers_traced_questions():
    fit = chi2_fit(models.mean(X))
    values = jnp.array([3.0, 4.0])
    found = jax.jit(jax.vmap(lambda value: fit.test(value).statistic))(values)
    np.testing.assert_allclose(found, [fit.test(value).statistic for value in (3.0, 4.0)], rtol=1e-4)


def test_nearby_sizes_and_other_questions_compile_nothing(wage_fit, wages, compilations):
    wage_fit.confint()
    with compilations() as seen:
        fit = chi2_fit(models.regression("wage ~ educ + exper + union", wages[:101]))
        (
            fit.test("educ = exper = 0.6"),
            fit.test({"union": 0}),
            fit.confint("educ", 0.9),
            fit.confidence_set("exper"),
        )
    assert not seen
