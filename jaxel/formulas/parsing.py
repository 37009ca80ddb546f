"""A formula's stages, its terms and the columns that it reads."""

import functools
import itertools
import re
from typing import Any

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Token

from jaxel.formulas.code import as_written, read_code, with_backticks, without_backticks


def _parse_with_aliases(formula: str, columns: tuple[str, ...]) -> Any:
    """Within code, formulaic garbles backticks round a Python name, as in C(`class`) or np.exp(`x`)."""
    aliased = formula
    try:
        for code in (token.token for token in tokenize(formula) if token.kind == Token.Kind.PYTHON):
            aliased = aliased.replace(code, without_backticks(code))
        response = with_backticks(aliased.partition("~")[0])
        for_the_dot = [name for name in columns if f"`{name}`" not in response]
        return formulaic.Formula(aliased, _context={"__formulaic_variables_available__": for_the_dot})
    except (FormulaicError, SyntaxError) as error:
        cause = with_backticks(str(error).splitlines()[0]).rstrip(".")
        raise ValueError(
            f"cannot read the formula {formula!r}: {cause}. A name with spaces or signs, or one that Python "
            "reserves, such as class, goes in `backticks`"
        ) from None


@functools.lru_cache
def parse_stage(formula: str, columns: tuple[str, ...]) -> Any:
    parsed = _parse_with_aliases(formula, columns)
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise ValueError(f"the formula {formula!r} must have the form 'y ~ x1 + x2'")
    for factor in (factor for side in parsed for term in side for factor in term.factors):
        factor.expr = with_backticks(factor.expr)
    for base, operator in itertools.pairwise(tokenize(formula)):
        if operator.token in ("^", "**") and base.kind in (Token.Kind.NAME, Token.Kind.PYTHON):
            name = as_written(base.token) if base.kind == Token.Kind.NAME else base.token
            raise ValueError(f"in a formula a power of {name} is only itself; write I({name}**2)")
    if "`1`" in formula or "1" in columns:  # formulaic takes such a column for the intercept, and drops it.
        others = tuple("_1_" if name == "1" else name for name in columns)
        renamed = parse_stage(formula.replace("`1`", "_1_"), others)
        if any(factor.expr == "_1_" for term in renamed.rhs for factor in term.factors):
            raise ValueError("a column named '1' cannot be told from the intercept; rename it")
    return parsed


@functools.lru_cache
def split_stages(formula: str) -> list[str]:
    """The formula itself, or for "y ~ w + [x ~ z]" the pair "y ~ w + (x)" and "y ~ w + (z)"."""
    part = r"((?:[^\[\]~]|\[[^\[\]~]*\])+)"
    bracket = re.compile(rf"\[{part}~{part}\]")
    if not bracket.search(formula):
        return [formula]

    def instruments(match: re.Match) -> str:  # Whether there is an intercept is for the outer formula to say.
        return "(" + re.sub(r"^\s*(0|-?\s*1)\s*\+|(\+\s*0|[-+]\s*1)\s*$", "", match[2]) + ")"

    return [bracket.sub(r"(\1)", formula), bracket.sub(instruments, formula)]


@functools.lru_cache
def formula_variables(formula: str, columns: tuple[str, ...]) -> list[str]:
    """The columns that a formula reads, where `.` stands for `columns`."""
    stages, names = [parse_stage(stage, columns) for stage in split_stages(formula)], set()
    terms = [term for parsed in stages for term in [*parsed.lhs, *parsed.rhs]]
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method == Factor.EvalMethod.LOOKUP:
            names.add(factor.expr)
        elif factor.eval_method == Factor.EvalMethod.PYTHON:
            names.update(read_code(factor.expr).columns.values())
    return sorted(names)
