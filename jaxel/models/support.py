"""Rows of data that were not observed, but may carry probability."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxel.models import data as tables
from jaxel.runtime.checks import RowError, check_finite
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced, numpy_for

MOST_BOUNDED_COLUMNS = 10  # Their box has 2 to this power corners.

_ROUNDING = 8  # In units of eps.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Support:
    rows: PyTree
    """Shaped like the model's data."""
    binary: Any = np.False_
    """Whether the model is one of means, and both its data and these rows are all 0 or 1."""
    automatic: bool = dataclasses.field(default=False, metadata={"static": True})
    """If so, a method that has no use for it leaves it out, instead of refusing."""


def read_rows(rows: Any, moments: Callable, init: PyTree, data: PyTree) -> Support:
    """A user's own rows. They need the columns that the moments read."""
    rows = tables.as_rows(rows, "support")
    given, columns = tables.named_columns(rows), tables.named_columns(data)
    for name in sorted(tables.columns_read(moments, init, data)):
        shape = columns[name].shape[1:]
        if name not in given or given[name].shape[1:] != shape or not given[name].ndim:
            raise ValueError(
                f"support must hold rows like those of the data: {name} has rows of shape {shape}"
            )
        check_finite(given[name], name.replace("data", "support", 1))
    tables.count_rows(rows, "support")
    return Support(rows)


def is_binary(values: Any) -> Bool[AnyArray, ""]:
    return ((values == 0) | (values == 1)).all()


def read_ends(support: Any, shape: tuple[int, ...]) -> Float[AnyArray, "2 *d"]:
    """The lowest and highest possible observation, of this shape."""
    ends = None if isinstance(support, str) else as_numbers(support, "support")
    if ends is None or ends.shape not in [(2,), (*shape, 2)]:
        raise ValueError(
            "support must be 'auto', False, the (lowest, highest) possible value, or such a pair for each "
            f"column, not {support!r}"
        )
    if not is_traced(ends) and not np.isfinite(ends).all():
        raise ValueError(
            "support needs two finite ends: towards an open end, a little probability far away would make "
            "any mean as likely as the estimate"
        )
    if not is_traced(ends) and (ends[..., 0] >= ends[..., 1]).any():
        raise ValueError(f"the lower end of the support must be below its upper end, not {support!r}")
    return numpy_for(ends).broadcast_to(ends, (*shape, 2)).T


def within_ends(
    values: AnyArray, ends: Float[AnyArray, "2 *d"] | None, name: str, counted: Any = True
) -> AnyArray:
    """Refuses `counted` values beyond the ends. Under a trace they become NaN, for a failed status."""
    if ends is None:
        return values
    outside = ((values < ends[0]) | (values > ends[1])) & counted
    if is_traced(outside):
        return jnp.where(outside, jnp.nan, values)
    if outside.any():
        place = tuple(np.argwhere(outside)[0])
        lower, upper = (float(end[place[1:]]) for end in ends)
        raise RowError(
            f"{name} is {float(values[place]):g} at ",
            place[0],
            f", which is outside the support ({lower:g}, {upper:g})",
        )
    return values


def corners(ends: Float[AnyArray, "2 *d"]) -> Float[AnyArray, "m *d"]:
    """For a mean, probability anywhere in a box can be moved to its corners."""
    if ends.ndim == 1:
        return ends
    if (columns := ends.shape[1]) > MOST_BOUNDED_COLUMNS:
        raise ValueError(
            f"support can bound at most {MOST_BOUNDED_COLUMNS} columns, not {columns}; give the possible "
            "rows to jaxel.Model instead"
        )
    is_upper = np.array(list(itertools.product([False, True], repeat=columns)))
    return numpy_for(ends).where(is_upper, ends[1], ends[0])


def without_noise(values: Float[Array, "..."], sizes: Float[Array, "..."]) -> Float[Array, "..."]:
    """With exact zeros for what is only the rounding error of numbers of these sizes.

    With support an estimate can lie on the hull's very edge, and that error would decide its feasibility.
    """
    is_noise = abs(values) <= _ROUNDING * jnp.finfo(values.dtype).eps * abs(sizes)
    return values - lax.stop_gradient(jnp.where(is_noise, values, 0))
