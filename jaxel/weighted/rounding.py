"""Tied observations from a continuous family, which can only be rounded ones.

Scored at its exact value, a large group of ties pins the likelihood to that value. So each observation is
scored by the probability of its cell: the values that round to it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxel.runtime.padding import pad_rows, padded_size
from jaxel.runtime.precision import AnyArray, numpy_for
from jaxel.weighted.family import (
    CELL_POINTS,
    Candidates,
    Family,
    Parameter,
    PerCandidate,
    PerRow,
    Real,
    Sample,
    Shape,
    in_blocks,
)

# With m copies of the commonest value, rounding moves an estimate by at most about m / √n standard errors.
_HARMLESS_SHIFT = 0.25
_SAME_GAP = 1.01
_LOG_SCALE_SPREAD = 3


def rounding_width(x: Float[AnyArray, "n *d"], family: Family) -> Any:
    """The step to which each coordinate was rounded, or 0 if it has too few ties to matter.

    That is the smallest gap between distinct values. A gap that occurs only once may be chance, and counts as
    1 at most.
    """
    numpy = numpy_for(x)
    copies = 2 if family.is_unbounded(x.shape[1:]) else max(2, math.ceil(_HARMLESS_SHIFT * len(x) ** 0.5))
    ordered = numpy.sort(x, axis=0)
    error = 4 * np.finfo(x.dtype).eps * abs(ordered)
    has_ties = (ordered[copies - 1 :] - ordered[: 1 - copies] <= error[copies - 1 :]).any(0)
    gaps = numpy.diff(ordered, axis=0)
    gaps = numpy.where(gaps > error[1:], gaps, np.inf)
    step = gaps.min(0, initial=np.inf)
    step = numpy.where((gaps < _SAME_GAP * step).sum(0) > 1, step, numpy.minimum(step, 1))
    has_step = numpy.isfinite(gaps).any(0) | (x[0] == numpy.round(x[0]))
    return numpy.where(has_ties & has_step, step, 0)


class Rounded(Family):
    """The likelihood of `exact` for rows that are rounded to `width`, and each seen `counts` times."""

    exact: Family
    width: Float[AnyArray, "*d"]
    counts: Float[AnyArray, " n"]

    def log_terms(self, x: Sample, theta: Parameter) -> PerRow:
        return jnp.where(self.counts > 0, self.counts * self.exact.log_cell_terms(x, theta, self.width), 0)

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        of_block = jax.vmap(lambda theta: self.log_terms(x, theta).sum())
        return in_blocks(of_block, candidates, 16 * len(CELL_POINTS) * x.size)

    def in_support(self, x: Sample) -> Real:
        return self.exact.in_support(x) | self.exact.in_support(x + self.width / 4)

    def at_shape(self, shape: Array) -> "Rounded":
        return Rounded(self.exact.at_shape(shape), self.width, self.counts)

    def least_spread(self, row_shape: Shape) -> Float[Array, " p"]:
        """A rough standard error in `Coordinates`. With few cells, the mode may be far too sharp."""
        positive = self.positive(row_shape)
        spread = jnp.where(positive, _LOG_SCALE_SPREAD, jnp.resize(self.width, positive.shape))
        return spread / jnp.sqrt(self.counts.sum())

    # The rest does not depend on the rounding.

    @property
    def shape_grid(self) -> Any:
        return self.exact.shape_grid

    @property
    def rough_value(self) -> Any:
        return self.exact.rough_value

    def unknowns(self, row_shape: Shape) -> dict[str, Shape]:
        return self.exact.unknowns(row_shape)

    def positive(self, row_shape: Shape) -> np.ndarray:
        return self.exact.positive(row_shape)

    def is_unbounded(self, row_shape: Shape) -> bool:
        return self.exact.is_unbounded(row_shape)

    def has_cells(self, row_shape: Shape) -> bool:
        return True

    def single_estimates(self, x: Sample) -> Candidates | None:
        return self.exact.single_estimates(x)

    def guesses(self, x: Sample) -> Candidates:
        return self.exact.guesses(x)

    def fit(self, x: Sample) -> Parameter:
        return self.exact.fit(x)


def tabulate(x: np.ndarray, family: Family, width: np.ndarray) -> tuple[np.ndarray, Rounded]:
    """The distinct rows, padded, and the likelihood that counts each as often as it occurs."""
    rows, counts = np.unique(x, axis=0 if x.ndim > 1 else None, return_counts=True)
    size = padded_size(len(rows))
    return pad_rows(rows, size), Rounded(family, width, np.pad(counts, (0, size - len(rows))).astype(x.dtype))
