"""`jaxel.load`: a study's stored results as data frames."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxel.studies.reporting.summary import list_draws, list_failures, summarise
from jaxel.studies.storage.folder import stored_shards
from jaxel.studies.storage.manifest import FILE, Manifest, read_manifest
from jaxel.studies.storage.shards import Shard
from jaxel.studies.storage.stored import StoredCell


class Results:
    """What a study has stored. Each frame is read when it is first asked for.

    Attributes:
        manifest: The config's text, the package versions and the device.
    """

    def __init__(self, manifest: Manifest, shards: Sequence[Sequence[Shard]]) -> None:
        self.manifest, self.cells = manifest, list(map(StoredCell, manifest.cells, shards))

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """As in `summary.csv`. For an unfinished run it covers the replications stored so far."""
        return summarise(self.cells)

    @functools.cached_property
    def failures(self) -> pd.DataFrame:
        """A row for each cell, analysis and reason, with the first replication to fail so."""
        return list_failures(self.cells)

    def _stacked(self, frames: Sequence[tuple[int, pd.DataFrame]]) -> pd.DataFrame:
        labelled = [
            pd.concat(
                [pd.DataFrame({"cell": number} | self.manifest.cells[number].grid, frame.index), frame],
                axis=1,
            )
            for number, frame in frames
            if len(frame)
        ]
        return pd.concat(labelled, ignore_index=True) if labelled else pd.DataFrame()

    @functools.cached_property
    def replications(self) -> pd.DataFrame:
        """The rows kept: `cell`, the grid's axes, `replication`, and then the columns of the shards."""
        return self._stacked([(number, cell.rows()) for number, cell in enumerate(self.cells)])

    @functools.cached_property
    def draws(self) -> pd.DataFrame:
        """Of each posterior of a table that was analysed once: a row for each draw of each parameter."""
        frames = []
        for number, analysis, names, draws in list_draws(self.cells):
            chain, draw, entry = np.indices(draws.shape).reshape(3, -1)
            places = {"analysis": analysis.name, "chain": chain, "draw": draw}
            frames.append(
                (number, pd.DataFrame(places | {"parameter": np.take(names, entry), "value": draws.ravel()}))
            )
        return self._stacked(frames)

    def __repr__(self) -> str:
        done, planned = (
            sum(cell.replications for cell in cells) for cells in (self.cells, self.manifest.cells)
        )
        return (
            f"{self.manifest.title}: {done:,} of {planned:,} replications in {len(self.cells):,} cells. "
            "See .summary, .replications, .failures and .draws"
        )


def load(folder: str | os.PathLike) -> Results:
    """Opens the results of a study, finished or not. Neither its config nor its code is needed.

    Args:
        folder: `OUT/<config name>`, or one of the folders in its `earlier`.
    """
    folder = Path(folder)
    if not (folder / FILE).is_file() or (manifest := read_manifest(folder)) is None:
        inside = sorted(path.parent for path in folder.glob(f"*/{FILE}"))
        if len(inside) == 1:
            return load(inside[0])
        hint = f"; choose one of {', '.join(map(str, inside))}" if inside else ""
        raise ValueError(f"{folder} does not hold a study's results{hint}")
    return Results(manifest, stored_shards(folder, manifest))
