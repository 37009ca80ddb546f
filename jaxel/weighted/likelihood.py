"""The estimator's inputs, and the n×M matrix of log densities that it never stores."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxel.runtime import precision
from jaxel.runtime.checks import check_finite
from jaxel.runtime.limits import check_memory
from jaxel.runtime.precision import AnyArray
from jaxel.weighted.family import Family, Shape, in_blocks, usable_candidates

NO_SINGLE_ESTIMATES = (
    "one observation does not determine this family's parameters; use candidates='auto' or 'subsets'"
)
AT_THE_GRIDS_END = (
    "the likelihood is highest at an end of the grid of shapes, so the shape may lie beyond it. Check that "
    "cov is in the data's units, list more shapes, or use weighted_estimate with candidates='auto'"
)


def _as_rows(values: Any, name: str) -> AnyArray:
    values = precision.as_numbers(values, name)
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{name} must have shape (n,) or (n, d), not {values.shape}. For many samples, use jax.vmap"
        )
    if not values.size:
        raise ValueError(f"{name} is empty: it has no rows")
    check_finite(values, name)
    return values


def checked_sample(x: Any, family: Family) -> tuple[Float[AnyArray, "n *d"], Family, Shape]:
    """The sample as an array, the family as it is now, and the shape of θ."""
    if not isinstance(family, Family):
        raise ValueError(
            f"family must be built from jaxel.families, such as Cauchy(scale=1.0), not {family!r}"
        )
    x = _as_rows(x, "x")
    shapes = list(family.unknowns(x.shape[1:]).values())
    return x, family.read(x.shape[1:]), shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)


def checked_candidates(candidates: Any, shape: Shape) -> Float[AnyArray, "m *p"]:
    candidates = _as_rows(candidates, "candidates")
    if candidates.shape[1:] != shape:
        raise ValueError(
            f"each candidate must have shape {shape}, but candidates has shape {candidates.shape}"
        )
    return candidates


@jax.jit
def _matrix(x: Array, family: Family, candidates: Array | None) -> Array:
    family = precision.cast(family, x.dtype)
    candidates = family.single_estimates(x) if candidates is None else candidates
    if candidates is None:
        raise ValueError(NO_SINGLE_ESTIMATES)
    check_memory(len(x) * len(candidates), "the matrix")
    usable, candidates = usable_candidates(candidates)
    return jnp.where(
        usable,
        in_blocks(jax.vmap(lambda theta: family.log_terms(x, theta)), candidates, 16 * x.size).T,
        -jnp.inf,
    )


def log_likelihood_matrix(x: Any, family: Family, candidates: Any = "single") -> Float[Array, "n m"]:
    """The log density of each observation (rows) under each candidate (columns), for inspection.

    `candidates` is an array, or `"single"`. Infinite terms are shown as they are.
    """
    x, family, shape = checked_sample(x, family)
    is_single = isinstance(candidates, str) and candidates in ("single", "auto")
    return precision.call(_matrix, x, family, None if is_single else checked_candidates(candidates, shape))
