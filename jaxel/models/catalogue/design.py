"""The matrices of a regression: reading them, checking them, and keeping their moments well conditioned."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxel.formulas.design import DesignMatrices, NamedColumns
from jaxel.models.model import Model
from jaxel.runtime.checks import RowError
from jaxel.runtime.data import as_vector
from jaxel.runtime.precision import AnyArray, is_traced

_COLLINEAR = 1e-11
_FAR_FROM_ZERO = 10  # In standard deviations.
_ILL_CONDITIONED = 1e4


def read_design(
    formula: Any, data: Any, z: Any, missing: str, options: dict[str, Any], offset: Any
) -> DesignMatrices:
    """From a formula and a frame, or from the arrays y, x and z. Takes what has a row each from `options`."""
    per_row = {name: options.pop(name, None) for name in ("counts", "sampling_weights", "cluster")}
    per_row["offset"] = offset
    if isinstance(formula, str) and is_traced(data):
        from jaxel.formulas.traced import traced_design

        design = traced_design(formula, data, per_row)
    elif isinstance(formula, str):
        from jaxel.formulas.frames import design_from_formula  # Loads pandas and formulaic.

        design = design_from_formula(formula, data, per_row, missing)
    elif missing != "raise":
        raise ValueError("missing applies only to a formula")
    else:
        y = as_vector(formula, "y")
        instruments = None if z is None else NamedColumns.of(z, "z", "z", len(y))
        design = DesignMatrices(y, NamedColumns.of(data, "x", "beta", len(y)), instruments, per_row)
    if not design.regressors.names:
        raise ValueError("the regression has no coefficients")
    if offset is not None:
        design.per_row["offset"] = as_vector(design.per_row["offset"], "offset", len(design.response))
    return design


def regression_model(
    design: DesignMatrices,
    moments: Callable,
    columns: dict[str, Any],
    init: Any,
    names: Sequence[str],
    options: dict[str, Any],
) -> Model:
    per_row = {name: values for name, values in design.per_row.items() if name != "offset"}
    data = {name: values for name, values in columns.items() if values is not None}
    options["names"] = names if options.get("names") is None else options["names"]
    model = Model(moments, data, init, **per_row, **options)
    return model.replace(rows_dropped=design.rows_dropped).knowing(smooth=True, unique_root=True)


def triangle(columns: NamedColumns, rows: np.ndarray, role: str) -> Float[np.ndarray, "k k"]:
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


class ColumnSpace(NamedTuple):
    """`orthonormal = x[rows] @ inverse`."""

    orthonormal: Float[np.ndarray, "rows k"]
    inverse: Float[np.ndarray, "k k"]
    condition: float

    @classmethod
    def of(
        cls, columns: NamedColumns, rows: np.ndarray, role: str, may_single_out: bool = False
    ) -> "ColumnSpace":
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
            raise RowError(
                "",
                rows[leverage.argmax()],
                f" is singled out by {culprits}, so it is "
                "fitted exactly and its error cannot be judged. Merge its level, or remove the row",
            )
        return cls(orthonormal, inverse, float(abs(unit_inverse).max()))

    def least_squares(self, y: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " k"]:
        return self.inverse @ (y @ self.orthonormal)


def conditioned(x: Float[AnyArray, "n k"], basis: ColumnSpace | None) -> Float[AnyArray, "n k"] | None:
    """NamedColumns with the same span, and so the same log ratios, or None if `x` will do as it is."""
    if basis is not None and basis.condition < _FAR_FROM_ZERO:
        return None
    if basis is not None and basis.condition > _ILL_CONDITIONED:
        return x @ basis.inverse
    # Only columns such as calendar years move, so that a dummy's zeros stay exact.
    constant = x.min(0) == x.max(0)
    far = x.mean(0) ** 2 > _FAR_FROM_ZERO**2 * x.var(0)
    return x - x.mean(0) * (far & ~constant & constant.any())
