"""Digests of files and of Python values. Equal values have equal digests, in any process."""

import contextlib
import copyreg
import hashlib
import os
import re
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.extend.core import Jaxpr

_LENGTH = 16  # Hexadecimal digits.
_PICKLE_PROTOCOL = 4
_NESTED_SETS = 3  # Ordering a set looks this many sets deep, so that it ends even if they hold one another.
_SCALARS = (types.NoneType, bool, float, complex)
_FROM_THE_INTERPRETER = ("__slotnames__", "__dict__", "__weakref__")


def digest_of_files(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()[:_LENGTH]


class ValueDigests:
    """Follows a value through all that it holds. Addresses and the order of sets play no part.

    Args:
        own_modules: The user's. The functions and classes of other modules are known by their names.
        folders: A path within one of these counts from there, so that a study can be moved.
    """

    def __init__(self, own_modules: Collection[str], folders: Iterable[Path]) -> None:
        self._own_modules = own_modules
        roots = sorted((str(folder) for folder in folders if folder.name), key=len, reverse=True)
        self._folder = re.compile(rf"^({'|'.join(map(re.escape, roots))})(?={re.escape(os.sep)}|$)")
        self._names_by_module: dict[str, dict[int, str]] = {}

    def of(self, value: Any, depth: int = 0) -> str:
        total, pending = hashlib.sha256(), [value]
        seen: dict[int, tuple[int, Any]] = {}  # It holds each object, so that no other gets its id.
        while pending:
            if (text := self._text(value := pending.pop())) is not None:
                total.update(b"%d:%b" % (len(text), text))
            elif id(value) in seen:
                total.update(b"again %d;" % seen[id(value)][0])
            else:
                if not isinstance(value, tuple | frozenset):  # Python may or may not share equal ones.
                    seen[id(value)] = len(seen), value
                pending += (parts := self._parts(value, depth))
                total.update(b"%b of %d;" % (type(value).__qualname__.encode(), len(parts)))
        return total.hexdigest()[:_LENGTH]

    def _text(self, value: Any) -> bytes | None:
        """For a value without parts."""
        if (kind := type(value)) is bytes:
            return b"bytes " + value
        if kind is str:
            return ascii(self._folder.sub("", value)).encode()
        if kind is int or kind in _SCALARS:
            return (hex(value) if kind is int else repr(value)).encode()
        return None if kind in (tuple, list, dict) or not (name := self._name(value)) else name.encode()

    def _name(self, value: Any) -> str | None:
        """That of a module, or of something that a library defines, such as NumPy's global generator."""
        if isinstance(value, types.ModuleType):
            return value.__name__
        home = value.__module__ if isinstance(value, type | types.FunctionType) else type(value).__module__
        if home in self._own_modules or home not in sys.modules:
            return None
        if isinstance(value, type):
            return f"{home}.{value.__qualname__}"
        if home not in self._names_by_module:
            members = vars(sys.modules[home]).items()
            self._names_by_module[home] = {id(one): f"{home}.{name}" for name, one in members if name != "_"}
        return self._names_by_module[home].get(id(value))

    def _parts(self, value: Any, depth: int) -> list[Any]:
        if (kind := type(value)) in (tuple, list):
            return list(value)
        if kind is dict:
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(value, key=lambda one: self.of(one, depth + 1)) if depth < _NESTED_SETS else []
        for describe in _array_parts, _code_parts:
            if (parts := describe(value)) is not None:
                return parts
        is_own = kind.__module__ in self._own_modules
        attributes = [object.__getstate__(value)] if is_own else []  # Even those that pickling would drop.
        with contextlib.suppress(Exception):  # A lock or an open file cannot say what it holds.
            return [*_object_parts(value, is_own), *attributes]
        return [kind, *attributes]


def _array_parts(value: Any) -> list[Any] | None:
    if isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return [str(value.dtype), np.asarray(jax.random.key_data(value) if is_key else value)]
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        entries = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
        return [str(value.dtype), value.shape, entries]
    if isinstance(value, pd.DataFrame):
        return [value.columns, value.index, value.attrs, *(column.array for _, column in value.items())]
    if isinstance(value, pd.Series):
        return [value.name, value.index, value.attrs, value.array]
    if isinstance(value, pd.Index):
        return [list(value.names), value.dtype, np.asarray(value)]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return [value.dtype, np.asarray(value)]
    return None


def _code_parts(value: Any) -> list[Any] | None:
    """A function's globals are not among its parts, since they are its module's values."""
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)]
    if isinstance(value, types.CodeType):
        return [value.co_qualname, value.co_code, value.co_consts, value.co_names]
    if isinstance(value, type):
        members = {name: one for name, one in vars(value).items() if name not in _FROM_THE_INTERPRETER}
        return [value.__qualname__, value.__bases__, members]
    if isinstance(value, Jaxpr):
        return [re.sub("0x[0-9a-f]+", "", str(value)), getattr(value, "consts", None)]
    return [value.fget] if isinstance(value, property) else None


def _object_parts(value: Any, is_own: bool) -> list[Any]:
    if isinstance(value, PurePath):
        return [str(value)]
    if isinstance(value, types.CellType):
        return [value.cell_contents]
    if isinstance(value, weakref.ref):
        return [value()]
    if not is_own and hasattr(value, "__wrapped__"):  # As from `jit` or `cache`, which fill up with use.
        return [value.__wrapped__]
    if isinstance(value, Mapping) and not isinstance(value, dict):  # It may read its entries on demand.
        return [type(value), *value.items()]
    reducer = copyreg.dispatch_table.get(type(value))
    recipe = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(recipe, str):
        return [recipe]
    # As pickle has it: a constructor, its arguments, a state, and iterators over any items.
    return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
