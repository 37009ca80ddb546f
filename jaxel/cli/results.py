"""A command's result as a table, as JSON or as a picture."""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxel.runtime.text import printable, rounded, text_table
from jaxel.tables import rows_left_out

_SMALLEST_PRINTED = 1e-4
_FORMATS = {"ess": ".0f", "ess_tail": ".0f", "rhat": ".3f", "pareto_k": ".2f", "p_value": ".4f"}
_TITLES = {"std_error": "std. error", "p_value": "p (= 0)"}


@dataclasses.dataclass(frozen=True)
class Result:
    title: str
    table: pd.DataFrame
    """The data."""
    parameters: pd.DataFrame
    """A row for each. The first columns are `estimate` and its spread."""
    facts: dict[str, Any]
    """For JSON."""
    notes: Sequence[str]
    """The same for a reader, below the table."""
    draw: Callable[[], Any]


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(result: Result, level: float, warnings: list[str]) -> str:
    document = {
        "n": len(result.table),
        "rows_dropped": result.table.attrs["dropped"],
        "totals_dropped": result.table.attrs["totals"],
        "level": level,
        **result.facts,
        "parameters": result.parameters.rename_axis("name").reset_index().to_dict("records"),
        "warnings": warnings,
    }
    return json.dumps(_strict(document), indent=2, allow_nan=False)


def _cell(column: str, value: float, spread: float) -> str:
    if math.isnan(value):
        return "-"
    if column == "p_value" and value < _SMALLEST_PRINTED:
        return f"<{_SMALLEST_PRINTED}"
    return format(value, _FORMATS[column]) if column in _FORMATS else rounded(value, spread)


def as_text(result: Result, level: float) -> str:
    titles = _TITLES | {"lower": f"{50 * (1 - level):.6g}%", "upper": f"{50 * (1 + level):.6g}%"}
    rows = [["", *(titles.get(column, column) for column in result.parameters)]]
    for name, row in result.parameters.iterrows():
        rows.append([printable(name), *(_cell(column, value, row.iloc[1]) for column, value in row.items())])
    gone = rows_left_out(result.table)
    heading = f"{result.title}: {len(result.table)} rows" + (f" ({gone})" if gone else "")
    return text_table(printable(heading), rows, map(printable, result.notes))


def check_picture(path: Path) -> None:
    """Before the work, so that a slip does not waste it."""
    import matplotlib
    from matplotlib.backend_bases import FigureCanvasBase

    matplotlib.use("Agg")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}:
        raise ValueError(f"cannot tell the format of the picture {path}: end its name in .png, .pdf or .svg")
    if not path.parent.is_dir():
        raise ValueError(f"cannot save the picture: there is no folder {path.parent}")


def save_picture(result: Result, path: Path) -> None:
    from matplotlib import pyplot

    figure = np.ravel(result.draw())[0].figure
    figure.savefig(path, dpi=150)
    pyplot.close(figure)
