"""Compiling a function of pytrees for NumPy arguments, and choosing whether that is worth the wait."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxel.runtime.arrays import in_jax, is_on_host, on_host
from jaxel.runtime.checks import suggestion
from jaxel.runtime.compat import QUICK_COMPILING, must_run_alone
from jaxel.runtime.cores import ONE_CORE, in_this_scope
from jaxel.runtime.packing import Packed

Core = TypeVar("Core", bound=Callable)
Result = TypeVar("Result")

_CALLS_BEFORE_COMPILING = 10  # More than a person asks of one model, so the caller is a loop.
_SECONDS_BEFORE_COMPILING = 3.0  # About what compiling costs, so at worst the wait is doubled.
_NOTICEABLE_SECONDS = 0.2
_MOST_REMEMBERED = 4096
_POLICIES = ("auto", "always", "never")

_policy = contextvars.ContextVar("policy", default="auto")
_seconds_compiling = contextvars.ContextVar("seconds_compiling", default=0.0)
_STEPWISE: set[Callable] = set()


@contextlib.contextmanager
def compilation(policy: str) -> Iterator[None]:
    """Within this block, chooses when the search behind an eager fit, test or interval is compiled whole.

    Compiling takes seconds, after which a call takes about a millisecond. Without it NumPy drives the search,
    and only the moment function is compiled. The answers agree to within the search's tolerance.

    Args:
        policy: `"auto"`, the default, compiles once calls of one kind and shape have been made 10 times or
            have taken 3 seconds. `"always"` compiles at the first call, and `"never"` does not.
    """
    if policy not in _POLICIES:
        raise ValueError(f"unknown policy {policy!r}: {suggestion(str(policy), _POLICIES)}")
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


class Call(NamedTuple):
    """All that is fixed when a core is compiled."""

    core: Callable
    settings: tuple[tuple[str, Any], ...]
    structure: Any
    """Of the positional arguments."""
    axes: tuple[int | None, ...] | None = None
    """For a batch, of each leaf."""

    def run(self, *leaves: Any) -> PyTree:
        return self.core(*self.structure.unflatten(leaves), **dict(self.settings))


@dataclasses.dataclass
class Usage:
    """The history of a call, for arguments of one shape."""

    host_calls: float = 0.0
    host_seconds: float = 0.0
    compiled_seconds: float = np.inf
    """Of the latest call."""
    alone: bool | None = None
    """Whether threads that call it at once could deadlock."""


@functools.lru_cache(_MOST_REMEMBERED)
def usage_of(call: Call, types: tuple) -> Usage:
    return Usage()


@functools.partial(jax.jit, static_argnums=0, compiler_options=ONE_CORE | QUICK_COMPILING)
def _program(call: Call, arguments: Packed) -> Packed:
    result = (call.run if call.axes is None else jax.vmap(call.run, call.axes))(*arguments.leaves())
    leaves, structure = jax.tree.flatten(result)
    return Packed.of(list(map(jnp.asarray, leaves)), structure, jnp)


def _interruptibly(work: Callable[[], Result]) -> Result:
    """XLA never looks up from its work, so that goes to another thread while this one listens for Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    outcome: Future[Result] = Future()

    def attend() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not a daemon: one that is still inside XLA when Python exits would abort the process.
    threading.Thread(target=in_this_scope(attend)).start()
    return outcome.result()


def _run_compiled(call: Call, arguments: Packed, usage: Usage) -> PyTree:
    def work() -> PyTree:
        started = time.perf_counter()
        with in_jax():
            result = _program(call, arguments).to_numpy()
        usage.compiled_seconds = time.perf_counter() - started
        return result

    if usage.compiled_seconds == np.inf:
        started, result = time.perf_counter(), _interruptibly(work)
        _seconds_compiling.set(_seconds_compiling.get() + time.perf_counter() - started)
        return result
    if usage.compiled_seconds > _NOTICEABLE_SECONDS:
        return _interruptibly(work)
    return work()


def _running_clock() -> float:
    """Seconds, without those spent compiling, which will not be spent again."""
    return time.perf_counter() - _seconds_compiling.get()


def suits_the_host(call: Call, usage: Usage) -> bool:
    if call.core not in _STEPWISE or call.axes is not None:
        return False
    if (policy := _policy.get()) != "auto":
        return policy == "never"
    spent = usage.host_calls >= _CALLS_BEFORE_COMPILING or usage.host_seconds >= _SECONDS_BEFORE_COMPILING
    return not spent and usage.compiled_seconds == np.inf


def run_now(call: Call, leaves: list[np.ndarray], stepped: bool | None = None, share: float = 1) -> PyTree:
    """The result as NumPy. It needs `float64_scope`.

    The parts of one job pass the choice of `prepare_for_threads` as `stepped`, and their `share` of it.
    """
    arguments = Packed.of(leaves, None)
    usage = usage_of(call, arguments.types)
    if not (suits_the_host(call, usage) if stepped is None else stepped):
        return _run_compiled(call, arguments, usage)
    started = _running_clock()
    with on_host():
        result = call.run(*[leaf[()] for leaf in leaves])
    usage.host_calls += share
    usage.host_seconds += _running_clock() - started
    return jax.tree.map(lambda leaf: np.array(leaf)[()], result)


def prepare_for_threads(call: Call, leaves: list[np.ndarray]) -> tuple[bool, bool]:
    """Whether the call is to be stepped, and whether alone. It is compiled here, lest each thread do so."""
    arguments = Packed.of(leaves, None)
    usage = usage_of(call, arguments.types)
    if suits_the_host(call, usage):
        return True, False

    def prepare() -> bool:
        with in_jax():
            _program.lower(call, arguments).compile()
            return must_run_alone(_program, call, arguments)

    if usage.alone is None:
        usage.alone = _interruptibly(prepare)
    return False, usage.alone


def compiled(function: Core) -> Core:
    """Lets code on the host call a function that needs JAX. Keyword arguments are fixed at compiling."""

    @functools.wraps(function)
    def call(*arguments: PyTree, **settings: Any) -> PyTree:
        if not is_on_host():
            return function(*arguments, **settings)
        leaves, structure = jax.tree.flatten(arguments)
        return run_now(Call(function, tuple(settings.items()), structure), list(map(np.asarray, leaves)))

    return cast(Core, call)


def stepwise(*static: str) -> Callable[[Core], Core]:
    """`jax.jit` with these static arguments, for a core that can also run step by step on the host."""

    def mark(function: Core) -> Core:
        jitted = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def core(*arguments: PyTree, **settings: Any) -> PyTree:
            return (function if is_on_host() else jitted)(*arguments, **settings)

        _STEPWISE.add(core)
        return cast(Core, core)

    return mark
