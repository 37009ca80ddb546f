"""Many moments: matrix products and a library Cholesky, whose compile time does not grow with q."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jaxel.dual.rows import Flag, PerProblem, PerRow, Rows, relative_pivot
from jaxel.runtime.arrays import is_on_host, xp
from jaxel.runtime.compat import VECTORISES_PRODUCTS
from jaxel.runtime.reductions import reduce_together


def _sum_rows(terms: Float[Array, "*leading n"]) -> Float[Array, "*leading"]:
    """`terms.sum(-1)`, in the form that XLA vectorises."""
    eighth = terms.shape[-1] // 8
    halves = [
        half.reshape(*terms.shape[:-1], 4, eighth) for half in jnp.split(terms[..., : 8 * eighth], 2, -1)
    ]
    left, right = reduce_together(halves, lax.add, 0, terms.ndim - 1)
    return (left + right).sum(-1) + terms[..., 8 * eighth :].sum(-1)


def _for_each(function: Callable, matrices: Array, *others: Array) -> Array:
    """A library routine, one problem at a time on CPU: see `runtime.compat.must_run_alone`."""
    if matrices.ndim == 2:
        return function(matrices, *others)
    return lax.platform_dependent(
        matrices,
        *others,
        cpu=lambda *arrays: lax.map(lambda one: function(*one), arrays),
        default=jax.vmap(function),
    )


@dataclasses.dataclass(frozen=True)
class Matrix(Rows):
    """The moments in both orders, because each product runs several times faster on one of them."""

    g: Float[Array, "*problems n q"]
    columns: Float[Array, "*problems q n"]

    @classmethod
    def of(cls, g: Float[Array, "*problems n q"], counts: Float[Array, "*problems n"] | None) -> "Matrix":
        return _NumPyMatrix(counts, g, xp.asarray(g.T, order="C")) if is_on_host() else cls(counts, g, g.mT)

    def project(self, vector: Float[Array, "q *problems"]) -> PerRow:
        return jnp.einsum("q...,...qn->...n", vector, self.columns, precision="highest")

    def moments(self, weight: PerRow) -> Float[Array, "*problems q"]:
        return jnp.matmul(self.columns, self.counted(weight)[..., None], precision="highest")[..., 0]

    def reach(self, values: PerRow) -> list[PerProblem]:
        return [-values.min(-1), values.max(-1)]

    def total(self, values: PerRow) -> PerProblem:
        return self.counted(values).sum(-1)

    def total_log1p(self, values: PerRow) -> PerProblem:
        return self.total(xp.log1p(values))

    def total_expm1(self, values: PerRow) -> PerProblem:
        return self.total(xp.expm1(values))

    def blank_factor(self) -> Float[Array, "*problems q q"]:
        return jnp.zeros((*self.columns.shape[:-1], self.g.shape[-1]), self.g.dtype)

    def system(
        self, weight: PerRow, curvature: PerRow, factor: Array | None, reuse: Flag | None
    ) -> list[Array]:
        def factorise() -> Array:
            curved = self.columns * self.counted(curvature)[..., None, :]
            system = jnp.matmul(curved, self.g, precision="highest")
            return _for_each(functools.partial(lax.linalg.cholesky, symmetrize_input=False), system)

        if VECTORISES_PRODUCTS:
            moments = self.moments(weight)
        else:
            moments = _sum_rows(self.columns * self.counted(weight)[..., None, :])
        return [moments, lax.cond(reuse, lambda: factor, factorise)]

    @staticmethod
    def solve(system: list[Array]) -> tuple[Float[Array, "q *problems"], PerProblem, Array]:
        moments, lower = system
        direction = _for_each(lambda lower, moments: cho_solve((lower, True), moments), lower, moments)
        pivots = relative_pivot(jnp.diagonal(lower, axis1=-2, axis2=-1) ** 2, (lower**2).sum(-1))
        return jnp.moveaxis(direction, -1, 0), pivots.min(-1), lower


class _NumPyMatrix(Matrix):
    """One problem, on the host."""

    def project(self, vector: Any) -> Any:
        return vector @ self.columns

    def moments(self, weight: Any) -> Any:
        return self.columns @ self.counted(weight)

    def blank_factor(self) -> Any:
        return None

    def system(self, weight: Any, curvature: Any, factor: Any, reuse: Any) -> list[Any]:
        return [self.moments(weight), (self.columns * self.counted(curvature)) @ self.columns.T]

    @staticmethod
    def solve(system: list[Any]) -> tuple[Any, Any, Any]:
        moments, curvature = system
        try:
            pivots: Any = np.linalg.cholesky(curvature).diagonal() ** 2
            direction = np.linalg.solve(curvature, moments)
        except np.linalg.LinAlgError:
            return moments * np.nan, np.float64(0), None
        return direction, relative_pivot(pivots, curvature.diagonal()).min(), None
