"""The differentiable solve of one problem, which is the core of every verb."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxel.dual.divergences import Divergence
from jaxel.dual.primitive import find_multiplier
from jaxel.runtime.status import Status


class Root(NamedTuple):
    """A problem's answer. Unless it converged, the log ratio is -inf (infeasible) or NaN, and λ is NaN."""

    log_ratio: Float[Array, ""]
    multiplier: Float[Array, " q"]
    rank: Int[Array, ""]
    status: Int[Array, ""]


def find_root(
    g: Float[Array, "n q"],
    counts: Float[Array, " n"] | None,
    divergence: Divergence,
    num_rows: Int[Array, ""] | int | None = None,
    careful: bool = True,
) -> Root:
    """Rows after `num_rows` are padding: they must be zero, with count 0."""
    multiplier, totals, status, kept = find_multiplier(g, counts, divergence, careful)
    converged = status == Status.CONVERGED
    size = jnp.asarray(len(g) if num_rows is None else num_rows, g.dtype) if counts is None else counts.sum()
    log_ratio = divergence.log_ratio(tuple(jnp.where(converged, totals, 0)), size)
    log_ratio -= lax.stop_gradient(jnp.maximum(log_ratio, 0))  # Rounding can take it past 0.
    return Root(
        jnp.where(converged, log_ratio, jnp.where(status == Status.INFEASIBLE, -jnp.inf, jnp.nan)),
        jnp.where(converged, divergence.multiplier_sign * multiplier, jnp.nan),
        kept.sum(dtype=jnp.int32),
        status,
    )
