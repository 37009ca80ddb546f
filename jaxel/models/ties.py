"""Step-function moments at a value where some rows jump."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxel.models.model import Model, as_vector
from jaxel.models.traits import Traits
from jaxel.runtime.functions import Function

LARGEST_HEAP = 0.5
"""Of tied rows that may be ignored, in standard deviations of the moments. A 5% test would reject 5.7%."""


class _Between(eqx.Module):
    """A weighted mean of the moments just below θ and just above it."""

    moments: Function
    below: Float[Array, " q"]
    above: Float[Array, " q"]

    def __call__(self, theta: PyTree, row: PyTree) -> Float[Array, " q"]:
        lower, upper = (as_vector(self.moments(_beside(theta, side), row)) for side in (-1, 1))
        return jnp.where(
            lower == upper, lower * (self.below + self.above), lower * self.below + upper * self.above
        )


def _beside(theta: PyTree, side: int) -> PyTree:
    def moved(value: Array) -> Array:
        info = jnp.finfo(value.dtype)
        return value + side * lax.stop_gradient(info.eps * abs(value) + 2 * info.tiny)

    return jax.tree.map(moved, theta)


def sharing_ties(model: Model, flat: Float[Array, " p"], wanted: Bool[Array, " q"] | bool = True) -> Model:
    """The model in which rows that jump at this θ take the value between their two that balances best.

    θ is a τ-quantile if F(θ-) ≤ τ ≤ F(θ), so the rows equal to θ may count on either side of it. Moments
    that are not `wanted` become 0.
    """
    lower, upper = (model.rows(_beside(flat, side)).total for side in (-1, 1))
    share = lax.stop_gradient(jnp.clip(lower / jnp.where(lower == upper, 1, lower - upper), 0, 1))
    between = _Between(model.moments, wanted * (1 - share), wanted * share)
    return model.replace(moments=Function.of(between), traits=Traits(model.traits.smooth))
