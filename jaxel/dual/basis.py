"""Orthogonalising the moments: their rank, and a basis in which linear systems are well conditioned."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.runtime.arrays import bitcast, each, is_on_host, product, repeat, stop_gradient, with_row, xp

_OUTLYING = 1024  # Rows this many times the usual size would hide the rank of the others.


class Basis(NamedTuple):
    """`orthonormal = transform @ columns`, with rows of zeros in place of the columns left out."""

    orthonormal: Float[Array, "q n"]
    transform: Float[Array, "q q"]
    kept: Bool[Array, " q"]


def unit_scale(columns: Float[Array, "q n"]) -> Float[Array, " q"]:
    """Powers of two that bring each column's largest entry near 1, so that scaling loses no bits."""
    info = xp.finfo(columns.dtype)
    bits = xp.dtype(f"int{info.bits}")
    largest = xp.clip(abs(columns).max(-1), info.tiny, 1 / info.tiny)
    exponent_only = bitcast(largest, bits) >> info.nmant << info.nmant
    return 1 / bitcast(exponent_only, columns.dtype)


def orthogonalise(
    columns: Float[Array, "q n"],
    wanted: Bool[Array, " q"],
    tolerance: float = 0.0,
    noise: Float[Array, " q"] | float = 0.0,
    steps: Int[Array, ""] | None = None,
) -> Basis:
    """Gram-Schmidt on the `wanted` columns among the first `steps`, leaving out those that depend on
    earlier ones: to within `tolerance` times their lengths, plus the length of each one's `noise`."""
    q = len(columns)
    scale = unit_scale(columns)
    columns = columns * scale[:, None]
    doubt = stop_gradient(tolerance * xp.linalg.norm(columns, axis=1) + noise * scale)

    def add_column(j: Array, basis: Basis) -> Basis:
        residual, recipe = columns[j], (xp.arange(q) == j).astype(columns.dtype)
        for _ in range(2):  # The second pass removes the rounding error of the first.
            overlap = product(basis.orthonormal, residual)
            residual = residual - product(overlap, basis.orthonormal)
            recipe = recipe - product(overlap, basis.transform)
        length = xp.linalg.norm(residual)
        keep = wanted[j] & (length > product(abs(recipe), doubt))
        norm = xp.where(keep, 1 / length, 0)
        new = Basis(residual * norm, recipe * norm, keep)
        return jax.tree.map(lambda old, row: with_row(old, j, row), basis, new)

    empty = Basis(xp.zeros_like(columns), xp.zeros((q, q), columns.dtype), xp.zeros(q, bool))
    basis = repeat(q if steps is None else steps, add_column, empty) if q else empty
    return basis._replace(transform=basis.transform * scale)


def rank_tolerance(dtype: Any) -> float:
    """Looser than n·eps: g is usually a difference of larger numbers, and inherits their rounding."""
    return float(xp.finfo(dtype).eps) ** 0.75


def _refined(multiply: Callable[[Array], Array], target: Array) -> Array:
    return 2 * target - multiply(target)


class Gram(NamedTuple):
    """The matrix Σ weight g g' on its independent columns, with an inverse differentiable to any order.

    Any fixed basis gives the same inverse. In this one the matrix is the identity to within rounding, so
    nothing is lost where the normal equations would be singular.
    """

    transform: Float[Array, "q q"]
    system: Float[Array, "q q"]
    kept: Bool[Array, " q"]

    @classmethod
    def of(
        cls, columns: Float[Array, "q n"], weights: Float[Array, " n"], kept: Bool[Array, " q"] | None = None
    ) -> "Gram":
        """`kept` gives the independent columns, if they are known."""
        rooted = stop_gradient(columns) * xp.sqrt(stop_gradient(weights))
        if kept is None:
            basis = orthogonalise(rooted, xp.ones(len(columns), bool), rank_tolerance(columns.dtype))
        else:
            basis = orthogonalise(rooted, kept)
        whitened = product(basis.transform, columns)
        system = product(whitened * weights, whitened.T) + xp.diag(~basis.kept).astype(weights.dtype)
        return cls(basis.transform, system, basis.kept)

    def solve_whitened(self, whitened: Float[Array, "q ..."]) -> Float[Array, "q ..."]:
        """One step of refinement solves it, and JAX differentiates the solution implicitly."""
        multiply = functools.partial(product, self.system)
        if is_on_host():
            return _refined(multiply, whitened)
        return lax.custom_linear_solve(multiply, whitened, solve=_refined, symmetric=True)

    def solve(self, vector: Float[Array, "q ..."]) -> Float[Array, "q ..."]:
        return product(self.transform.T, self.solve_whitened(product(self.transform, vector)))

    def norm(self, vector: Float[Array, " q"]) -> Float[Array, ""]:
        """vector' M⁻¹ vector."""
        whitened = product(self.transform, vector)
        return product(whitened, self.solve_whitened(whitened))


def independent_columns(columns: Float[Array, "q n"]) -> Bool[Array, " q"]:
    """A largest set of columns that are linearly independent beyond rounding, whatever their units."""
    present = columns != 0
    if len(columns) == 1:
        return present.any(1)
    logs = xp.log(xp.where(present, abs(columns), 1))
    usual = xp.exp(logs.sum(1) / xp.maximum(present.sum(1), 1).astype(columns.dtype))
    excess = xp.maximum((abs(columns) / usual[:, None]).max(0) / _OUTLYING, 1)
    tolerance = rank_tolerance(columns.dtype)
    plain, tamed = each(
        lambda view: orthogonalise(view, present.any(1), tolerance).kept,
        xp.stack([columns, columns / excess]),
    )
    return xp.where(tamed.sum() > plain.sum(), tamed, plain)
