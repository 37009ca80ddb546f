"""Backtracking line search: shortening a step until it gains enough (Nocedal and Wright, chapter 3)."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Bool, Float

from jaxel.runtime.arrays import is_on_host, while_loop, xp

Scalar = Float[Array, ""]

_ARMIJO_SHARE = 1e-4
_LEAST_CONTRACTION, _MOST_CONTRACTION = 0.5, 0.1  # Safeguards for an interpolated length, as its shares.
_CONTRACTION_AT_A_WALL = 0.25


def backtrack(too_long: Callable[[Scalar], Bool[Array, ""]], length: Scalar, shortest: Any) -> Scalar:
    """Halves `length` while it is `too_long`. A result of `shortest` or less means that none served."""

    def goes_on(length: Scalar) -> Any:
        if is_on_host():  # Where a trial that could not matter can be skipped.
            return length > shortest and too_long(length)
        return (length > shortest) & too_long(length)

    return while_loop(goes_on, lambda length: length / 2, length)


def meets_armijo(
    before: Scalar, after: Scalar, expected_fall: Scalar, noise: Any = 0, share: float = _ARMIJO_SHARE
) -> Bool[Array, ""]:
    """Whether the value fell by this share of what its slope promised, to within rounding `noise`."""
    return (after < xp.inf) & (after <= before - share * expected_fall + noise)


def contraction(before: Scalar, after: Scalar, expected_fall: Scalar) -> Scalar:
    """The share of a rejected step to try next: the lowest point of the parabola that fits what is known."""
    lowest = expected_fall / (2 * (after - before + expected_fall))
    return xp.clip(
        xp.where(after < xp.inf, lowest, _CONTRACTION_AT_A_WALL), _MOST_CONTRACTION, _LEAST_CONTRACTION
    )
