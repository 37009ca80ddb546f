"""Using every core. XLA runs a compiled loop on one, so independent calls go to Python threads."""

import collections
import concurrent.futures
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax

from jaxel.runtime.precision import float64_scope

Task = TypeVar("Task")
Result = TypeVar("Result")

ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
"""Compiler options for `in_threads`: with every core busy, splitting an operation only adds waits."""

QUICK_COMPILING = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
"""For code with many small operations. The older emitters take a third less time, and run as fast."""

# jaxlib keeps a batch of under 200,000 operations in the calling thread. No routine counts 100 n³ a matrix.
_LAPACK_INLINE = 2000


def default_platform() -> str:
    """Where JAX puts new arrays in this thread: "cpu", "gpu" or "tpu"."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def num_workers() -> int:
    """Threads worth running: one per usable core, or two to keep an accelerator fed."""
    if default_platform() != "cpu":
        return 2
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def must_run_alone(function: Any, *arguments: Any) -> bool:
    """Whether calling a jitted `function` from every core at once could deadlock.

    In JAX 0.10 a large batched LAPACK call waits for helpers from the pool that it runs in; 0.12 does not.
    """
    if jax.__version_info__ >= (0, 12) or default_platform() != "cpu":
        return False
    calls = re.findall(r'@lapack_.*num_batch_dims = "[1-9].*', function.lower(*arguments).as_text())
    shapes = [
        list(map(int, sizes.split("x"))) for sizes in re.findall(r"tensor<(\d+(?:x\d+){2,})x", "".join(calls))
    ]
    return any(math.prod(one[:-2]) > 1 and math.prod(one) * max(one[-2:]) > _LAPACK_INLINE for one in shapes)


def in_this_scope(work: Callable[..., Result]) -> Callable[..., Result]:
    """`work` for another thread, where it runs in float64 on this thread's device."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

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
