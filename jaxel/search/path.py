"""A path along which to follow a profile, and the trail that following it leaves."""

import enum
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxel.runtime.arrays import choose, xp
from jaxel.runtime.status import RUNNING
from jaxel.search.landscape import Flag, Landscape, Place, Point, Relaxation, Scalar

MAX_CROSSINGS = 7
FINE_STRIDE = 0.25
JUMP_TOLERANCE = 1e-4
"""How closely a crossing of a step function is located."""
NUDGE = 0.05
"""A search that began exactly on a bound would see no slope there, and never leave."""

_HORIZON_POWER = -0.45  # Of eps. Further out, rounding in z² would be noticed.


def horizon(dtype: Any) -> float:
    """A set that reaches this distance is taken to be unbounded."""
    return float(np.finfo(dtype).eps) ** _HORIZON_POWER


class Mode(enum.IntEnum):
    REACH = 0
    """Go to `goal`, unless the profile passes the level first."""
    CROSS = 1
    """Go outwards to where the profile first crosses the level."""
    SCAN = 2
    """Go outwards to the horizon in short strides, and note every crossing."""
    RETURN = 3
    """Scan inwards from a negative `start`, to the first crossing or to 0."""


class Path(NamedTuple):
    """At distance t, z is `origin + (t - start) direction`, plus what minimising over the rest adds."""

    mode: Int[Array, ""]
    origin: Place
    direction: Place
    start: Scalar
    goal: Scalar
    """For `REACH`, the distance to go to."""
    first_stride: Scalar
    """For `REACH`. The other modes choose theirs."""
    critical: Scalar
    """The level, as a height above the landscape's minimum."""
    relaxation: Relaxation
    """At distance t, (1 - t) times this is in force."""
    persist: Flag
    """Whether to take shorter strides if the first meets a wall."""
    home: Point
    """A minimum that need not be found again."""

    @classmethod
    def settling(cls, landscape: Landscape, origin: Place, home: Point, persist: Flag) -> "Path":
        """Only minimises, by a homotopy: the relaxation that gives `origin` a value is slowly withdrawn."""
        one = xp.ones((), origin.dtype)
        return cls(
            mode=xp.int32(Mode.REACH),
            origin=origin,
            direction=xp.zeros_like(origin),
            start=0 * one,
            goal=one,
            first_stride=one,
            critical=one * xp.inf,
            relaxation=landscape.relaxation(origin),
            persist=persist,
            home=home,
        )


class Trail(NamedTuple):
    """Where a path led. Its status is `INFEASIBLE` if a wall stopped it short of its goal."""

    point: Point
    distance: Scalar
    """Of `point`, which is at the goal or at the last crossing outwards."""
    crossings: Float[Array, " 7"]
    """The distances at which the profile rose above the level, fell below it, rose again, and so on."""
    num_crossings: Int[Array, ""]
    status: Int[Array, ""]
    lowest: Scalar
    """The least value of any probe."""
    ended_feasible: Flag

    @classmethod
    def blank(cls, p: int, q: int, dtype: Any) -> "Trail":
        point = Point.untried(xp.zeros(p, dtype), xp.zeros((p, p), dtype), q)
        return cls(
            point=point,
            distance=xp.zeros_like(point.value),
            crossings=xp.full(MAX_CROSSINGS, point.value),
            num_crossings=xp.int32(0),
            status=xp.int32(RUNNING),
            lowest=point.value,
            ended_feasible=xp.array(False),
        )

    @classmethod
    def blank_for(cls, landscape: Landscape) -> "Trail":
        return cls.blank(len(landscape.free), landscape.q, landscape.free.dtype)

    @property
    def inside(self) -> Flag:
        """Whether the profile is below the level where the trail ends."""
        return self.num_crossings % 2 == 0

    def with_crossing(self, point: Point, distance: Scalar) -> "Trail":
        """When there is no room for another, the last gap is closed instead."""
        full = self.num_crossings == MAX_CROSSINGS
        crossings = xp.where(xp.arange(MAX_CROSSINGS) == self.num_crossings, distance, self.crossings)
        point, distance = choose(self.inside, (point, distance), (self.point, self.distance))
        count = self.num_crossings + xp.where(full, -1, 1).astype(xp.int32)
        return self._replace(point=point, distance=distance, crossings=crossings, num_crossings=count)
