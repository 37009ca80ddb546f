"""The slow path, for the few problems that `newton` leaves undecided.

It takes the same steps and accepts the same proofs, but scales the columns, drops the dependent ones,
solves by orthogonalisation instead of the normal equations, and allows for rounding on the hull's edge.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxel.dual.basis import independent_columns, orthogonalise, unit_scale
from jaxel.dual.divergences import EL, ET, Divergence
from jaxel.dual.matrix import Matrix
from jaxel.dual.newton import safe_step, step_tolerance
from jaxel.numerics.backtracking import backtrack
from jaxel.runtime.arrays import product, while_loop, xp
from jaxel.runtime.status import RUNNING, Status, first_verdict

_MAX_STEPS = 1200  # A step can do no more than halve a weight, and doubles span 2¹⁰²⁴.
_ROUNDING = 16  # In units of eps: a row this close to a separating plane counts as on it.
_LEAST_CURVATURE = 1e-10
_NOISE_BELOW = 0.02  # Steps this small shrink quadratically, unless only rounding is left.


class Outcome(NamedTuple):
    """All that the solver finds out about a problem."""

    multiplier: Float[Array, "*batch q"]
    totals: Float[Array, "*batch totals"]
    status: Int[Array, "*batch"]
    kept: Bool[Array, "*batch q"]


class _State(NamedTuple):
    multiplier: Float[Array, " q"]
    projection: Float[Array, " n"]
    last_size: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    direction: Float[Array, " q"]


def _heights(direction: Float[Array, " q"], columns: Float[Array, "q n"]) -> tuple[Array, Array]:
    """Of the rows above a few planes whose normals are near `direction`, and the rounding error of each."""
    eps = float(xp.finfo(columns.dtype).eps)
    # A face along an axis needs exact zeros in its normal, which Newton's direction only approaches.
    cutoffs = np.array([0, eps**0.5, 1e-3], columns.dtype)[:, None] * abs(direction).max()
    normals = xp.where(abs(direction) >= cutoffs, direction, 0)
    return product(normals, columns), _ROUNDING * eps * product(abs(normals), abs(columns))


def _separates(direction: Float[Array, " q"], columns: Float[Array, "q n"]) -> Bool[Array, ""]:
    """Whether, to within rounding, no row is behind a plane near `direction` and some are in front."""
    heights, rounding = _heights(direction, columns)
    return ((heights >= -rounding).all(1) & (heights > rounding).any(1)).any()


def _in_front(direction: Float[Array, " q"], columns: Float[Array, "q n"]) -> Bool[Array, " n"]:
    """The rows that a separating plane leaves no probability, apart from those that it all but touches."""
    heights, rounding = _heights(direction, columns)
    clearances = xp.where((heights >= -rounding).all(1)[:, None] & (heights > 0), heights / rounding, 0)
    return (clearances > xp.maximum(xp.finfo(columns.dtype).eps ** 0.5 * clearances.max(), 1)).any(0)


def _step_length(rows: Matrix, divergence: Divergence, index: Array, move: Array, safe: Array) -> Array:
    """Doubles the safe step, up to a full one, while that still goes downhill, or halves it until it does.

    The safe step can be tiny for the sake of an outlier whose tilted weight is negligible either way. It
    can be too long where a weight comes back from 0, or for a user's own divergence.
    """
    first_slope = rows.total(divergence.weight(index) * move)

    def doubled(length: Array) -> Array:
        return xp.minimum(2 * length, 1)

    def is_downhill(length: Array, slack: float) -> Array:
        weight = divergence.weight(index + length * move)
        # A full step ends a little before or after the bottom, so allow some upward slope.
        return (weight >= 0).all() & (rows.total(weight * move) > -slack * first_slope)

    def too_long(length: Array) -> Array:
        return (length * abs(move).max() > step_tolerance(move.dtype)) & ~is_downhill(length, 0.9)

    length = while_loop(lambda length: (length < 1) & is_downhill(doubled(length), 0.1), doubled, safe)
    return backtrack(too_long, length, 0)


def is_pinned(counts: Float[Array, " n"], index: Float[Array, " n"]) -> Bool[Array, " n"]:
    """Rows of tiny count whose 1 + λ'g is so near 0 that it has lost half its digits. See `interior`."""
    tiny = xp.finfo(index.dtype).eps ** 0.5
    return (counts > 0) & (counts < tiny * counts.max()) & (1 + index < tiny)


def _iterate(rows: Matrix, kept: Array, divergence: Divergence, status: Array) -> _State:
    """EL decides feasibility. Other divergences run only once it has, since they can seem to converge
    on the hull's edge."""
    decides = isinstance(divergence, EL)
    q, n = rows.columns.shape
    dtype = rows.columns.dtype

    def step(now: _State) -> _State:
        weight, decay = divergence.weight(now.projection), divergence.decay(now.projection)
        root_weight, root_decay = xp.sqrt(rows.counted(weight)), decay**0.5
        root_curvature = root_weight * root_decay
        if not isinstance(divergence, EL | ET):  # Weights that stop at 0 may leave too few rows to span g.
            root_curvature = xp.where(weight == 0, _LEAST_CURVATURE**0.5, root_curvature)
        basis = orthogonalise(rows.columns * root_curvature, kept)
        direction = product(product(basis.orthonormal, root_weight / root_decay), basis.transform)
        move = rows.project(direction)
        change = -decay * move
        size = xp.where(weight > 0, abs(change), 0).max()

        settled = (size < step_tolerance(dtype)) | ((size < _NOISE_BELOW) & (size > now.last_size / 2))
        stuck = (now.steps >= _MAX_STEPS) | ~xp.isfinite(move).all() | (basis.kept != kept).any()
        length = safe_step(divergence.steepness * change.max())
        if decides:
            outside = (change.min() < -0.5) & _separates(direction, rows.columns)
            if rows.counts is not None:
                stuck = stuck | is_pinned(rows.counts, now.projection).any()
        else:
            outside = xp.array(False)
            length = _step_length(rows, divergence, now.projection, move, length)
        verdicts = (outside, Status.INFEASIBLE), (stuck, Status.MAX_STEPS), (settled, Status.CONVERGED)
        status = first_verdict(verdicts, RUNNING)
        # Updating the index keeps the weights positive where recomputing it would round some below zero.
        multiplier, projection = now.multiplier + length * direction, now.projection + length * move
        return _State(multiplier, projection, size, status, now.steps + 1, direction)

    origin = xp.zeros(q, dtype)
    start = _State(origin, xp.zeros(n, dtype), xp.array(xp.inf, dtype), status, xp.int32(0), origin)
    return while_loop(lambda now: now.status == RUNNING, step, start)


def locate_origin(g: Float[Array, "n q"], status: Int[Array, ""]) -> tuple[Int[Array, ""], Bool[Array, " n"]]:
    """Whether 0 is inside the hull of these scaled rows, and if not, some that can have no probability."""
    end = _iterate(Matrix.of(g, None), independent_columns(g.T), EL(), status)
    return end.status, _in_front(end.direction, g.T)


def input_status(g: Float[Array, "n q"], counts: Float[Array, " n"] | None) -> Int[Array, ""]:
    """`RUNNING`, or what is wrong."""
    status = xp.where(xp.isfinite(g).all(), xp.int32(RUNNING), xp.int32(Status.NON_FINITE))
    if counts is None:
        return status
    valid = ((counts >= 0) & (counts < xp.inf)).all() & (counts > 0).any()
    return xp.where(valid, status, xp.int32(Status.BAD_COUNTS))


def solve_carefully(
    g: Float[Array, "n q"], counts: Float[Array, " n"] | None, divergence: Divergence
) -> Outcome:
    """Solves one problem. Rows with count 0 must already be zero."""
    status = input_status(g, counts)
    scale = unit_scale(g.T)
    rows = Matrix.of(g * scale, counts)
    kept = independent_columns(rows.columns)

    # Feasibility does not depend on the counts, and tiny ones would only hinder the proof.
    end = _iterate(rows if isinstance(divergence, EL) else Matrix.of(rows.g, None), kept, EL(), status)
    if not isinstance(divergence, EL):
        end = _iterate(rows, kept, divergence, xp.where(end.status == Status.CONVERGED, RUNNING, end.status))
    totals = xp.stack(divergence.totals(rows, end.projection))
    return Outcome(end.multiplier * scale, totals, end.status, kept)
