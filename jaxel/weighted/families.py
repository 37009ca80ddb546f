"""Parametric families. Each is built with its known parameters, and estimates the one that is left."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxel.runtime.precision import as_numbers, is_traced
from jaxel.runtime.reductions import GROUP, reduce_together

Sample = Float[Array, " n"]
Real = Bool[Array, " n"]
Candidates = Float[Array, " m"]

_PAIRS_AT_ONCE = 2**20


def _in_blocks(function: Callable[[Candidates], Candidates], candidates: Candidates, rows: int) -> Candidates:
    """Maps over a bounded number of pairs at a time, in the gradient too."""
    blocks = -(-len(candidates) * rows // _PAIRS_AT_ONCE)
    if blocks == 1:
        return function(candidates)
    blocks = min(blocks, len(candidates))
    filled = jnp.pad(candidates, (0, -len(candidates) % blocks), mode="edge").reshape(blocks, -1)
    return lax.map(jax.checkpoint(function), filled).ravel()[: len(candidates)]


def _average(x: Sample, real: Real) -> Float[Array, ""]:
    return x[0] + jnp.where(real, (x - x[0]) / real.sum().astype(x.dtype), 0).sum()


class Family(eqx.Module):
    """A density with one unknown parameter. A subclass needs `log_density` and `single_estimates`."""

    parameter: ClassVar[str] = "theta"

    @abc.abstractmethod
    def log_density(self, x: Sample, theta: Float[Array, ""]) -> Sample: ...

    @abc.abstractmethod
    def single_estimates(self, x: Sample) -> Sample:
        """The maximum likelihood estimate from each observation alone."""

    def in_support(self, x: Sample) -> Real:
        return jnp.ones(x.shape, bool)

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> Candidates:
        """Each candidate's log likelihood over the `real` rows, up to a constant that they all share."""
        of_block = jax.vmap(lambda theta: jnp.where(real, self.log_density(x, theta), 0).sum())
        return _in_blocks(of_block, candidates, len(x))

    def mle(self, x: Sample) -> Float[Array, ""]:
        """The maximum likelihood estimate, for families in which it has a closed form."""
        raise ValueError(f"the maximum likelihood estimate of {type(self).__name__} has no closed form")


class Exponential(Family):
    """The density θ exp(-θx) on x ≥ 0. It estimates the rate θ."""

    parameter = "rate"

    def log_density(self, x: Sample, theta: Float[Array, ""]) -> Sample:
        return jnp.where(
            (x >= 0) & (theta > 0), jnp.log(jnp.where(theta > 0, theta, 1)) - theta * x, -jnp.inf
        )

    def single_estimates(self, x: Sample) -> Sample:
        return jnp.where(x > 0, 1 / jnp.where(x > 0, x, 1), jnp.inf)

    def in_support(self, x: Sample) -> Real:
        return x >= 0

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> Candidates:
        size, mean = real.sum().astype(x.dtype), jnp.where(real, x, 0).sum() / real.sum().astype(x.dtype)
        # Relative to the maximum, so that the large terms that all candidates share never appear.
        ratio = jnp.where(candidates > 0, candidates, 1) * jnp.where(mean > 0, mean, 1)
        relative = jnp.log(ratio) - jnp.where(mean > 0, ratio - 1, 0)
        return jnp.where((candidates > 0) & (ratio < jnp.inf), size * relative, -jnp.inf)

    def mle(self, x: Sample) -> Float[Array, ""]:
        return 1 / x.mean()


def _as_scale(scale: Any) -> Any:
    if scale is None:
        raise ValueError("give the family's known scale, such as scale=1.0; it estimates the location")
    scale = as_numbers(scale, "scale")
    if scale.ndim or not (is_traced(scale) or 0 < float(scale) < np.inf):
        raise ValueError(f"scale must be one positive, finite number, not {scale}")
    return scale if isinstance(scale, jax.Array) else float(scale)


class _Location(Family):
    """A symmetric density with a known scale."""

    parameter = "location"

    scale: Float[Array, ""] | float = eqx.field(default=None, converter=_as_scale)

    def single_estimates(self, x: Sample) -> Sample:
        return x


class Normal(_Location):
    """The normal density with known standard deviation `scale`. It estimates the location."""

    def log_density(self, x: Sample, theta: Float[Array, ""]) -> Sample:
        return jax.scipy.stats.norm.logpdf((x - theta) / self.scale) - jnp.log(self.scale)

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> Candidates:
        distance = ((candidates - x[0]) - _average(x - x[0], real)) / self.scale
        return -real.sum().astype(x.dtype) / 2 * distance**2

    def mle(self, x: Sample) -> Float[Array, ""]:
        return x.mean()


class Cauchy(_Location):
    """The Cauchy density with known half-width `scale`. It estimates the location."""

    def log_density(self, x: Sample, theta: Float[Array, ""]) -> Sample:
        distance = (x - theta) / self.scale
        size = jnp.maximum(
            abs(lax.stop_gradient(distance)), 1
        )  # Taken out so that the square cannot overflow.
        return (
            -2 * jnp.log(size)
            - jnp.log((1 / size) ** 2 + (distance / size) ** 2)
            - jnp.log(jnp.pi * self.scale)
        )

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> Candidates:
        return _cauchy_log_likelihoods(self, x, real, candidates)


@jax.custom_jvp
def _cauchy_log_likelihoods(family: Cauchy, x: Sample, real: Real, candidates: Candidates) -> Candidates:
    """Multiplies several terms before each logarithm, and sums term by term only if that overflows."""
    terms = GROUP if x.dtype == jnp.float64 else 2
    halves, reciprocals = (
        jnp.pad(values, (0, -len(x) % (2 * terms))).reshape(2, terms, -1, 1)
        for values in (x, real.astype(x.dtype) / family.scale)
    )

    def by_products(block: Candidates) -> Candidates:
        factors = [1 + ((halves[i] - block) * reciprocals[i]) ** 2 for i in range(2)]
        left, right = reduce_together(factors, lax.mul, 1, 0)
        return -jnp.log(left * right).sum(0)

    def term_by_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Depending on the state stops XLA from moving this work out of a loop that seldom runs.
        unit = jnp.where(state[1], candidates, 0)
        return Family.log_likelihoods(family, x, real, unit), jnp.array(False)

    quick = _in_blocks(by_products, candidates, len(x))
    # Under `vmap` a `cond` would run both branches; a loop can run zero times.
    return lax.while_loop(lambda state: state[1], term_by_term, (quick, ~jnp.isfinite(quick).all()))[0]


@_cauchy_log_likelihoods.defjvp
def _cauchy_log_likelihoods_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(Family.log_likelihoods, primals, tangents)
