"""Mapping the real line onto each parameter's interval, without losing digits to a distant bound."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxel.runtime.arrays import product


class _Gaps(NamedTuple):
    """From the anchor to each bound. Where there is no bound, the gap is 1 and its share is 0."""

    has_lower: Bool[Array, " p"]
    has_upper: Bool[Array, " p"]
    below: Float[Array, " p"]
    above: Float[Array, " p"]
    rate: Float[Array, " p"]
    """The change in the log odds for a unit change of θ at the anchor: the sum of the gaps' reciprocals."""

    @property
    def bounded(self) -> Bool[Array, " p"]:
        return self.has_lower | self.has_upper


class Box(eqx.Module):
    """The logistic map between two bounds, the exponential beyond one, and otherwise the identity.

    A bounded entry is measured from `anchor`, where the map has slope 1. Near the anchor θ then has all its
    digits, however far away the bounds are.
    """

    lower: Float[Array, " p"]
    upper: Float[Array, " p"]
    anchor: Float[Array, " p"]

    @classmethod
    def around(cls, bounds: Float[Array, "2 p"], theta: Float[Array, " p"], margin: Array) -> "Box":
        """Anchored at θ, after moving that at least `margin` inside its interval."""
        lower, upper = bounds
        margin = jnp.minimum(margin, (upper - lower) / 4)
        return cls(lower, upper, jnp.clip(theta, lower + margin, upper - margin))

    def contains(self, theta: Float[Array, " p"]) -> Bool[Array, ""]:
        return ((theta > self.lower) & (theta < self.upper)).all()

    def _gaps(self) -> _Gaps:
        farthest = jnp.finfo(self.anchor.dtype).max ** 0.5  # Beyond this, a gap's reciprocal may underflow.
        has_lower, has_upper = self.lower > -farthest, self.upper < farthest
        below = jnp.where(has_lower, self.anchor - self.lower, 1)
        above = jnp.where(has_upper, self.upper - self.anchor, 1)
        rate = jnp.where(has_lower | has_upper, has_lower / below + has_upper / above, 1)
        return _Gaps(has_lower, has_upper, below, above, rate)

    def constrain(self, free: Float[Array, " p"]) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
        """θ, and the logarithm of each dθ/dfree."""
        gaps = self._gaps()
        log_odds = jnp.where(gaps.bounded, free * gaps.rate, 0)
        # The logarithm of the factor by which the gap above has shrunk.
        shrinking = jnp.where(
            gaps.has_upper,
            jnp.logaddexp(
                jnp.where(gaps.has_lower, -jnp.log(gaps.below * gaps.rate), -jnp.inf),
                log_odds - jnp.log(gaps.above * gaps.rate),
            ),
            0,
        )
        share_below, share_above = jnp.exp(log_odds - shrinking), jnp.exp(-shrinking)
        near_lower, near_upper = gaps.has_lower & (share_below < 0.5), gaps.has_upper & (share_above < 0.5)
        offset = jnp.expm1(jnp.where(near_upper, 0, log_odds)) * share_above / gaps.rate
        # θ is measured from the nearest of the anchor and the bounds.
        theta = jnp.where(
            near_lower,
            self.lower + gaps.below * share_below,
            jnp.where(near_upper, self.upper - gaps.above * share_above, self.anchor + offset),
        )
        return jnp.where(gaps.bounded, theta, free), log_odds - 2 * shrinking

    def unconstrain(self, theta: Float[Array, " p"]) -> Float[Array, " p"]:
        """The inverse of `constrain`."""
        gaps, offset = self._gaps(), theta - self.anchor

        def log_share(exists: Array, left: Array, change: Array, gap: Array) -> Array:
            left, change = jnp.where(exists, left, 1), jnp.where(exists, change, 0)
            return jnp.where(left < gap / 2, jnp.log(left / gap), jnp.log1p(change / gap))

        log_odds = log_share(gaps.has_lower, theta - self.lower, offset, gaps.below) - log_share(
            gaps.has_upper, self.upper - theta, -offset, gaps.above
        )
        return jnp.where(gaps.bounded, log_odds / gaps.rate, theta)


class ShearedBox(Box):
    """A box for `unshear @ θ`, such as two groups' means when θ is one of them and their difference."""

    shear: Float[Array, "p p"]
    """Its determinant is 1."""
    unshear: Float[Array, "p p"]

    def contains(self, theta: Float[Array, " p"]) -> Bool[Array, ""]:
        return super().contains(product(self.unshear, theta))

    def constrain(self, free: Float[Array, " p"]) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
        inner, log_slopes = super().constrain(free)
        return product(self.shear, inner), log_slopes

    def unconstrain(self, theta: Float[Array, " p"]) -> Float[Array, " p"]:
        return super().unconstrain(product(self.unshear, theta))
