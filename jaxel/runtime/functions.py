"""Passing a user's function through `jit`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree


class Function(eqx.Module):
    """Any callable as a pytree. If it holds arrays they are leaves, so new values compile nothing."""

    arrays: PyTree
    rest: PyTree = eqx.field(static=True)

    def __init__(self, function: Callable) -> None:
        self.arrays, self.rest = eqx.partition(function, eqx.is_array)

    def __call__(self, *arguments: Any) -> Any:
        return eqx.combine(self.arrays, self.rest)(*arguments)


def traceable(function: Callable, shape: tuple[int, ...]) -> Callable[[Array], Array]:
    """`function` of one array, whether it is written in JAX or in NumPy. Its result has this shape."""

    @jax.custom_jvp
    def on_host(values: Array) -> Array:
        dtype = values.dtype

        # As bytes, because JAX calls back in a thread where float64 would be rounded to float32.
        def of_bytes(raw: Array) -> np.ndarray:
            result = np.array(function(np.array(raw).view(dtype)[..., 0]), dtype)
            return result.reshape(*shape, 1).view(np.uint8)

        result_type = jax.ShapeDtypeStruct((*shape, dtype.itemsize), np.uint8)
        raw = lax.bitcast_convert_type(values, np.uint8)
        return lax.bitcast_convert_type(
            jax.pure_callback(of_bytes, result_type, raw, vmap_method="sequential"), dtype
        )

    @on_host.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise ValueError("a function written in NumPy cannot be differentiated; write it with jax.numpy")

    def call(values: Array) -> Array:
        try:
            return jnp.asarray(function(values), values.dtype)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return on_host(values)

    return call
