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

from jaxel.models.columns import columns_read
from jaxel.models.sampling import Sampling
from jaxel.runtime.checks import RowError, check_finite, surely
from jaxel.runtime.data import as_rows, count_rows, named_columns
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

    @classmethod
    def of(cls, rows: PyTree, sampling: Sampling, binary: Any = np.False_) -> "Support":
        """One that the user asked for."""
        if not sampling.has_plain_rows:
            raise ValueError(
                "support needs independent rows: with cluster, block or sampling_weights, the possible "
                "totals or weights of an unobserved unit are unknown. Leave out the support"
            )
        return cls(rows, binary)


def _in_dtype(values: AnyArray, dtype: Any) -> AnyArray:
    """In the data's dtype, unless that would change them."""
    if is_traced(values) or dtype.kind == "f":
        return values
    with np.errstate(invalid="ignore"):
        return converted if ((converted := np.asarray(values).astype(dtype)) == values).all() else values


def like_the_data(rows: Any, data: PyTree) -> PyTree:
    """A user's own rows, in the structure of the data, with None for each column that they lack."""
    given = named_columns(as_rows(rows, "support"))
    matching = [
        _in_dtype(given[name], x.dtype)
        if name in given and given[name].ndim and given[name].shape[1:] == x.shape[1:]
        else None
        for name, x in named_columns(data).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(data), matching)


def typical_row(data: PyTree, rows: PyTree) -> PyTree:
    """The shapes of one row, with dtypes that hold both the data and any `rows` of the support."""

    def typical(values: AnyArray, possible: AnyArray | None = None) -> jax.ShapeDtypeStruct:
        dtype = values.dtype if possible is None else np.promote_types(values.dtype, possible.dtype)
        return jax.ShapeDtypeStruct(values.shape[1:], dtype)

    return jax.tree.map(typical, data, *[rows] * (rows is not None))


def check_rows(rows: PyTree, moments: Callable, init: PyTree, data: PyTree) -> None:
    """They need the columns that the moments read."""
    given, columns = named_columns(rows), named_columns(data)
    for name in sorted(columns_read(moments, init, data)):
        if name not in given:
            shape = columns[name].shape[1:]
            raise ValueError(
                f"support must hold rows like those of the data: {name} has rows of shape {shape}"
            )
        check_finite(given[name], name.replace("data", "support", 1))
    count_rows(rows, "support")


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
    if surely(~numpy_for(ends).isfinite(ends)):
        raise ValueError(
            "support needs two finite ends: towards an open end, a little probability far away would make "
            "any mean as likely as the estimate"
        )
    if surely(ends[..., 0] >= ends[..., 1]):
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
