"""The matrices of a regression: reading them, checking them, and keeping their moments well conditioned."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxel.models.data import as_vector, is_frame
from jaxel.models.model import Model
from jaxel.runtime.checks import check_finite, check_row_multipliers
from jaxel.runtime.limits import check_columns
from jaxel.runtime.names import entry_names
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced

_COLLINEAR = 1e-11
_FAR_FROM_ZERO = 10  # In standard deviations.
_ILL_CONDITIONED = 1e4


class Columns(NamedTuple):
    values: Float[AnyArray, "n k"]
    names: Sequence[str]

    @classmethod
    def of(cls, table: Any, name: str, stem: str, rows: int) -> "Columns":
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


class Design(NamedTuple):
    response: Float[AnyArray, " n"]
    regressors: Columns
    instruments: Columns | None
    per_row: dict[str, Any]
    rows_dropped: int = 0

    @property
    def is_traced(self) -> bool:
        weights = [values for name, values in self.per_row.items() if name != "cluster"]
        return is_traced(self.response, self.regressors, self.instruments, weights)

    def model(
        self,
        moments: Callable,
        columns: dict[str, Any],
        init: Any,
        names: Sequence[str],
        options: dict[str, Any],
    ) -> Model:
        per_row = {name: values for name, values in self.per_row.items() if name != "offset"}
        data = {name: values for name, values in columns.items() if values is not None}
        options["names"] = names if options.get("names") is None else options["names"]
        model = Model(moments, data, init, **per_row, **options)
        model.rows_dropped = self.rows_dropped
        return model.knowing(smooth=True, unique_root=True)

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


def read_design(
    formula: Any, data: Any, z: Any, missing: str, options: dict[str, Any], offset: Any
) -> Design:
    """From a formula and a frame, or from the arrays y, x and z. Takes what has a row each from `options`."""
    per_row = {name: options.pop(name, None) for name in ("counts", "sampling_weights", "cluster")}
    per_row["offset"] = offset
    if isinstance(formula, str) and is_traced(data):
        from jaxel.models.traced_formula import traced_design

        design = traced_design(formula, data, per_row)
    elif isinstance(formula, str):
        from jaxel.models.formula import design_from_formula  # Loads pandas and formulaic.

        design = design_from_formula(formula, data, per_row, missing)
    elif missing != "raise":
        raise ValueError("missing applies only to a formula")
    else:
        y = as_vector(formula, "y")
        instruments = None if z is None else Columns.of(z, "z", "z", len(y))
        design = Design(y, Columns.of(data, "x", "beta", len(y)), instruments, per_row)
    if not design.regressors.names:
        raise ValueError("the regression has no coefficients")
    if offset is not None:
        design.per_row["offset"] = as_vector(design.per_row["offset"], "offset", len(design.response))
    return design


def triangle(columns: Columns, rows: np.ndarray, role: str) -> Float[np.ndarray, "k k"]:
    """R in the QR decomposition of those rows, or an error that names a redundant column."""
    x, names = columns.at(rows), columns.names
    if len(x) <= len(names):
        raise ValueError(f"too few observations: {len(names)} {role}s need more than {len(x)} rows")
    upper = np.asarray(np.linalg.qr(x, mode="r"))
    lengths = np.hypot.reduce(upper)
    if (redundant := abs(upper.diagonal()) <= _COLLINEAR * lengths).any():
        j = int(redundant.argmax())
        shares = np.linalg.solve(upper[:j, :j] / lengths[:j], upper[:j, j])
        others = ", ".join(repr(names[int(k)]) for k in np.flatnonzero(abs(shares) > 1e-8 * lengths[j]))
        cause = f"is collinear with {others}" if others else "is zero in every row"
        raise ValueError(f"the {role} {names[j]!r} {cause}; remove it")
    return upper


class Basis(NamedTuple):
    """`orthonormal = x[rows] @ inverse`."""

    orthonormal: Float[np.ndarray, "rows k"]
    inverse: Float[np.ndarray, "k k"]
    condition: float

    @classmethod
    def of(cls, columns: Columns, rows: np.ndarray, role: str, may_single_out: bool = False) -> "Basis":
        """A row that is singled out is fitted exactly. Only a mean regression can go on without it."""
        upper = triangle(columns, rows, role)
        lengths = np.hypot.reduce(upper)
        unit_inverse = np.linalg.inv(upper / lengths)
        inverse = unit_inverse / lengths[:, None]
        orthonormal = columns.at(rows) @ inverse
        leverage = np.einsum("ij,ij->i", orthonormal, orthonormal)
        if leverage.max() > 1 - _COLLINEAR and not may_single_out:
            shares = abs(unit_inverse @ orthonormal[leverage.argmax()])
            culprits = ", ".join(
                repr(columns.names[int(k)]) for k in np.flatnonzero(shares > 1e-6 * shares.max())
            )
            raise ValueError(
                f"row {rows[leverage.argmax()]}, counting from 0, is singled out by {culprits}, so it is "
                "fitted exactly and its error cannot be judged. Merge its level, or remove the row"
            )
        return cls(orthonormal, inverse, float(abs(unit_inverse).max()))

    def least_squares(self, y: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " k"]:
        return self.inverse @ (y @ self.orthonormal)


def conditioned(x: Float[AnyArray, "n k"], basis: Basis | None) -> Float[AnyArray, "n k"] | None:
    """Columns with the same span, and so the same log ratios, or None if `x` will do as it is."""
    if basis is not None and basis.condition < _FAR_FROM_ZERO:
        return None
    if basis is not None and basis.condition > _ILL_CONDITIONED:
        return x @ basis.inverse
    # Only columns such as calendar years move, so that a dummy's zeros stay exact.
    constant = x.min(0) == x.max(0)
    far = x.mean(0) ** 2 > _FAR_FROM_ZERO**2 * x.var(0)
    return x - x.mean(0) * (far & ~constant & constant.any())
