"""A study's folder, which other runs may be using and which may hold the results of another config."""

import contextlib
import datetime
import errno
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from jaxel.studies.storage.manifest import FILE, Manifest, read_manifest
from jaxel.studies.storage.shards import PATTERN, Shard, find_shards, tiling, write_atomically

SUMMARIES = ("summary.csv", "summary.md", "summary.tex", "report.html")
EARLIER = "earlier"

_ABANDONED_AFTER = 3600  # Seconds. A younger partial file may be another run's.


def stored_shards(folder: Path, manifest: Manifest, earlier_too: bool = False) -> list[list[Shard]]:
    """For each cell, in order."""
    patterns = [PATTERN, f"{EARLIER}/[0-9]*/{PATTERN}"] if earlier_too else [PATTERN]
    found = find_shards(path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [tiling(found.get(cell.id, []), cell.replications) for cell in manifest.cells]


def _duplicate(source: Path, target: Path) -> None:
    """Files are replaced, never changed, so a second name for one is as good as a copy."""
    try:
        os.link(source, target)
    except OSError:
        with source.open("rb") as original:
            write_atomically(target, lambda stream: shutil.copyfileobj(original, stream))


def _archive(folder: Path, files: list[Path]) -> Path:
    """A copy that `jaxel.load` opens by itself. It has its name only once it is whole."""
    (earlier := folder / EARLIER).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=earlier) as scratch:
        (copy := Path(scratch, "copy")).mkdir()
        for path in files:
            _duplicate(path, copy / path.name)
        return copy.rename(earlier / f"{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S.%f}")


def _has_locks(folder: Path) -> bool:
    with contextlib.suppress(ImportError), (folder / "probe").open("a+") as probe:
        import fcntl  # Windows has other locks.

        try:
            fcntl.flock(probe, fcntl.LOCK_SH)
        except OSError as error:
            return error.errno != errno.ENOSYS
    return True


def _lock(folder: Path, name: str) -> filelock.BaseFileLock:
    (locks := folder / ".locks").mkdir(parents=True, exist_ok=True)
    if _has_locks(locks):
        return filelock.FileLock(locks / name)
    # Here a file's existence is the lock. True locks leave their files behind, so it needs another name.
    return filelock.SoftFileLock(locks / f"{name}.held")


@contextlib.contextmanager
def sole_run(folder: Path, on_waiting: Callable[[], None]) -> Iterator[None]:
    """A second run waits for the first, and then finds its work done."""
    lock = _lock(folder, "run")
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        on_waiting()
        held = lock.acquire()
    with held:
        yield


@contextlib.contextmanager
def claimed(folder: Path, manifest: Manifest) -> Iterator[tuple[list[list[Shard]], Path | None]]:
    """Leaves only this manifest's results at the top of the folder, and keeps other claims out meanwhile.

    Gives each cell's shards, and the place of the results that were there if they were different.
    """
    with _lock(folder, "claim"):
        old, archive, present = read_manifest(folder), None, list(folder.glob(PATTERN))
        wanted = [
            shard.path for shards in stored_shards(folder, manifest, earlier_too=True) for shard in shards
        ]
        unused = set(present) - set(wanted)
        is_same = old is not None and old.has_the_results_of(manifest)
        summaries = [folder / name for name in SUMMARIES if (folder / name).exists()]
        if old and (unused or (summaries and not is_same)):
            archive = _archive(folder, [folder / FILE, *summaries, *present])
        for path in [*unused, *([] if is_same else summaries)]:
            path.unlink()
        if old and is_same:
            manifest.started = old.started
        if manifest != old:
            manifest.write(folder)
        for path in wanted:
            if path.parent != folder:
                _duplicate(path, folder / path.name)
        for path in folder.glob(".*.partial"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                    path.unlink()
        yield stored_shards(folder, manifest), archive
