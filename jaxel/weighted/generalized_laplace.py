"""The generalized asymmetric Laplace distribution, in any dimension."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxel.numerics.bisection import bisect
from jaxel.runtime import precision
from jaxel.weighted import bessel
from jaxel.weighted.family import (
    CELL_POINTS,
    Candidates,
    Family,
    Parameter,
    PerCandidate,
    PerRow,
    Real,
    Sample,
    Shape,
    known,
    known_covariance,
    length,
    log_mean_exp,
    whitened,
    whitener,
    without_own_term,
)
from jaxel.weighted.likelihood import AT_THE_GRIDS_END
from jaxel.weighted.optimise import maximise

_SHAPES = np.geomspace(0.1, 4, 24)
_LOG_OFFSETS = -192, 64  # The mode's offset from the location is sought between these.
_OFFSET_HALVINGS = 60
_STRONGEST_GRADING = 10
_CELLS_NEAR_THE_SPIKE = 4


class GeneralizedLaplace(Family):
    """The law of location + G skew + √G Z, where G is Gamma(shape) and Z is N(0, cov).

    It estimates the location. In d dimensions the density is infinite there if shape ≤ d / 2. If `shape`
    is None or a list, the shape is estimated too. `candidates="single"` and `mle` try only the listed
    shapes, by default 24 from 0.1 to 4, and give no answer if the data ask for one beyond them.
    """

    shape: Any
    skew: Any
    cov: Any
    _largest_bounded_dimension: int = eqx.field(static=True, repr=False)

    _shape_is_a_candidate: ClassVar[bool] = False

    def __init__(self, shape: Any = None, skew: Any = 0.0, cov: Any = 1.0) -> None:
        self.shape = known(_SHAPES if shape is None else shape, "shape", positive=True)
        self.skew, self.cov = known(skew, "skew"), known_covariance(cov)
        self._largest_bounded_dimension = (
            0 if precision.is_traced(self.shape) else math.ceil(2 * np.min(self.shape)) - 1
        )

    @property
    def _estimates_shape(self) -> bool:
        return jnp.ndim(self.shape) > 0

    @property
    def shape_grid(self) -> Any:
        return self.shape if self._estimates_shape else None

    def at_shape(self, shape: Array) -> "GeneralizedLaplace":
        return _AtCandidateShape(shape, self.skew, self.cov)  # type: ignore[call-arg]

    def unknowns(self, row_shape: Shape) -> dict[str, Shape]:
        d = math.prod(row_shape)
        if jnp.shape(self.skew) not in ((), (d,)) or jnp.shape(self.cov) not in ((), (d, d)):
            raise ValueError(
                f"skew and cov have shapes {jnp.shape(self.skew)} and {jnp.shape(self.cov)}, but d is {d}"
            )
        return {"location": row_shape} | ({"shape": ()} if self._estimates_shape else {})

    def is_unbounded(self, row_shape: Shape) -> bool:
        return self._estimates_shape or math.prod(row_shape) > self._largest_bounded_dimension

    def _geometry(self, x: Sample) -> tuple[Array, list[Array], Array]:
        """The whitening matrix, the whitened skew, and its squared length."""
        matrix = whitener(self.cov, x[0].size, x.dtype)
        skew = whitened(jnp.zeros(len(matrix), x.dtype) + self.skew, matrix)
        return matrix, skew, (jnp.stack(skew) ** 2).sum()

    def _terms(
        self, x: Sample, location: Array, shape: Any, log_kve: Callable | None = None
    ) -> tuple[PerRow, PerRow]:
        """Each row's log density, and a measure of its distance from the location."""
        matrix, skew, skew_squared = self._geometry(x)
        order, rate = shape - len(matrix) / 2, jnp.sqrt(2 + skew_squared)
        deviations = whitened((x - location).reshape(len(x), -1), matrix)
        drift: Any = sum(map(jnp.multiply, skew, deviations))
        z = rate * length(deviations)
        log_z = jnp.log(jnp.where(z == 0, 1, z))
        constant = jnp.log(matrix.diagonal()).sum() - len(matrix) / 2 * math.log(2 * math.pi) - gammaln(shape)
        log_kve = log_kve or functools.partial(bessel.log_scaled_bessel_k, order)
        away = math.log(2) + drift - z + order * (log_z - 2 * jnp.log(rate)) + log_kve(log_z)
        peak = gammaln(jnp.where(order > 0, order, 1)) + order * jnp.log(2 / rate**2)
        # Rounded data have equal gaps on both sides, so do not let rounding error choose between them.
        # Using log z here also makes XLA store it, without which the polynomials are not vectorised.
        distance = jnp.where(z == 0, jnp.where(order > 0, -1e4, -jnp.inf), log_z - 1e-6 * jnp.sign(drift))
        return constant + jnp.where(z == 0, jnp.where(order > 0, peak, jnp.inf), away), distance

    def _unpack(self, theta: Parameter, row_shape: Shape) -> tuple[Array, Any]:
        return (theta[:-1].reshape(row_shape), theta[-1]) if self._estimates_shape else (theta, self.shape)

    def log_terms(self, x: Sample, theta: Parameter) -> PerRow:
        return self._terms(x, *self._unpack(theta, x.shape[1:]))[0]

    def has_cells(self, row_shape: Shape) -> bool:
        return math.prod(row_shape) == 1

    def log_cell_terms(self, x: Sample, theta: Parameter, width: Any) -> PerRow:
        """Near the location, the distance from it is written as a power of s, which cancels the spike."""
        location, shape = self._unpack(theta, x.shape[1:])
        centres, points = ((x - location) / width).ravel(), CELL_POINTS.astype(x.dtype)[:, None]
        is_near = abs(centres) < _CELLS_NEAR_THE_SPIKE
        power = jnp.clip(1 / (2 * lax.stop_gradient(shape)), 1, _STRONGEST_GRADING)
        ends = jnp.where(is_near, centres, 0) + np.array([[-0.5], [0.5]], x.dtype)
        lower, upper = jnp.sign(ends) * abs(ends) ** (1 / power)
        s = lower + points * (upper - lower)
        stretch = abs(s) ** (power - 1)
        deviations = jnp.where(is_near, s * stretch, centres + points - 0.5) * jnp.ravel(width)
        log_jacobians = jnp.where(is_near, jnp.log(power * stretch * (upper - lower)), 0)
        log_kve = bessel.tabulated(shape - 0.5, x.dtype)
        values = self._terms(deviations.ravel(), jnp.zeros((), x.dtype), shape, log_kve)[0]
        return log_mean_exp(values.reshape(s.shape) + log_jacobians)

    def _at_shape(self, x: Sample, real: Real, locations: Candidates, shape: Any) -> PerCandidate:
        order = shape - x[0].size / 2
        terms = functools.partial(self._terms, shape=shape, log_kve=bessel.tabulated(order, x.dtype))
        always = (self._estimates_shape or self._shape_is_a_candidate) | (order <= 0)
        return without_own_term(terms, x, real, locations, always, cost=16)

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        if not self._estimates_shape:
            return self._at_shape(x, real, candidates, self.shape)

        def terms(x: Sample, theta: Parameter) -> tuple[PerRow, PerRow]:
            return self._terms(x, *self._unpack(theta, x.shape[1:]))

        return without_own_term(terms, x, real, candidates, True, cost=256)

    def single_log_likelihoods(
        self, x: Sample, real: Real
    ) -> tuple[Candidates, Bool[Array, " m"], PerCandidate] | None:
        if not self._estimates_shape:
            return super().single_log_likelihoods(x, real)
        shapes = jnp.asarray(self.shape, x.dtype)
        rows, count = x.reshape(len(x), -1), len(shapes)
        grid = jnp.column_stack([jnp.repeat(rows, count, 0), jnp.tile(shapes, len(x))])
        return (
            grid,
            jnp.repeat(real, count),
            lax.map(functools.partial(self._at_shape, x, real, x), shapes).T.ravel(),
        )

    def _mode_offset(self, x: Sample) -> Array:
        """The t for which the mode is at location + t skew."""
        matrix, _, skew_squared = self._geometry(x)
        order = self.shape - len(matrix) / 2
        moves = (order > 0.5) & (skew_squared > 0)
        order, skew_squared = jnp.where(moves, order, 1), jnp.where(moves, skew_squared, 1)
        speed = jnp.sqrt(skew_squared * (2 + skew_squared))

        def slope(log_t: Array) -> Array:  # It has the sign of the density's slope along the skew.
            lower, upper = (bessel.log_scaled_bessel_k(v, log_t + jnp.log(speed)) for v in (order - 1, order))
            return upper - lower + jnp.log(skew_squared / speed)

        def root(function: Callable, zero: Array) -> Array:
            lowest, highest = (zero + end for end in _LOG_OFFSETS)
            halvings = jnp.where(moves, _OFFSET_HALVINGS, 0)
            return bisect(lambda log_t: function(log_t) > 0, lowest, highest, halvings).middle

        log_t = lax.custom_root(
            slope, jnp.zeros((), x.dtype), root, lambda linear, y: y / linear(jnp.ones_like(y))
        )
        return jnp.where(moves, jnp.exp(log_t), 0)

    def single_estimates(self, x: Sample) -> Candidates | None:
        return (
            None
            if self._estimates_shape
            else (x.reshape(len(x), -1) - self._mode_offset(x) * self.skew).reshape(x.shape)
        )

    def guesses(self, x: Sample) -> Candidates:
        if not self._estimates_shape:
            return super().guesses(x)
        rows, (matrix, _, skew_squared) = x.reshape(len(x), -1), self._geometry(x)
        by_moments = jnp.stack(whitened(rows, matrix)).var(1).sum() / (len(matrix) + skew_squared)
        shapes = by_moments * np.geomspace(1 / 3, 3, len(x), dtype=x.dtype)
        return jnp.column_stack([rows - shapes[:, None] * self.skew, shapes])

    def mle(self, x: Any) -> Parameter:
        best = super().mle(x)
        if self._estimates_shape and not precision.is_traced(best):
            ends = np.array([np.min(self.shape), np.max(self.shape)])
            if ends[0] < ends[1] and np.isclose(best[-1], ends).any():
                raise ValueError(AT_THE_GRIDS_END)
        return best

    def fit(self, x: Sample) -> Parameter:
        """The mean, less its shift by the skew."""
        if self._estimates_shape:
            raise ValueError("to resample while estimating the shape, give your own fit")
        return (x.mean(0).ravel() - self.shape * self.skew).reshape(x.shape[1:])

    def maximiser(self, x: Sample) -> Parameter:
        """The best single-observation candidate, without its own term where that is infinite. If the
        density is smooth, this climbs on from there."""
        candidates, _, log_likelihoods = self.single_log_likelihoods(x, jnp.ones(len(x), bool))  # type: ignore[misc]
        best = candidates[log_likelihoods.argmax()]
        if self.is_unbounded((x[0].size + 1,)):
            return best
        unit = 1 / self._geometry(x)[0].diagonal()
        return maximise(
            lambda theta: self.log_terms(x, theta.reshape(best.shape)).sum(), best.ravel(), unit
        ).reshape(best.shape)

    def sample(self, key: int | PRNGKeyArray, n: int, location: Any = 0.0) -> Sample:
        """n draws. They are vectors if `location`, `skew` or `cov` has an axis."""
        if self._estimates_shape:
            raise ValueError("sampling needs one shape")

        def draw(family: GeneralizedLaplace, location: Array, key: PRNGKeyArray) -> Array:
            row_shape = np.broadcast_shapes(location.shape, jnp.shape(family.skew), jnp.shape(family.cov)[:1])
            gamma_key, normal_key = jax.random.split(precision.as_key(key))
            mixing = jax.random.gamma(gamma_key, family.shape, (n, *[1] * len(row_shape)), location.dtype)
            noise = jax.random.normal(normal_key, (n, *row_shape), location.dtype)
            noise = (
                noise @ jnp.linalg.cholesky(family.cov).T
                if jnp.ndim(family.cov)
                else noise * jnp.sqrt(family.cov)
            )
            return location + (mixing * family.skew + jnp.sqrt(mixing) * noise)

        return precision.call(draw, self, precision.as_numbers(location, "location"), key)


class _AtCandidateShape(GeneralizedLaplace):
    """Every shape leaves out the nearest observation, as small ones must, so that all can be compared."""

    _shape_is_a_candidate = True

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        # The term left out would favour small shapes. A normal density's peak stands in for it.
        return super().log_likelihoods(x, real, candidates) - x[0].size / 2 * jnp.log(self.shape)
