"""Deciding whether a column holds numbers or labels. Damaged numbers must never become labels."""

import contextlib
from collections.abc import Callable, Collection, Iterable

import numpy as np
import pandas as pd

from jaxel.tables import numbers
from jaxel.tables.numbers import first, matches
from jaxel.tables.options import ReadOptions, how_to_set

_DECORATED = r"[-+(<>~≈≤≥]? ?(?:[$€£¥₹]|[A-Z]{3} )? ?-?[0-9][0-9.,' ]*(?:[-)*]| ?[^-+0-9 ]{1,8})?"
_LARGEST_EXACT = 2**53
_MOST_DESCRIPTIONS = 5  # Rows.


def _if_labels(cells: pd.Series) -> str:
    return f"If its values are labels, say so with {how_to_set('labels', str(cells.name))}"


def _is_mostly(cells: pd.Series, where: pd.Series) -> bool:
    """By rows or by distinct values, since one word such as "none" may fill most rows of a measurement."""
    if not where.any():
        return False
    return bool(2 * where.sum() >= cells.count() or 2 * cells[where].nunique() > cells.nunique())


def _check_labels(cells: pd.Series, plain: pd.Series) -> None:
    if _is_mostly(cells, decorated := matches(plain, _DECORATED)):
        raise ValueError(
            f"{first(cells, decorated & ~numbers.is_number(plain))}. Save numbers without units or other "
            f"signs, as 1234.5. {_if_labels(cells)}"
        )
    levels = cells.dropna().drop_duplicates()
    folded = plain[levels.index].str.lower().str.rstrip(".")
    if (respelt := folded.duplicated()).any():
        earlier = levels[folded == folded[respelt.idxmax()]].iloc[0]
        raise ValueError(
            f"{first(levels, respelt)}, but {earlier!r} above it. Spell them alike, or if they differ, "
            f"keep the labels as written with {how_to_set('labels', str(cells.name))}"
        )


def _kept_apart(cells: pd.Series, values: pd.Series) -> pd.Series:
    """`values`, unless as floats two long IDs have become one."""
    if (long := values.abs() >= _LARGEST_EXACT).any():
        written = cells[long].drop_duplicates()
        written = written[matches(written.astype(numbers.TEXT), "-?[0-9]+")]
        if (merged := values[written.index].duplicated()).any():
            raise ValueError(
                f"{first(written, merged)}, which has too many digits to be told from another value. "
                f"{_if_labels(cells)}"
            )
    return values


def _as_written(cells: pd.Series, literal: bool) -> pd.Series:
    """With `literal`, "NA" among words is one of them, such as Namibia. Among numbers it is still missing."""
    text = numbers.as_text(cells)
    if not literal or _is_true_or_false(text) or _is_mostly(text, numbers.is_number(numbers.plain(text))):
        return text
    return numbers.as_text(cells, missing_words=[""])


def _is_true_or_false(text: pd.Series) -> bool:
    return bool(text.dropna().str.lower().isin(["true", "false"]).all())


def _is_factor(cells: pd.Series) -> bool:
    return isinstance(cells.dtype, pd.CategoricalDtype)


def _advice_on_words(cells: pd.Series, numeric: pd.Series, skipped: int) -> str:
    """Words that come only before the first number are most likely descriptions or units."""
    above = int(numeric.to_numpy().argmax())
    if above <= _MOST_DESCRIPTIONS and (numeric | cells.isna()).iloc[above:].all():
        skip = how_to_set("skip", skipped + above)
        return f"Correct the cell, or if rows below the header describe the columns, use {skip}"
    word = str(cells[cells.notna() & ~numeric].iloc[0])[:80]
    return f"Correct the cell, or if it means no value, say {how_to_set('na', word)}"


def without_values(cells: pd.Series, absent: Collection[str | float]) -> pd.Series:
    """NA wherever a cell is one of those words, or one of those numbers however it is spelt."""
    if not absent:
        return cells
    words = pd.Series(list(map(str, absent)), dtype=numbers.TEXT).str.strip()
    codes = numbers.parse(words, ".").dropna()
    if not numbers.is_text(cells):
        return cells.mask(cells.isin(codes))
    text = numbers.as_text(cells, missing_words=[""])
    values = numbers.parse(numbers.plain(text).str.replace(r",(\d\d?)$", r".\1", regex=True), ".")
    return cells.mask(text.isin(words) | values.isin(codes))


def as_labels(cells: pd.Series, literal: bool, read_values: Callable[..., pd.Series]) -> pd.Series:
    """Numbers stay numbers, so that level 2 comes before level 10, unless that would merge 1.1 and 1.10."""
    if _is_factor(cells):
        return cells
    written = _as_written(cells, literal) if numbers.is_text(cells) else cells
    with contextlib.suppress(ValueError):
        if (values := read_values(cells, literal)).nunique() == written.nunique():
            return narrowed(values.dropna()).astype("category").reindex(cells.index)
    return written.astype(object).astype("category")


def as_values(
    cells: pd.Series, literal: bool, options: ReadOptions, others: Iterable[pd.Series], separator: str | None
) -> pd.Series:
    """Floats or labels, with NA where a value is missing. The `others` may show the decimal mark."""
    if not numbers.is_text(cells):
        return _kept_apart(cells, cells.astype(float))
    if _is_factor(cells):
        return cells
    cells = _as_written(cells, literal)
    if _is_true_or_false(cells):
        return cells.str.lower().astype(object).map({"true": 1.0, "false": 0.0}).astype(float)
    plain = numbers.plain(cells)
    numeric = numbers.is_number(plain)
    if not _is_mostly(cells, numeric):
        _check_labels(cells, plain)
        return cells.astype(object).astype("category")
    if (stray := cells.notna() & ~numeric).any():
        advice = _advice_on_words(cells, numeric, options.skip)
        raise ValueError(f"{first(cells, stray)}, among numbers. {advice}. {_if_labels(cells)}")
    values = numbers.parse(plain, mark := options.decimal or numbers.decimal_mark(plain, others, separator))
    if (unread := numeric & values.isna()).any():
        raise ValueError(f"{first(cells, unread)}, which is not a number with the decimal mark {mark!r}")
    return _kept_apart(cells, values)


def narrowed(values: pd.Series) -> pd.Series:
    """Whole numbers as integers, which name a factor's levels better, and labels without unused ones."""
    if _is_factor(values):
        return values.cat.remove_unused_categories()
    whole = ((values == np.floor(values)) & (values.abs() <= _LARGEST_EXACT)).all()
    return values.astype(np.int64) if whole else values
