"""The log posterior: for users' own samplers, and in the coordinates that ours move in."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxel.bayes.prior import Prior, as_prior
from jaxel.bayes.ties import with_cells
from jaxel.dual.methods import Augmentation, Method, as_method
from jaxel.models.model import Model
from jaxel.numerics.bounds import Box
from jaxel.runtime.status import UNDECIDED, Status

NEEDS_CARE = 1e300


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_posterior(
    method: Method, careful: bool, model: Model, flat: Float[Array, " p"], prior: Prior
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    log_ratio, _, _, status = model.root(flat, method, careful)
    log_prior = prior.log_density(flat, model.init)
    impossible = (log_prior == -jnp.inf) | (log_ratio == -jnp.inf)
    return jnp.where(impossible, -jnp.inf, log_prior + log_ratio), jnp.where(
        impossible, Status.INFEASIBLE, status
    )


def log_posterior(
    model: Model, prior: Any = None, method: str | Method = "el"
) -> Callable[[Any], Float[Array, ""]]:
    """The function θ ↦ log prior(θ) + log R(θ), for any JAX sampler or optimiser.

    It is -inf, with gradient 0, outside the posterior's support. θ has the structure of `model.init`,
    or is the flat vector. `prior` and `method` are as for `jaxel.sample`, as is R for a quantile of
    tied data.
    """
    method, parsed, model = as_method(method), as_prior(prior, model), with_cells(model)
    return lambda theta: model.evaluate(_log_posterior, theta, method, parsed)


class StandardPosterior(eqx.Module):
    """The posterior in coordinates z that are unbounded, and roughly standard normal.

    The solver's careful path doubles the wait for the compiler and is seldom needed. Without it, a point
    that would need it has the log density `NEEDS_CARE`, which is so high that any search or chain stays
    there. The caller sees that, and repeats the work with `careful`.
    """

    model: Model
    prior: Prior
    method: Method = eqx.field(static=True)
    box: Box
    centre: Float[Array, " p"]
    scale: Float[Array, "p p"]
    """Triangular."""
    unscale: Float[Array, "p p"]
    careful: bool = eqx.field(static=True)

    @property
    def has_one_peak(self) -> bool:
        """Whether the posterior is known to have neither a second mode nor a plateau, as for a mean."""
        return (
            self.model.traits.convex
            and self.model.has_plain_rows
            and self.prior.is_log_concave
            and not isinstance(self.method, Augmentation)
        )

    def constrain(self, z: Float[Array, " p"]) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
        return self.box.constrain(self.centre + self.scale @ z)

    def standardise(self, theta: Float[Array, " p"]) -> Float[Array, " p"]:
        """The inverse of `constrain`, or NaN outside the box."""
        inside = self.box.contains(theta)
        return jnp.where(inside, self.unscale @ (self.box.unconstrain(theta) - self.centre), jnp.nan)

    def _log_volume(self, log_slopes: Float[Array, " p"]) -> Float[Array, ""]:
        return log_slopes.sum() + jnp.log(abs(self.scale.diagonal())).sum()

    def log_prior(self, z: Float[Array, " p"]) -> Float[Array, ""]:
        """As a density of z."""
        theta, log_slopes = self.constrain(z)
        return self.prior.log_density(theta, self.model.init) + self._log_volume(log_slopes)

    def evaluate(self, z: Float[Array, " p"]) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """log(prior × R) as a density of z, and the solver's status."""
        theta, log_slopes = self.constrain(z)
        value, status = _log_posterior(self.method, self.careful, self.model, theta, self.prior)
        return value + self._log_volume(log_slopes), status

    def log_density(self, z: Float[Array, " p"]) -> Float[Array, ""]:
        value, status = self.evaluate(z)
        return value if self.careful else jnp.where(status == UNDECIDED, NEEDS_CARE, value)
