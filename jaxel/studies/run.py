"""`jaxel.run`: from configs to folders of results."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxel.runtime.cores import in_threads
from jaxel.runtime.precision import float64_scope
from jaxel.studies import store
from jaxel.studies.analyses.model import PosteriorAnalysis
from jaxel.studies.cell import Cell
from jaxel.studies.config import Config, find_configs, read_config
from jaxel.studies.measures import Moments
from jaxel.studies.report import write_report
from jaxel.studies.settings import within
from jaxel.studies.summary import summarise, write_csv


class Finished(NamedTuple):
    summary: pd.DataFrame
    earlier_results: Path | None


@dataclasses.dataclass(frozen=True)
class Study:
    """A config that has been checked in full, and the folder for its results."""

    config: Config
    cells: list[Cell]
    folder: Path

    @property
    def title(self) -> str:
        return self.config.table.get("title") or self.config.name

    @property
    def replications(self) -> int:
        return sum(cell.replications for cell in self.cells)

    def run(self, on_progress: Callable[[int], None] = lambda replications: None) -> Finished:
        manifest, earlier = store.start_folder(self.folder, self.config, self.cells)
        with float64_scope():
            for number, cell in enumerate(self.cells):
                self._run_cell(number, cell, on_progress)
        summary = summarise(self.folder, manifest)
        write_csv(summary, self.folder / "summary.csv")
        write_report(self.folder / "report.html", self.title, summary, manifest, self.cells)
        return Finished(summary, earlier)

    def _run_cell(self, number: int, cell: Cell, on_progress: Callable[[int], None]) -> None:
        def run_chunk(first: int) -> tuple[np.ndarray, list[Moments]]:
            table = cell.run_chunk(first)
            return table, store.chunk_moments(table)

        cell.prepare()
        writer, starts = store.ShardWriter(self.folder, number, cell), range(0, cell.replications, cell.chunk)
        for table, moments in in_threads(run_chunk, starts, cell.runs_alone):
            writer.add(table, moments)
            on_progress(table.shape[1])
        cell.release()
        for position, analysis in enumerate(cell.analyses):
            if isinstance(analysis, PosteriorAnalysis) and analysis.posterior:
                store.write_draws(self.folder, f"cell-{number:04d}-analysis-{position}", analysis.posterior)


def plan(paths: Sequence[Path], out: Path) -> list[Study]:
    """Reads and checks every cell of every config, so that no fault waits behind hours of work."""
    studies = []
    for path in find_configs(list(paths)):
        config = read_config(path)
        with within(str(path)), float64_scope():
            store.check_folder(out / config.name)
            cells = [Cell(point, settings, config.folder) for point, settings in config.cells()]
        studies.append(Study(config, cells, out / config.name))
    return studies


def run(config: str | os.PathLike, out: str | os.PathLike = "results") -> pd.DataFrame:
    """Runs a TOML config, as `jaxel run` does, and returns its summary.

    Results go to `out/<config name>/`; any that are there already move to `out/.earlier/`. For a folder
    of configs the summaries are stacked, with their names in the column `study`.

    Raises:
        ValueError: For a misspelt key or a bad value, before any work starts.
    """
    summaries = {study.config.name: study.run().summary for study in plan([Path(config)], Path(out))}
    if not Path(config).is_dir():
        return summaries.popitem()[1]
    return pd.concat(summaries, names=["study"]).reset_index("study").reset_index(drop=True)
