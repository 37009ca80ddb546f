"""Candidates for one parameter: a grid that is fine wherever the posterior has mass.

A search adds nodes in rounds: the guesses, a ladder from the best of them over every order of magnitude, a
finer ladder, and then nodes in the cells that may hold the most mass. It uses no slopes and no unit, so
walls, cusps and distant modes do no harm.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

NODES_PER_ROUND = 64

_MOST_ROUNDS = 12
_LADDER_ROUNDS = 3
_FINE_RATIO = 4
_NEGLIGIBLE_HEIGHT = 30  # Below the top, in logarithms.
# The search ends when cells' higher and lower ends give nearly the same mass, and no cell holds much of it.
_LARGEST_MASS_RATIO = 1.5
_LARGEST_SHARE = 0.1

LogDensity = Callable[[Float[Array, " m"]], Float[Array, " m"]]


class _Grid(NamedTuple):
    nodes: Float[Array, " nodes"]
    """In order. Places not yet filled hold infinity."""
    heights: Float[Array, " nodes"]
    rounds: Int[Array, ""]

    def masses(self, end: Callable) -> Float[Array, " cells"]:
        """Of the cells, at the height of the `end` of each, in units of the largest that any may have."""
        widths = jnp.log(jnp.where(jnp.isfinite(self.nodes[1:]), jnp.diff(self.nodes), 0))
        heights = self.heights - self.heights.max()
        unit = (widths + jnp.maximum(heights[1:], heights[:-1])).max()
        return jnp.exp(widths + end(heights[1:], heights[:-1]) - unit)

    def is_resolved(self) -> Bool[Array, ""]:
        most, least = self.masses(jnp.maximum).sum(), self.masses(jnp.minimum).sum()
        return ~((most > _LARGEST_MASS_RATIO * least) | (most < 1 / _LARGEST_SHARE))

    def spread(self, count: int) -> Float[Array, " count"]:
        """Points in order. Cells get them by the root of their mass, which leaves enough for the tails."""
        totals = jnp.cumsum(jnp.pad(jnp.sqrt(self.masses(jnp.maximum)), (1, 0)))
        levels = ((np.arange(count) + 0.5) / count).astype(totals.dtype) * totals[-1]
        cell = jnp.searchsorted(totals, levels) - 1
        part = (levels - totals[cell]) / (totals[cell + 1] - totals[cell])
        return self.nodes[cell] + part * (self.nodes[cell + 1] - self.nodes[cell])

    def ladder(self) -> Float[Array, " round"]:
        """Rungs on both sides of the best node: the first time coarse, and then as far as there is mass."""
        dtype, rungs = self.nodes.dtype, NODES_PER_ROUND // 2
        best, sides = self.nodes[self.heights.argmax()], np.array([[-1], [1]], self.nodes.dtype)
        largest = float(jnp.finfo(dtype).max) ** 0.98
        distances = sides * (self.nodes - best)
        last_high = jnp.where(self.heights > self.heights.max() - _NEGLIGIBLE_HEIGHT, distances, 0).max(1)
        reach = jnp.where(distances > last_high[:, None], distances, largest).min(1, keepdims=True)
        fine = reach * (1 / _FINE_RATIO ** np.arange(1.0, rungs + 1)).astype(dtype)
        coarse = np.geomspace(1 / largest, largest, rungs).astype(dtype)
        return (best + sides * jnp.where(self.rounds == 1, coarse, fine)).ravel()


def adaptive_grid(
    log_density: LogDensity, guesses: Float[Array, " guesses"], count: int
) -> tuple[Float[Array, " count"], Float[Array, " count"]]:
    """The midpoints of `count` cells, and the logarithms of their widths. Without any mass, NaN."""
    guesses = jnp.tile(guesses, math.ceil(NODES_PER_ROUND / len(guesses)))[:NODES_PER_ROUND]

    def add_nodes(grid: _Grid) -> _Grid:
        new = jnp.where(grid.rounds < _LADDER_ROUNDS, grid.ladder(), grid.spread(NODES_PER_ROUND))
        new = jnp.where(grid.rounds == 0, guesses, new)
        heights, usable = log_density(new), jnp.isfinite(new)
        found = jnp.where(usable, new, jnp.inf), jnp.where(usable & jnp.isfinite(heights), heights, -jnp.inf)
        nodes, heights = (
            lax.dynamic_update_slice(old, more, [grid.rounds * NODES_PER_ROUND])
            for old, more in zip(grid[:2], found, strict=True)
        )
        order = jnp.argsort(nodes, stable=False)
        return _Grid(nodes[order], heights[order], grid.rounds + 1)

    def goes_on(grid: _Grid) -> Array:
        return (grid.rounds < _LADDER_ROUNDS) | ((grid.rounds < _MOST_ROUNDS) & ~grid.is_resolved())

    empty = jnp.full(_MOST_ROUNDS * NODES_PER_ROUND, jnp.inf, guesses.dtype)
    edges = lax.while_loop(goes_on, add_nodes, _Grid(empty, -empty, jnp.int32(0))).spread(count + 1)
    return edges[:-1] / 2 + edges[1:] / 2, jnp.log(jnp.maximum(jnp.diff(edges), 0))
