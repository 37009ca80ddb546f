"""A sampler's draws, with their diagnostics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from blackjax import diagnostics
from jaxtyping import Array, Float

from jaxel.bayes.density import StandardPosterior
from jaxel.runtime.status import Status


class Draws(NamedTuple):
    """Markov chains have an `acceptance`, and resampled points a `pareto_k`."""

    z: Float[Array, "chains draws p"]
    log_density: Float[Array, "chains draws"]
    theta: Float[Array, "chains draws p"]
    ess: Float[Array, " p"]
    rhat: Float[Array, " p"]
    acceptance: Any = None
    pareto_k: Any = None


@jax.jit
def described(
    target: StandardPosterior, z: Float[Array, "chains draws p"], status: Any
) -> tuple[Array, Array, Array]:
    """The draws as θ, which is NaN after a failure, and their ESS and R-hat."""
    theta = jax.vmap(jax.vmap(target.constrain))(z)[0] + jnp.where(status == Status.CONVERGED, 0, jnp.nan)
    return theta, diagnostics.ess_bulk(theta).ravel(), diagnostics.rhat(theta).ravel()
