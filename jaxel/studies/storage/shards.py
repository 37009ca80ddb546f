"""Shards: Parquet files that each hold the tally of consecutive replications of one cell."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float

from jaxel.studies.storage.columns import FLAGS, Column
from jaxel.studies.storage.sums import Sums
from jaxel.studies.storage.tally import Failures, Tally, joined

FORMAT_VERSION = 1
PATTERN = "cell-*.parquet"

_NAME = re.compile(r"cell-(\w+)-(\d+)-(\d+)\.parquet")
_MOST_ROWS, _MOST_ENTRIES = 2**18, 2**22
_SECONDS = (2, 60)  # Between writes: a fiftieth of the time so far, within these bounds.


def write_atomically(path: Path, write: Callable[[BinaryIO], Any]) -> None:
    """A file that has its final name is whole, even after a power cut."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write {path}: {error.strerror or error}. What is stored is safe, and the same command "
            "resumes the run",
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda stream: stream.write(text.encode()))


class Shard(NamedTuple):
    cell: str
    first: int
    end: int
    path: Path

    def tally(self) -> Tally:
        """Without its rows or draws."""
        about = json.loads(pq.read_schema(self.path).metadata[b"jaxel"])
        sums, failures = map(Sums.from_json, about["sums"]), map(Failures._make, about["failures"])
        return Tally(about["first"], about["end"], list(sums), [], list(failures), {})

    def is_sound(self) -> bool:
        """A copy between machines may have been cut short."""
        try:
            return self.tally()[:2] == (self.first, self.end)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def read(self, labels: Sequence[str] | None = None) -> pa.Table:
        return pq.ParquetFile(self.path, page_checksum_verification=True).read(labels)


def find_shards(paths: Iterable[Path]) -> dict[str, list[Shard]]:
    """By the id of their cell."""
    found: dict[str, list[Shard]] = {}
    for path in paths:
        if match := _NAME.fullmatch(path.name):
            found.setdefault(match[1], []).append(Shard(match[1], int(match[2]), int(match[3]), path))
    return found


def tiling(shards: Iterable[Shard], replications: int) -> list[Shard]:
    """Shards that count no replication twice. Of two with one range, it takes the first."""
    chosen: list[Shard] = []
    for shard in sorted(shards, key=lambda shard: (shard.first, -shard.end)):
        if (not chosen or shard.first >= chosen[-1].end) and shard.end <= replications and shard.is_sound():
            chosen.append(shard)
    return chosen


def gaps(shards: Sequence[Shard], replications: int) -> list[range]:
    starts, ends = [0, *(shard.end for shard in shards)], [*(shard.first for shard in shards), replications]
    return list(filter(None, map(range, starts, ends)))


def _as_array(column: Column, values: Float[np.ndarray, " rows"]) -> Any:
    if column.quantity not in (*FLAGS, "status"):
        return values
    failed = np.isnan(values)
    kind = np.int8 if column.quantity == "status" else bool
    return pa.array(values.astype(kind), mask=failed if failed.any() else None)


def _write(folder: Path, cell: str, columns: Sequence[Column], tally: Tally) -> None:
    rows = np.hstack([np.empty((len(columns), 0)), *tally.rows])
    arrays = {"replication": tally.first + np.arange(rows.shape[1])}
    arrays |= {column.label: _as_array(column, values) for column, values in zip(columns, rows, strict=True)}
    arrays |= {f"{name}/draws": pa.array([draws.tolist()]) for name, draws in tally.draws.items()}
    about = {
        "format_version": FORMAT_VERSION,
        "first": tally.first,
        "end": tally.end,
        "sums": [sums.to_json() for sums in tally.sums],
        "failures": tally.failures,
    }
    table = pa.table(arrays, metadata={"jaxel": json.dumps(about)})
    options = {
        "use_dictionary": False,
        "compression": "none",  # Random numbers do not shrink.
        "column_encoding": {"replication": "DELTA_BINARY_PACKED"},
        "write_page_checksum": True,
        "write_statistics": False,
    }
    path = folder / f"cell-{cell}-{tally.first:012d}-{tally.end:012d}.parquet"
    write_atomically(path, lambda stream: pq.write_table(table, stream, **options))


class ShardWriter:
    """Gathers tallies, and writes them often enough that a kill loses little and memory stays level."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._began = folder, time.monotonic()
        self._written = self._began
        self._held: tuple[str, Sequence[Column], Tally] | None = None

    def add(self, cell: str, columns: Sequence[Column], tally: Tally, is_last: bool) -> None:
        if self._held and (self._held[0], self._held[2].end) != (cell, tally.first):
            self.close()
        held = joined([self._held[2], tally]) if self._held else tally
        self._held, now = (cell, columns, held), time.monotonic()
        is_full = held.rows and held.end - held.first >= min(_MOST_ROWS, _MOST_ENTRIES / len(columns))
        if (
            is_last
            or is_full
            or now - self._written > min(max((now - self._began) / 50, _SECONDS[0]), _SECONDS[1])
        ):
            self.close()

    def close(self) -> None:
        """Ends the shard in hand. More may be added afterwards."""
        held, self._held = self._held, None
        if held:
            _write(self._folder, *held)
        self._written = time.monotonic()
