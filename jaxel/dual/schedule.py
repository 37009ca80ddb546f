"""Working through a batch: cache-sized chunks, stragglers regrouped, and care only where it is needed."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.dual.careful import Outcome, solve_carefully
from jaxel.dual.columns import MAX_UNROLLED, Blocks, Lanes
from jaxel.dual.divergences import Divergence
from jaxel.dual.matrix import Matrix
from jaxel.dual.newton import Progress, iterate
from jaxel.dual.rows import Rows
from jaxel.runtime.compat import LAUNCHES_EACH_OPERATION
from jaxel.runtime.status import RUNNING, UNDECIDED

Results = TypeVar("Results")
Indices = Int[Array, " chunk"]

_STRAGGLERS = 8  # A chunk is put aside once no more than one problem in this many is still running.
_BLOCKS_FROM = 2**15
_VECTOR = 4  # Doubles in a vector register.


class Budget(NamedTuple):
    """How many entries of g a device should work on at once, and in how many problems."""

    fast_entries: int
    careful_entries: int
    most_problems: int
    fewest_lanes: int
    """With fewer problems side by side than this, vectorising along one problem's rows is faster."""


CPU = Budget(2**15, 2**11, most_problems=120, fewest_lanes=8 if LAUNCHES_EACH_OPERATION else 40)
ACCELERATOR = Budget(2**26, 2**22, most_problems=2**20, fewest_lanes=1)


class Batch(NamedTuple):
    """Problems whose g and counts broadcast against each other, without ever being copied to do so."""

    g: Float[Array, "*#batch n q"]
    counts: Float[Array, "*#batch n"] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.g.shape[:-2], () if self.counts is None else self.counts.shape[:-1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _take(self, values: Array, problem_rank: int, indices: Indices | None) -> Array:
        own_shape, problem_shape = values.shape[:-problem_rank], values.shape[-problem_rank:]
        if indices is None:
            return jnp.broadcast_to(values, self.shape + problem_shape).reshape(-1, *problem_shape)
        if own_shape != self.shape:
            positions = jnp.arange(math.prod(own_shape), dtype=jnp.int32).reshape(own_shape)
            indices = _gather(jnp.broadcast_to(positions, self.shape).ravel(), indices)
        return _gather(values.reshape(-1, *problem_shape), indices)

    def take(self, indices: Indices | None) -> "Batch":
        """Those problems (or all) along one axis, with zeros for the rows whose count is 0."""
        g = self._take(self.g, 2, indices)
        if self.counts is None:
            return Batch(g, None)
        counts = self._take(self.counts, 1, indices)
        # Multiplying, unlike selecting, keeps a NaN in such a row visible.
        return Batch(g * jnp.sign(counts)[..., None], jnp.where(counts < 0, jnp.nan, counts))


def _gather(values: Array, indices: Indices) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _drain(
    work: Callable[[Indices, Results], tuple[Results, Bool[Array, " chunk"] | None]],
    results: Results,
    queue: Int[Array, " problems"],
    waiting: Int[Array, ""],
    chunk: int,
) -> Results:
    """Updates the results of the first `waiting` problems in `queue`, a chunk at a time.

    Problems that `work` flags as unfinished join the back of the queue, which is a ring.
    """
    size = len(queue)
    lanes = jnp.arange(chunk, dtype=jnp.int32)

    def serve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        results, queue, front, waiting = state
        taken = jnp.minimum(waiting, chunk)
        indices = _gather(queue, lax.rem(front + jnp.minimum(lanes, taken - 1), jnp.int32(size)))
        new, unfinished = work(indices, jax.tree.map(lambda values: _gather(values, indices), results))
        results = jax.tree.map(
            lambda values, part: values.at[indices].set(part, mode="promise_in_bounds"), results, new
        )
        if unfinished is not None:
            unfinished &= lanes < taken
            places = lax.rem(front + waiting + jnp.cumsum(unfinished, dtype=jnp.int32) - 1, jnp.int32(size))
            queue = queue.at[jnp.where(unfinished, places, size)].set(indices, mode="drop")
            waiting += unfinished.sum(dtype=jnp.int32)
        return results, queue, lax.rem(front + taken, jnp.int32(size)), waiting - taken

    return lax.while_loop(lambda state: state[-1] > 0, serve, (results, queue, jnp.int32(0), waiting))[0]


def _chunk_size(batch: Batch, entries: int, problems: int) -> int:
    fitting = min(problems, entries // math.prod(batch.g.shape[-2:]))
    return max(1, min(batch.size, fitting - fitting % _VECTOR))


def _laid_out(batch: Batch, indices: Indices | None, start: Progress) -> tuple[Rows | Blocks, Progress]:
    """A chunk in the layout that suits its shape, with its progress in that layout's terms."""
    (n, q), alone = batch.g.shape[-2:], len(start.status) == 1
    if q <= MAX_UNROLLED:
        long = alone and n >= _BLOCKS_FROM
        rows = Blocks(lambda: batch.take(indices)) if long else Lanes.of(*batch.take(indices))
        return rows, start._replace(multiplier=list(start.multiplier))
    problems = batch.take(indices)
    if alone:  # With a batch axis of length 1, XLA transposes g once for each use.
        problems = jax.tree.map(lambda values: values[0], problems)
        start = jax.tree.map(lambda values: values[..., 0], start)
    return Matrix.of(*problems), start


def solve_quickly(batch: Batch, divergence: Divergence, budget: Budget) -> Outcome:
    """Runs the fast iteration on every problem. The outcome has one batch axis."""
    q, dtype = batch.g.shape[-1], batch.g.dtype
    chunk = _chunk_size(batch, budget.fast_entries, budget.most_problems)
    if q <= MAX_UNROLLED and chunk < budget.fewest_lanes:
        chunk = 1
    stragglers = 0 if chunk == batch.size else chunk // _STRAGGLERS

    # A problem's results are one row of floats, because each gather and scatter has a fixed cost.
    def advance(indices: Indices | None, table: Float[Array, "chunk fields"]) -> tuple[Array, Array]:
        status, steps = table.T[:2].astype(jnp.int32)
        rows, start = _laid_out(batch, indices, Progress(table.T[2 : 2 + q], status, steps))
        end, totals = iterate(rows, divergence, start, lambda running: running.sum() > stragglers)
        fields = [end.status.astype(dtype)[None], end.steps.astype(dtype)[None], jnp.asarray(end.multiplier)]
        return jnp.concatenate([*fields, jnp.stack(totals)]).reshape(-1, chunk).T, end.status == RUNNING

    first_row = np.array([RUNNING] + [0] * (1 + q + divergence.num_totals), dtype)
    table = jnp.broadcast_to(first_row, (batch.size, len(first_row)))
    everything = jnp.arange(batch.size, dtype=jnp.int32)
    if chunk == batch.size:
        table, _ = advance(None, table)
    elif chunk == 1:
        table = lax.map(lambda index: advance(index[None], table[:1])[0][0], everything)
    else:
        table = _drain(advance, table, everything, jnp.int32(batch.size), chunk)
    kept = jnp.ones((batch.size, q), bool)
    return Outcome(table[:, 2 : 2 + q], table[:, 2 + q :], table[:, 0].astype(jnp.int32), kept)


def settle(outcome: Outcome, batch: Batch, divergence: Divergence, budget: Budget) -> Outcome:
    """Gives each undecided problem to the careful solver."""
    undecided = outcome.status == UNDECIDED
    solve_each = jax.vmap(functools.partial(solve_carefully, divergence=divergence))

    def solve_undecided() -> Outcome:
        if batch.size == 1:
            return solve_each(*batch.take(None))
        queue = jnp.nonzero(undecided, size=batch.size)[0].astype(jnp.int32)
        chunk = _chunk_size(batch, budget.careful_entries, max(1, budget.most_problems // _STRAGGLERS))
        waiting = undecided.sum(dtype=jnp.int32)
        return _drain(
            lambda indices, _: (solve_each(*batch.take(indices)), None), outcome, queue, waiting, chunk
        )

    return lax.cond(undecided.any(), solve_undecided, lambda: outcome)
