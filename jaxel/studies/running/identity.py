"""Naming each cell by all that decides its results, so that old and new results never mix."""

import collections
import datetime
import hashlib
import json
import platform
from collections.abc import Sequence
from importlib import metadata

import jax

import jaxel
from jaxel.runtime.cores import default_platform
from jaxel.studies.config.reading import Config, null_point
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.trial import in_analysis
from jaxel.studies.storage.manifest import AnalysisRecord, CellRecord, Manifest
from jaxel.studies.storage.shards import FORMAT_VERSION

_PACKAGES = ("jax", "jaxlib", "numpy", "scipy", "numpyro", "blackjax")
_FOR_THE_SUMMARY_ALONE = ("measures", "null_cell")


def package_versions() -> dict[str, str]:
    return {"jaxel": jaxel.__version__} | {package: metadata.version(package) for package in _PACKAGES}


def device_kind() -> str:
    return jax.devices(default_platform())[0].device_kind


def digests_of(cell: Cell) -> dict[str, str]:
    known = cell.workspace.digests
    return {leaf: known[leaf] for leaf in jax.tree.leaves(cell.recipe) if leaf in known}


def _identity(cell: Cell, versions: dict[str, str]) -> str:
    analyses = [
        {key: value for key, value in table.items() if key not in _FOR_THE_SUMMARY_ALONE}
        for table in cell.recipe.analyses
    ]
    settings = cell.settings.seed, cell.settings.rows_kept, cell.recipe.data, analyses, cell.columns
    return json.dumps([settings, digests_of(cell), versions], sort_keys=True, default=str)


def describe_study(config: Config, cells: Sequence[Cell]) -> Manifest:
    versions, points = package_versions(), {tuple(cell.point.values()): n for n, cell in enumerate(cells)}
    seen, records = collections.Counter[str](), []
    for cell in cells:
        seen[identity := _identity(cell, versions)] += 1  # Cells may differ only in their replications.
        analyses = []
        for analysis in cell.analyses:
            with in_analysis(analysis.name):
                changes = analysis.settings.null_cell
                null_cell = None if changes is None else points[null_point(config, cell.point, changes)]
            analyses.append(AnalysisRecord(analysis.name, analysis.measures, analysis.level, null_cell))
        digest = hashlib.sha256(f"{identity}{seen[identity]}".encode()).hexdigest()[:16]
        about = cell.point, cell.settings.seed, cell.replications, cell.chunk
        records.append(CellRecord(digest, *about, analyses, cell.columns, cell.pairs))
    return Manifest(
        FORMAT_VERSION,
        config.name,
        cells[0].settings.title or config.name,
        datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        config.text,
        versions | {"python": platform.python_version()},
        device_kind(),
        dict(cells[0].workspace.digests),
        records,
        list(dict.fromkeys(cells[0].workspace.notes)),
    )
