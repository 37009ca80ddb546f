"""Spreading replications over threads, devices, processes and hosts. Tallies come back in order."""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxel.runtime.compat import jax_option
from jaxel.runtime.cores import default_platform, in_threads, num_workers
from jaxel.runtime.precision import float64_scope
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.program import BatchProgram
from jaxel.studies.running.remote import Order, chunks, end_with, run_order
from jaxel.studies.storage.tally import Tally

Tallies = Generator[tuple[Cell, Tally], None, None]

_WORTH_PROCESSES = 20  # Seconds of work left. Each process takes a few to import JAX and compile.
_TIMED_FOR = 1.0
_SECONDS_IN_A_TASK = 0.5
_CONNECTING_SECONDS = 30


class Task(NamedTuple):
    cell: Cell
    span: range


def local_devices() -> list[jax.Device]:
    chosen = jax_option("jax_default_device")
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=default_platform())


def default_workers() -> int:
    devices = len(local_devices())
    return max(num_workers(), devices) if default_platform() == "cpu" else num_workers() * devices


def _remotely(tasks: Iterable[Task], submit: Callable[..., Any], slots: Callable[[], int]) -> Tallies:
    """Tasks grow until they hide the cost of sending them."""
    run, pending, lengths = uuid.uuid4().hex, collections.deque[tuple[Cell, Any]](), dict[Cell, int]()

    def collect() -> tuple[Cell, Tally]:
        cell, future = pending.popleft()
        tally, seconds = future.result()
        if seconds < _SECONDS_IN_A_TASK / 2:
            lengths[cell] = max(lengths[cell], 2 * (tally.end - tally.first))
        return cell, tally

    try:
        for cell, span in tasks:
            order = Order.of(cell, run)
            while span:
                end = (span.start + lengths.setdefault(cell, cell.chunk)) // cell.chunk * cell.chunk
                pending.append((cell, submit(run_order, order, range(span.start, min(end, span.stop)))))
                span = range(end, span.stop)
                while len(pending) > 4 * slots():
                    yield collect()
        while pending:
            yield collect()
    finally:
        for _, future in pending:
            future.cancel()


def on_cluster(tasks: Sequence[Task], address: str) -> Tallies:
    """Dask runs a lost worker's tasks again elsewhere. Only this process writes results."""
    try:
        from distributed import Client, KilledWorker
        from distributed.client import ClosedClientError
    except ImportError:
        raise ValueError('a scheduler needs Dask; install jaxel with its extra "distributed"') from None
    with Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False) as client:

        def submit(*call: Any) -> Any:
            return client.submit(*call, pure=False)

        try:
            yield from _remotely(tasks, submit, lambda: max(sum(client.nthreads().values()), 1))
        except (KilledWorker, concurrent.futures.CancelledError) as error:
            raise OSError(
                f"the cluster gave up a task, and the same command resumes the run: {error}"
            ) from None
        except (ClosedClientError, OSError) as error:
            # Once the client has given up reconnecting, even cancelling a task raises.
            if client.status == "running":
                raise
            raise OSError(f"lost the scheduler at {address}; the same command resumes the run") from error


def _in_processes(tasks: Sequence[Task], workers: int) -> Tallies:
    import loky

    environment = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
    environment["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # It would take compiled code for a leak.
    if cache := jax_option("jax_compilation_cache_dir"):
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
    pool = loky.ProcessPoolExecutor(workers, initializer=end_with, initargs=(os.getpid(),), env=environment)
    try:
        yield from _remotely(tasks, pool.submit, lambda: workers)
    except loky.BrokenProcessPool:
        raise OSError("a worker process died, perhaps for lack of memory; try fewer workers") from None
    finally:
        pool.shutdown(kill_workers=True)


def _in_threads(task: Task, workers: int) -> Tallies:
    cell, devices = task.cell, local_devices()[:workers]

    def run(placed: tuple[range, jax.Device]) -> Tally:
        return cell.run(placed[0].start, placed[0].stop, placed[1])

    placed = zip(chunks(task.span, cell.chunk), itertools.cycle(devices))
    yield from zip(itertools.repeat(cell), in_threads(run, placed, workers=workers))


def _one_by_one(tasks: Sequence[Task], workers: int) -> Tallies:
    """Code that threads cannot share starts here, and moves to processes if it proves slow."""
    left, timed, seconds = sum(len(task.span) for task in tasks), 0, 0.0
    would_leave_a_gpu = default_platform() != "cpu" and any(one.cell.traced_recipe.analyses for one in tasks)
    for number, (cell, span) in enumerate(tasks):
        for position, part in enumerate(chunks(span, cell.chunk)):
            is_slow = seconds > _TIMED_FOR and seconds * left / timed > _WORTH_PROCESSES
            if is_slow and workers > 1 and not would_leave_a_gpu:
                yield from _in_processes(
                    [Task(cell, range(part.start, span.stop)), *tasks[number + 1 :]], workers
                )
                return
            began, tally = time.monotonic(), cell.run(part.start, part.stop, local_devices()[0])
            if position:  # A cell's first chunk may have had to compile.
                timed, seconds = timed + len(part), seconds + time.monotonic() - began
            left -= len(part)
            yield cell, tally


@contextlib.contextmanager
def _compiling_ahead(tasks: Sequence[Task], workers: int) -> Iterator[Callable[[BatchProgram], None]]:
    """Gives a function that waits for one program, while those after it compile on the other cores."""
    programs = list(dict.fromkeys(task.cell.program for task in tasks if task.cell.program))
    pool, device = concurrent.futures.ThreadPoolExecutor(workers), local_devices()[0]
    futures: dict[BatchProgram, concurrent.futures.Future] = {}

    def compile_one(program: BatchProgram) -> None:
        with float64_scope():
            program.executable(device)

    def wait_for(program: BatchProgram) -> None:
        for one in programs[programs.index(program) :][:workers]:
            if one not in futures:
                futures[one] = pool.submit(compile_one, one)
        futures[program].result()

    try:
        yield wait_for
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def on_this_machine(tasks: Sequence[Task], workers: int) -> Tallies:
    last_use, serial = {task.cell.program: task for task in tasks}, []
    with _compiling_ahead([task for task in tasks if not task.cell.calls_python], workers) as wait_for:
        for task in tasks:
            if task.cell.calls_python or not (program := task.cell.program):
                serial.append(task)
                continue
            wait_for(program)
            if program.runs_alone:
                serial.append(task)
                continue
            yield from _in_threads(task, workers)
            if task is last_use[program]:
                program.release()
    yield from _one_by_one(serial, workers)
