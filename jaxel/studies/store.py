"""A study's folder: the manifest, and Parquet shards written as the run goes."""

import datetime
import json
import os
import platform
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float

import jaxel
from jaxel.runtime.cores import default_platform
from jaxel.studies.analyses.base import Column
from jaxel.studies.cell import Cell
from jaxel.studies.config import Config
from jaxel.studies.measures import Moments

FORMAT_VERSION = 1
ROWS_KEPT = 1_000_000

_MANIFEST = "manifest.json"
_ROWS_IN_A_SHARD = 2**18
_SECONDS_IN_A_SHARD = 10
_PACKAGES = ("jax", "jaxlib", "numpy", "numpyro", "blackjax")


def write_atomically(path: Path, write: Callable[[Path], Any]) -> None:
    """A file that has its final name is whole."""
    partial = path.with_name(f"{path.name}.partial")
    write(partial)
    os.replace(partial, path)


def check_folder(folder: Path) -> None:
    if folder.exists() and not (folder / _MANIFEST).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists and does not hold a study's results; choose another output folder")


def start_folder(folder: Path, config: Config, cells: Sequence[Cell]) -> tuple[dict[str, Any], Path | None]:
    """Writes the manifest, and returns it with the place that any earlier results were moved to."""
    now, moved = datetime.datetime.now(datetime.UTC), None
    if (folder / _MANIFEST).is_file():
        (earlier := folder.parent / ".earlier").mkdir(exist_ok=True)
        moved = folder.rename(
            Path(tempfile.mkdtemp(prefix=f"{now:%Y%m%d-%H%M%S}-", dir=earlier), folder.name)
        )
    folder.mkdir(parents=True, exist_ok=True)
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": config.name,
        "started": now.isoformat(timespec="seconds"),
        "config": config.text,
        "versions": {"jaxel": jaxel.__version__, "python": platform.python_version()}
        | {package: metadata.version(package) for package in _PACKAGES},
        "device": jax.devices(default_platform())[0].device_kind,
        "cells": [
            {
                "grid": cell.point,
                "seed": cell.seed,
                "replications": cell.replications,
                "measures": {analysis.name: analysis.measures for analysis in cell.analyses},
                "columns": {column.label: column._asdict() for column in cell.columns},
            }
            for cell in cells
        ],
    }
    text = json.dumps(manifest, indent=2, default=str)
    write_atomically(folder / _MANIFEST, lambda path: path.write_text(text, encoding="utf-8"))
    return manifest, moved


def chunk_moments(table: Float[np.ndarray, "columns replications"]) -> list[Moments]:
    return [Moments.of(values[~np.isnan(values)]) for values in table]


class ShardWriter:
    """Takes a cell's chunks in order. A shard has the moments of all its replications, and the rows of
    those among the cell's first million."""

    def __init__(self, folder: Path, number: int, cell: Cell) -> None:
        self._folder, self._number, self._cell = folder, number, cell
        self._begin(0)

    def _begin(self, first: int) -> None:
        self._first = self._end = first
        self._began = time.monotonic()
        self._tables = [np.empty((len(self._cell.columns), 0))]
        self._moments = [Moments()] * len(self._cell.columns)

    def add(self, table: Float[np.ndarray, "columns replications"], moments: list[Moments]) -> None:
        if self._end < ROWS_KEPT:
            self._tables.append(table[:, : ROWS_KEPT - self._end])
        self._moments = list(map(Moments.merge, self._moments, moments))
        self._end += table.shape[1]
        full = self._first < ROWS_KEPT and self._end - self._first >= _ROWS_IN_A_SHARD
        if (
            full
            or self._end == self._cell.replications
            or time.monotonic() - self._began > _SECONDS_IN_A_SHARD
        ):
            self._write()

    def _write(self) -> None:
        rows, labels = np.hstack(self._tables), [column.label for column in self._cell.columns]
        count = rows.shape[1]
        arrays = {
            "cell": np.full(count, self._number, np.int32),
            "replication": self._first + np.arange(count),
        }
        for column, values in zip(self._cell.columns, rows, strict=True):
            if column.quantity in ("covered", "rejected", "status"):
                failed = np.isnan(values)
                kind = np.int8 if column.quantity == "status" else bool
                values = pa.array(values.astype(kind), mask=failed if failed.any() else None)
            arrays[column.label] = values
        about = {
            "format_version": FORMAT_VERSION,
            "cell": self._number,
            "first": self._first,
            "end": self._end,
            "chunk": self._cell.chunk,
            "moments": dict(zip(labels, self._moments, strict=True)),
        }
        table = pa.table(arrays, metadata={"jaxel": json.dumps(about)})
        options = {
            "use_dictionary": False,
            "column_encoding": dict.fromkeys(["cell", "replication"], "DELTA_BINARY_PACKED"),
        }
        path = self._folder / f"cell-{self._number:04d}-from-{self._first:012d}.parquet"
        write_atomically(path, lambda path: pq.write_table(table, path, **options))
        self._begin(self._end)


class StoredCell:
    """What the shards say about one cell."""

    def __init__(self, folder: Path, number: int) -> None:
        self._paths = sorted(folder.glob(f"cell-{number:04d}-*.parquet"))
        self._moments: dict[str, Moments] = defaultdict(Moments)
        self.replications = 0
        for path in self._paths:
            about = json.loads(pq.read_schema(path).metadata[b"jaxel"])
            self.replications += about["end"] - about["first"]
            for label, moments in about["moments"].items():
                self._moments[label] = self._moments[label].merge(Moments(*moments))

    def moments(self, column: Column) -> Moments:
        return self._moments[column.label]

    def kept(self, column: Column) -> Float[np.ndarray, " kept"]:
        values = np.concatenate(
            [pq.ParquetFile(path).read([column.label])[0].to_numpy() for path in self._paths]
        )
        return values[~np.isnan(values)]


def write_draws(folder: Path, stem: str, posterior: Any) -> None:
    chains, draws, _ = posterior.draws.shape
    places = {".chain": np.repeat(np.arange(chains), draws), ".draw": np.tile(np.arange(draws), chains)}
    table = pa.table(
        places | dict(zip(posterior.names, posterior.draws.reshape(chains * draws, -1).T, strict=True))
    )
    (folder / "draws").mkdir(exist_ok=True)
    write_atomically(folder / "draws" / f"{stem}.parquet", lambda path: pq.write_table(table, path))
