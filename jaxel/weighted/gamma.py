"""Gamma and exponential rates."""

from typing import Any

import jax.numpy as jnp
from jax.scipy.special import gammaln, xlogy

from jaxel.weighted.family import (
    Candidates,
    Family,
    Parameter,
    PerCandidate,
    PerRow,
    Real,
    Sample,
    Shape,
    known,
    real_mean,
)


class Gamma(Family):
    """The gamma density with known `shape`. It estimates the rate."""

    shape: Any

    def __init__(self, shape: Any) -> None:
        self.shape = known(shape, "shape", positive=True, most_axes=0)

    def unknowns(self, row_shape: Shape) -> dict[str, Shape]:
        if row_shape:
            raise ValueError(f"{type(self).__name__} needs x to be a vector. For many samples, use jax.vmap")
        return {"rate": ()}

    def log_terms(self, x: Sample, theta: Parameter) -> PerRow:
        rate = jnp.where(theta > 0, theta, 1)
        value = self.shape * jnp.log(rate) + xlogy(self.shape - 1, x) - rate * x - gammaln(self.shape)
        return jnp.where((x >= 0) & (theta > 0), value, -jnp.inf)

    def has_cells(self, row_shape: Shape) -> bool:
        return True

    def single_estimates(self, x: Sample) -> Candidates:
        return jnp.where(x > 0, self.shape / jnp.where(x > 0, x, 1), jnp.inf)

    def fit(self, x: Sample) -> Parameter:
        return self.shape / x.mean()

    def in_support(self, x: Sample) -> Real:
        return (x > 0) | ((x == 0) & (self.shape <= 1))

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        # Relative to the maximum, so that the large terms that all candidates share never appear.
        mean = real_mean(x, real) / self.shape
        ratio = jnp.where(candidates > 0, candidates, 1) * jnp.where(mean > 0, mean, 1)
        relative = self.shape * (jnp.log(ratio) - jnp.where(mean > 0, ratio - 1, 0))
        return jnp.where(
            (candidates > 0) & (ratio < jnp.inf), real.sum().astype(x.dtype) * relative, -jnp.inf
        )


class Exponential(Gamma):
    """The density θ exp(-θx) on x ≥ 0. It estimates the rate θ."""

    def __init__(self) -> None:
        self.shape = 1.0
