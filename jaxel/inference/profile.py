"""Profiles of the statistic: its least value under a hypothesis, and where that crosses a critical value."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxel.inference.chart import Chart
from jaxel.inference.edges import in_group_means, of_contrast, off_the_edge, restricted
from jaxel.inference.estimate import refusing_jumps
from jaxel.inference.objective import Objective
from jaxel.inference.queries import Query, geometry, readiness_for, trails_of
from jaxel.models.group_means import grouping, has_group_means, of_group_means
from jaxel.models.model import Model
from jaxel.numerics.bisection import bisect
from jaxel.runtime.arrays import bitcast, each, in_turn, product, stop_gradient, xp
from jaxel.runtime.compiling import compiled, stepwise
from jaxel.runtime.execute import Effort
from jaxel.runtime.functions import Function
from jaxel.runtime.implicit import known_root
from jaxel.runtime.status import Status, first_verdict
from jaxel.search.path import JUMP_TOLERANCE, MAX_CROSSINGS, Trail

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
    ray = ray * stop_gradient(product(direction, z) / xp.where(at_level, product(direction, ray), 1))
    on_ray = chart.towards(chart.constraint(objective.estimate.params) - chart.value) + ray
    fixed = z - xp.where(query.is_test, chart.towards(query.target - chart.value), at_level * on_ray)
    fixed = fixed - (
        product(chart.free, fixed)
        + at_level * direction * (product(direction, fixed) - excess + query.critical)
    )
    return xp.where(answered, xp.append(product(chart.free, gradient) + fixed, statistic - excess), solution)


def _exact_jump(objective: Objective, query: Query, inside: Array, outside: Array, effort: Effort) -> Array:
    """With one parameter: the first float past the jump between two values of it."""
    bits = xp.dtype(f"int{xp.finfo(inside.dtype).bits}")

    def in_order(integers: Array) -> Array:
        """Maps the bits of floats to integers in the same order, and back."""
        return xp.where(integers < 0, xp.iinfo(bits).min - integers, integers)

    def as_float(position: Array) -> Array:
        value = bitcast(in_order(position), inside.dtype)
        return xp.where(abs(value) < xp.finfo(value.dtype).tiny, 0, value)

    def is_accepted(position: Array) -> Array:
        excess = -2 * objective.root(as_float(position), effort).log_ratio - objective.estimate.minimum
        return excess <= query.critical

    start = tuple(in_order(bitcast(end, bits)) for end in (inside, outside))
    last_in, first_out = bisect(is_accepted, start[0], start[1], halvings=bits.itemsize * 8)
    jump = xp.where(last_in == start[0], inside, as_float(xp.maximum(last_in, first_out)))
    return xp.clip(jump, *objective.model.parameters.bounds)


def _beats_the_estimate(objective: Objective, statistic: Float[Array, ""]) -> Bool[Array, ""]:
    estimate = objective.estimate
    margin = xp.where(estimate.smooth, _BELOW_SMOOTH + 100 * estimate.resolution, _BELOW_STEPS)
    return statistic < estimate.minimum - margin * (1 + estimate.minimum)


def _rests_on_rounding(objective: Objective, chart: Chart, z: Array, flat: Array) -> Bool[Array, ""]:
    """Whether the moments change much within the rounding error of c(θ), so are not those of its value."""
    model, estimate = objective.model, objective.estimate
    if model.traits.unique_root or model.traits.smooth is False or not objective.likelihood.has_rows:
        return xp.array(False)  # Ready-made moments are never so steep, and steps always are.
    nudge = chart.rounding(z) * product(chart.scale, chart.normals.sum(0))
    nudged = xp.where(xp.any(flat == chart.exact, 0), flat, flat + nudge)
    g, beside = each(lambda flat: model.rows(flat).g, xp.stack([flat, nudged]))
    return estimate.smooth & (estimate.varies & (abs(beside - g).max(0) > _UNRESOLVED * abs(g).max(0))).any()


def _carried_by_the_estimate(chart: Chart, objective: Objective) -> Chart:
    """The same chart. Where a moment does not vary, z cannot follow the data, so the centre does."""
    params = objective.estimate.params
    params = xp.where(objective.estimate.varies.all(), stop_gradient(params), params)
    value = chart.constraint(params)
    return chart._replace(
        centre=chart.centre + (params - stop_gradient(params)),
        value=chart.value + (value - stop_gradient(value)),
    )


def _answer(
    objective: Objective, function: Function | None, query: Query, trail: Trail, effort: Effort
) -> Answer:
    estimate, model = objective.estimate, objective.model
    chart, direction, _ = geometry(objective, function, query)
    chart = _carried_by_the_estimate(chart, objective)
    readiness = readiness_for(objective, effort)
    status = xp.where(readiness == Status.CONVERGED, trail.status, readiness)
    # Where the data do not vary, c cannot move at all.
    wanted = stop_gradient(query.target - chart.value)
    slack = (
        1e-6 * product(abs(chart.lhs), xp.linalg.norm(chart.scale, axis=1))
        + 1e-6 * abs(wanted)
        + 16 * xp.finfo(wanted.dtype).eps * product(abs(chart.lhs), abs(chart.centre))
    )
    unreachable = query.is_test & (abs(chart.change(chart.towards(wanted)) - wanted) > slack).any()
    status = xp.where(unreachable & (readiness == Status.CONVERGED), Status.INFEASIBLE, status)
    lowest = xp.where(query.is_test, trail.point.value, trail.lowest)
    searched = (status == Status.CONVERGED) | (status == Status.NO_OPTIMUM)
    status = xp.where(searched & _beats_the_estimate(objective, lowest), Status.LOCAL_OPTIMUM, status)
    answered = (status == Status.CONVERGED) & (trail.inside == query.is_test)

    excess = xp.maximum(trail.point.value - stop_gradient(estimate.minimum), 0)
    at_level = ~query.is_test & (
        abs(excess - query.critical) < (1e-3 + 100 * chart.resolution) * query.critical
    )
    found = xp.where(answered, xp.append(trail.point.z, excess), 0)
    solution = known_root(_conditions, found, (objective, query, chart, direction, (at_level, answered)))
    solution = refusing_jumps(objective, solution)
    z, params = solution[:-1], chart.theta(solution[:-1])

    unresolved = answered & query.is_test & _rests_on_rounding(*stop_gradient((objective, chart, z, params)))
    status, answered = xp.where(unresolved, Status.NO_OPTIMUM, status), answered & ~unresolved

    heading = xp.where(query.target == 0, 0, chart.change(direction))
    end = chart.value + xp.where(
        answered, chart.change(z), xp.where(heading == 0, 0, xp.sign(heading) * xp.inf)
    )
    listed = xp.arange(MAX_CROSSINGS) < trail.num_crossings
    crossings = xp.where(listed, chart.value[0] + xp.where(listed, trail.crossings, 0) * heading[0], xp.nan)
    if model.parameters.bounded and function is None:  # An end that a bound stopped is exactly that bound.
        rounding = (1e-8 + 100 * chart.resolution) * xp.linalg.norm(chart.scale, axis=1)
        near = abs(params - model.parameters.bounds) < rounding * (1 + trail.distance)
        params = xp.where(
            near[0], model.parameters.bounds[0], xp.where(near[1], model.parameters.bounds[1], params)
        )
        end = xp.where(answered & ~at_level, product(chart.lhs, params), end)
        extremes = xp.where(chart.lhs[:, None] == 0, 0, chart.lhs[:, None] * model.parameters.bounds)
        end = xp.where(answered, end, xp.clip(end, extremes.min(1).sum(1), extremes.max(1).sum(1)))
    if len(z) == 1 and function is None and not model.traits.smooth:
        frozen, slack = (
            stop_gradient((objective, query)),
            2 * JUMP_TOLERANCE * xp.maximum(trail.distance, 1),
        )
        inside = xp.where(
            trail.distance > slack,
            chart.theta((trail.distance - slack) * direction),
            frozen[0].estimate.params,
        )
        jump = _exact_jump(*frozen, inside, chart.theta((trail.distance + slack) * direction), effort)
        exact = product(chart.lhs, jump) + (end - stop_gradient(end))
        end = xp.where(answered & ~estimate.smooth, exact, end)
    crossings = xp.where(answered & (xp.arange(MAX_CROSSINGS) == trail.num_crossings - 1), end[0], crossings)

    failed = (status != Status.CONVERGED) & (status != Status.INFEASIBLE)
    return Answer(
        xp.where(failed, xp.nan, xp.where(answered, solution[-1], xp.inf)),
        xp.where(answered, params, xp.nan),
        chart.normals.any(1).sum(dtype=xp.int32),
        xp.where(status == Status.CONVERGED, end, xp.nan),
        crossings,
        status.astype(xp.int32),
    )


@compiled
def _of_means(model: Model, means: Float[Array, "queries p"]) -> Float[Array, "queries p"]:
    return jax.vmap(grouping(model).theta)(means)


def _answer_all(objective: Objective, queries: Query, function: Function | None, effort: Effort) -> Answer:
    frozen = stop_gradient((function, queries))
    trails = objective.by_route(lambda objective: trails_of(objective, *frozen, effort))
    return each(lambda pair: _answer(objective, function, pair[0], pair[1], effort), (queries, trails))


@stepwise("effort")
def answer_queries(objective: Objective, queries: Query, function: Function | None, effort: Effort) -> Answer:
    if not has_group_means(objective.model):
        return _answer_all(*off_the_edge(objective, queries, function), function, effort)
    if function is not None:
        function = of_group_means(objective.model, function)
        answer = _answer_all(*off_the_edge(in_group_means(objective), queries, function), function, effort)
        return answer._replace(params=_of_means(objective.model, answer.params))

    def answer_one(query: Query) -> Answer:
        reduced, alone = of_contrast(objective, query.lhs), jax.tree.map(lambda field: field[None], query)
        answer = jax.tree.map(lambda field: field[0], _answer_all(reduced, alone, None, effort))
        return answer._replace(params=restricted(reduced, answer.params))

    return in_turn(answer_one, queries)


@stepwise("effort")
def answer_point(objective: Objective, flat: Float[Array, " p"], effort: Effort) -> Answer:
    """The test of the whole parameter. If that is a root, it needs no estimate."""
    estimate = objective.estimate
    root = objective.replace(varies=xp.ones_like(estimate.varies)).root(flat, effort)
    excess, df, status = 0 - 2 * root.log_ratio, root.rank, root.status
    if not objective.estimate_is_root or objective.solver_method is not objective.method:
        no_estimate, beaten = estimate.status != Status.CONVERGED, _beats_the_estimate(objective, excess)
        status = first_verdict([(no_estimate, estimate.status), (beaten, Status.LOCAL_OPTIMUM)], status)
        excess = xp.where(no_estimate | beaten, xp.nan, xp.maximum(excess - estimate.minimum, 0))
        df = xp.minimum(df, len(flat))
    return Answer(excess, flat, df, flat[:0], flat[:0], status)
