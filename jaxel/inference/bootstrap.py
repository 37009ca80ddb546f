"""The statistic in resamples for which the hypothesis is true. A resample is a vector of counts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Num, PRNGKeyArray

from jaxel.dual.methods import METHODS
from jaxel.dual.root import Problem
from jaxel.inference.chart import Chart
from jaxel.inference.edges import of_contrast
from jaxel.inference.implied import implied_probabilities
from jaxel.inference.landscapes import landscape_of
from jaxel.inference.objective import Objective
from jaxel.models.estimate import linearise_at
from jaxel.models.group_means import has_group_means
from jaxel.runtime.cores import default_platform
from jaxel.runtime.execute import Effort
from jaxel.runtime.functions import Function
from jaxel.runtime.precision import as_key
from jaxel.runtime.status import Status
from jaxel.search.continuation import follow
from jaxel.search.path import Path, Trail

_CPU_ENTRIES = 2**17  # Of g, in the resamples solved at once: few enough for the cache.
_ACCELERATOR_ENTRIES = 2**21
_SEARCHES_AT_ONCE = 16  # They run at the pace of the slowest.


class Resamples(NamedTuple):
    statistic: Float[Array, "*resamples"]
    status: Int[Array, "*resamples"]
    """It matters only where it is `UNDECIDED`."""


def _draw_counts(key: PRNGKeyArray, problem: Problem, probabilities: Array | None) -> Num[Array, " n"]:
    n, dtype = len(problem.g), problem.g.dtype
    if problem.counts is not None:  # They may add up to billions.
        shares = problem.counts / problem.size if probabilities is None else probabilities
        return jax.random.multinomial(key, jnp.round(problem.size), shares, dtype=dtype)
    uniform = jax.random.uniform(key, (n,), dtype)
    if probabilities is None:
        drawn = (uniform * problem.size).astype(jnp.int32)
    else:
        drawn = jnp.searchsorted(jnp.cumsum(probabilities), uniform, "right").astype(jnp.int32)
    drawn = jnp.minimum(drawn, problem.size.astype(jnp.int32) - 1)
    return jnp.zeros(n, jnp.int32).at[drawn].add(problem.row_counts.astype(jnp.int32))


def _needs_support_to_vary(objective: Objective) -> Bool[Array, ""]:
    """Then every resample lacks that variation too, and would make any statistic look extreme."""
    estimate = objective.estimate
    observed = linearise_at(objective.model.replace(support=None), estimate.params).estimate
    return observed.varies.sum() < estimate.varies.sum()


def _chi_square(
    objective: Objective,
    lhs: Float[Array, "k p"] | None,
    key: PRNGKeyArray,
    indices: Int[Array, " resamples"],
) -> Float[Array, " resamples"]:
    """Draws from the statistic's limiting distribution."""
    q, p = len(objective.estimate.varies), len(objective.estimate.params)
    shape, dtype = (q - p if lhs is None else len(lhs),), objective.estimate.params.dtype
    return (
        jax.vmap(lambda index: jax.random.normal(jax.random.fold_in(key, index), shape, dtype))(indices) ** 2
    ).sum(1)


def _resample(
    objective: Objective,
    lhs: Float[Array, "k p"] | None,
    function: Function | None,
    key: PRNGKeyArray,
    indices: Int[Array, " resamples"],
    effort: Effort,
) -> Resamples:
    estimate = objective.estimate
    problem = objective.model.rows(estimate.params)
    # The moments must hold among the resampled rows. EL's probabilities are never negative.
    probabilities = (
        implied_probabilities(Objective(objective.likelihood, estimate, METHODS["el"]))[0]
        if objective.overidentified
        else None
    )
    has_minimum = objective.overidentified or objective.model.parameters.bounded
    is_point = lhs is not None and len(lhs) == len(estimate.params)
    is_direct = lhs is not None and function is None and has_group_means(objective.model)

    def least(chart: Chart, counts: Array) -> Resamples:
        landscape = landscape_of(objective, chart, effort, counts)
        nowhere = Trail.blank_for(landscape).point
        trail = follow(landscape, Path.settling(landscape, nowhere.z, nowhere, jnp.array(True)), effort)
        return Resamples(
            jnp.where(trail.status == Status.CONVERGED, trail.point.value, jnp.inf), trail.status
        )

    def restricted(counts: Array) -> Resamples:
        assert lhs is not None
        if function is None and has_group_means(objective.model):
            root = of_contrast(objective, lhs).root(estimate.params, effort, counts)
        elif is_point:
            root = objective.root(estimate.params, effort, counts)
        else:
            return least(Chart.of(objective, lhs, function), counts)
        return Resamples(-2 * root.log_ratio, root.status)

    def draw(index: Array) -> Resamples:
        counts = _draw_counts(jax.random.fold_in(key, index), problem, probabilities)
        if not has_minimum and lhs is None:
            return Resamples(jnp.zeros((), problem.g.dtype), jnp.int32(Status.CONVERGED))
        if not has_minimum:
            return restricted(counts)
        minimum = least(Chart.unconstrained(objective), counts)
        if lhs is None:
            return minimum
        found = restricted(counts)
        return Resamples(found.statistic - minimum.statistic, jnp.minimum(found.status, minimum.status))

    entries = _CPU_ENTRIES if default_platform() == "cpu" else _ACCELERATOR_ENTRIES
    most, resamples = max(1, entries // problem.g.size), len(indices)
    chunks = -(
        -resamples // (most if (is_point or is_direct) and not has_minimum else min(most, _SEARCHES_AT_ONCE))
    )
    indices = jnp.pad(indices, (0, -resamples % chunks)).reshape(chunks, -1)
    statistics, status = (field.ravel()[:resamples] for field in lax.map(jax.vmap(draw), indices))
    if problem.support is not None:
        statistics = jnp.where(
            _needs_support_to_vary(objective),
            _chi_square(objective, lhs, key, indices.ravel()[:resamples]),
            statistics,
        )
    return Resamples(jnp.where(jnp.isnan(statistics), jnp.inf, jnp.maximum(statistics, 0)), status)


@functools.partial(jax.jit, static_argnames="effort")
def resample(
    objective: Objective,
    lhs: Float[Array, "k p"] | None,
    function: Function | None,
    key: PRNGKeyArray,
    indices: Int[Array, " resamples"],
    effort: Effort,
) -> Resamples:
    """For the hypothesis that c(θ) is c(θ̂), or without `lhs`, that the moments hold at all.

    A resample with no answer counts as infinite, which can only make a test more cautious.
    """
    frozen, key = lax.stop_gradient((lhs, function)), as_key(key)
    return objective.by_route(lambda objective: _resample(objective, *frozen, key, indices, effort))
