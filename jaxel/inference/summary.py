"""A fit as a table."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxel.inference.calibration import q_values
from jaxel.inference.fitted import Calibration, Fitted
from jaxel.inference.hypothesis import Contrasts
from jaxel.inference.intervals import intervals as find_intervals
from jaxel.inference.objective import FIT_METHODS
from jaxel.inference.testing import overidentification_test, zero_tests
from jaxel.runtime.data import count_rows
from jaxel.runtime.precision import is_traced
from jaxel.runtime.status import DECLINED, Status, declining
from jaxel.runtime.text import rounded

if TYPE_CHECKING:
    import pandas as pd

_SMALLEST_PRINTED = 1e-4
_SMALLEST_SOUGHT = 1e-8  # Far enough below that for a better local minimum to make no difference.


def method_name(fitted: Fitted) -> str:
    method = fitted.objective.method
    return next((name for name, known in FIT_METHODS.items() if known == method), None) or repr(method)


def rows_used(fitted: Fitted) -> int:
    model = fitted.objective.model
    return (
        count_rows(model.data) if model.sampling.num_real_rows is None else int(model.sampling.num_real_rows)
    )


def _heading(fitted: Fitted) -> str:
    model, estimate = fitted.objective.model, fitted.objective.estimate
    rows = f"{rows_used(fitted)} rows"
    rows += f" ({model.rows_dropped} dropped as missing)" if model.rows_dropped else ""
    rows += f" in {fitted.num_rows} clusters" if model.sampling.clustered else ""
    rows += "" if fitted.total_count is None else f" standing for {fitted.total_count:.10g}"
    moments = f"{len(estimate.varies)} moment{'s' * (len(estimate.varies) > 1)}"
    moments += "" if estimate.varies.all() else f" of rank {fitted.rank}"
    calibration = "" if fitted.calibration == "chi2" else f"; {fitted.calibration} calibration"
    return (
        f"{method_name(fitted)} fit: {rows}, {moments}, {Status(int(estimate.status)).message}{calibration}"
    )


def notes(fitted: Fitted, calibration: Calibration) -> tuple[str, ...]:
    model = fitted.objective.likelihood
    if fitted.batch or is_traced(fitted) or (status := fitted.declined(calibration)) is None:
        return model.notes
    names = {code: np.array(model.names)[status == code].tolist() for code in DECLINED}
    return *(declining(some, code) for code, some in names.items() if some), *model.notes


def as_frame(fitted: Fitted, columns: dict[str, Any], calibration: Calibration) -> "pd.DataFrame":
    import pandas as pd

    model, status = fitted.objective.model, fitted.objective.estimate.status
    columns["p_value"] = p_values = zero_tests(fitted, calibration)[0]
    if fitted.batch:
        columns["q_value"] = np.stack([q_values(column) for column in p_values.T], 1)
        if (codes := fitted.declined(calibration)) is None:
            codes = np.repeat(status, len(model.names))
        columns["status"] = [Status(code).name for code in codes.ravel().tolist()]
        index = pd.MultiIndex.from_product([range(len(status)), model.names], names=["fit", "parameter"])
        return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()}, index)
    frame = pd.DataFrame(columns, pd.Index(model.names, name="parameter"))
    frame.attrs = {
        "method": method_name(fitted),
        "rows": rows_used(fitted),
        "rows_dropped": int(model.rows_dropped),
        "status": Status(int(status)).name,
        "calibration": fitted.calibration_name(calibration),
        "notes": list(notes(fitted, calibration)),
    }
    return frame


def _p_value_text(p_value: float) -> str:
    if np.isnan(p_value):
        return "-"
    return f"<{_SMALLEST_PRINTED}" if p_value < _SMALLEST_PRINTED else f"{p_value:.4f}"


def as_cells(fitted: Fitted) -> tuple[str, list[list[str]], list[str]]:
    """A heading, the table's rows below a row of column names, and notes."""
    own = Calibration()
    if fitted.objective.estimate.status != Status.CONVERGED or not (
        fitted.rank or fitted.calibration == "auto"
    ):
        return _heading(fitted), [], []
    intervals = find_intervals(fitted, Contrasts(np.eye(fitted.num_params)), 0.95, own)
    names, params = fitted.objective.model.names, fitted.objective.estimate.params
    p_values, errors = zero_tests(fitted, own, _SMALLEST_SOUGHT)[0], fitted.covariance(own).diagonal() ** 0.5
    table = [["", "estimate", "std. error", "2.5%", "97.5%", "p (= 0)"]]
    for name, value, error, ends, p_value in zip(
        names, params, errors, intervals.ends, p_values, strict=True
    ):
        numbers = (
            "-" if np.isnan(float(number)) else rounded(number, error) for number in (value, error, *ends)
        )
        table.append([name, *numbers, _p_value_text(float(p_value))])
    lines = []
    if fitted.objective.overidentified:
        lines.append(f"Over-identification: {overidentification_test(fitted, 'lr', own)}")
    for name, in_pieces, status in zip(
        names, intervals.in_pieces, intervals.status.max(-1).tolist(), strict=True
    ):
        if in_pieces:
            lines.append(f"The set for {name} is in pieces; see confidence_set.")
        if status not in (Status.CONVERGED, *DECLINED):
            lines.append(f"An end for {name} was not found: {Status(status).message}.")
    return _heading(fitted), table, [*lines, *notes(fitted, own)]
