"""Recognising a function that must compute what it did before, which is a hundred times quicker than tracing.

That is provable if it refers only to numbers, small arrays, the numerical libraries, and functions and plain
objects that do the same. Of anything else, such as one of the user's modules, nothing is assumed.
"""

import builtins
import dis
import functools
import re
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxel.runtime.compat import Tracer

_LARGEST_ARRAY = 2**16  # In bytes.
_MOST_PARTS = 500  # It also ends the walk through a recursive function.
_LIBRARIES = ("jax.", "jaxel.", "math.", "numpy.", "numpyro.distributions.")
_PURE_BUILTINS = "abs bool dict enumerate float int len list map max min pow range sum tuple zip"
_BUILTINS = {name: getattr(builtins, name) for name in _PURE_BUILTINS.split()}
# How the names begin by which those libraries reach files, settings or a random state.
_STATEFUL = ("__", "config", "datetime", "from", "genfromtxt", "load", "memmap", "open", "random")
_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    jax.tree_util.Partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    types.SimpleNamespace: ("__dict__",),
    property: ("fget",),
}
# What a class holds that has no bearing on a call of its finished objects.
_BOOKKEEPING = re.compile(
    r"_abc_impl|__(abstract.*|annotat.*|dataclass_.*|delattr|dict|doc|eq|firstlineno|hash|init|"
    r"match_args|module|post_init|replace|repr|setattr|static_attributes|weakref)__"
)
_WRITES_OR_IMPORTS = ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME")


class _Unknown(Exception):
    """The function depends on something whose state cannot be seen."""


@functools.lru_cache(1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    steps = list(dis.get_instructions(code))
    if any(name.startswith(_STATEFUL) for name in code.co_names):
        raise _Unknown
    if any(step.opname in _WRITES_OR_IMPORTS for step in steps):
        raise _Unknown
    inner = [
        name for part in code.co_consts if isinstance(part, types.CodeType) for name in _globals_read(part)
    ]
    return tuple({*inner, *(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))})


def _is_from_a_library(value: Any) -> bool:
    """A module of theirs, or a function in one. Not a user's function that one of them has wrapped."""
    is_module = isinstance(value, types.ModuleType)
    home, name = (
        getattr(value, "__name__" if is_module else "__module__", None),
        getattr(value, "__name__", ""),
    )
    if not isinstance(home, str) or not f"{home}.".startswith(_LIBRARIES):
        return False
    is_stateful = any(part.startswith(_STATEFUL) for part in (*home.split("."), name))
    return not is_stateful and (is_module or getattr(sys.modules.get(home), name, None) is value)


def _state_and_parts(value: Any) -> tuple[Hashable, list[Any]]:
    """What the value itself holds, and the other values that it refers to."""
    kind = type(value)
    if kind in (bool, int, float, str, type(None), type(...), range):
        return repr(value), []
    if kind in (tuple, list):
        return len(value), list(value)
    if kind is dict:
        return len(value), [*value, *value.values()]
    if kind in _PARTS:
        return None, [getattr(value, name) for name in _PARTS[kind]]
    if kind is np.ndarray or isinstance(value, np.number | np.bool_ | jax.Array):
        is_plain = not isinstance(value, Tracer) and getattr(value.dtype, "kind", "O") in "biuf"
        if is_plain and value.nbytes <= _LARGEST_ARRAY:
            is_weak = getattr(value, "weak_type", False)
            return (value.dtype, value.shape, is_weak, np.asarray(value).tobytes()), []
    elif _is_from_a_library(value):
        return value, []
    elif kind is types.FunctionType:
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            names = [
                name
                for name in _globals_read(value.__code__)
                if name in value.__globals__ or name not in _BUILTINS
            ]
            found = {name: value.__globals__[name] for name in names}
        except (KeyError, ValueError):  # Another builtin, or a variable that has no value yet.
            raise _Unknown from None
        return value.__code__, [value.__defaults__, value.__kwdefaults__, vars(value), cells, found]
    elif not isinstance(value, type | types.ModuleType) and hasattr(kind, "__weakref__"):
        classes = [vars(one) for one in kind.__mro__ if one not in eqx.Module.__mro__]
        members = [{k: v for k, v in one.items() if not _BOOKKEEPING.fullmatch(k)} for one in classes]
        return None, [getattr(value, "__dict__", None), members]
    raise _Unknown


def fingerprint(function: Callable) -> Hashable | None:
    """Functions with equal fingerprints compute the same. None if that cannot be told without running it."""
    states: list[Any] = []
    waiting = [function]
    try:
        while waiting and len(states) < _MOST_PARTS:
            state, parts = _state_and_parts(value := waiting.pop())
            states.append((type(value), state))
            waiting += parts
    except _Unknown:
        return None
    return None if waiting else tuple(states)
