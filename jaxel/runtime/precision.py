"""The boundary between a user's arrays and JAX.

NumPy, pandas and list input is computed in float64, whatever JAX's flag says, and comes back as NumPy.
JAX input keeps its dtype and comes back as JAX. No global setting is changed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxel.runtime.compat import Tracer, eval_context
from jaxel.runtime.forks import refuse_if_forked
from jaxel.runtime.limits import check_memory
from jaxel.runtime.mappings import release_code_if_crowded

Result = TypeVar("Result")

AnyArray = Array | np.ndarray

_rank_promotion = functools.partial(jax.numpy_rank_promotion, "allow")
_dtype_promotion = functools.partial(jax.numpy_dtype_promotion, "standard")
_ON_HOST = (np.ndarray, np.generic, int, float)


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """Computes at once and in float64, even inside a caller's `jit`. Each thread must enter its own."""
    refuse_if_forked()
    release_code_if_crowded()
    with jax.enable_x64(True), eval_context(), _rank_promotion(), _dtype_promotion():
        yield


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """A user's stricter promotion settings are meant for their code, not for ours."""
    with _rank_promotion(), _dtype_promotion():
        yield


def _has_leaf(kind: type, trees: PyTree) -> bool:
    """`isinstance` is slow for JAX's types, so NumPy's are passed over first."""
    for leaf in jax.tree_util.tree_leaves(trees):
        if not isinstance(leaf, _ON_HOST) and isinstance(leaf, kind):
            return True
    return False


def is_traced(*trees: PyTree) -> bool:
    return _has_leaf(Tracer, trees)


def numpy_for(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, and otherwise NumPy, which keeps float64."""
    return jnp if _has_leaf(jax.Array, trees) else np


def as_numbers(values: Any, name: str) -> AnyArray:
    """A JAX array of floats if it is a JAX array; anything else as NumPy float64."""
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values
    if not isinstance(values, jax.Array):
        if isinstance(values, list | tuple) and is_traced(values):
            return jnp.asarray(values) * 1.0
        try:
            if np.ma.is_masked(values):
                raise ValueError("some entries are masked")
            values = np.asarray(values)
            if values.dtype.kind in "mM":
                raise ValueError(f"it has dtype {values.dtype}")
            if values.dtype.kind != "c":
                return values.astype(np.float64, copy=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if values.dtype.kind == "c":
        raise ValueError(f"{name} must be real, not complex")
    return values if _is_float_array(values) else values.astype(float)


def as_key(key: int | PRNGKeyArray) -> PRNGKeyArray:
    """A random key, from an integer seed or either kind of JAX key."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    return jax.random.wrap_key_data(jnp.asarray(key)) if np.ndim(key) == 1 else jax.random.key(key)


def uniform(key: int | PRNGKeyArray, n: int) -> Any:
    """`n` draws between 0 and 1."""
    if not isinstance(n, int | np.integer) or n < 0:
        raise ValueError(f"n must be a whole number, not {n!r}")
    check_memory(2 * n, f"{n:,} draws")
    return call(lambda key: jax.random.uniform(as_key(key), (n,), float), key)


@functools.cache
def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, (np.ndarray, np.generic, jax.Array)) and _is_float(leaf.dtype)


def jax_dtype(*trees: PyTree) -> np.dtype | None:
    """The float dtype that the leaves' JAX arrays call for, or None if none does. Keys have no say."""
    leaves = jax.tree.leaves(trees)
    floats = [leaf.dtype for leaf in leaves if isinstance(leaf, jax.Array) and _is_float_array(leaf)]
    if not floats:
        return np.dtype(jnp.result_type(float)) if is_traced(leaves) else None
    return np.dtype(np.float64 if np.float64 in floats else np.float32)


def working_dtype(*trees: PyTree) -> np.dtype:
    """The dtype to compute in: JAX input's own, unless NumPy input can still have its float64."""
    has_numpy = any(isinstance(leaf, np.ndarray) and _is_float_array(leaf) for leaf in jax.tree.leaves(trees))
    dtype = jax_dtype(trees)
    return np.dtype(np.float64) if dtype is None or (has_numpy and not is_traced(trees)) else dtype


def cast(tree: PyTree, dtype: Any) -> PyTree:
    """Gives each float array `dtype`."""

    def cast_leaf(leaf: Any) -> Any:
        if not _is_float_array(leaf):
            return leaf
        if not isinstance(leaf, _ON_HOST):
            return leaf if leaf.dtype == dtype else leaf.astype(dtype)
        # A fresh view, because JAX remembers an array's float32 copy once a trace has closed over it.
        return np.asarray(leaf, dtype).view()

    return jax.tree.map(cast_leaf, tree)


def fetch(array: Array) -> np.ndarray:
    """A writable copy. Without the wait, jaxlib aborts the process if there was no memory for `array`."""
    return np.array(array.block_until_ready())


def to_numpy(tree: PyTree) -> PyTree:
    """Writable NumPy arrays, and NumPy scalars in place of arrays without axes."""
    return jax.tree.map(lambda leaf: fetch(leaf)[()] if isinstance(leaf, jax.Array) else leaf, tree)


def call(function: Callable[..., Result], *arguments: PyTree) -> Result:
    """Runs a JAX function under this module's rule."""
    leaves = jax.tree.leaves(arguments)
    if not _has_leaf(jax.Array, leaves):
        with float64_scope():
            return to_numpy(function(*cast(arguments, np.float64)))
    dtype, result_dtype = working_dtype(leaves), jax_dtype(leaves)
    if is_traced(leaves):
        release_code_if_crowded()
        with standard_promotion():
            return function(*cast(arguments, dtype))
    with float64_scope():
        result = function(*cast(arguments, dtype))
        if result_dtype is None:
            return to_numpy(result)
        return jax.tree.map(jnp.asarray, cast(result, result_dtype))
