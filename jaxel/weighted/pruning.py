"""Skipping candidates whose weight is certain to be zero."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxel.weighted.family import Candidates, PerCandidate, in_blocks

PAIRS_WORTH_PRUNING = 2**27
_UNDERFLOW = 750  # exp(-750) is 0 in float64, so skipping changes no digit.


def pruned(
    exact: Callable[[Candidates], PerCandidate],
    bound: Callable[[Array, Array], Array],
    candidates: Candidates,
    rows: int,
) -> PerCandidate:
    """`exact(candidates)`, with -inf for whole blocks of scalar candidates that are far below the best.

    `bound(low, high)` must be at least the log likelihood of any θ between the two. It assumes nothing
    about the number of modes.
    """
    count, size = len(candidates), math.isqrt(len(candidates))
    order = jnp.argsort(candidates)
    blocks = jnp.pad(candidates[order], (0, -count % size), mode="edge").reshape(-1, size)
    ends = lax.stop_gradient(blocks[:, jnp.array([0, -1])])
    bounds = lax.stop_gradient(in_blocks(jax.vmap(lambda pair: bound(*pair)), ends, rows))
    middles = lax.stop_gradient(blocks[:, size // 2])
    best = lax.stop_gradient(in_blocks(jax.vmap(lambda theta: bound(theta, theta)), middles, rows)).max()
    slack = _UNDERFLOW + 8 * jnp.finfo(candidates.dtype).eps * abs(best)

    def of_block(block: tuple[Array, Array]) -> Array:
        return lax.cond(block[0], exact, lambda values: jnp.full_like(values, -jnp.inf), block[1])

    values = lax.map(jax.checkpoint(of_block), (~(bounds < best - slack), blocks)).ravel()[:count]
    return jnp.zeros_like(values).at[order].set(values)
