"""EL by a primal-dual interior-point method, for rows whose count is 0 or tiny.

Such a row can carry real probability only if its slack z = 1 + λ'g all but vanishes, and then
p = count / z says nothing. So the masses p and the slacks z are unknowns beside λ. Newton's method solves

    Σ p g = 0,    p z = max(share of the counts, barrier),

while the barrier falls to the level of rounding. Whether there is a solution is settled beforehand.
"""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxel.dual.basis import independent_columns, orthogonalise, unit_scale
from jaxel.dual.careful import input_status, locate_origin
from jaxel.dual.newton import step_tolerance
from jaxel.runtime.arrays import product, while_loop, xp
from jaxel.runtime.status import RUNNING, Status, first_verdict

_MAX_STEPS = 1200  # As in `careful`: near the hull's edge a step may only double a slack.
_LAST_BARRIER = 8  # In units of eps. Any lower, and rounding would steer λ where no count holds it.
_FASTEST_FALL = 0.01  # Of the barrier, in one step.
_TO_BOUNDARY = 0.99  # The share of a mass or slack that one step may take away.


class Interior(NamedTuple):
    multiplier: Float[Array, " q"]
    masses: Float[Array, " n"]
    slacks: Float[Array, " n"]
    reachable: Bool[Array, " n"]
    """False for a row of count 0 that no balance gives any probability."""
    rank: Int[Array, ""]
    status: Int[Array, ""]


class _Iterate(NamedTuple):
    multiplier: Float[Array, " q"]
    masses: Float[Array, " n"]
    slacks: Float[Array, " n"]
    barrier: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]


def _reduce_to_face(
    g: Float[Array, "n q"], observed: Bool[Array, " n"], status: Int[Array, ""]
) -> tuple[Bool[Array, " n"], Int[Array, ""]]:
    """Facial reduction: drops the rows beyond a separating plane, until 0 is inside the hull of the rest.

    The problem is infeasible once an observed row would be dropped.
    """

    def drop(state: tuple[Array, Array]) -> tuple[Array, Array]:
        reachable, status = state
        status, beyond = locate_origin(g * reachable[:, None], status)
        goes_on = (status == Status.INFEASIBLE) & beyond.any() & ~(beyond & observed).any()
        return reachable & ~(beyond & goes_on), xp.where(goes_on, RUNNING, status)

    return while_loop(lambda state: state[1] == RUNNING, drop, (g.any(1), status))


def _follow_central_path(g: Float[Array, "n q"], shares: Float[Array, " n"], status: Array) -> _Iterate:
    (n, q), dtype = g.shape, g.dtype
    kept = independent_columns(g.T)
    last_barrier = _LAST_BARRIER * float(xp.finfo(dtype).eps)

    def step(now: _Iterate) -> _Iterate:
        targets, products = xp.maximum(shares, now.barrier), now.masses * now.slacks
        root_products = xp.sqrt(products)
        basis = orthogonalise(g.T * (root_products / now.slacks), kept)
        shortfall = (targets - products) / root_products
        whitened = product(basis.transform, product(now.masses, g)) + product(basis.orthonormal, shortfall)
        # Relative changes. Projecting the direction onto g instead would lose the tiny slacks in rounding.
        slack_change = product(whitened, basis.orthonormal) / root_products
        mass_change = shortfall / root_products - slack_change
        length = _TO_BOUNDARY / xp.maximum(-xp.minimum(slack_change, mass_change).min(), _TO_BOUNDARY)

        # A full step balances the rows, and misses each target by the product of the two changes.
        misses = products * abs(slack_change * mass_change)
        close = (misses <= step_tolerance(dtype) ** 2 * targets + now.barrier / 4).all()
        settled = close & (length == 1) & (now.barrier <= last_barrier)
        stuck = (now.steps >= _MAX_STEPS) | ~xp.isfinite(misses).all() | (basis.kept != kept).any()
        return _Iterate(
            multiplier=now.multiplier + length * product(whitened, basis.transform),
            masses=now.masses * (1 + length * mass_change),
            slacks=now.slacks * (1 + length * slack_change),
            # The imbalance falls by 1 - length, and the barrier must not run ahead of it.
            barrier=xp.maximum(now.barrier * xp.maximum(1 - length, _FASTEST_FALL), last_barrier),
            status=first_verdict([(stuck, Status.MAX_STEPS), (settled, Status.CONVERGED)], RUNNING),
            steps=now.steps + 1,
        )

    barrier = xp.full((), 1 / n, dtype)
    start = _Iterate(
        xp.zeros(q, dtype), xp.maximum(shares, barrier), xp.ones(n, dtype), barrier, status, xp.int32(0)
    )
    return while_loop(lambda now: now.status == RUNNING, step, start)


def solve_interior(g: Float[Array, "n q"], counts: Float[Array, " n"]) -> Interior:
    """Every row may carry probability, even if its count is 0. The masses add up to about 1."""
    scale = unit_scale(g.T)
    reachable, status = _reduce_to_face(g * scale, counts > 0, input_status(g, counts))
    end = _follow_central_path(
        g * scale * reachable[:, None],
        counts / counts.sum(),
        xp.where(status == Status.CONVERGED, RUNNING, status),
    )
    rank = independent_columns((g * scale).T).sum(dtype=xp.int32)
    return Interior(end.multiplier * scale, end.masses, end.slacks, reachable, rank, end.status)
