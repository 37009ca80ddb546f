"""The interface between Newton's method and the way that rows lie in memory."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from jaxtyping import Array, Bool, Float

from jaxel.runtime.arrays import xp

PerRow = Float[Array, "..."]
PerProblem = Float[Array, "..."]
Flag = Bool[Array, "..."]

Vector = Any
"""One number per moment and problem: a list of per-problem arrays, or one array of shape (q, problems)."""

Reduced = TypeVar("Reduced")


def relative_pivot(pivot: Array, diagonal: Array) -> Array:
    """0 near either end of the floating-point range, where XLA flushes products and reciprocals to zero."""
    info = xp.finfo(diagonal.dtype)
    smallest = float(info.tiny) / float(info.eps) ** 2
    in_range = (diagonal > smallest) & (diagonal < 1 / smallest)
    return xp.where(in_range, pivot / diagonal, xp.zeros_like(pivot))


@dataclasses.dataclass(frozen=True)
class Rows(abc.ABC):
    """The moments of one problem, or of several side by side. Sums take each row `counts` times."""

    counts: PerRow | None

    def fold(self, combine: Callable, reduce: Callable[["Rows"], Reduced]) -> Reduced:
        """`reduce(self)`. Rows too many for the cache are reduced in blocks, and the parts combined."""
        return reduce(self)

    def counted(self, values: PerRow) -> PerRow:
        return values if self.counts is None else self.counts * values

    def blank_factor(self) -> Array | None:
        """Room for the factorised curvature, or None if computing it afresh is as cheap as keeping it."""
        return None

    @abc.abstractmethod
    def project(self, vector: Vector) -> PerRow:
        """vector'g, for each row."""

    @abc.abstractmethod
    def total(self, values: PerRow) -> PerProblem: ...

    @abc.abstractmethod
    def total_log1p(self, values: PerRow) -> PerProblem: ...

    @abc.abstractmethod
    def total_expm1(self, values: PerRow) -> PerProblem: ...

    @abc.abstractmethod
    def reach(self, values: PerRow) -> list[PerProblem]:
        """The largest of `-values`, and the largest of `values`."""

    @abc.abstractmethod
    def system(
        self, weight: PerRow, curvature: PerRow, factor: Array | None, reuse: Flag | None
    ) -> list[Array]:
        """Σ weight g and Σ curvature g g', in the form that `solve` takes."""

    @staticmethod
    @abc.abstractmethod
    def solve(system: list[Array]) -> tuple[Vector, PerProblem, Array | None]:
        """The Newton direction, the smallest pivot relative to its diagonal entry, and the factor to keep."""
