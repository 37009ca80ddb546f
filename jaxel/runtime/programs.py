"""What a user's function computes, apart from the numbers that it captured.

Compiled code is kept by `Program`, and the numbers are its arguments. So a changed global gives a new answer,
and neither that nor a new lambda with the same code compiles anything.
"""

import contextlib
import dataclasses
import functools
import hashlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal, Var
from jaxtyping import PyTree

from jaxel.runtime.compat import eval_jaxpr
from jaxel.runtime.precision import is_traced, standard_promotion

# XLA makes far quicker code of these if it knows the exponent or the position.
_NEED_THEIR_LITERALS = ("pow", "dynamic_slice", "dynamic_update_slice")
_CUSTOM_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call")
_JAX_SOURCE = str(Path(jax.__file__).parent / "_src")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


@dataclasses.dataclass(frozen=True)
class _Leaf:
    shape: tuple[int, ...]
    dtype: Any


class Signature(NamedTuple):
    """Of a function's arguments. Floats are listed as float64, since it is traced in both precisions."""

    structure: Any
    types: tuple[tuple[tuple[int, ...], Any], ...]

    @classmethod
    def of(cls, arguments: tuple[PyTree, ...]) -> "Signature":
        leaves, structure = jax.tree.flatten(arguments)
        return cls(structure, tuple((x.shape, np.float64 if _is_float(x) else x.dtype) for x in leaves))

    def __reduce__(self) -> tuple:
        """Through arguments, since the structure of an Equinox module does not survive pickling."""
        return Signature.of, (self.structure.unflatten([_Leaf(*kind) for kind in self.types]),)

    def examples(self) -> tuple[PyTree, ...]:
        narrowed = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
        return self.structure.unflatten([jax.ShapeDtypeStruct(shape, narrowed(t)) for shape, t in self.types])


def _is_float(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jnp.floating)


def _can_be_an_argument(value: Any) -> bool:
    """Whether it survives the casts that a model's arrays go through, under a float32 trace too."""
    if is_traced(value):
        return True
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.extended):
        return False
    if (array := np.asarray(value)).dtype.kind == "f":
        return not (np.isfinite(array) & (abs(array) > np.finfo(np.float32).max)).any()
    return array.dtype.kind in "biu" and bool((array == array.astype(np.int32)).all())


def _copied(value: Any, variable: Any) -> Any:
    """So that changing the user's array in place changes nothing here."""
    is_key = jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.extended)
    return value if is_key or is_traced(value) else np.array(value, variable.aval.dtype)


def _with_literals_as_arguments(jaxpr: Jaxpr) -> tuple[Jaxpr, dict[Var, Any]]:
    lifted: dict[Var, Any] = {}

    def lift(atom: Any) -> Any:
        if not (isinstance(atom, Literal) and _can_be_an_argument(atom.val)):
            return atom
        lifted[variable := Var(atom.aval)] = atom.val
        return variable

    steps = [
        step
        if step.primitive.name in _NEED_THEIR_LITERALS
        else step.replace(invars=list(map(lift, step.invars)))
        for step in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=steps, outvars=list(map(lift, jaxpr.outvars))), lifted


def _place_in_jax(rule: Any) -> str | None:
    """Where a derivative rule is written, if it is JAX's own, and so captures nothing."""
    _, found, place = getattr(getattr(rule, "debug_info", None), "func_src_info", "").partition(_JAX_SOURCE)
    return place if found and "custom_derivatives" not in place else None


class _Description:
    """A traced program as a digest, and the Python objects in it, such as callbacks, which have none."""

    def __init__(self, *parts: Any) -> None:
        self.objects: list[Any] = []
        self.has_custom_derivative = False
        self.digest = hashlib.sha256(" ".join(self._words(parts)).encode()).digest()

    def _words(self, value: Any) -> Iterator[str]:
        if is_closed := hasattr(value, "consts") and hasattr(value, "jaxpr"):
            yield from self._words(tuple(value.consts))
        if is_closed or isinstance(value, Jaxpr):
            yield from self._words_of_jaxpr(value.jaxpr if is_closed else value)
        elif isinstance(value, tuple | list):
            yield f"{len(value)}:"
            for item in value:
                yield from self._words(item)
        elif isinstance(value, np.ndarray | jax.Array) and not is_traced(value):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            entries = np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
            yield f"{value.dtype}{value.shape}{hashlib.sha256(entries).hexdigest()}"
        else:
            yield (text := _ADDRESS.sub("", whole := repr(value)))
            is_plain = type(value).__module__.startswith(("builtins", "jax", "numpy"))
            if is_traced(value):
                self.objects.append(object())
            elif text != whole or not is_plain or (callable(value) and not isinstance(value, type)):
                self.objects.append(value)

    def _words_of_jaxpr(self, jaxpr: Jaxpr) -> Iterator[str]:
        numbers: dict[Var, int] = {}

        def atoms(*groups: Sequence[Any]) -> Iterator[str]:
            for group in groups:
                for atom in group:
                    aval = atom.aval
                    yield f"{getattr(aval, 'dtype', aval)}{getattr(aval, 'shape', '')}"
                    if isinstance(atom, Literal):
                        yield from self._words(atom.val)
                    else:
                        yield f"#{numbers.setdefault(atom, len(numbers))}"
                yield ";"

        yield from atoms(jaxpr.constvars, jaxpr.invars)
        for step in jaxpr.eqns:
            yield step.primitive.name
            settings = step.params
            if step.primitive.name in _CUSTOM_DERIVATIVE:  # Its rule is Python code that has not yet run.
                settings = {
                    "call": settings["call_jaxpr"],
                    "rule": _place_in_jax(settings.get("jvp_jaxpr_fun")),
                }
                self.has_custom_derivative |= settings["rule"] is None
            yield from self._words(sorted(settings.items()))
            yield from atoms(step.invars, step.outvars)
        yield from atoms(jaxpr.outvars)


class _Trace:
    """A function in one precision. Its arguments are the captured values, then the leaves of its own."""

    @classmethod
    def of(cls, function: Callable, signature: Signature) -> tuple["_Trace", list[Any]]:
        """With the captured values."""
        # In a new lambda, since JAX would otherwise answer with its last trace of the function.
        closed, result = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(
            *signature.examples()
        )
        jaxpr, values = _with_literals_as_arguments(closed.jaxpr)
        values |= dict(zip(jaxpr.constvars, closed.consts, strict=True))
        values = {variable: _copied(value, variable) for variable, value in values.items()}
        lifted = [variable for variable, value in values.items() if _can_be_an_argument(value)]
        captured = [values.pop(variable) for variable in lifted]
        jaxpr = jaxpr.replace(constvars=[], invars=[*values, *lifted, *jaxpr.invars])
        return cls(jaxpr, list(values.values()), jax.tree.structure(result)), captured

    def __init__(self, jaxpr: Jaxpr, fixed: list[Any], result: Any) -> None:
        """`fixed` are the values of its first inputs, which cannot be arguments of compiled code."""
        self.jaxpr, self.fixed, self.result = jaxpr, fixed, result
        self.inputs: list[Any] = jaxpr.invars[len(fixed) :]
        self.read = {id(atom) for step in jaxpr.eqns for atom in step.invars} | set(map(id, jaxpr.outvars))
        description = _Description(jaxpr, fixed, str(result))
        self.derivative = self._describe_derivative() if description.has_custom_derivative else None
        self.digest, self.objects = description.digest + (self.derivative or b""), tuple(description.objects)

    def _evaluate(self, *leaves: Any) -> list[Any]:
        return eval_jaxpr(self.jaxpr, [], *self.fixed, *leaves)

    def _describe_derivative(self) -> bytes:
        """A custom rule can be seen only by using it. It is empty if neither mode of differentiation can."""

        def of_floats(leaves: Sequence[Any]) -> tuple[Callable, list[Any]]:
            def function(floats: list[Any]) -> list[Any]:
                each = iter(floats)
                return list(
                    filter(_is_float, self._evaluate(*(next(each) if _is_float(x) else x for x in leaves)))
                )

            return function, list(filter(_is_float, leaves))

        def reverse(*leaves: Any) -> Any:
            values, pullback = jax.vjp(*of_floats(leaves))
            return pullback(values)

        def forward(*leaves: Any) -> Any:
            function, floats = of_floats(leaves)
            return jax.jvp(function, (floats,), (floats,))

        examples = [
            jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in self.inputs
        ]
        for mode in reverse, forward:
            with contextlib.suppress(Exception):
                return _Description(jax.make_jaxpr(mode)(*examples)).digest
        return b""

    def __call__(self, leaves: Sequence[Any]) -> PyTree:
        if self.derivative is not None and self.derivative != self._describe_derivative():
            raise ValueError(
                "a custom derivative rule reads a value that has changed since its function was passed to "
                "jaxel; pass the function again"
            )
        typed = [
            lax.convert_element_type(leaf, variable.aval.dtype)
            if id(variable) in self.read and getattr(leaf, "dtype", None) != variable.aval.dtype
            else leaf
            for leaf, variable in zip(leaves, self.inputs, strict=True)
        ]
        return self.result.unflatten(self._evaluate(*typed))


def _traces(function: Callable, signature: Signature) -> Iterator[tuple[_Trace | Exception, list[Any]]]:
    """In float64 and then in float32. An error is kept until that precision is wanted, if it ever is."""
    for is_wide in True, False:
        with (
            jax.enable_x64(is_wide),
            standard_promotion(),
            warnings.catch_warnings(),
            np.errstate(over="ignore"),
        ):
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            try:
                found: tuple[_Trace | Exception, list[Any]] = _Trace.of(function, signature)
            except Exception as error:
                found = error, []
        yield found


def _is_rounded(narrow: Any, wide: Any) -> bool:
    if is_traced(narrow, wide):
        return narrow is wide
    return np.array_equal(narrow, wide.astype(narrow.dtype), equal_nan=True)


@dataclasses.dataclass(frozen=True)
class Program:
    """Two are equal if they compute the same from the same captured values."""

    digests: tuple[bytes | None, ...]
    """For each precision, as are the next two."""
    places: tuple[tuple[int, ...], ...]
    """Of its captured values, in the list that the precisions share."""
    objects: tuple[Any, ...] = dataclasses.field(hash=False)
    function: Callable = dataclasses.field(compare=False)
    signature: Signature = dataclasses.field(compare=False)
    traces: list[_Trace | Exception] = dataclasses.field(compare=False, repr=False)
    """JAX cannot pickle them, so a program that has been loaded traces its function again."""

    @classmethod
    def of(cls, function: Callable, signature: Signature) -> tuple["Program", list[Any]]:
        """With copies of the values that the function captures now."""
        (wide, captured), (narrow, others) = _traces(function, signature)
        if isinstance(wide, Exception) and isinstance(narrow, Exception):
            raise wide
        count, places = len(captured), []
        for place, value in enumerate(others):
            if not (place < count and _is_rounded(value, captured[place])):
                place = len(captured)
                captured.append(value)
            places.append(place)
        digests = tuple(getattr(trace, "digest", None) for trace in (wide, narrow))
        objects = tuple(getattr(trace, "objects", ()) for trace in (wide, narrow))
        return cls(
            digests, (tuple(range(count)), tuple(places)), objects, function, signature, [wide, narrow]
        ), captured

    def __reduce__(self) -> tuple:
        objects = (object(),) if any(self.objects) else self.objects
        return Program, (self.digests, self.places, objects, self.function, self.signature, [])

    def __deepcopy__(self, memo: dict) -> "Program":
        return self

    def __call__(self, captured: Sequence[Any], arguments: tuple[PyTree, ...], is_wide: bool) -> PyTree:
        """A leaf of the arguments that the function does not read may be None."""
        if not self.traces:
            self.traces[:] = [trace for trace, _ in _traces(self.function, self.signature)]
        if isinstance(trace := self.traces[which := 0 if is_wide else 1], Exception):
            raise trace
        if trace.digest != self.digests[which]:
            raise ValueError(
                "this was pickled with a function that has since changed, or under another version of JAX; "
                "build it again"
            )
        return trace(
            [
                *(captured[place] for place in self.places[which]),
                *self.signature.structure.flatten_up_to(arguments),
            ]
        )
