"""Reading a config, and expanding its grid into cells."""

import copy
import dataclasses
import itertools
import math
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from jaxel.runtime.checks import suggestion
from jaxel.studies.settings import Table, Values, parse, refuse_unknown, within

MOST_CELLS = 10_000


class CellSettings(msgspec.Struct):
    """The top level of a config, with the grid's values for one cell filled in."""

    data: Table
    analysis: Annotated[list[Table], Meta(min_length=1)]
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    replications: Annotated[int, Meta(ge=1, le=10**12)] | None = None
    truth: Values | None = None
    title: str = ""


@dataclasses.dataclass(frozen=True)
class Config:
    name: str
    folder: Path
    text: str
    table: Table
    axes: dict[str, list[Any]]

    def cells(self) -> Iterator[tuple[dict[str, Any], CellSettings]]:
        """Each combination of the grid, with its settings. The last axis changes fastest."""
        for values in itertools.product(*self.axes.values()):
            point = dict(zip(self.axes, values, strict=True))
            table = copy.deepcopy(self.table)
            for axis, value in point.items():
                with within(f"grid axis {axis!r}"):
                    _assign(table, axis.split("."), value)
            if isinstance(count := table.get("replications"), float) and count.is_integer():
                table["replications"] = int(count)  # As in 1e6.
            yield point, parse(table, CellSettings)[0]


def _assign(table: Table, path: list[str], value: Any) -> None:
    """`analysis.level` sets every analysis, and `analysis.EL.level` the one named EL."""
    targets = [table]
    if path[0] == "analysis" and len(path) > 1 and isinstance(targets := table.get("analysis", []), list):
        names = [one.get("name") for one in targets]
        if len(path) > 2 and path[1] not in ("prior", "truth", "null"):
            if path[1] not in names:
                raise ValueError(f"no analysis is named {path[1]!r}: {suggestion(path[1], map(str, names))}")
            targets, path = [targets[names.index(path[1])]], path[1:]
        path = path[1:]
    for target in targets:
        for key in path[:-1]:
            target = target.setdefault(key, {}) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            raise ValueError("this is not a setting; write [data] once, and [[analysis]] for each analysis")
        target[path[-1]] = value


def _axes(grid: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(grid, dict):
        for key, inner in grid.items():
            yield from _axes(inner, (*path, key))
    elif not path or not isinstance(grid, list) or not grid:
        raise ValueError(f"{'.'.join(('grid', *path))} must be a list with at least one value, not {grid!r}")
    elif any(grid.count(value) > 1 for value in grid[: MOST_CELLS + 1]):
        raise ValueError(f"grid.{'.'.join(path)} lists a value twice")
    else:
        yield ".".join(path), grid


def read_config(path: Path) -> Config:
    with within(str(path)):
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
        refuse_unknown(table, [*CellSettings.__struct_fields__, "grid"])
        axes = dict(_axes(table.pop("grid", {})))
        if (count := math.prod(map(len, axes.values()))) > MOST_CELLS:
            raise ValueError(f"the grid has {count:,} cells, and the limit is {MOST_CELLS:,}")
        return Config(path.stem, path.parent, text, table, axes)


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
