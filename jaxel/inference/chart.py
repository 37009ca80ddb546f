"""Coordinates in which a hypothesis is a plane, bounds vanish, and the statistic is about |z|²."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxel.dual.basis import orthogonalise, rank_tolerance
from jaxel.inference.constraint import Expansion, expand, value_of
from jaxel.inference.objective import Objective
from jaxel.runtime.arrays import choose, product, stop_gradient, while_loop, xp
from jaxel.runtime.functions import Function
from jaxel.runtime.implicit import known_root, solve_square

_MAX_CORRECTIONS = 100
_FOLD_MARGIN = 0.25  # In standard errors.


class Fold(NamedTuple):
    """The identity, except within `margin` of a bound, where it turns back along a parabola.

    An optimum on a bound is then an ordinary smooth optimum, at the parabola's vertex.
    """

    bounds: Float[Array, "2 p"]
    margin: Float[Array, " p"]
    applies: Bool[Array, " p"]

    def _near(self, values: Array) -> tuple[Array, Array, Array]:
        """Where a bound is near, that bound, and which way is inside."""
        lower, upper = self.bounds
        low, high = (
            self.applies & (values < lower + self.margin),
            self.applies & (values > upper - self.margin),
        )
        return low | high, xp.where(low, lower, xp.where(high, upper, 0)), xp.where(low, 1, -1)

    def __call__(self, free: Float[Array, " p"]) -> Float[Array, " p"]:
        near, bound, inward = self._near(free)
        past_vertex = inward * (free - bound) + self.margin
        depth = xp.where(
            past_vertex > -2 * self.margin, past_vertex**2 / (4 * self.margin), -past_vertex - self.margin
        )
        return xp.where(near, bound + inward * depth, free)

    def slope(self, free: Float[Array, " p"]) -> Float[Array, " p"]:
        near, bound, inward = self._near(free)
        past_vertex = inward * (free - bound) + self.margin
        return xp.where(near, xp.maximum(past_vertex / (2 * self.margin), -1), 1)

    def inverse(self, flat: Float[Array, " p"]) -> Float[Array, " p"]:
        near, bound, inward = self._near(flat)
        return xp.where(
            near, bound + inward * (2 * xp.sqrt(self.margin * abs(flat - bound)) - self.margin), flat
        )


class Chart(NamedTuple):
    """θ(z) for a constraint function c, such that c(θ(z)) is linear in z and z = 0 is the estimate."""

    centre: Float[Array, " p"]
    scale: Float[Array, "p p"]
    free: Float[Array, "p p"]
    """Projects onto the directions that leave c as it is."""
    normals: Float[Array, "k p"]
    standardise: Float[Array, "k k"]
    """`standardise @ (c(θ(z)) - value)` is `normals @ z`."""
    value: Float[Array, " k"]
    lhs: Float[Array, "k p"]
    resolution: Float[Array, ""]
    fold: Fold | None
    function: Function | None
    """c, of the flat θ. None means `lhs @ θ`."""
    exact: Float[Array, "values p"] | None = None
    """Values that θ takes exactly whenever it is within rounding of them."""

    @classmethod
    def of(cls, objective: Objective, lhs: Float[Array, "k p"], function: Function | None = None) -> "Chart":
        """Rows of zeros at the end of `lhs` are padding."""
        estimate, model = stop_gradient((objective.estimate, objective.model))
        params, scale = estimate.params, estimate.scale
        errors = xp.linalg.norm(scale, axis=1)
        if function is None:
            value = product(lhs, params)
        else:
            value, lhs = stop_gradient(expand(function, params)[:2])
        noise = rank_tolerance(scale.dtype) * product(abs(lhs), errors)
        used = lhs.any(1)
        basis = orthogonalise(
            product(lhs, scale), used, 0.0, noise, (used * xp.arange(1, len(lhs) + 1)).max(initial=0)
        )
        free = xp.diag(scale.any(0)).astype(scale.dtype) - product(basis.orthonormal.T, basis.orthonormal)
        free = xp.where(free.trace() > 0.5, free, 0)
        fold = None
        if model.parameters.bounded:
            moves = xp.linalg.norm(product(scale, free), axis=1) > xp.finfo(scale.dtype).eps ** 0.5 * errors
            margin = xp.minimum(
                _FOLD_MARGIN * xp.where(moves, errors, 1),
                (model.parameters.bounds[1] - model.parameters.bounds[0]) / 4,
            )
            fold = Fold(xp.asarray(model.parameters.bounds), margin, moves)
            params = fold.inverse(params)
        return cls(
            params,
            scale,
            free,
            basis.orthonormal,
            basis.transform,
            value,
            lhs,
            estimate.resolution,
            fold,
            function,
        )

    @classmethod
    def unconstrained(cls, objective: Objective) -> "Chart":
        return cls.of(
            objective, xp.zeros((0, len(objective.estimate.params)), objective.estimate.params.dtype)
        )

    def towards(self, change: Float[Array, " k"]) -> Float[Array, " p"]:
        """The shortest z that changes c by this much."""
        return product(product(self.standardise, change), self.normals)

    def change(self, z: Float[Array, " p"]) -> Float[Array, " k"]:
        return product(self.lhs, product(self.scale, z))

    def rounding(self, z: Float[Array, " p"]) -> Float[Array, ""]:
        """In standard errors, how far rounding may take θ from the place that z stands for."""
        return self.resolution * (1 + xp.linalg.norm(stop_gradient(z)))

    def linear_theta(self, z: Float[Array, " p"]) -> Float[Array, " p"]:
        """θ before any correction for the curvature of c."""
        free = self.centre + product(self.scale, z)
        return free if self.fold is None else self.fold(free)

    def constraint(self, flat: Float[Array, " p"]) -> Float[Array, " k"]:
        return product(self.lhs, flat) if self.function is None else value_of(self.function, flat)

    def linear_slopes(self, z: Float[Array, " p"]) -> Float[Array, "p p"]:
        """The Jacobian of `linear_theta`."""
        if self.fold is None:
            return self.scale
        return self.fold.slope(self.centre + product(self.scale, z))[:, None] * self.scale

    def _corrected(self, z: Float[Array, " p"]) -> Float[Array, " p"]:
        """Moved along the normals to where c has the value that z stands for."""
        if not self.is_curved:
            return z
        return z + product(known_root(_miss, _correction(*stop_gradient((self, z))), (self, z)), self.normals)

    @property
    def is_curved(self) -> bool:
        return len(self.lhs) > 0 and (self.function is not None or self.fold is not None)

    def theta(self, z: Float[Array, " p"]) -> Float[Array, " p"]:
        """NaN if no θ nearby has the value of c that z stands for."""
        return self._rounded_theta(self._corrected(z))

    def linearised(self, z: Float[Array, " p"]) -> tuple[Float[Array, " p"], Callable[[Array], Array]]:
        """θ, and the function that turns a gradient in θ into one in z."""
        z = self._corrected(z)

        def pull_back(gradient: Array) -> Array:
            gradient = product(gradient, self.linear_slopes(z))
            if not self.is_curved:
                return gradient
            # The correction moves so as to keep the miss at 0, by the implicit function theorem.
            local = _local_miss(self, z)
            share = solve_square(local.along_normals.T, product(self.normals, gradient))
            return gradient - product(share, local.slopes - self.normals)

        return self._rounded_theta(z), pull_back

    def _rounded_theta(self, z: Float[Array, " p"]) -> Float[Array, " p"]:
        flat = self.linear_theta(z)
        rounding = 8 * self.rounding(z) * xp.linalg.norm(self.scale, axis=1)
        for values in [] if self.exact is None else self.exact:
            flat = xp.where(abs(flat - values) <= rounding, values + (flat - stop_gradient(flat)), flat)
        return flat


class _LocalMiss(NamedTuple):
    """How c, in standard errors from its estimate, behaves near a z that has been corrected."""

    value: Float[Array, " k"]
    slopes: Float[Array, "k p"]
    along_normals: Float[Array, "k k"]
    bend: Float[Array, " k"]
    """Along the first normal."""


def _local_miss(chart: Chart, z: Float[Array, " p"]) -> _LocalMiss:
    flat, moves = chart.linear_theta(z), chart.linear_slopes(z)
    if chart.function is None:
        local = Expansion(product(chart.lhs, flat), chart.lhs, xp.zeros_like(chart.value))
    else:
        local = expand(chart.function, flat, product(moves, chart.normals[0]))
    slopes = product(chart.standardise, product(local.slopes, moves))
    return _LocalMiss(
        value=product(chart.standardise, local.value - chart.value),
        slopes=slopes,
        along_normals=product(slopes, chart.normals.T) + xp.diag(~chart.normals.any(1)),
        bend=product(chart.standardise, local.bend),
    )


class _Correction(NamedTuple):
    best: Float[Array, " k"]
    miss: Float[Array, ""]
    move: Float[Array, " k"]
    next_move: Float[Array, " k"]
    steps: Int[Array, ""]


def _miss(correction: Float[Array, " k"], arguments: tuple[Chart, Array]) -> Float[Array, " k"]:
    chart, z = arguments
    value = chart.constraint(chart.linear_theta(z + product(correction, chart.normals)))
    miss = product(chart.standardise, value - chart.value) - product(chart.normals, z)
    return xp.where(chart.normals.any(1), miss, correction)


def _correction(chart: Chart, z: Float[Array, " p"]) -> Float[Array, " k"]:
    """How far along the normals to go from z to where c has the right value, by damped Newton steps.

    One function gets Halley's step first. That is exact for a ratio, even if the way leads past its pole.
    """
    # Rounding c itself matters too, if it is far from 0.
    rounding = chart.resolution + xp.finfo(z.dtype).eps * xp.linalg.norm(
        product(abs(chart.standardise), abs(chart.value))
    )
    tolerance = 4 * rounding * (1 + xp.linalg.norm(z))

    def step(now: _Correction) -> _Correction:
        tried = now.best + now.move
        local = _local_miss(chart, z + product(tried, chart.normals))
        miss = xp.where(chart.normals.any(1), local.value - product(chart.normals, z), tried)
        newton = first = -solve_square(local.along_normals, miss)
        if len(miss) == 1:
            first = newton / (1 + newton * local.bend / (2 * local.along_normals[0]))
        moved = _Correction(tried, xp.linalg.norm(miss), first, newton, now.steps + 1)
        return choose(
            moved.miss < now.miss,
            moved,
            _Correction(now.best, now.miss, now.next_move, now.next_move / 2, moved.steps),
        )

    # A function is known to be defined near the estimate, so that is where to start.
    zero = xp.zeros(len(chart.lhs), z.dtype)
    start = _Correction(
        zero if chart.function is None else -product(chart.normals, z),
        xp.array(xp.inf, z.dtype),
        zero,
        zero,
        xp.int32(0),
    )
    end = while_loop(lambda now: (now.miss > tolerance) & (now.steps < _MAX_CORRECTIONS), step, start)
    found = (end.miss <= tolerance) | (xp.linalg.norm(end.move) <= tolerance) & (
        end.miss < 1e-4 * (1 + xp.linalg.norm(z))
    )
    return xp.where(found, end.best, xp.nan)
