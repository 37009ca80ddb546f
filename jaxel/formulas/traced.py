"""Formulas on traced columns. They have no factors, since the levels present would decide the shapes."""

import ast
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from formulaic.parser.types import Factor
from jaxtyping import Array, Float

from jaxel.formulas.code import read_code
from jaxel.formulas.design import DesignMatrices, NamedColumns
from jaxel.formulas.parsing import parse_stage, split_stages
from jaxel.runtime.checks import suggestion
from jaxel.runtime.data import as_vector, count_rows

_LITERAL = Factor.EvalMethod.LITERAL
_FUNCTIONS = {"I": lambda values: values, "log": jnp.log, "exp": jnp.exp, "np": jnp}


def _is_arithmetic(factor: Factor) -> bool:
    if factor.eval_method != Factor.EvalMethod.PYTHON:
        return True
    calls = [ast.unparse(node.func) for node in read_code(factor.expr).nodes if isinstance(node, ast.Call)]
    return all(name in _FUNCTIONS or (name[:3] == "np." and hasattr(jnp, name[3:])) for name in calls)


def can_trace(formula: str, columns: tuple[str, ...] = ("x",)) -> bool:
    """Whether it has only columns, their products, and arithmetic with `I` and `np`."""
    stages = [parse_stage(stage, columns) for stage in split_stages(formula)]
    return all(
        _is_arithmetic(one)
        for parsed in stages
        for term in [*parsed.lhs, *parsed.rhs]
        for one in term.factors
    )


def _column(data: Mapping, name: str) -> Any:
    if name not in data:
        raise ValueError(f"the data have no column {name!r}: {suggestion(name, map(str, data))}")
    return data[name]


def _factor(data: Mapping, factor: Factor) -> Any:
    if factor.eval_method == _LITERAL:
        return float(factor.expr)
    if factor.eval_method == Factor.EvalMethod.LOOKUP:
        return as_vector(_column(data, factor.expr), factor.expr)
    code = read_code(factor.expr)
    columns = {alias: _column(data, name) for alias, name in code.columns.items()}
    return as_vector(eval(code.text, _FUNCTIONS | columns), factor.expr)


def _matrix(data: Mapping, terms: Any) -> NamedColumns:
    ones: Float[Array, " n"] = jnp.ones(count_rows(dict(data)))
    values = [math.prod(map(functools.partial(_factor, data), term.factors), start=ones) for term in terms]
    variables = [[one.expr for one in term.factors if one.eval_method != _LITERAL] for term in terms]
    names = [":".join(parts) or "Intercept" for parts in variables]
    return NamedColumns(jnp.stack(values, 1) if values else ones[:, None][:, :0], names)


def traced_design(formula: str, data: Any, per_row: dict[str, Any]) -> DesignMatrices:
    """As `design_from_formula`, for a dict of traced columns."""
    if not isinstance(data, Mapping):
        raise ValueError("a formula needs a data frame or a dict of columns, not one array")
    if not can_trace(formula, labels := tuple(map(str, data))):
        raise ValueError(
            f"the formula {formula!r} has factors or transforms, which cannot be traced; use the array form"
        )
    stages = [parse_stage(stage, labels) for stage in split_stages(formula)]
    if len(stages[0].lhs) != 1:
        raise ValueError(f"the left side of {formula!r} must be one numeric column")
    regressors, *instruments = (_matrix(data, parsed.rhs) for parsed in stages)
    extras = {
        key: _column(data, value) if isinstance(value, str) else value for key, value in per_row.items()
    }
    return DesignMatrices(
        _matrix(data, stages[0].lhs).values[:, 0], regressors, next(iter(instruments), None), extras
    )
