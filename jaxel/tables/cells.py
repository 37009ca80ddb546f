"""A table as its file has it, before any cell is taken for a number, a label or a missing value."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import pandas as pd

from jaxel.tables.numbers import TEXT

_ROWS_AT_ONCE = 2**15


class Sheet(NamedTuple):
    names: list[str]
    body: pd.DataFrame
    """A column for each name, by position. The index has the file's own row numbers."""
    separator: str | None = None
    """It hints at the decimal mark: semicolons go with decimal commas."""
    short_rows: Sequence[int] = ()
    """Those that end early, so that their values may have shifted."""
    is_typed: bool = False
    """Whether the format has a missing value of its own, so that the text "NA" is only text."""
    value_labels: Mapping[int, Mapping[float, str]] = MappingProxyType({})
    """Stata's, by the column's position."""


def as_frame(rows: Iterator[tuple[int, list[str]]], width: int) -> pd.DataFrame:
    """It is built in parts, because Python's strings are ten times as large. Absent cells are empty."""
    padded = ((number, row[:width] + [""] * (width - len(row))) for number, row in rows)
    parts = []
    while part := dict(itertools.islice(padded, _ROWS_AT_ONCE)):
        parts.append(pd.DataFrame(list(part.values()), list(part), dtype=TEXT))
    return pd.concat(parts) if parts else pd.DataFrame()
