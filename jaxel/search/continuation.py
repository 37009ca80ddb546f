"""Following a profile along a path, by predictor-corrector continuation (Allgower and Georg 1990).

The predictor extends the secant through the last two minima, which keeps the search clear of walls. The
corrector minimises over the free directions. A crossing of the level is found by Newton's method on the
profile's square root, which is nearly straight, safeguarded by bisection.
"""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array, Int

from jaxel.runtime.arrays import choose, product, while_loop, xp
from jaxel.runtime.execute import Effort
from jaxel.runtime.status import RUNNING, UNDECIDED, Status, first_verdict
from jaxel.search.cloud import scatter
from jaxel.search.descent import descend
from jaxel.search.landscape import Flag, Jagged, Landscape, Place, Point, Scalar
from jaxel.search.path import FINE_STRIDE, JUMP_TOLERANCE, Mode, Path, Trail, horizon

# Distances are in standard errors, and values on the scale of chi-square.
_QUADRATIC_WITHIN = 6  # Further out, valleys are taken to widen in proportion.
_SHORTEST_STRIDE = 1e-11
_RESUMING_SHARE = 1 / 16  # Of the usual stride, for a path that goes on from a crossing.
_SHRINK_AT_WALL = 0.25
_SECANT_SHARE, _SECANT_STRIDES = (
    1e-3,
    100,
)  # A secant needs this share of a stride, and so many of the shortest.
_LEVEL_TOLERANCE = 5e-5  # As a share of the level. Newton's last step squares it.
_HIGH_LEVEL = 4  # Above it, that tolerance grows no more.
_WALL_SHORT_OF_GOAL, _WALL_OUTSIDE_SET = (
    1e-5,
    0.03,
)  # How closely such walls are located, as shares of the way.
_OVERFLOW_BEYOND = 100  # A wall this far out, where the profile is still low, is due to overflow or rounding.

_GAIN_TOLERANCE = {False: 1e-10, True: 1e-17}  # By whether the minimum's place matters.
_FINEST_CLOUD = {False: JUMP_TOLERANCE, True: 1e-7}
_LOOSEST_GAIN = 0.01  # While the answer is still far off.

_SCAN_GROWTH = {100: 0.25, 1e4: 1.0, float("inf"): 4.0}  # Up to each distance, a stride as a share of it.
_FINEST_SCAN = 0.01
_TOLERATED_BEND, _BEND_PER_CLEARANCE = 0.05, 1 / 20
_NARROWEST_PEAK = 1e-7
_UNRESOLVED_PEAK = 0.1  # The bend between two stations, as a share of their height.


class _Budget(NamedTuple):
    stations: int
    descent_steps: int
    descent_steps_per_parameter: int = 5


_BRIEF, _AMPLE = _Budget(stations=10, descent_steps=20), _Budget(stations=600, descent_steps=100)


class _Walk(NamedTuple):
    """The state between two stations, which are the distances at which the profile is evaluated."""

    trail: Trail
    near: Point
    """The last minimum on this side of the level."""
    near_distance: Scalar
    far_distance: Scalar
    """Of the nearest station beyond the level. Its minimum may have been a poor one, so it can be passed."""
    tangent: Place
    """How the minimum moves with distance."""
    stride: Scalar
    """The longest allowed."""
    distance: Scalar
    """Of the next station."""
    was_infeasible: Flag
    stations: Int[Array, ""]

    @property
    def gap(self) -> Scalar:
        return self.distance - self.near_distance


class _Reading(NamedTuple):
    """What a station says about the profile."""

    point: Point
    polished: Point
    """After the step that `point` had yet to take."""
    excess: Scalar
    """The profile's height above the landscape's minimum."""
    tangent: Place
    slope: Scalar
    newton: Scalar
    """Newton's estimate of the crossing. NaN if the profile is heading away from the level."""
    feasible: Flag
    beyond: Flag
    """Whether it is on the other side of the level."""
    at_wall: Flag
    """Whether even the shortest stride is infeasible."""


def _valley_width(distance: Scalar) -> Scalar:
    """Relative to that at 0."""
    return xp.maximum(abs(distance) / _QUADRATIC_WITHIN, 1)


def _scanning_stride(distance: Scalar) -> Scalar:
    """It grows with the distance from 0, in the same proportion on the way out and on the way back."""
    growth = xp.select([abs(distance) < limit for limit in _SCAN_GROWTH], list(_SCAN_GROWTH.values()), 0.0)
    return xp.maximum(FINE_STRIDE, xp.maximum(distance * growth, -distance * growth / (1 + growth)))


@dataclasses.dataclass(frozen=True)
class _Follower:
    landscape: Landscape
    path: Path
    budget: _Budget
    precise: bool

    @property
    def has_goal(self) -> Flag:
        return self.path.mode == Mode.REACH

    @property
    def scanning(self) -> Flag:
        return self.path.mode >= Mode.SCAN

    @property
    def returning(self) -> Flag:
        return self.path.mode == Mode.RETURN

    @property
    def end(self) -> Scalar:
        return xp.where(self.has_goal, self.path.goal, ~self.returning * horizon(self.path.goal.dtype))

    def shortest(self, now: _Walk) -> Scalar:
        """The least stride that means anything."""
        share = _SHORTEST_STRIDE + self.landscape.resolution if self.landscape.smooth else JUMP_TOLERANCE
        return xp.maximum(abs(now.distance), 1) * share

    def untried(self, z: Place, distance: Scalar) -> Point:
        return Point.untried(z, self.landscape.free / 2 * _valley_width(distance) ** 2, self.landscape.q)

    def start(self, trail: Trail) -> _Walk:
        path, has_goal, wald = self.path, self.has_goal, xp.sqrt(self.path.critical)
        stride = xp.where(self.scanning, FINE_STRIDE, xp.where(has_goal, path.first_stride, 2 * wald))
        first = xp.where(has_goal, stride, xp.minimum(stride, wald))
        first = xp.where(path.start > 0, stride * _RESUMING_SHARE, first)
        homewards = xp.where(self.returning, product(self.landscape.free, path.origin) / path.start, 0)
        return _Walk(
            trail=trail._replace(status=xp.int32(RUNNING)),
            near=self.untried(path.origin, path.start),
            near_distance=path.start,
            far_distance=xp.full_like(stride, xp.inf),
            tangent=path.direction + homewards,
            stride=stride,
            distance=xp.minimum(path.start + first, self.end),
            was_infeasible=xp.array(False),
            stations=xp.int32(0),
        )

    def predict(self, now: _Walk) -> Point:
        path, near = self.path, now.near
        z = near.z + now.gap * now.tangent + (near.settled & ~now.was_infeasible) * near.step
        on_path = path.origin + (now.distance - path.start) * path.direction
        z = on_path + product(self.landscape.free, z - on_path)
        # Too long a first step is soon mended; too short a one looks settled.
        widening = _valley_width(now.distance) / _valley_width(now.near_distance)
        start = Point.untried(z, near.inverse_hessian * widening**2, self.landscape.q)
        return start._replace(multiplier=near.multiplier, undecided=near.undecided)

    def correct(self, now: _Walk, start: Point) -> Point:
        landscape, path, function = self.landscape, self.path, self.landscape.function
        level, relaxation = landscape.minimum + path.critical, path.relaxation * (1 - now.distance)
        if isinstance(function, Jagged):
            enough = xp.where(~self.has_goal & now.trail.inside, level, -xp.inf)
            free, finest = landscape.free if function.has_freedom else None, _FINEST_CLOUD[self.precise]
            return scatter(lambda cloud: function.values(cloud, relaxation), free, start, enough, finest)

        def tolerance(value: Scalar) -> Scalar:
            miss = xp.where(self.has_goal, now.distance < path.goal, xp.minimum(abs(value - level), 1))
            tightest = (_GAIN_TOLERANCE[self.precise] + landscape.resolution**2) * (1 + value)
            # A scan steers by the profile's slope, so where the profile is low it needs more accuracy.
            height = xp.where(self.scanning, xp.minimum(abs(value - landscape.minimum), 1), 1)
            return tightest + miss * xp.minimum(miss, _LOOSEST_GAIN) * height**2

        steps = self.budget.descent_steps + self.budget.descent_steps_per_parameter * len(start.z)
        return descend(
            lambda z, near: function.probe(z, relaxation, near), landscape, start, tolerance, path.home, steps
        )

    def read(self, now: _Walk, point: Point) -> _Reading:
        path, free, near, t, inside = self.path, self.landscape.free, now.near, now.distance, now.trail.inside
        feasible, shortest = point.value < xp.inf, self.shortest(now)
        stepped = point._replace(z=point.z + product(free, point.step), value=point.value - point.gain)
        polished = choose(point.settled, stepped, point)
        excess = xp.maximum(polished.value - self.landscape.minimum, 0)

        secant = (polished.z - near.z - near.settled * near.step) / now.gap
        measurable = now.gap > xp.maximum(_SECANT_SHARE * now.stride, _SECANT_STRIDES * shortest)
        # Only the free part is estimated, so that rounding cannot move z off the path.
        drift = xp.where(feasible & self.landscape.smooth & measurable, secant, now.tangent)
        tangent = path.direction + product(free, drift)
        slope = product(point.gradient, tangent)
        approaching = feasible & ~self.has_goal & xp.where(inside, slope > 0, slope < 0)

        short_of_goal = _WALL_SHORT_OF_GOAL * self.has_goal * xp.minimum(self.end - t, xp.maximum(t, 1))
        close_enough = xp.where(inside, xp.maximum(shortest, short_of_goal), _WALL_OUTSIDE_SET * t)
        return _Reading(
            point=point,
            polished=polished,
            excess=excess,
            tangent=tangent,
            slope=slope,
            newton=xp.where(approaching, t + 2 * (xp.sqrt(excess * path.critical) - excess) / slope, xp.nan),
            feasible=feasible,
            beyond=feasible & ((excess > path.critical) == inside),
            at_wall=~feasible & ((now.gap <= close_enough) | ~path.persist),
        )

    def conclude(self, now: _Walk, seen: _Reading) -> tuple[Trail, Flag]:
        """The trail after this station, and whether it has crossed the level."""
        path, has_goal, t, point = self.path, self.has_goal, now.distance, seen.point
        tolerance = (_LEVEL_TOLERANCE + 4 * self.landscape.resolution) * xp.minimum(
            path.critical, _HIGH_LEVEL
        )
        on_level = point.settled & xp.isfinite(seen.newton) & (abs(seen.excess - path.critical) < tolerance)
        jumped = seen.beyond & (has_goal | (now.gap <= self.shortest(now)))
        wall_in_set = seen.at_wall & now.trail.inside
        endless = wall_in_set & ~has_goal & (t > _OVERFLOW_BEYOND) & ~self.landscape.is_out_of_bounds(point.z)
        crossed = on_level | jumped | (wall_in_set & ~has_goal & ~endless)

        place = xp.where(on_level, seen.newton, xp.where(seen.feasible, t, now.near_distance))
        slid = seen.polished._replace(z=seen.polished.z + (place - t) * seen.tangent)
        located = choose(seen.feasible, slid, now.near)
        trail = choose(crossed, now.trail.with_crossing(located, place), now.trail)
        trail = choose(has_goal, trail._replace(point=located, distance=t), trail)
        trail = trail._replace(lowest=xp.minimum(trail.lowest, point.value), ended_feasible=seen.feasible)

        answered = seen.feasible & ~seen.beyond & (point.settled | ~has_goal)
        arrived = (t == self.end) & (seen.at_wall | answered)
        stuck = (now.gap == 0) & (now.stations > 0) & (point.value >= now.near.value)
        verdicts = [
            (crossed & seen.feasible & ~point.settled & ~has_goal, Status.NO_OPTIMUM),
            (seen.at_wall & has_goal, Status.INFEASIBLE),
            (arrived | endless | (crossed & (~self.scanning | self.returning)), Status.CONVERGED),
            (stuck | (now.stations >= self.budget.stations) | ~path.persist, Status.NO_OPTIMUM),
        ]
        status = first_verdict(verdicts, RUNNING)
        failed = status == Status.NO_OPTIMUM
        undecided = point.undecided & (failed | wall_in_set & path.persist) | failed & (self.budget is _BRIEF)
        return trail._replace(status=xp.where(undecided, UNDECIDED, status)), crossed

    def may_hide_a_crossing(self, now: _Walk, seen: _Reading) -> Flag:
        """Whether the profile bends enough, between two stations on one side, for a scan to go back."""
        gap, critical, at_zero = now.gap, self.path.critical, now.near_distance == 0
        slope, excess = product(now.near.gradient, seen.tangent), now.near.value - self.landscape.minimum
        excess = xp.where(at_zero & (excess == xp.inf), 0, excess)
        # How far the cubic through both values and slopes can stray from their chord.
        bend = abs(seen.excess - excess - gap * (seen.slope + slope) / 2) + gap * abs(seen.slope - slope) / 4
        clearance = xp.minimum(abs(seen.excess - critical), abs(excess - critical))
        # Past an infeasible stretch, a profile that is already rising has been lower.
        overshot = ~now.trail.inside & (seen.slope > 0) & (gap > _FINEST_SCAN * now.distance)
        bends = xp.where(excess < xp.inf, bend > _TOLERATED_BEND + _BEND_PER_CLEARANCE * clearance, overshot)
        # With a useless instrument the profile is a spike, far nearer than a standard error.
        peaked = (slope >= 0) & (seen.slope < 0) & (bend > _UNRESOLVED_PEAK * xp.maximum(excess, seen.excess))
        levelled_off = at_zero & (seen.excess < gap**2 / 4)
        spike = (peaked | levelled_off) & now.trail.inside & (gap > _NARROWEST_PEAK)
        return self.scanning & self.landscape.smooth & (((gap > _FINEST_SCAN) & bends) | spike)

    def advance(self, now: _Walk) -> _Walk:
        seen = self.read(now, self.correct(now, self.predict(now)))
        trail, crossed = self.conclude(now, seen)
        t, same_side = now.distance, seen.feasible & ~seen.beyond
        # Outside the set, a scan strides on through an infeasible stretch in a straight line from 0. The
        # valley's shape beside a wall says nothing about what lies past it.
        in_wall = seen.at_wall | (~seen.feasible & ~now.trail.inside & (now.near.value == xp.inf))
        refining = same_side & ~crossed & self.may_hide_a_crossing(now, seen)
        accepted = (same_side & ~refining) | crossed | in_wall

        here = choose(seen.feasible, seen.point, self.untried(t * self.path.direction, t))
        lower, upper = xp.where(accepted, t, now.near_distance), xp.where(seen.beyond, t, now.far_distance)
        upper = xp.where(crossed | in_wall | (lower >= upper), xp.inf, upper)

        halved, doubled = now.gap / 2, xp.maximum(now.stride, 2 * now.gap)
        stride = xp.select([refining, seen.feasible], [halved, doubled], now.gap * _SHRINK_AT_WALL)
        scanning = _scanning_stride(lower)
        stride = xp.where(in_wall, scanning, xp.where(self.scanning, xp.minimum(stride, scanning), stride))
        halfway = xp.maximum((lower + upper) / 2, lower + self.shortest(now) / 2)
        following = xp.where(~crossed & (seen.newton > lower) & (seen.newton < upper), seen.newton, halfway)
        tangent = xp.where(accepted | (now.stations == 0), seen.tangent, now.tangent)
        return _Walk(
            trail=trail,
            near=choose(accepted, here, now.near)._replace(undecided=seen.point.undecided),
            near_distance=lower,
            far_distance=upper,
            tangent=xp.where(in_wall, self.path.direction, tangent),
            stride=stride,
            distance=xp.minimum(following, xp.minimum(lower + stride, self.end)),
            was_infeasible=~seen.feasible,
            stations=now.stations + 1,
        )


def follow(
    landscape: Landscape, path: Path, effort: Effort, trail: Trail | None = None, precise: bool = False
) -> Trail:
    """Adds to the crossings of any `trail`. With `precise`, a minimum's place matters, not just its value."""
    follower = _Follower(landscape, path, _BRIEF if effort == Effort.BRIEF else _AMPLE, precise)
    start = follower.start(Trail.blank_for(landscape) if trail is None else trail)
    return while_loop(lambda now: now.trail.status == RUNNING, follower.advance, start).trail
