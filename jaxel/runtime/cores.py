"""Using every core. XLA runs a compiled loop on one, so independent calls go to Python threads."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax

from jaxel.runtime.compat import jax_option
from jaxel.runtime.precision import float64_scope

Task = TypeVar("Task")
Result = TypeVar("Result")

ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
"""Compiler options for `in_threads`: with every core busy, splitting an operation only adds waits."""


def default_platform() -> str:
    """Where JAX puts new arrays in this thread: "cpu", "gpu" or "tpu"."""
    device = jax_option("jax_default_device")
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def num_workers() -> int:
    """Threads worth running: one per usable core, or two to keep an accelerator fed."""
    if default_platform() != "cpu":
        return 2
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_this_scope(work: Callable[..., Result]) -> Callable[..., Result]:
    """`work` for another thread, where it runs in float64 on this thread's device."""
    device = jax_option("jax_default_device")

    def in_scope(*arguments: Any) -> Result:
        with float64_scope(), jax.default_device(device):
            return work(*arguments)

    return in_scope


def in_threads(
    work: Callable[[Task], Result], tasks: Iterable[Task], alone: bool = False, workers: int | None = None
) -> Iterator[Result]:
    """`map(work, tasks)` on every core, in float64. Results come in order, and only a few are held."""
    in_scope, workers = in_this_scope(work), workers or num_workers()
    if alone:  # In the caller's thread, where Ctrl-C can reach it.
        yield from map(in_scope, tasks)
        return
    pool = concurrent.futures.ThreadPoolExecutor(workers, thread_name_prefix="jaxel")
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    try:
        for task in tasks:
            pending.append(pool.submit(in_scope, task))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
