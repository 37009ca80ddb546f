"""One cell of a study: its data and analyses, compiled to run a chunk of replications at a time."""

import contextlib
import copy
import functools
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxel.dual.newton import UNDECIDED
from jaxel.models.data import as_rows
from jaxel.runtime.cores import ONE_CORE, default_platform, must_run_alone, num_workers
from jaxel.runtime.precision import to_numpy
from jaxel.runtime.status import NumericalError, Status
from jaxel.studies.analyses import ANY_COLUMN, build_analysis, columns_named
from jaxel.studies.analyses.base import Analysis, Column, Findings
from jaxel.studies.config import CellSettings
from jaxel.studies.settings import within
from jaxel.studies.sources import build_source


class _ChunkBudget(NamedTuple):
    data_entries: int
    working_bytes: int


_CPU = _ChunkBudget(2**17, 2**28)  # Enough data to hide the cost of a call, and little enough for the cache.
_ACCELERATOR = _ChunkBudget(2**26, 2**32)
_UNTRACED_CHUNK = 16
_DATA, _ANALYSIS = 0, 1
_REHEARSALS = 20
_FAILURES = (ValueError, ArithmeticError, NumericalError)


def replication_key(seed: int, stream: int, index: Array) -> PRNGKeyArray:
    """It depends on nothing else, so cells share random numbers. `fold_in` takes 32 bits at a time."""
    key = jax.random.fold_in(jax.random.key(seed), stream)
    return jax.random.fold_in(
        jax.random.fold_in(key, (index >> 32).astype(jnp.uint32)), index.astype(jnp.uint32)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _raw_keys(seed: int, stream: int, indices: Array) -> Array:
    """For untraced code, as two integers that can seed NumPy's generators."""
    return jax.random.key_data(jax.vmap(functools.partial(replication_key, seed, stream))(indices))


class Cell:
    """Building one checks all its settings. Build and run it inside `float64_scope`."""

    def __init__(self, point: dict[str, Any], settings: CellSettings, folder: Path) -> None:
        self.point, self.seed = point, settings.seed
        named = set().union(*map(columns_named, settings.analysis))
        with within("[data]"):
            data_table = ({} if settings.truth is None else {"truth": settings.truth}) | settings.data
            self.source = build_source(
                data_table, folder, sorted(named - {ANY_COLUMN}), ANY_COLUMN not in named
            )
        if self.source.is_fixed and settings.replications not in (None, 1):
            raise ValueError("a file or data set is analysed once; remove replications")
        if not self.source.is_fixed and settings.replications is None:
            raise ValueError("missing key 'replications'")
        self.replications = settings.replications or 1

        self.analyses: list[Analysis] = []
        self.columns: list[Column] = []
        for number, table in enumerate(settings.analysis, 1):
            with within(f"analysis {table.get('name', number)!r}"):
                analysis = build_analysis(table, folder, self.source)
                if analysis.name in [other.name for other in self.analyses]:
                    raise ValueError("two analyses have this name")
                self.analyses.append(analysis)
                self.columns += self._rehearse(analysis)
        self._traced = [analysis for analysis in self.analyses if analysis.traced]
        self._untraced = [analysis for analysis in self.analyses if not analysis.traced]
        self._compiled: dict[bool, Callable] = {}
        self._compiling = threading.Lock()
        self.chunk = 1
        # Ordinary Python gains nothing from threads, and may not be safe in them.
        self.runs_alone = bool(self._untraced) or not self.source.traced

    def _keys(self, stream: int, indices: np.ndarray) -> np.ndarray:
        return np.asarray(_raw_keys(self.seed, stream, indices))

    def _draw(self, index: int) -> Any:
        key = self._keys(_DATA, np.array([index]))[0]
        return to_numpy(self.source.draw(jax.random.wrap_key_data(key) if self.source.traced else key))

    @functools.cached_property
    def _data_shape(self) -> Any:
        if self.source.traced:
            return jax.eval_shape(self.source.draw, jax.random.key(0))
        return jax.eval_shape(lambda data: data, as_rows(self._draw(0)))

    def _rehearse(self, analysis: Analysis) -> list[Column]:
        """The analysis's columns. Finding them runs all its checks."""
        columns: list[Column] = []

        def lay_out(key: Any, data: Any) -> None:
            columns.extend(analysis.record(analysis.rehearse(key, data)))

        try:
            if not analysis.traced:
                return list(analysis.record(self._rehearse_untraced(analysis)))
            jax.eval_shape(lay_out, jax.random.key(0), self._data_shape)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            cause = str(error).splitlines()[0]
            raise ValueError(
                f"a function cannot be traced by JAX ({cause}). For NumPy code set traced = false"
            ) from error
        return columns

    def _rehearse_untraced(self, analysis: Analysis) -> Findings:
        """An error is the config's fault only if it is not peculiar to one data set."""
        keys = self._keys(_ANALYSIS, np.arange(min(self.replications, _REHEARSALS)))
        for index in range(1, len(keys)):
            with contextlib.suppress(*_FAILURES):
                return analysis.rehearse(keys[index], self._draw(index))
        return analysis.rehearse(keys[0], self._draw(0))

    def _replicate(self, careful: bool, index: Array, data: Any) -> tuple[Float[Array, " columns"], Any]:
        if self.source.traced:
            data = self.source.draw(replication_key(self.seed, _DATA, index))
        key = replication_key(self.seed, _ANALYSIS, index)
        numbers: dict[Column, Any] = {}
        for analysis in self._traced:
            numbers |= analysis.record(analysis.find(key, data, careful))
        row = jnp.array([numbers.get(column, np.nan) for column in self.columns], float)
        return row, data if self._untraced and self.source.traced else None

    def _compile(self, careful: bool) -> Any:
        def run(first: Array, data: Any) -> tuple[Array, Any]:
            indices = first + jnp.arange(self.chunk)
            return jax.vmap(functools.partial(self._replicate, careful), out_axes=(1, 0))(indices, data)

        shapes = None
        if not self.source.traced:
            shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((self.chunk, *x.shape), x.dtype), self._data_shape
            )
        options = ONE_CORE if self.replications > self.chunk else None
        function = jax.jit(run, compiler_options=options)
        self.runs_alone |= must_run_alone(function, np.int64(0), shapes)
        return function.lower(np.int64(0), shapes).compile()

    def prepare(self) -> None:
        """Chooses the chunk size, and compiles."""
        budget = _CPU if default_platform() == "cpu" else _ACCELERATOR
        self.chunk = math.ceil(self.replications / num_workers())
        if self._untraced or not self.source.traced:
            self.chunk = min(self.chunk, _UNTRACED_CHUNK if self._untraced else 16 * _UNTRACED_CHUNK)
        if not self._traced and not self.source.traced:
            return
        entries = sum(leaf.size for leaf in jax.tree.leaves(self._data_shape))
        self.chunk = max(1, min(self.chunk, budget.data_entries // max(entries, 1)))
        compiled = self._compile(careful=False)
        excess = compiled.memory_analysis().temp_size_in_bytes / budget.working_bytes
        if excess > 1 and self.chunk > 1:
            self.chunk = max(1, int(self.chunk / excess))
            compiled = self._compile(careful=False)
        self._compiled = {False: compiled}

    def release(self) -> None:
        self._compiled = {}

    def _run_traced(self, first: int, drawn: list[Any] | None) -> tuple[np.ndarray, Any]:
        batch = None
        if drawn is not None:
            filled = [as_rows(data) for data in drawn + drawn[:1] * (self.chunk - len(drawn))]
            batch = jax.tree.map(lambda *leaves: np.stack(leaves), *filled)
        table, data = jax.device_get(self._compiled[False](np.int64(first), batch))
        statuses = [self.columns.index(analysis.status_column) for analysis in self._traced]
        if (table[statuses] == UNDECIDED).any():
            with self._compiling:
                if True not in self._compiled:
                    self._compiled[True] = self._compile(careful=True)
            table = np.asarray(self._compiled[True](np.int64(first), batch)[0])
        return table, data

    def _run_untraced(self, analysis: Analysis, key: np.ndarray, data: Any) -> dict[Column, Any]:
        try:
            found = analysis.find(key, data, careful=True)
        except _FAILURES:
            if self.source.is_fixed:
                raise
            return {analysis.status_column: Status.RAISED}
        return analysis.record(found)

    def run_chunk(self, first: int) -> Float[np.ndarray, "columns replications"]:
        """The replications from `first` on. Where an analysis failed, all but its status is NaN."""
        indices = np.arange(first, min(first + self.chunk, self.replications))
        drawn = None if self.source.traced else [self.source.draw(key) for key in self._keys(_DATA, indices)]
        if self._compiled:
            table, data = self._run_traced(first, drawn)
        else:
            table = np.full((len(self.columns), len(indices)), np.nan)
        if not self._untraced:
            return table[:, : len(indices)]

        table = table[:, : len(indices)].copy()
        for i, key in enumerate(self._keys(_ANALYSIS, indices)):
            one = jax.tree.map(lambda leaf, i=i: leaf[i], data) if drawn is None else drawn[i]
            for analysis in self._untraced:
                # Each gets its own copy, since NumPy code may sort or centre its data in place.
                for column, value in self._run_untraced(analysis, key, copy.deepcopy(one)).items():
                    table[self.columns.index(column), i] = value
        return table
