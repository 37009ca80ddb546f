"""The log posterior: for users' own samplers, and in the coordinates that ours move in."""

import dataclasses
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
from jaxel.models.likelihood import Likelihood, evaluate
from jaxel.models.model import Model
from jaxel.numerics.bounds import Box, Point
from jaxel.runtime.arrays import product, xp
from jaxel.runtime.execute import Effort
from jaxel.runtime.status import Status


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_posterior(
    method: Method, careful: bool, model: Likelihood, flat: Float[Array, " p"], prior: Prior
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    log_ratio, _, _, status = model.root(flat, method, careful)
    log_prior = prior.log_density(flat, model.init)
    impossible = (log_prior == -jnp.inf) | (log_ratio == -jnp.inf)
    return jnp.where(impossible, -jnp.inf, log_prior + log_ratio), jnp.where(
        impossible, Status.INFEASIBLE, status
    )


def log_posterior(
    model: Likelihood, prior: Any = None, method: str | Method = "el"
) -> Callable[[Any], Float[Array, ""]]:
    """The function θ ↦ log prior(θ) + log R(θ), for any JAX sampler or optimiser.

    It is -inf, with gradient 0, outside the posterior's support. θ has the structure of `model.init`,
    or is the flat vector. `prior` and `method` are as for `jaxel.sample`, as is R for a quantile of
    tied data.
    """
    method, parsed, model = as_method(method), as_prior(prior, model), with_cells(model)
    return lambda theta: evaluate(_log_posterior, model, theta, method, parsed)


class StandardPosterior(eqx.Module):
    """The posterior in coordinates z that are unbounded, and roughly standard normal.

    Below the full `effort`, a point that needs the solver's careful path is `UNDECIDED`, and its density NaN.
    """

    likelihood: Likelihood
    prior: Prior
    method: Method = eqx.field(static=True)
    box: Box
    centre: Float[Array, " p"]
    scale: Float[Array, "p p"]
    """Triangular."""
    unscale: Float[Array, "p p"]
    effort: Effort = eqx.field(static=True)

    def making(self, effort: Effort) -> "StandardPosterior":
        return self if effort == self.effort else dataclasses.replace(self, effort=effort)

    @property
    def model(self) -> Model:
        """The likelihood's estimating equations, which only guide the samplers."""
        return self.likelihood.equations

    @property
    def has_one_peak(self) -> bool:
        """Whether the posterior is known to have neither a second mode nor a plateau, as for a mean."""
        return (
            self.model.traits.convex
            and self.model.sampling.has_plain_rows
            and self.prior.is_log_concave
            and not isinstance(self.method, Augmentation)
        )

    def constrain(self, z: Point) -> tuple[Point, Point]:
        """θ, and the logarithm of its slope in each free coordinate."""
        return self.box.constrain(self.centre + product(z, self.scale.T))

    def standardise(self, theta: Point) -> Point:
        """The inverse of `constrain`, or NaN outside the box."""
        z = product(self.box.unconstrain(theta) - self.centre, self.unscale.T)
        return xp.where(self.box.contains(theta)[..., None], z, xp.nan)

    def _log_volume(self, log_slopes: Float[Array, " p"]) -> Float[Array, ""]:
        return log_slopes.sum() + jnp.log(abs(self.scale.diagonal())).sum()

    def log_prior(self, z: Float[Array, " p"]) -> Float[Array, ""]:
        """As a density of z."""
        theta, log_slopes = self.constrain(z)
        return self.prior.log_density(theta, self.model.init) + self._log_volume(log_slopes)

    def evaluate(self, z: Float[Array, " p"]) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """log(prior × R) as a density of z, and the solver's status."""
        theta, log_slopes = self.constrain(z)
        value, status = _log_posterior(
            self.method, self.effort == Effort.FULL, self.likelihood, theta, self.prior
        )
        return value + self._log_volume(log_slopes), status

    def log_density(self, z: Float[Array, " p"]) -> Float[Array, ""]:
        return self.evaluate(z)[0]
