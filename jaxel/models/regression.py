"""Linear regression."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxel.models.data import is_frame
from jaxel.models.model import Model
from jaxel.models.parameters import Bounds
from jaxel.runtime.checks import check_finite
from jaxel.runtime.names import entry_names
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced

_COLLINEAR = 1e-11
_FAR_FROM_ZERO = 10  # In standard deviations.


class _NormalEquations(eqx.Module):
    """(x - centre)(y - x'β). With an intercept, the centre changes no log ratio, only the conditioning."""

    centre: Float[AnyArray, " p"]

    def __call__(self, beta: Float[Array, " p"], row: dict[str, Array]) -> Float[Array, " p"]:
        return (row["x"] - self.centre) * (row["y"] - jnp.dot(row["x"], beta, precision="highest"))


def _centre(x: Float[AnyArray, "n p"]) -> Float[AnyArray, " p"]:
    """Only columns such as calendar years move, so that a dummy's zeros stay exact."""
    constant = x.min(0) == x.max(0)
    far = x.mean(0) ** 2 > _FAR_FROM_ZERO**2 * x.var(0)
    return x.mean(0) * (far & ~constant & constant.any())


def _least_squares(
    y: np.ndarray, x: np.ndarray, counts: Any, names: Sequence[str]
) -> Float[np.ndarray, " p"]:
    """The ordinary estimate, or an error that names a redundant column."""
    if counts is not None and np.shape(counts) == y.shape and (present := np.asarray(counts) > 0).any():
        y, x = y[present], x[present]
    if len(x) <= len(names):
        raise ValueError(f"too few observations: {len(names)} coefficients need more than {len(x)} rows")
    scale = abs(x).max(0) + (x == 0).all(0)
    triangle = np.asarray(np.linalg.qr(np.c_[x / scale, y], mode="r"))[:-1]
    if (redundant := abs(triangle.diagonal()) <= _COLLINEAR * np.linalg.norm(triangle[:, :-1], axis=0)).any():
        j = int(redundant.argmax())
        shares = np.linalg.solve(triangle[:j, :j], triangle[:j, j])
        others = ", ".join(repr(names[int(k)]) for k in np.flatnonzero(abs(shares) > 1e-8))
        cause = f"is collinear with {others}" if others else "is zero in every row"
        raise ValueError(f"the regressor {names[j]!r} {cause}; remove it")
    return np.linalg.solve(triangle[:, :-1], triangle[:, -1]) / scale


def regression(
    formula: Any,
    data: Any,
    family: str = "gaussian",
    offset: Any = None,
    *,
    counts: Any = None,
    sampling_weights: Any = None,
    cluster: Any = None,
    missing: str = "raise",
    names: Sequence[str] | None = None,
    bounds: Bounds = None,
) -> Model:
    """Linear regression, with moments x (y - offset - x'β). The errors' variance may depend on x.

    Args:
        formula: Such as `"y ~ x + C(g)"`. It may call `np`, and has an intercept unless it says `0 +`.
            For the array form, which can be traced, give the response `y` here.
        data: A data frame or a dict of columns. For the array form, the `(n, p)` regressors, to which
            no intercept is added.
        family: `"gaussian"`.
        offset: Subtracted from the response.
        counts, sampling_weights, cluster, names, bounds: As for `Model`. With a formula, the first three
            and `offset` may each be the name of a column.
        missing: `"drop"` leaves out rows with a missing value, and `rows_dropped` counts them.
    """
    if family != "gaussian":
        raise ValueError(f"unknown family {family!r}: use 'gaussian'")
    per_row = {"offset": offset, "counts": counts, "sampling_weights": sampling_weights, "cluster": cluster}
    if isinstance(formula, str):
        from jaxel.models.formula import design_from_formula  # Loads pandas and formulaic.

        y, x, columns, per_row, rows_dropped = design_from_formula(formula, data, per_row, missing)
    else:
        if missing != "raise":
            raise ValueError("missing applies only to a formula")
        y, x, rows_dropped = as_numbers(formula, "y"), as_numbers(data, "x"), 0  # type: ignore[assignment]
        if y.ndim != 1 or x.ndim != 2 or len(y) != len(x):
            raise ValueError(f"y must have shape (n,) and x shape (n, p), not {y.shape} and {x.shape}")
        columns = list(data.columns) if is_frame(data) else entry_names("beta", x.shape[1:])
        check_finite(y, "y")
        check_finite(x, "x", columns)
    if not columns:
        raise ValueError("the regression has no coefficients")
    if (offset := per_row.pop("offset")) is not None:
        offset = as_numbers(offset, "offset")
        if offset.shape != y.shape:
            raise ValueError(f"offset must have one entry for each of the {len(y)} rows")
        check_finite(offset, "offset")
        y = y - offset

    if is_traced(y, x, per_row["counts"]):
        init = np.zeros(len(columns))  # The equations are linear, so any start does.
    else:
        init = _least_squares(np.asarray(y, float), np.asarray(x, float), per_row["counts"], columns)
    moments = _NormalEquations(_centre(x))
    model = Model(moments, {"y": y, "x": x}, init, columns if names is None else names, bounds, **per_row)
    model.rows_dropped = rows_dropped
    return model
