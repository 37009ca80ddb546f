"""Few moments: each column is its own array, and the q×q algebra is unrolled into scalars."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxel.dual.rows import Flag, PerProblem, PerRow, Reduced, Rows, relative_pivot
from jaxel.runtime.reductions import GROUP, reduce_together

MAX_UNROLLED = 8

_OUTPUTS_PER_PASS = 10  # With more, LLVM stops vectorising.


def _upper_triangle(q: int) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(q), 2))


@dataclasses.dataclass(frozen=True)
class Vectors(Rows):
    """One problem, as q vectors. This is the form that the GPU kernel holds in registers."""

    columns: list[PerRow]

    def sums(self, terms: list[PerRow]) -> list[PerProblem]:
        return [term.sum() for term in terms]

    def reach(self, values: PerRow) -> list[PerProblem]:
        return [(-values).max(), values.max()]

    def project(self, vector: list[PerProblem]) -> PerRow:
        return functools.reduce(jnp.add, map(jnp.multiply, vector, self.columns))

    def total(self, values: PerRow) -> PerProblem:
        return self.sums([self.counted(values)])[0]

    def total_log1p(self, values: PerRow) -> PerProblem:
        return self.total(jnp.log(1 + values))  # The kernel language has no log1p.

    def total_expm1(self, values: PerRow) -> PerProblem:
        return self.total(jnp.exp(values) - 1)

    def system(
        self, weight: PerRow, curvature: PerRow, factor: Array | None, reuse: Flag | None
    ) -> list[Array]:
        weight, curvature = self.counted(weight), self.counted(curvature)
        curved = [curvature * column for column in self.columns]
        products = [curved[j] * self.columns[k] for j, k in _upper_triangle(len(curved))]
        return self.sums([weight * column for column in self.columns] + products)

    @staticmethod
    def solve(system: list[Array]) -> tuple[list[PerProblem], PerProblem, None]:
        q = math.isqrt(2 * len(system)) - 1  # The system has q + q(q + 1)/2 entries.
        solution, upper = system[:q], dict(zip(_upper_triangle(q), system[q:], strict=True))
        matrix, reciprocals = dict(upper), []
        for j in range(q):
            reciprocals.append(
                1 / matrix[j, j]
            )  # XLA fuses products freely, but gives a division its own kernel.
            for i in range(j + 1, q):
                ratio = matrix[j, i] * reciprocals[j]
                solution[i] -= ratio * solution[j]
                for k in range(i, q):
                    matrix[i, k] -= ratio * matrix[j, k]
        for j in reversed(range(q)):
            for k in range(j + 1, q):
                solution[j] -= matrix[j, k] * solution[k]
            solution[j] *= reciprocals[j]
        pivots = [relative_pivot(matrix[j, j], upper[j, j]) for j in range(q)]
        return solution, functools.reduce(jnp.minimum, pivots), None


@dataclasses.dataclass(frozen=True)
class Lanes(Vectors):
    """Problems side by side on the last axis, with the rows split over short axes for `reduce_together`."""

    @classmethod
    def of(cls, g: Float[Array, "problems n q"], counts: Float[Array, "problems n"] | None) -> "Lanes":
        problems, n, _ = g.shape
        axes = _short_axes(n, problems)

        def arrange(values: Float[Array, "problems n ..."]) -> Float[Array, "... problems"]:
            padded = lax.optimization_barrier(_pad_rows(values, math.prod(axes)))
            return padded.T.reshape(*values.shape[2:], *axes, problems)

        # Without the barriers, XLA pads and transposes once for each use.
        return cls(*lax.optimization_barrier((None if counts is None else arrange(counts), list(arrange(g)))))

    def sums(self, terms: list[PerRow]) -> list[PerProblem]:
        size = math.ceil(len(terms) / math.ceil(len(terms) / _OUTPUTS_PER_PASS))
        passes = [terms[start : start + size] for start in range(0, len(terms), size)]
        return [total for part in passes for total in _reduce_rows(part, lax.add, 0)]

    def reach(self, values: PerRow) -> list[PerProblem]:
        # A select is one instruction; `maximum` takes several, to propagate NaN.
        return _reduce_rows([-values, values], lambda a, b: lax.select(a > b, a, b), -np.inf)

    def total(self, values: PerRow) -> PerProblem:
        if values.shape[-1] > 1 or values.ndim < 4:
            return super().total(values)
        # XLA gives one long problem's lone sum, logarithms and all, to a library at a third of the speed.
        return self.sums([functools.reduce(jnp.add, list(self.counted(values)))])[0]

    def total_log1p(self, values: PerRow) -> PerProblem:
        if self.counts is not None:
            return self.total(jnp.log1p(values))
        # Logarithms cost more than the rest of a step, so take one for each group's product.
        return self.total(jnp.log((1 + values).prod(0)))

    def total_expm1(self, values: PerRow) -> PerProblem:
        return super().total_expm1(values) if self.counts is None else self.total(jnp.expm1(values))


def _pad_rows(values: Float[Array, "problems n ..."], rows: int) -> Array:
    return jnp.pad(values, [(0, 0), (0, rows - values.shape[1])] + [(0, 0)] * (values.ndim - 2))


def _short_axes(n: int, problems: int) -> list[int]:
    """Axes whose product is n or a little more. All but the first are odd, because strides that are
    powers of two crowd into a few cache sets, which was measured at half the speed."""
    groups = math.ceil(n / GROUP)
    later = [5, math.ceil(groups / 5) | 1] if groups > (256 if problems == 1 else 40) else [groups | 1]
    return [math.ceil(n / math.prod(later)), *later]


def _reduce_rows(terms: list[PerRow], combine: Callable, identity: float) -> list[PerProblem]:
    for _ in terms[0].shape[:-1]:
        terms = reduce_together(terms, combine, identity, 0)
    return terms


@dataclasses.dataclass(frozen=True)
class Blocks:
    """One problem too long for the cache, read where it lies. XLA shares its blocks among the cores."""

    load: Callable[[], tuple[Float[Array, "1 n q"], Float[Array, "1 n"] | None]]
    """Called in each pass: given the blocks as an array, XLA would first copy them."""

    solve = staticmethod(Vectors.solve)

    def blank_factor(self) -> None:
        return None

    def fold(self, combine: Any, reduce: Callable[[Rows], Reduced]) -> Reduced:
        def in_blocks(values: Float[Array, "1 n ..."]) -> Float[Array, "blocks group groups 1 ..."]:
            n = values.shape[1]
            groups = min(range(100, 200), key=lambda groups: -n % (GROUP * groups))  # Best with no padding.
            return _pad_rows(values, n + -n % (GROUP * groups)).reshape(
                -1, GROUP, groups, 1, *values.shape[2:]
            )

        def reduce_block(g: Array, counts: Array | None) -> Reduced:
            return reduce(Lanes(counts, [g[..., j] for j in range(g.shape[-1])]))

        parts = jax.vmap(reduce_block)(*jax.tree.map(in_blocks, self.load()))
        return jax.tree.map(lambda part: combine.reduce(part, axis=0), parts)
