"""Which columns of the data a moment function reads, and whether they are fit for it."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from jaxel.runtime.checks import check_finite
from jaxel.runtime.data import first_row, named_columns
from jaxel.runtime.precision import AnyArray, is_traced

_LARGEST_ROUNDING = 0.01  # As a share of a column's spread.
_NARROW_EPS, _NARROW_TINY, _NARROW_MAX = (
    float(getattr(np.finfo(np.float32), name)) for name in ("eps", "tiny", "max")
)


def columns_read(moments: Callable, init: PyTree, data: PyTree) -> set[str]:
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


def check_read_columns(moments: Callable, init: PyTree, data: PyTree) -> str | None:
    """Refuses non-finite values, and names a column that needs float64. Unread columns are exempt."""
    if not any(map(_is_suspect, jax.tree.leaves(data))):
        return None
    read = columns_read(moments, init, data)
    suspects = {name: x for name, x in named_columns(data).items() if name in read and _is_suspect(x)}
    for name, values in suspects.items():
        check_finite(values, name)
    return next(iter(suspects), None)
