"""How long a study would take, from timing a little of it. Nothing is written."""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxel.studies.run import Study
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.workers import default_workers, local_devices
from jaxel.studies.storage.folder import stored_shards

_MOST_TIMED = 5
_UNTRACED_TIMED = 2


class Forecast(NamedTuple):
    cells: pd.DataFrame
    """The grid, with each cell's `replications`, those `stored`, and the `seconds` for the rest."""
    compiling: float
    """Seconds, on top of those."""


def _time(cell: Cell) -> tuple[float, float]:
    """The seconds to compile, and for a replication on one worker."""
    count, marks = (
        min(cell.chunk, _UNTRACED_TIMED) if cell.has_untraced_analyses else cell.chunk,
        [time.monotonic()],
    )
    # A table that is analysed once is mostly compiling, and is not worth a second run.
    for _ in range(1 if cell.source.is_fixed else 2):
        cell.run(0, count, local_devices()[0])
        marks.append(time.monotonic())
    runs = np.diff(marks)
    return max(runs[0] - runs[-1], 0), runs[-1] / count


def forecast(study: Study) -> Forecast:
    """A few cells are timed. Each of the others is scaled from the nearest of them."""
    left = dict.fromkeys(study.cells, 0)
    for cell, span in study.tasks(stored := stored_shards(study.folder, study.manifest, earlier_too=True)):
        left[cell] += len(span)
    pending, seconds, compiling = [cell for cell in study.cells if left[cell]], dict.fromkeys(left, 0.0), 0.0
    with study.active():
        places = np.linspace(0, len(pending) - 1, min(len(pending), _MOST_TIMED)).round().astype(int)
        times = {place: _time(pending[place]) for place in places}
        workers = study.options.workers or default_workers()
        for place, cell in enumerate(pending):
            nearest = min(
                places, key=lambda one: (pending[one].program is not cell.program, abs(one - place))
            )
            each = times[nearest][1] * cell.work / pending[nearest].work
            seconds[cell] = each * left[cell] / min(workers, -(-left[cell] // cell.chunk))
    if pending:
        first_uses = {pending[place].program: times[place][0] for place in reversed(places)}
        compiling = float(np.mean(list(first_uses.values()))) * len({cell.program for cell in pending})
    rows = [
        {"cell": number, **cell.point, "replications": cell.replications}
        | {"stored": sum(shard.end - shard.first for shard in shards), "seconds": seconds[cell]}
        for number, (cell, shards) in enumerate(zip(study.cells, stored, strict=True))
    ]
    return Forecast(pd.DataFrame(rows), compiling)
