"""What a user asks about, as a function c(θ): by name, by matrix, in text, or as code."""

import ast
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxel.models import parameters
from jaxel.runtime import precision
from jaxel.runtime.checks import check_finite, suggestion
from jaxel.runtime.functions import Function
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced, numpy_for

_LONGEST_TEXT = 10_000
_OPERATORS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {"exp": jnp.exp, "log": jnp.log, "sqrt": jnp.sqrt}


class Contrasts(NamedTuple):
    """c(θ) = `lhs @ θ`, or `function(θ)` if there is one, in which case `lhs` gives only the shape."""

    lhs: Float[np.ndarray, "k p"]
    function: Function | None = None
    is_scalar: bool = False


class Layout(NamedTuple):
    names: tuple[str, ...]
    init: PyTree
    """One θ, for its structure."""


class _OfParameter(eqx.Module):
    function: Function
    structure: Any = eqx.field(static=True)

    def __call__(self, flat: Float[Array, " p"]) -> Float[Array, " k"]:
        values = self.function(parameters.unflatten(flat, self.structure[0].unflatten(self.structure[1])))
        return jnp.hstack([jnp.ravel(value) for value in jax.tree.leaves(values)]).astype(flat.dtype)


def _value(node: ast.AST, flat: Array) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id=name):
            return flat[int(name.removeprefix("_"))]
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](jnp.asarray(_value(left, flat), flat.dtype), _value(right, flat))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, flat))
        case ast.Call(ast.Name(id=name), [argument], []):
            return _FUNCTIONS[name](_value(argument, flat))
    raise KeyError


def _affine(node: ast.AST, p: int) -> Float[np.ndarray, " p+1"] | None:
    """The coefficients and then the constant, or None if the expression is not linear."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return np.append(np.zeros(p), number)
        case ast.Name(id=name):
            return (np.arange(p + 1) == int(name.removeprefix("_"))) * 1.0
        case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
            return None if (inner := _affine(operand, p)) is None else _OPERATORS[type(op)](inner)
        case ast.BinOp(left, op, right):
            a, b = _affine(left, p), _affine(right, p)
            if a is None or b is None:
                return None
            if isinstance(op, ast.Add | ast.Sub):
                return _OPERATORS[type(op)](a, b)
            if isinstance(op, ast.Mult) and not a[:-1].any():
                return a[-1] * b
            if isinstance(op, ast.Mult | ast.Div) and not b[:-1].any():
                return _OPERATORS[type(op)](a, b[-1])
    return None


@dataclasses.dataclass(frozen=True)
class _Expressions:
    """Arithmetic in which `_j` stands for the parameter at position j. It is interpreted, never run."""

    sources: tuple[str, ...]

    def trees(self) -> list[ast.AST]:
        return [ast.parse(source.strip(), mode="eval").body for source in self.sources]

    def __call__(self, flat: Float[Array, " p"]) -> Float[Array, " k"]:
        return jnp.stack([_value(tree, flat) for tree in self.trees()]).astype(flat.dtype)


def _numbered(text: str, names: Sequence[str]) -> str:
    """The text with `_j` for each name, the longest first, since a name may hold any character."""
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"the text has {len(text)} characters; the limit is {_LONGEST_TEXT}. Use a matrix")
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    word = r"[^\W\d][\w.:]*(?:\[[^\]]*\])?"
    pattern = rf"`(?P<quoted>[^`]*)`|(?<![\w.])(?:(?P<known>{known})(?![\w.\[:])|(?P<word>{word}))"

    def number(match: re.Match) -> str:
        name = match["known"] or match["word"] or match["quoted"]
        if name in names:
            return f"_{names.index(name)}"
        if name in _FUNCTIONS:
            return name
        raise ValueError(f"{text!r} names {name!r}, which is not a parameter: {suggestion(name, names)}")

    return re.sub(pattern, number, text).replace("^", "**").replace("−", "-")


def _read_expressions(sources: Sequence[str], text: Any, p: int) -> tuple[Contrasts, Float[np.ndarray, " k"]]:
    """The expressions, less any constant terms that are returned beside them."""
    expressions = _Expressions(tuple(sources))
    try:
        with np.errstate(all="ignore"):
            rows = [_affine(tree, p) for tree in expressions.trees()]
        if any(row is None for row in rows):
            jax.eval_shape(expressions, np.zeros(p, np.float32))
            return Contrasts(np.zeros((len(rows), p)), Function.of(expressions)), np.zeros(len(rows))
    except (SyntaxError, KeyError, ValueError, IndexError, RecursionError, OverflowError):
        raise ValueError(
            f"cannot read {text!r}: use parameters, numbers, + - * / **, exp, log and sqrt"
        ) from None
    matrix = np.array(rows)
    if not np.isfinite(matrix).all():
        raise ValueError(f"{text!r} has a coefficient that is not finite")
    return Contrasts(matrix[:, :-1]), matrix[:, -1]


@functools.lru_cache
def _read_equations(
    texts: tuple[str, ...], names: tuple[str, ...]
) -> tuple[Contrasts, Float[np.ndarray, " k"]]:
    """Such as "a = b = 0" or "a = 1, 2 b = c"."""
    sources, text = [], ", ".join(texts)
    for equation in filter(str.strip, re.split(r"[,;\n]", _numbered(text, names))):
        if re.search("[<>!]", equation):
            raise ValueError(
                f"write {text!r} with '=', and for one side pass alternative='greater' or 'less'"
            )
        *sides, last = re.split("==?", equation)
        if not sides:
            raise ValueError(f"the hypothesis {text!r} needs an '=' in each part, such as '{names[-1]} = 0'")
        sources += [f"({side}) - ({last})" for side in sides]
    if not sources:
        raise ValueError("the hypothesis is empty")
    contrasts, constants = _read_expressions(sources, text, len(names))
    return contrasts, -constants


_identity = functools.lru_cache(np.eye)


def _is_text(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(item, str) for item in value)


def _from_function(function: Callable, layout: Layout) -> Contrasts:
    leaves, structure = jax.tree.flatten(layout.init)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, float) for leaf in leaves)
    flat = np.zeros(len(layout.names))
    of_flat = Function.of(_OfParameter(Function.read(function, layout.init), (structure, shapes)))
    size = precision.call(functools.partial(jax.eval_shape, Function.__call__), of_flat, flat).size
    return Contrasts(np.zeros((size, len(flat))), of_flat, size == 1)


def read_contrasts(which: Any, layout: Layout) -> Contrasts:
    """None for every parameter; a name or an expression, or a list of them; a matrix; or a function of θ."""
    names = layout.names
    if which is None:
        return Contrasts(_identity(len(names)))
    if callable(which):
        return _from_function(which, layout)
    if isinstance(which, str) and any(name == which or name.startswith(f"{which}[") for name in names):
        return Contrasts(
            _identity(len(names))[parameters.positions(which, names, "it")], None, which in names
        )
    if isinstance(which, str) or _is_text(which):
        sources = [_numbered(text, names) for text in ([which] if isinstance(which, str) else which)]
        contrasts, constants = _read_expressions(sources, which, len(names))
        if constants.any():
            contrasts = Contrasts(0 * contrasts.lhs, Function.of(_Expressions(tuple(sources))))
        return contrasts._replace(is_scalar=isinstance(which, str))
    lhs = as_numbers(which, "the contrast matrix")
    if lhs.ndim not in (1, 2) or lhs.shape[-1] != len(names) or lhs.size == 0:
        hint = "; for a level, write level=..." if lhs.ndim == 0 else ""
        raise ValueError(
            f"a contrast needs a column for each of {', '.join(names)}, but has shape {lhs.shape}{hint}"
        )
    check_finite(lhs, "the contrast matrix")
    rows = lhs.reshape(-1, len(names))
    if is_traced(lhs):
        return Contrasts(
            np.zeros(rows.shape), Function.of(jax.tree_util.Partial(jnp.matmul, rows)), lhs.ndim == 1
        )
    return Contrasts(np.array(rows, float), None, lhs.ndim == 1)


class _Stacked(eqx.Module):
    parts: list[Contrasts]

    def __call__(self, flat: Float[Array, " p"]) -> Float[Array, " k"]:
        return jnp.hstack(
            [part.lhs @ flat if part.function is None else part.function(flat) for part in self.parts]
        )


def read_pair(first: Any, second: Any, layout: Layout) -> Contrasts:
    """Two quantities, each as for `read_contrasts`, or both in `first`."""
    parts = [read_contrasts(which, layout) for which in ([first] if second is None else [first, second])]
    lhs = np.vstack([part.lhs for part in parts])
    if len(lhs) != 2:
        raise ValueError(f"a region is for two parameters or functions, not {len(lhs)}; name two")
    return Contrasts(lhs, Function.of(_Stacked(parts)) if any(part.function for part in parts) else None)


def _independent(lhs: np.ndarray, rhs: AnyArray) -> tuple[Contrasts, AnyArray]:
    """Without the equations that follow from earlier ones."""
    if len(lhs) == 1 and lhs.any():
        return Contrasts(lhs), rhs
    scaled = lhs / np.where(lhs.any(0), abs(lhs).max(0), 1)
    scaled /= (sizes := np.where(lhs.any(1), abs(scaled).max(1), 1))[:, None]
    kept: list[int] = []
    for row in range(len(lhs)):
        if np.linalg.matrix_rank(scaled[[*kept, row]], rtol=1e-10) > len(kept):
            kept.append(row)
    if not kept:
        raise ValueError("the hypothesis involves no parameter")
    if len(kept) < len(lhs) and not is_traced(rhs):
        values = np.asarray(rhs) / sizes
        implied = scaled @ np.linalg.lstsq(scaled[kept], values[kept])[0]
        if abs(implied - values).max() > 1e-9 * abs(values).max():
            raise ValueError("the equations of the hypothesis contradict each other")
    return Contrasts(lhs[kept]), rhs[np.array(kept)]


def _by_name(values: Mapping, names: Sequence[str]) -> tuple[np.ndarray, AnyArray]:
    places, parts = [], []
    for name, value in values.items():
        found, value = (
            parameters.positions(name, names, "the hypothesis"),
            as_numbers(value, f"the value of {name!r}"),
        )
        if value.size not in (1, len(found)):
            raise ValueError(f"{name!r} has {len(found)} entries, but the hypothesis gives {value.size}")
        places += found
        parts.append(value.ravel().repeat(len(found) // value.size))
    if not places:
        raise ValueError("the hypothesis is empty")
    return _identity(len(names))[places], numpy_for(parts).concatenate(parts)


def read_hypothesis(
    hypothesis: Any, lhs: Any, rhs: Any, layout: Layout
) -> tuple[Contrasts, Float[AnyArray, " k"]]:
    """c and the value that the hypothesis gives it. Linear equations come back independent."""
    if callable(hypothesis) and lhs is None:
        hypothesis, lhs = None, hypothesis
    if (hypothesis is None) == (lhs is None) or (hypothesis is not None and rhs is not None):
        raise ValueError("give either a hypothesis (values, a dict or text), or lhs with rhs")
    values: AnyArray
    if lhs is not None:
        contrasts, values = (
            read_contrasts(lhs, layout),
            as_numbers(0.0 if rhs is None else rhs, "rhs").ravel(),
        )
        if len(values) not in (1, len(contrasts.lhs)):
            raise ValueError(f"lhs has {len(contrasts.lhs)} rows, but rhs has {len(values)} entries")
        values = numpy_for(values).broadcast_to(values, (len(contrasts.lhs),))
    elif isinstance(hypothesis, str) or _is_text(hypothesis):
        contrasts, values = _read_equations(
            (hypothesis,) if isinstance(hypothesis, str) else tuple(hypothesis), layout.names
        )
    elif isinstance(hypothesis, Mapping) and not any(
        isinstance(value, Mapping | tuple) for value in hypothesis.values()
    ):
        matrix, values = _by_name(hypothesis, layout.names)
        contrasts = Contrasts(matrix)
    else:
        values = parameters.flatten(parameters.as_parameter(hypothesis, "the hypothesis"), layout.init)
        check_finite(values, "the hypothesis")
        return Contrasts(_identity(len(values))), values
    check_finite(values, "the hypothesis")
    if contrasts.function is None:
        return _independent(contrasts.lhs, values)
    if len(values) > len(layout.names):
        raise ValueError(f"the hypothesis has {len(values)} equations for {len(layout.names)} parameters")
    return contrasts, values
