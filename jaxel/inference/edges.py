"""Preparing questions about a model with support, whose estimate may lie on the edge of what is possible."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxel.dual.basis import product
from jaxel.inference.chart import Chart
from jaxel.inference.objective import Objective
from jaxel.models.estimate import linearise_at
from jaxel.models.group_means import restricted_estimate
from jaxel.runtime.functions import Function

_NUDGE = 0.1  # In observations, spread over the support. It raises the statistic by about as much.


def off_the_pole(objective: Objective, function: Function | None) -> Objective:
    """If the function has no value or slope at the estimate, as for a ratio to a rate of 0, paths start beside it."""
    model, params = lax.stop_gradient((objective.model, objective.estimate.params))
    if function is None or model.support is None:
        return objective
    regular = jnp.isfinite(function(params)).all() & jnp.isfinite(jax.jacfwd(function)(params)).all()
    move = -_NUDGE * product(linearise_at(model, params).response, model.rows(params).support.mean(0))  # type: ignore[union-attr]
    return objective.replace(params=objective.estimate.params + jnp.where(regular, 0, move))


def can_eliminate(objective: Objective, function: Function | None) -> bool:
    """Whether the solver itself can profile out the other parameters: see `models.group_means`."""
    model = objective.model
    has_groups = model.under(objective.method).support is not None and model.traits.group_means is not None
    return has_groups and function is None and len(model.names) > 1 and not model.bounded


def of_contrast(objective: Objective, lhs: Float[Array, "k p"]) -> Objective:
    """An objective that is already the profile for `lhs @ θ`, and whose scale leaves no direction free."""
    chart = Chart.of(objective, lhs)
    used = chart.normals.any(1)
    places = (jnp.cumsum(used)[:, None] == jnp.arange(1, lhs.shape[1] + 1)).astype(lhs.dtype)
    scale = product(chart.scale, product(chart.normals.T, places))
    return dataclasses.replace(objective.replace(scale=scale), contrast=lhs * used[:, None])


def restricted(reduced: Objective, flat: Float[Array, " p"]) -> Float[Array, " p"]:
    """The estimate among the θ that share their contrast with `flat`, or NaN if that is."""
    estimate, missing = reduced.estimate.params, jnp.isnan(flat).any()
    found = restricted_estimate(reduced.model, jnp.where(missing, estimate, flat), reduced.contrast, estimate)  # type: ignore[arg-type]
    return jnp.where(missing, jnp.nan, found)
