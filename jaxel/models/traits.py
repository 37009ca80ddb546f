"""What a ready-made model declares about itself."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from jaxtyping import Array, Float, PyTree

if TYPE_CHECKING:
    from jaxel.dual.root import Problem
    from jaxel.models.model import Model

REAL, POSITIVE = (-math.inf, math.inf), (0.0, math.inf)
_ENOUGH_LARGE_ERRORS = 6


def chance_of_none(expected: Float[Array, ""]) -> Float[Array, ""]:
    """How much to fear that rows which should hold this many large errors hold few or none, from 1 to 0."""
    return 1 / (1 + (expected / _ENOUGH_LARGE_ERRORS) ** 2)


class GroupMeans(NamedTuple):
    """Each moment is a deviation from one group's mean, and is 0 outside that group."""

    membership: Callable[[PyTree], Float[Array, "n groups"]]
    """Of the data. There is one group, or one for each moment."""
    parameters: Callable[[Float[Array, "q ..."]], Float[Array, "p ..."]]
    """θ as a linear function of the means."""
    exclusive: bool = False
    """Whether the means are the shares of exclusive categories."""

    def theta(self, means: Float[Array, " q"]) -> Float[Array, " p"]:
        return self.parameters(means / means.sum() if self.exclusive else means)


class Traits(NamedTuple):
    """What is known about a model beforehand. Each saves work or sharpens a message."""

    smooth: bool | None = None
    """Whether derivatives describe how the moments move. None means that `fit` must find out."""

    unique_root: bool = False
    """If there are as many moments as parameters, Newton's method finds their root if they have one."""

    convex: bool = False
    """The statistic has no second local minimum on any line."""

    init_is_estimate: bool = False

    group_means: GroupMeans | None = None

    automatic_support: Callable[["Model", PyTree], "Model"] | None = None
    """For a model of traced data. Given their values, it adds the support that they call for, if any."""

    peaks_at_root: bool = False
    """For a likelihood without rows: it peaks where its equations balance, so `fit` need not search."""

    instruments: Callable[[PyTree], Float[Array, "n q"]] | None = None
    """Of the data. Their cross product weighs the first step of GMM."""

    working_model: Callable[[Array, PyTree], tuple[Float[Array, "errors q"], Float[Array, ""]]] | None = None
    """For a regression, of θ and a row: what multiplies each of its errors in the
    moments, and the variance that they would have if all rows were alike, up to a common factor."""

    ranges: tuple[tuple[float, float], ...] | None = None
    """For each parameter, the open interval in which it must lie whatever the data, as a variance does."""

    least_variances: Callable[[Array, "Problem"], Float[Array, " p"]] | None = None
    """Of θ̂ and its moments: for each estimate, a variance that the sandwich is not believed to be below."""

    heaped: bool = False
    """So many observations are tied near a quantile that they must be treated as discrete."""

    diagnose: Callable[["Model"], None] | None = None
    """Called when no estimate is found. It raises a `ValueError` if it can tell why."""
