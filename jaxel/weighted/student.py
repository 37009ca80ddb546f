"""Student's t and Cauchy densities, whose likelihoods need few logarithms."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array

from jaxel.runtime.reductions import GROUP, reduce_together
from jaxel.weighted.family import Candidates, Family, PerCandidate, Real, Sample, in_blocks, known
from jaxel.weighted.location_scale import LocationScale


class StudentT(LocationScale):
    """Student's t density with `df` degrees of freedom."""

    df: Any

    def __init__(self, df: Any, scale: Any = None, *, loc: Any = None, cov: Any = None) -> None:
        super().__init__(scale, loc=loc, cov=cov)
        self.df = known(df, "df", positive=True, most_axes=0)

    def log_standard(self, radius: Array, d: int) -> Array:
        size = jnp.maximum(lax.stop_gradient(radius), 1)  # Taken out so that the square cannot overflow.
        log_base = 2 * jnp.log(size) + jnp.log((1 / size) ** 2 + (radius / size) ** 2 / self.df)
        return self._log_peak(d) - (self.df + d) / 2 * log_base

    def _log_peak(self, d: int) -> Array:
        return gammaln((self.df + d) / 2) - gammaln(self.df / 2) - d / 2 * jnp.log(self.df * math.pi)

    def _every_log_likelihood(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        if self.scale is None:
            return super()._every_log_likelihood(x, real, candidates)
        return _by_products(self, x, real, candidates)


class Cauchy(StudentT):
    """The Cauchy density. `scale` is its half-width at half height."""

    def __init__(self, scale: Any = None, *, loc: Any = None, cov: Any = None) -> None:
        super().__init__(1.0, scale, loc=loc, cov=cov)


@jax.custom_jvp
def _by_products(family: StudentT, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
    """Multiplies several terms before each logarithm, and sums term by term only if that overflows."""
    terms = GROUP if x.dtype == jnp.float64 else 2
    columns = x.reshape(len(x), -1).T
    reciprocals = real.astype(x.dtype) / (jnp.ones_like(columns).T * family.scale * jnp.sqrt(family.df)).T
    halves, reciprocals = (
        jnp.pad(values, [(0, 0), (0, -len(x) % (2 * terms))]).reshape(len(columns), 2, terms, -1, 1)
        for values in (columns, reciprocals)
    )

    def of_block(block: Candidates) -> PerCandidate:
        locations = block.reshape(len(block), -1).T[:, None, None]
        factors = [1 + ((halves[:, i] - locations) * reciprocals[:, i]) ** 2 for i in range(2)]
        left, right = reduce_together(factors, lax.mul, 1, 1)
        return jnp.log(left * right).sum((0, 1))

    def term_by_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Depending on the state stops XLA from moving this work out of a loop that seldom runs.
        return Family.log_likelihoods(family, x, real, jnp.where(state[1], candidates, 0)), jnp.array(False)

    at_peak = real.sum().astype(x.dtype) * family.log_terms(x[:1], x[0])[0]
    cost = min(x.size, 2**15)  # However long x is, a block keeps enough candidates to fill the vectors.
    quick = at_peak - (family.df + 1) / 2 * in_blocks(of_block, candidates, cost)
    # Under `vmap` a `cond` would run both branches; a loop can run zero times.
    return lax.while_loop(lambda state: state[1], term_by_term, (quick, ~jnp.isfinite(quick).all()))[0]


@_by_products.defjvp
def _by_products_jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(Family.log_likelihoods, primals, tangents)
