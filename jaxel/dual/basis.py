"""Orthogonalising the moments: their rank, and a basis in which linear systems are well conditioned."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

_OUTLYING = 1024  # Rows this many times the usual size would hide the rank of the others.


class Basis(NamedTuple):
    """`orthonormal = transform @ columns`, with rows of zeros in place of the columns left out."""

    orthonormal: Float[Array, "q n"]
    transform: Float[Array, "q q"]
    kept: Bool[Array, " q"]


def product(left: Array, right: Array) -> Array:
    """`@`, without the reduced precision that GPUs use for float32 by default."""
    return jnp.matmul(left, right, precision="highest")


def unit_scale(columns: Float[Array, "q n"]) -> Float[Array, " q"]:
    """Powers of two that bring each column's largest entry near 1, so that scaling loses no bits."""
    info = jnp.finfo(columns.dtype)
    bits = jnp.dtype(f"int{info.bits}")
    largest = jnp.clip(abs(columns).max(-1), info.tiny, 1 / info.tiny)
    exponent_only = lax.bitcast_convert_type(largest, bits) >> info.nmant << info.nmant
    return 1 / lax.bitcast_convert_type(exponent_only, columns.dtype)


def orthogonalise(columns: Float[Array, "q n"], wanted: Bool[Array, " q"], tolerance: float = 0.0) -> Basis:
    """Gram-Schmidt on the `wanted` columns, leaving out those that depend on earlier ones."""
    q = len(columns)
    scale = unit_scale(columns)
    columns = columns * scale[:, None]
    lengths = jnp.linalg.norm(columns, axis=1)

    def add_column(j: Array, basis: Basis) -> Basis:
        residual, recipe = columns[j], (jnp.arange(q) == j).astype(columns.dtype)
        for _ in range(2):  # The second pass removes the rounding error of the first.
            overlap = product(basis.orthonormal, residual)
            residual -= product(overlap, basis.orthonormal)
            recipe -= product(overlap, basis.transform)
        length = jnp.linalg.norm(residual)
        keep = wanted[j] & (length > tolerance * product(abs(recipe), lengths))
        norm = jnp.where(keep, 1 / length, 0)
        new = Basis(residual * norm, recipe * norm, keep)
        return jax.tree.map(lambda old, row: lax.dynamic_update_index_in_dim(old, row, j, 0), basis, new)

    empty = Basis(jnp.zeros_like(columns), jnp.zeros((q, q), columns.dtype), jnp.zeros(q, bool))
    basis = lax.fori_loop(0, q, add_column, empty)
    return basis._replace(transform=basis.transform * scale)


def rank_tolerance(dtype: Any) -> float:
    """Looser than n·eps: g is usually a difference of larger numbers, and inherits their rounding."""
    return float(jnp.finfo(dtype).eps) ** 0.75


def independent_columns(columns: Float[Array, "q n"]) -> Bool[Array, " q"]:
    """A largest set of columns that are linearly independent beyond rounding, whatever their units."""
    present = columns != 0
    if len(columns) == 1:
        return present.any(1)
    logs = jnp.log(jnp.where(present, abs(columns), 1))
    usual = jnp.exp(logs.sum(1) / jnp.maximum(present.sum(1), 1).astype(columns.dtype))
    excess = jnp.maximum((abs(columns) / usual[:, None]).max(0) / _OUTLYING, 1)
    tolerance = rank_tolerance(columns.dtype)
    plain, tamed = jax.vmap(lambda view: orthogonalise(view, present.any(1), tolerance).kept)(
        jnp.stack([columns, columns / excess])
    )
    return jnp.where(tamed.sum() > plain.sum(), tamed, plain)
