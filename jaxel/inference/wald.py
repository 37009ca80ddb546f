"""Wald's statistic on a scale that keeps its intervals among the possible values.

A variance is judged by its logarithm and a correlation by Fisher's z. A nonlinear function is followed along
the line on which θ moves it fastest, so that the interval for exp(a) is the exponential of that for a.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxel.inference.constraint import value_of
from jaxel.inference.fitted import Fitted
from jaxel.inference.objective import Objective
from jaxel.models.model import Model
from jaxel.numerics.bisection import bisect
from jaxel.runtime.arrays import each, stop_gradient, xp
from jaxel.runtime.compiling import stepwise
from jaxel.runtime.functions import Function
from jaxel.runtime.implicit import known_root
from jaxel.runtime.precision import numpy_for

_PLACES = np.sinh(np.linspace(0, 8, 129))  # In standard errors: where a function is checked for turning back.
_SPARE_HALVINGS = 8  # Beyond the bits of a float, since the bracket starts far wider than the answer.
_SIDES = np.array([-1.0, 1.0])


def extremes(lhs: Float[Any, "... p"], box: Float[Any, "*batch 2 p"]) -> tuple[Any, Any]:
    """The least and greatest values of `lhs @ θ` in a box. `lhs` has shape (m, k, p)."""
    numpy = numpy_for(lhs, box)
    lower, upper = box[..., 0, None, None, :], box[..., 1, None, None, :]
    return tuple(
        (lhs * numpy.where(lhs == 0, 0, numpy.where(lhs > 0, first, second))).sum(-1)
        for first, second in [(lower, upper), (upper, lower)]
    )


class Link(NamedTuple):
    """The logit or logarithm that takes an open range to the whole line. Near `centre` it has slope 1."""

    centre: Any
    lower: Any
    upper: Any

    def _nearness(self) -> tuple[Any, Any]:
        """One over the distance to each end. A centre on an end, or past it, is not held back by it."""
        numpy = numpy_for(self)
        return tuple(
            1 / numpy.where(gap > 0, gap, np.inf)
            for gap in (self.centre - self.lower, self.upper - self.centre)
        )

    def change(self, value: Any) -> Any:
        numpy, (below, above), gap = numpy_for(self, value), self._nearness(), value - self.centre
        rate, inside = below + above, (gap * below > -1) & (gap * above < 1)
        safe = numpy.where(inside, gap, 0)
        linked = (numpy.log1p(safe * below) - numpy.log1p(-safe * above)) / numpy.where(rate > 0, rate, 1)
        return numpy.where(rate > 0, numpy.where(inside, linked, np.inf), gap)

    def value(self, change: Any) -> Any:
        numpy, (below, above) = numpy_for(self, change), self._nearness()
        rate = below + above
        reach = np.log(xp.finfo(rate.dtype).max) / 2
        growth = numpy.expm1(numpy.clip(numpy.where(rate > 0, change, 0) * rate, -reach, reach))
        divisor = numpy.where(rate > 0, below + (1 + growth) * above, 1)
        return self.centre + numpy.where(rate > 0, growth / divisor, change)


@dataclasses.dataclass(frozen=True)
class Wald:
    """For m hypotheses of k equations. Arrays have the batch's axes first."""

    centre: Float[Any, "*batch m k"]
    whitener: Float[Any, "*batch m k k"]
    ranges: tuple[Any, Any] | None = None
    """Open ones, for k = 1."""
    limits: tuple[Any, Any] | None = None
    """Closed ones."""

    def _allowed(self, values: Any) -> Any:
        return (
            True if self.limits is None else ((values >= self.limits[0]) & (values <= self.limits[1])).all(-1)
        )

    def statistic(self, values: Float[Any, "m k"]) -> Float[Any, "*batch m"]:
        change = (
            values - self.centre if self.ranges is None else Link(self.centre, *self.ranges).change(values)
        )
        return numpy_for(change).where(self._allowed(values), squared_length(self.whitener, change), np.inf)

    def ends(self, critical: Float[Any, "*batch m"]) -> Float[Any, "*batch m 2"]:
        """For k = 1."""
        change = (critical[..., None] ** 0.5 / abs(self.whitener[..., 0])) * _SIDES.astype(critical.dtype)
        ends = self.centre + change if self.ranges is None else Link(self.centre, *self.ranges).value(change)
        return ends if self.limits is None else numpy_for(ends).clip(ends, *self.limits)

    def reach(self, rays: Float[Any, "points k"], critical: Any) -> Float[Any, " points"]:
        """For one fit and hypothesis: how many times each ray is accepted."""
        numpy, reach = numpy_for(self.centre, rays), (critical / squared_length(self.whitener, rays)) ** 0.5
        if self.limits is None:
            return reach
        room = numpy.where(rays > 0, self.limits[1], self.limits[0]) - self.centre
        return numpy.minimum(
            reach, numpy.where(rays == 0, np.inf, room / numpy.where(rays == 0, 1, rays)).min(1)
        )


def squared_length(whitener: Float[Any, "... k k"], change: Float[Any, "... k"]) -> Float[Any, "..."]:
    return ((whitener * change[..., None, :]).sum(-1) ** 2).sum(-1)


class _Line(NamedTuple):
    """Through θ̂, with a function to follow along it."""

    model: Model
    flat: Float[Array, " p"]
    function: Function
    step: Float[Array, " p"]


def _along(line: _Line, place: Array) -> Array:
    model, flat, function, step = line
    ranges = model.traits.ranges
    moved = (
        flat + place * step
        if ranges is None
        else Link(flat, *np.array(ranges, flat.dtype).T).value(place * step)
    )
    return value_of(
        function, xp.clip(moved, *model.parameters.bounds) if model.parameters.bounded else moved
    )[0]


def _monotone_reach(line: _Line) -> Float[Array, " 2"]:
    """How far, downwards and upwards, the function goes on moving away from its estimate."""
    frozen, places = stop_gradient(line), xp.asarray(_PLACES, line.flat.dtype)

    def one_way(side: Array) -> Array:
        values = side * each(functools.partial(_along, frozen), side * places)
        return side * places[xp.cumprod(xp.diff(values) >= 0).sum()]

    return each(one_way, xp.asarray(_SIDES, places.dtype))


@stepwise()
def _curved_ends(objective: Objective, function: Function, step: Array, critical: Array) -> Array:
    line = _Line(objective.model, objective.estimate.params, function, step)
    places = xp.clip(xp.sqrt(critical) * _SIDES.astype(step.dtype), *_monotone_reach(line))
    return each(functools.partial(_along, line), places)


@stepwise()
def _curved_statistic(objective: Objective, function: Function, step: Array, value: Array) -> Array:
    line = _Line(objective.model, objective.estimate.params, function, step)
    at = functools.partial(_along, stop_gradient(line))
    goal, zero = stop_gradient(value), xp.zeros_like(value)
    side = xp.sign(goal - at(zero))
    furthest = _monotone_reach(line)[(side > 0).astype(int)] * abs(side)

    halvings = xp.finfo(zero.dtype).nmant + _SPARE_HALVINGS
    place = bisect(lambda place: side * (goal - at(place)) > 0, zero, furthest, halvings).outside
    reached = side * (goal - at(furthest)) <= 0
    place = known_root(
        lambda place, given: xp.where(given[2], _along(given[0], place[0]) - given[1], place),
        xp.where(reached, place, 0)[None],
        (line, value, reached),
    )[0]
    return xp.where(reached, place**2, xp.inf)


@dataclasses.dataclass(frozen=True)
class CurvedWald:
    """As `Wald`, for one nonlinear function with one value."""

    fitted: Fitted
    function: Function
    step: Float[Any, "*batch p"]
    """The move of θ that raises the function by a standard error."""

    def statistic(self, values: Float[Any, "1 1"]) -> Float[Any, "*batch 1"]:
        return self.fitted.run(_curved_statistic, self.function, self.fitted.each(self.step), values[0, 0])[
            ..., None
        ]

    def ends(self, critical: Float[Any, "*batch 1"]) -> Float[Any, "*batch 1 2"]:
        arguments = map(self.fitted.each, (self.step, critical[..., 0]))
        return self.fitted.run(_curved_ends, self.function, *arguments)[..., None, :]
