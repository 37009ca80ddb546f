"""Solving arrays that are in host memory: in pieces of a few fixed shapes, on every core."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxel.dual.methods import Method
from jaxel.dual.root import Problem, Root, find_root
from jaxel.runtime.batches import over_batch
from jaxel.runtime.cores import ONE_CORE, default_platform, num_workers
from jaxel.runtime.execute import Effort, each_until_decided, in_chunks
from jaxel.runtime.padding import padded_size, scratch

_CPU_PIECE = 2**20  # Entries of g in a call: enough to hide its cost, few enough to stay in the cache.
_ACCELERATOR_PIECE = 2**25
_SMALLEST_SHARE = 2**15  # Entries that make it worth starting a thread.
_MOST_PROBLEMS = 2**20
_EXACT_ROWS_FROM = 2**18  # In a batch with this many entries, padding would cost more than it saves.
_RANKS = [2, 1, 2]  # Of g, the counts and the support in one problem.

_Arrays = tuple[Any, Any, Any]
"""g, the counts and the support. The last two may be None."""


def _solve_piece(
    g: Array, counts: Array | None, support: Array | None, num_rows: int, method: Method, effort: Effort
) -> Float[Array, "problems fields"]:
    """An argument without a batch axis is shared. One table comes back, since each output has a cost."""

    def fields(g: Array, counts: Array | None, support: Array | None) -> Array:
        root = find_root(Problem(g, counts, num_rows, support), method, effort == Effort.FULL)
        return jnp.hstack([root.log_ratio, root.rank, root.status, root.multiplier], dtype=g.dtype)

    return jnp.atleast_2d(over_batch(fields, [g, counts, support], _RANKS))


_jit = functools.partial(jax.jit, static_argnames=["method", "effort"])
_solve_only_piece = _jit(_solve_piece)
_solve_one_of_many = _jit(_solve_piece, compiler_options=ONE_CORE)


@contextlib.contextmanager
def _staged(values: np.ndarray | None, start: int, problems: int, rows: int) -> Iterator[np.ndarray | None]:
    """A piece of the batch, filled up with rows of zeros and with copies of its first problem."""
    if values is None:
        yield None
        return
    shared = len(values) == 1
    piece = values if shared else values[start : start + problems]
    with scratch((1 if shared else problems, rows, *values.shape[2:]), values.dtype) as staged:
        staged[: len(piece), : piece.shape[1]] = piece
        staged[: len(piece), piece.shape[1] :] = 0
        staged[len(piece) :] = staged[0]
        yield staged[0] if shared else staged


def _piece_size(problems: int, entries_each: int) -> int:
    """A piece for each core if there is work enough, in one of few sizes, up to what suits the device."""
    share = math.ceil(problems / min(num_workers(), max(1, problems * entries_each // _SMALLEST_SHARE)))
    most_entries = _CPU_PIECE if default_platform() == "cpu" else _ACCELERATOR_PIECE
    return min(
        share if share <= 2 else padded_size(share), max(1, most_entries // entries_each), _MOST_PROBLEMS
    )


def _solve_table(arrays: _Arrays, method: Method, effort: Effort) -> np.ndarray:
    """Each array has one batch axis, which has length 1 if the array is shared."""
    g, counts, support = arrays
    (n, q), support_rows = g.shape[1:], 0 if support is None else padded_size(support.shape[1])
    problems = max(len(values) for values in arrays if values is not None)
    rows = n if problems > 1 and problems * n * q >= _EXACT_ROWS_FROM else padded_size(n)
    piece = _piece_size(problems, (rows + support_rows) * q)
    solve_piece = _solve_only_piece if piece == 1 == problems else _solve_one_of_many

    def solve_from(start: int) -> np.ndarray:
        with _staged(g, start, piece, rows) as g_piece, _staged(counts, start, piece, rows) as counts_piece:
            if support is None:
                return np.asarray(solve_piece(g_piece, counts_piece, None, n, method, effort))
            with _staged(support, start, piece, support_rows) as support_piece:
                return np.asarray(solve_piece(g_piece, counts_piece, support_piece, n, method, effort))

    return solve_from(0)[:problems].copy() if problems <= piece else in_chunks(solve_from, problems, piece)


def _each(function: Callable[[np.ndarray, int], Any], arrays: _Arrays) -> Any:
    """`function(array, its number of axes in one problem)`, for those that are present."""
    return tuple(None if x is None else function(x, rank) for x, rank in zip(arrays, _RANKS, strict=True))


def _solve_broadcast(arrays: _Arrays, shape: tuple[int, ...], method: Method) -> np.ndarray:
    """The table for a batch of `shape`. The careful path is compiled only if a problem needs it."""
    if not set(_each(lambda x, rank: math.prod(x.shape[:-rank]), arrays)) <= {None, 1, math.prod(shape)}:
        # Some are repeated along an axis, so flattening the batch would copy them many times over.
        views = _each(lambda x, rank: _first_axis(x, shape, rank), arrays)
        parts = (jax.tree.map(operator.itemgetter(i), views) for i in range(shape[0]))
        return np.concatenate([_solve_broadcast(part, shape[1:], method) for part in parts])
    arrays = _each(lambda x, rank: x.reshape(-1, *x.shape[-rank:]), arrays)

    def attempt(effort: Effort, problems: Any) -> np.ndarray:
        return _solve_table(_each(lambda x, _: x if len(x) == 1 else x[problems], arrays), method, effort)

    return each_until_decided(attempt, status=lambda table: table[:, 2])


def _first_axis(values: np.ndarray, shape: tuple[int, ...], problem_rank: int) -> np.ndarray:
    """A view that has the batch's first axis, and leaves the other axes as they are."""
    values = values[(None,) * (len(shape) + problem_rank - values.ndim)]
    return np.broadcast_to(values, (shape[0], *values.shape[1:]))


def solve_on_host(
    g: Float[np.ndarray, "*#batch n q"],
    counts: Float[np.ndarray, "*#batch n"] | None,
    support: Float[np.ndarray, "*#batch m q"] | None,
    method: Method,
) -> Root:
    """`find_root` for each problem, as NumPy."""
    shape = g.shape[:-2] if counts is None else np.broadcast_shapes(g.shape[:-2], counts.shape[:-1])
    shape = shape if support is None else np.broadcast_shapes(shape, support.shape[:-2])

    if 0 in shape:
        table = np.empty((0, 3 + g.shape[-1]), g.dtype)
    else:
        table = _solve_broadcast((g, counts, support), shape, method)
    fields: Any = table.reshape(*shape, table.shape[1])
    rank, status = np.moveaxis(fields[..., 1:3].astype(np.int32), -1, 0)
    return Root(fields[..., 0][()], fields[..., 3:], rank, status)
