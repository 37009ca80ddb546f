"""A study's measures, computed from its shards."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxel.studies.reporting.measures import (
    MEASURES,
    Rows,
    adjusted_power,
    by_subsampling,
    has_threshold,
    is_dominated,
)
from jaxel.studies.storage.columns import JOINT, UNMIXED, Column
from jaxel.studies.storage.manifest import AnalysisRecord
from jaxel.studies.storage.stored import StoredCell
from jaxel.studies.storage.tally import Failures

_UNBOUNDED = ("estimate", "error", "squared_error", "std_error", "lower", "upper", "length", "posterior_sd")


class _Figure(NamedTuple):
    value: float = math.nan
    mcse: float = math.nan
    dominated: bool = False


def _from_sums(cell: StoredCell, column: Column, measure: str) -> _Figure:
    of_sums, sums = MEASURES[measure].of_sums, cell.sums[column]
    assert of_sums is not None
    value, mcse = of_sums(sums)
    # The mean of a single posterior still has the sampler's Monte Carlo error.
    of_sampler = cell.sums.get(column._replace(quantity=f"{column.quantity}_mcse"))
    if sums.size == 1 and of_sampler and measure in ("estimate", "mean"):
        mcse = of_sampler.mean
    return _Figure(value, mcse, MEASURES[measure].quantity in _UNBOUNDED and is_dominated(sums))


def _figure(
    cells: Sequence[StoredCell],
    cell: StoredCell,
    analysis: AnalysisRecord,
    measure: str,
    sides: Sequence[Column],
) -> _Figure:
    """Of one column, or of the first of two less the second."""
    of_rows, columns = MEASURES[measure].of_rows, [cell.kept(side) for side in sides]
    statistic: Any = of_rows
    if analysis.null_cell is not None and of_rows is None:
        statistic = functools.partial(adjusted_power, alpha=(alpha := round(1 - analysis.level, 15)))
        if not set(sides) <= set((null := cells[analysis.null_cell]).sums):
            return _Figure()
        under_null = [null.kept(side) for side in sides]
        if not all(has_threshold(p_values, alpha) for p_values in under_null):
            return _Figure()
        columns += under_null

    def difference(*rows: Rows) -> float:
        return statistic(*rows[::2]) - statistic(*rows[1::2])

    return _Figure(*by_subsampling(statistic if len(sides) == 1 else difference, *columns))


def _measured(
    cells: Sequence[StoredCell], cell: StoredCell, analysis: AnalysisRecord, name: str, parameter: str
) -> Iterator[tuple[str, Column, _Figure]]:
    """`name` is the analysis's own, or that of its difference from another."""
    sides_of = {pair.column: pair[1:] for pair in cell.record.pairs}
    for measure in analysis.measures:
        quantity, of_sums, of_rows = MEASURES[measure]
        column = Column(name, parameter, quantity if name == analysis.name else f"{quantity}_difference")
        if column not in cell.sums:
            continue
        if not cell.sums[column].size:
            yield measure, column, _Figure()
        elif of_sums and (name == analysis.name or of_rows is None):
            yield measure, column, _from_sums(cell, column, measure)
        else:
            yield measure, column, _figure(cells, cell, analysis, measure, sides_of.get(column, [column]))


def summarise(cells: Sequence[StoredCell]) -> pd.DataFrame:
    """A row for each cell, analysis, parameter and measure. Values leave out the failed replications."""
    rows = []
    for cell in cells:
        owners = {one.name: one for one in cell.record.analyses}
        owners |= {pair.column.analysis: owners[pair.left.analysis] for pair in cell.record.pairs}
        for name, analysis in owners.items():
            for parameter in cell.parameters(name):
                for measure, column, figure in _measured(cells, cell, analysis, name, parameter):
                    rows.append(
                        cell.record.grid
                        | {"analysis": name, "parameter": parameter, "measure": measure}
                        | {"value": figure.value, "mcse": figure.mcse, "replications": cell.replications}
                        | {
                            "failures": cell.replications - cell.sums[column].size,
                            "dominated": figure.dominated,
                            UNMIXED: cell.unmixed(name),
                        }
                    )
    summary = pd.DataFrame(rows)
    if summary[UNMIXED].isna().all():  # The column is only for studies that sample.
        return summary.drop(columns=UNMIXED)
    return summary.assign(**{UNMIXED: summary[UNMIXED].fillna(0).astype(int)})


def list_failures(cells: Sequence[StoredCell]) -> pd.DataFrame:
    """A row for each cell, analysis and reason, with the first replication to fail so."""
    rows = [
        {"cell": number} | cell.record.grid | failures._asdict()
        for number, cell in enumerate(cells)
        for failures in cell.failures
    ]
    return pd.DataFrame(rows, columns=["cell", *cells[0].record.grid, *Failures._fields])


def list_draws(cells: Sequence[StoredCell]) -> Iterator[tuple[int, AnalysisRecord, list[str], np.ndarray]]:
    """Each stored posterior's cell, analysis, names and draws."""
    for number, cell in enumerate(cells):
        for analysis in cell.record.analyses:
            if (draws := cell.draws(analysis.name)) is not None:
                names = [name for name in cell.parameters(analysis.name) if name != JOINT]
                yield number, analysis, names, draws
