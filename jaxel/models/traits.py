"""What a ready-made model declares about itself."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from jaxtyping import Array, Float, PyTree

if TYPE_CHECKING:
    from jaxel.models.model import Model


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

    has_rows: bool = True
    """If not, `root` is all there is to the likelihood, and `rows` serve only for a first estimate."""

    instruments: Callable[[PyTree], Float[Array, "n q"]] | None = None
    """Of the data. Their cross product weighs the first step of GMM."""

    diagnose: Callable[["Model"], None] | None = None
    """Called when no estimate is found. It raises a `ValueError` if it can tell why."""
