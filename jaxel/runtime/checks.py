"""Checks on input that name the place at fault. Traced values pass: their faults become a status."""

import numpy as np

from jaxel.runtime.precision import AnyArray, is_traced


def check_finite(values: AnyArray, name: str) -> None:
    if is_traced(values):
        return
    values = np.atleast_1d(np.asarray(values))
    if not np.isfinite(values).all():
        place = np.argwhere(~np.isfinite(values))[0]
        where = f"row {place[0]}" + (f", column {', '.join(map(str, place[1:]))}" if len(place) > 1 else "")
        raise ValueError(
            f"{name} has a non-finite value (NaN or infinite): {values[tuple(place)]} at {where}, "
            "counting from 0. Remove that row or replace the value"
        )


def check_row_multipliers(values: AnyArray, name: str, rows: int) -> None:
    """Counts or sampling weights, with the rows on the last axis."""
    if values.ndim == 0 or values.shape[-1] != rows:
        raise ValueError(f"{name} must have one entry for each of the {rows} rows, but has shape {values.shape}")
    if is_traced(values) or values.size == 0:
        return
    values = np.asarray(values)
    if not (values.min() >= 0 and values.max() < np.inf):
        place = np.argwhere(~((values >= 0) & (values < np.inf)))[0]
        raise ValueError(
            f"{name} must be finite and non-negative, but row {place[-1]} has {values[tuple(place)]}"
        )
    if values.ndim == 1 and not values.any():
        raise ValueError(f"{name} are all zero, which leaves no rows")
