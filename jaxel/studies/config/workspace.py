"""The user's code and files that a config names, each with a digest that changes when it does."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import site
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxel.dual.methods import Method
from jaxel.tables import ReadOptions, read_table, rows_left_out

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _files_of(module: str, roots: Iterable[Path]) -> dict[str, Path]:
    """The source of a module and of each package above it, by name, under the first root that has any."""
    parts = module.split(".")
    for root in roots:
        found = {
            ".".join(parts[:depth]): path
            for depth in range(1, len(parts) + 1)
            for path in (
                root.joinpath(*parts[:depth]).with_suffix(".py"),
                root.joinpath(*parts[:depth], "__init__.py"),
            )
            if path.is_file()
        }
        if found:
            return found
    return {}


def _imported_by(name: str, path: Path) -> Iterator[str]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _tables_held(module: types.ModuleType) -> Iterator[bytes]:
    """Arrays and frames that a module read or made when it was imported."""
    for value in vars(module).values():
        if isinstance(value, pd.DataFrame | pd.Series):
            yield value.to_csv().encode()
        elif isinstance(value, np.ndarray | jax.Array) and jax.numpy.issubdtype(value.dtype, np.number):
            yield np.asarray(value).tobytes()


class Workspace:
    """Modules are looked for beside the config, then in the working folder, then among packages."""

    def __init__(self, folder: Path, working_folder: Path) -> None:
        self.places = folder.resolve(), working_folder.resolve()
        self.digests: dict[str, str] = {}
        """By the text that names the code or file in a config."""
        self.notes: list[str] = []
        """What a reader of the results should know about the files."""
        self._modules: dict[str, tuple[types.ModuleType, str]] = {}
        self._set_aside: dict[str, types.ModuleType | None] = {}
        """The session's modules while this is active, and otherwise its own of the same names."""
        self._tables: dict[tuple, pd.DataFrame] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Lets the user's code import its neighbours, and keeps them from another config's namesakes."""
        places, wrote_bytecode = list(map(str, self.places)), sys.dont_write_bytecode
        sys.path[:0] = places
        sys.dont_write_bytecode = True  # It would hide an edit that is made within a second.
        self._swap_modules()
        try:
            yield
        finally:
            self._swap_modules()
            sys.dont_write_bytecode = wrote_bytecode
            for place in places:
                sys.path.remove(place)

    def _swap_modules(self) -> None:
        for name, waiting in self._set_aside.items():
            self._set_aside[name] = sys.modules.pop(name, None)
            if waiting is not None:
                sys.modules[name] = waiting

    def _sources(self, module: str) -> dict[str, Path]:
        """Its files, and those of all the user's own modules that it imports."""
        own = [*self.places, *(Path(entry) for entry in sys.path if not entry.startswith(_INSTALLED))]
        pending, found = _files_of(module, [*own, *map(Path, sys.path)]), dict[str, Path]()
        while pending:
            name, path = pending.popitem()
            if name not in found and name.partition(".")[0] not in ("jaxel", "__main__"):
                found[name] = path
                for other in _imported_by(name, path):
                    pending |= _files_of(other, own)
        return dict(sorted(found.items()))

    def _import(self, name: str) -> tuple[types.ModuleType, str]:
        sources = self._sources(name)
        # Whatever the session has imported under these names may be older than the files.
        for one in sources:
            if one not in self._set_aside and _files_of(one, self.places):
                self._set_aside[one] = sys.modules.pop(one, None)
        importlib.invalidate_caches()
        module = importlib.import_module(name)
        if not sources and name.partition(".")[0] != "jaxel":
            raise ImportError("it has no source file, so an edit could not be noticed; put it in a module")
        held = [table for one in sources if one in sys.modules for table in _tables_held(sys.modules[one])]
        return module, _digest([*(path.read_bytes() for path in sources.values()), *held])

    def load(self, reference: str) -> Any:
        """The function or method that `"module:name"` names."""
        module_name, _, name = reference.partition(":")
        if not all(part.isidentifier() for part in [*module_name.split("."), name]):
            raise ValueError(f"{reference!r} must have the form 'module:name'")
        if module_name not in self._modules:
            try:
                self._modules[module_name] = self._import(module_name)
            except (ImportError, SyntaxError) as error:
                raise ValueError(f"cannot import {reference!r}: {error}") from None
        module, self.digests[reference] = self._modules[module_name]
        if not hasattr(module, name):
            raise ValueError(f"module {module_name!r} has no {name!r}")
        if not callable(found := getattr(module, name)) and not isinstance(found, Method):
            raise ValueError(f"{reference!r} is not a function")
        return found

    def read(
        self, file: str, columns: Collection[str], only_those: bool, options: ReadOptions
    ) -> pd.DataFrame:
        if (request := (file, tuple(columns), only_those, options)) not in self._tables:
            path = self.places[0] / Path(file).expanduser()
            self._tables[request] = table = read_table(path, columns, only_those, options)
            if gone := rows_left_out(table):
                self.notes.append(f"{file}: {len(table)} rows used, {gone}.")
            with path.open("rb") as stream:
                self.digests[file] = hashlib.file_digest(stream, "sha256").hexdigest()
        return self._tables[request]
