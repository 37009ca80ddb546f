"""Priors and true values where NumPyro's own support, density or cdf would mislead, against SciPy."""

import types

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions.transforms import AffineTransform, ExpTransform
from scipy import stats

from jaxel.bayes.prior import as_prior
from jaxel.studies.data.distributions import true_value

MODEL, POINTS = types.SimpleNamespace(names=("a",)), np.array([-1, 0.5, 1.5, 2.5, 4, 6, 30])
SHARES = dist.Categorical(np.array([0.25, 0.75]))


def two_blocks():
    return dist.Mixture(SHARES, [dist.Uniform(0, 1), dist.Uniform(2, 5)])


@pytest.mark.parametrize(
    ("build", "density", "ends"),
    [
        (two_blocks, [0, 0.25, 0, 0.25, 0.25, 0, 0], (0, 5)),
        (
            lambda: dist.TransformedDistribution(dist.Uniform(1, 3), ExpTransform()),
            stats.loguniform.pdf(POINTS, *np.exp([1, 3])),
            np.exp([1, 3]),
        ),
        (
            lambda: dist.TransformedDistribution(dist.Exponential(), AffineTransform(3.0, -2.0)).expand([1]),
            stats.expon.pdf(3 - POINTS, scale=2),
            (-np.inf, 3),
        ),
        (lambda: dist.Levy(1, 2, validate_args=True), stats.levy.pdf(POINTS, 1, 2), (1, np.inf)),
    ],
)
def test_a_prior_has_its_true_support(build, density, ends):
    @jax.jit
    def described(prior):
        each = jax.vmap(jax.value_and_grad(lambda flat: prior.log_density(flat, None)))(POINTS[:, None])
        return *each, prior.narrowed(np.array([[-np.inf], [np.inf]]))

    logs, slopes, bounds = described(as_prior(build(), MODEL))
    np.testing.assert_allclose(np.exp(logs), density, rtol=1e-5)
    np.testing.assert_allclose(np.ravel(bounds), ends, rtol=1e-6)
    assert np.isfinite(slopes).all()


def test_a_spike_is_refused():
    spike_and_slab = dist.MixtureGeneral(SHARES, [dist.Delta(), dist.Normal()], support=dist.constraints.real)
    with pytest.raises(ValueError, match="point mass"):
        as_prior(spike_and_slab, MODEL)


def test_an_expanded_flat_prior_is_improper():
    assert not as_prior(dist.ImproperUniform(dist.constraints.real, (), ()).expand([1]), MODEL).can_draw(1)


@pytest.mark.parametrize(
    ("build", "question", "expected"),
    [
        (lambda: dist.NegativeBinomial2(3.0, 2.0), ("quantile", 0.4), stats.nbinom.ppf(0.4, 2, 0.4)),
        (lambda: dist.DiscreteUniform(1, 4), ("restricted_mean", 2.5), (1 + 2 + 2.5 + 2.5) / 4),
        (two_blocks, ("quantile", 0.5), 3),
        (lambda: dist.Pareto(2.0, 6.0), ("survival", 1.0), 1),
        (lambda: dist.VonMises(1.0, 2.0), ("variance",), None),
    ],
)
def test_a_true_value(build, question, expected):
    assert true_value(build(), *question) == pytest.approx(expected)
