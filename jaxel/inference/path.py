"""Following the profile of the statistic along a path, up to a goal or to where it crosses a level.

Estimates, tests, interval ends, confidence sets and resamples are all such paths. Each probe minimises over
the free directions, starting from a prediction, so that the search stays inside the hull. Where a start is
outside it, the path begins with moments shifted to balance there, and withdraws the shift by degrees.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.inference.chart import Chart
from jaxel.inference.minimise import Point, descend, scatter
from jaxel.inference.objective import Objective
from jaxel.runtime.arrays import choose, product
from jaxel.runtime.execute import Effort
from jaxel.runtime.status import RUNNING, UNDECIDED, Status, first_verdict

MAX_CROSSINGS = 7
STEP_TOLERANCE = 1e-4
"""In standard errors: how closely a crossing is located if the moments are step functions."""

_QUADRATIC = 6  # Within this many standard errors, the curvature is taken to be the same.
_NARROWEST_PEAK = 1e-7  # In standard errors.
_UNRESOLVED_PEAK = 0.1  # The bend between two probes, as a share of their height.
FINE_STRIDE = 0.25
_FAR = 100
_MAX_PROBES = 600
_BRIEF_PROBES = 10


class Path(NamedTuple):
    """At distance t, z is about `origin + (t - start) direction`, and the moments lack (1 - t) `shift`."""

    origin: Float[Array, " p"]
    direction: Float[Array, " p"]
    start: Float[Array, ""]
    """Negative on the way back to the estimate, which ends at 0 or at the first crossing."""
    goal: Float[Array, ""]
    """Infinite when looking for crossings."""
    stride: Float[Array, ""]
    """The first, towards a finite goal."""
    critical: Float[Array, ""]
    """The level, above the minimum, at which to stop."""
    scan: Bool[Array, ""]
    """Whether to go on past a crossing, to look for more."""
    shift: Float[Array, " q"]
    persist: Bool[Array, ""]
    """Whether to take shorter strides if the first is infeasible."""
    home: Point
    """An optimum that need not be found again."""

    @classmethod
    def settling(
        cls,
        objective: Objective,
        chart: Chart,
        origin: Array,
        home: Point,
        persist: Array,
        counts: Array | None = None,
    ) -> "Path":
        """The path that only minimises over the free directions."""
        problem = objective.model.rows(objective.model.confine(chart.theta(origin))[0])
        problem = problem if counts is None else problem._replace(counts=counts)
        zero = jnp.zeros((), origin.dtype)
        shift = jnp.nan_to_num(problem.total / problem.size, posinf=0, neginf=0)
        return cls(
            origin,
            0 * origin,
            zero,
            zero + 1,
            zero + 1,
            zero + jnp.inf,
            jnp.array(False),
            shift,
            persist,
            home,
        )


class Trail(NamedTuple):
    """Where a path led. Its status is `INFEASIBLE` if the hull's edge stopped it short of a finite goal."""

    point: Point
    distance: Float[Array, ""]
    """Of `point`: at the goal, or the last crossing outwards."""
    crossings: Float[Array, " 7"]
    """Out, in, out, ..."""
    num_crossings: Int[Array, ""]
    status: Int[Array, ""]
    lowest: Float[Array, ""]
    """The least statistic of any probe."""
    ended_feasible: Bool[Array, ""]

    @property
    def inside(self) -> Bool[Array, ""]:
        return self.num_crossings % 2 == 0

    @classmethod
    def blank(cls, objective: Objective, chart: Chart) -> "Trail":
        point = Point.untried(jnp.zeros_like(chart.centre), chart.free / 2, len(objective.estimate.varies))
        return cls(
            point,
            jnp.zeros_like(point.value),
            jnp.full(MAX_CROSSINGS, point.value),
            jnp.int32(0),
            jnp.int32(RUNNING),
            point.value,
            jnp.array(False),
        )


class _Walk(NamedTuple):
    trail: Trail
    near: Point
    """The last point on this side of the level."""
    near_distance: Float[Array, ""]
    far_distance: Float[Array, ""]
    """Of the nearest point beyond the level. It may have been a poor local minimum, so it can be passed."""
    velocity: Float[Array, " p"]
    stride: Float[Array, ""]
    distance: Float[Array, ""]
    """To probe next."""
    blocked: Bool[Array, ""]
    """Whether the last probe was infeasible."""
    probes: Int[Array, ""]


class _Reading(NamedTuple):
    """What a probe says about the profile."""

    point: Point
    polished: Point
    """After the step that `point` had yet to take."""
    excess: Float[Array, ""]
    velocity: Float[Array, " p"]
    slope: Float[Array, ""]
    newton: Float[Array, ""]
    """Where the root of the statistic, continued in a line, meets the level. NaN if it is heading away."""
    feasible: Bool[Array, ""]
    beyond: Bool[Array, ""]
    """Whether it is on the other side of the level."""
    walled: Bool[Array, ""]
    """Whether even the shortest stride is infeasible."""


def _recorded(trail: Trail, point: Point, distance: Array) -> Trail:
    """With one more crossing. When there is no room, the last gap is closed instead."""
    full, outwards = trail.num_crossings == MAX_CROSSINGS, trail.inside
    crossings = jnp.where(jnp.arange(MAX_CROSSINGS) == trail.num_crossings, distance, trail.crossings)
    point, distance = choose(outwards, (point, distance), (trail.point, trail.distance))
    count = trail.num_crossings + jnp.where(full, -1, 1).astype(jnp.int32)
    return trail._replace(point=point, distance=distance, crossings=crossings, num_crossings=count)


def horizon(dtype: Any) -> float:
    """In standard errors. A set that reaches it is taken to be unbounded."""
    return float(jnp.finfo(dtype).eps) ** -0.45


def _width(distance: Float[Array, ""]) -> Float[Array, ""]:
    """Of a valley, relative to that at the estimate."""
    return jnp.maximum(abs(distance) / _QUADRATIC, 1)


@dataclasses.dataclass(frozen=True)
class _Follower:
    objective: Objective
    chart: Chart
    path: Path
    effort: Effort
    counts: Float[Array, " n"] | None
    precise: bool

    @property
    def smooth(self) -> bool:
        return bool(self.objective.model.traits.smooth)

    @property
    def has_goal(self) -> Bool[Array, ""]:
        return self.path.goal < jnp.inf

    @property
    def returning(self) -> Bool[Array, ""]:
        return self.path.start < 0

    @property
    def goal(self) -> Float[Array, ""]:
        """Without one, the horizon, or the estimate on the way back."""
        return jnp.where(self.has_goal, self.path.goal, ~self.returning * horizon(self.path.goal.dtype))

    def shortest(self, now: _Walk) -> Float[Array, ""]:
        """The least stride that means anything."""
        return jnp.maximum(abs(now.distance), 1) * (
            1e-11 + self.chart.resolution if self.smooth else STEP_TOLERANCE
        )

    def untried(self, z: Float[Array, " p"], distance: Float[Array, ""]) -> Point:
        return Point.untried(z, self.chart.free / 2 * _width(distance) ** 2, len(self.path.shift))

    def start(self, trail: Trail) -> _Walk:
        path, has_goal = self.path, self.has_goal
        wald = jnp.sqrt(path.critical)
        stride = jnp.where(path.scan, FINE_STRIDE, jnp.where(has_goal, path.stride, 2 * wald))
        first = jnp.where(path.start > 0, stride / 16, jnp.where(has_goal, stride, jnp.minimum(stride, wald)))
        homewards = jnp.where(self.returning, product(self.chart.free, path.origin) / path.start, 0)
        return _Walk(
            trail=trail._replace(status=jnp.int32(RUNNING)),
            near=self.untried(path.origin, path.start),
            near_distance=path.start,
            far_distance=jnp.full_like(stride, jnp.inf),
            velocity=path.direction + homewards,
            stride=stride,
            distance=jnp.minimum(path.start + first, self.goal),
            blocked=jnp.array(False),
            probes=jnp.int32(0),
        )

    def probe(self, now: _Walk) -> Point:
        """Minimises over the free directions at `now.distance`."""
        objective, chart, path, near = self.objective, self.chart, self.path, now.near
        level = objective.estimate.minimum + path.critical

        def statistic(z: Array) -> tuple[Array, tuple[Array, Array]]:
            root = objective.root(chart.theta(z), self.effort, self.counts, path.shift * (1 - now.distance))
            value = jnp.where(root.status == Status.CONVERGED, -2 * root.log_ratio, jnp.inf)
            return value, (objective.multiplier_sign * root.multiplier, root.status == UNDECIDED)

        def tolerance(value: Array) -> Array:
            """Loose while the answer is still far off."""
            miss = jnp.where(self.has_goal, now.distance < path.goal, jnp.minimum(abs(value - level), 1))
            tightest = ((1e-17 if self.precise else 1e-10) + chart.resolution**2) * (1 + value)
            return tightest + miss * jnp.minimum(miss, 0.01)

        z = (
            near.z
            + (now.distance - now.near_distance) * now.velocity
            + (near.settled & ~now.blocked) * near.step
        )
        on_path = path.origin + (now.distance - path.start) * path.direction
        z = on_path + product(chart.free, z - on_path)
        # Valleys widen with distance. Too long a first step is soon mended; too short a one looks settled.
        widening = _width(now.distance) / _width(now.near_distance)
        start = Point.untried(z, near.inverse * widening**2, len(path.shift))._replace(doubt=near.doubt)
        if self.smooth:
            max_steps = (20 if self.effort == Effort.BRIEF else 100) + 5 * len(z)
            return descend(statistic, start, chart.free, tolerance, chart.resolution, path.home, max_steps)
        enough = jnp.where(~self.has_goal & now.trail.inside, level, -jnp.inf)
        free = None if chart.lhs.shape == (1, 1) and chart.function is None else chart.free
        return scatter(statistic, start, free, enough, 1e-7 if self.precise else STEP_TOLERANCE)

    def read(self, now: _Walk, point: Point) -> _Reading:
        path, near, t, inside = self.path, now.near, now.distance, now.trail.inside
        gap, feasible = t - now.near_distance, point.value < jnp.inf
        stepped = point._replace(
            z=point.z + product(self.chart.free, point.step), value=point.value - point.gain
        )
        polished = choose(point.settled, stepped, point)
        excess = jnp.maximum(polished.value - self.objective.estimate.minimum, 0)

        secant = (polished.z - near.z - near.settled * near.step) / gap
        measurable = feasible & self.smooth & (gap > jnp.maximum(1e-3 * now.stride, 100 * self.shortest(now)))
        # Only the free part is estimated, so that rounding cannot move z off the path.
        velocity = path.direction + product(self.chart.free, jnp.where(measurable, secant, now.velocity))
        slope = product(point.gradient, velocity)
        approaching = feasible & ~self.has_goal & jnp.where(inside, slope > 0, slope < 0)
        newton = jnp.where(approaching, t + 2 * (jnp.sqrt(excess * path.critical) - excess) / slope, jnp.nan)

        # The edge of the hull need not be located closely if it is far short of the goal, or outside the set.
        hopeless = 1e-5 * self.has_goal * jnp.minimum(self.goal - t, jnp.maximum(t, 1))
        narrowest = jnp.where(inside, jnp.maximum(self.shortest(now), hopeless), 0.03 * t)
        walled = ~feasible & ((gap <= narrowest) | ~path.persist)
        beyond = feasible & ((excess > path.critical) == inside)
        return _Reading(point, polished, excess, velocity, slope, newton, feasible, beyond, walled)

    def conclude(self, now: _Walk, seen: _Reading) -> tuple[Trail, Bool[Array, ""]]:
        """The trail after this probe, and whether it has crossed the level."""
        path, has_goal, t, point, inside = (
            self.path,
            self.has_goal,
            now.distance,
            seen.point,
            now.trail.inside,
        )
        gap = t - now.near_distance
        near_enough = (5e-5 + 4 * self.chart.resolution) * jnp.minimum(path.critical, 4)  # Newton squares it.
        on_level = (
            point.settled & jnp.isfinite(seen.newton) & (abs(seen.excess - path.critical) < near_enough)
        )
        jumped = seen.beyond & (has_goal | (gap <= self.shortest(now)))
        at_edge = seen.walled & inside & ~has_goal
        # So far out, what stops a statistic that is still low is overflow or rounding, unless it is a bound.
        endless = at_edge & (t > _FAR) & ~self.objective.model.confine(self.chart.linear_theta(point.z))[1]
        crossed = on_level | jumped | (at_edge & ~endless)

        place = jnp.where(on_level, seen.newton, jnp.where(seen.feasible, t, now.near_distance))
        located = choose(
            seen.feasible, seen.polished._replace(z=seen.polished.z + (place - t) * seen.velocity), now.near
        )
        trail = choose(crossed, _recorded(now.trail, located, place), now.trail)
        trail = choose(has_goal, trail._replace(point=located, distance=t), trail)
        trail = trail._replace(lowest=jnp.minimum(trail.lowest, point.value), ended_feasible=seen.feasible)

        arrived = (t == self.goal) & (
            seen.walled | seen.feasible & ~seen.beyond & (point.settled | ~has_goal)
        )
        stuck = (gap == 0) & (now.probes > 0) & (point.value >= now.near.value)
        spent = (
            now.probes >= (_BRIEF_PROBES if self.effort == Effort.BRIEF else _MAX_PROBES)
        ) | ~path.persist
        verdicts = [
            (crossed & seen.feasible & ~point.settled & ~has_goal, Status.NO_OPTIMUM),
            (seen.walled & has_goal, Status.INFEASIBLE),
            (arrived | endless | (crossed & (~path.scan | self.returning)), Status.CONVERGED),
            (stuck | spent, Status.NO_OPTIMUM),
        ]
        status = first_verdict(verdicts, RUNNING)
        failed = status == Status.NO_OPTIMUM
        doubtful = point.doubt & (failed | seen.walled & inside & path.persist) | failed & (
            self.effort == Effort.BRIEF
        )
        return trail._replace(status=jnp.where(doubtful, UNDECIDED, status)), crossed

    def may_hide_a_crossing(self, now: _Walk, seen: _Reading) -> Bool[Array, ""]:
        """Whether the profile bends enough, between two probes on one side, for a scan to go back."""
        gap, critical = now.distance - now.near_distance, self.path.critical
        slope, excess = (
            product(now.near.gradient, seen.velocity),
            now.near.value - self.objective.estimate.minimum,
        )
        excess = jnp.where((now.near_distance == 0) & (excess == jnp.inf), 0, excess)  # At the estimate.
        bend = abs(seen.excess - excess - gap * (seen.slope + slope) / 2) + gap * abs(seen.slope - slope) / 4
        clearance = jnp.minimum(abs(seen.excess - critical), abs(excess - critical))
        # Past an infeasible stretch, a profile that is already rising has been lower.
        overshot = ~now.trail.inside & (seen.slope > 0) & (gap > 0.01 * now.distance)
        bends = jnp.where(excess < jnp.inf, bend > 0.05 + clearance / 20, overshot)
        # With a useless instrument the profile is a spike, far nearer than a standard error.
        peaked = (
            (slope >= 0) & (seen.slope < 0) & (bend > _UNRESOLVED_PEAK * jnp.maximum(excess, seen.excess))
        )
        levelled_off = (now.near_distance == 0) & (seen.excess < gap**2 / 4)
        peaked = (peaked | levelled_off) & now.trail.inside & (gap > _NARROWEST_PEAK)
        return self.path.scan & self.smooth & (((gap > 0.01) & bends) | peaked)

    def walk(self, now: _Walk) -> _Walk:
        seen = self.read(now, self.probe(now))
        trail, crossed = self.conclude(now, seen)
        t, gap, same_side = now.distance, now.distance - now.near_distance, seen.feasible & ~seen.beyond
        # Outside the set, a scan strides on through an infeasible stretch in a straight line from the
        # estimate. The valley's shape beside the hull's edge says nothing about what lies past it.
        lost = seen.walled | (~seen.feasible & ~now.trail.inside & (now.near.value == jnp.inf))
        rough = same_side & ~crossed & self.may_hide_a_crossing(now, seen)
        advanced = (same_side & ~rough) | crossed | lost

        blind = self.untried(t * self.path.direction, t)
        near = choose(advanced, choose(seen.feasible, seen.point, blind), now.near)._replace(
            doubt=seen.point.doubt
        )
        lower, upper = jnp.where(advanced, t, now.near_distance), jnp.where(seen.beyond, t, now.far_distance)
        upper = jnp.where(crossed | lost | (lower >= upper), jnp.inf, upper)

        stride = jnp.select([rough, seen.feasible], [gap / 2, jnp.maximum(now.stride, 2 * gap)], gap / 4)
        growth = jnp.select([abs(lower) < 100, abs(lower) < 1e4], [0.25, 1.0], 4.0)
        scanning = jnp.maximum(FINE_STRIDE, jnp.maximum(lower * growth, -lower * growth / (1 + growth)))
        stride = jnp.where(lost, scanning, jnp.where(self.path.scan, jnp.minimum(stride, scanning), stride))
        halfway = jnp.maximum((lower + upper) / 2, lower + self.shortest(now) / 2)
        following = jnp.where(~crossed & (seen.newton > lower) & (seen.newton < upper), seen.newton, halfway)
        following = jnp.minimum(following, jnp.minimum(lower + stride, self.goal))
        velocity = jnp.where(advanced | (now.probes == 0), seen.velocity, now.velocity)
        velocity = jnp.where(lost, self.path.direction, velocity)
        return _Walk(trail, near, lower, upper, velocity, stride, following, ~seen.feasible, now.probes + 1)


def follow(
    objective: Objective,
    chart: Chart,
    path: Path,
    trail: Trail,
    effort: Effort,
    counts: Float[Array, " n"] | None = None,
    precise: bool = False,
) -> Trail:
    """Adds to the crossings of `trail`. With `precise`, an optimum's place matters, not just its value."""
    follower = _Follower(objective, chart, path, effort, counts, precise)
    return lax.while_loop(lambda now: now.trail.status == RUNNING, follower.walk, follower.start(trail)).trail
