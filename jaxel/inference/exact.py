"""The exact test of a quantile: the number of observations below it is binomial."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxel.inference.calibration import Fisher, special_for
from jaxel.inference.objective import Objective
from jaxel.models.catalogue.quantiles import levels_of, sample_quantile
from jaxel.runtime.precision import numpy_for

_NEARBY = np.arange(-12, 13)  # The normal approximation to a binomial quantile is always this near.


def at_most(count: Any, size: Any, level: Any) -> Any:
    """P(Binomial(size, level) ≤ count), which is the tail of an F variable."""
    numpy = numpy_for(count, size, level)
    spare = 2 * numpy.maximum(size - count, 1)
    tail = Fisher(spare + 2, 2).tail((spare + 1) * level / (1 - level), 2 * numpy.maximum(count + 1, 1))
    return numpy.where(count < 0, 0, numpy.where(count >= size, 1, tail))


def least_count(size: Any, level: Any, chance: Any) -> Any:
    """The smallest count for which `at_most` exceeds `chance`."""
    numpy = numpy_for(size, level, chance)
    size, level, chance = (numpy.asarray(x)[..., None] for x in (size, level, chance))
    z = special_for(chance).ndtri(chance)
    guess = size * level + z * numpy.sqrt(size * level * (1 - level)) + (1 - 2 * level) * (z**2 - 1) / 6
    counts = numpy.round(numpy.clip(guess, 0, size)) + _NEARBY.astype(guess.dtype)
    return counts[..., 0] + (at_most(counts, size, level) <= chance).sum(-1)


@jax.jit
def quantiles_asked(
    objective: Objective, lhs: Float[Array, "m p"]
) -> tuple[Bool[Array, " m"], Array, Array, Array]:
    """Which rows are a multiple of one quantile, that multiple, its level, and the sample's size."""
    counts = objective.model.row_weights(lhs.dtype)
    applies = ((lhs != 0).sum(1) == 1) & (counts == jnp.round(counts)).all()
    levels = jnp.ravel(levels_of(objective.model))[abs(lhs).argmax(1)]
    return applies, jnp.where(applies, lhs.sum(1), 1), levels, counts.sum() + 0 * levels


@jax.jit
def counts_beside(objective: Objective, values: Float[Array, " m"]) -> tuple[Array, Array]:
    """How many observations are at most each value, and how many at least."""
    x, counts = objective.model.data, objective.model.row_weights(values.dtype)
    return ((x <= values[:, None]) * counts).sum(1), ((x >= values[:, None]) * counts).sum(1)


@jax.jit
def order_statistics(objective: Objective, ranks: Float[Array, "m 2"]) -> Float[Array, "m 2"]:
    """Counting from 1. Those before the first and after the last are infinite."""
    counts = objective.model.row_weights(ranks.dtype)
    found = sample_quantile(objective.model.data, counts, jax.lax.stop_gradient((ranks - 0.5) / counts.sum()))
    return jnp.where(ranks < 1, -jnp.inf, jnp.where(ranks > counts.sum(), jnp.inf, found))
