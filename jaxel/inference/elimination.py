"""Linear questions about group means with support: the solver itself profiles out the other parameters."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxel.dual.basis import product
from jaxel.inference.chart import Chart
from jaxel.inference.objective import Objective
from jaxel.models.group_means import restricted_estimate
from jaxel.runtime.functions import Function


def can_eliminate(objective: Objective, function: Function | None) -> bool:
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
