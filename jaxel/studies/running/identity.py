"""Naming each cell by all that decides its results, so that old and new results never mix."""

import collections
import datetime
import hashlib
import json
import platform
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import jax

import jaxel
from jaxel.runtime.cores import default_platform
from jaxel.runtime.lazy import IMPORTED_AT
from jaxel.studies.config.digests import digest_of_files
from jaxel.studies.config.reading import Config, null_point
from jaxel.studies.config.workspace import PACKAGES
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.trial import in_analysis
from jaxel.studies.storage.manifest import AnalysisRecord, CellRecord, Manifest
from jaxel.studies.storage.shards import FORMAT_VERSION

_FOR_THE_SUMMARY_ALONE = ("measures", "null_cell")


def digest_of_source(package: Path, imported_at: float) -> str:
    """A file edited since the import may not be the code that runs, so no other session gets this digest."""
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".csv"))
    is_edited = any(imported_at < path.stat().st_mtime <= time.time() for path in files)
    return digest_of_files(files) + f", edited after {imported_at}" * is_edited


VERSIONS = {
    "jaxel": jaxel.__version__,
    "jaxel's source": digest_of_source(Path(jaxel.__file__).parent, IMPORTED_AT),
    **{package: metadata.version(package) for package in PACKAGES},
}


def device_kind() -> str:
    return jax.devices(default_platform())[0].device_kind


def digests_of(cell: Cell) -> dict[str, str]:
    """Of the user's code, values and files that this cell depends on."""
    known = cell.workspace.digests
    return {name: one for leaf in jax.tree.leaves(cell.recipe) for name, one in known.get(leaf, {}).items()}


def _identity(cell: Cell) -> str:
    analyses = [
        {key: value for key, value in table.items() if key not in _FOR_THE_SUMMARY_ALONE}
        for table in cell.recipe.analyses
    ]
    settings = cell.settings.seed, cell.settings.rows_kept, cell.recipe.data, analyses, cell.columns
    return json.dumps([settings, digests_of(cell), VERSIONS], sort_keys=True, default=str)


def describe_study(config: Config, cells: Sequence[Cell]) -> Manifest:
    points = {tuple(cell.point.values()): n for n, cell in enumerate(cells)}
    seen, records = collections.Counter[str](), []
    for cell in cells:
        seen[identity := _identity(cell)] += 1  # Cells may differ only in their replications.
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
        VERSIONS | {"python": platform.python_version()},
        device_kind(),
        {name: digest for cell in cells for name, digest in digests_of(cell).items()},
        records,
        list(dict.fromkeys(cells[0].workspace.notes)),
    )
