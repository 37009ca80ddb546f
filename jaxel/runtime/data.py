"""A user's data as arrays with one row per observation."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jaxel.runtime.checks import check_finite
from jaxel.runtime.precision import AnyArray, as_numbers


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
