"""The columns of a study's table, which has a row for each replication."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

JOINT = "joint"
"""The parameter that stands for all of them, in a test or region for the whole vector."""

UNMIXED = "unmixed"
"""The quantity that says whether a sampler's draws failed their diagnostic."""

FLAGS = ("covered", "rejected", "preferred", UNMIXED)
"""The quantities that are 0 or 1."""


class Column(NamedTuple):
    analysis: str
    parameter: str
    quantity: str

    @property
    def label(self) -> str:
        return "/".join(filter(None, self))


class Pair(NamedTuple):
    column: Column
    left: Column
    right: Column

    def compare(
        self, left: Float[np.ndarray, " r"], right: Float[np.ndarray, " r"]
    ) -> Float[np.ndarray, " r"]:
        with np.errstate(invalid="ignore"):  # Two unbounded intervals have no difference in length.
            difference = left - right
        return np.heaviside(difference, 0) if self.column.quantity == "preferred" else difference
