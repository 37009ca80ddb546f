"""Bisection: where a condition stops holding, between a point where it holds and one where it does not."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Num

from jaxel.runtime.arrays import repeat, xp


class Bracket(NamedTuple):
    """The condition holds at `inside`, and fails at `outside`. Either may be the larger."""

    inside: Num[Array, "*problems"]
    outside: Num[Array, "*problems"]

    @property
    def middle(self) -> Num[Array, "*problems"]:
        """It cannot overflow. For integers it is rounded down."""
        if xp.issubdtype(self.inside.dtype, xp.integer):
            return (self.inside >> 1) + (self.outside >> 1) + (self.inside & self.outside & 1)
        return self.inside / 2 + self.outside / 2

    def narrowed(self, point: Num[Array, "*problems"], holds: Bool[Array, "*problems"]) -> "Bracket":
        """With `point` in place of the end that is on its side."""
        return Bracket(xp.where(holds, point, self.inside), xp.where(holds, self.outside, point))


def bisect(
    holds: Callable[[Num[Array, "*problems"]], Bool[Array, "*problems"]],
    inside: Num[Array, "*problems"],
    outside: Num[Array, "*problems"],
    halvings: Any,
) -> Bracket:
    """Halves each problem's bracket so many times. The two ends are taken on trust, and never tried."""

    def halve(_: Any, bracket: Bracket) -> Bracket:
        middle = bracket.middle
        return bracket.narrowed(middle, holds(middle))

    return repeat(halvings, halve, Bracket(inside, outside))
