"""The compiled code that runs a batch of replications. Cells that differ only in numbers share one."""

import contextlib
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxel.runtime.compat import must_run_alone
from jaxel.runtime.cores import ONE_CORE
from jaxel.runtime.execute import Effort, each_until_decided, in_chunks
from jaxel.runtime.padding import padded_chunk
from jaxel.studies.analyses.base import Reported
from jaxel.studies.config.workspace import Workspace
from jaxel.studies.running.trial import (
    ANALYSIS,
    DATA,
    SETTINGS,
    Recipe,
    Trial,
    in_analysis,
    in_data,
    replication_key,
)
from jaxel.studies.storage.columns import Column

Numbers = dict[int, np.generic]
"""The settings that are arguments of the compiled code, by their places among the recipe's leaves."""

_WORKING_BYTES = 2**28  # For each thread on a CPU.
_SHARE_OF_A_DEVICE = 0.2
_FEWEST_RETRIED = 16
_RETRIED_ONE_IN = 64
_ONE_AT_A_TIME = threading.Lock()


class BatchProgram:
    """Building one traces it, which checks its analyses. It compiles when it is first needed."""

    def __init__(
        self,
        recipe: Recipe,
        numbers: Numbers,
        workspace: Workspace,
        batch: int,
        given_data: PyTree[jax.ShapeDtypeStruct] | None,
        returns_data: bool,
    ) -> None:
        self._recipe, self._numbers, self._workspace = recipe, numbers, workspace
        self._batch, self._given_data, self._returns_data = batch, given_data, returns_data
        self.columns: list[Column] = []
        self.asked: dict[str, dict[str, Reported]] = {}
        self.bases_of_evidence: dict[str, Any] = {}
        self._traced = self._trace(Effort.PLAIN, batch)
        self._statuses = [place for place, column in enumerate(self.columns) if column.quantity == "status"]
        self._executables: dict[tuple[Effort, jax.Device], tuple[Any, int]] = {}
        self._compiling = threading.Lock()
        self.runs_alone = False
        """Known once it has compiled."""

    def _replicate(
        self, effort: Effort, seed: Array, numbers: dict[int, Array], index: Array, data: Any
    ) -> tuple[Float[Array, " columns"], Any]:
        leaves, structure = jax.tree.flatten(self._recipe)
        recipe = jax.tree.unflatten(
            structure, [numbers.get(place, leaf) for place, leaf in enumerate(leaves)]
        )
        trial = Trial(recipe, self._workspace, replication_key(seed, SETTINGS, index))
        if data is None:
            with in_data():
                data = trial.source.draw(replication_key(seed, DATA, index))
        key, row = replication_key(seed, ANALYSIS, index), dict[Column, Any]()
        for analysis in trial.analyses:
            with in_analysis(analysis.name):
                row |= analysis.record(analysis.find(key, data, effort))
            self.asked[analysis.name] = analysis.asked
            self.bases_of_evidence[analysis.name] = analysis.basis_of_evidence
        self.columns = list(row)
        return jnp.array(list(row.values()), float), data if self._returns_data else None

    def _trace(self, effort: Effort, batch: int) -> Any:
        def replications(seed: Array, numbers: dict[int, Array], *rows: Any) -> tuple[Array, Any]:
            replicate = functools.partial(self._replicate, effort, seed, numbers)
            if batch > 1:
                return jax.vmap(replicate, out_axes=(1, 0))(*rows)
            # Under `vmap` every branch runs, however rarely it is needed.
            row, data = replicate(*jax.tree.map(lambda leaf: leaf[0], rows))
            return row[:, None], jax.tree.map(lambda leaf: leaf[None], data)

        data = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), self._given_data)
        return jax.jit(replications).trace(np.int64(0), self._numbers, np.arange(batch), data)

    def _compile(self, effort: Effort, device: jax.Device) -> tuple[Any, int]:
        batch, traced = self._batch, self._traced
        if effort == Effort.FULL:
            batch = min(batch, max(_FEWEST_RETRIED, batch // _RETRIED_ONE_IN))
            traced = self._trace(effort, batch)
        room = _SHARE_OF_A_DEVICE * (device.memory_stats() or {}).get("bytes_limit", 0) or _WORKING_BYTES
        while True:
            with jax.default_device(device):
                alone = must_run_alone(traced)
                compiled = traced.lower().compile(None if alone else ONE_CORE)
            self.runs_alone |= alone
            if batch == 1 or (excess := compiled.memory_analysis().temp_size_in_bytes / room) <= 1:
                return compiled, batch
            batch = max(1, int(batch / max(excess, 2)))
            traced = self._trace(effort, batch)

    def executable(self, device: jax.Device, effort: Effort = Effort.PLAIN) -> tuple[Any, int]:
        """With the size of its batch, which fits the device's memory."""
        if (effort, device) not in self._executables:
            with self._compiling:
                if (effort, device) not in self._executables:
                    self._executables[effort, device] = self._compile(effort, device)
        return self._executables[effort, device]

    def release(self) -> None:
        self._executables = {}

    def run(
        self, device: jax.Device, seed: int, numbers: Numbers, indices: Int[np.ndarray, " count"], data: Any
    ) -> tuple[Float[np.ndarray, "columns count"], Any]:
        """The quick code settles most replications. Only the rest pay for the full effort."""

        def attempt(effort: Effort, chosen: Any) -> tuple[Float[np.ndarray, "count columns"], Any]:
            rows = jax.tree.map(lambda leaf: leaf[chosen], (indices, data))
            (compiled, batch), count = self.executable(device, effort), len(rows[0])

            def run_batch(first: int) -> Any:
                given = jax.tree.map(lambda leaf: padded_chunk(leaf, first, batch), rows)
                with _ONE_AT_A_TIME if self.runs_alone else contextlib.nullcontext():
                    table, drawn = jax.tree.map(np.asarray, compiled(np.int64(seed), numbers, *given))
                return table.T, drawn

            found = in_chunks(run_batch, count, batch, alone=True)  # Each core has a chunk of its own.
            return jax.tree.map(lambda leaf: np.require(leaf, requirements="W"), found)

        table, drawn = each_until_decided(attempt, status=lambda found: found[0][:, self._statuses])
        return table.T, drawn
