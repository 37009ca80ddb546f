"""EL with rows whose count is 0 or tiny: the answer of `interior`, with derivatives of any order.

They come from the conditions Σ p g = 0 and p (1 + λ'g) = share of the counts, in both λ and the masses p.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxel.dual.basis import Gram
from jaxel.dual.interior import Interior, solve_interior
from jaxel.runtime.arrays import choose, is_on_host, product, stop_gradient, when, xp
from jaxel.runtime.implicit import known_optimum, known_root
from jaxel.runtime.precision import standard_promotion
from jaxel.runtime.status import Status


class Masses(NamedTuple):
    """Unless the status is `CONVERGED`, the numbers are finite but mean nothing."""

    log_ratio: Float[Array, ""]
    multiplier: Float[Array, " q"]
    masses: Float[Array, " n"]
    rank: Int[Array, ""]
    status: Int[Array, ""]


class _Rows(NamedTuple):
    """The mask is applied only for a derivative, so that a batch which shares its g does not copy it."""

    given: Float[Array, "n q"]
    used: Bool[Array, " n"]
    shares: Float[Array, " n"]
    """Of the counts."""

    @property
    def g(self) -> Float[Array, "n q"]:
        return xp.where(self.used[:, None], self.given, 0)


def _conditions(unknowns: Float[Array, " q+n"], rows: _Rows) -> Float[Array, " q+n"]:
    g, shares = rows.g, rows.shares
    multiplier, masses = xp.split(unknowns, [g.shape[1]])
    return xp.append(product(masses, g), masses * (1 + product(g, multiplier)) - shares)


def _newton_step(unknowns: Float[Array, " q+n"], rows: _Rows, change: Float[Array, " q+n"]) -> Array:
    """Eliminates the masses with the slacks held off 0, and removes that error by a step of refinement."""
    g, q = stop_gradient(rows.g), rows.g.shape[1]
    multiplier, masses = xp.split(stop_gradient(unknowns), [q])
    slacks = xp.maximum(1 + product(g, multiplier), xp.finfo(g.dtype).eps ** 0.5 * masses)
    slacks = xp.where(slacks > 0, slacks, 1)
    whiten = Gram.of(g.T, masses / slacks).transform

    def roughly(target: Array) -> Array:
        imbalance, misses = xp.split(target, [q])
        move = product(product(whiten, product(misses / slacks, g) - imbalance), whiten)
        return xp.append(move, (misses - masses * product(g, move)) / slacks)

    def roughly_transposed(target: Array) -> Array:
        return jax.linear_transpose(roughly, target)(target)[0]

    def refined(solve: Callable, multiply: Callable, target: Array) -> Array:
        first = solve(target)
        return first + solve(target - multiply(first))

    return -lax.custom_linear_solve(
        lambda move: jax.jvp(lambda unknowns: _conditions(unknowns, rows), (unknowns,), (move,))[1],
        change,
        solve=functools.partial(refined, roughly),
        transpose_solve=functools.partial(refined, roughly_transposed),
    )


def _lagrangian(optimum: PyTree, rows: _Rows) -> Float[Array, ""]:
    """The terms of Σ share log(1 + λ'g) that give its derivative, with λ, p and the logarithms held."""
    multiplier, masses, log_slacks = optimum
    return product(masses, product(rows.g, multiplier)) + product(rows.shares, log_slacks)


def _from_interior(found: Interior, rows: _Rows) -> tuple[Array, Array, Array]:
    """Σ share log(1 + λ'g), λ and the masses, without what the last barrier added."""
    shares = stop_gradient(rows.shares)
    pinned = found.slacks < xp.finfo(shares.dtype).eps ** 0.25
    masses = xp.where(pinned, found.masses, shares / found.slacks)
    # The second term is what the pinned rows' slacks cost, to first order.
    value = product(shares, xp.log(found.slacks)) + product(pinned, masses * found.slacks - shares)
    unknowns = xp.append(found.multiplier, masses)

    def optimum(arguments: tuple[_Rows, Array, Array]) -> PyTree:
        rows, unknowns, pinned = arguments
        g, shares = rows.g, rows.shares
        multiplier, masses = xp.split(known_root(_conditions, unknowns, rows, _newton_step), [g.shape[1]])
        slacks = xp.where(pinned, shares / xp.where(pinned, masses, 1), 1 + product(g, multiplier))
        return multiplier, masses, xp.log(xp.where(slacks > 0, slacks, 1))

    arguments = rows, unknowns, pinned
    value = known_optimum(lambda at, arguments: _lagrangian(at, arguments[0]), optimum, value, arguments)
    multiplier, masses, _ = optimum(arguments)
    return value, multiplier, masses


@standard_promotion()
def _interior_if_wanted(g: Array, counts: Array, possible: Array, wanted: Array, blank: Interior) -> Interior:
    return when(wanted, lambda: solve_interior(xp.where(possible[:, None], g, 0), counts), blank)


_one_at_a_time = jax.custom_batching.sequential_vmap(_interior_if_wanted)


def solve_for_masses(
    g: Float[Array, "n q"], counts: Float[Array, " n"], possible: Bool[Array, " n"], wanted: Bool[Array, ""]
) -> Masses:
    """A `possible` row may carry probability, even with count 0. Nothing is solved unless it is `wanted`."""
    (n, q), dtype = g.shape, g.dtype
    ones = xp.ones(n, dtype)
    blank = Interior(
        xp.zeros(q, dtype), ones, ones, xp.zeros(n, bool), xp.int32(0), xp.int32(Status.MAX_STEPS)
    )
    frozen = stop_gradient((g, counts))
    # In a batch, only the problems that need it pay for it, and one at a time.
    solve = _interior_if_wanted if is_on_host() else _one_at_a_time
    found = when(wanted, lambda: solve(*frozen, possible, wanted, blank), blank)
    converged = found.status == Status.CONVERGED
    usable, counts = choose(converged, found, blank), xp.where(converged, counts, 1)
    used = possible & converged & (usable.reachable | (counts > 0))
    value, multiplier, masses = _from_interior(usable, _Rows(g, used, counts / counts.sum()))
    return Masses(-counts.sum() * value, multiplier, masses, found.rank, found.status)
