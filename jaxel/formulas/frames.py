"""From a formula and a data frame to arrays."""

import ast
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval
from jaxtyping import Bool

from jaxel.formulas.code import as_written, column_of, read_code
from jaxel.formulas.design import DesignMatrices, NamedColumns
from jaxel.formulas.parsing import formula_variables, parse_stage, split_stages
from jaxel.runtime.checks import RowError, check_finite, suggestion
from jaxel.runtime.data import is_frame
from jaxel.runtime.limits import check_columns, check_memory

_TIMES = ("date", "datetime", "period", "time", "timedelta")


def _as_pandas(values: Any) -> Any:
    """A polars column keeps its kind. Its levels are sorted, unless they have an order of their own."""
    if not hasattr(values, "to_pandas"):
        return values
    column = values.to_pandas()
    if isinstance(column.dtype, pd.CategoricalDtype) and not column.cat.ordered:
        return column.cat.reorder_categories(sorted(column.cat.categories))
    return column


def _as_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if not isinstance(data, Mapping) and not is_frame(data):
        raise ValueError(f"a formula needs a data frame or a dict of columns, not {type(data).__name__}")
    labels = data if isinstance(data, Mapping) else data.columns
    return pd.DataFrame({label: _as_pandas(data[label]) for label in labels})


def _column(frame: pd.DataFrame, name: str) -> pd.Series:
    try:
        column = frame[name]
    except KeyError:
        raise ValueError(
            f"the data have no column {name!r}: {suggestion(name, map(str, frame.columns))}"
        ) from None
    if column.ndim > 1:
        raise ValueError(f"the data have {column.shape[1]} columns named {name!r}")
    return column


def _plain(column: pd.Series) -> pd.Series:
    """A column without missing values, in a type that formulaic takes for what it is."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if column.dtype.kind in "biufmM":
        return column
    kinds = {"boolean": bool, "decimal": float}
    return column.astype(kinds.get(pd.api.types.infer_dtype(column), object))


def _refuse_false_factor(column: pd.Series) -> None:
    """Dates would otherwise become a factor, as would a numeric column with one stray word."""
    if column.dtype.kind in "biuf" or isinstance(column.dtype, pd.CategoricalDtype):
        return
    if column.dtype.kind in "mM" or pd.api.types.infer_dtype(column) in _TIMES:
        raise ValueError(
            f"column {column.name!r} holds dates or times. Make it a number, such as of days, or write "
            f"C({as_written(str(column.name))}) if it is a factor"
        )
    words = pd.to_numeric(column, errors="coerce").isna()
    if words.mean() < 0.5:
        fault = f"column {column.name!r} holds numbers as text"
        remedy = ". Make it numeric, or categorical if it is a factor"
        if not words.any():
            raise ValueError(fault + remedy)
        raise RowError(f"{fault}, such as {column[words.idxmax()]!r} at ", words.idxmax(), remedy)


@functools.lru_cache
def _term_names(formula: str, labels: tuple[str, ...]) -> list[str]:
    parsed = parse_stage(formula, labels)
    return [str(term) for term in [*parsed.lhs, *parsed.rhs]]


def _is_in_c(name: str, formula: str) -> bool:
    return bool(re.search(rf"\bC\(\s*`?{re.escape(name)}(?!\w)", formula))


def _check_size(terms: Any, columns: dict[str, pd.Series], rows: int) -> None:
    """Before the matrix is made, since an ID taken for a factor would fill the memory."""

    def width(factor: Factor) -> int:
        """At least: one level may be the baseline."""
        is_lookup = factor.eval_method == Factor.EvalMethod.LOOKUP
        in_c = re.fullmatch(r"C\((?:`([^`]*)`|(\w+))(?:,.*)?\)", factor.expr)
        column = columns.get(factor.expr if is_lookup else "".join(in_c.groups("")) if in_c else "")
        if column is None or (is_lookup and column.dtype.kind in "biuf"):
            return 1
        return max(column.nunique() - 1, 1)

    widths = {str(term): math.prod(map(width, term.factors)) for term in terms}
    if widths:
        widest = max(widths, key=widths.__getitem__)
        advice = f"The term {widest!r} makes most; a column that identifies groups of rows belongs in cluster"
        check_columns(sum(widths.values()), "the number of the formula's columns", advice)
        check_memory(3 * rows * sum(widths.values()), "the formula's matrix")


def _as_factor(values: Any, *contrasts: Any, levels: Any = None, **options: Any) -> Any:
    """formulaic's `C`, which would count a value that is not among `levels` as the baseline."""
    if levels is not None:
        levels, present = list(levels), pd.Series(values).dropna()
        if others := present[~present.isin(levels)].tolist():
            raise ValueError(f"the value {others[0]!r} is not among the levels")
    return TRANSFORMS["C"](values, *contrasts, levels=levels, **options)


class _Materializer(PandasMaterializer):
    """formulaic's own lets a column hide a function of the same name."""

    INTERFACE_EXPLICIT_OVERRIDES = False

    def _evaluate(self, expr: str, metadata: Any, spec: Any) -> tuple[Any, set]:
        code = read_code(expr)
        scope = (
            TRANSFORMS | {"C": _as_factor} | {alias: self.data[name] for alias, name in code.columns.items()}
        )
        return stateful_eval(code.text, scope, {code.text: metadata}, spec.transform_state, spec), set()


def _refuse_lone_levels(spec: Any, evaluated: Mapping[str, Any]) -> None:
    """A factor's only level is its baseline, so formulaic would leave its term out."""
    for term, _, columns in spec.structure:
        for factor in [] if columns else term.factors:
            values = evaluated[factor.expr]
            if values.metadata.kind != Factor.Kind.CATEGORICAL:
                continue
            if len(levels := pd.Series(values.values.__wrapped__).drop_duplicates().tolist()) == 1:
                raise ValueError(
                    f"the factor {factor.expr} has only one level in the rows used, {levels[0]!r}, so it has "
                    f"no effect to estimate; remove the term {str(term)!r}"
                )


def _check_factors(parsed: Any, evaluated: Mapping[str, Any], keep: Bool[np.ndarray, " n"]) -> None:
    """What formulaic would code wrongly in silence."""
    for side in parsed.lhs, parsed.rhs:
        for term, factor in [(one, part) for one in side for part in one.factors]:
            if evaluated[factor.expr].metadata.kind != Factor.Kind.CATEGORICAL:
                continue
            if side is parsed.lhs:
                raise ValueError(f"the left side must be one numeric column, but {factor.expr} is a factor")
            if any(one.eval_method == Factor.EvalMethod.LITERAL for one in term.factors):
                raise ValueError(f"the term {str(term)!r} multiplies a factor by a number; remove the number")
            if (absent := np.asarray(pd.isna(evaluated[factor.expr].values.__wrapped__))).any():
                raise RowError(
                    f"the factor {factor.expr} has no value at ",
                    np.flatnonzero(keep)[absent.argmax()],
                    ". Give it a level there, or remove the row",
                )


def _refuse_added_flags(parsed: Any, columns: dict[str, pd.Series]) -> None:
    """To pandas the sum of two booleans is their "or", where R and most users mean a count."""

    def is_flag(node: ast.AST) -> bool:
        name = column_of(getattr(node, "id", ""))
        return isinstance(node, ast.Compare) or (name in columns and columns[name].dtype.kind == "b")

    for factor in (factor for term in [*parsed.lhs, *parsed.rhs] for factor in term.factors):
        for node in read_code(factor.expr).nodes if factor.eval_method == Factor.EvalMethod.PYTHON else []:
            match node:
                case ast.BinOp(left, ast.Add(), right) if is_flag(left) and is_flag(right):
                    raise ValueError(
                        f"{factor.expr} adds true-or-false values. Write 1 * a + b to count them, or a | b"
                    )


def _widened(column: pd.Series, formula: str) -> Any:
    """Powers and products of integers would overflow in silence. A factor's levels keep their spelling."""
    if column.dtype.kind not in "iu":
        return column.array
    if not _is_in_c(str(column.name), formula):
        return column.to_numpy(float)
    return column.to_numpy(np.int64) if int(column.max()) < 2**63 else column.array


def _evaluate(
    formula: str, labels: tuple[str, ...], columns: dict[str, pd.Series], keep: Bool[np.ndarray, " n"]
) -> tuple[np.ndarray, list[str]]:
    """The response, then the right side's columns, with their names. `columns` have only the rows kept."""
    rows = int(keep.sum())
    parsed = parse_stage(formula, labels)
    names = _term_names(formula, labels)
    plain = {name: values for name, values in columns.items() if values.dtype.kind in "fi"}
    if len(parsed.lhs) == 1 and all(name == "1" or (name.isidentifier() and name in plain) for name in names):
        # Such terms need no evaluating, which would take formulaic longer than the whole fit.
        values = [np.ones(rows) if name == "1" else np.asarray(plain[name].values, float) for name in names]
        return np.stack(values, 1), ["Intercept" if name == "1" else name for name in names]
    _check_size(parsed.rhs, columns, rows)
    _refuse_added_flags(parsed, columns)
    frame = pd.DataFrame({name: _widened(column, formula) for name, column in columns.items()}, range(rows))
    materializer = _Materializer(frame)
    try:
        with np.errstate(all="ignore"):  # The caller's check names the term and the row.
            matrices: Any = materializer.get_model_matrix(parsed, na_action="ignore")
    except FormulaicError as error:
        raise ValueError(f"cannot evaluate the formula {formula!r}: {error}") from None
    except TypeError:  # As for the text that `np.where` gives, which formulaic takes for numbers.
        raise ValueError(f"a term of {formula!r} is not numeric; if it is a factor, put it in C()") from None
    _check_factors(parsed, materializer.factor_cache, keep)
    _refuse_lone_levels(matrices.rhs.model_spec, materializer.factor_cache)
    if matrices.lhs.shape[1] != 1:
        raise ValueError(f"the left side of {formula!r} must be one numeric column")
    # Of two columns with one name, formulaic keeps the last.
    if (made := pd.Index(matrices.rhs.model_spec.column_names)).has_duplicates:
        twice = made[made.duplicated()][0]
        raise ValueError(f"the formula makes two columns named {twice!r}; rename that of the data")
    both = np.c_[matrices.lhs.to_numpy(float), matrices.rhs.to_numpy(float)]
    return both, [*matrices.lhs.columns, *matrices.rhs.columns]


def _complete_rows(used: dict[str, pd.Series], rows: int, missing: str) -> Bool[np.ndarray, " n"]:
    keep = np.ones(rows, bool)
    for name, column in used.items():
        if (absent := pd.isna(column.values)).any() and missing == "raise":
            raise RowError(
                f"{name} has a missing value (NaN) at ",
                absent.argmax(),
                '. Fill it in, or pass missing="drop"',
            )
        keep &= ~absent
    if not keep.any():
        raise ValueError("the data have no rows" + (" without missing values" if rows else ""))
    return keep


def design_from_formula(formula: str, data: Any, per_row: dict[str, Any], missing: str) -> DesignMatrices:
    """Evaluates `formula`. Each value of `per_row` is None, an array, or the name of a column."""
    if missing not in ("raise", "drop"):
        raise ValueError(f"missing must be 'raise' or 'drop', not {missing!r}")
    frame = _as_frame(data)
    if not frame.index.equals(pd.RangeIndex(len(frame))):  # Messages count rows from 0.
        frame = frame.reset_index(drop=True)
    variables = formula_variables(formula, labels := tuple(map(str, frame.columns.tolist())))
    columns = {name: _column(frame, name) for name in variables}
    extras = {}
    for name, values in per_row.items():
        if values is not None:
            if not isinstance(values, str) and np.shape(values) != (len(frame),):
                raise ValueError(f"{name} must have one entry for each of the {len(frame)} rows")
            extras[name] = (
                _column(frame, values) if isinstance(values, str) else pd.Series(np.asarray(values))
            )

    used = {f"column {name!r}": column for name, column in columns.items()} | extras
    keep = _complete_rows(used, len(frame), missing)
    for name, column in columns.items():
        columns[name] = _plain(column if keep.all() else column[keep])
        if not _is_in_c(name, formula):
            _refuse_false_factor(columns[name])

    stages = [_evaluate(stage, labels, columns, keep) for stage in split_stages(formula)]
    for values, names in stages:
        if not np.isfinite(values).all():
            numbered_as_given = np.zeros((len(keep), len(names)))
            numbered_as_given[keep] = values
            check_finite(numbered_as_given, "the formula", names)
    regressors, *instruments = (NamedColumns(values[:, 1:], names[1:]) for values, names in stages)
    kept_extras = {name: extras[name].to_numpy()[keep] if name in extras else None for name in per_row}
    return DesignMatrices(
        stages[0][0][:, 0], regressors, next(iter(instruments), None), kept_extras, int((~keep).sum())
    )
