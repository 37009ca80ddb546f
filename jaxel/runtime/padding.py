"""Rounding shapes up, so that data of nearby sizes share compiled code."""

import math

import numpy as np

_ALIGNMENT = 64  # XLA's CPU backend uses an array so aligned in place, and copies any other, slowly.


def padded_size(size: int) -> int:
    """Two sizes per doubling; more above 4096, where the wasted rows cost more than a compilation."""
    if size <= 8:
        return 8
    step = 2 ** ((size - 1).bit_length() - (2 if size <= 4096 else 4))
    return math.ceil(size / step) * step


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def pad_rows(values: np.ndarray, rows: int) -> np.ndarray:
    """Repeats the first row up to `rows`. A real row is safe in any function of the data; zeros are not."""
    padded = aligned_empty((rows, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    padded[len(values) :] = values[0]
    return padded
