"""Pictures of a study's summary."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

_MARKERS = "os^Dv<>"


def measure_by_cell(
    axes: Axes, rows: pd.DataFrame, grid: Sequence[str], reference: float | None = None
) -> Axes:
    """One measure along the first grid axis, with bars of two Monte Carlo standard errors."""
    along, others = (grid[0], [*grid[1:], "analysis"]) if grid else ("analysis", ["parameter"])
    ticks = list(rows[along].unique())
    series = list(rows.groupby(others, sort=False))
    handles, labels = [], []
    for i, (key, line) in enumerate(series):
        dodge = 0.3 * (i - (len(series) - 1) / 2) / max(len(series), 4)
        places = np.array([ticks.index(value) for value in line[along]]) + dodge
        style = _MARKERS[i % len(_MARKERS)] + ("-" if grid else "")
        values, errors = (line[name].where(np.isfinite(line[name])) for name in ("value", "mcse"))
        handles.append(
            axes.errorbar(places, values, 2 * errors, fmt=style, markersize=4, linewidth=1, capsize=2)
        )
        labels.append(
            ", ".join(
                [str(key[-1]), *(f"{axis} = {value}" for axis, value in zip(others[:-1], key, strict=False))]
            )
        )
    if reference is not None:
        axes.axhline(reference, color="0.4", linestyle="--", linewidth=1)
    else:
        size = rows["value"].dropna()
        if len(size) and size.min() > 0 and size.max() > 30 * size.min():
            axes.set_yscale("log")
    axes.set_xticks(range(len(ticks)), [str(tick) for tick in ticks])
    axes.set(xlabel=along, ylabel=rows["measure"].iloc[0], xlim=(-0.4, len(ticks) - 0.6))
    if grid:
        axes.legend(handles, labels, frameon=False, fontsize="small")
    return axes
