"""Array code that is written once, and either traced by JAX or run step by step in NumPy.

XLA needs seconds to compile a search that NumPy finishes in a fraction of one. So that code takes its array
functions from `xp` and its loops from this module. They are JAX's, except within `on_host`.

Such code must not use `+=` and the like on arrays, which NumPy would change in place. It reaches a user's
functions and JAX's derivatives through `compiling.compiled`.
"""

import contextlib
import contextvars
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

State = TypeVar("State")
Result = TypeVar("Result")


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Gives scalars, whose arithmetic is ten times as quick as that of arrays without axes."""
    return np.where(condition, if_true, if_false)[()]


def _select(conditions: list[Any], choices: list[Any], default: Any) -> Any:
    """`np.select` spends most of its time checking its arguments."""
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        default = _where(condition, choice, default)
    return default


_NUMPY = types.SimpleNamespace(**vars(np) | {"where": _where, "select": _select, "fft": np.fft})
_namespace: contextvars.ContextVar[Any] = contextvars.ContextVar("namespace", default=jnp)


class _CurrentNamespace:
    def __getattribute__(self, name: str) -> Any:
        return getattr(_namespace.get(), name)


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _CurrentNamespace()


def is_on_host() -> bool:
    return _namespace.get() is _NUMPY


@contextlib.contextmanager
def _using(namespace: Any) -> Iterator[None]:
    token = _namespace.set(namespace)
    try:
        yield
    finally:
        _namespace.reset(token)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Runs in NumPy. As in JAX, both sides of a `where` are computed, so NaN and inf are no surprise."""
    with _using(_NUMPY), np.errstate(all="ignore"):
        yield


def in_jax() -> contextlib.AbstractContextManager[None]:
    """Leaves `on_host`, in order to trace something."""
    return _using(jnp) if is_on_host() else contextlib.nullcontext()


def product(left: ArrayLike, right: ArrayLike) -> Array:
    """`@`, without the reduced precision that GPUs use for float32 by default."""
    return xp.matmul(left, right) if is_on_host() else jnp.matmul(left, right, precision="highest")


def stop_gradient(tree: State) -> State:
    """With no derivative."""
    return tree if is_on_host() else lax.stop_gradient(tree)


def bitcast(values: Array, dtype: Any) -> Array:
    return values.view(dtype) if is_on_host() else lax.bitcast_convert_type(values, dtype)


def with_row(table: Array, index: Any, row: Any) -> Array:
    """A copy in which `table[index]` is `row`."""
    if not is_on_host():
        return lax.dynamic_update_index_in_dim(table, jnp.asarray(row, table.dtype), index, 0)
    copy: Any = np.array(table)
    copy[index] = row
    return copy


def sum_by_group(
    values: Float[Array, "n q"], groups: Int[Array, " n"], count: int
) -> Float[Array, "count q"]:
    if is_on_host():
        return xp.stack([xp.bincount(groups, column, count) for column in values.T], 1)
    return jax.ops.segment_sum(values, groups, count)


def blank_like(function: Callable[..., Result], *arguments: PyTree) -> Result:
    """Zeros in the shape of the function's result."""
    result = function(*arguments) if is_on_host() else jax.eval_shape(function, *arguments)
    return jax.tree.map(xp.zeros_like, result)


def choose(condition: Bool[Array, ""], if_true: Result, if_false: Result) -> Result:
    """`where` for pytrees."""
    if is_on_host():
        return if_true if condition else if_false
    return jax.tree.map(lambda left, right: jnp.where(condition, left, right), if_true, if_false)


def cond(condition: Bool[Array, ""], if_true: Callable[[], Result], if_false: Callable[[], Result]) -> Result:
    if is_on_host():
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def when(condition: Bool[Array, ""], work: Callable[[], Result], otherwise: Result) -> Result:
    """Like `cond`, except that under `vmap` the work is skipped unless some problem needs it."""
    return while_loop(lambda state: state[0], lambda _: (xp.array(False), work()), (condition, otherwise))[1]


def while_loop(going: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    if not is_on_host():
        return lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def repeat(times: Any, step: Callable[[Any, State], State], state: State) -> State:
    """`step(index, state)` in turn."""
    if not is_on_host():
        return lax.fori_loop(0, times, step, state)
    for index in np.arange(times):
        state = step(index, state)
    return state


def scan(step: Callable[[State, Any], tuple[State, Any]], state: State, items: PyTree) -> tuple[State, Any]:
    """Along the first axis of `items`. The steps' outputs are stacked."""
    if not is_on_host():
        return lax.scan(step, state, items)
    structure: Any
    leaves, structure = jax.tree.flatten(items)
    outputs = []
    for item in zip(*leaves, strict=True):
        state, output = step(state, structure.unflatten(item))
        outputs.append(output)
    if outputs:
        return state, jax.tree.map(lambda *fields: np.array(fields), *outputs)
    output = step(state, structure.unflatten([np.zeros(leaf.shape[1:], leaf.dtype) for leaf in leaves]))[1]
    return state, jax.tree.map(lambda field: np.asarray(field)[None][:0], output)


def in_turn(function: Callable[[Any], Result], items: PyTree) -> Result:
    """`lax.map`."""
    return scan(lambda _, item: (None, function(item)), None, items)[1]


def each(function: Callable[[Any], Result], items: PyTree) -> Result:
    """`vmap`."""
    return in_turn(function, items) if is_on_host() else jax.vmap(function)(items)
