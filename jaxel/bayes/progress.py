"""A progress bar on standard error, which appears only once a run has been going for a while."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxel.runtime.arrays import is_on_host

_PATIENCE = 2.0  # Seconds after the first step, which includes compiling.
_POINTS_A_STEP = 2**14


class Meter:
    """A context manager. `wanted` None shows the bar in a terminal or notebook only."""

    def __init__(self, wanted: bool | None = False) -> None:
        self._wanted, self._done = wanted, 0.0
        self._started: float | None = None
        self._bar: Any = None

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def advance(self, share: float) -> None:
        """By this share of the whole run."""
        self._done += share
        self._started = self._started or time.monotonic()
        if self._bar is None and (
            self._wanted or (self._wanted is None and time.monotonic() - self._started > _PATIENCE)
        ):
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True)
            hidden = not (self._wanted or console.is_terminal or console.is_jupyter)
            self._bar = Progress(console=console, transient=not self._wanted, disable=hidden)
            self._bar.add_task("sampling", total=1)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=round(self._done, 9))

    def in_steps(self, function: Callable[[Any], Any], points: Any) -> Any:
        """`function(points)`, a part at a time if it is not traced."""
        if not is_on_host():
            return function(points)
        parts = []
        for part in np.split(np.asarray(points), range(_POINTS_A_STEP, len(points), _POINTS_A_STEP)):
            parts.append(function(part))
            self.advance(len(part) / len(points))
        return np.concatenate(parts)


SILENT = Meter()
