"""The `[data]` table: where each replication's data come from, and what is true of them."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pandas as pd
from jaxtyping import PRNGKeyArray
from msgspec import Meta

from jaxel import datasets
from jaxel.models.model import Model
from jaxel.runtime.data import as_rows
from jaxel.studies.config.settings import (
    Table,
    Truth,
    call_with,
    choice,
    one_of,
    parse,
    refuse_unknown,
    within,
)
from jaxel.studies.config.workspace import Workspace
from jaxel.studies.data.designs import DESIGNS
from jaxel.studies.data.distributions import as_arguments, build_distribution, is_binary, true_value
from jaxel.tables import ReadOptions

_Rows = Annotated[int, Meta(ge=1, le=10**8)]
_Width = Annotated[int, Meta(ge=1, le=10**6)]


def _unknown(kind: str, *at: Any) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class DataSource:
    draw: Callable[[Any], Any]
    """A replication's data, from its key."""

    truth: Callable[..., Any] = _unknown
    """As for a `DataDesign`."""

    formula: str | None = None
    model: Callable[[Any], Model] | None = None
    traced: bool = True
    is_fixed: bool = False
    is_binary: bool = False
    """Whether the distribution gives only 0 and 1."""
    population: pd.DataFrame | None = None
    """The table that is analysed or resampled."""

    settings: Table = dataclasses.field(default_factory=dict)


class _Common(msgspec.Struct, kw_only=True):
    truth: Truth | None = None


class _FromDistribution(_Common, kw_only=True):
    distribution: str
    n: _Rows
    columns: _Width | None = None


class _FromDesign(_Common, kw_only=True):
    design: str
    n: _Rows


class _FromFunction(_Common, kw_only=True):
    function: str
    n: _Rows
    traced: bool = True


class _FromTable(_Common, kw_only=True):
    file: str = ""
    dataset: str = ""
    resample: bool = False
    n: _Rows | None = None


class _Drawn(msgspec.Struct):
    distribution: str
    size: _Width | None = None


def drawn_keys(table: Table) -> list[str]:
    """The settings that each replication draws afresh."""
    return sorted(key for key, value in table.items() if isinstance(value, dict) and "draw" in value)


def with_draws(table: Table, key: PRNGKeyArray) -> Table:
    values = {}
    for number, name in enumerate(drawn_keys(table)):
        with within(name):
            spelt = {"distribution" if one == "draw" else one: value for one, value in table[name].items()}
            distribution, fields = build_distribution(spelt, _Drawn)
        shape = () if fields.size is None else (fields.size,)
        values[name] = distribution.sample(jax.random.fold_in(key, number), shape)
    return table | values


def _from_distribution(table: Table) -> DataSource:
    distribution, fields = build_distribution(table, _FromDistribution)
    shape = (fields.n,) if fields.columns is None else (fields.n, fields.columns)
    if fields.columns is not None and distribution.shape():
        raise ValueError("columns repeats a scalar distribution, and this one is not")
    return DataSource(
        lambda key: distribution.sample(key, shape),
        functools.partial(true_value, distribution),
        is_binary=is_binary(distribution),
    )


def _from_design(table: Table) -> DataSource:
    build = DESIGNS[choice(table["design"], DESIGNS, "design")]
    fields, settings = parse(table, _FromDesign, build)
    design = call_with(build, as_arguments(settings))
    return DataSource(lambda key: design.simulate(key, fields.n), design.truth, design.formula, design.model)


def _from_function(table: Table, workspace: Workspace) -> DataSource:
    simulate = workspace.load(str(table["function"]))
    fields, settings = parse(table, _FromFunction, simulate, skip=2)
    return DataSource(lambda key: simulate(key, fields.n, **settings), traced=fields.traced)


def _from_table(table: Table, workspace: Workspace, columns: Collection[str], only_those: bool) -> DataSource:
    reading = ReadOptions.__struct_fields__ if "file" in table else ()
    refuse_unknown(table, [*_FromTable.__struct_fields__, *reading])
    fields, _ = parse({key: table[key] for key in table if key not in reading}, _FromTable)
    if "file" in table:
        options, _ = parse({key: table[key] for key in table if key in reading}, ReadOptions)
        with within(fields.file):
            frame = workspace.read(fields.file, columns, only_those, options)
    else:
        frame = getattr(datasets, choice(fields.dataset, datasets.__all__, "dataset"))()
        frame = frame[list(columns)] if only_those and set(columns) <= set(frame.columns) else frame
    if not fields.resample:
        if fields.n is not None:
            raise ValueError("a table is analysed whole; to draw n rows from it, set resample = true")
        return DataSource(lambda key: frame, traced=False, is_fixed=True, population=frame)

    size, numbers = fields.n or len(frame), as_rows(frame)

    def resample_numbers(key: PRNGKeyArray) -> dict[str, Any]:
        rows = jax.random.randint(key, (size,), 0, len(frame))
        return {name: jnp.asarray(values)[rows] for name, values in numbers.items()}

    def resample_frame(key: np.ndarray) -> pd.DataFrame:
        return frame.iloc[np.random.default_rng(key).integers(len(frame), size=size)].reset_index(drop=True)

    is_numeric = all(dtype.kind in "biuf" for dtype in frame.dtypes)
    return DataSource(resample_numbers if is_numeric else resample_frame, traced=is_numeric, population=frame)


def build_source(
    table: Table, workspace: Workspace, columns: Collection[str], only_those: bool
) -> DataSource:
    """`columns` are those that the analyses name, which a file must have."""
    kinds = ["distribution", "design", "function", "file", "dataset"]
    match one_of(table, kinds, ["n", "truth", "traced"]):
        case "distribution":
            source = _from_distribution(table)
        case "design":
            source = _from_design(table)
        case "function":
            source = _from_function(table, workspace)
        case _:
            source = _from_table(table, workspace, columns, only_those)
    return dataclasses.replace(source, settings=table)
