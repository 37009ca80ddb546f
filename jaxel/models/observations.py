"""A model's data, with the counts, weights and clusters that turn them into independent rows."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array, Float, Int, PyTree

from jaxel.dual.root import NumRows, Problem
from jaxel.runtime import precision
from jaxel.runtime.arrays import sum_by_group, xp
from jaxel.runtime.checks import check_row_multipliers
from jaxel.runtime.precision import AnyArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Observations:
    """Everything that has one entry per row."""

    data: PyTree
    counts: Float[AnyArray, " n"] | None
    sampling_weights: Float[AnyArray, " n"] | None
    cluster: Int[AnyArray, " n"] | None

    def gathered(
        self, g: Float[Array, "rows q"], num_real_rows: NumRows, num_clusters: int | None
    ) -> Problem:
        """From a row for each observation to the weighted, independent rows."""
        counts = None if self.counts is None else xp.asarray(self.counts)
        if num_real_rows is not None:
            real = xp.arange(len(g)) < num_real_rows
            g, counts = xp.where(real[:, None], g, 0), None if counts is None else xp.where(real, counts, 0)
        if self.sampling_weights is not None:
            g = g * xp.where(self.sampling_weights < 0, xp.nan, self.sampling_weights)[:, None]
        if self.cluster is None:
            return Problem(g, counts, num_real_rows)
        counted = g if counts is None else g * xp.where(counts < 0, xp.nan, counts)[:, None]
        return Problem(sum_by_group(counted, self.cluster, num_clusters))

    def weights(self, num_real_rows: NumRows, dtype: Any) -> Float[Array, " n"]:
        rows = len(jax.tree.leaves(self.data)[0])
        weights = (xp.arange(rows) < (rows if num_real_rows is None else num_real_rows)).astype(dtype)
        for factor in self.counts, self.sampling_weights:
            weights = weights * (1 if factor is None else factor)
        return weights


def per_row(values: Any, name: str, rows: int) -> Float[AnyArray, " n"] | None:
    if values is None:
        return None
    values = precision.as_numbers(values, name)
    if values.ndim > 1:
        raise ValueError(f"{name} must be a vector, but has shape {values.shape}")
    check_row_multipliers(values, name, rows)
    return values.copy()
