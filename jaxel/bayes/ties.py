"""The likelihood of a quantile on tied data, in a form that a continuous prior can see.

θ is a quantile at level τ if F(θ−) ≤ τ ≤ F(θ). That differs from F(θ) = τ only at the observed values, to
which a continuous prior gives no mass. So each value's likelihood holds throughout its cell, which reaches
halfway to its neighbours.
"""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxel.models.catalogue.quantiles import is_quantile, levels_of
from jaxel.models.likelihood import Likelihood
from jaxel.models.model import Model
from jaxel.runtime.functions import Function
from jaxel.runtime.precision import AnyArray, is_traced, numpy_for

# A few repeats in continuous data need no cells. This is the largest harmless heap, in standard deviations
# of the number of observations below the quantile.
_HARMLESS_HEAP = 0.5


class TieCells(NamedTuple):
    """Each observation, and the ends of its cell. Without ties, all three are the same."""

    x: Float[AnyArray, " n"]
    left: Float[AnyArray, " n"]
    right: Float[AnyArray, " n"]

    @classmethod
    def of(cls, x: Float[AnyArray, " n"], counts: Float[AnyArray, " n"], level: Any) -> "TieCells":
        numpy = numpy_for(x, counts, level)
        values = numpy.sort(numpy.where(counts > 0, x, np.inf))
        values = numpy.pad(values, 1, constant_values=(-np.inf, np.inf))
        previous = values[numpy.searchsorted(values, x, "left") - 1]
        following = values[numpy.searchsorted(values, x, "right")]
        below, above = (numpy.where(numpy.isfinite(end), end, x) for end in (previous, following))
        # An outermost cell reaches as far out as it does in.
        left = numpy.where(below < x, (below + x) / 2, x - (above - x) / 2)
        right = numpy.where(above > x, (x + above) / 2, x + (x - below) / 2)
        spread = numpy.sqrt(counts.sum() * numpy.min(level * (1 - level)))
        tied = _heaps(x, counts)[1].max() > numpy.maximum(1, _HARMLESS_HEAP * spread)
        return cls(x, numpy.where(tied, left, x), numpy.where(tied, right, x))

    def widened(self, ends: Float[AnyArray, "... 2"]) -> Float[AnyArray, "... 2"]:
        """Intervals that hold the observed value of every cell that they enter."""
        numpy = numpy_for(self, ends)
        x, left, right = (field[..., None, :] for field in self)
        lower, upper = ends[..., :1], ends[..., 1:]
        entered = (left < right) & (left < upper) & (right > lower)
        lower = numpy.where(entered & (x < lower), x, lower).min(-1)
        upper = numpy.where(entered & (x > upper), x, upper).max(-1)
        return numpy.stack([lower, upper], -1)


def _heaps(x: Float[AnyArray, " n"], weights: Float[AnyArray, " n"]) -> tuple[AnyArray, AnyArray]:
    """The weight below each observation, and that at it."""
    numpy = numpy_for(x, weights)
    order = numpy.argsort(x)
    values, totals = numpy.asarray(x)[order], numpy.pad(numpy.asarray(weights)[order].cumsum(), (1, 0))
    below, through = (totals[numpy.searchsorted(values, x, side)] for side in ("left", "right"))
    return below, through - below


def shares_below(
    x: Float[AnyArray, " n"], weights: Float[AnyArray, " n"], level: Any
) -> Float[AnyArray, "n *levels"]:
    """The share of each observation that counts as below a θ in its cell, so that F(θ) is nearest to τ."""
    numpy = numpy_for(x, weights, level)
    below, heap = (part.reshape(-1, *[1] * np.ndim(level)) for part in _heaps(x, weights))
    return numpy.clip((level * weights.sum() - below) / numpy.where(heap > 0, heap, 1), 0, 1)


class _InCells(eqx.Module):
    """A quantile's moments, with each observation shared between the ends of its cell."""

    moments: Function

    def __call__(self, theta: Array, row: tuple[TieCells, Array]) -> Array:
        cell, share = row
        at_right = self.moments(theta, cell.right)
        return at_right + share * (self.moments(theta, cell.left) - at_right)


def with_cells(model: Likelihood) -> Likelihood:
    """For `models.quantile` of data that may be tied, the model with cells. Any other is unchanged."""
    if not (isinstance(model, Model) and is_quantile(model)):
        return model
    observed, level = model.sampling, levels_of(model)
    counts = np.ones(len(model.data)) if observed.counts is None else observed.counts
    cells = TieCells.of(model.data, counts, level)
    if not is_traced(cells) and (cells.left == cells.right).all():
        return model
    weights = counts if observed.sampling_weights is None else counts * observed.sampling_weights
    data = cells, shares_below(cells.x, weights, level)
    return model.replace(moments=Function.of(_InCells(model.moments)), data=data)


def cells_of(model: Model) -> TieCells | None:
    """Those that `with_cells` gave the model."""
    return model.data[0] if isinstance(model.moments.rest, _InCells) else None
