"""Running part of a cell in another process, which builds the cell again from its settings."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from jaxel.runtime.precision import float64_scope
from jaxel.studies.config.reading import CellSettings
from jaxel.studies.config.workspace import Workspace
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.identity import VERSIONS, digests_of
from jaxel.studies.running.program import BatchProgram, Numbers
from jaxel.studies.running.sharing import shape_of_code
from jaxel.studies.storage.manifest import differences, listed
from jaxel.studies.storage.tally import Tally, joined

_MOST_KEPT = 8


def chunks(span: range, size: int) -> Iterator[range]:
    """Cut at multiples of `size`, so that a resumed run has the same chunks as an unbroken one."""
    for first in range(span.start - span.start % size, span.stop, size):
        yield range(max(first, span.start), min(first + size, span.stop))


class Order(NamedTuple):
    """What another process needs to build a cell, and to check that it has built the same."""

    run: str
    places: tuple[Path, Path]
    references: list[str]
    settings: CellSettings
    chunk: int
    numbers: Numbers
    digests: dict[str, str]
    versions: dict[str, str]

    @classmethod
    def of(cls, cell: Cell, run: str) -> "Order":
        about = cell.workspace.places, cell.workspace.references, cell.settings, cell.chunk, cell.numbers
        return cls(run, *about, digests_of(cell), VERSIONS)


class _Bench:
    """The cells and compiled code that a worker keeps between the tasks of one run."""

    def __init__(self) -> None:
        self.lock, self._run, self._exits = threading.RLock(), "", contextlib.ExitStack()
        atexit.register(self._exits.close)

    def cell(self, order: Order) -> Cell:
        if order.run != self._run:  # The user's code may have been edited since the last.
            self._exits.close()
            self._run, self._workspace = order.run, Workspace(*order.places, order.references)
            self._exits.enter_context(self._workspace.active())
            self._cells: dict[str, Cell] = {}
            self._programs: dict[str, BatchProgram | None] = {}
        if (name := repr(order)) not in self._cells:
            self._cells[name] = self._build(order)
        for kept in self._cells, self._programs:
            if len(kept) > _MOST_KEPT:
                del kept[next(iter(kept))]
        return self._cells[name]

    def _build(self, order: Order) -> Cell:
        cell = Cell({}, order.settings, self._workspace)
        cell.chunk = order.chunk
        leaves = enumerate(jax.tree.leaves(cell.traced_recipe))
        fixed = [order.numbers[place].dtype if place in order.numbers else leaf for place, leaf in leaves]
        if (name := repr((shape_of_code(cell), fixed))) not in self._programs:
            self._programs[name] = cell.build_program(order.numbers)
        cell.adopt(self._programs[name], order.numbers)
        here = digests_of(cell) | VERSIONS
        if different := differences(order.digests | order.versions, here):
            raise ValueError(
                f"a worker has another version of {listed(different)} than this run began with. A value that "
                "differs at each import, such as a time or an unseeded generator, belongs inside a function"
            )
        return cell


_BENCH = _Bench()


def end_with(parent: int) -> None:
    """A worker must not outlive a run that was killed."""

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(parent).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def run_order(order: Order, span: range) -> tuple[Tally, float]:
    """With the seconds that it took."""
    with float64_scope():
        with _BENCH.lock:
            cell = _BENCH.cell(order)
        with _BENCH.lock if cell.calls_python else contextlib.nullcontext():
            began, device = time.monotonic(), jax.local_devices()[0]
            tally = joined(cell.run(part.start, part.stop, device) for part in chunks(span, cell.chunk))
            return tally, time.monotonic() - began
