"""A user's function c(θ) with its derivatives. On the host, one small program serves every use of it."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from jaxel.runtime.arrays import is_on_host, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.functions import Function


class Expansion(NamedTuple):
    value: Float[Array, " k"]
    slopes: Float[Array, "k p"]
    bend: Float[Array, " k"]
    """The second derivative along one direction."""


@compiled
def _expansion(function: Function, flat: Float[Array, " p"], direction: Float[Array, " p"]) -> Expansion:
    def rate(flat: Array) -> Array:
        return jax.jvp(function, (flat,), (direction,))[1]

    return Expansion(function(flat), jax.jacfwd(function)(flat), jax.jvp(rate, (flat,), (direction,))[1])


def expand(function: Function, flat: Float[Array, " p"], direction: Array | None = None) -> Expansion:
    return _expansion(function, flat, xp.zeros_like(flat) if direction is None else direction)


def value_of(function: Function, flat: Float[Array, " p"]) -> Float[Array, " k"]:
    return expand(function, flat).value if is_on_host() else function(flat)
