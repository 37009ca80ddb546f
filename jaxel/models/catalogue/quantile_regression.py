"""Quantile regression."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxel.models.catalogue.design import ColumnSpace, conditioned, read_design, regression_model
from jaxel.models.model import Model
from jaxel.runtime.arrays import product
from jaxel.runtime.precision import as_numbers


@dataclasses.dataclass(frozen=True)
class QuantileMoments:
    levels: tuple[float, ...]

    def __call__(self, theta: Float[Array, " levels*k"], row: dict[str, Array]) -> Float[Array, " levels*k"]:
        fits = product(theta.reshape(len(self.levels), -1), row["x"])
        return jnp.outer(
            (row["y"] <= fits) - jnp.array(self.levels, theta.dtype), row.get("z", row["x"])
        ).ravel()


def _least_check_loss(
    y: np.ndarray, basis: ColumnSpace, weights: np.ndarray, level: float
) -> Float[np.ndarray, " k"]:
    """Koenker and Bassett's estimate, from the dual of its linear program, in well-scaled coordinates."""
    from scipy.optimize import linprog

    rough = y @ basis.orthonormal
    residuals = y - basis.orthonormal @ rough
    unit, weights, columns = (
        np.abs(residuals).mean() or 1,
        weights / weights.mean(),
        basis.orthonormal * len(y) ** 0.5,
    )
    found = linprog(
        -residuals / unit,
        A_eq=columns.T,
        b_eq=np.zeros(len(rough)),
        bounds=np.outer(weights, [level - 1, level]),
        method="highs-ipm",
    )
    return basis.inverse @ (rough - unit * len(y) ** 0.5 * found.eqlin.marginals)


def quantile_regression(
    formula: Any, data: Any, levels: Any = 0.5, *, offset: Any = None, missing: str = "raise", **options: Any
) -> Model:
    """Linear quantile regression, with moments (1{y ≤ x'β} - level) x, stacked over the levels.

    With several levels the parameters are `Intercept[0.5]`, `x[0.5]`, `Intercept[0.9]`, ..., so `"x"` names
    that slope at every level. The other arguments are as for `regression`.
    """
    levels = np.ravel(as_numbers(levels, "levels")).tolist()
    if not levels or len(set(levels)) < len(levels) or not all(0 < level < 1 for level in levels):
        raise ValueError(f"levels must be different numbers between 0 and 1, not {levels}")
    design = read_design(formula, data, None, missing, options, offset)
    if design.instruments is not None:
        raise ValueError("quantile_regression takes no instruments; write the moments in a jaxel.Model")
    (x, names), offset = design.regressors, design.per_row["offset"]
    y = design.response if offset is None else design.response - offset

    basis, init = None, np.zeros(len(levels) * len(names))
    if not design.is_traced:
        basis = ColumnSpace.of(design.regressors, rows := design.present_rows(), "regressor")
        init = np.concatenate(
            [
                _least_check_loss(np.asarray(y, float)[rows], basis, design.row_weights()[rows], level)
                for level in levels
            ]
        )
    if len(levels) > 1:
        names = [f"{name}[{level:g}]" for level in levels for name in names]
    model = regression_model(
        design,
        QuantileMoments(tuple(levels)),
        {"y": y, "x": x, "z": conditioned(x, basis)},
        init,
        names,
        options,
    )
    return model.knowing(
        smooth=False, unique_root=False, init_is_estimate=basis is not None and not model.parameters.bounded
    )
