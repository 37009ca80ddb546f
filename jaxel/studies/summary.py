"""A study's summary: built from its shards, saved as CSV, and laid out for reading."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxel.studies.analyses.base import Column
from jaxel.studies.measures import MEASURES
from jaxel.studies.store import StoredCell, write_atomically


def _axis_value(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else str(value)


def summarise(folder: Path, manifest: dict[str, Any]) -> pd.DataFrame:
    """A row for each cell, analysis, parameter and measure. Values leave out the failed replications."""
    rows = []
    for number, cell in enumerate(manifest["cells"]):
        stored, columns = (
            StoredCell(folder, number),
            [Column(**fields) for fields in cell["columns"].values()],
        )
        point = {axis: _axis_value(value) for axis, value in cell["grid"].items()}
        for analysis, measures in cell["measures"].items():
            for parameter in dict.fromkeys(
                column.parameter for column in columns if column.analysis == analysis
            ):
                for measure in measures:
                    if (column := Column(analysis, parameter, MEASURES[measure].quantity)) in columns:
                        labels = {"analysis": analysis, "parameter": parameter, "measure": measure}
                        rows.append(point | labels | _figures(stored, column, measure))
    return pd.DataFrame(rows)


def _figures(stored: StoredCell, column: Column, measure: str) -> dict[str, Any]:
    moments, value, mcse = stored.moments(column), math.nan, math.nan
    if moments.size:
        value, mcse = MEASURES[measure].summarise(moments, functools.partial(stored.kept, column))
    # The mean of a single posterior still has the sampler's Monte Carlo error.
    sampler_error = stored.moments(column._replace(quantity=f"{column.quantity}_mcse"))
    if moments.size == 1 == sampler_error.size and measure in ("estimate", "mean"):
        mcse = sampler_error.mean
    failures = stored.replications - int(moments.size)
    return {"value": value, "mcse": mcse, "replications": stored.replications, "failures": failures}


def write_csv(summary: pd.DataFrame, path: Path) -> None:
    def as_text(cell: Any) -> Any:
        """A spreadsheet would run a cell that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@") else cell

    write_atomically(path, lambda path: summary.map(as_text).to_csv(path, index=False))


def _with_error(value: float, mcse: float) -> str:
    """As many decimals as show two digits of the error."""
    if math.isnan(value):
        return "failed"
    if not 0 < mcse < math.inf:
        return f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e9 else f"{value:#.4g}".rstrip(".")
    decimals = 1 - math.floor(math.log10(mcse))
    if not -5 <= decimals <= 8:
        return f"{value:.4g} ({mcse:.2g})"
    return f"{value:.{max(decimals, 0)}f} ({mcse:.{max(decimals, 0)}f})"


def readable(summary: pd.DataFrame, axes: Sequence[str]) -> pd.DataFrame:
    """Text, with a column for each measure and its Monte Carlo error in brackets."""
    rows: dict[tuple, dict[str, str]] = {}
    keys = [*axes, "analysis", "parameter"]
    for record in summary.to_dict("records"):
        labels = tuple(str(record[key]) for key in keys)
        row = rows.setdefault(labels, dict(zip(keys, labels, strict=True)))
        row[record["measure"]] = _with_error(record["value"], record["mcse"])
        row["failures"] = f"{record['failures']:,}"
    failures = ["failures"] if summary["failures"].any() else []
    return pd.DataFrame(rows.values())[[*keys, *summary["measure"].unique(), *failures]].fillna("")


def caption(summary: pd.DataFrame) -> str:
    counts = sorted(summary["replications"].unique())
    runs = (
        "One data set"
        if counts == [1]
        else f"{' or '.join(f'{count:,}' for count in counts)} replications a cell"
    )
    failed = "values leave out the failures" if summary["failures"].any() else "no failures"
    return f"{runs}, {failed}. Monte Carlo standard errors are in brackets."
