"""`report.html`: one self-contained page with a study's tables, pictures, config and provenance."""

import base64
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxel.plots import studies
from jaxel.runtime.text import describe
from jaxel.studies.reporting.export import caption, readable
from jaxel.studies.reporting.results import Results
from jaxel.studies.reporting.summary import list_draws

_MOST_PICTURES = 48
_STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9, "text.usetex": False}

Picture = tuple[str, Callable[[Axes], Any]]


def _as_data_url(draw: Callable[[Axes], Any]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.8, 3.2))
        draw(ax := figure.subplots())
        # Fixed margins, since measuring the text would double the time.
        is_slanted = any(label.get_rotation() for label in ax.get_xticklabels())
        figure.subplots_adjust(0.19, 0.34 if is_slanted else 0.15, 0.97, 0.91)
        figure.savefig(image := io.BytesIO(), format="png", dpi=130, pil_kwargs={"compress_level": 1})
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"


def _drawn(about: str, draw: Callable[[Axes], Any]) -> tuple[str, str | None]:
    """A picture that fails leaves its reason in the caption, and the rest of the report stands."""
    try:
        return about, _as_data_url(draw)
    except Exception as error:
        return f"{about} It could not be drawn. {describe(error)}", None


def _posterior_pictures(results: Results) -> Iterator[Picture]:
    for number, analysis, names, draws in list_draws(results.cells):
        point = results.manifest.cells[number].grid
        label = ", ".join([analysis.name, *(f"{axis} = {value}" for axis, value in point.items())])
        for name, values in zip(names, draws.transpose(2, 0, 1), strict=True):
            about = f"{label}: posterior of {name}, with its mean and {100 * analysis.level:g}% interval."
            yield about, partial(studies.stored_density, values, name, analysis.level)
            yield f"{label}: the draws of {name}, in order.", partial(studies.stored_chains, values, name)


def _measure_pictures(results: Results) -> Iterator[Picture]:
    analyses = [analysis for cell in results.manifest.cells for analysis in cell.analyses]
    levels, summary = {analysis.level for analysis in analyses}, results.summary
    references = {"bias": 0.0, "median_bias": 0.0}
    references |= {"coverage": min(levels), "size": 1 - min(levels)} if len(levels) == 1 else {}
    is_difference = ~summary["analysis"].isin([analysis.name for analysis in analyses])
    groups = list(summary.groupby([is_difference, "parameter", "measure"], sort=False))
    # A picture of one point adds little to the table.
    for (differs, parameter, measure), rows in [group for group in groups if len(group[1]) > 1] or groups[:1]:
        shown = f"differences in {measure}" if differs else measure
        about = f"{parameter}: {shown}, ± 2 Monte Carlo standard errors."
        reference = 0.0 if differs else references.get(measure)
        yield about, partial(studies.measure_by_cell, rows, results.manifest.axes, reference)


def as_report(results: Results) -> str:
    pictures = list(_posterior_pictures(results))
    if results.manifest.axes or not pictures:
        pictures += _measure_pictures(results)
    table, labels = readable(results.summary)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxel.studies.reporting", "."), autoescape=True
    )
    return environment.get_template("report.html.jinja").render(
        table=table,
        labels=labels,
        caption=caption(results.summary),
        failures=results.failures,
        pictures=[_drawn(*picture) for picture in pictures[:_MOST_PICTURES]],
        pictures_left_out=max(0, len(pictures) - _MOST_PICTURES),
        manifest=results.manifest,
    )
