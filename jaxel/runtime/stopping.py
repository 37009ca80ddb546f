"""Ctrl-C for a long compiled call that Python cannot split. XLA itself never looks up from its work."""

import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxel.runtime.compat import jax_option
from jaxel.runtime.precision import float64_scope

Result = TypeVar("Result")

_STOP = threading.Event()
_LISTENING = contextvars.ContextVar("listening", default=False)


def hears_ctrl_c() -> bool:
    """Python gives signals to the main thread alone. So there is only ever one call to stop."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def listening(wanted: bool) -> Iterator[None]:
    """For tracing code that `run_stoppably` will call. `wanted` must be a static argument of its `jit`."""
    token = _LISTENING.set(wanted)
    try:
        yield
    finally:
        _LISTENING.reset(token)


def stoppable_map(function: Callable, items: Any) -> Any:
    """`lax.map`. If it is traced while `listening`, it skips the items left after Ctrl-C."""
    if not _LISTENING.get():
        return lax.map(function, items)

    def ask(item: Any) -> Any:
        # The item keeps the question inside the loop.
        tie, answer = lax.stop_gradient(jax.tree.leaves(item)[0].ravel()[0]), np.False_
        return jax.pure_callback(lambda _: np.bool_(_STOP.is_set()), answer, tie, vmap_method="sequential")

    def step(stopped: Any, item: Any) -> tuple[Any, Any]:
        stopped = lax.cond(stopped, lambda _: stopped, ask, item)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, item))
        return stopped, lax.cond(stopped, lambda _: nothing, function, item)

    return lax.scan(step, jnp.array(False), items)[1]


def run_stoppably(work: Callable[[], Result]) -> Result:
    """In float64, in another thread, so that this one, which `hears_ctrl_c`, is free to."""
    device = jax_option("jax_default_device")

    def in_scope() -> Result:
        with float64_scope(), jax.default_device(device):
            return jax.block_until_ready(work())

    pool = concurrent.futures.ThreadPoolExecutor(1)
    try:
        return pool.submit(in_scope).result()
    except KeyboardInterrupt:
        _STOP.set()
        raise
    finally:
        pool.shutdown()
        _STOP.clear()
