"""Bounds, however far they are from the posterior."""

import numpy as np
import numpyro.distributions as dist
import pytest

import jaxel
from jaxel import bayes, models
from tests.oracles import T3

WIDE = [(-1e15, 1e15), (-1e15, np.inf), (-np.inf, 1e15), (-5, 1e100), (-1.7e308, 1.7e308), (-np.inf, 7)]


@pytest.mark.parametrize("bounds", WIDE)
def test_wide_bounds_leave_the_flat_posterior(bounds):
    posterior = bayes.quadrature(models.mean(T3, bounds=bounds))
    np.testing.assert_allclose([posterior.mean, posterior.sd**2], [0.411988, 0.313682], atol=1e-6)
    np.testing.assert_allclose(posterior.interval(), bayes.quadrature(models.mean(T3)).interval(), atol=1e-5)


def test_a_very_wide_uniform_prior_is_the_flat_one():
    wide, flat = (jaxel.sample(models.mean(T3), prior) for prior in (dist.Uniform(-1e15, 1e15), None))
    np.testing.assert_allclose(wide.interval(), flat.interval(), atol=0.1)
    np.testing.assert_allclose(wide.log_marginal_likelihood, np.log(1.564144 / 27 / 2e15), atol=0.02)
