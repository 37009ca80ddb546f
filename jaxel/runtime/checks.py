"""Checks on input that name the place at fault. Traced values pass: their faults become a status."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxel.runtime.precision import AnyArray, is_traced


class RowError(ValueError):
    """A fault in one `row` of the data, counting from 0, and perhaps in one `column`.

    Its message is `before`, that place and `after`. A `brief` one does not say where counting starts.
    """

    def __init__(
        self, before: str, row: Any, after: str = "", column: Any = None, brief: bool = False
    ) -> None:
        super().__init__(before, row, after, column, brief)
        self.before, self.row, self.after, self.column, self.brief = before, int(row), after, column, brief

    def message(self, row: Any, aside: str = "") -> str:
        """With another number for the row, such as the one that it has in a file."""
        column = "" if self.column is None else f", column {self.column!r}"
        return f"{self.before}row {row}{column}{aside}{self.after}"

    def __str__(self) -> str:
        return self.message(
            self.row, "" if self.brief else ", counting from 0" + "," * self.after.startswith(" ")
        )


def surely(condition: Any) -> bool:
    """Whether any entry is known to be true. A traced one is not, so its fault becomes a status."""
    return not is_traced(condition) and bool(np.asarray(condition).any())


def check_finite(values: AnyArray, name: str, columns: Sequence[Any] | None = None) -> None:
    if is_traced(values):
        return
    values = np.atleast_1d(np.asarray(values))
    if not np.isfinite(values).all():
        row, *rest = place = tuple(np.argwhere(~np.isfinite(values))[0].tolist())
        column = place[1:] or None if len(rest) != 1 else columns[rest[0]] if columns else rest[0]
        raise RowError(
            f"{name} has a non-finite value (NaN or infinite): {values[place]} at ",
            row,
            ". Remove that row or replace the value",
            column,
        )


def check_row_multipliers(values: AnyArray, name: str, rows: int) -> None:
    """Counts or sampling weights, with the rows on the last axis."""
    if values.ndim == 0 or values.shape[-1] != rows:
        raise ValueError(
            f"{name} must have one entry for each of the {rows} rows, but has shape {values.shape}"
        )
    if is_traced(values) or values.size == 0:
        return
    values = np.asarray(values)
    if not (values.min() >= 0 and values.max() < np.inf):
        place = np.argwhere(~((values >= 0) & (values < np.inf)))[0]
        raise RowError(
            f"{name} must be finite and non-negative, but ",
            place[-1],
            f" has {values[tuple(place)]}",
            brief=True,
        )
    if values.ndim == 1 and not values.any():
        raise ValueError(f"{name} are all zero, which leaves no rows")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    by_lower_case = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[close[0]]!r}?"
    return f"use one of {', '.join(map(repr, by_lower_case.values()))}"


def check_level(level: float) -> None:
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level}")
