"""From a command's arguments to the library's objects."""

import ast
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

import jaxel
from jaxel.cli.options import KnownParameters, ModelChoice, Source
from jaxel.formulas.code import as_written
from jaxel.formulas.parsing import formula_variables
from jaxel.models.parameters import positions
from jaxel.runtime.checks import suggestion
from jaxel.runtime.precision import float64_scope
from jaxel.tables import complete_rows, read_table, rows_as_in_file
from jaxel.tables.options import on_the_command_line

_ANY_OTHER = "\0"  # Stands for the columns that `.` brings into a formula.
_AS_FACTOR = re.compile(r"\bC\(\s*(?:`([^`]*)`|(\w+))\s*[,)]")
_PRIOR = re.compile(r"(?:(?P<name>.+?)\s*[=~]\s*)?(?P<call>\w+\([^~]*\))")


def _named(name: str, known: Iterable[str], kind: str) -> str:
    """The entry of `known`, whatever its case and underscores."""
    entries = {re.sub("[-_ ]", "", one.lower()): one for one in known}
    if (entry := entries.get(re.sub("[-_ ]", "", name.lower()))) is None:
        raise ValueError(f"unknown {kind} {name!r}: {suggestion(name, entries.values())}")
    return entry


def _read(source: Source, wanted: Sequence[str], factors: list[str], every_column: bool) -> pd.DataFrame:
    try:
        with on_the_command_line():
            table = read_table(source.file, wanted, not every_column, source.read_options(), factors)
        return complete_rows(table, table.columns, source.missing) if every_column else table
    except ValueError as error:
        place = "standard input" if str(source.file) == "-" else source.file
        raise ValueError(f"{place}: {error}") from None


def _numbers(table: pd.DataFrame, name: str, advice: str = "") -> pd.Series:
    if (column := table[name]).dtype.kind not in "if":
        raise ValueError(
            f"column {name!r} must hold numbers, but has {column.iloc[0]!r} in row {column.index[0]}{advice}"
        )
    return column.astype(float)


def _as_indicator(column: pd.Series) -> str:
    name = as_written(str(column.name))
    return f". To model a chance, write I({name} == {column.iloc[0]!r}) ~ ..." * (column.nunique() == 2)


def _column_name(argument: str) -> str:
    if not (name := re.sub(r"^`([^`]*)`$", r"\1", argument.strip())):
        raise ValueError("the formula or column name is empty")
    return name


def read_column(source: Source, argument: str) -> tuple[pd.DataFrame, Any]:
    table = _read(source, [name := _column_name(argument)], [], every_column=False)
    return table, _numbers(table, name).to_numpy()


def _regression(choice: ModelChoice, frame: pd.DataFrame, per_row: dict[str, Any]) -> jaxel.Model:
    has_instruments = re.sub("`[^`]*`", "", choice.formula).count("~") > 1
    if choice.family not in (None, "gaussian") and (has_instruments or choice.quantile):
        raise ValueError("--family cannot be combined with instruments or with --quantile")
    if choice.quantile:
        return jaxel.models.quantile_regression(choice.formula, frame, choice.quantile, **per_row)
    if has_instruments:
        return jaxel.models.iv(choice.formula, frame, **per_row)
    return jaxel.models.regression(choice.formula, frame, choice.family or "gaussian", **per_row)


def _location(choice: ModelChoice, x: pd.Series, per_row: dict[str, Any]) -> jaxel.Model:
    if choice.family not in (None, "gaussian") or choice.offset:
        raise ValueError(f'--family and --offset need a formula, such as "{x.name} ~ 1"')
    if levels := choice.quantile:
        return jaxel.models.quantile(x.to_numpy(), levels if len(levels) > 1 else levels[0], **per_row)
    return jaxel.models.mean(x.to_numpy(), **per_row)


def _regressor(column: pd.Series, only_in_c: bool) -> pd.Series:
    """`only_in_c` says that it is a factor just where the formula wraps it in `C()`."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    levels = column.cat.categories
    return column.astype(levels.dtype) if only_in_c and levels.dtype.kind in "if" else column


def _variables(formula: str) -> list[str]:
    if formula.rstrip().endswith("~"):
        raise ValueError(f"the formula {formula!r} ends early; for an intercept alone, write ~ 1")
    return formula_variables(formula, (_ANY_OTHER,))


def read_model(source: Source, choice: ModelChoice) -> tuple[pd.DataFrame, jaxel.Model]:
    is_formula = "~" in re.sub("`[^`]*`", "", choice.formula)
    variables = _variables(choice.formula) if is_formula else [_column_name(choice.formula)]
    named = [name for name in variables if name != _ANY_OTHER]
    roles = {role: getattr(choice, role) for role in ("offset", "counts", "sampling_weights", "cluster")}
    roles = {role: name for role, name in roles.items() if name is not None}
    factors = ["".join(match) for match in _AS_FACTOR.findall(choice.formula)] if is_formula else []
    clusters = [choice.cluster] if choice.cluster and choice.cluster not in named else []

    table = _read(source, [*named, *roles.values()], factors + clusters, _ANY_OTHER in variables)
    per_row = {
        role: (table[name] if role == "cluster" else _numbers(table, name)).to_numpy()
        for role, name in roles.items()
    }
    if not is_formula:
        x = _numbers(table, named[0])
        with rows_as_in_file(table):
            return table, _location(choice, x, per_row)
    if (response := choice.formula.partition("~")[0].strip(" `")) in named:
        _numbers(table, response, _as_indicator(table[response]))
    frame = pd.DataFrame(
        {
            name: _regressor(column, name in factors)
            for name, column in table.items()
            if name in named or name not in roles.values()
        }
    )
    with rows_as_in_file(table):
        return table, _regression(choice, frame, per_row)


def _distribution(text: str) -> Any:
    from numpyro import distributions

    try:
        call: Any = ast.parse(text, mode="eval").body
        name, values = call.func.id, [float(ast.literal_eval(value)) for value in call.args]
        keywords = {one.arg: float(ast.literal_eval(one.value)) for one in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError):
        raise ValueError(f'the prior {text!r} must give plain numbers, as in "Normal(0, 10)"') from None
    known = [one for one in distributions.__all__ if one[0].isupper() and one != "Distribution"]
    build = getattr(distributions, _named(name, known, "distribution"))
    try:
        with float64_scope():
            return build(*values, **keywords, validate_args=True)
    except (TypeError, ValueError, AssertionError) as error:
        raise ValueError(f"bad prior {text!r}: {error}") from None


def read_prior(texts: Sequence[str], names: Sequence[str]) -> Any:
    """Each text is for one parameter, or without a name, for all the others."""
    priors = {}
    for text in texts:
        if not (match := _PRIOR.fullmatch(text.strip())):
            raise ValueError(f'write a prior as "Normal(0, 10)" or "age=Normal(0, 10)", not {text!r}')
        if match["name"] in priors:
            raise ValueError(f"there are two priors for {match['name'] or 'the unnamed parameters'}")
        priors[match["name"]] = _distribution(match["call"])
    if (default := priors.pop(None, None)) is None or not priors:
        return priors or default
    covered = {j for name in priors for j in positions(name, names, "prior")}
    return priors | {name: default for j, name in enumerate(names) if j not in covered}


def read_family(name: str, known: KnownParameters) -> Any:
    build = jaxel.families.BY_NAME[name := _named(name, jaxel.families.BY_NAME, "family")]
    given = {key: value for key, value in vars(known).items() if value is not None}
    accepted = dict(list(inspect.signature(build.__init__).parameters.items())[1:])
    if unwanted := [key for key in given if key not in accepted]:
        raise ValueError(f"the family {name} takes no --{unwanted[0]}")
    if needed := [key for key, one in accepted.items() if one.default is one.empty and key not in given]:
        raise ValueError(f"the family {name} needs --{needed[0]}")
    return build(**given)
