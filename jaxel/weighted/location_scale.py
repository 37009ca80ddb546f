"""Symmetric families with a location and a scale, either or both of which may be unknown."""

import abc
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxel.weighted.family import (
    Candidates,
    Family,
    Parameter,
    PerCandidate,
    PerRow,
    Real,
    Sample,
    Shape,
    cell_average,
    known,
    known_covariance,
    length,
    real_mean,
    whitened,
    whitener,
)
from jaxel.weighted.pruning import PAIRS_WORTH_PRUNING, pruned

_STEPS_FOR_A_CANDIDATE = 12
_STEPS_FOR_THE_MLE = 120


class LocationScale(Family):
    """Give `scale` to estimate the location, `loc` to estimate the scale, or neither to estimate both.

    Rows with several coordinates are independent in each, and `scale` and `loc` may be vectors. With a
    matrix `cov` in place of `scale`, the family is the elliptical one, and estimates the location.
    """

    scale: Any
    loc: Any
    cov: Any

    best_distance: ClassVar[float] = 1.0
    """The distance from the location, in scales, at which one observation is most likely."""

    has_elliptical_form: ClassVar[bool] = True

    def __init__(self, scale: Any = None, *, loc: Any = None, cov: Any = None) -> None:
        if sum(value is not None for value in (scale, loc, cov)) > 1:
            raise ValueError("give at most one of scale, loc and cov: the family estimates what is left")
        if cov is not None and not self.has_elliptical_form:
            raise ValueError(f"{type(self).__name__} takes no cov; give a scale for each coordinate")
        self.scale, self.loc, self.cov = (
            known(scale, "scale", positive=True),
            known(loc, "loc"),
            known_covariance(cov),
        )

    @abc.abstractmethod
    def log_standard(self, radius: Array, d: int) -> Array:
        """The log density at this distance from the centre in d dimensions, for a scale of 1."""

    @property
    def _scale_is_known(self) -> bool:
        return self.scale is not None or self.cov is not None

    def unknowns(self, row_shape: Shape) -> dict[str, Shape]:
        for name, value, shape in (
            ("scale", self.scale, row_shape),
            ("loc", self.loc, row_shape),
            ("cov", self.cov, 2 * row_shape),
        ):
            if value is not None and jnp.shape(value) not in ((), shape):
                raise ValueError(
                    f"{name} has shape {jnp.shape(value)}, but each observation has shape {row_shape}"
                )
        wanted = {"location": self.loc is None, "scale": not self._scale_is_known}
        return {name: row_shape for name, is_unknown in wanted.items() if is_unknown}

    def _unpack(self, theta: Parameter, row_shape: Shape) -> tuple[Any, Any]:
        if self._scale_is_known:
            return theta, 1.0 if self.scale is None else self.scale
        return (self.loc, theta) if self.loc is not None else tuple(theta.reshape(2, *row_shape))  # type: ignore[return-value]

    def _pack(self, loc: Array, scale: Array) -> Parameter:
        if self._scale_is_known or self.loc is not None:
            return loc if self._scale_is_known else scale
        return jnp.stack([loc, scale]).ravel()

    def _radii(self, deviations: Sample, scale: Any) -> tuple[Array, int, Array]:
        """Standardised distances, their dimension, and the log of the volume that standardising removes."""
        if self.cov is None:
            return abs(deviations / scale), 1, jnp.log(scale)
        columns = deviations.reshape(len(deviations), -1)
        matrix = whitener(self.cov, columns.shape[1], deviations.dtype)
        radii = length(whitened(columns, matrix)).reshape(-1, *[1] * (deviations.ndim - 1))
        return radii, len(matrix), -jnp.log(matrix.diagonal()).sum()

    def _log_factors(self, x: Sample, theta: Parameter) -> Array:
        """The log density of each coordinate, or of the whole row if the family is elliptical."""
        loc, scale = self._unpack(theta, x.shape[1:])
        radii, d, log_volume = self._radii(x - loc, jnp.where(scale > 0, scale, 1))
        return jnp.where(scale > 0, self.log_standard(radii, d) - log_volume, -jnp.inf)

    def log_terms(self, x: Sample, theta: Parameter) -> PerRow:
        return self._log_factors(x, theta).reshape(len(x), -1).sum(1)

    def has_cells(self, row_shape: Shape) -> bool:
        return self.cov is None or math.prod(row_shape) == 1

    def log_cell_terms(self, x: Sample, theta: Parameter, width: Any) -> PerRow:
        return cell_average(lambda x: self._log_factors(x, theta), x, width).reshape(len(x), -1).sum(1)

    def single_estimates(self, x: Sample) -> Candidates | None:
        if self._scale_is_known:
            return x
        return None if self.loc is None else abs(x - self.loc) / self.best_distance

    def _climb(self, x: Sample, steps: int, start: Array | None = None) -> Parameter:
        """Iteratively reweighted least squares, which never lowers these likelihoods."""
        if start is None:
            start = jnp.median(x, 0) if self.loc is None else jnp.zeros_like(x[0]) + self.loc
        distances = abs(x - start)
        scale = jnp.where((typical := jnp.median(distances, 0)) > 0, typical, distances.mean(0))
        if self._scale_is_known:
            scale = jnp.broadcast_to(self._unpack(start, x.shape[1:])[1], scale.shape).astype(x.dtype)

        def reweight(estimate: tuple[Array, Array], unused: None) -> tuple[tuple[Array, Array], None]:
            loc, scale = estimate
            radii, d, _ = self._radii(x - loc, scale)
            radii = jnp.maximum(radii, jnp.finfo(x.dtype).eps ** 0.5)
            pull = -jax.grad(lambda radii: self.log_standard(radii, d).sum())(radii)
            if self.loc is None:
                loc += (pull / radii * (x - loc)).sum(0) / (pull / radii).sum(0)
            return (loc, scale if self._scale_is_known else scale * jnp.sqrt((pull * radii).mean(0))), None

        return self._pack(*lax.scan(reweight, (start, scale), length=steps)[0])

    def fit(self, x: Sample) -> Parameter:
        return self._climb(x, _STEPS_FOR_A_CANDIDATE)

    def maximiser(self, x: Sample) -> Parameter:
        """With a known scale there may be several modes, so this also climbs from the best observation."""
        from_median = self._climb(x, _STEPS_FOR_THE_MLE)
        if not self._scale_is_known:
            return from_median
        real = jnp.ones(len(x), bool)
        best_row = x[self.log_likelihoods(x, real, x).argmax()]
        both = jnp.stack([from_median, self._climb(x, _STEPS_FOR_THE_MLE, best_row)])
        return both[self.log_likelihoods(x, real, both).argmax()]

    def _every_log_likelihood(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        return super().log_likelihoods(x, real, candidates)

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        if x.ndim > 1 or not self._scale_is_known or len(x) * len(candidates) < PAIRS_WORTH_PRUNING:
            return self._every_log_likelihood(x, real, candidates)

        exact = functools.partial(self._every_log_likelihood, x, real)
        return pruned(exact, lambda gaps: self.log_terms(gaps, jnp.zeros((), x.dtype)), x, real, candidates)


class Normal(LocationScale):
    """The normal density. `scale` is its standard deviation. Any number of candidates costs O(n)."""

    def log_standard(self, radius: Array, d: int) -> Array:
        return -(radius**2 + d * math.log(2 * math.pi)) / 2

    def _summary(self, x: Sample, real: Real) -> tuple[Array, Array]:
        """The mean less the first row, and the standard deviation."""
        deviations = x - x[0] - (offset := real_mean(x - x[0], real))
        unit = lax.stop_gradient(abs(deviations).max(0))
        variance = real_mean((deviations / jnp.where(unit > 0, unit, 1)) ** 2, real)
        return offset, unit * jnp.sqrt(jnp.where(unit > 0, variance, 1))

    def fit(self, x: Sample) -> Parameter:
        offset, sd = self._summary(x, jnp.ones(len(x), bool))
        return self._pack(x[0] + offset, sd if self.loc is None else jnp.hypot(sd, x[0] - self.loc + offset))

    def maximiser(self, x: Sample) -> Parameter:
        return self.fit(x)

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        offset, sd = self._summary(x, real)

        def of_one(theta: Parameter) -> Array:
            loc, scale = self._unpack(theta, x.shape[1:])
            radii, _, log_volume = self._radii(
                (x[0] - loc + offset)[None], safe := jnp.where(scale > 0, scale, 1)
            )
            spread = 0 if self._scale_is_known else (sd / safe) ** 2 / 2 + log_volume
            return -jnp.where(scale > 0, radii**2 / 2 + spread, jnp.inf).sum()

        return real.sum().astype(x.dtype) * jax.vmap(of_one)(candidates)


class Laplace(LocationScale):
    """The double exponential density, exp(-|x - loc| / scale) / (2 scale)."""

    has_elliptical_form = False

    def log_standard(self, radius: Array, d: int) -> Array:
        return -radius - math.log(2)

    def fit(self, x: Sample) -> Parameter:
        loc = jnp.median(x, 0) if self.loc is None else self.loc
        return self._pack(loc, abs(x - loc).mean(0))

    def maximiser(self, x: Sample) -> Parameter:
        return self.fit(x)


class Logistic(LocationScale):
    """The logistic density."""

    has_elliptical_form = False
    best_distance = 1.5434046384182085  # The root of z tanh(z / 2) = 1.

    def log_standard(self, radius: Array, d: int) -> Array:
        return -radius - 2 * jnp.log1p(jnp.exp(-radius))
