"""The differentiable solve of one problem. Derivatives come from the optimality condition, not the loop."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from jaxel.dual.basis import orthogonalise, product
from jaxel.dual.divergences import Divergence
from jaxel.dual.matrix import Matrix
from jaxel.dual.primitive import find_multiplier
from jaxel.runtime.status import Status


class Root(NamedTuple):
    """A problem's answer. Unless it converged, the log ratio is -inf (infeasible) or NaN, and λ is NaN."""

    log_ratio: Float[Array, ""]
    multiplier: Float[Array, " q"]
    rank: Int[Array, ""]
    status: Int[Array, ""]


def find_root(
    g: Float[Array, "n q"],
    counts: Float[Array, " n"] | None,
    divergence: Divergence,
    num_rows: Int[Array, ""] | int | None = None,
    careful: bool = True,
) -> Root:
    """The core of every verb. Rows after `num_rows` are padding: they must be zero, with count 0."""
    size = jnp.asarray(len(g) if num_rows is None else num_rows, g.dtype) if counts is None else counts.sum()
    log_ratio, multiplier, status, kept = _implicit(divergence, careful, g, counts, size)
    converged = status == Status.CONVERGED
    return Root(
        jnp.where(converged, log_ratio, jnp.where(status == Status.INFEASIBLE, -jnp.inf, jnp.nan)),
        jnp.where(converged, divergence.multiplier_sign * multiplier, jnp.nan),
        kept.sum(dtype=jnp.int32),
        status,
    )


def safe_index(rows: Matrix, multiplier: Float[Array, " q"], divergence: Divergence) -> Float[Array, " n"]:
    """λ'g, with 0 for rows of count 0 that have no valid weight, since nothing bounded λ for them."""
    index = rows.project(multiplier)
    if rows.counts is None:
        return index
    weight = divergence.weight(lax.stop_gradient(index))
    return jnp.where((rows.counts > 0) | ((weight >= 0) & (weight < jnp.inf)), index, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _implicit(
    divergence: Divergence, careful: bool, g: Array, counts: Array | None, size: Array
) -> tuple[Array, Array, Int[Array, ""], Bool[Array, " q"]]:
    outcome = find_multiplier(g, counts, divergence, careful)
    log_ratio = jnp.minimum(divergence.log_ratio(tuple(outcome.totals), size), 0)  # Rounding can pass 0.
    # λ = 0 keeps every derivative finite where there is no solution; `find_root` then zeroes them.
    multiplier = jnp.where(outcome.status == Status.CONVERGED, outcome.multiplier, 0)
    return log_ratio, multiplier, outcome.status, outcome.kept


def _implicit_jvp(divergence: Divergence, careful: bool, primals: Any, tangents: Any) -> Any:
    # Calling `_implicit` again, rather than the solver, lets higher derivatives reuse this rule.
    _, multiplier, status, kept = answer = _implicit(divergence, careful, *primals)
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero | None)]

    def derivative(function: Any, multiplier_tangent: Array | None) -> Array:
        """Of `function(rows, size, λ)`, along those tangents that are not known to be zero."""

        def of_moving(values: list[Array], free_multiplier: Array | None) -> Array:
            g, counts, size = (values[moving.index(i)] if i in moving else x for i, x in enumerate(primals))
            return function(
                Matrix.of(g, counts), size, multiplier if free_multiplier is None else free_multiplier
            )

        at = [primals[i] for i in moving], None if multiplier_tangent is None else multiplier
        return jax.jvp(of_moving, at, ([tangents[i] for i in moving], multiplier_tangent))[1]

    def balance(rows: Matrix, size: Array, multiplier: Array) -> Array:
        return rows.moments(divergence.weight(safe_index(rows, multiplier, divergence)))

    def log_ratio(rows: Matrix, size: Array, multiplier: Array) -> Array:
        return divergence.log_ratio(divergence.totals(rows, safe_index(rows, multiplier, divergence)), size)

    g, counts, _ = primals
    inverse = _inverse_curvature(
        Matrix.of(g, counts), multiplier, kept & (status == Status.CONVERGED), divergence
    )
    multiplier_tangent = inverse(derivative(balance, None))
    log_ratio_tangent = derivative(log_ratio, None if divergence.stationary else multiplier_tangent)
    constant = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in (status, kept)]
    return answer, (log_ratio_tangent, multiplier_tangent, *constant)


_implicit.defjvp(_implicit_jvp, symbolic_zeros=True)


def _inverse_curvature(
    rows: Matrix, multiplier: Array, kept: Bool[Array, " q"], divergence: Divergence
) -> Any:
    """v ↦ (Σ c w decay g g')⁻¹ v on the kept columns, differentiable to any order."""
    index = safe_index(rows, multiplier, divergence)
    curvature = rows.counted(divergence.weight(index) * divergence.decay(index))
    # Any fixed basis gives the same inverse. In this one the system is the identity to within rounding,
    # so nothing is lost near the hull's edge, where the normal equations would be singular.
    basis = orthogonalise(lax.stop_gradient(rows.columns) * jnp.sqrt(lax.stop_gradient(curvature)), kept)
    whitened = product(basis.transform, rows.columns)
    system = product(whitened * curvature, whitened.T) + jnp.diag(~basis.kept).astype(curvature.dtype)
    return lambda vector: product(jnp.linalg.solve(system, product(basis.transform, vector)), basis.transform)
