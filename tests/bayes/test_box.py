"""Bounds, however far they are from the posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxel
from jaxel import bayes, models
from jaxel.bayes.box import Box
from tests.oracles import T3

WIDE = [(-1e15, 1e15), (-1e15, np.inf), (-np.inf, 1e15), (-5, 1e100), (-1.7e308, 1.7e308), (-np.inf, 7)]


def test_the_map_has_its_inverse_and_its_slope(x64):
    box = Box.around(jnp.array([*WIDE, (0, 1), (0, np.inf), (-np.inf, np.inf)]).T, jnp.full(9, 0.3), 0.01)
    for free in jnp.outer(jnp.array([-3, -0.1, 0, 1e-3, 2.5]), jnp.ones(9)):
        (theta, log_slopes), (slopes, _) = jax.jvp(box.constrain, (free,), (jnp.ones(9),))
        np.testing.assert_allclose(box.unconstrain(theta), free, atol=1e-9)
        np.testing.assert_allclose(np.exp(log_slopes), slopes, rtol=1e-9)
    assert 0 < box.constrain(jnp.full(9, -100.0))[0][6] < 1e-200


@pytest.mark.parametrize("bounds", WIDE)
def test_wide_bounds_leave_the_flat_posterior(bounds):
    posterior = bayes.quadrature(models.mean(T3, bounds=bounds))
    np.testing.assert_allclose([posterior.mean, posterior.sd**2], [0.411988, 0.313682], atol=1e-6)
    np.testing.assert_allclose(posterior.interval(), bayes.quadrature(models.mean(T3)).interval(), atol=1e-5)


def test_a_very_wide_uniform_prior_is_the_flat_one():
    wide, flat = (jaxel.sample(models.mean(T3), prior) for prior in (dist.Uniform(-1e15, 1e15), None))
    np.testing.assert_allclose(wide.interval(), flat.interval(), atol=0.1)
    np.testing.assert_allclose(wide.log_marginal_likelihood, np.log(1.564144 / 27 / 2e15), atol=0.02)
