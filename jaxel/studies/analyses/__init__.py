"""The kinds of `[[analysis]]`, and which one a table asks for."""

from pathlib import Path

from jaxel.studies.analyses.base import Analysis, CommonSettings
from jaxel.studies.analyses.family import FamilyAnalysis
from jaxel.studies.analyses.function import FunctionAnalysis
from jaxel.studies.analyses.model import PosteriorAnalysis, RatioAnalysis, StudentAnalysis
from jaxel.studies.settings import Table, one_of
from jaxel.studies.sources import Source

ANY_COLUMN = "*"


def build_analysis(table: Table, folder: Path, source: Source) -> Analysis:
    kind = one_of(table, ["model", "formula", "family", "function"], CommonSettings.__struct_fields__)
    if kind in ("family", "function"):
        return (FamilyAnalysis if kind == "family" else FunctionAnalysis)(table, folder, source)
    if str(table.get("method")).strip().lower() == "t":
        return StudentAnalysis(table, folder, source)
    is_bayesian = {"sampler", "prior"} & set(table)
    return (PosteriorAnalysis if is_bayesian else RatioAnalysis)(table, folder, source)


def columns_named(table: Table) -> set[str]:
    """The columns of a file that an analysis reads. `ANY_COLUMN` is among them if it may read others."""
    if isinstance(formula := table.get("formula"), str):
        from jaxel.models.formula import formula_variables  # Loads formulaic.

        return set(formula_variables(formula, (ANY_COLUMN,)))
    return {table["column"] if isinstance(table.get("column"), str) else ANY_COLUMN}
