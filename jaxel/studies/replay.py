"""`jaxel.replay`: one replication of a study, by itself."""

import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxel.runtime.precision import float64_scope
from jaxel.studies.config.reading import read_config
from jaxel.studies.config.settings import within
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.sharing import share_programs
from jaxel.studies.running.workers import local_devices
from jaxel.studies.storage.tally import Failures


class Replayed(NamedTuple):
    point: dict[str, Any]
    """The cell's place in the grid."""
    data: Any
    values: pd.DataFrame
    """A row for each `analysis`, `parameter` and `quantity`, with its `value`."""
    failures: list[Failures]


def replay(
    config: str | os.PathLike, replication: int, cell: int = 0, *, quick: bool = False, strict: bool = False
) -> Replayed:
    """Runs one replication again, and returns its data with each analysis's numbers. Nothing is written.

    Args:
        config: A TOML file.
        replication: Its index, from 0.
        cell: Its cell's number, from 0, as `--dry-run` and the list of failures give it.
        quick: As for `jaxel.run`.
        strict: Lets an exception in untraced code through, for a debugger, in place of listing it.
    """
    found = read_config(Path(config), quick)
    workspace = found.workspace()
    with workspace.active(), float64_scope():
        with within(str(config)):
            if cell < 0 or not (chosen := next(itertools.islice(found.cells(), cell, None), None)):
                raise ValueError(
                    f"there is no cell {cell}; they run from 0 to {len(list(found.cells())) - 1}"
                )
            built = Cell(*chosen, workspace)
            if not 0 <= replication < built.replications:
                raise ValueError(
                    f"there is no replication {replication}; they run from 0 to {built.replications - 1}"
                )
            share_programs([built])
        tally = built.run(replication, replication + 1, local_devices()[0], strict)
        rows = [
            (*column, sums.mean if sums.size else float("nan"))
            for column, sums in zip(built.columns, tally.sums, strict=True)
            if column.quantity != "status"
        ]
        values = pd.DataFrame(rows, columns=["analysis", "parameter", "quantity", "value"])
        return Replayed(built.point, built.draw(replication), values, tally.failures)
