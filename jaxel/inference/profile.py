"""Profiles of the statistic: its least value under a hypothesis, and where that crosses a critical value."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.inference.chart import Chart
from jaxel.inference.edges import in_group_means, of_contrast, off_the_edge, restricted
from jaxel.inference.estimate import refusing_jumps
from jaxel.inference.explore import Query, explore_all, geometry, readiness_for
from jaxel.inference.objective import Objective
from jaxel.inference.path import MAX_CROSSINGS, STEP_TOLERANCE, Trail
from jaxel.models.group_means import grouping, has_group_means, of_group_means
from jaxel.runtime.arrays import choose, product
from jaxel.runtime.execute import Effort
from jaxel.runtime.functions import Function
from jaxel.runtime.implicit import known_root
from jaxel.runtime.status import Status, first_verdict

_BELOW_SMOOTH = 1e-3  # How far the statistic may be below the estimate's, as a share of 1 + that.
_BELOW_STEPS = 0.5  # Their statistic is jagged, so its least value is known only roughly.
_UNRESOLVED = 0.1  # The share of a moment's size by which rounding the hypothesis may change it.


class Answer(NamedTuple):
    statistic: Float[Array, "*queries"]
    """Above the minimum."""
    params: Float[Array, "*queries p"]
    df: Int[Array, "*queries"]
    end: Float[Array, "*queries k"]
    """c at the furthest point of the set."""
    crossings: Float[Array, "*queries 7"]
    """The first entry of c where the statistic crosses the critical value, out, in, out, ... then NaN."""
    status: Int[Array, "*queries"]


def _conditions(solution: Float[Array, " p+1"], arguments: tuple) -> Float[Array, " p+1"]:
    """What z and the statistic satisfy at an answer. Their derivatives follow from these."""
    objective, query, chart, direction, (at_level, answered) = arguments
    z, statistic = solution[:-1], solution[-1]
    value, gradient = jax.value_and_grad(lambda z: objective.statistic(chart.theta(z)))(z)
    excess = value - objective.estimate.minimum
    # A test fixes z on its hypothesis. An end lies on a ray from the estimate, wherever the level is met.
    ray = chart.towards(query.target)
    ray *= lax.stop_gradient(product(direction, z) / jnp.where(at_level, product(direction, ray), 1))
    on_ray = chart.towards(_constraint(chart, objective.estimate.params) - chart.value) + ray
    fixed = z - jnp.where(query.is_test, chart.towards(query.target - chart.value), at_level * on_ray)
    fixed -= product(chart.free, fixed) + at_level * direction * (
        product(direction, fixed) - excess + query.critical
    )
    return jnp.where(
        answered, jnp.append(product(chart.free, gradient) + fixed, statistic - excess), solution
    )


def _constraint(chart: Chart, flat: Float[Array, " p"]) -> Float[Array, " k"]:
    return product(chart.lhs, flat) if chart.function is None else chart.function(flat)


def _exact_jump(objective: Objective, query: Query, inside: Array, outside: Array, effort: Effort) -> Array:
    """With one parameter: the first float past the jump between two values of it."""
    bits = jnp.dtype(f"int{jnp.finfo(inside.dtype).bits}")

    def in_order(integers: Array) -> Array:
        """Maps the bits of floats to integers in the same order, and back."""
        return jnp.where(integers < 0, jnp.iinfo(bits).min - integers, integers)

    def as_float(position: Array) -> Array:
        value = lax.bitcast_convert_type(in_order(position), inside.dtype)
        return jnp.where(abs(value) < jnp.finfo(value.dtype).tiny, 0, value)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] >> 1) + (ends[1] >> 1) + (ends[0] & ends[1] & 1)
        excess = -2 * objective.root(as_float(middle), effort).log_ratio - objective.estimate.minimum
        return choose(excess <= query.critical, (middle, ends[1]), (ends[0], middle))

    start = tuple(in_order(lax.bitcast_convert_type(end, bits)) for end in (inside, outside))
    last_in, first_out = lax.fori_loop(0, bits.itemsize * 8, halve, start)
    jump = jnp.where(last_in == start[0], inside, as_float(jnp.maximum(last_in, first_out)))
    return jnp.clip(jump, *objective.model.bounds)


def _beats_the_estimate(objective: Objective, statistic: Float[Array, ""]) -> Bool[Array, ""]:
    estimate = objective.estimate
    margin = jnp.where(estimate.smooth, _BELOW_SMOOTH + 100 * estimate.resolution, _BELOW_STEPS)
    return statistic < estimate.minimum - margin * (1 + estimate.minimum)


def _rests_on_rounding(objective: Objective, chart: Chart, z: Array, flat: Array) -> Bool[Array, ""]:
    """Whether the moments change much within the rounding error of c(θ), so are not those of its value."""
    model, estimate = objective.model, objective.estimate
    if model.traits.unique_root or model.traits.smooth is False or not model.traits.has_rows:
        return jnp.array(False)  # Ready-made moments are never so steep, and steps always are.
    nudge = chart.rounding(z) * product(chart.scale, chart.normals.sum(0))
    nudged = jnp.where(jnp.any(flat == chart.exact, 0), flat, flat + nudge)
    g, beside = jax.vmap(lambda flat: model.rows(flat).g)(jnp.stack([flat, nudged]))
    return estimate.smooth & (estimate.varies & (abs(beside - g).max(0) > _UNRESOLVED * abs(g).max(0))).any()


def _carried_by_the_estimate(chart: Chart, objective: Objective) -> Chart:
    """The same chart. Where a moment does not vary, z cannot follow the data, so the centre does."""
    params = objective.estimate.params
    params = jnp.where(objective.estimate.varies.all(), lax.stop_gradient(params), params)
    value = _constraint(chart, params)
    return chart._replace(
        centre=chart.centre + (params - lax.stop_gradient(params)),
        value=chart.value + (value - lax.stop_gradient(value)),
    )


def _answer(
    objective: Objective, function: Function | None, query: Query, trail: Trail, effort: Effort
) -> Answer:
    estimate, model = objective.estimate, objective.model
    chart, direction, _ = geometry(objective, function, query)
    chart = _carried_by_the_estimate(chart, objective)
    readiness = readiness_for(objective, effort)
    status = jnp.where(readiness == Status.CONVERGED, trail.status, readiness)
    # Where the data do not vary, c cannot move at all.
    wanted = lax.stop_gradient(query.target - chart.value)
    slack = (
        1e-6 * product(abs(chart.lhs), jnp.linalg.norm(chart.scale, axis=1))
        + 1e-6 * abs(wanted)
        + 16 * jnp.finfo(wanted.dtype).eps * product(abs(chart.lhs), abs(chart.centre))
    )
    unreachable = query.is_test & (abs(chart.change(chart.towards(wanted)) - wanted) > slack).any()
    status = jnp.where(unreachable & (readiness == Status.CONVERGED), Status.INFEASIBLE, status)
    lowest = jnp.where(query.is_test, trail.point.value, trail.lowest)
    searched = (status == Status.CONVERGED) | (status == Status.NO_OPTIMUM)
    status = jnp.where(searched & _beats_the_estimate(objective, lowest), Status.LOCAL_OPTIMUM, status)
    answered = (status == Status.CONVERGED) & (trail.inside == query.is_test)

    excess = jnp.maximum(trail.point.value - lax.stop_gradient(estimate.minimum), 0)
    at_level = ~query.is_test & (
        abs(excess - query.critical) < (1e-3 + 100 * chart.resolution) * query.critical
    )
    found = jnp.where(answered, jnp.append(trail.point.z, excess), 0)
    solution = known_root(_conditions, found, (objective, query, chart, direction, (at_level, answered)))
    solution = refusing_jumps(objective, solution)
    z, params = solution[:-1], chart.theta(solution[:-1])

    unresolved = (
        answered & query.is_test & _rests_on_rounding(*lax.stop_gradient((objective, chart, z, params)))
    )
    status, answered = jnp.where(unresolved, Status.NO_OPTIMUM, status), answered & ~unresolved

    heading = jnp.where(query.target == 0, 0, chart.change(direction))
    end = chart.value + jnp.where(
        answered, chart.change(z), jnp.where(heading == 0, 0, jnp.sign(heading) * jnp.inf)
    )
    listed = jnp.arange(MAX_CROSSINGS) < trail.num_crossings
    crossings = jnp.where(
        listed, chart.value[0] + jnp.where(listed, trail.crossings, 0) * heading[0], jnp.nan
    )
    if model.bounded and function is None:  # An end that a bound stopped is exactly that bound.
        rounding = (1e-8 + 100 * chart.resolution) * jnp.linalg.norm(chart.scale, axis=1)
        near = abs(params - model.bounds) < rounding * (1 + trail.distance)
        params = jnp.where(near[0], model.bounds[0], jnp.where(near[1], model.bounds[1], params))
        end = jnp.where(answered & ~at_level, product(chart.lhs, params), end)
        extremes = jnp.where(chart.lhs[:, None] == 0, 0, chart.lhs[:, None] * model.bounds)
        end = jnp.where(answered, end, jnp.clip(end, extremes.min(1).sum(1), extremes.max(1).sum(1)))
    if len(z) == 1 and function is None and not model.traits.smooth:
        frozen, slack = (
            lax.stop_gradient((objective, query)),
            2 * STEP_TOLERANCE * jnp.maximum(trail.distance, 1),
        )
        inside = jnp.where(
            trail.distance > slack,
            chart.theta((trail.distance - slack) * direction),
            frozen[0].estimate.params,
        )
        jump = _exact_jump(*frozen, inside, chart.theta((trail.distance + slack) * direction), effort)
        exact = product(chart.lhs, jump) + (end - lax.stop_gradient(end))
        end = jnp.where(answered & ~estimate.smooth, exact, end)
    crossings = jnp.where(
        answered & (jnp.arange(MAX_CROSSINGS) == trail.num_crossings - 1), end[0], crossings
    )

    failed = (status != Status.CONVERGED) & (status != Status.INFEASIBLE)
    return Answer(
        jnp.where(failed, jnp.nan, jnp.where(answered, solution[-1], jnp.inf)),
        jnp.where(answered, params, jnp.nan),
        chart.normals.any(1).sum(dtype=jnp.int32),
        jnp.where(status == Status.CONVERGED, end, jnp.nan),
        crossings,
        status.astype(jnp.int32),
    )


def _answer_all(objective: Objective, queries: Query, function: Function | None, effort: Effort) -> Answer:
    frozen = lax.stop_gradient((function, queries))
    trails = objective.by_route(lambda objective: explore_all(objective, *frozen, effort))
    return jax.vmap(lambda query, trail: _answer(objective, function, query, trail, effort))(queries, trails)


@functools.partial(jax.jit, static_argnames="effort")
def answer_queries(objective: Objective, queries: Query, function: Function | None, effort: Effort) -> Answer:
    if not has_group_means(objective.model):
        return _answer_all(*off_the_edge(objective, queries, function), function, effort)
    if function is not None:
        function = of_group_means(objective.model, function)
        answer = _answer_all(*off_the_edge(in_group_means(objective), queries, function), function, effort)
        return answer._replace(params=jax.vmap(grouping(objective.model).theta)(answer.params))

    def answer_one(query: Query) -> Answer:
        reduced, alone = of_contrast(objective, query.lhs), jax.tree.map(lambda field: field[None], query)
        answer = jax.tree.map(lambda field: field[0], _answer_all(reduced, alone, None, effort))
        return answer._replace(params=restricted(reduced, answer.params))

    return lax.map(answer_one, queries)


@functools.partial(jax.jit, static_argnames="effort")
def answer_point(objective: Objective, flat: Float[Array, " p"], effort: Effort) -> Answer:
    """The test of the whole parameter. If that is a root, it needs no estimate."""
    estimate = objective.estimate
    root = objective.replace(varies=jnp.ones_like(estimate.varies)).root(flat, effort)
    excess, df, status = 0 - 2 * root.log_ratio, root.rank, root.status
    if objective.overidentified or objective.model.bounded or objective.solver_method is not objective.method:
        no_estimate, beaten = estimate.status != Status.CONVERGED, _beats_the_estimate(objective, excess)
        status = first_verdict([(no_estimate, estimate.status), (beaten, Status.LOCAL_OPTIMUM)], status)
        excess = jnp.where(no_estimate | beaten, jnp.nan, jnp.maximum(excess - estimate.minimum, 0))
        df = jnp.minimum(df, len(flat))
    return Answer(excess, flat, df, flat[:0], flat[:0], status)
