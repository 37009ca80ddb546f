"""What the search is given: a function of z that is about its minimum plus |z|² near z = 0.

So z is in standard errors. The function is inf wherever it has no value, which makes walls. It also takes a
relaxation: a vector that moves the walls aside, and which is 0 for the function that is wanted.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from jaxel.runtime.arrays import product, xp

Place = Float[Array, " p"]
Relaxation = Float[Array, " q"]
Scalar = Float[Array, ""]
Flag = Bool[Array, ""]

NUM_DIRECTIONS = 6


class Probe(NamedTuple):
    """The function at one place."""

    value: Scalar
    gradient: Place
    multiplier: Float[Array, " q"]
    """The search only carries it, for surveys and warm starts."""
    undecided: Flag
    """Whether the value is inf only for want of effort."""


class Point(NamedTuple):
    """Where a minimisation over the free directions stands."""

    z: Place
    value: Scalar
    gradient: Place
    inverse_hessian: Float[Array, "p p"]
    """Its estimate, on the free directions."""
    step: Place
    """The quasi-Newton step from here."""
    multiplier: Float[Array, " q"]
    settled: Flag
    """Whether this is a local minimum, to within the tolerance."""
    homing: Flag
    """Whether the minimisation was given up, because it was heading for a known minimum."""
    undecided: Flag
    """Whether any probe on the way was."""

    @classmethod
    def untried(cls, z: Place, inverse_hessian: Float[Array, "p p"], q: int) -> "Point":
        return cls(
            z=z,
            value=xp.array(xp.inf, z.dtype),
            gradient=xp.zeros_like(z),
            inverse_hessian=inverse_hessian,
            step=xp.zeros_like(z),
            multiplier=xp.zeros(q, z.dtype),
            settled=xp.array(False),
            homing=xp.array(False),
            undecided=xp.array(False),
        )

    @property
    def gain(self) -> Scalar:
        """How much lower the value would be after `step`."""
        return -product(self.step, self.gradient) / 2


class Survey(NamedTuple):
    """Whether a local minimum may not be the least, and the directions in which to look for a lower one."""

    risky: Flag
    directions: Float[Array, "6 p"]


class Smooth(NamedTuple):
    """A function with a gradient."""

    probe: Callable[[Place, Relaxation, Point], Probe]
    """It is also given a point nearby, or an untried one, from which it may take a warm start."""


class Jagged(NamedTuple):
    """A step function."""

    values: Callable[[Float[Array, "m p"], Relaxation], tuple[Float[Array, " m"], Bool[Array, " m"]]]
    """At several places, and whether each is undecided."""
    has_freedom: bool = True
    """False if it is known before tracing that no direction is free."""


@dataclasses.dataclass(frozen=True)
class Landscape:
    """A function, with the directions to minimise over. The least value along those is its profile."""

    function: Smooth | Jagged
    free: Float[Array, "p p"]
    """Projects onto those directions."""
    minimum: Scalar
    resolution: Scalar
    """The smallest change in z that rounding leaves meaningful."""
    q: int
    """The length of a relaxation."""
    relaxation: Callable[[Place], Relaxation]
    """One under which this place has a value."""
    is_out_of_bounds: Callable[[Place], Flag]
    """Whether a wall here was put there on purpose, and is not due to overflow."""
    survey: Callable[[Point, Scalar, Flag], Survey] | None = None
    """Of a minimum, its distance along the path, and whether it is already in doubt. None if there is only
    one valley."""

    @property
    def smooth(self) -> bool:
        return isinstance(self.function, Smooth)
