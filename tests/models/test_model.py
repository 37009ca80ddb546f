import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxel
from tests.oracles import T3, root_log_ratio

RNG = np.random.default_rng(0)
X, Y = RNG.exponential(size=37), RNG.normal(size=37)


def deviation(theta, x):
    return x - theta


def mean_and_variance(theta, row):
    return row["x"] - theta["mean"], (row["x"] - theta["mean"]) ** 2 - theta["spread"][0]


@pytest.mark.parametrize("method", ["el", "et", "etel"])
def test_log_ratio_is_float64_numpy_despite_padding(method):
    value = jaxel.models.mean(1e8 + X).log_ratio(1e8 + 1.25, method)
    assert type(value) is np.float64
    np.testing.assert_allclose(value, root_log_ratio((1e8 + X - (1e8 + 1.25))[:, None], method), rtol=1e-9)


def test_a_pytree_parameter_and_a_frame_with_unused_columns():
    frame = pd.DataFrame({"x": X, "label": "a", "gaps": np.nan, "time": 1e9 + np.arange(37)})
    model = jaxel.Model(mean_and_variance, frame, {"spread": [1.0], "mean": 0})
    expected = root_log_ratio(np.c_[X - 1.1, (X - 1.1) ** 2 - 1.3])
    assert model.names == ("mean", "spread[0]")
    np.testing.assert_allclose(model.log_ratio({"mean": 1.1, "spread": [1.3]}), expected, rtol=1e-9)
    np.testing.assert_allclose(model.log_ratio([1.1, 1.3]), expected, rtol=1e-9)
    np.testing.assert_allclose(jax.jit(model.log_ratio)(np.array([1.1, 1.3])), expected, rtol=1e-4)


def test_names():
    assert jaxel.models.mean(X).names == ("mean",)
    assert jaxel.models.mean(np.c_[X, Y]).names == ("mean[0]", "mean[1]")
    assert jaxel.models.mean(pd.DataFrame({"a": X, "b": Y})).names == ("a", "b")
    assert jaxel.Model(deviation, X, 0, names=["centre"]).names == ("centre",)


def test_transformations_under_the_default_float32():
    model = jaxel.models.mean(T3)
    np.testing.assert_allclose(jax.jit(model.log_ratio)(0.0), np.log(8 / 9), rtol=1e-5)
    np.testing.assert_allclose(
        jax.vmap(jax.grad(model.log_ratio))(jnp.array([0.0, 3.0])), [0.75, 0], rtol=1e-5
    )
    np.testing.assert_allclose(jax.jit(lambda model: model.log_ratio(0.0))(model), np.log(8 / 9), rtol=1e-5)
    in_data = jax.grad(lambda x: jaxel.models.mean(x).log_ratio(0.0))(jnp.array(T3))
    np.testing.assert_allclose(in_data, -0.25 / (1 + T3 / 4), rtol=1e-5)
    np.testing.assert_allclose(model.log_ratio(0.0), np.log(8 / 9), rtol=1e-13)


@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.jit(jax.grad(f))], ids=["grad", "jit"])
def test_moments_may_close_over_a_traced_value(transform):
    def log_ratio(shift):
        return jaxel.Model(lambda theta, x: x - theta - shift, T3, 0.0).log_ratio(0.0)

    np.testing.assert_allclose(transform(log_ratio)(0.0), 0.75, rtol=1e-5)


def test_float32_refuses_data_that_it_would_blur():
    with pytest.raises(ValueError, match="float32 would round away"):
        jax.jit(jaxel.models.mean(1e8 + X).log_ratio)(1e8)


def test_padding_gives_no_nan_gradient_in_moments_undefined_at_zero(x64):
    model = jaxel.Model(lambda theta, x: jnp.log(x * theta), X, 1.0)
    np.testing.assert_allclose(
        jax.grad(lambda theta: model.padded().log_ratio(theta))(1.5),
        (root_log_ratio(np.log(X * 1.50001)[:, None]) - root_log_ratio(np.log(X * 1.49999)[:, None])) / 2e-5,
        rtol=1e-6,
    )


def test_counts_weights_and_clusters():
    rng = np.random.default_rng(1)
    counts, weights, labels = rng.integers(0, 4, 37), rng.uniform(1, 5, 37), np.arange(37) % 9
    g = (X - 1.1)[:, None]

    def log_ratio(**options):
        return jaxel.models.mean(X, **options).log_ratio(1.1, "etel")

    summed = np.bincount(labels, counts * weights * g[:, 0])[:, None]
    found = [
        log_ratio(counts=counts),
        log_ratio(sampling_weights=1e6 * weights),
        log_ratio(counts=counts, sampling_weights=weights, cluster=[f"school {label}" for label in labels]),
    ]
    rows = [np.repeat(g, counts, 0), g * weights[:, None], summed]
    np.testing.assert_allclose(found, [root_log_ratio(one, "etel") for one in rows], rtol=1e-8)


@pytest.mark.parametrize("bounds", [(None, 0.5), [(-1, 0.5)], {"mean": (None, 0.5)}])
def test_outside_the_bounds_is_infeasible(bounds):
    model = jaxel.models.mean(T3, bounds=bounds)
    assert model.log_ratio(0.6) == -np.inf
    np.testing.assert_allclose(model.log_ratio(0.0), np.log(8 / 9))


def test_singular_moments_reach_the_careful_path():
    np.testing.assert_allclose(
        jaxel.Model(lambda t, x: [x - t, 2 * (x - t)], T3, 0).log_ratio(0), np.log(8 / 9)
    )


def test_a_model_keeps_its_own_copy_of_the_data():
    x = T3.copy()
    model = jaxel.models.mean(x)
    x += 1
    np.testing.assert_allclose(model.log_ratio(0.0), np.log(8 / 9))


def test_new_data_and_new_constants_compile_nothing(compilations):
    class Shifted(eqx.Module):
        shift: np.ndarray

        def __call__(self, theta, x):
            return x - theta - self.shift

    jaxel.Model(Shifted(np.zeros(1)), X, 0).log_ratio(1.0)
    with compilations() as seen:
        value = jaxel.Model(Shifted(np.ones(1)), Y[:35], 0).log_ratio(-1.0)
    assert not seen
    np.testing.assert_allclose(value, root_log_ratio(Y[:35, None]), rtol=1e-9)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: jaxel.models.mean([1, np.nan]), "non-finite.*row 1"),
        (lambda: jaxel.models.mean(pd.DataFrame({"a": [1, 2], "b": [1, np.inf]})), "row 1, column 'b'"),
        (lambda: jaxel.models.mean([]), "no rows"),
        (lambda: jaxel.models.mean(np.ones((2, 2, 2))), "shape"),
        (lambda: jaxel.models.mean(T3, counts=[1, -1, 1]), "counts must be finite and non-negative"),
        (lambda: jaxel.models.mean(T3, sampling_weights=[1, 1]), "sampling_weights must have one entry"),
        (lambda: jaxel.models.mean(T3, cluster=["a", None, "b"]), "missing label at row 1"),
        (lambda: jaxel.models.mean(T3, bounds=(1, 0)), "lower bound"),
        (lambda: jaxel.models.mean(T3, bounds={"men": (0, 1)}), "did you mean 'mean'"),
        (lambda: jaxel.models.mean(T3).log_ratio([0, 0]), "theta must be like"),
        (lambda: jaxel.models.mean(T3).log_ratio(np.nan), "theta has a non-finite"),
        (
            lambda: jaxel.Model(mean_and_variance, {"x": [1, np.nan]}, {"mean": 0, "spread": [1]}),
            r"\['x'\].*row 1",
        ),
        (lambda: jaxel.Model(deviation, (X, T3), 0), "same number of rows"),
        (lambda: jaxel.Model(deviation, X, [0, 0], names=["a"]), "2 different names"),
        (lambda: jaxel.Model(deviation, X, {"b": 0, "a": 0}, names=["b", "a"]), "order"),
        (lambda: jaxel.Model(lambda t, x: jnp.eye(2) * x, X, 0).log_ratio(0), "scalar or a vector"),
        (lambda: jaxel.Model(lambda t, x: jnp.log(x - t), T3, -2).log_ratio(-0.5), "moment function.*row 0"),
    ],
)
def test_bad_input_names_its_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
