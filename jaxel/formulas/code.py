"""The Python code within a formula, such as np.log(`yield`), and the columns that it reads.

A column's name may be no Python name, or one that Python reserves, or that of a function such as `C`. So code
is parsed and run with an alias in place of each.
"""

import ast
import functools
import keyword
import re
from typing import NamedTuple

_NOT_COLUMNS = {"np", "contr", "float", "int", "str", "bool"}
_CONTRASTS = {"Diff", "Helmert", "Poly", "Sum"}
_BACKTICKED = re.compile(r"`([^`]*)`")
_IN_Q = re.compile(r"\bQ\(['\"](.*?)['\"]\)")
_ALIAS = re.compile(r"_column_([0-9a-f]*)_")


def as_written(name: str) -> str:
    """How a formula must spell this column."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def _alias(name: str) -> str:
    return f"_column_{name.encode().hex()}_"


def column_of(alias: str) -> str | None:
    match = _ALIAS.fullmatch(alias)
    return bytes.fromhex(match[1]).decode() if match else None


def without_backticks(code: str) -> str:
    return _BACKTICKED.sub(lambda match: f" {_alias(match[1])} ", code).strip()


def with_backticks(code: str) -> str:
    return _ALIAS.sub(lambda match: f"`{column_of(match[0])}`", code)


class Code(NamedTuple):
    text: str
    nodes: list[ast.AST]
    columns: dict[str, str]
    """By their aliases in `text`."""


@functools.lru_cache
def read_code(code: str) -> Code:
    """formulaic's own list of columns leaves out the arguments of transforms such as `center(x)`."""
    tree = ast.parse(_IN_Q.sub(lambda match: _alias(match[1]), without_backticks(code)), mode="eval")
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    functions = [call.func for call in calls]
    for call in (call for call in calls if ast.unparse(call.func) == "C"):
        options = [*call.args[1:], *(option.value for option in call.keywords)]
        functions += [option for option in options if ast.unparse(option) in _CONTRASTS]
    columns = {}
    for node in nodes:
        if isinstance(node, ast.Name) and node not in functions and node.id not in _NOT_COLUMNS:
            name = column_of(node.id) or node.id
            node.id = _alias(name)
            columns[node.id] = name
    return Code(ast.unparse(tree), nodes, columns)
