"""Rounding shapes up, so that data of nearby sizes share compiled code."""

import contextlib
import math
import queue
from collections.abc import Iterator

import numpy as np
from jaxtyping import Array, Shaped

from jaxel.runtime.arrays import xp

_ALIGNMENT = 64  # XLA's CPU backend uses an array so aligned in place, and copies any other, slowly.
_WORTH_ALIGNING = 2**15
_LARGEST_KEPT = 2**26

_spare_buffers: queue.LifoQueue[np.ndarray] = queue.LifoQueue()


def padded_size(size: int) -> int:
    """Two sizes per doubling; more above 4096, where the wasted rows cost more than a compilation."""
    if size <= 8:
        return 8
    step = 2 ** ((size - 1).bit_length() - (2 if size <= 4096 else 4))
    return math.ceil(size / step) * step


def padded_model_size(size: int) -> int:
    """One size per doubling for usual samples, where a fit takes a millisecond and compiling it seconds."""
    return 2 ** (size - 1).bit_length() if 64 < size <= 512 else padded_size(size)


def padded_chunk(values: np.ndarray, start: int, size: int) -> np.ndarray:
    """`size` rows from `start`. Past the end, the last is repeated."""
    if start + size <= len(values):
        return values[start : start + size]
    return values[np.minimum(np.arange(start, start + size), len(values) - 1)]


def in_groups(
    values: Shaped[Array, "n ..."], size: int, mode: str = "edge"
) -> Shaped[Array, "groups size ..."]:
    """Traced or on the host. The last group is filled up as by `numpy.pad`: by default, with copies."""
    widths = [(0, -len(values) % size)] + [(0, 0)] * (values.ndim - 1)
    return xp.pad(values, widths, mode).reshape(-1, size, *values.shape[1:])


def _aligned(buffer: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


@contextlib.contextmanager
def scratch(shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """An uninitialised array that XLA can use in place. Its memory is lent again afterwards, because
    the page faults of fresh memory cost more than a solve."""
    size = math.prod(shape) * dtype.itemsize + _ALIGNMENT
    try:
        buffer = _spare_buffers.get_nowait()
    except queue.Empty:
        buffer = np.empty(0, np.uint8)
    if len(buffer) < size:
        buffer = np.empty(size, np.uint8)
    yield _aligned(buffer, shape, dtype)
    if len(buffer) <= _LARGEST_KEPT:
        _spare_buffers.put(buffer)


def pad_rows(values: np.ndarray, rows: int) -> np.ndarray:
    """Repeats the first row up to `rows`. A real row is safe in any function of the data; zeros are not."""
    shape = (rows, *values.shape[1:])
    if values.nbytes < _WORTH_ALIGNING:
        padded = np.empty(shape, values.dtype)
    else:
        padded = _aligned(
            np.empty(math.prod(shape) * values.itemsize + _ALIGNMENT, np.uint8), shape, values.dtype
        )
    padded[: len(values)] = values
    padded[len(values) :] = values[0]
    return padded
