"""Choosing each cell's chunk size, and finding the cells that can share compiled code."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxel.runtime.cores import default_platform
from jaxel.studies.config.settings import in_cell
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.program import Numbers

_FEWEST_CHUNKS = 64  # So that every worker has some, however many there are.
_LARGEST_UNTRACED_CHUNK = 32
_QUICK_BATCHES = 8  # In a chunk, to hide the cost of its sums.


def default_chunk(cell: Cell) -> int:
    # A power of two, so that a somewhat longer run can use the same compiled code.
    share = 1 << max((cell.replications // _FEWEST_CHUNKS).bit_length() - 1, 0)
    if cell.calls_python:
        return min(share, _LARGEST_UNTRACED_CHUNK, cell.largest_batch)
    is_quick = default_platform() == "cpu" and all(analysis.cost == 1 for analysis in cell.analyses)
    return min(share, cell.largest_batch * (_QUICK_BATCHES if is_quick else 1))


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float)


def shape_of_code(cell: Cell) -> str:
    """All that decides a cell's compiled code, apart from the numbers among its settings."""
    words = jax.tree.map(lambda leaf: None if _is_number(leaf) else leaf, cell.traced_recipe)
    return repr((words, cell.data_shape, cell.chunk, cell.has_untraced_analyses))


def _grouped(cells: Iterable[Cell], key: Callable[[Cell], Hashable]) -> Iterable[list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return groups.values()


def _share(cells: Sequence[Cell]) -> None:
    leaves = {cell: jax.tree.leaves(cell.traced_recipe) for cell in cells}
    by_place = enumerate(zip(*leaves.values(), strict=True))
    varying = {place: np.array(values) for place, values in by_place if len(set(values)) > 1}

    def numbers(position: int, places: Iterable[int]) -> Numbers:
        return {place: varying[place][position] for place in places}

    def try_tracing(places: Iterable[int]) -> list:
        """Empty if one of these numbers is needed while tracing, as for a shape or an `if`."""
        with contextlib.suppress(Exception):
            return [cells[0].build_program(numbers(0, places))]
        return []

    with in_cell(cells[0].point):
        built = try_tracing(varying) if varying else [cells[0].build_program({})]
    if not built:
        needed = [place for place in varying if len(varying) == 1 or not try_tracing([place])] or varying
        for group in _grouped(cells, lambda cell: tuple(leaves[cell][place] for place in needed)):
            _share(group)
        return
    for position, cell in enumerate(cells):
        with in_cell(cell.point):
            cell.adopt(built[0], numbers(position, varying))


def share_programs(cells: Sequence[Cell]) -> None:
    for group in _grouped(cells, shape_of_code):
        _share(group)
