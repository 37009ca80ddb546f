"""Reading a config, and expanding its grid into cells."""

import copy
import dataclasses
import itertools
import math
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import msgspec
from msgspec import Meta

from jaxel.runtime.checks import suggestion
from jaxel.studies.config.settings import Table, Truth, parse, refuse_unknown, within
from jaxel.studies.config.workspace import Workspace

MOST_CELLS = 10_000

_QUICK_REPLICATIONS = 1000
_CASE = "case"  # The axis whose values each change several settings at once.
_NAMING_KEYS = frozenset({"name", "distribution", "draw"})


class CellSettings(msgspec.Struct):
    """The top level of a config, with the grid's values for one cell filled in."""

    data: Table
    analysis: Annotated[list[Table], Meta(min_length=1)]
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    replications: Annotated[int, Meta(ge=1, le=10**12)] | None = None
    rows_kept: Annotated[int, Meta(ge=1, le=10**9)] = 1_000_000
    truth: Truth | None = None
    title: str = ""


@dataclasses.dataclass(frozen=True)
class Config:
    name: str
    folder: Path
    text: str
    table: Table
    axes: dict[str, list[Any]]

    def workspace(self) -> Workspace:
        texts = [leaf for leaf in jax.tree.leaves((self.table, self.axes)) if isinstance(leaf, str)]
        return Workspace(self.folder, Path.cwd(), texts)

    def cells(self) -> Iterator[tuple[dict[str, Any], CellSettings]]:
        """Each combination of the grid, with its settings. The last axis changes fastest."""
        for values in itertools.product(*self.axes.values()):
            point = dict(zip(self.axes, values, strict=True))
            table = copy.deepcopy(self.table)
            for axis, value in point.items():
                with within(f"grid axis {axis!r}"):
                    _apply(table, _without_name(value) if axis == _CASE else {axis: value})
            for key in "replications", "rows_kept":
                if isinstance(count := table.get(key), float) and count.is_integer():
                    table[key] = int(count)  # As in 1e6.
            yield {axis: _label(axis, value) for axis, value in point.items()}, parse(table, CellSettings)[0]


def _without_name(case: Any) -> Table:
    if not isinstance(case, dict) or not isinstance(case.get("name"), str):
        raise ValueError('each case is a table with a name, such as { name = "small", data.n = 10 }')
    return {key: value for key, value in case.items() if key != "name"}


def _label(axis: str, value: Any) -> Any:
    """How a grid value shows in tables."""
    if axis == _CASE:
        return value["name"]
    if isinstance(value, dict):
        return ", ".join(
            str(inner) if key in _NAMING_KEYS else f"{key} = {_label(key, inner)}"
            for key, inner in value.items()
        )
    is_plain = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def _settings(table: Table, path: tuple[str, ...] = ()) -> Iterator[tuple[list[str], Any]]:
    """Each setting with its path. A table that names a distribution or method is one value."""
    for key, value in table.items():
        inner = (*path, *key.split("."))
        is_value = not isinstance(value, dict) or (len(inner) > 1 and not _NAMING_KEYS.isdisjoint(value))
        yield from [(list(inner), value)] if is_value else _settings(value, inner)


def _apply(table: Table, changes: Table) -> None:
    for path, value in _settings(changes):
        _assign(table, path, value)


def _assign(table: Table, path: list[str], value: Any) -> None:
    """`analysis.level` sets every analysis, and `analysis.EL.level` the one named EL."""
    targets = [table]
    if path[0] == "analysis" and len(path) > 1 and isinstance(targets := table.get("analysis", []), list):
        names = [one.get("name") for one in targets if isinstance(one, dict)]
        if len(path) > 2 and path[1] in names:
            targets, path = [targets[names.index(path[1])]], path[1:]
        elif len(path) > 2 and path[1] not in ("prior", "truth", "null", "method"):
            raise ValueError(f"no analysis is named {path[1]!r}: {suggestion(path[1], map(str, names))}")
        path = path[1:]
    for target in targets:
        for key in path[:-1]:
            target = target.setdefault(key, {}) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            raise ValueError("this is not a setting; write [data] once, and [[analysis]] for each analysis")
        target[path[-1]] = copy.deepcopy(value)


def _axes(grid: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(grid, dict):
        for key, inner in grid.items():
            yield from _axes(inner, (*path, key))
    elif not path or not isinstance(grid, list) or not grid:
        raise ValueError(f"{'.'.join(('grid', *path))} must be a list with at least one value, not {grid!r}")
    elif path == ("analysis",):
        raise ValueError("an axis cannot replace the analyses; vary a setting, such as analysis.method")
    elif len(grid) <= MOST_CELLS and any(grid.count(value) > 1 for value in grid):
        raise ValueError(f"grid.{'.'.join(path)} lists a value twice")
    else:
        yield ".".join(path), grid


def null_point(config: Config, point: dict[str, Any], changes: Table) -> tuple:
    """The grid's values at the cell that is like `point` but for these changes."""
    moved = dict(point)
    for path, value in _settings(changes):
        if (axis := ".".join(path)) not in config.axes:
            raise ValueError(
                f"null_cell names {axis!r}, which is no grid axis: {suggestion(axis, config.axes)}"
            )
        moved[axis] = value if axis == _CASE else _label(axis, value)
        if moved[axis] not in [_label(axis, one) for one in config.axes[axis]]:
            raise ValueError(f"null_cell has {axis} = {value!r}, which is not in the grid")
    return tuple(moved.values())


def read_config(path: Path, quick: bool = False) -> Config:
    """With `quick`, the table `[quick]` overrides the rest, and the results get a folder of their own."""
    with within(str(path)):
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
        refuse_unknown(table, [*CellSettings.__struct_fields__, "grid", "quick"])
        axes, changes = dict(_axes(table.pop("grid", {}))), table.pop("quick", {})
        if quick:
            with within("[quick]"):
                if not isinstance(changes, dict):
                    raise ValueError("this must be a table of settings")
                if isinstance(count := table.get("replications"), int | float):
                    table["replications"] = min(count, _QUICK_REPLICATIONS)
                axes |= dict(_axes(changes.pop("grid", {})))
                _apply(table, changes)
        if (count := math.prod(map(len, axes.values()))) > MOST_CELLS:
            raise ValueError(f"the grid has {count:,} cells, and the limit is {MOST_CELLS:,}")
        return Config(path.stem + "-quick" * quick, path.parent, text, table, axes)


def find_configs(paths: list[Path]) -> list[Path]:
    """The files named, and the TOML files directly inside the folders named."""
    found: list[Path] = []
    for path in paths:
        with within(str(path)):
            files = sorted(path.glob("*.toml")) if path.is_dir() else [path]
            if not files or not path.exists():
                raise ValueError(
                    "the folder has no .toml files" if path.exists() else "no such file or folder"
                )
            for file in files:
                if file.stem in [other.stem for other in found]:
                    raise ValueError(
                        f"two configs are named {file.stem!r}, and would share one results folder"
                    )
                found.append(file)
    return found
