"""How the rows were sampled: the counts, weights and clusters that turn them into independent units."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxel.dual.root import NumRows, Problem
from jaxel.runtime.arrays import sum_by_group, xp
from jaxel.runtime.checks import RowError, check_row_multipliers
from jaxel.runtime.padding import pad_rows
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    counts: Float[AnyArray, " n"] | None = None
    sampling_weights: Float[AnyArray, " n"] | None = None
    cluster: Int[AnyArray, " n"] | None = None
    num_clusters: int | None = dataclasses.field(default=None, metadata={"static": True})
    num_real_rows: NumRows = None
    """If given, the later rows are padding."""

    @classmethod
    def read(
        cls, rows: int, counts: Any, sampling_weights: Any, cluster: Any, block: int | None
    ) -> "Sampling":
        """From the options of `Model`."""
        return cls(
            _per_row(counts, "counts", rows),
            _per_row(sampling_weights, "sampling_weights", rows),
            *_cluster_codes(cluster, block, rows),
        )

    @property
    def clustered(self) -> bool:
        return self.cluster is not None

    @property
    def has_plain_rows(self) -> bool:
        """Whether each row of the data is a row of `g` as it stands, so that an unobserved one can be too."""
        return self.cluster is None and self.sampling_weights is None

    def padded(self, rows: int, size: int) -> "Sampling":
        vectors = self.counts, self.sampling_weights, self.cluster
        counts, weights, cluster = (None if x is None else pad_rows(np.asarray(x), size) for x in vectors)
        return Sampling(counts, weights, cluster, self.num_clusters, rows)

    def gathered(self, g: Float[Array, "rows q"]) -> Problem:
        """From a row for each observation to the weighted, independent rows."""
        counts = None if self.counts is None else xp.asarray(self.counts)
        if self.num_real_rows is not None:
            real = xp.arange(len(g)) < self.num_real_rows
            g, counts = xp.where(real[:, None], g, 0), None if counts is None else xp.where(real, counts, 0)
        if self.sampling_weights is not None:
            g = g * xp.where(self.sampling_weights < 0, xp.nan, self.sampling_weights)[:, None]
        if self.num_clusters is None:
            return Problem(g, counts, self.num_real_rows)
        counted = g if counts is None else g * xp.where(counts < 0, xp.nan, counts)[:, None]
        return Problem(sum_by_group(counted, xp.asarray(self.cluster), self.num_clusters))

    def weights(self, rows: int, dtype: Any) -> Float[Array, " n"]:
        weights = (xp.arange(rows) < (rows if self.num_real_rows is None else self.num_real_rows)).astype(
            dtype
        )
        for factor in self.counts, self.sampling_weights:
            weights = weights * (1 if factor is None else factor)
        return weights


def _per_row(values: Any, name: str, rows: int) -> Float[AnyArray, " n"] | None:
    if values is None:
        return None
    values = as_numbers(values, name)
    if values.ndim > 1:
        raise ValueError(f"{name} must be a vector, but has shape {values.shape}")
    check_row_multipliers(values, name, rows)
    return values.copy()


def _cluster_codes(
    labels: Any, block: int | None, rows: int
) -> tuple[Int[np.ndarray, " n"] | None, int | None]:
    """Each row's cluster as 0, 1, ..., and the number of clusters. A block is a cluster of adjacent rows."""
    if block is not None:
        if labels is not None:
            raise ValueError("give cluster or block, not both")
        if not isinstance(block, int | np.integer) or isinstance(block, bool) or block < 1:
            raise ValueError(f"block must be a whole number of rows, at least 1, not {block!r}")
        return (np.arange(rows) // block).astype(np.int32), -(-rows // int(block))
    if labels is None:
        return None, None
    import pandas as pd

    if is_traced(labels):
        raise ValueError("cluster labels cannot be traced, since their number is a shape: close over them")
    if np.shape(labels) != (rows,):
        raise ValueError(
            f"cluster must have one label for each of the {rows} rows, but has shape {np.shape(labels)}"
        )
    codes, distinct = pd.factorize(np.asarray(labels, object))
    if (codes < 0).any():
        raise RowError("cluster has a missing label at ", codes.argmin())
    return codes.astype(np.int32), len(distinct)
