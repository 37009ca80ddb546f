"""`manifest.json`: all that is needed to read a study's shards, without its config or its code."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from jaxel.studies.storage.columns import Column, Pair
from jaxel.studies.storage.shards import FORMAT_VERSION, write_text

FILE = "manifest.json"

_MOST_LISTED = 6


class AnalysisRecord(msgspec.Struct):
    name: str
    measures: list[str]
    level: float
    null_cell: int | None


class CellRecord(msgspec.Struct):
    id: str
    """A digest of all that decides the cell's results. Its shards are named by it."""
    grid: dict[str, Any]
    seed: int
    replications: int
    chunk: int
    analyses: list[AnalysisRecord]
    columns: list[Column]
    pairs: list[Pair]


class Manifest(msgspec.Struct):
    format_version: int
    name: str
    title: str
    started: str
    config: str
    versions: dict[str, str]
    device: str
    digests: dict[str, str]
    """Of the user's code, the values that it holds, and files."""
    cells: list[CellRecord]
    notes: list[str] = []

    @property
    def axes(self) -> list[str]:
        return list(self.cells[0].grid)

    def has_the_results_of(self, other: "Manifest") -> bool:
        mine, theirs = (
            [msgspec.structs.replace(cell, chunk=0) for cell in one.cells] for one in (self, other)
        )
        return mine == theirs

    def changes_since(self, old: "Manifest") -> list[str]:
        """What may have made the old results unusable."""
        versions = [name for name in differences(old.versions, self.versions) if name != "python"]
        config = ["the config"] * (self.config != old.config)
        return [*config, *versions, *differences(old.digests, self.digests)]

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, msgspec.json.format(msgspec.json.encode(self)).decode())


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names that both have, with different values."""
    return [name for name in new if old.get(name, new[name]) != new[name]]


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED} more" * (
        len(names) > _MOST_LISTED
    )


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder is empty or absent. A folder that is not a study's is refused."""
    if not (path := folder / FILE).is_file():
        if folder.is_file() or any(not entry.name.startswith(".") for entry in folder.glob("*")):
            if path.is_file():  # Another run has just begun it.
                return read_manifest(folder)
            raise ValueError(f"{folder} exists and does not hold a study's results")
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            return msgspec.convert(fields, Manifest)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a study's manifest ({error})") from None
    raise ValueError(f"{folder} has format version {version}, which needs a newer release of jaxel")
