"""Derivatives of the solution. They come from the optimality condition, not from the loop."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float

from jaxel.dual.basis import Gram
from jaxel.dual.divergences import Divergence, Euclidean
from jaxel.dual.matrix import Matrix
from jaxel.runtime.arrays import stop_gradient, xp
from jaxel.runtime.status import Status


def safe_index(rows: Matrix, multiplier: Float[Array, " q"], divergence: Divergence) -> Float[Array, " n"]:
    """λ'g, with 0 for rows of count 0 that have no valid weight, since nothing bounded λ for them."""
    index = rows.project(multiplier)
    if rows.counts is None or isinstance(divergence, Euclidean):
        return index
    weight = divergence.weight(stop_gradient(index))
    return xp.where((rows.counts > 0) | ((weight >= 0) & (weight < xp.inf)), index, 0)


def solution_tangents(
    divergence: Divergence,
    g: Any,
    counts: Any,
    g_tangent: Any,
    counts_tangent: Any,
    multiplier: Any,
    status: Any,
    kept: Any,
) -> tuple[Float[Array, " q"], Float[Array, " totals"]]:
    """How one problem's λ and totals move. A tangent of None is known to be zero.

    This is ordinary JAX code in λ, whose own derivative is this rule again, so every order is exact.
    """
    converged = status == Status.CONVERGED
    multiplier = xp.where(converged, multiplier, 0)  # Keeps the tangents finite where there is no solution.

    def derivative(function: Callable[[Matrix, Array], Array], multiplier_tangent: Array | None) -> Array:
        point = {"g": g, "counts": counts, "multiplier": multiplier}
        tangents = {"g": g_tangent, "counts": counts_tangent, "multiplier": multiplier_tangent}
        tangents = {name: tangent for name, tangent in tangents.items() if tangent is not None}

        def of_moving(moving: dict[str, Array]) -> Array:
            at = point | moving
            rows = Matrix.of(at["g"], at["counts"])
            return function(rows, safe_index(rows, at["multiplier"], divergence))

        return jax.jvp(of_moving, ({name: point[name] for name in tangents},), (tangents,))[1]

    rows = Matrix.of(g, counts)
    index = safe_index(rows, multiplier, divergence)
    curvature = rows.counted(divergence.weight(index) * divergence.decay(index))
    imbalance = derivative(lambda rows, index: rows.moments(divergence.weight(index)), None)
    multiplier_tangent = Gram.of(rows.columns, curvature, kept & converged).solve(imbalance)
    totals_tangent = derivative(
        lambda rows, index: xp.stack(divergence.totals(rows, index)),
        None if divergence.stationary else multiplier_tangent,
    )
    return multiplier_tangent, totals_tangent
