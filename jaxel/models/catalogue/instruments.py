"""Linear regression with instrumental variables."""

from typing import Any

import numpy as np

from jaxel.formulas.design import DesignMatrices
from jaxel.models.catalogue.design import ColumnSpace, conditioned, read_design, regression_model, triangle
from jaxel.models.catalogue.regression import ResidualMoments, WorkingModel
from jaxel.models.model import Model
from jaxel.runtime.checks import RowError

_WHOLE_LEVERAGE = 1 - 1e-9


def _instruments(data: dict[str, Any]) -> Any:
    return data["z"]


class InstrumentMoments(ResidualMoments):
    """Their `z` comes from the instruments, where a regression's comes from its regressors."""


def _refuse_a_lone_cluster(model: Model) -> None:
    """With extra instruments, such a cluster has a moment that must be exactly 0, which no search finds."""
    rows, cluster = model.data["z"], model.sampling.cluster
    if cluster is None:
        return
    orthonormal = np.linalg.qr(np.asarray(rows, float))[0]
    for code in np.flatnonzero(np.bincount(cluster, (orthonormal**2).sum(1)) > _WHOLE_LEVERAGE):
        if np.linalg.norm(orthonormal[cluster == code], 2) > _WHOLE_LEVERAGE:
            raise RowError(
                "the cluster of ",
                np.argmax(cluster == code),
                " is singled out by the "
                "exogenous columns, as the only treated one would be. Remove that cluster and its regressor, "
                "or use as many instruments as regressors",
            )


def _two_stage_least_squares(design: DesignMatrices, basis: ColumnSpace, rows: np.ndarray) -> np.ndarray:
    x, names = design.regressors.at(rows), design.regressors.names
    triangle(design.regressors, rows, "regressor")
    offset = design.per_row["offset"]
    y = np.asarray(design.response - (0 if offset is None else offset), float)[rows]
    lengths = abs(x).max(0) * np.sqrt(len(x))
    orthonormal, upper = np.linalg.qr(basis.orthonormal.T @ x / lengths)
    if (unexplained := abs(upper.diagonal()) < 1e-11).any():
        raise ValueError(
            f"the instruments do not identify {names[int(unexplained.argmax())]!r}; add an instrument"
        )
    return np.linalg.solve(upper, y @ basis.orthonormal @ orthonormal) / lengths


def iv(
    formula: Any, data: Any, z: Any = None, *, offset: Any = None, missing: str = "raise", **options: Any
) -> Model:
    """Linear instrumental variables, with moments z (y - x'β).

    Args:
        formula: Such as `"y ~ w + [x ~ z1 + z2]"`. The instruments are the exogenous columns and those
            listed. For the array form, which can be traced, give the response `y` here.
        data: A data frame or a dict of columns. For the array form, all the `(n, p)` regressors.
        z: For the array form, all the `(n, q)` instruments, the exogenous regressors among them.
        **options: As for `regression`, as are `offset` and `missing`.
    """
    if isinstance(formula, str) and z is not None:
        raise ValueError("with a formula, name the instruments in it: 'y ~ w + [x ~ z1 + z2]'")
    design = read_design(formula, data, z, missing, options, offset)
    if design.instruments is None:
        raise ValueError("iv needs instruments: 'y ~ w + [x ~ z1 + z2]', or the arrays y, x and z")
    (x, names), (z, z_names) = design.regressors, design.instruments
    if isinstance(formula, str) and set(names) <= set(z_names):
        raise ValueError(
            "every regressor is also an instrument: name the endogenous ones only before '~' in brackets"
        )
    if len(z_names) < len(names):
        endogenous = ", ".join(repr(name) for name in names if name not in z_names)
        raise ValueError(
            f"fewer moments than parameters: {len(z_names)} instruments cannot identify {len(names)} "
            f"coefficients. Add instruments for {endogenous}"
        )
    basis, init = None, np.zeros(len(names))
    if not design.is_traced:
        basis = ColumnSpace.of(design.instruments, rows := design.present_rows(), "instrument")
        init = _two_stage_least_squares(design, basis, rows)
    better = conditioned(z, basis)
    columns = {
        "y": design.response,
        "x": x,
        "z": z if better is None else better,
        "offset": design.per_row["offset"],
        "stated_z": None if better is None else z,  # Only for `with_slack`, to tell the moments apart.
    }
    model = regression_model(design, InstrumentMoments("gaussian"), columns, init, names, options)
    if len(z_names) > len(names) and not design.is_traced:
        _refuse_a_lone_cluster(model)
    return model.knowing(instruments=_instruments, working_model=WorkingModel("gaussian"))
