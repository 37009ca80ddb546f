"""A sampler's draws, with their diagnostics."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.diagnostics import ess_and_rhat
from jaxel.runtime.arrays import xp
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

    @classmethod
    def of(
        cls, target: StandardPosterior, z: Array, values: Array, status: Any = Status.CONVERGED
    ) -> "Draws":
        """θ is NaN after a failure."""
        theta = xp.where(status == Status.CONVERGED, target.constrain(z)[0], xp.nan)
        ess, rhat = ess_and_rhat(theta)
        return cls(z, values.reshape(z.shape[:2]), theta, ess, rhat)
