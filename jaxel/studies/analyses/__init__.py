"""The kinds of `[[analysis]]`, and which one a table asks for."""

from collections.abc import Sequence

from jaxel.studies.analyses.base import Analysis, CommonSettings
from jaxel.studies.analyses.catalogue import MODELS, ROW_OPTIONS
from jaxel.studies.analyses.classical import BASELINES, ClassicalAnalysis
from jaxel.studies.analyses.direct import DIRECT, DirectAnalysis
from jaxel.studies.analyses.family import FamilyAnalysis
from jaxel.studies.analyses.fits import FitAnalysis
from jaxel.studies.analyses.function import FunctionAnalysis
from jaxel.studies.analyses.posteriors import PosteriorAnalysis
from jaxel.studies.config.settings import Table, one_of
from jaxel.studies.config.workspace import Workspace
from jaxel.studies.data.sources import DataSource

ANY_COLUMN = "*"


def _word(table: Table, key: str) -> str:
    return str(table.get(key)).strip().lower()


def _kind(table: Table) -> type[Analysis]:
    # Beside a model or formula, `family` is that of a regression.
    if "function" in table or not {"model", "formula"} & set(table):
        key = one_of(table, ["model", "formula", "family", "function"], CommonSettings.__struct_fields__)
        return FamilyAnalysis if key == "family" else FunctionAnalysis
    if _word(table, "model") in DIRECT:
        return DirectAnalysis
    if _word(table, "method") in BASELINES:
        return ClassicalAnalysis
    return PosteriorAnalysis if {"sampler", "prior"} & set(table) else FitAnalysis


def build_analysis(table: Table, workspace: Workspace, source: DataSource) -> Analysis:
    return _kind(table)(table, workspace, source)


def columns_named(table: Table) -> set[str]:
    """The columns of a file that an analysis reads. `ANY_COLUMN` is among them if it may read others."""
    entry = MODELS.get(model := _word(table, "model")) or DIRECT.get(model)
    named: Sequence[str]
    if isinstance(formula := table.get("formula"), str):
        from jaxel.formulas.parsing import formula_variables  # Loads formulaic.

        named = formula_variables(formula, (ANY_COLUMN,))
    elif isinstance(table.get("columns"), list):
        named = table["columns"]
    else:
        named = [table["column"]] if "column" in table else (entry and entry.columns) or [ANY_COLUMN]
    return {
        name for name in [*named, *map(table.get, [*ROW_OPTIONS, "offset", "group"])] if isinstance(name, str)
    }
