"""Every sampler, its evidence and its diagnostics, against quadrature and the examples of the literature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, stats

import jaxel
from jaxel import Status, bayes, models
from tests.oracles import HARD, REFERENCE, T3, table


def assert_moments(posterior, mean, sd):
    errors = np.asarray(sd) * np.sqrt(1 / posterior.ess + 1 / posterior.draws[..., 0].size)
    assert posterior.ess.min() > 500
    np.testing.assert_array_less(abs(posterior.mean - mean), 4.5 * errors)
    np.testing.assert_allclose(posterior.sd, sd, rtol=0.08)


def stored(name):
    case = REFERENCE[name]
    frame, inputs = table(case["data"]), case["inputs"]
    model = models.regression("y ~ x", frame) if inputs["problem"] == "line_2d" else models.mean(frame)
    with jax.enable_x64(True):
        prior = dist.Normal(np.array(inputs["prior_mean"]), np.array(inputs["prior_sd"]))
    return model, prior, inputs["likelihood"], case["expected"]


@pytest.mark.parametrize("name", ["bayes_mean_1d_el", "bayes_line_2d_etel"])
@pytest.mark.parametrize("sampler", ["hmc", "independence", "random_walk", "amis", "prior"])
def test_each_sampler_and_its_evidence(sampler, name):
    *arguments, expected = stored(name)
    posterior = jaxel.sample(*arguments, sampler, draws=3000)
    assert posterior.draws.shape == (4, 3000, len(expected["mean"]))
    assert_moments(posterior, expected["mean"], expected["sd"])
    errors = (posterior.quantile([0.025, 0.25, 0.5, 0.75, 0.975]) - expected["quantiles"]) / np.c_[
        expected["sd"]
    ]
    assert abs(errors).max() < 0.2
    for found, error in posterior.evidence(), posterior.evidence("chib_jeliazkov"):
        assert 0 < error < 0.03
        np.testing.assert_allclose(found, expected["log_marginal_likelihood"], atol=4 * error)
    if sampler in ("amis", "prior"):
        assert np.isnan(posterior.rhat).all()
        assert posterior.pareto_k < 0.5
        assert "pareto_k" in repr(posterior)
    else:
        assert posterior.rhat.max() < 1.01
        assert posterior.ess_tail.min() > 500


@pytest.mark.parametrize("sampler", ["independence", "random_walk", "amis", "prior"])
def test_a_skewed_posterior(sampler):
    case = HARD["skewed-posterior"]
    posterior = jaxel.sample(models.mean(case["data"]["x"]), dist.Normal(0, 10), sampler=sampler, draws=3000)
    assert_moments(posterior, case["expect"]["mean"]["value"], case["expect"]["sd"]["value"])


@pytest.mark.parametrize("name", ["bayes_mean_1d_el", "bayes_mean_1d_etel"])
def test_quadrature(name):
    *arguments, expected = stored(name)
    found = bayes.quadrature(*arguments)
    quantiles = found.quantile([0.025, 0.25, 0.5, 0.75, 0.975])
    np.testing.assert_allclose(
        [found.mean, found.sd, found.log_marginal_likelihood, *quantiles],
        [*expected["mean"], *expected["sd"], expected["log_marginal_likelihood"], *expected["quantiles"][0]],
        atol=1e-6,
        rtol=0,
    )


def test_quadrature_at_the_hull_and_under_a_narrow_prior():
    flat = bayes.quadrature(models.mean(T3))
    np.testing.assert_allclose([flat.mean, flat.moment(2) - flat.mean**2], [0.411988, 0.313682], atol=1e-6)
    with pytest.raises(ValueError, match="needs a proper prior"):
        _ = flat.log_marginal_likelihood
    narrow = bayes.quadrature(models.mean(T3), dist.Normal(0.0, 2.0**-14))
    np.testing.assert_allclose(
        [narrow.sd, narrow.log_marginal_likelihood], [2.0**-14, np.log(8 / 9 / 27)], rtol=1e-6
    )


def test_regularized_etel(x64):
    for theta, expected in (0, [-0.14112, -0.12991]), (3, [-14.70111, -15.44896]):
        found = [
            jaxel.solve(T3 - theta, jaxel.Regularized(variance=1, reduced=reduced)).log_ratio
            for reduced in (False, True)
        ]
        np.testing.assert_allclose(found, expected, atol=1e-5)
    g = table("bivariate.csv").to_numpy() + 30
    log_ratio = jax.jit(jax.value_and_grad(lambda t: jaxel.solve(g + t, "regularized").log_ratio))
    np.testing.assert_allclose(
        log_ratio(0.0)[0], jaxel.solve(g @ [[1e6, 1], [0, 1e-3]], "regularized").log_ratio
    )
    np.testing.assert_allclose(
        log_ratio(0.0)[1], (log_ratio(1e-3)[0] - log_ratio(-1e-3)[0]) / 2e-3, rtol=1e-6
    )


@pytest.mark.parametrize("method", ["regularized", "euclidean"])
def test_a_posterior_without_a_hull(method):
    grid = np.linspace(-8, 9, 600)
    density = np.exp(jaxel.solve((T3 - grid[:, None])[..., None], method).log_ratio)
    mean = np.average(grid, weights=density)
    posterior = jaxel.sample(models.mean(T3), method=method, sampler="independence", draws=3000)
    assert_moments(posterior, mean, np.average((grid - mean) ** 2, weights=density) ** 0.5)
    assert posterior.draws.max() > T3.max()


def test_a_likelihood_that_levels_off_needs_a_proper_prior():
    frame = table("iv.csv").eval("w = 5e4 + 1e4 * w").eval("x = x / 1000")
    model = models.iv("y ~ [x ~ z1 + z2 + z3 + z4] + w", frame)
    for prior in None, {"w": dist.Normal(0, 1)}:
        with pytest.raises(ValueError, match=r"improper: far out in .*'x'"):
            jaxel.sample(model, prior)
    with pytest.raises(ValueError, match="improper"):
        jaxel.sample(models.mean(T3), method="adjusted")
    posterior, fit = jaxel.sample(model, dist.Normal(0, 1e4)), jaxel.fit(model)
    assert posterior.rhat.max() < 1.01
    np.testing.assert_allclose((posterior.mean - fit.params) / fit.std_errors, 0, atol=0.15)


LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])


def g_and_k(theta, z, numpy=np):
    return theta[0] + theta[1] * (1 + 0.8 * numpy.tanh(theta[2] * z / 2)) * (1 + z**2) ** theta[3] * z


def test_g_and_k_by_default_and_by_amis_and_the_collapse_of_the_prior_sampler():
    truth = np.array([3, 1, 2, 0.5])
    x, normal_quantiles = (
        np.asarray(g_and_k(truth, np.random.default_rng(0).normal(size=500)), float),
        stats.norm.ppf(LEVELS),
    )
    model = jaxel.Model(lambda theta, x: (x <= g_and_k(theta, normal_quantiles, jnp)) - LEVELS, x, np.ones(4))
    default, adaptive = (
        jaxel.sample(model, dist.Uniform(0, 5), sampler=sampler) for sampler in ("auto", "amis")
    )
    assert default.sampler == "independence"

    # The likelihood is multinomial, which gives an answer by importance sampling with no solver.
    proposal = stats.multivariate_t(default.mean, 2 * np.cov(default.draws.reshape(-1, 4).T), 4, seed=1)
    points = proposal.rvs(100_000)
    cells = np.diff(
        np.searchsorted(np.sort(x), g_and_k(points.T[..., None], normal_quantiles), "right"),
        prepend=0,
        append=500,
    )
    allowed = (cells > 0).all(1) & ((points > 0) & (points < 5)).all(1)
    points, cells = points[allowed], cells[allowed]
    weights = np.exp(
        (cells * np.log(500 * np.diff(LEVELS, prepend=0, append=1) / cells)).sum(1) - proposal.logpdf(points)
    )
    mean = np.average(points, 0, weights)
    for posterior in default, adaptive:
        assert_moments(posterior, mean, np.average((points - mean) ** 2, 0, weights) ** 0.5)
        assert (abs(posterior.mean - truth) < 3 * posterior.sd).all()
        np.testing.assert_allclose(
            posterior.log_marginal_likelihood,
            np.log(weights.sum() / 1e5 / 5**4) - 500 * np.log(500),
            atol=0.08,
        )
    with pytest.warns(jaxel.MixingWarning, match="few points carry the weight.*amis"):
        jaxel.sample(model, dist.Uniform(0, 5), sampler="prior", draws=50)


def test_choosing_between_a_free_and_a_zero_third_moment():
    rng = np.random.default_rng(0)
    z, first = rng.normal(0.5, 1, 2500), rng.random(2500) < 0.5
    data = {"z": z, "y": z + np.where(first, rng.normal(0.75, 0.75, 2500), rng.normal(-0.75, 1.25, 2500))}

    def moments(theta, row):
        error = row["y"] - theta[0] - theta[1] * row["z"]
        return error, error * row["z"], error**3

    def posterior(model):
        return jaxel.sample(model, dist.StudentT(2.5, 0, 5), "etel", "independence", draws=500)

    model = jaxel.Model(moments, data, [0.0, 0.0], ["alpha", "beta"])
    free, zero = posterior(bayes.with_slack(model, 2)), posterior(model)
    assert free.names == ("alpha", "beta", "slack[2]")
    assert (abs(free.mean - [0, 1, -1.125]) < 3 * free.sd).all()
    np.testing.assert_allclose(free.sd, [0.029, 0.025, 0.10], rtol=0.15)
    # Laplace's approximation is close at this size.
    laplace = (
        stats.t(2.5, 0, 5).logpdf(free.mean).sum()
        + np.linalg.slogdet(2 * np.pi * np.cov(free.draws.reshape(-1, 3).T))[1] / 2
    )
    table = bayes.compare(free=free, zero=zero)
    np.testing.assert_allclose(
        table.log_marginal_likelihood["free"], laplace - 2500 * np.log(2500), atol=0.15
    )
    assert table.log_bayes_factor["zero"] < -40
    assert table.probability.tolist() == pytest.approx([1, 0])

    with pytest.raises(ValueError, match="differ in their data or moment vector"):
        bayes.compare(
            [free, posterior(jaxel.Model(moments, data | {"z": z[::-1]}, [0.0, 0.0], ["alpha", "beta"]))]
        )
    with pytest.raises(ValueError, match="one has 3 moments and the other 2"):
        bayes.compare(free, posterior(models.regression("y ~ z", data)))
    with pytest.raises(ValueError, match="at most 1 slacks"):
        bayes.with_slack(model, [1, 2])


def test_robust_betel_sets_outliers_aside():
    rng = np.random.default_rng(1)
    x = np.r_[rng.normal(1, 1, 95), rng.normal(7, 1, 5)]
    variance = stats.median_abs_deviation(x, scale="normal") ** 2
    model = jaxel.Model(lambda theta, x: (x - theta, (x - theta) ** 3, (x - theta) ** 2 - variance), x, 0.0)
    posterior = bayes.sample_robust(model, dist.Normal(0, 10), draws=300, warmup=200)
    np.testing.assert_allclose(posterior.mean, x[:95].mean(), atol=0.1)
    assert x.mean() - posterior.mean > 0.2
    assert (
        posterior.inlier_probabilities[95:].mean() < 0.35 < 0.5 < posterior.inlier_probabilities[:95].mean()
    )


def test_posteriors_under_vmap_each_have_their_answer_or_status(x64):
    def analyse(counts):
        model = models.mean([1, 0], counts=counts, support=False)  # So 0 in 9 has no likelihood.
        posterior = jaxel.sample(model, dist.Beta(2, 5), draws=2000)
        return posterior, posterior.log_marginal_likelihood

    counts = np.array([[3, 7], [20, 5], [0, 9.0]])
    posteriors, evidence = jax.jit(jax.vmap(analyse))(counts)
    assert posteriors.status.tolist()[:2] == [Status.CONVERGED] * 2 != posteriors.status.tolist()[1:]
    assert np.isnan(posteriors.mean[2]).all()
    exact = stats.beta(2 + counts[:2, 0], 5 + counts[:2, 1])
    np.testing.assert_array_less(
        abs(posteriors.mean[:2, 0] - exact.mean()), 4.5 * exact.std() / posteriors.ess[:2, 0] ** 0.5
    )
    for (ones, zeros), found in zip(counts[:2], evidence, strict=False):
        expected = integrate.quad(
            lambda p, a=ones, b=zeros: stats.beta(2, 5).pdf(p) * (p / a) ** a * ((1 - p) / b) ** b,
            0,
            1,
            epsabs=0,
        )[0]
        np.testing.assert_allclose(found, np.log(expected), atol=0.03)


def test_a_float32_trace_after_a_float64_call():
    eager = jaxel.sample(models.mean(T3))
    traced = jax.jit(lambda x: jaxel.sample(models.mean(x)).mean)(T3)
    assert traced.dtype == np.float32
    np.testing.assert_allclose([eager.mean, traced], 0.411988, atol=0.06)


def test_float32_input_stays_so_under_a_trace_with_x64(x64):
    posterior = jax.jit(lambda x: jaxel.sample(models.mean(x)))(jnp.asarray(T3, jnp.float32))
    nuts = jax.eval_shape(lambda x: jaxel.sample(models.mean(x), sampler="nuts"), T3.astype(np.float32))
    assert posterior.draws.dtype == nuts.draws.dtype == np.float32
    np.testing.assert_allclose([posterior.mean[0], posterior.sd[0] ** 2], [0.411988, 0.313682], atol=0.06)


def test_the_check_of_monahan_and_boos():
    def check(n, build=models.mean):
        return bayes.check_validity(
            lambda key, theta: theta + jax.random.normal(key, (n,)), build, dist.Normal(), 1500
        )

    np.testing.assert_allclose(check(5).coverage(), 0.80, atol=0.035)

    # For binary data the posterior is the exact one, so the values are uniform.
    def binary(key, p):
        ones = (jax.random.uniform(key, (60,)) < p).sum()
        return jnp.array([ones, 60 - ones], float)

    control = bayes.check_validity(binary, lambda k: models.mean([1, 0], counts=k), dist.Beta(9, 9), 1500)
    assert control.failures == 0
    assert stats.kstest(control.values[:, 0], "uniform").pvalue > 0.01


def test_xarray_progress_and_counted_failures(capsys):
    model = jaxel.Model(lambda theta, x: x - theta + 0 * jnp.log(1 - theta), T3, 0.0, ["mean"])
    with pytest.warns(jaxel.MixingWarning, match="proposals were rejected"):
        posterior = jaxel.sample(model, sampler="independence", progress=True)
    assert "100%" in capsys.readouterr().err
    assert posterior.draws.max() < 1
    frame = posterior.to_xarray().to_dataframe()
    pd.testing.assert_index_equal(
        frame.index, pd.MultiIndex.from_product([range(4), range(1000)], names=["chain", "draw"])
    )
    np.testing.assert_array_equal(frame["mean"], posterior.draws.ravel())
