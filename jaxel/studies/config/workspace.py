"""The user's code and files that a config names, each with digests that change when it does."""

import ast
import collections
import contextlib
import importlib
import importlib.util
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxel.dual.methods import Method
from jaxel.studies.config.digests import ValueDigests, digest_of_files
from jaxel.tables import ReadOptions, read_table, rows_left_out

PACKAGES = ("jax", "jaxlib", "numpy", "scipy", "numpyro", "blackjax")
"""Those whose versions decide a study's results. They are never the user's own, wherever they lie."""

_REFERENCE = re.compile(r"([^\W\d]\w*(?:\.[^\W\d]\w*)*):([^\W\d]\w*)")
_FIND_BY_TEXT = ("globals", "locals", "vars", "getattr", "attrgetter", "eval", "exec", "__dict__")


def _own_folders_on_the_path() -> list[Path]:
    """Those that hold neither Python's library nor installed packages."""
    folders = (one for one in map(Path, sys.path) if not one.is_relative_to(sysconfig.get_path("stdlib")))
    return [folder for folder in folders if not any(folder.glob("*.dist-info"))]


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


def _imported_by(name: str, path: Path) -> Iterator[tuple[str, bool]]:
    """Each name that it imports, and whether a function does so only when it is called."""
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    nodes = list(ast.walk(ast.parse(path.read_bytes(), path)))
    # A script's `main` is no part of a study, and what it imports may start work of its own.
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name != "main"]
    deferred = {inner for function in functions for inner in ast.walk(function)}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in deferred) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{base}.{alias.name}", node in deferred) for alias in node.names)


def _never_read(paths: Iterable[Path]) -> set[str]:
    """Names that these sources bind and nothing can use, such as a note of the time."""
    text = "\n".join(path.read_text("utf-8", "replace") for path in paths)
    words = collections.Counter(re.findall(r"\w+", text))
    return set() if any(map(words.get, _FIND_BY_TEXT)) else {word for word in words if words[word] == 1}


class Workspace:
    """Modules are looked for beside the config, then in the working folder, then among packages.

    All those named in `texts` are imported afresh before any of their functions is called, so that their
    digests are of the values that importing leaves, and not of a cache that fills while they run.
    """

    def __init__(self, folder: Path, working_folder: Path, texts: Sequence[str]) -> None:
        self.places = folder.resolve(), working_folder.resolve()
        self.references = [text for text in dict.fromkeys(texts) if _REFERENCE.fullmatch(text)]
        self.digests: dict[str, dict[str, str]] = {}
        """For the text that names code or a file in a config, those of each thing that it depends on."""
        self.notes: list[str] = []
        """What a reader of the results should know about the files."""
        self._own = [*self.places, *_own_folders_on_the_path()]
        self._modules: dict[str, types.ModuleType | Exception] = {}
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

    def _is_own(self, name: str) -> bool:
        is_library = name.partition(".")[0] in ("jaxel", "__main__", *PACKAGES)
        return not is_library and name in _files_of(name, self._own)

    def _sources(self, module: str) -> tuple[dict[str, Path], set[str]]:
        """Its files and those of the user's modules that it imports, and which of those come only later."""
        roots = [*self._own, *map(Path, sys.path)]
        pending = {} if module.partition(".")[0] == "jaxel" else _files_of(module, roots)
        found, deferred = dict[str, Path](), set[str]()
        while pending:
            name, path = pending.popitem()
            found[name] = path
            for other, is_deferred in _imported_by(name, path):
                files = {one: file for one, file in _files_of(other, self._own).items() if self._is_own(one)}
                pending |= {one: files[one] for one in files if one not in found}
                deferred.update(files if is_deferred else ())
        return found, deferred

    def _import(self, name: str) -> tuple[types.ModuleType, dict[str, Path]]:
        sources, deferred = self._sources(name)
        # Whatever the session has imported under these names may be older than the files.
        for one in filter(self._is_own, sources):
            while one:  # A package has its modules as attributes, even if it has no source.
                if one not in self._set_aside:
                    self._set_aside[one] = sys.modules.pop(one, None)
                one = one.rpartition(".")[0]
        importlib.invalidate_caches()
        before, module = set(sys.modules), importlib.import_module(name)
        if not sources and name.partition(".")[0] != "jaxel":
            raise ImportError("it has no source file, so an edit could not be noticed; put it in a module")
        for one in sorted(deferred):
            with contextlib.suppress(Exception):  # It will fail again if it is ever needed.
                importlib.import_module(one)
        self._own = [*self.places, *_own_folders_on_the_path()]  # It may have added some.
        for one in filter(self._is_own, set(sys.modules) - before - set(sources)):  # As by `importlib`.
            sources |= _files_of(one, self._own)
            self._set_aside.setdefault(one, None)
        return module, dict(sorted(sources.items()))

    def _import_all(self) -> None:
        sources = {}
        for name in dict.fromkeys(reference.partition(":")[0] for reference in self.references):
            try:
                self._modules[name], sources[name] = self._import(name)
            except Exception as error:  # It is the config's fault only if this text is used as a reference.
                self._modules[name] = error
        every = {one: path for files in sources.values() for one, path in files.items()}
        values = ValueDigests(every, [self.places[0], *(path.parent for path in every.values())])
        for name, files in sources.items():
            digests, unread = {}, _never_read(files.values())
            for one, path in files.items():
                digests[f"the code of {one}"] = digest_of_files([path])
                for key, value in list(vars(sys.modules[one]).items()) if one in sys.modules else ():
                    if not re.fullmatch("__.*__", key) and key not in unread:
                        digests[f"{one}.{key}"] = values.of(value)
            for reference in self.references:
                if reference.startswith(f"{name}:"):
                    key = reference.partition(":")[2]
                    named = values.of(getattr(self._modules[name], key, None))
                    self.digests[reference] = digests | {f"{name}.{key}": named}

    def load(self, reference: str) -> Any:
        """The function or method that `"module:name"` names."""
        if not (match := _REFERENCE.fullmatch(reference)):
            raise ValueError(f"{reference!r} must have the form 'module:name'")
        if not self._modules:
            self._import_all()
        module, name = self._modules[match[1]], match[2]
        if isinstance(module, ImportError | SyntaxError):
            raise ValueError(f"cannot import {reference!r}: {module}") from None
        if isinstance(module, Exception):
            raise module
        if not hasattr(module, name):
            raise ValueError(f"module {match[1]!r} has no {name!r}")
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
            self.digests[file] = {file: digest_of_files([path])}
        return self._tables[request]
