"""Applying a function of one problem to arrays with leading batch axes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxel.runtime.precision import is_traced

Result = TypeVar("Result")


def over_batch(
    function: Callable[..., Result], arguments: Sequence[Array | None], ranks: Sequence[int]
) -> Result:
    """Like `jnp.vectorize`, for arguments that may be None and results that may be pytrees.

    `ranks` gives each argument's number of axes in one problem. The axes before those broadcast.
    """
    depths = [0 if array is None else array.ndim - rank for array, rank in zip(arguments, ranks, strict=True)]
    if not any(depths):
        return function(*arguments)
    leading = {
        i: array for i, array in enumerate(arguments) if array is not None and depths[i] == max(depths)
    }
    shared = [i for i, array in leading.items() if len(array) == 1]
    shared = shared if len(shared) < len(leading) else []
    inner = [leading[i][0] if i in shared else array for i, array in enumerate(arguments)]
    axes = tuple(0 if i in leading and i not in shared else None for i in range(len(arguments)))
    return jax.vmap(lambda *one: over_batch(function, one, ranks), axes)(*inner)


def if_needed(condition: Any, work: Callable[[Any], Result], argument: Any, otherwise: Result) -> Result:
    """`work(argument)` if the condition holds. Untraced, work that is not needed is not even compiled.

    Under `vmap` it is skipped unless some problem needs it.
    """
    if not is_traced(condition):
        return work(argument) if condition else otherwise

    def once(state: tuple[Any, Result]) -> tuple[Any, Result]:
        # Unless the work depends on the loop's state, XLA moves it out of the loop and always does it.
        result = work(lax.optimization_barrier((state[0], argument))[1])
        return jnp.array(False), jax.tree.map(lambda new, old: new.astype(old.dtype), result, state[1])

    return lax.while_loop(lambda state: state[0], once, (condition, otherwise))[1]
