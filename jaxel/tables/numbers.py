"""Numbers as people write them. A spelling with two readings is refused, unless the file settles it."""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxel.tables.options import how_to_set

TEXT = "string[pyarrow]"
MISSING_WORDS = ("", "na", "n/a", "n.a.", "nan", "<na>", "null", ".", "..", "#n/a")

_OTHER_MARK = {".": ",", ",": "."}
_CURRENCY = "[$€£¥₹]"
_TWO_READINGS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 200, 50


def _number(mark: str) -> str:
    """The pattern of a number with this decimal mark."""
    group = f"[{_OTHER_MARK[mark]} '’]"
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
    return f"[-+]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def matches(cells: pd.Series, pattern: str) -> pd.Series:
    return cells.str.fullmatch(f"(?:{pattern})").fillna(False).astype(bool)


def is_text(cells: pd.Series) -> bool:
    return cells.dtype.kind not in "biuf"


def first(cells: pd.Series, where: pd.Series) -> str:
    """The first such cell, for a message."""
    row = where.idxmax()
    return f"column {cells.name!r} has {str(cells[row])[:80]!r} in row {row}"


def as_unambiguous_text(value: Any, mark: str) -> str:
    """A spreadsheet's cell. A true number must not be taken for one with a thousands separator."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = repr(value).removesuffix(".0")
    return (text + "0" * bool(re.fullmatch(_TWO_READINGS, text))).replace(".", mark)


def as_text(cells: pd.Series, missing_words: Collection[str] = MISSING_WORDS) -> pd.Series:
    """Trimmed, and NA where a value is missing."""
    cells = cells.astype(TEXT).str.strip()
    if not matches(cells.dropna(), "[ -~]*").all():
        cells = cells.str.normalize("NFC")  # An accented letter can be stored in two ways.
    return cells.mask(cells.str.lower().isin(missing_words))


def plain(cells: pd.Series) -> pd.Series:
    """With ASCII digits, signs and spaces, and without a currency sign that is the same throughout."""
    if matches(cells.dropna(), "[ -#%-~]*").all():
        return cells
    cells = cells.str.normalize("NFKC").str.replace("[−–]", "-", regex=True)
    signs = cells.str.extract(f"({_CURRENCY})", expand=False).dropna().unique()
    return cells.str.replace(f" ?{_CURRENCY} ?", "", regex=True) if len(signs) == 1 else cells


def is_number(cells: pd.Series) -> pd.Series:
    return matches(cells, f"{_number('.')}|{_number(',')}")


def _only_with(mark: str, cells: pd.Series) -> pd.Series:
    """Which cells are numbers with this decimal mark, and not with the other."""
    return matches(cells, _number(mark)) & ~matches(cells, _number(_OTHER_MARK[mark]))


def marks_shown(columns: Iterable[pd.Series]) -> set[str]:
    """The decimal marks that the tops of some columns of numbers leave no doubt about."""
    tops = [
        as_text(cells.iloc[:_SAMPLED_ROWS]).dropna() for cells in itertools.islice(columns, _SAMPLED_COLUMNS)
    ]
    return {mark for top in tops if is_number(top).all() for mark in ".," if _only_with(mark, top).any()}


def decimal_mark(cells: pd.Series, elsewhere: Iterable[pd.Series], separator: str | None) -> str:
    """Of a column of numbers. A mark separates thousands only if the column itself proves that it does."""
    proofs = {mark: proof for mark in ".," if (proof := _only_with(mark, cells)).any()}
    if len(proofs) == 2:
        rarer = min(proofs.values(), key=lambda proof: proof.sum())
        raise ValueError(f"{first(cells, rarer)}, but other rows have the other decimal mark; use one")
    doubtful = matches(cells, _TWO_READINGS)
    if not doubtful.any():
        return next(iter(proofs), ".")
    used = {mark for mark in ".," if cells[doubtful].str.contains(mark, regex=False).any()}
    if proofs:
        (mark,) = proofs
        other = f"[{_OTHER_MARK[mark]}]"
        if used == {mark} or matches(cells[~doubtful], f".*{other}.*").any():
            return mark
        doubtful &= matches(cells, f".*{other}.*")
    elif used == {"."} and separator == ",":
        return "."
    elif len(used) == 1:
        shown = marks_shown(elsewhere)
        by_default = used == {"."} and not shown and separator != ";"
        # Beside 987, the number 1.234 may well be the next thousand.
        if (shown == used or by_default) and not matches(cells, "[-+]?[1-9][0-9]{2}").any():
            return used.pop()
    raise ValueError(
        f"{first(cells, doubtful)}, which is ambiguous: the mark could separate decimals or thousands. "
        f"Give the decimal mark with {how_to_set('decimal', '.', ',')}"
    )


def parse(cells: pd.Series, mark: str) -> pd.Series:
    """Floats, with NaN where a cell is missing or is not a number with this decimal mark."""
    valid = matches(cells, _number(mark))
    digits = cells[valid].str.replace(f"[{_OTHER_MARK[mark]} '’]", "", regex=True).str.replace(mark, ".")
    values = np.full(len(cells), np.nan)
    values[valid] = np.array(digits.tolist(), float)
    return pd.Series(values, cells.index, name=cells.name)
