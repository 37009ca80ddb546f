"""Robust BETEL, in our own formulation: each row has a flag, and only flagged rows must satisfy the moments.

With K of n rows flagged, the posterior is prior(θ) R(θ; flagged rows) v^K (1 - v)^(n - K), for K > n/2. The
share of inliers v has a Beta(9, 1) prior restricted to v > 1/2, and is integrated out.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import betainc, betaln
from jaxtyping import Array, Float

from jaxel.bayes.density import StandardPosterior
from jaxel.dual.root import Problem, find_root
from jaxel.models.estimate import first_estimate
from jaxel.runtime.compiling import compiled

_PRIOR = 9, 1
_TRIMMED = np.array([0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4])


def flagged_log_density(
    target: StandardPosterior, z: Float[Array, " p"], flags: Float[Array, " n"]
) -> Float[Array, ""]:
    problem, inliers = target.model.rows(target.constrain(z)[0]), flags.sum()
    a, b = inliers + _PRIOR[0], problem.size - inliers + _PRIOR[1]
    value = target.log_prior(z) + find_root(Problem(problem.g, flags), target.method).log_ratio
    return jnp.where(2 * inliers > problem.size, value + betaln(a, b) + jnp.log(betainc(b, a, 0.5)), -jnp.inf)


@compiled
def first_flags(
    target: StandardPosterior,
) -> tuple[Float[Array, "starts p"], Float[Array, "starts n"], Float[Array, " starts"]]:
    """Positions, flags and log densities, with ever more of the most outlying rows left out, best first."""
    model = target.model

    def trim(last: tuple[Array, Array], share: Array) -> tuple[Any, Any]:
        theta, flags = last
        problem = model.rows(theta)
        # Each moment against its own typical size, since outliers hide in a covariance that they inflate.
        sizes = jnp.nanmedian(jnp.where(problem.row_counts[:, None] > 0, abs(problem.g), jnp.nan), 0)
        distances = jnp.where(
            problem.row_counts > 0, (abs(problem.g) / jnp.where(sizes > 0, sizes, jnp.inf)).sum(1), jnp.inf
        )
        flags = (jnp.argsort(jnp.argsort(distances)) < jnp.ceil((1 - share) * problem.size)).astype(
            theta.dtype
        )
        theta = first_estimate(
            model.replace(sampling=dataclasses.replace(model.sampling, counts=flags)), theta
        ).params
        z = jnp.nan_to_num(target.standardise(theta))
        return (theta, flags), (
            z,
            flags,
            jnp.nan_to_num(flagged_log_density(target, z, flags), nan=-jnp.inf, neginf=-jnp.inf),
        )

    theta = target.constrain(jnp.zeros_like(target.centre))[0]
    shares = jnp.asarray(_TRIMMED.astype(theta.dtype))
    _, (z, flags, values) = lax.scan(trim, (theta, model.rows(theta).row_counts), shares)
    order = jnp.argsort(-values)
    return z[order], flags[order], values[order]
