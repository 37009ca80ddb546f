"""One replication: its random keys, its source of data and its analyses."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxel.runtime.compat import Tracer
from jaxel.runtime.precision import to_numpy
from jaxel.runtime.status import NumericalError
from jaxel.runtime.text import describe
from jaxel.studies.analyses import ANY_COLUMN, build_analysis, columns_named
from jaxel.studies.analyses.base import Analysis
from jaxel.studies.config.reading import CellSettings
from jaxel.studies.config.settings import Table, within
from jaxel.studies.config.workspace import Workspace
from jaxel.studies.data.sources import build_source, drawn_keys, with_draws

DATA, ANALYSIS, SETTINGS = range(3)
"""The streams of random numbers."""


def replication_key(seed: Any, stream: Any, index: Any) -> PRNGKeyArray:
    """It depends on nothing else, so cells share random numbers. `fold_in` takes 32 bits at a time."""
    halves = (index >> 32).astype(jnp.uint32), index.astype(jnp.uint32)
    return functools.reduce(jax.random.fold_in, (stream, *halves), jax.random.key(seed))


@jax.jit
def raw_keys(seed: Any, index: Any) -> UInt32[Array, "streams 2"]:
    """For untraced code: pairs of integers, which can seed NumPy's generators."""
    return jax.random.key_data(jax.vmap(replication_key, (None, 0, None))(seed, jnp.arange(3), index))


class Recipe(NamedTuple):
    """The tables that a trial is built from. As a pytree, it has the settings as its leaves."""

    data: Table
    analyses: list[Table]
    reads: list[str]
    """The columns that a file must have."""

    @classmethod
    def of(cls, settings: CellSettings) -> "Recipe":
        reads: set[str] = set()
        for number, table in enumerate(settings.analysis, 1):
            with in_analysis(table.get("name", number)):
                reads |= columns_named(table)
        truth = {} if settings.truth is None else {"truth": settings.truth}
        return cls(truth | settings.data, settings.analysis, sorted(reads))


@contextlib.contextmanager
def _as_fault(place: str) -> Iterator[None]:
    with within(place):
        try:
            yield
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                f"a function cannot be traced by JAX. For NumPy code set traced = false. {describe(error)}"
            ) from error
        except (ValueError, OSError, MemoryError):
            raise
        except NumericalError as error:
            raise ValueError(error) from error
        except Exception as error:
            raise ValueError(describe(error)) from error


def in_data() -> contextlib.AbstractContextManager:
    return _as_fault("[data]")


def in_analysis(name: Any) -> contextlib.AbstractContextManager:
    return _as_fault(f"analysis {name!r}")


class Trial:
    """The recipe may hold traced numbers. `key` draws any settings that are random."""

    def __init__(self, recipe: Recipe, workspace: Workspace, key: PRNGKeyArray) -> None:
        columns = [name for name in recipe.reads if name != ANY_COLUMN]
        self.has_drawn_settings = bool(drawn_keys(recipe.data))
        with in_data():
            data = with_draws(recipe.data, key)
            data = data if isinstance(key, Tracer) else to_numpy(data)
        self.analyses: list[Analysis] = []
        with jax.ensure_compile_time_eval():  # Settings that are plain numbers stay so.
            with in_data():
                self.source = build_source(data, workspace, columns, ANY_COLUMN not in recipe.reads)
            for number, table in enumerate(recipe.analyses, 1):
                with in_analysis(table.get("name", number)):
                    self.analyses.append(build_analysis(table, workspace, self.source))
                    if any(other.name == table["name"] for other in self.analyses[:-1]):
                        raise ValueError("two analyses have this name")
