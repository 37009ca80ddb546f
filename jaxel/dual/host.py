"""One problem's rows in NumPy, so that a first fit need not wait for the solver to compile."""

import dataclasses
import functools
import types
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxel.dual.divergences import Divergence
from jaxel.dual.newton import Progress, iterate
from jaxel.dual.rows import Rows, relative_pivot
from jaxel.runtime.status import RUNNING, UNDECIDED

_MOST_GUESSED_FALL = 0.95  # Of 1 + λ'g, which must stay positive.


@dataclasses.dataclass(frozen=True)
class NumPyRows(Rows):
    columns: Float[np.ndarray, "q n"]

    def project(self, vector: Any) -> Any:
        return vector @ self.columns

    def total(self, values: Any) -> Any:
        return self.counted(values).sum()

    def total_log1p(self, values: Any) -> Any:
        return self.total(np.log1p(values))

    def total_expm1(self, values: Any) -> Any:
        return self.total(np.expm1(values))

    def reach(self, values: Any) -> list[Any]:
        return [-values.min(), values.max()]

    def system(self, weight: Any, curvature: Any, factor: Any, reuse: Any) -> list[Any]:
        return [
            self.columns @ self.counted(weight),
            (self.columns * self.counted(curvature)) @ self.columns.T,
        ]

    @staticmethod
    def solve(system: list[Any]) -> tuple[Any, Any, None]:
        moments, curvature = system
        try:
            pivots = np.linalg.cholesky(curvature).diagonal() ** 2
            direction = np.linalg.solve(curvature, moments)
        except np.linalg.LinAlgError:
            return moments * np.nan, np.float64(0), None
        return direction, relative_pivot(pivots, curvature.diagonal()).min(), None


@functools.lru_cache
def _unwrapped(divergence: Divergence) -> Any:
    """Equinox makes a pytree of each method as it is called, which takes longer than the arithmetic."""
    names = "weight", "decay", "totals"
    methods = {name: functools.partial(getattr(type(divergence), name), divergence) for name in names}
    return types.SimpleNamespace(steepness=divergence.steepness, **methods)


def _safe_share(rows: NumPyRows, guess: Any) -> Any:
    """Of a multiplier that suited other rows: as much as leaves no weight of these extreme."""
    return min(1, _MOST_GUESSED_FALL / max(-rows.project(guess).min(), _MOST_GUESSED_FALL))


def solve_in_numpy(g: Any, counts: Any, divergence: Divergence, guess: Any = None) -> Any:
    """As `primitive.find_multiplier` without care, within `on_host`. Newton's method starts near `guess`."""
    columns, q = np.ascontiguousarray(g.T), g.shape[1]
    if counts is not None:
        columns, counts = columns * np.sign(counts), np.where(counts < 0, np.nan, counts)
    rows = NumPyRows(counts, columns)
    multiplier = np.zeros(q) if guess is None else guess * _safe_share(rows, guess)
    start = Progress._make([multiplier, np.int32(RUNNING), np.int32(0)])
    end, totals = iterate(rows, _unwrapped(divergence), start, lambda running: running)
    if guess is not None and end.status == UNDECIDED:
        return solve_in_numpy(g, counts, divergence)
    return end.multiplier, np.array(totals), end.status, np.ones(q, bool)
