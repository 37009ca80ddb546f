"""From a formula and a data frame to arrays."""

import ast
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor
from jaxtyping import Float

from jaxel.runtime.checks import check_finite, suggestion

_NOT_COLUMNS = {"np", "contr", "float", "int", "str", "bool"}


class Design(NamedTuple):
    response: Float[np.ndarray, " n"]
    regressors: Float[np.ndarray, "n p"]
    names: list[str]
    per_row: dict[str, Any]
    rows_dropped: int


def _as_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, Mapping):
        return pd.DataFrame(dict(data))
    if not hasattr(data, "columns"):
        raise ValueError(f"a formula needs a data frame or a dict of columns, not {type(data).__name__}")
    if isinstance(data, pd.DataFrame):
        return data.reset_index(drop=True)
    return pd.DataFrame({label: np.asarray(data[label]) for label in data.columns})


def _column(frame: pd.DataFrame, name: str) -> pd.Series:
    if name not in frame.columns:
        raise ValueError(f"the data have no column {name!r}: {suggestion(name, map(str, frame.columns))}")
    return frame[name]


def _refuse_numbers_as_text(column: pd.Series) -> None:
    """One stray word in a numeric column would otherwise turn it into a factor."""
    if pd.api.types.is_numeric_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return
    words = pd.to_numeric(column, errors="coerce").isna()
    if words.mean() < 0.5:
        stray = f", such as {column[words.idxmax()]!r} at row {words.idxmax()}" if words.any() else ""
        raise ValueError(
            f"column {column.name!r} holds numbers as text{stray}. "
            "Make it numeric, or categorical if it is a factor"
        )


@functools.lru_cache
def _parse(formula: str, columns: tuple[str, ...]) -> Any:
    try:
        parsed: Any = formulaic.Formula(formula, _context={"__formulaic_variables_available__": columns})
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"cannot read the formula {formula!r}: {str(error).splitlines()[0]}") from None
    if not hasattr(parsed, "lhs") or not isinstance(parsed.rhs, formulaic.SimpleFormula):
        raise ValueError(f"the formula {formula!r} must have the form 'y ~ x1 + x2'")
    return parsed


def _names_in_code(code: str) -> set[str]:
    """formulaic's own list leaves out the arguments of transforms such as `center(x)`."""
    quoted = r"`([^`]*)`|\bQ\(['\"](.*?)['\"]\)"
    nodes = list(ast.walk(ast.parse(re.sub(quoted, "None", code), mode="eval")))
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in functions}
    return names - _NOT_COLUMNS | {"".join(match) for match in re.findall(quoted, code)}


def formula_variables(formula: str, columns: tuple[str, ...]) -> list[str]:
    """The columns that a formula reads, where `.` stands for `columns`."""
    parsed, names = _parse(formula, columns), set()
    for factor in (factor for term in [*parsed.lhs, *parsed.rhs] for factor in term.factors):
        if factor.eval_method == Factor.EvalMethod.LOOKUP:
            names.add(factor.expr)
        elif factor.eval_method == Factor.EvalMethod.PYTHON:
            names |= _names_in_code(factor.expr)
    return sorted(names)


def design_from_formula(formula: str, data: Any, per_row: dict[str, Any], missing: str) -> Design:
    """Evaluates `formula`. Each value of `per_row` is None, an array, or the name of a column."""
    if missing not in ("raise", "drop"):
        raise ValueError(f"missing must be 'raise' or 'drop', not {missing!r}")
    frame = _as_frame(data)
    variables = formula_variables(formula, labels := tuple(map(str, frame.columns)))
    used = {f"column {name!r}": _column(frame, name) for name in variables}
    for name, values in per_row.items():
        if values is not None:
            if not isinstance(values, str) and np.shape(values) != (len(frame),):
                raise ValueError(f"{name} must have one entry for each of the {len(frame)} rows")
            used[name] = _column(frame, values) if isinstance(values, str) else pd.Series(np.asarray(values))

    keep = np.ones(len(frame), bool)
    for name, column in used.items():
        if missing == "raise" and (absent := column.isna()).any():
            raise ValueError(
                f"{name} has a missing value (NaN) at row {absent.idxmax()}, counting from 0. "
                'Fill it in, or pass missing="drop"'
            )
        keep &= column.notna().to_numpy()
    if not keep.any():
        raise ValueError("the data have no rows" + (" without missing values" if len(frame) else ""))
    frame = frame.loc[keep, variables]
    for name in variables:
        if isinstance(frame[name].dtype, pd.CategoricalDtype):
            frame[name] = frame[name].cat.remove_unused_categories()
        elif f"C({name}" not in formula.replace(" ", ""):
            _refuse_numbers_as_text(frame[name])

    try:
        with np.errstate(all="ignore"):  # The check below names the term and the row.
            matrices: Any = _parse(formula, labels).get_model_matrix(
                frame, context={"np": np}, na_action="ignore"
            )
    except FormulaicError as error:
        raise ValueError(f"cannot evaluate the formula {formula!r}: {error}") from None
    if matrices.lhs.shape[1] != 1:
        raise ValueError(f"the left side of {formula!r} must be one numeric column")
    names = list(matrices.rhs.columns)
    both = np.zeros((len(keep), 1 + len(names)))
    both[keep] = np.c_[matrices.lhs.to_numpy(float), matrices.rhs.to_numpy(float)]
    check_finite(both, "the formula", [*matrices.lhs.columns, *names])
    extras = {name: used[name].to_numpy()[keep] if name in used else None for name in per_row}
    return Design(both[keep, 0], both[keep, 1:], names, extras, int((~keep).sum()))
