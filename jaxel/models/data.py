"""A user's data as arrays with one row per observation."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from jaxel.runtime.checks import check_finite
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced

_LARGEST_ROUNDING = 0.01  # As a share of a column's spread.
_NARROW_EPS, _NARROW_TINY, _NARROW_MAX = (
    float(getattr(np.finfo(np.float32), name)) for name in ("eps", "tiny", "max")
)


def is_frame(data: Any) -> bool:
    if hasattr(type(data), "collect_schema") and not hasattr(type(data), "shape"):
        raise ValueError("the data are a lazy frame, which has no values yet; pass data.collect()")
    return hasattr(data, "columns")


def _as_column(values: Any, name: str) -> AnyArray:
    """Integers stay integers, because moments may index with them."""
    if type(values) is np.ndarray and values.dtype in (np.float64, np.bool_):
        return values.copy()
    if isinstance(values, jax.Array) and values.dtype.kind in "iub":
        return values
    if str(getattr(values, "dtype", "")) == "boolean" and values.hasnans:  # NumPy cannot read pandas' NA.
        values = values.astype(float)
    numbers = as_numbers(values, name)
    if isinstance(numbers, np.ndarray) and (original := np.asarray(values)).dtype.kind in "iub":
        return original.astype(np.int64 if original.dtype.kind != "b" else bool)
    return numbers.copy() if isinstance(numbers, np.ndarray) else numbers


def as_rows(data: Any, name: str = "data") -> PyTree:
    """Arrays, in the dicts and tuples that `data` has. A frame becomes a dict of its numeric columns."""
    if is_frame(data):
        columns = {}
        for label in data.columns:
            try:
                columns[label] = _as_column(data[label], name)
            except ValueError:
                continue
        return columns
    if isinstance(data, Mapping):
        return {key: as_rows(value, f"{name}[{key!r}]") for key, value in data.items()}
    if isinstance(data, tuple) and not all(isinstance(item, int | float | np.number) for item in data):
        items = [as_rows(item, f"{name}[{i}]") for i, item in enumerate(data)]
        return type(data)(*items) if hasattr(data, "_fields") else tuple(items)
    return _as_column(data, name)


def named_columns(data: PyTree) -> dict[str, AnyArray]:
    return {f"data{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(data)}


def count_rows(data: PyTree, role: str = "data") -> int:
    lengths = [len(values) if values.ndim else None for values in jax.tree.leaves(data)]
    if None in lengths or len(set(lengths)) > 1:
        pairs = zip(named_columns(data), lengths, strict=True)
        found = ", ".join(f"{name} has {'no axis' if n is None else n}" for name, n in pairs)
        raise ValueError(f"every array of the {role} needs the same number of rows, but {found}")
    if not (rows := next(iter(lengths), 0)):
        raise ValueError("the data have no rows" if role == "data" else f"the {role} has no rows")
    return rows


def first_row(data: PyTree) -> PyTree:
    return jax.tree.map(lambda values: values[0], data)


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
        raise ValueError(f"cluster has a missing label at row {codes.argmin()}, counting from 0")
    return codes.astype(np.int32), len(distinct)


def as_vector(values: Any, name: str, rows: int | None = None) -> Float[AnyArray, " n"]:
    """One finite number for each observation."""
    values = as_numbers(values, name)
    if values.ndim != 1:
        raise ValueError(f"{name} must have shape (n,), not {values.shape}")
    if rows is not None and len(values) != rows:
        raise ValueError(f"{name} must have one entry for each of the {rows} rows, but has {len(values)}")
    if len(values) == 0:
        raise ValueError(f"{name} has no rows")
    check_finite(values, name)
    return values
