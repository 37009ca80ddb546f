"""`jaxel.run`: from configs to folders of results."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxel.runtime.precision import float64_scope
from jaxel.studies.config.reading import Config, find_configs, read_config
from jaxel.studies.config.settings import in_cell, within
from jaxel.studies.reporting import export
from jaxel.studies.reporting.report import as_report
from jaxel.studies.reporting.results import Results, load
from jaxel.studies.running import workers
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.identity import describe_study, device_kind
from jaxel.studies.running.sharing import default_chunk, share_programs
from jaxel.studies.running.workers import Task
from jaxel.studies.storage.folder import EARLIER, SUMMARIES, claimed, sole_run, stored_shards
from jaxel.studies.storage.manifest import Manifest, listed, read_manifest
from jaxel.studies.storage.shards import Shard, ShardWriter, gaps, write_text

_LARGEST_CHUNK = 2**24
_MOST_WORKERS = 1024


@dataclasses.dataclass(frozen=True)
class Options:
    """How to run. Only `quick` changes the results."""

    quick: bool = False
    workers: int | None = None
    chunk: int | None = None
    shard: str | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        for name, most in ("workers", _MOST_WORKERS), ("chunk", _LARGEST_CHUNK):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, int) and 1 <= value <= most
            ):
                raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
        self.part(0, 0, 1)

    def part(self, number: int, replications: int, chunk: int) -> range:
        """This job's replications of the cell `number`. The parts rotate, so that small cells spread too."""
        if self.shard is None:
            return range(replications)
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", str(self.shard))
        if not match or not 0 <= int(match[1]) <= int(match[2]) > 0:
            raise ValueError(f"shard must be I/N with I from 1 to N, such as 3/10, not {self.shard!r}")
        place, count = (int(match[1]) + number) % int(match[2]), -(-replications // chunk)
        first, end = (count * edge // int(match[2]) * chunk for edge in (place, place + 1))
        return range(first, min(end, replications))


class Observer:
    """Is told how a run is going."""

    def waiting(self) -> None:
        """Another run is using the folder."""

    def recomputing(self, reason: str) -> None:
        logging.getLogger("jaxel").warning(reason)

    def starting(self, stored: int, total: int) -> None: ...

    def advance(self, replications: int) -> None: ...


class Finished(NamedTuple):
    results: Results | None
    """None for one part of a job array."""
    earlier_results: Path | None


@dataclasses.dataclass(frozen=True)
class Study:
    """A config that has been checked in full, and the folder for its results."""

    cells: list[Cell]
    manifest: Manifest
    folder: Path
    options: Options

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.cells[0].workspace.active(), float64_scope():
            yield

    def tasks(self, stored: Sequence[Sequence[Shard]]) -> list[Task]:
        tasks = []
        for number, (cell, shards) in enumerate(zip(self.cells, stored, strict=True)):
            part = self.options.part(number, cell.replications, cell.chunk)
            spans = (
                range(max(gap.start, part.start), min(gap.stop, part.stop)) for gap in gaps(shards, part.stop)
            )
            tasks += [Task(cell, span) for span in spans if span]
        return tasks

    def reason_to_recompute(self) -> str | None:
        """If there is work to do, and the folder has results that cannot be used for it."""
        if (old := read_manifest(self.folder)) is None:
            return None
        ids, old_shards = {cell.id for cell in self.manifest.cells}, stored_shards(self.folder, old)
        is_stale = any(
            shards and cell.id not in ids for cell, shards in zip(old.cells, old_shards, strict=True)
        )
        if not is_stale or not self.tasks(stored_shards(self.folder, self.manifest, earlier_too=True)):
            return None
        changes = listed(self.manifest.changes_since(old)) or "the code that the config names"
        return (
            f"Computing afresh, because of a change in {changes}. "
            f"The results stored until now will be kept in {self.folder / EARLIER}."
        )

    def _compute(self, tasks: Sequence[Task], advance: Callable[[int], None]) -> None:
        if self.options.scheduler and tasks:
            tallies = workers.on_cluster(tasks, self.options.scheduler)
        else:
            tallies = workers.on_this_machine(tasks, self.options.workers or workers.default_workers())
        ids = {cell: record.id for cell, record in zip(self.cells, self.manifest.cells, strict=True)}
        ends, writer = {(cell, span.stop) for cell, span in tasks}, ShardWriter(self.folder)
        with contextlib.closing(writer), contextlib.closing(tallies):
            for cell, tally in tallies:
                writer.add(ids[cell], cell.columns, tally, is_last=(cell, tally.end) in ends)
                advance(tally.end - tally.first)

    def _summarise(self) -> Results:
        # Claimed again, since a job with another config may have come by meanwhile.
        with claimed(self.folder, self.manifest) as (stored, _):
            if self.tasks(stored):
                raise OSError(
                    f"shards vanished from {self.folder} during the run; run the same command again"
                )
            summary = (results := Results(self.manifest, stored)).summary
            as_csv, as_markdown, as_latex, report = (self.folder / name for name in SUMMARIES)
            write_text(as_csv, export.as_csv(summary))
            write_text(as_markdown, export.as_markdown(summary))
            write_text(as_latex, export.as_latex(summary, self.manifest.title))
            write_text(report, as_report(results))
        return results

    def run(self, progress: Observer | None = None) -> Finished:
        progress, is_whole = progress or Observer(), self.options.shard is None
        with sole_run(self.folder, progress.waiting) if is_whole else contextlib.nullcontext(), self.active():
            if reason := self.reason_to_recompute():
                progress.recomputing(reason)
            with claimed(self.folder, self.manifest) as (stored, earlier):
                tasks = self.tasks(stored)
            total, left = (
                sum(len(task.span) for task in one) for one in (self.tasks([[]] * len(stored)), tasks)
            )
            progress.starting(total - left, total)
            self._compute(tasks, progress.advance)
            return Finished(self._summarise() if is_whole else None, earlier)


def _plan(config: Config, folder: Path, options: Options) -> Study:
    workspace, cells, stored = config.workspace(), [], read_manifest(folder)
    # The chunk's shape can change the last digits, so a resumed run keeps it.
    resumed = (
        stored.cells if stored and stored.config == config.text and stored.device == device_kind() else []
    )
    with workspace.active(), float64_scope():
        for number, (point, settings) in enumerate(config.cells()):
            with in_cell(point):
                cells.append(cell := Cell(point, settings, workspace))
                cell.chunk = options.chunk or (resumed[number].chunk if resumed else default_chunk(cell))
                cell.chunk = min(cell.chunk, cell.replications)
        share_programs(cells)
        return Study(cells, describe_study(config, cells), folder, options)


def plan(paths: Sequence[Path], out: Path, options: Options | None = None) -> list[Study]:
    """Reads and checks every cell of every config, so that no fault waits behind hours of work."""
    options, studies = options or Options(), []
    for path in find_configs(list(paths)):
        config = read_config(path, options.quick)
        with within(str(path)):
            studies.append(_plan(config, out / config.name, options))
    return studies


def run(
    config: str | os.PathLike,
    out: str | os.PathLike = "results",
    *,
    quick: bool = False,
    workers: int | None = None,
    chunk: int | None = None,
    shard: str | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Runs a TOML config, as `jaxel run` does, and returns its summary. What is stored is not run again.

    Args:
        config: A file, or a folder of them. Their summaries are then stacked, with a column `study`.
        out: Results go to `out/<config name>/`.
        quick: Applies the config's `[quick]` table, and runs at most 1000 replications unless that says more.
        workers: Threads or processes. By default one for each core, or two for each GPU.
        chunk: Replications that a worker takes at once.
        shard: Such as `"3/10"`, to run the third of ten parts. The summary is then of all that is stored.
        scheduler: The address of a Dask scheduler, whose workers do the computing.

    Raises:
        ValueError: For a misspelt key or a bad value, before any work starts.
    """
    summaries = {}
    for study in plan([Path(config)], Path(out), Options(quick, workers, chunk, shard, scheduler)):
        summaries[study.manifest.name] = (study.run().results or load(study.folder)).summary
    if not Path(config).is_dir():
        return summaries.popitem()[1]
    return pd.concat(summaries, names=["study"]).reset_index("study").reset_index(drop=True)
