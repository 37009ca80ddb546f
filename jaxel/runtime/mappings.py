"""Keeping compiled code within Linux's limit on memory mappings.

XLA maps a few hundred regions for each function that it compiles, JAX keeps them all, and at the limit the
process dies without a message. A long session with a hundred different models would get there.
"""

import contextlib
import gc
import inspect
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CROWDED = 0.7
"""The share of the limit at which compiled code is released."""

_WORTH_RELEASING = 0.1  # Growth since the last release, lest other code's mappings cost ours at every look.
_INTERVAL = 2.0  # Seconds. Too little can be compiled in this time to use up the rest.
_NEARLY_FULL = 0.9

_next_look = 0.0
_left_by_release = 0.0


def share_in_use() -> float:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        return Path("/proc/self/maps").read_bytes().count(b"\n") / limit
    except OSError:  # Other systems have no such limit.
        return 0.0


def _own_values() -> Iterator[Any]:
    """What jaxel's modules hold, with what their decorators have wrapped."""
    for name, module in list(sys.modules.items()):
        for value in list(vars(module).values()) if name.startswith("jaxel.") else ():
            yield value
            if inspect.isfunction(value):
                with contextlib.suppress(ValueError):  # An empty cell.
                    yield from (cell.cell_contents for cell in value.__closure__ or ())


def release_own_code() -> None:
    """This changes no result, and what is needed again is compiled again. The user's own code stays."""
    for value in _own_values():
        for clear in "clear_cache", "cache_clear":  # Of `jit`, and of `functools`, which may hold programs.
            if hasattr(type(value), clear) and not str(value.__module__).startswith("jax."):
                getattr(value, clear)()
    gc.collect()


def release_code_if_crowded() -> None:
    global _next_look, _left_by_release
    if time.monotonic() < _next_look:
        return
    _next_look = time.monotonic() + _INTERVAL
    share = share_in_use()
    _left_by_release = min(_left_by_release, share)
    enough = min(_WORTH_RELEASING, (1 - _left_by_release) / 2)
    if share > max(CROWDED, _left_by_release + enough):
        release_own_code()
        if (_left_by_release := share_in_use()) > _NEARLY_FULL:
            warnings.warn(
                "code other than jaxel's has nearly all the memory mappings that Linux allows, and the "
                "process will die at the limit. Call jax.clear_caches(), or raise vm.max_map_count",
                RuntimeWarning,
                stacklevel=2,
            )
