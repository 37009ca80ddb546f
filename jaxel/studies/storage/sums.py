"""Running sums of powers. They are exact fractions, so no order of adding them changes a result."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_ORDERS = range(5)
_SAFE = 2.0**200  # Fourth powers of numbers between this and its inverse keep their digits.


def _shifted(sums: list[Fraction], shift: Fraction) -> tuple[Fraction, ...]:
    """From the sums of powers of x, those of x + shift."""
    for order in _ORDERS[1:]:
        for k in range(len(sums) - 1, order - 1, -1):
            sums[k] += shift * sums[k - 1]
    return tuple(sums)


class Sums(NamedTuple):
    powers: tuple[Fraction, ...] = (Fraction(0),) * len(_ORDERS)
    """Of the finite values, from the power 0."""
    below: int = 0
    above: int = 0
    """The counts of -inf and +inf, which are the ends of unbounded intervals."""

    @classmethod
    def of_flags(cls, values: Float[np.ndarray, " replications"]) -> "Sums":
        """Of zeros and ones, with NaN for a failure."""
        ones = int(np.count_nonzero(values == 1))
        return cls((Fraction(ones + int(np.count_nonzero(values == 0))), *[Fraction(ones)] * 4))

    @classmethod
    def of(cls, values: Float[np.ndarray, " replications"]) -> "Sums":
        """NaN is left out."""
        low, high, infinite = values.min(initial=np.inf), values.max(initial=-np.inf), (0, 0)
        if not -np.inf < low <= high < np.inf:
            infinite = int(np.count_nonzero(values == -np.inf)), int(np.count_nonzero(values == np.inf))
            if not len(values := values[np.isfinite(values)]):
                return cls(below=infinite[0], above=infinite[1])
            low, high = values.min(), values.max()
        size = max(-low, high)
        unit = 1.0 if 1 / _SAFE < size < _SAFE else math.ldexp(0.5, math.frexp(size)[1])
        values = values if unit == 1 else values / unit
        # About the mean, since floating-point sums about 0 would lose a small spread.
        deviations = values - (centre := low / unit if low == high else values.mean())
        squares = deviations * deviations
        central = len(values), deviations.sum(), squares.sum()
        higher = (np.einsum("i,i", squares, other) for other in (deviations, squares))
        powers = _shifted([Fraction(float(total)) for total in (*central, *higher)], Fraction(centre))
        return cls(
            powers if unit == 1 else tuple(x * Fraction(unit) ** k for k, x in enumerate(powers)), *infinite
        )

    def plus(self, other: "Sums") -> "Sums":
        powers = tuple(mine + theirs for mine, theirs in zip(self.powers, other.powers, strict=True))
        return Sums(powers, self.below + other.below, self.above + other.above)

    def to_json(self) -> list:
        return [list(map(str, self.powers)), self.below, self.above]

    @classmethod
    def from_json(cls, fields: list) -> "Sums":
        return cls(tuple(map(Fraction, fields[0])), *fields[1:])

    @property
    def size(self) -> int:
        return int(self.powers[0]) + self.below + self.above

    @property
    def mean(self) -> float:
        if self.below or self.above:
            return math.nan if self.below and self.above else math.copysign(math.inf, self.above - self.below)
        return float(self.powers[1] / self.powers[0])

    def _central(self) -> tuple[Fraction, ...]:
        return _shifted(list(self.powers), -self.powers[1] / self.powers[0])

    @property
    def sd(self) -> float:
        if self.size < 2 or self.below or self.above:
            return math.nan
        variance = max(self._central()[2], Fraction(0)) / (self.size - 1)
        # The variance itself may be beyond the range of floats.
        half = (variance.numerator.bit_length() - variance.denominator.bit_length()) // 2
        return math.ldexp(math.sqrt(variance / Fraction(4) ** half), half)

    @property
    def kurtosis(self) -> float:
        if not self.sd > 0:
            return math.nan
        central = self._central()
        return float(self.size * central[4] / central[2] ** 2)
