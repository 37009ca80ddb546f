"""Searching out the answer to each query: one path, then other starts or a wider scan if it leaves doubt."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.dual.divergences import Divergence
from jaxel.inference.chart import Chart
from jaxel.inference.estimate import NUDGE
from jaxel.inference.objective import Objective
from jaxel.inference.path import FINE_STRIDE, MAX_CROSSINGS, Path, Trail, follow, horizon
from jaxel.inference.restarts import NUM_RESTARTS, Survey, restart, survey
from jaxel.runtime.arrays import choose
from jaxel.runtime.execute import Effort
from jaxel.runtime.functions import Function
from jaxel.runtime.status import UNDECIDED, Status

_FIRST_STRIDE = 6  # In standard errors.
_FEWEST_RESTARTS = 4
_MAX_RESTARTS = 4 * NUM_RESTARTS
_SUSPECT = 2  # A set that reaches this many times as far as Wald's may have other pieces.
_FAR_TEST = 1e4  # In standard errors.


class Query(NamedTuple):
    """A test that c(θ) = `target`, or the end of a set as c(θ) moves from the estimate along `target`.

    Queries 2i and 2i + 1 are the two ends of one interval.
    """

    lhs: Float[Array, "*queries k p"]
    target: Float[Array, "*queries k"]
    critical: Float[Array, "*queries"]
    """For a test, a statistic past which it need not be followed."""
    is_test: Bool[Array, "*queries"]
    scan: Bool[Array, "*queries"]
    """Whether to look for every piece of the set, even if nothing suggests that it has several."""
    wanted: Bool[Array, "*queries"]


class _Stage(enum.IntEnum):
    """A scan follows one valley of the profile, but with weak instruments a half-line can lie in another."""

    OUTWARDS = 0
    FAR_TEST = 1
    """Of a distant value, if the scan rejected any. A test tries other valleys."""
    RETURN = 2
    """From a distant value that is accepted, to where its piece of the set begins."""


class _Agenda(NamedTuple):
    trails: Trail
    waiting: Bool[Array, " queries"]
    scan: Bool[Array, " queries"]
    stage: Int[Array, ""]
    """Of the first query that is waiting."""
    last_z: Float[Array, " p"]
    """Where the previous stage ended."""


class _Exploration(NamedTuple):
    best: Trail
    survey: Survey
    restarts: Int[Array, ""]
    """How many have been made, or -1 before a test retraces its path."""
    last: Int[Array, ""]
    """The number of restarts at which to stop."""
    going_out: Bool[Array, ""]


def _is_convex(objective: Objective, function: Function | None) -> bool:
    method, model = objective.method, objective.model
    if function is not None or not isinstance(method, Divergence) or not method.stationary:
        return False
    return model.traits.convex and not model.clustered and model.observations.sampling_weights is None


def readiness_for(objective: Objective, effort: Effort) -> Int[Array, ""]:
    """The estimate's status, except that moments of deficient rank need the full effort."""
    status = objective.estimate.status
    deficient = (status == Status.CONVERGED) & ~objective.estimate.varies.all() & (effort < Effort.FULL)
    return jnp.where(deficient, UNDECIDED, status)


def geometry(objective: Objective, function: Function | None, query: Query) -> tuple[Chart, Array, Array]:
    """The chart, the unit direction of the path, and the distance to a test's hypothesis."""
    chart, model = Chart.of(objective, query.lhs, function), objective.model
    sets_one = (query.lhs != 0) & ((query.lhs != 0).sum(1) == 1)[:, None] & query.is_test & (function is None)
    values = jnp.where(sets_one, query.target[:, None] / query.lhs, -jnp.inf).max(0, keepdims=True)
    chart = chart._replace(
        exact=lax.stop_gradient(jnp.vstack([values, model.bounds]) if model.bounded else values)
    )
    shortest = lax.stop_gradient(
        chart.towards(jnp.where(query.is_test, query.target - chart.value, query.target))
    )
    distance = jnp.linalg.norm(shortest)
    return chart, shortest / jnp.where(distance > 0, distance, 1), distance


def _explore(
    objective: Objective, function: Function | None, query: Query, effort: Effort, stage: Array, last_z: Array
) -> Trail:
    """Follows the path from the estimate, then checks its end against other starts at the same distance."""
    chart, direction, distance = geometry(objective, function, query)
    far_test, returning = stage == _Stage.FAR_TEST, stage == _Stage.RETURN
    far = min(_FAR_TEST, horizon(distance.dtype))
    query = choose(
        far_test, query._replace(critical=query.critical + jnp.inf, is_test=far_test, scan=~far_test), query
    )
    direction, distance = jnp.where(returning, -direction, direction), jnp.where(far_test, far, distance)
    blank, zero, p = Trail.blank(objective, chart), jnp.zeros_like(distance), len(direction)
    goal = jnp.where(query.is_test, distance, jnp.where(distance > 0, jnp.inf, 0))
    origin = jnp.where(returning, last_z, NUDGE * objective.model.bounded * chart.free.sum(1))
    no_shift = jnp.zeros(objective.estimate.varies.shape, direction.dtype)
    outwards = Path(
        origin=origin,
        direction=direction,
        start=zero - returning * far,
        goal=goal,
        stride=zero + _FIRST_STRIDE,
        critical=query.critical,
        scan=query.scan,
        shift=no_shift,
        persist=jnp.array(True),
        home=blank.point,
    )
    if p == 1 or _is_convex(objective, function) or not objective.model.traits.smooth:
        return follow(objective, chart, outwards, blank, effort)

    def surveyed(trail: Trail) -> Survey:
        found = survey(objective, chart, trail)
        # Nothing is left to check if the statistic passed a test's limit, or the set has no end.
        has_point = trail.inside == query.is_test
        return found._replace(risky=found.risky & has_point & chart.free.any() & (trail.status != UNDECIDED))

    if effort == Effort.BRIEF:
        trail = follow(objective, chart, outwards, blank, effort)
        return trail._replace(status=jnp.where(surveyed(trail).risky, UNDECIDED, trail.status))

    def leg(now: _Exploration) -> _Exploration:
        best, going_out = now.best, now.going_out
        resumed = outwards._replace(origin=best.point.z, start=best.distance)
        through = direction * jnp.where(query.is_test, goal, best.distance)
        # A test's long first stride may have left the valley that the estimate is in.
        retracing = ~going_out & (now.restarts < 0)
        path = lax.cond(
            going_out | retracing,
            lambda: choose(
                now.restarts > 0,
                resumed,
                choose(retracing, outwards._replace(stride=zero + FINE_STRIDE), outwards),
            ),
            lambda: restart(objective, chart, best, now.survey, through, now.restarts % NUM_RESTARTS),
        )
        trail = follow(objective, chart, path, choose(going_out, best, blank), effort)

        margin = (1e-6 + 100 * chart.resolution) * (1 + trail.point.value)
        lower = (trail.point.value < best.point.value - margin) | (best.status != Status.CONVERGED)
        improved = ~going_out & (trail.status == Status.CONVERGED) & (trail.num_crossings == 0) & lower
        # An end that another start gets below is not the end: the path goes on from there.
        reopened = best._replace(
            point=trail.point, num_crossings=best.num_crossings - ~query.is_test, status=trail.status
        )
        reopened = reopened._replace(distance=jnp.where(query.is_test, goal, best.distance))
        undecided = (trail.status == UNDECIDED) & (best.status != Status.CONVERGED)
        best = choose(going_out | undecided, trail, choose(improved, reopened, best))
        found = lax.cond(going_out | improved, surveyed, lambda _: now.survey, best)
        restarts = now.restarts + ~going_out
        # A few starts suffice if they all lead home. After an improvement, every start gets another turn.
        strayed = (trail.status != Status.CONVERGED) | (trail.num_crossings > 0)
        strayed &= ~(trail.point.homing & (trail.distance == 1))
        strayed |= trail.point.settled & (trail.point.value > best.point.value + 100 * margin)
        last = jnp.where(going_out, _FEWEST_RESTARTS, jnp.maximum(now.last, strayed * NUM_RESTARTS))
        last = jnp.where(
            improved | (going_out & (restarts > 0)), jnp.minimum(restarts + NUM_RESTARTS, _MAX_RESTARTS), last
        )
        last = jnp.where(undecided | (going_out & ~found.risky), -1, last)
        return _Exploration(best, found, restarts, last, improved & ~query.is_test)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(surveyed, blank))
    start = _Exploration(
        blank,
        nothing,
        -(query.is_test & (distance < _FIRST_STRIDE)).astype(jnp.int32),
        jnp.int32(0),
        jnp.array(True),
    )
    return lax.while_loop(lambda now: now.going_out | (now.restarts < now.last), leg, start).best


def _with_half_line(trail: Trail, back: Trail) -> Trail:
    """Adds the values that `back` passed on its way in from afar, and all beyond them."""
    begins = jnp.where(back.inside, 0, -back.distance)
    places = jnp.arange(MAX_CROSSINGS)
    before = ((places < trail.num_crossings) & (trail.crossings < begins)).sum(dtype=jnp.int32)
    return trail._replace(
        crossings=jnp.where(places == before, begins, trail.crossings),
        num_crossings=jnp.minimum(before + before % 2, MAX_CROSSINGS - 1),
        status=back.status,
        lowest=jnp.minimum(trail.lowest, back.lowest),
    )


def _after_stage(
    objective: Objective, query: Query, stage: Array, earlier: Trail, found: Trail
) -> tuple[Trail, Int[Array, ""]]:
    """The query's trail so far, and the stage that comes next. `OUTWARDS` is that of the next query."""
    outwards, far_test = stage == _Stage.OUTWARDS, stage == _Stage.FAR_TEST
    converged = found.status == Status.CONVERGED
    rejects = found.num_crossings > 0
    # A scan that left the hull for good shows that the parameter is well identified.
    doubtful = outwards & query.scan & ~query.is_test & converged & rejects & found.ended_feasible
    # A scan from afar would stride over a gap so near the estimate, and take it to be closed.
    doubtful &= ~(found.inside & (found.crossings[jnp.maximum(found.num_crossings - 1, 0)] < FINE_STRIDE))
    accepted = far_test & converged & (found.point.value - objective.estimate.minimum <= query.critical)
    trail = choose(outwards, found, choose(far_test, earlier, _with_half_line(earlier, found)))
    return trail, jnp.where(doubtful | accepted, stage + 1, jnp.int32(_Stage.OUTWARDS))


def explore_all(objective: Objective, function: Function | None, queries: Query, effort: Effort) -> Trail:
    """One query at a time. If either end of an interval suggests other pieces, both are scanned."""
    count = len(queries.critical)
    may_split = bool(objective.model.traits.smooth) and not _is_convex(objective, function)
    has_valleys = may_split and len(objective.estimate.params) > 1 and effort != Effort.BRIEF

    def answer_next(now: _Agenda) -> _Agenda:
        index, stage = now.waiting.argmax(), now.stage if has_valleys else jnp.int32(_Stage.OUTWARDS)
        query, earlier = jax.tree.map(
            lambda field: field[index], (queries._replace(scan=now.scan), now.trails)
        )
        trail = found = _explore(objective, function, query, effort, stage, now.last_z)
        if has_valleys:
            trail, stage = _after_stage(objective, query, stage, earlier, found)
        far = (trail.num_crossings == 0) | (trail.distance**2 > _SUSPECT**2 * query.critical)
        suspect = (
            may_split & ~query.is_test & ~query.scan & (far | (objective.estimate.rival < query.critical))
        )
        if effort == Effort.BRIEF:
            trail, suspect = trail._replace(status=jnp.where(suspect, UNDECIDED, trail.status)), False
        again = suspect & (jnp.arange(count) // 2 == index // 2) & queries.wanted
        trails = jax.tree.map(
            lambda fields, field: lax.dynamic_update_index_in_dim(fields, field, index, 0), now.trails, trail
        )
        finished = (jnp.arange(count) == index) & (stage == _Stage.OUTWARDS)
        return _Agenda(trails, (now.waiting & ~finished) | again, now.scan | again, stage, found.point.z)

    blank = Trail.blank(objective, Chart.unconstrained(objective))._replace(
        status=jnp.int32(Status.CONVERGED)
    )
    waiting = queries.wanted & (readiness_for(objective, effort) == Status.CONVERGED)
    # With no finite critical value, even infeasible values are accepted.
    waiting &= queries.is_test | (queries.critical < jnp.inf)
    trails = jax.tree.map(lambda field: jnp.broadcast_to(field, (count, *field.shape)), blank)
    agenda = _Agenda(trails, waiting, queries.scan, jnp.int32(_Stage.OUTWARDS), blank.point.z)
    return lax.while_loop(lambda now: now.waiting.any(), answer_next, agenda).trails
