"""Solving one problem in NumPy, so that a first fit need not wait for the solver to compile."""

import functools
import types
from typing import Any

import numpy as np

from jaxel.dual.careful import Outcome, solve_carefully
from jaxel.dual.divergences import Divergence
from jaxel.dual.matrix import Matrix
from jaxel.dual.newton import Progress, iterate
from jaxel.runtime.status import RUNNING, UNDECIDED

_MOST_GUESSED_FALL = 0.95  # Of 1 + λ'g, which must stay positive.


@functools.lru_cache
def _unwrapped(divergence: Divergence) -> Any:
    """Equinox makes a pytree of each method as it is called, which takes longer than the arithmetic."""
    names = "weight", "decay", "totals"
    methods = {name: functools.partial(getattr(type(divergence), name), divergence) for name in names}
    return types.SimpleNamespace(steepness=divergence.steepness, **methods)


def _safe_share(rows: Matrix, guess: Any) -> Any:
    """Of a multiplier that suited other rows: as much as leaves no weight of these extreme."""
    return _MOST_GUESSED_FALL / np.maximum(-rows.project(guess).min(), _MOST_GUESSED_FALL)


def solve_in_numpy(g: Any, counts: Any, divergence: Divergence, careful: bool, guess: Any = None) -> Outcome:
    """As `primitive.find_multiplier`, within `on_host`. Newton's method starts near any `guess`."""
    if counts is not None:
        g, counts = g * np.sign(counts)[:, None], np.where(counts < 0, np.nan, counts)
    rows, q = Matrix.of(g, counts), g.shape[1]
    for multiplier in [*([] if guess is None else [guess * _safe_share(rows, guess)]), np.zeros(q)]:
        start = Progress._make([multiplier, np.int32(RUNNING), np.int32(0)])
        end, totals = iterate(rows, _unwrapped(divergence), start, lambda running: running)
        if end.status != UNDECIDED:
            break
    if careful and end.status == UNDECIDED:
        return solve_carefully(g, counts, divergence)
    return Outcome._make([end.multiplier, np.array(totals), end.status, np.ones(q, bool)])
