"""Passing functions through `jit`, and reading a user's afresh each time that it is given."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxel.runtime.fingerprints import fingerprint
from jaxel.runtime.precision import is_traced
from jaxel.runtime.programs import Program, Signature


def is_ours(function: Callable) -> bool:
    """Whether it is written in jaxel and captures nothing, so that it need not be read."""
    captures = isinstance(function, types.MethodType) or getattr(function, "__closure__", None)
    return not captures and str(getattr(function, "__module__", "")).startswith("jaxel.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function:
    """Any callable as a pytree. If it holds arrays they are leaves, so new values compile nothing."""

    arrays: PyTree
    rest: PyTree = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(function: Callable) -> "Function":
        """For jaxel's own functions. Compiled code is kept by their identity."""
        if jax.tree_util.all_leaves([function]):
            return Function(None, function)
        return Function(*eqx.partition(function, eqx.is_array))

    @staticmethod
    def read(function: Callable, *examples: PyTree) -> "Function":
        """A user's function as it is now, with its globals and attributes, for arguments like these.

        Their floats may be of either precision. Derivatives reach any traced value that it closes over.
        """
        if isinstance(function, Function):
            return (
                function
                if isinstance(function, _ReadFunction)
                else Function.read(function._whole(), *examples)
            )
        if is_ours(function):
            return Function.of(function)
        leaves, structure = jax.tree.flatten(function)
        held = [np.array(x) if isinstance(x, np.ndarray) else x for x in leaves if eqx.is_array(x)]
        call = _Rebuilt(jax.tree.unflatten(structure, [... if eqx.is_array(x) else x for x in leaves]))
        signature = Signature.of((held, *examples))
        if (state := fingerprint(call.skeleton)) is None:
            program, captured = Program.of(call, signature)
        else:
            program, captured = _remembered(_Keyed(state, call), signature)
            program = dataclasses.replace(program, function=call)
        traced = [value if is_traced(value) else None for value in captured]
        constants = [value if other is None else None for value, other in zip(captured, traced, strict=True)]
        return _ReadFunction((held, constants, traced), program)

    @staticmethod
    def for_one_call(function: Callable, *examples: PyTree) -> "Function":
        """A user's function for use at once, on arguments of any shape. If it has changed, it compiles.

        One written in NumPy needs no reading, since it is called back whenever its value is wanted.
        """
        try:
            reading = Function.read(function, *examples)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return Function.of(function)
        if is_traced(reading):
            return Function.of(function)
        values = tuple(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(reading))
        return Function(None, _Keyed((id(function), reading.rest, values), function))

    def _whole(self) -> Callable:
        return self.rest if self.arrays is None else eqx.combine(self.arrays, self.rest)

    def __call__(self, *arguments: Any) -> Any:
        return self._whole()(*arguments)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ReadFunction(Function):
    """A `Program`, with the arrays that its function held as a pytree and the values that it captured."""

    def __call__(self, *arguments: Any) -> Any:
        held, constants, traced = self.arrays
        # A constant's tangent would be 0, which an infinite slope turns into NaN.
        captured = [lax.stop_gradient(x) if y is None else y for x, y in zip(constants, traced, strict=True)]
        dtypes = (jnp.result_type(leaf) for leaf in jax.tree.leaves(arguments))
        is_wide = next(dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)) == np.float64
        return self.rest(captured, (held, *arguments), is_wide)


@dataclasses.dataclass(frozen=True)
class _Rebuilt:
    """A callable pytree that takes its arrays as a first argument."""

    skeleton: Callable
    """With `...` for each array."""

    def __call__(self, held: list[Array], *arguments: Any) -> Any:
        arrays = iter(held)
        return jax.tree.map(lambda leaf: next(arrays) if leaf is ... else leaf, self.skeleton)(*arguments)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    """A function that is compared by what is known of it."""

    key: Hashable
    function: Callable = dataclasses.field(compare=False)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


@functools.lru_cache(256)
def _remembered(known: _Keyed, signature: Signature) -> tuple[Program, list[Any]]:
    return Program.of(known.function, signature)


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
