"""One cell of a study's grid, which runs a chunk of replications at a time."""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxel.runtime.compiling import compilation
from jaxel.runtime.cores import default_platform
from jaxel.runtime.data import as_rows
from jaxel.runtime.execute import Effort
from jaxel.runtime.limits import check_memory
from jaxel.runtime.precision import to_numpy
from jaxel.runtime.status import Status
from jaxel.runtime.text import describe
from jaxel.studies.analyses.base import Analysis
from jaxel.studies.analyses.pairs import pairs_of
from jaxel.studies.config.reading import CellSettings
from jaxel.studies.config.workspace import Workspace
from jaxel.studies.running.program import BatchProgram, Numbers
from jaxel.studies.running.trial import (
    ANALYSIS,
    DATA,
    SETTINGS,
    Recipe,
    Trial,
    in_analysis,
    in_data,
    raw_keys,
)
from jaxel.studies.storage.columns import Column, Pair
from jaxel.studies.storage.tally import Failures, Tally

_REHEARSALS = 20
_CPU_WORK = 2**17  # Enough to hide the cost of a call, and little enough for the cache.
_ACCELERATOR_WORK = 2**26


class Cell:
    """Building one and calling `adopt` checks all its settings. Use it inside `float64_scope`."""

    program: BatchProgram | None = None
    chunk: int = 1

    def __init__(self, point: dict[str, Any], settings: CellSettings, workspace: Workspace) -> None:
        self.point, self.settings, self.workspace = point, settings, workspace
        self.recipe = Recipe.of(settings)
        self.trial = self._build_trial(0)
        self.source, self.analyses = self.trial.source, self.trial.analyses
        if self.source.is_fixed and settings.replications not in (None, 1):
            raise ValueError(
                "a file or data set is analysed once; remove replications, or set resample = true"
            )
        if not self.source.is_fixed and settings.replications is None:
            raise ValueError("missing key 'replications'")
        self.replications = settings.replications or 1
        tables = [table for table, one in zip(settings.analysis, self.analyses, strict=True) if one.traced]
        self.traced_recipe = self.recipe._replace(analyses=tables)
        self.has_untraced_analyses = len(tables) < len(self.analyses)
        self.numbers: Numbers = {}
        self.columns: list[Column] = []
        self.pairs: list[Pair] = []
        self._untraced_columns: dict[str, list[Column]] = {}

    @property
    def calls_python(self) -> bool:
        """Ordinary Python gains nothing from threads, and may not be safe in them."""
        return self.has_untraced_analyses or not self.source.traced

    def _keys(self, index: int) -> np.ndarray:
        return np.asarray(raw_keys(np.int64(self.settings.seed), np.int64(index)))

    def _build_trial(self, index: int) -> Trial:
        return Trial(self.recipe, self.workspace, jax.random.wrap_key_data(self._keys(index)[SETTINGS]))

    def _trial(self, index: int) -> Trial:
        return self._build_trial(index) if self.trial.has_drawn_settings else self.trial

    def draw(self, index: int) -> Any:
        key, source = self._keys(index)[DATA], self._trial(index).source
        with in_data():
            return to_numpy(source.draw(jax.random.wrap_key_data(key))) if source.traced else source.draw(key)

    @functools.cached_property
    def data_shape(self) -> Any:
        if not self.source.traced:
            # Untraced analyses take whatever the source gives.
            return jax.eval_shape(lambda x: x, as_rows(self.draw(0))) if self.traced_recipe.analyses else None
        with in_data():
            shape = jax.eval_shape(self.source.draw, jax.random.key(0))
            check_memory(2 * sum(leaf.size for leaf in jax.tree.leaves(shape)), "one data set")
        return shape

    @property
    def work(self) -> int:
        """Of one replication's traced code, in passes over one number."""
        entries = sum(leaf.size for leaf in jax.tree.leaves(self.data_shape))
        return max(entries, 1) * max([one.cost for one in self.analyses if one.traced], default=1)

    @property
    def largest_batch(self) -> int:
        return max(1, (_CPU_WORK if default_platform() == "cpu" else _ACCELERATOR_WORK) // self.work)

    def build_program(self, numbers: Numbers) -> BatchProgram | None:
        if not self.source.traced and not self.traced_recipe.analyses:
            return None
        given = None if self.source.traced else self.data_shape
        returns_data = self.source.traced and self.has_untraced_analyses
        batch = math.ceil(self.chunk / math.ceil(self.chunk / self.largest_batch))
        return BatchProgram(self.traced_recipe, numbers, self.workspace, batch, given, returns_data)

    def adopt(self, program: BatchProgram | None, numbers: Numbers) -> None:
        """Takes the compiled part, which another cell may have built, and lays out the columns."""
        self.program, self.numbers, bases = program, numbers, {}
        for analysis in self.analyses:
            with in_analysis(name := analysis.name):
                if program and analysis.traced:
                    self.columns += [column for column in program.columns if column.analysis == name]
                    bases[name] = program.bases_of_evidence[name]
                    for value, target in program.asked[name].items():
                        getattr(analysis, value)(target)  # Tracing could not check this cell's numbers.
                else:
                    self._untraced_columns[name] = self._rehearse(self.analyses.index(analysis))
                    self.columns += self._untraced_columns[name]
                    bases[name] = analysis.basis_of_evidence
        for analysis in self.analyses:
            with in_analysis(analysis.name):
                self.pairs += pairs_of(analysis, self.columns, bases)
        self.columns += [pair.column for pair in self.pairs]
        self._places = {column: place for place, column in enumerate(self.columns)}

    @contextlib.contextmanager
    def _quiet(self, always: bool = False) -> Iterator[None]:
        """Advice about one data set is of no use in a simulation, whose measures show the same."""
        with warnings.catch_warnings():
            if always or not self.source.is_fixed:
                # The command repairs its cache on hearing of damage.
                warnings.filterwarnings("ignore", "(?!Error reading persistent compilation)", UserWarning)
            yield

    def _rehearse(self, position: int) -> list[Column]:
        """An error is the config's fault only if it is not peculiar to one data set."""

        def columns(index: int) -> list[Column]:
            analysis, data = self._trial(index).analyses[position], copy.deepcopy(self.draw(index))
            found = analysis.record(analysis.rehearse(self._keys(index)[ANALYSIS], data))
            self.analyses[position].basis_of_evidence = analysis.basis_of_evidence
            return list(found)

        with self._quiet(always=True):
            for index in range(0 if self.source.is_fixed else _REHEARSALS):
                with contextlib.suppress(Exception):
                    return columns(index)
            return columns(0)

    def _stacked(self, data: Sequence[Any]) -> Any:
        rows = list(map(as_rows, data))
        if any(jax.tree.map(np.shape, one) != jax.tree.map(np.shape, self.data_shape) for one in rows):
            raise ValueError("the data sets differ in shape, so each analysis needs traced = false")
        return jax.tree.map(
            lambda shape, *leaves: np.stack(leaves, dtype=shape.dtype), self.data_shape, *rows
        )

    def _analyse(self, analysis: Analysis, index: int, data: Any, row: np.ndarray, draws: dict) -> None:
        # Each gets its own copy, since NumPy code may sort or centre its data in place.
        found = analysis.find(self._keys(index)[ANALYSIS], copy.deepcopy(data), Effort.FULL)
        numbers = analysis.record(found)
        if list(numbers) != self._untraced_columns[analysis.name]:
            raise ValueError(
                f"the parameters {', '.join(found.target.names)} are not those of the other data sets"
            )
        row[[self._places[column] for column in numbers]] = list(numbers.values())
        if found.draws is not None:
            draws[analysis.name] = found.draws

    def _run_untraced(
        self, indices: np.ndarray, data: Sequence[Any], table: np.ndarray, draws: dict, strict: bool
    ) -> Iterator[Failures]:
        for index, one, row in zip(indices.tolist(), data, table.T, strict=True):
            for analysis, usual in zip(self._trial(index).analyses, self.analyses, strict=True):
                if usual.traced:
                    continue
                try:
                    with in_analysis(analysis.name) if self.source.is_fixed else contextlib.nullcontext():
                        self._analyse(analysis, index, one, row, draws)
                except Exception as error:
                    # Trouble with the machine would not recur on another, so it must not be stored.
                    if strict or self.source.is_fixed or isinstance(error, MemoryError | OSError):
                        raise
                    row[self._places[analysis.status_column]] = Status.RAISED
                    yield Failures(analysis.name, type(error).__name__, 1, index, describe(error))

    def run(self, first: int, end: int, device: jax.Device, strict: bool = False) -> Tally:
        """Where an analysis failed, all but its status is NaN. With `strict`, its exception is raised."""
        indices, raised, draws = np.arange(first, end), [], dict[str, np.ndarray]()
        table: Float[np.ndarray, "columns replications"] = np.full((len(self.columns), end - first), np.nan)
        data = [] if self.source.traced else [self.draw(index) for index in range(first, end)]
        if self.program:
            given = None if self.source.traced else self._stacked(data)
            found, drawn = self.program.run(device, self.settings.seed, self.numbers, indices, given)
            table[[self._places[column] for column in self.program.columns]] = found
            if drawn is not None:
                data = [jax.tree.map(lambda leaf, i=i: leaf[i], drawn) for i in range(end - first)]
        if self.has_untraced_analyses:
            # Left to choose, a fit would change its way of running in mid-study, and its last digits too.
            with self._quiet(), contextlib.nullcontext() if self.source.is_fixed else compilation("always"):
                raised = list(self._run_untraced(indices, data, table, draws, strict))
        for pair in self.pairs:
            place, left, right = map(self._places.__getitem__, pair)
            table[place] = pair.compare(table[left], table[right])
        return Tally.of(first, table, self.columns, self.settings.rows_kept, raised, draws)
