"""The matrices of a regression, with what else has an entry for each of their rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxel.runtime.checks import check_finite, check_row_multipliers
from jaxel.runtime.data import as_vector, is_frame
from jaxel.runtime.limits import check_columns
from jaxel.runtime.names import entry_names
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced


class NamedColumns(NamedTuple):
    values: Float[AnyArray, "n k"]
    names: Sequence[str]

    @classmethod
    def of(cls, table: Any, name: str, stem: str, rows: int) -> "NamedColumns":
        values = as_numbers(table, name)
        if values.ndim != 2 or len(values) != rows:
            raise ValueError(
                f"y must have shape (n,) and {name} shape (n, k), not ({rows},) and {values.shape}"
            )
        check_columns(values.shape[1], f"the number of columns of {name}")
        names = list(table.columns) if is_frame(table) else entry_names(stem, values.shape[1:])
        check_finite(values, name, names)
        return cls(values, names)

    def at(self, rows: np.ndarray) -> Float[np.ndarray, "rows k"]:
        return np.asarray(self.values, float)[rows if len(rows) < len(self.values) else slice(None)]


class DesignMatrices(NamedTuple):
    response: Float[AnyArray, " n"]
    regressors: NamedColumns
    instruments: NamedColumns | None
    per_row: dict[str, Any]
    rows_dropped: int = 0

    @property
    def is_traced(self) -> bool:
        weights = [values for name, values in self.per_row.items() if name != "cluster"]
        return is_traced(self.response, self.regressors, self.instruments, weights)

    def row_weights(self) -> Float[np.ndarray, " n"]:
        """Each row's count times its sampling weight."""
        weights = np.ones(len(self.response))
        for name in "counts", "sampling_weights":
            if self.per_row[name] is not None:
                check_row_multipliers(values := as_numbers(self.per_row[name], name), name, len(weights))
                weights *= np.asarray(as_vector(values, name))
        return weights

    def present_rows(self) -> np.ndarray:
        return np.flatnonzero(self.row_weights())
