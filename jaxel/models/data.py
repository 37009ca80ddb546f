"""A user's data as arrays with one row per observation."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jaxel.runtime.checks import RowError, check_finite
from jaxel.runtime.data import as_rows, count_rows, first_row, named_columns  # noqa: F401
from jaxel.runtime.precision import AnyArray, is_traced

_LARGEST_ROUNDING = 0.01  # As a share of a column's spread.
_NARROW_EPS, _NARROW_TINY, _NARROW_MAX = (
    float(getattr(np.finfo(np.float32), name)) for name in ("eps", "tiny", "max")
)


def columns_read(moments: Callable, init: PyTree, data: PyTree) -> set[str]:
    # Not in float32, or JAX would remember that copy of any array that the moments close over.
    with contextlib.nullcontext() if is_traced(init, data) else jax.enable_x64(True):
        program = jax.make_jaxpr(lambda row, theta: moments(theta, row))(first_row(data), init).jaxpr
    read = {id(variable) for step in program.eqns for variable in step.invars} | set(map(id, program.outvars))
    return {
        name
        for name, variable in zip(named_columns(data), program.invars, strict=False)
        if id(variable) in read
    }


def _is_suspect(values: AnyArray) -> bool:
    """Whether a column is not finite, or float32 would blur its spread or cannot hold its size."""
    if not isinstance(values, np.ndarray):
        return not (is_traced(values) or np.isfinite(np.asarray(values)).all())
    if values.dtype == bool:
        return False
    columns = np.ascontiguousarray(values.reshape(len(values), -1).T, float)
    for low, high in zip(columns.min(1).tolist(), columns.max(1).tolist(), strict=True):
        size = max(-low, high)
        blurred = high > low and size * _NARROW_EPS > _LARGEST_ROUNDING * (high - low) / 4
        if blurred or not (size == 0 or _NARROW_TINY / _NARROW_EPS <= size <= _NARROW_MAX):
            return True
    return False


def check_columns(moments: Callable, init: PyTree, data: PyTree) -> str | None:
    """Refuses non-finite values, and names a column that needs float64. Unread columns are exempt."""
    if not any(map(_is_suspect, jax.tree.leaves(data))):
        return None
    read = columns_read(moments, init, data)
    suspects = {name: x for name, x in named_columns(data).items() if name in read and _is_suspect(x)}
    for name, values in suspects.items():
        check_finite(values, name)
    return next(iter(suspects), None)


def cluster_codes(
    labels: Any, block: int | None, rows: int
) -> tuple[Int[np.ndarray, " n"] | None, int | None]:
    """Each row's cluster as 0, 1, ..., and the number of clusters. A block is a cluster of adjacent rows."""
    if block is not None:
        if labels is not None:
            raise ValueError("give cluster or block, not both")
        if not isinstance(block, int | np.integer) or isinstance(block, bool) or block < 1:
            raise ValueError(f"block must be a whole number of rows, at least 1, not {block!r}")
        return (np.arange(rows) // block).astype(np.int32), -(-rows // int(block))
    if labels is None:
        return None, None
    import pandas as pd

    if is_traced(labels):
        raise ValueError("cluster labels cannot be traced, since their number is a shape: close over them")
    if np.shape(labels) != (rows,):
        raise ValueError(
            f"cluster must have one label for each of the {rows} rows, but has shape {np.shape(labels)}"
        )
    codes, distinct = pd.factorize(np.asarray(labels, object))
    if (codes < 0).any():
        raise RowError("cluster has a missing label at ", codes.argmin())
    return codes.astype(np.int32), len(distinct)
