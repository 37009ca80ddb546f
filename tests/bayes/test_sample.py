import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import jaxel
from jaxel.bayes.kernels import KERNELS
from jaxel.runtime.execute import Effort
from tests.oracles import HARD, REFERENCE, T3, table

SKEWED = np.array(HARD["skewed-posterior"]["data"]["x"])


def assert_moments(posterior, mean, sd):
    """Within four and a half Monte Carlo errors. Squares mix more slowly, and these tails are skewed."""
    assert posterior.rhat.max() < 1.02
    assert posterior.ess.min() > 500
    np.testing.assert_array_less(abs(posterior.mean - mean), 4.5 * np.asarray(sd) / np.sqrt(posterior.ess))
    np.testing.assert_allclose(posterior.sd, sd, rtol=0.08)


@pytest.mark.parametrize(
    "case",
    [REFERENCE[f"bayes_{name}"] for name in ("mean_1d_etel", "mean_2d_el", "mean_2d_etel", "line_2d_el")],
    ids=lambda c: c["id"],
)
def test_quadrature_answers(case):
    frame, inputs, expected = table(case["data"]), case["inputs"], case["expected"]
    is_line = inputs["problem"] == "line_2d"
    model = jaxel.models.regression("y ~ x", frame) if is_line else jaxel.models.mean(frame)
    prior = dist.Normal(np.array(inputs["prior_mean"]), np.array(inputs["prior_sd"]))
    posterior = jaxel.sample(model, prior, inputs["likelihood"], draws=3000)
    assert posterior.draws.shape == (4, 3000, len(model.names))
    assert_moments(posterior, expected["mean"], expected["sd"])
    errors = (posterior.interval() - np.array(expected["quantiles"])[:, [0, -1]]) / np.c_[expected["sd"]]
    assert abs(errors).max() < 0.2


@pytest.mark.parametrize("sampler", ["hmc", "nuts"])
def test_a_skewed_posterior_that_reaches_the_hull(sampler):
    posterior = jaxel.sample(jaxel.models.mean(SKEWED), dist.Normal(0, 10), sampler=sampler, draws=4000)
    expected = HARD["skewed-posterior"]["expect"]
    assert_moments(posterior, expected["mean"]["value"], expected["sd"]["value"])
    assert SKEWED.min() < posterior.draws.min() < posterior.draws.max() < SKEWED.max()
    assert 0 < posterior.divergences < 0.15 * posterior.draws.size


@pytest.mark.parametrize(
    ("prior", "options", "truth"),
    [
        (None, {}, stats.beta(4, 8)),
        ({"mean": dist.Beta(2, 5)}, {}, stats.beta(5, 12)),
        (lambda p: 20 * jnp.log(p), {}, stats.beta(24, 8)),
        (dist.Uniform(0.99, 5), {}, stats.truncate(stats.make_distribution(stats.beta)(a=4, b=8), lb=0.99)),
        (
            None,
            {"bounds": (None, 0.2)},
            stats.truncate(stats.make_distribution(stats.beta)(a=4, b=8), ub=0.2),
        ),
    ],
    ids=["flat", "by name", "function", "barely overlapping", "bounds"],
)
def test_binary_data_give_beta_posteriors(prior, options, truth):
    posterior = jaxel.sample(jaxel.models.mean([1, 0], counts=[3, 7], **options), prior, draws=4000)
    assert_moments(
        posterior, truth.mean(), truth.std() if hasattr(truth, "std") else truth.standard_deviation()
    )


@pytest.mark.parametrize(("unit", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e9)])
def test_it_finds_any_scale_from_a_distant_init(unit, offset):
    model = jaxel.Model(jnp.subtract, T3 * unit + offset, init=-7 * unit)
    assert_moments(jaxel.sample(model, draws=4000), 0.411988 * unit + offset, 0.313682**0.5 * unit)


def test_unscaled_regressors_give_the_sandwich_in_a_large_sample():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"year": rng.uniform(1990, 2020, 3000), "dollars": rng.normal(5e4, 1e4, 3000)})
    frame["y"] = 0.1 * frame.year + 1e-4 * frame.dollars + rng.normal(size=3000) * (frame.year - 1985) / 10
    ols = smf.ols("y ~ year + dollars", frame).fit(cov_type="HC0")
    posterior = jaxel.sample(jaxel.models.regression("y ~ year + dollars", frame))
    assert_moments(posterior, ols.params, ols.bse)
    assert list(posterior.summary().index) == list(ols.params.index)
    assert "dollars" in repr(posterior)


def test_an_overidentified_model_with_two_wedges_of_support():
    def moments(beta, row):
        residual = row["y"] - jax.nn.sigmoid(beta[0] + beta[1] * row["x"])
        return residual, row["x"] * residual, row["y"] - 0.06179

    model = jaxel.Model(
        moments, {"x": [0, 0, 1, 1], "y": [0, 1, 0, 1]}, [0, 0], counts=[5903, 230, 5157, 350]
    )
    assert_moments(
        jaxel.sample(model, dist.Normal(0, 100), draws=3000), [-3.02647, 0.56894], [0.05172, 0.08606]
    )


def test_singular_moments():
    model = jaxel.Model(lambda theta, x: [x - theta, 3 * (x - theta)], T3, 0.0)
    assert_moments(jaxel.sample(model, draws=4000), 0.411988, 0.313682**0.5)


@pytest.mark.parametrize("sampler", ["hmc", "nuts"])
def test_a_chain_that_meets_an_undecided_point_repeats_with_care(sampler, monkeypatch):
    # In a narrow band, where the search for the mode does not go, the second moment repeats the first.
    def moments(theta, row):
        return row[0] - theta, row[0] - theta + jnp.where(abs(theta - 1.2) < 0.01, 0, row[1])

    rows = np.c_[np.repeat(T3, 2), np.tile([-1.0, 1.0], 3)]
    model = jaxel.Model(moments, rows, 0.0, counts=np.full(6, 0.5))
    efforts, kernel = [], KERNELS[sampler]

    def recorded(key, state, flags, setting):
        efforts.append(setting.target.effort)
        return kernel.move(key, state, flags, setting)

    monkeypatch.setitem(KERNELS, sampler, kernel._replace(move=recorded))
    posterior = jaxel.sample(model, sampler=sampler, draws=4000, key=1)
    assert (efforts[0], efforts[-1], posterior._trace.target.effort) == (
        Effort.PLAIN,
        Effort.FULL,
        Effort.PLAIN,
    )
    assert posterior.solver_failures == 0
    assert 0 < (abs(posterior.draws - 1.2) < 0.01).mean() < 0.02
    assert_moments(posterior, 0.411988, 0.313682**0.5)


def test_keys_decide_the_draws_and_new_data_compile_nothing(compilations):
    first = jaxel.sample(jaxel.models.mean(SKEWED), key=3)
    assert not np.array_equal(first.draws[0], first.draws[1])
    np.testing.assert_array_equal(
        first.draws, jaxel.sample(jaxel.models.mean(SKEWED), key=jax.random.key(3)).draws
    )
    assert not np.array_equal(first.draws, jaxel.sample(jaxel.models.mean(SKEWED), key=4).draws)
    with compilations() as seen:
        jaxel.sample(jaxel.models.mean(SKEWED[:7] * 3))
    assert not seen


def test_a_first_posterior_compiles_few_programs_and_repeating_it_changes_no_draw(compilations):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["foodexp", "income"])
    with compilations() as seen:
        first = jaxel.sample(model := jaxel.models.regression("foodexp ~ income", frame), draws=200)
        assert "income" in repr(first)
    assert len(seen) <= 8
    with compilations() as seen:
        for _ in range(17):  # A fit would be compiled whole by now.
            np.testing.assert_array_equal(jaxel.sample(model, draws=200).draws, first.draws)
    assert not seen


def test_many_chains_run_side_by_side():
    posterior = jaxel.sample(jaxel.models.mean(T3), chains=1001, draws=100, warmup=200)
    assert posterior.draws.shape == (1001, 100, 1)
    np.testing.assert_allclose([posterior.mean[0], posterior.sd[0] ** 2], [0.411988, 0.313682], atol=0.015)


def test_a_chain_that_does_not_move_is_an_error():
    def spike(theta):  # Positive only at the estimate.
        return jnp.where(theta == 1, 0.0, -jnp.inf)

    with pytest.raises(jaxel.NumericalError, match="did not move"):
        jaxel.sample(jaxel.models.mean([0, 1, 2]), spike)


def test_too_few_draws_give_a_warning():
    with pytest.warns(jaxel.MixingWarning, match="Raise draws"):
        jaxel.sample(jaxel.models.mean(SKEWED), draws=10)


MEAN = jaxel.models.mean(T3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": MEAN, "prior": dist.Uniform(50, 60)}, "prior excludes the data's convex hull"),
        (
            {"model": MEAN, "prior": lambda t: jnp.where(t > 5, 0.0, -jnp.inf)},
            "prior excludes the data's convex hull",
        ),
        ({"model": jaxel.models.mean(T3, bounds=(0, 1)), "prior": dist.Uniform(1.5, 2)}, "within its bounds"),
        ({"model": MEAN, "prior": dist.Normal(np.zeros(3), 1)}, "shape"),
        ({"model": MEAN, "prior": dist.Poisson(1.0)}, "continuous"),
        ({"model": MEAN, "prior": {"mu": dist.Normal()}}, "'mu', which is not a parameter"),
        ({"model": MEAN, "prior": stats.norm()}, "NumPyro distribution"),
        ({"model": MEAN, "prior": dist.Normal(jnp.array(1e8), 1.0)}, "float32"),
        ({"model": MEAN, "sampler": "nut"}, "did you mean 'nuts'"),
        ({"model": MEAN, "chains": 0}, "chains must be"),
        ({"model": T3}, "jaxel.Model"),
        ({"model": jaxel.models.mean([2.0, 2.0, 2.0])}, "do not vary"),
        ({"model": jaxel.Model(lambda t, x: (x <= t) - 0.5, T3, 0.5), "sampler": "hmc"}, "zero derivative"),
        ({"model": jaxel.Model(lambda t, x: x - t.sum(), T3, [0, 0])}, "do not identify"),
        ({"model": jaxel.Model(lambda t, x: [x - t, x**2 + 1], T3, 0)}, "no feasible start"),
        ({"model": jaxel.Model(lambda t, x: jnp.log(x - t), T3, 0.5)}, "moment function has a non-finite"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        jaxel.sample(**arguments)


def test_log_posterior():
    function = jaxel.log_posterior(MEAN, dist.Normal(1, 2), "etel")
    np.testing.assert_allclose(function(0.0), -0.118859 + stats.norm(1, 2).logpdf(0), rtol=1e-6)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(function)))(jnp.array([0.0, 3.0]))
    np.testing.assert_allclose(gradients, [0.764567 + 1 / 4, 0], rtol=1e-4)
    assert values[1] == -np.inf
    assert jaxel.log_posterior(MEAN, dist.HalfNormal(1, validate_args=False))(-0.5) == -np.inf
    assert jax.grad(jaxel.log_posterior(MEAN, dist.LogNormal()))(-0.5) == 0
