"""Posteriors with several modes or a long plateau, against dense grids."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxel
from jaxel import bayes, models
from jaxel.bayes import samplers

N = 100
NOISE = np.random.default_rng(0).normal(size=N)
TABLE = NOISE.mean() + np.linspace(-0.8, 0.8, 401)  # Beyond this, R for the mean of NOISE is negligible.


class Curve(eqx.Module):
    """E x = f(θ), where f is a cubic plus a sine."""

    cubic: np.ndarray
    sine: np.ndarray

    def mean(self, theta, numpy=np):
        return numpy.polyval(self.cubic, theta) + self.sine * numpy.sin(theta)

    def __call__(self, theta, x):
        return x - self.mean(theta, jnp)


class Exact:
    def __init__(self, grid, log_densities):
        self.grid, logs = grid, log_densities + np.log(np.gradient(grid))
        masses = special.softmax(logs)
        self.cdf, self.evidence = masses.cumsum() - masses / 2, special.logsumexp(logs) - N * np.log(N)

    def check_draws(self, draws):
        found = np.searchsorted(np.sort(np.ravel(draws)), self.grid) / np.size(draws)
        assert abs(found - self.cdf).max() < 0.035
        np.testing.assert_allclose(
            np.interp(np.quantile(draws, [0.025, 0.975]), self.grid, self.cdf), [0.025, 0.975], atol=0.013
        )

    def check(self, posterior):
        self.check_draws(posterior.draws)
        assert posterior.ess.min() > 1500
        for method in "importance", "chib_jeliazkov":
            np.testing.assert_allclose(posterior.evidence(method)[0], self.evidence, atol=0.04)

    def check_quadrature(self, found, tolerance=1e-3):
        np.testing.assert_allclose(found.cdf(self.grid), self.cdf, atol=tolerance)
        np.testing.assert_allclose(found.log_marginal_likelihood, self.evidence, atol=tolerance)


def curved(cubic, sine, centre, scale, grid):
    curve = Curve(np.array(cubic, float), np.array(sine, float))
    table = jaxel.solve((NOISE - TABLE[:, None])[..., None]).log_ratio
    log_ratios = np.interp(curve.mean(grid), TABLE, table, -np.inf, -np.inf)
    exact = Exact(grid, log_ratios + stats.norm(centre, scale).logpdf(grid))
    return jaxel.Model(curve, NOISE, 1.0), dist.Normal(float(centre), float(scale)), exact


NEAR = np.linspace(-40, 40, 400_001)
FAR = np.r_[np.linspace(-100.01, -99.99, 4001), np.linspace(99.99, 100.01, 4001)]
CURVES = {
    "two equal modes": ([0, 1, 0, -4], 0, 0, 10, NEAR),
    "one mode with a fiftieth": ([0, 1, 0, -4], 0, 1, 1, NEAR),
    "400,000 standard errors apart": ([0, 1, 0, -1e4], 0, 0, 100, FAR),
    "not mirror images": ([0, 1, -30, 60], 0, 10, 20, NEAR),
    "three of unequal widths": ([1, -9, 2, 12], 0, 0, 10, NEAR),
    "periodic": ([0, 0, 0, -1], 3, 0, 6, NEAR),
}


@pytest.mark.parametrize("case", CURVES)
def test_every_mode_is_found(case):
    model, prior, exact = curved(*CURVES[case])
    exact.check(posterior := jaxel.sample(model, prior))
    assert posterior.rhat.max() < 1.01
    assert "redrawn" in repr(posterior)
    exact.check_quadrature(bayes.quadrature(model, prior))


def test_one_mode_keeps_its_draws(monkeypatch):
    model, prior, exact = curved([1, 0, 1, -4], 0, 0, 10, NEAR)
    checked = jaxel.sample(model, prior)
    assert not checked.redrawn
    monkeypatch.setattr(samplers, "_UNCHECKED", ("hmc",))
    np.testing.assert_array_equal(checked.draws, jaxel.sample(model, prior).draws)
    exact.check_draws(checked.draws)


@pytest.mark.parametrize("sampler", ["independence", "random_walk", "amis"])
def test_other_samplers_check_themselves(sampler):
    model, prior, exact = curved(*CURVES["not mirror images"])
    exact.check(jaxel.sample(model, prior, sampler=sampler))


def test_each_posterior_of_a_batch_checks_itself(x64):
    cases = [curved(*CURVES["periodic"]), curved([1, 0, 1, -4], 0, 0, 6, NEAR)]
    prior = cases[0][1]

    def analyse(curve):
        model = jaxel.Model(curve, NOISE, 1.0)
        posterior = jaxel.sample(model, prior)
        return (
            posterior.draws,
            posterior.redrawn,
            posterior.log_marginal_likelihood,
            bayes.quadrature(model, prior),
        )

    curves = Curve(*map(np.stack, zip(*(case[0].moments.arrays[0] for case in cases), strict=True)))
    draws, redrawn, evidence, integrated = jax.jit(jax.vmap(analyse))(curves)
    assert redrawn.tolist() == [True, False]
    for i, (*_, exact) in enumerate(cases):
        exact.check_draws(draws[i])
        np.testing.assert_allclose(evidence[i], exact.evidence, atol=0.04)
        exact.check_quadrature(jax.tree.map(lambda field, i=i: field[i], integrated), 0.003)


def test_eight_modes_in_four_parameters_under_a_flat_prior():
    x = np.random.default_rng(1).normal([4, 9, 25, 0], size=(N, 4))
    centres = np.array([0, 5, -20])

    def moments(theta, row):
        return row - jnp.append((theta[:3] - centres) ** 2, theta[3])

    posterior = jaxel.sample(jaxel.Model(moments, x, np.ones(4)))
    corners = (posterior.draws[..., :3] > centres) @ [1, 2, 4]
    np.testing.assert_allclose(np.bincount(corners.ravel()) / corners.size, [1 / 8] * 8, atol=0.025)
    np.testing.assert_allclose(posterior.sd[3], x[:, 3].std() / N**0.5, rtol=0.08)


def test_steps_with_two_modes_under_a_bounded_prior():
    x, grid = 9 + NOISE, np.linspace(-5, 10, 150_001)
    model = jaxel.Model(lambda theta, x: (x <= (theta - 1) ** 2) - 0.5, x, 3.0)
    below = np.searchsorted(np.sort(x), (grid - 1) ** 2)
    log_ratios = -special.rel_entr(below, N / 2) - special.rel_entr(N - below, N / 2)
    Exact(grid, log_ratios - np.log(15)).check(jaxel.sample(model, dist.Uniform(-5, 10)))


def weak_instruments(seed):
    """Three instruments of concentration 10, and endogeneity 0.8."""
    rng = np.random.default_rng(seed)
    z, (v, u) = rng.normal(size=(N, 3)), rng.normal(size=(2, N))
    x = z.sum(1) * (10 / 3 / N) ** 0.5 + v
    return x + 0.8 * v + 0.6 * u, x[:, None], z


@pytest.mark.parametrize(("seed", "scale"), [(0, 10.0), (1, 10.0), (3, 10.0), (2, 1e3), (3, 1e6)])
def test_weak_instruments(seed, scale):
    y, x, z = weak_instruments(seed)
    grid = 1 + np.sinh(np.linspace(-1, 1, 2001) * np.arcsinh(12 * scale)) / 2
    log_ratios = jaxel.solve(z * (y - grid[:, None] * x.T)[..., None]).log_ratio
    exact = Exact(grid, log_ratios + stats.norm(0, scale).logpdf(grid))
    exact.check(jaxel.sample(models.iv(y, x, z), dist.Normal(0.0, scale)))
    exact.check_quadrature(bayes.quadrature(models.iv(y, x, z), dist.Normal(0.0, scale)))


def test_a_mean_under_a_prior_with_two_peaks():
    peaks = dist.Normal(np.array([-0.1, 0.3]), 0.005)
    prior = dist.MixtureSameFamily(dist.Categorical(np.array([0.5, 0.5])), peaks)
    table = jaxel.solve((NOISE - TABLE[:, None])[..., None]).log_ratio
    grid = np.linspace(-0.2, 0.4, 6001)
    log_prior = special.logsumexp(stats.norm([-0.1, 0.3], 0.005).logpdf(grid[:, None]), 1, 0.5)
    exact = Exact(grid, np.interp(grid, TABLE, table) + log_prior)
    exact.check(jaxel.sample(models.mean(NOISE), prior))
    exact.check_quadrature(bayes.quadrature(models.mean(NOISE), prior))
