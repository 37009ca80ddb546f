"""Giving derivatives, of any order, to values that a search has found.

This is a primitive, not a `custom_jvp`, for the reason given in `dual.primitive`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, PyTree

from jaxel.runtime.arrays import is_on_host, xp
from jaxel.runtime.precision import standard_promotion


def _attach(value: Array, arguments: PyTree, tangent: Callable[[Array, PyTree, Callable], Array]) -> Array:
    """`value` moves by `tangent(value, arguments, moved)`, where `f(arguments)` moves by `moved(f)`."""
    if is_on_host():
        return value
    leaves, structure = jax.tree.flatten(arguments)

    def rule(value: Array, leaves: list[Array], tangents: dict[int, Array]) -> Array:
        def moved(function: Callable[[PyTree], Array]) -> Array:
            def of_moving(moving: dict[int, Array]) -> Array:
                return function(
                    jax.tree.unflatten(structure, [moving.get(i, leaf) for i, leaf in enumerate(leaves)])
                )

            return jax.jvp(of_moving, ({i: leaves[i] for i in tangents},), (tangents,))[1]

        return tangent(value, jax.tree.unflatten(structure, leaves), moved)

    return _attach_p.bind(jax.lax.stop_gradient(value), *map(jnp.asarray, leaves), rule=rule)


def known_value(function: Callable[[PyTree], Array], value: Array, arguments: PyTree) -> Array:
    """`function(arguments)`, already computed as `value`. The function is traced only for a derivative."""
    return _attach(value, arguments, lambda value, arguments, moved: moved(function))


def known_root(
    residual: Callable[[Float[Array, " k"], PyTree], Float[Array, " k"]],
    root: Float[Array, " k"],
    arguments: PyTree,
    cancel: Callable[[Array, PyTree, Array], Array] | None = None,
) -> Float[Array, " k"]:
    """The x at which `residual(x, arguments)` is 0, already computed as `root`.

    `cancel(x, arguments, change)` is the Newton step for that change of the residual. By default it is dense.
    """

    def tangent(root: Array, arguments: PyTree, moved: Callable) -> Array:
        change = moved(lambda arguments: residual(root, arguments))
        if cancel is not None:
            return cancel(root, arguments, change)
        return -solve_square(jax.jacfwd(residual)(root, arguments), change)

    return _attach(root, arguments, tangent)


def known_optimum(
    function: Callable[[Array, PyTree], Array],
    optimum: Callable[[PyTree], Array],
    value: Array,
    arguments: PyTree,
) -> Array:
    """`function(x, arguments)` at its stationary point x = `optimum(arguments)`, already computed as `value`.

    The first derivative does not need that of x.
    """

    def tangent(value: Array, arguments: PyTree, moved: Callable) -> Array:
        return moved(functools.partial(function, optimum(arguments)))

    return _attach(value, arguments, tangent)


def solve_square(matrix: Float[Array, "k k"], vector: Float[Array, "k ..."]) -> Float[Array, "k ..."]:
    if len(vector) == 1:
        return vector / matrix[0]
    try:
        return xp.linalg.solve(matrix, vector)
    except np.linalg.LinAlgError:  # Only NumPy raises it.
        return vector * np.nan


@standard_promotion()
def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], *, rule: Callable) -> tuple[Array, Any]:
    value = _attach_p.bind(*primals, rule=rule)
    moving = {i: tangent for i, tangent in enumerate(tangents[1:]) if not isinstance(tangent, ad.Zero)}
    if not moving:
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    return value, rule(value, list(primals[1:]), moving)


def _add_batch_axis(
    operands: Sequence[Array], axes: Sequence[int | None], *, rule: Callable
) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)

    def batched(value: Array, leaves: list[Array], tangents: dict[int, Array]) -> Array:
        return jax.vmap(rule, (0, list(axes[1:]), {i: axes[1 + i] for i in tangents}))(
            value, leaves, tangents
        )

    value, axis = operands[0], axes[0]
    value = jnp.broadcast_to(value, (size, *value.shape)) if axis is None else jnp.moveaxis(value, axis, 0)
    return _attach_p.bind(value, *operands[1:], rule=batched), 0


def _first(value: Any, *arguments: Any, rule: Callable) -> Any:
    return value


_attach_p = Primitive("jaxel_attach_derivative")
_attach_p.def_impl(_first)
_attach_p.def_abstract_eval(_first)
ad.primitive_jvps[_attach_p] = _differentiate
batching.primitive_batchers[_attach_p] = _add_batch_axis
mlir.register_lowering(_attach_p, lambda context, value, *arguments, rule: [value])
