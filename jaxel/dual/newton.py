"""The fast Newton iteration, shared by every layout on CPU and by the fused GPU kernel.

With weights w and Newton direction d, let s_i be the relative change of w_i that the step predicts.
The weights w_i (1 + s_i) balance the moments exactly, so s alone decides everything:

- if every s_i > -1 those weights are positive, which proves that 0 is inside the hull;
- if every s_i ≤ 0 then d separates 0 from the rows, which proves that it is not;
- the step 1 / (1 + max s) keeps the weights positive and goes downhill, with no line search;
- max |s| measures the error that is left, whatever the units, the counts or the number of rows.

Problems that this cannot decide (singular, overflowing, on the edge) are left for `careful`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array, Int

from jaxel.dual.columns import Blocks
from jaxel.dual.divergences import Divergence
from jaxel.dual.rows import Flag, PerProblem, Rows, Vector
from jaxel.runtime.arrays import choose, is_on_host, while_loop, xp
from jaxel.runtime.status import RUNNING, UNDECIDED, Status

_MAX_STEPS = 60
_PROBE_AFTER = 4
_FULL_STEP_BELOW = 0.5
_REUSE_BELOW = 0.25  # A step this small changes the curvature little.
_REUSE_RATE = 0.03  # Old curvature is kept while each step is this much smaller than the last.


class Progress(NamedTuple):
    """Where the iteration stands. It can be put aside and taken up again among other problems."""

    multiplier: Vector
    status: Int[Array, "..."]
    steps: Int[Array, "..."]


class _Memory(NamedTuple):
    factor: Array
    last_size: PerProblem
    reuse: Flag


def step_tolerance(dtype: Any) -> float:
    """A step this small is the last, since the error after it is about its square."""
    return max(5e-6, 2000 * float(xp.finfo(dtype).eps))


def safe_step(largest_rise: PerProblem) -> PerProblem:
    """The share of a Newton step that is certain to go downhill."""
    return 1 / (1 + xp.where(largest_rise < _FULL_STEP_BELOW, xp.zeros_like(largest_rise), largest_rise))


def _rounded(direction: Vector, wanted: Flag) -> Vector:
    """Where wanted, small integers in about the proportions of `direction`.

    With discrete moments 0 often lies on a face of the hull, whose normal Newton's direction only
    approaches. So a slow problem spends every fourth step testing this guess at it, without moving.
    """
    if is_on_host() and not wanted:
        return direction
    nearest = xp.round if is_on_host() else lax.round  # The GPU kernel has only this rounding.
    if isinstance(direction, list):
        largest = functools.reduce(xp.maximum, map(abs, direction))
    else:
        largest = abs(direction).max(0)
    return jax.tree.map(lambda part: xp.where(wanted, nearest(part * (4 / largest)), part), direction)


def iterate(
    rows: Rows | Blocks, divergence: Divergence, start: Progress, keep_going: Callable[[Flag], Flag]
) -> tuple[Progress, tuple[PerProblem, ...]]:
    """Steps while `keep_going(running)`, and returns the progress with the divergence's totals."""
    dtype = jax.tree.leaves(start.multiplier)[0].dtype
    smallest_pivot = float(xp.finfo(dtype).eps) ** 0.5

    def step(state: tuple[Progress, _Memory | None]) -> tuple[Progress, _Memory | None]:
        now, memory = state
        running = now.status == RUNNING
        factor, reuse = (memory.factor, memory.reuse) if memory else (None, None)

        def system(block: Rows) -> list[Array]:
            index = block.project(now.multiplier)
            weight = divergence.weight(index)
            return block.system(weight, weight * divergence.decay(index), factor, reuse)

        def reach(block: Rows) -> list[PerProblem]:
            decay = divergence.decay(block.project(now.multiplier))
            if block.counts is not None:  # A tiny count lets 1 + λ'g round below 0, which would fake a proof.
                decay = xp.abs(decay)
            return block.reach(-decay * block.project(direction))

        direction, pivot, factor = rows.solve(rows.fold(xp.add, system))
        probing = (now.steps > _PROBE_AFTER) & (now.steps & 3 == 3)
        direction = _rounded(direction, probing)
        fall, rise = rows.fold(xp.maximum, reach)
        size = rate = xp.maximum(fall, rise)
        if memory:
            assert factor is not None
            rate = xp.where(memory.reuse, size / memory.last_size, size)
            may_reuse = ~probing & (size < _REUSE_BELOW) & (~memory.reuse | (rate < _REUSE_RATE))
            memory = _Memory(factor, size, xp.all(may_reuse | ~running))

        settled = size * rate < step_tolerance(dtype) ** 2
        status = xp.int32(RUNNING)
        status = xp.where(now.steps >= _MAX_STEPS, xp.int32(UNDECIDED), status)
        status = xp.where(rise <= 0, xp.int32(Status.INFEASIBLE), status)
        status = xp.where(settled & ~probing, xp.int32(Status.CONVERGED), status)
        status = xp.where((pivot > smallest_pivot) & (abs(size) < xp.inf), status, xp.int32(UNDECIDED))
        length = xp.where(probing, xp.zeros_like(rise), safe_step(divergence.steepness * rise))
        multiplier = jax.tree.map(lambda old, move: old + length * move, now.multiplier, direction)
        return choose(running, Progress(multiplier, status, now.steps + 1), now), memory

    factor = rows.blank_factor()
    memory = None if factor is None else _Memory(factor, xp.ones(start.steps.shape, dtype), xp.array(False))
    end, _ = while_loop(lambda state: keep_going(state[0].status == RUNNING), step, (start, memory))

    totals = rows.fold(xp.add, lambda block: divergence.totals(block, block.project(end.multiplier)))
    overflowed = (end.status == int(Status.CONVERGED)) & ~(xp.abs(sum(totals)) < xp.inf)
    return end._replace(status=xp.where(overflowed, xp.int32(UNDECIDED), end.status)), totals
