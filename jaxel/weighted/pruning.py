"""Skipping the candidate locations whose weight is certain to be zero."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxel.runtime.padding import in_groups
from jaxel.runtime.stopping import stoppable_map
from jaxel.weighted.family import Candidates, PerCandidate, PerRow, Real, in_blocks

PAIRS_WORTH_PRUNING = 2**26
_UNDERFLOW = 750  # exp(-750) is 0 in float64, so skipping changes no digit.


def pruned(
    exact: Callable[[Candidates], PerCandidate],
    log_density: Callable[[PerRow], PerRow],
    x: PerRow,
    real: Real,
    candidates: Candidates,
) -> PerCandidate:
    """`exact(candidates)`, with -inf for whole blocks of candidates that are far below the best.

    `log_density` is of the distance from the location, and must not rise with it. Scoring each group of
    sorted rows at its least distance from a block then bounds the block, however many modes there are.
    """
    order = jnp.argsort(candidates, stable=False)
    blocks = in_groups(candidates[order], math.isqrt(len(candidates)))
    rows, is_real = lax.sort((lax.stop_gradient(x), real), is_stable=False)
    groups = in_groups(rows, size := max(1, math.isqrt(len(x)) // 16))
    counts = in_groups(is_real.astype(x.dtype), size, "constant").sum(1)

    def bound(block: Array) -> Array:
        gaps = jnp.maximum(0, jnp.maximum(groups[:, 0] - block[-1], block[0] - groups[:, -1]))
        return (counts * log_density(gaps)).sum()

    bounds = lax.stop_gradient(in_blocks(jax.vmap(bound), blocks, len(groups)))
    best = lax.stop_gradient(exact(blocks[:, blocks.shape[1] // 2])).max()
    slack = _UNDERFLOW + 64 * jnp.finfo(x.dtype).eps * abs(best)

    def of_block(block: tuple[Array, Array]) -> Array:
        return lax.cond(block[0], exact, lambda values: jnp.full_like(values, -jnp.inf), block[1])

    values = stoppable_map(jax.checkpoint(of_block), (~(bounds < best - slack), blocks)).ravel()[: len(order)]
    return jnp.zeros_like(values).at[order].set(values)
