"""Calling a pure core: under a user's trace, at once for one problem, or in chunks on every core for many.

A core that takes an `effort` and is given none is tried cheaply, and then fully if its status is `UNDECIDED`.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxel.runtime import precision
from jaxel.runtime.compiling import Call, prepare_for_threads, run_now
from jaxel.runtime.cores import in_threads, num_workers
from jaxel.runtime.padding import padded_chunk, padded_size
from jaxel.runtime.status import UNDECIDED

Result = TypeVar("Result")


class Effort(enum.IntEnum):
    """How much is compiled and run. Below `FULL`, what would need more gets the status `UNDECIDED`."""

    BRIEF = 0
    """For a batch, which runs at the pace of its slowest problem."""
    PLAIN = 1
    """Without the solver's careful path, which doubles the wait for the compiler."""
    FULL = 2


_ENTRIES_AT_ONCE = {Effort.BRIEF: 2**14, Effort.FULL: 2**8}
_WORTH_A_THREAD = 2**14  # Entries of g, times the queries.
_WORTH_A_THREAD_ON_HOST = 2**18  # Entries of g. With fewer, threads would only queue for the interpreter.


@dataclasses.dataclass(frozen=True)
class Each:
    """Marks an array whose first axis runs over the problems of a batch."""

    values: Any


def _status(result: Any) -> Any:
    return getattr(result, "status", np.int32(0))


def until_decided(attempt: Callable[[Effort], Result], status: Callable[[Result], Any] = _status) -> Result:
    """The plain attempt, or if it leaves anything undecided, the full one."""
    result = attempt(Effort.PLAIN)
    return attempt(Effort.FULL) if (status(result) == UNDECIDED).any() else result


def each_until_decided(
    attempt: Callable[[Effort, Any], Result],
    status: Callable[[Result], Any] = _status,
    first: Effort = Effort.PLAIN,
) -> Result:
    """As `until_decided` for a batch, of which only the undecided problems are tried again.

    `attempt(effort, problems)` gives writable arrays with a row for each problem. The first time, `problems`
    is `slice(None)`, and the second time their positions.
    """
    result = attempt(first, slice(None))
    if (undecided := status(result) == UNDECIDED).any():
        hard = np.flatnonzero(undecided.reshape(len(undecided), -1).any(1))
        jax.tree.map(lambda field, part: field.__setitem__(hard, part), result, attempt(Effort.FULL, hard))
    return result


def in_chunks(work: Callable[[int], Result], count: int, size: int, alone: bool = False) -> Result:
    """Joins the first `size` rows of `work(start)` for each chunk of `count` problems, using every core."""
    if count <= size:
        with precision.float64_scope():
            return jax.tree.map(lambda field: field[:count], work(0))
    parts = in_threads(work, range(0, count, size), alone)
    return jax.tree.map(lambda *fields: np.concatenate([field[:size] for field in fields])[:count], *parts)


@functools.lru_cache
def _takes_effort(core: Callable) -> bool:
    return "effort" in inspect.signature(core).parameters


def _effort_is_open(call: Call) -> bool:
    return _takes_effort(call.core) and "effort" not in dict(call.settings)


def _with_effort(call: Call, effort: Effort) -> Call:
    if not _effort_is_open(call):
        return call
    return Call(call.core, (*call.settings, ("effort", effort)), call.structure, call.axes)


def _decided(call: Call, attempt: Callable[[Call], Result]) -> Result:
    if not _effort_is_open(call):
        return attempt(call)
    return until_decided(lambda effort: attempt(_with_effort(call, effort)))


@functools.lru_cache(256)
def _unnamed(structure: Any) -> Any:
    """Lets arguments that differ only in their names share compiled code."""

    def has_names(node: Any) -> bool:
        return hasattr(node, "unnamed")

    tree = structure.unflatten([0] * structure.num_leaves)
    return jax.tree.structure(
        jax.tree.map(lambda node: node.unnamed() if has_names(node) else node, tree, is_leaf=has_names)
    )


def _as_float64(leaves: Sequence[Any]) -> list[np.ndarray]:
    """As `precision.cast`, but quicker."""
    arrays = map(np.asarray, leaves)
    return [x.astype(np.float64) if x.dtype == np.float32 else x.view() for x in arrays]


def run_one(core: Callable, arguments: tuple, traced_effort: Effort = Effort.FULL, **settings: Any) -> Any:
    """Unless it is traced, in float64 and as NumPy."""
    leaves, structure = jax.tree.flatten(arguments)
    if precision.is_traced(leaves):
        call = Call(core, tuple(settings.items()), structure)
        return precision.call(_with_effort(call, traced_effort).run, *leaves)
    call, leaves = Call(core, tuple(settings.items()), _unnamed(structure)), _as_float64(leaves)
    with precision.float64_scope():
        return _decided(call, lambda call: run_now(call, leaves))


def prepare_one(core: Callable, arguments: tuple, **settings: Any) -> bool:
    """Compiles what `run_one` would try first, and says whether threads must take turns to run it."""
    leaves, structure = jax.tree.flatten(arguments)
    call = _with_effort(Call(core, tuple(settings.items()), _unnamed(structure)), Effort.PLAIN)
    with precision.float64_scope():
        return prepare_for_threads(call, _as_float64(leaves))[1]


def _in_parts(call: Call, leaves_from: Callable[[int], list], count: int, size: int, entries: int = 0) -> Any:
    stepped, alone = None, False
    if count > size:
        with precision.float64_scope():
            stepped, alone = prepare_for_threads(call, leaves_from(0))
        alone |= stepped and entries < _WORTH_A_THREAD_ON_HOST
    share = min(size / count, 1)
    return in_chunks(lambda start: run_now(call, leaves_from(start), stepped, share), count, size, alone)


def run_shared(
    core: Callable, table: Callable[[int, int], tuple], count: int, most: int, entries: int, **settings: Any
) -> Any:
    """Shares `count` queries, in pairs, among the cores. `table(start, stop)` gives a call's arguments."""
    threads = (
        1 if count * entries < 2 * _WORTH_A_THREAD else min(num_workers(), count * entries // _WORTH_A_THREAD)
    )
    size = min(most, 2 * -(-count // (2 * threads)))
    first, structure = jax.tree.flatten(table(0, size))

    def leaves_from(start: int) -> list[np.ndarray]:
        return _as_float64(jax.tree.leaves(table(start, start + size)) if start else first)

    call = Call(core, tuple(settings.items()), _unnamed(structure))
    return _decided(call, lambda call: _in_parts(call, leaves_from, count, size, entries))


def run_many(core: Callable, arguments: tuple, most: int | None = None, **settings: Any) -> Any:
    """`core` on each problem of a batch, with at `most` so many in a call.

    Most problems finish in a brief first pass. The others are gathered, so that they hold up no more.
    """
    marked, structure = jax.tree.flatten(arguments)
    axes = tuple(0 if isinstance(leaf, Each) else None for leaf in marked)
    values = _as_float64([leaf.values if isinstance(leaf, Each) else leaf for leaf in marked])
    leaves, count = list(zip(values, axes, strict=True)), len(values[axes.index(0)])
    call = Call(core, tuple(settings.items()), structure, axes)
    entries = max(leaf.size // (count if axis == 0 else 1) for leaf, axis in leaves)

    def attempt(effort: Effort, chosen: Any) -> Any:
        problems = np.arange(count)[chosen]
        size = max(1, min(padded_size(count), most or 2**31, _ENTRIES_AT_ONCE[effort] // entries))

        def chunk(start: int) -> list[np.ndarray]:
            taken = padded_chunk(problems, start, size)
            return [leaf[taken] if axis == 0 else leaf for leaf, axis in leaves]

        return _in_parts(_with_effort(call, effort), chunk, len(problems), size)

    return (
        each_until_decided(attempt, first=Effort.BRIEF)
        if _effort_is_open(call)
        else attempt(Effort.BRIEF, ...)
    )
