"""Mapping the real line onto each parameter's interval, without losing digits to a distant bound."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxel.runtime.arrays import product, xp

Point = Float[Array, "*points p"]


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
        margin = xp.minimum(margin, (upper - lower) / 4)
        return cls(lower, upper, xp.clip(theta, lower + margin, upper - margin))

    @staticmethod
    def positive(where: Bool[np.ndarray, " p"], dtype: Any) -> "Box":
        """In which the free coordinate of each of these entries is its logarithm."""
        fields = np.where(where, 0, -np.inf), np.full(len(where), np.inf), np.ones(len(where))
        return (Box if where.any() else WholeSpace)(*(xp.asarray(field, dtype) for field in fields))

    def contains(self, theta: Point) -> Bool[Array, "*points"]:
        return ((theta > self.lower) & (theta < self.upper)).all(-1)

    def _gaps(self) -> _Gaps:
        farthest = xp.finfo(self.anchor.dtype).max ** 0.5  # Beyond this, a gap's reciprocal may underflow.
        has_lower, has_upper = self.lower > -farthest, self.upper < farthest
        below = xp.where(has_lower, self.anchor - self.lower, 1)
        above = xp.where(has_upper, self.upper - self.anchor, 1)
        rate = xp.where(has_lower | has_upper, has_lower / below + has_upper / above, 1)
        return _Gaps(has_lower, has_upper, below, above, rate)

    def constrain(self, free: Point) -> tuple[Point, Point]:
        """θ, and the logarithm of each dθ/dfree."""
        gaps = self._gaps()
        log_odds = xp.where(gaps.bounded, free * gaps.rate, 0)
        # The logarithm of the factor by which the gap above has shrunk.
        shrinking = xp.where(
            gaps.has_upper,
            xp.logaddexp(
                xp.where(gaps.has_lower, -xp.log(gaps.below * gaps.rate), -xp.inf),
                log_odds - xp.log(gaps.above * gaps.rate),
            ),
            0,
        )
        share_below, share_above = xp.exp(log_odds - shrinking), xp.exp(-shrinking)
        near_lower, near_upper = gaps.has_lower & (share_below < 0.5), gaps.has_upper & (share_above < 0.5)
        offset = xp.expm1(xp.where(near_upper, 0, log_odds)) * share_above / gaps.rate
        # θ is measured from the nearest of the anchor and the bounds.
        theta = xp.where(
            near_lower,
            self.lower + gaps.below * share_below,
            xp.where(near_upper, self.upper - gaps.above * share_above, self.anchor + offset),
        )
        return xp.where(gaps.bounded, theta, free), log_odds - 2 * shrinking

    def unconstrain(self, theta: Point) -> Point:
        """The inverse of `constrain`."""
        gaps, offset = self._gaps(), theta - self.anchor

        def log_share(exists: Array, left: Array, change: Array, gap: Array) -> Array:
            near_bound = exists & (left < gap / 2)
            left, change = xp.where(near_bound, left, 1), xp.where(exists & ~near_bound, change, 0)
            return xp.where(near_bound, xp.log(left / gap), xp.log1p(change / gap))

        log_odds = log_share(gaps.has_lower, theta - self.lower, offset, gaps.below) - log_share(
            gaps.has_upper, self.upper - theta, -offset, gaps.above
        )
        return xp.where(gaps.bounded, log_odds / gaps.rate, theta)


class WholeSpace(Box):
    """A box that is known to have no bounds, and so costs nothing to compile or to run."""

    def constrain(self, free: Point) -> tuple[Point, Point]:
        return free, xp.zeros_like(free)

    def unconstrain(self, theta: Point) -> Point:
        return theta


class ShearedBox(Box):
    """A box for `unshear @ θ`, such as two groups' means when θ is one of them and their difference."""

    shear: Float[Array, "p p"]
    """Its determinant is 1."""
    unshear: Float[Array, "p p"]

    def contains(self, theta: Point) -> Bool[Array, "*points"]:
        return super().contains(product(theta, self.unshear.T))

    def constrain(self, free: Point) -> tuple[Point, Point]:
        inner, log_slopes = super().constrain(free)
        return product(inner, self.shear.T), log_slopes

    def unconstrain(self, theta: Point) -> Point:
        return super().unconstrain(product(theta, self.unshear.T))
