"""Preparing questions about a model with support, whose estimate may lie on the edge of what is possible."""

import dataclasses

import jax
from jax import lax
from jaxtyping import Array, Float

from jaxel.inference.chart import Chart
from jaxel.inference.objective import Objective
from jaxel.inference.queries import Query
from jaxel.models.estimate import linearise_at
from jaxel.models.group_means import combination, reparametrised, restricted_estimate
from jaxel.runtime.arrays import product, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.functions import Function

_NUDGE = 0.05  # In observations, spread over the support. It raises the statistic by about as much.


@compiled
def in_group_means(objective: Objective) -> Objective:
    """With the means themselves as parameters. Their range is a box, and the search can follow its walls."""
    model, estimate = objective.model, objective.estimate
    of_means = reparametrised(model, estimate.params.dtype)
    to_means = xp.linalg.inv(combination(model, dtype=estimate.params.dtype))
    means = product(to_means, estimate.params)
    means = means + lax.stop_gradient(xp.clip(means, *of_means.parameters.bounds) - means)
    moved = objective.replace(params=means, scale=product(to_means, estimate.scale))
    return moved.with_model(of_means)


def off_the_edge(objective: Objective, queries: Query, function: Function | None) -> tuple[Objective, Query]:
    """With paths starting a little inside the support, if they could not leave the estimate itself.

    That is so at a pole of the function, such as a ratio to a rate of 0, and in a corner of the bounds.
    """
    if function is None or objective.model.support is None:
        return objective, queries
    return _nudged(objective, queries, function)


@compiled
def _nudged(objective: Objective, queries: Query, function: Function) -> tuple[Objective, Query]:
    model, estimate = lax.stop_gradient((objective.model, objective.estimate))
    params = estimate.params
    value, possible = function(params), model.rows(params).support
    assert possible is not None
    regular = xp.isfinite(value).all() & xp.isfinite(jax.jacfwd(function)(params)).all()
    on_bounds = abs(params - model.parameters.bounds) <= estimate.resolution * xp.linalg.norm(
        estimate.scale, axis=1
    )
    move = -_NUDGE * product(linearise_at(model, params).response, possible.mean(0))
    start = objective.estimate.params + xp.where(regular & (on_bounds.sum() < 2), 0, move)
    # The set holds the estimate, so towards a pole it has no end to look for.
    endless = ~queries.is_test & (value * queries.target == xp.inf).all(-1)
    return objective.replace(params=start), queries._replace(wanted=queries.wanted & ~endless)


def of_contrast(objective: Objective, lhs: Float[Array, "k p"]) -> Objective:
    """An objective that is already the profile for `lhs @ θ`, and whose scale leaves no direction free.

    The solver itself does the profiling: see `models.group_means`.
    """
    chart = Chart.of(objective, lhs)
    used = chart.normals.any(1)
    places = (xp.cumsum(used)[:, None] == xp.arange(1, lhs.shape[1] + 1)).astype(lhs.dtype)
    scale = product(chart.scale, product(chart.normals.T, places))
    return dataclasses.replace(objective.replace(scale=scale), contrast=lhs * used[:, None])


def restricted(reduced: Objective, flat: Float[Array, " p"]) -> Float[Array, " p"]:
    """The estimate among the θ that share their contrast with `flat`, or NaN if that is."""
    estimate, missing = reduced.estimate.params, xp.isnan(flat).any()
    found = restricted_estimate(reduced.model, xp.where(missing, estimate, flat), reduced.contrast, estimate)  # type: ignore[arg-type]
    return xp.where(missing, xp.nan, found)
