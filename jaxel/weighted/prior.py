"""The prior behind refined weights, as a density in `Coordinates`.

For locations and scales it is flat, which makes intervals exact. A user's family may have other parameters.
Three kinds need Jeffreys' prior instead: those of a 0/1 response, the mean of counts, and any whose
likelihood levels off, as that of Student's degrees of freedom does. A flat prior gives the last no posterior.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxel.weighted.family import Family, PerRow, Real, Sample, in_blocks
from jaxel.weighted.optimise import Coordinates

# θ walks away from `init` on rungs this far apart, until a step no longer changes the log densities.
_RUNGS = 64
_RUNG_RATIO = 4
_UNNOTICED_IN_A_ROW = 0.05
_UNNOTICED_IN_ALL = 0.5
_ROUNDING_IN_ALL = 1e-3
# Far out on the level a density's formula is only rounding error, so the prior stops. Towards 0 it is safer.
_MORE_RUNGS_TOWARDS_ZERO = 4


def _binary_log_information(log_chances: PerRow, scores: Float[Array, "n p"]) -> Float[Array, ""]:
    """Of Fisher's information. A row's unseen outcome has the remaining chance, which fixes its score too."""
    is_uncertain = log_chances < 0
    odds = jnp.exp(log_chances) / -jnp.expm1(jnp.where(is_uncertain, log_chances, -1))
    information = (jnp.where(is_uncertain, odds, 0)[:, None, None] * scores[..., None] * scores[:, None]).sum(
        0
    )
    return jnp.log(information[0, 0]) if len(information) == 1 else jnp.linalg.slogdet(information)[1]


def _has_binary_response(x: Sample, family: Family, theta: Array) -> Bool[Array, ""]:
    """Whether some column holds 0 or 1, with chances that add up to 1 in every row."""
    columns = x.reshape(len(x), -1)

    def is_response(j: Array) -> Array:
        both = (columns.at[:, j].set(value).reshape(x.shape) for value in (0, 1))
        total = sum(jnp.exp(family.log_terms(rows, theta)) for rows in both)
        return ((columns[:, j] * (1 - columns[:, j]) == 0) & (jnp.abs(total - 1) < _ROUNDING_IN_ALL)).all()

    return lax.map(is_response, jnp.arange(columns.shape[1])).any()


class DefaultPrior(NamedTuple):
    family: Family
    x: Sample
    real: Real
    coordinates: Coordinates
    limits: Float[Array, "2 p"]
    """Finite where the likelihood levels off."""
    is_binary: Bool[Array, ""]

    def _terms(self, free: Float[Array, " p"]) -> PerRow:
        return jnp.where(self.real, self.family.log_terms(self.x, self.coordinates.natural(free)), 0)

    def scores(self, free: Float[Array, " p"]) -> Float[Array, "n p"]:
        return jax.jacfwd(self._terms)(free)

    def log_density(self, free: Float[Array, "m p"]) -> Float[Array, " m"]:
        if self.family.rough_value is None:
            return jnp.zeros(len(free), free.dtype)
        levels_off = jnp.isfinite(self.limits).any(0)
        is_count = (self.x == jnp.round(self.x)).all() & (not self.family.has_cells(self.x.shape[1:]))

        def of_one(free: Array) -> Array:
            terms, scores = self._terms(free), self.scores(free)
            # Selecting the inputs too keeps the unused branch's NaN out of the gradient.
            of_binary = (
                _binary_log_information(*(jnp.where(self.is_binary, v, 0) for v in (terms, scores))) / 2
            )
            by_scores = jnp.log(jnp.where(levels_off, (scores**2).sum(0), 1)) / 2
            others = jnp.where(~levels_off & is_count & self.coordinates.positive, free / 2, by_scores)
            return jnp.where(self.is_binary, of_binary, others.sum())

        values = in_blocks(jax.vmap(of_one), free, self.x.size * free.shape[1] ** 2)
        inside = ((free >= self.limits[0]) & (free <= self.limits[1])).all(1)
        return jnp.where(inside & ~jnp.isnan(values), values, -jnp.inf)

    def _has_levelled(self, steps: Float[Array, "walks rungs 2 p"]) -> Bool[Array, "walks rungs"]:
        """Whether each step, from one θ to another, changes little and far less than the one before."""

        def changes(step: Array) -> Array:
            change = jnp.diff(jax.vmap(self._terms)(step), axis=0)
            return jnp.stack([abs(change).max(), abs(change.sum()), abs(change).sum()])

        flat = in_blocks(jax.vmap(changes), steps.reshape(-1, *steps.shape[2:]), 2 * self.x.size)
        largest, net, gross = flat.T.reshape(3, *steps.shape[:2])
        slows = (largest[:, 1:] < largest[:, :-1] / 2) & (gross[:, :-1] > _ROUNDING_IN_ALL)
        slows = jnp.pad(slows & jnp.isfinite(gross[:, :-1]), [(0, 0), (1, 0)])
        return slows & (largest < _UNNOTICED_IN_A_ROW) & (net < _UNNOTICED_IN_ALL)


def default_prior(x: Sample, real: Real, family: Family, shape: tuple[int, ...]) -> DefaultPrior:
    coordinates, p = Coordinates(family.positive(x.shape[1:]), shape), math.prod(shape)
    signs = np.array([[-1], [1]], x.dtype)
    prior = DefaultPrior(
        family, x, real, coordinates, jnp.full(p, jnp.inf, x.dtype) * signs, jnp.array(False)
    )
    if family.rough_value is None:
        return prior

    rough_value = jnp.asarray(family.rough_value, x.dtype)
    start, rungs = coordinates.free(rough_value[None])[0], np.arange(_RUNGS + 1)
    distances = jnp.where(
        coordinates.positive[:, None],
        (rungs * math.log(_RUNG_RATIO)).astype(x.dtype),
        jnp.maximum(abs(start), 1)[:, None] * (_RUNG_RATIO ** (rungs - _RUNGS / 2)).astype(x.dtype),
    )
    moves = (signs[..., None] * distances).reshape(2 * p, -1)
    walks = start + moves[..., None] * np.tile(np.eye(p, dtype=x.dtype), (2, 1))[:, None]
    levelled = lax.stop_gradient(prior._has_levelled(jnp.stack([walks[:, :-1], walks[:, 1:]], 2)))
    towards_zero = (coordinates.positive & (signs < 0)).ravel()
    last = jnp.minimum(levelled.argmax(1) + 1 + _MORE_RUNGS_TOWARDS_ZERO * towards_zero, _RUNGS)
    limits = start + moves[np.arange(2 * p), last].reshape(2, p)
    return prior._replace(
        limits=jnp.where(levelled.any(1).reshape(2, p), limits, prior.limits),
        is_binary=_has_binary_response(x, family, rough_value) & (not family.has_cells(x.shape[1:])),
    )
