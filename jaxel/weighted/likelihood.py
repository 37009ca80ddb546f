"""The estimator's inputs, and the n×M matrix of log densities that it never stores."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxel.runtime import precision
from jaxel.runtime.checks import check_finite, suggestion
from jaxel.runtime.precision import AnyArray
from jaxel.weighted.families import Family

_RULES = ("auto", "single")


def _as_vector(values: Any, name: str) -> Float[AnyArray, " n"]:
    values = precision.as_numbers(values, name)
    if values.ndim != 1:
        raise ValueError(
            f"{name} must be a vector, but has shape {values.shape}. For many samples, use jax.vmap"
        )
    if not len(values):
        raise ValueError(f"{name} is empty: it has no rows")
    check_finite(values, name)
    return values


def checked(
    x: Any, family: Family, candidates: Any
) -> tuple[Float[AnyArray, " n"], Float[AnyArray, " m"] | None]:
    """The sample and the candidates as arrays. None stands for the single-observation estimates."""
    if not isinstance(family, Family):
        raise ValueError(
            f"family must be built from jaxel.families, such as Cauchy(scale=1.0), not {family!r}"
        )
    if isinstance(candidates, str) and candidates not in _RULES:
        raise ValueError(
            f"unknown candidates {candidates!r}: {suggestion(candidates, _RULES)}, or give an array"
        )
    return _as_vector(x, "x"), None if isinstance(candidates, str) else _as_vector(candidates, "candidates")


@jax.jit
def _matrix(x: Array, family: Family, candidates: Array | None) -> Array:
    candidates = family.single_estimates(x) if candidates is None else candidates
    matrix = jax.vmap(lambda theta: family.log_density(x, theta), out_axes=1)(candidates)
    return jnp.where(jnp.isinf(candidates), -jnp.inf, matrix)


def log_likelihood_matrix(x: Any, family: Family, candidates: Any = "auto") -> Float[Array, "n m"]:
    """The log density of each observation (rows) under each candidate (columns), for inspection."""
    x, candidates = checked(x, family, candidates)
    return precision.call(_matrix, x, family, candidates)
