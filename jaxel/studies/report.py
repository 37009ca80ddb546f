"""`report.html`: one self-contained page with a study's table, pictures, config and provenance."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxel.plots import posteriors, studies
from jaxel.studies.analyses.model import PosteriorAnalysis
from jaxel.studies.cell import Cell
from jaxel.studies.store import write_atomically
from jaxel.studies.summary import caption, readable

_MOST_PICTURES = 48
_STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9}

Picture = tuple[str, Callable[[Axes], Any]]


def _as_data_url(draw: Callable[[Axes], Any]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.8, 3.2), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        legend = axes.get_legend()
        for text in [
            axes.xaxis.label,
            axes.yaxis.label,
            *axes.get_xticklabels(),
            *(legend.get_texts() if legend else []),
        ]:
            text.set_parse_math(False)  # Users' names stay text.
        figure.savefig(image := io.BytesIO(), format="png", dpi=150)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"


def _posterior_pictures(cells: Sequence[Cell]) -> Iterator[Picture]:
    for cell in cells:
        for analysis in cell.analyses:
            if isinstance(analysis, PosteriorAnalysis) and (posterior := analysis.posterior):
                label = ", ".join(
                    [analysis.name, *(f"{axis} = {value}" for axis, value in cell.point.items())]
                )
                for entry, name in enumerate(posterior.names):
                    about = (
                        f"{label}: posterior of {name}, with its mean and {100 * analysis.level:g}% interval."
                    )
                    yield (
                        about,
                        partial(posteriors.marginal, posterior=posterior, entry=entry, level=analysis.level),
                    )
                    yield (
                        f"{label}: the chains for {name}.",
                        partial(posteriors.trace, posterior=posterior, entry=entry),
                    )


def _measure_pictures(summary: pd.DataFrame, grid: Sequence[str], cells: Sequence[Cell]) -> Iterator[Picture]:
    levels = {analysis.level for cell in cells for analysis in cell.analyses}
    references = {"bias": 0.0} | (
        {"coverage": min(levels), "size": 1 - min(levels)} if len(levels) == 1 else {}
    )
    for (parameter, measure), rows in summary.groupby(["parameter", "measure"], sort=False):
        about = f"{parameter}: {measure}, ± 2 Monte Carlo standard errors."
        yield (
            about,
            partial(studies.measure_by_cell, rows=rows, grid=grid, reference=references.get(str(measure))),
        )


def write_report(
    path: Path, title: str, summary: pd.DataFrame, manifest: dict[str, Any], cells: Sequence[Cell]
) -> None:
    grid = list(cells[0].point)
    pictures = list(_posterior_pictures(cells))
    if grid or not pictures:
        pictures += _measure_pictures(summary, grid, cells)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("jaxel.studies", "."), autoescape=True)
    page = environment.get_template("report.html.jinja").render(
        title=title,
        table=readable(summary, grid),
        labels=len(grid) + 2,
        caption=caption(summary),
        pictures=[(about, _as_data_url(draw)) for about, draw in pictures[:_MOST_PICTURES]],
        pictures_left_out=max(0, len(pictures) - _MOST_PICTURES),
        manifest=manifest,
    )
    write_atomically(path, lambda path: path.write_text(page, encoding="utf-8"))
