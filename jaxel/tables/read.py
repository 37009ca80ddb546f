"""`read_table`, and the way back from a frame's rows to the file's."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from jaxel.runtime.checks import RowError
from jaxel.tables import totals
from jaxel.tables.cells import Sheet
from jaxel.tables.codes import with_value_labels
from jaxel.tables.columns import as_labels, as_values, narrowed, without_values
from jaxel.tables.formats import read_cells
from jaxel.tables.header import normal, position
from jaxel.tables.numbers import first, is_text
from jaxel.tables.options import ReadOptions, how_to_set


def complete_rows(frame: pd.DataFrame, needed: Collection[str], missing: str) -> pd.DataFrame:
    """The rows with a value in each of those columns. `attrs["dropped"]` goes up by the number of others."""
    absent = frame[list(needed)].isna()
    incomplete = absent.any(axis=1)
    if empty := [name for name in absent if absent[name].all()]:
        raise ValueError(f"column {empty[0]!r} has no values")
    if incomplete.any() and missing == "refuse":
        row, more = incomplete.idxmax(), incomplete.sum() - 1
        others = f", and {more} more {'row lacks' if more == 1 else 'rows lack'} a value" if more else ""
        name = absent.loc[row].idxmax()
        has_words = is_text(frame[name]) and frame[name].cat.categories.dtype.kind not in "if"
        if_a_label = f". If it is a label such as NA, keep it with {how_to_set('labels', name)}" * has_words
        raise ValueError(
            f"column {name!r} has a missing value in row {row}{others}. "
            f"Fill it in, or leave such rows out with {how_to_set('missing', 'drop')}{if_a_label}"
        )
    if incomplete.all():
        raise ValueError("every row has a missing value")
    table = pd.DataFrame({name: narrowed(values) for name, values in frame[~incomplete].items()})
    table.attrs = frame.attrs | {"dropped": frame.attrs.get("dropped", 0) + int(incomplete.sum())}
    return table


def _column_reader(
    file: Sheet, body: pd.DataFrame, options: ReadOptions, factors: Collection[str]
) -> Callable[[str, int], pd.Series]:
    """A function from a column's name and position to its numbers or labels."""
    texts = [column for _, column in body.items() if is_text(column)]
    read = functools.partial(as_values, options=options, others=texts, separator=file.separator)

    def read_column(name: str, place: int) -> pd.Series:
        def is_among(names: Collection[str]) -> bool:
            return normal(name) in map(normal, names)

        cells, labels = body[place].rename(name), file.value_labels.get(place, {})
        absent = [*options.na, *(code for code, label in labels.items() if label in options.na)]
        cells, is_factor = without_values(cells, absent), is_among([*options.labels, *factors])
        if labels and not is_among(options.numbers):
            cells = with_value_labels(cells, labels, is_factor)
        literal = file.is_typed or is_among(options.labels)
        return as_labels(cells, literal, read) if is_factor else read(cells, literal)

    return read_column


def read_table(
    source: Path,
    wanted: Collection[str],
    only_wanted: bool,
    options: ReadOptions = ReadOptions(),
    factors: Collection[str] = (),
) -> pd.DataFrame:
    """The table in a CSV, TSV, xlsx, Parquet or Stata file, or for `-`, in standard input.

    Columns are numeric or categorical, and the wanted ones are spelt as they were asked for. The index has
    the file's own row numbers. `attrs["dropped"]` counts the rows left out for a missing value among the
    wanted columns (all of them, if none is named), and `attrs["totals"]` those left out as totals.
    The `factors` are read as `options.labels` are, except that "NA" still means a missing value.

    Raises:
        ValueError: If the file is damaged or could be read in two ways, with the place and the remedy.
    """
    wanted = list(dict.fromkeys(wanted))
    sought = [*wanted, *options.labels, *options.numbers]  # A misspelt factor must not be read as numbers.
    file = read_cells(source, sought, only_wanted, options)
    names, cells = file.names, file.body.iloc[options.skip :]
    if cells.empty:
        raise ValueError("the file has no rows below its header")
    summaries = totals.labelled_summaries(cells)
    body = totals.without(cells, summaries, options.totals)

    places = {name: position(name, names) for name in wanted}
    if not only_wanted:
        asked_as = {place: name for name, place in places.items()}
        in_order = {asked_as.get(i, name): position(name, names) for i, name in enumerate(names) if name}
        places = in_order | places
    read_column = _column_reader(file, body, options, factors)
    frame = pd.DataFrame({name: read_column(name, place) for name, place in places.items()})
    for _, values in frame.select_dtypes("number").items():
        if (infinite := np.isinf(values)).any():
            raise ValueError(f"{first(values, infinite)}; replace it, or remove the row")
    if not summaries:
        frame = totals.without(frame, totals.unlabelled_total(frame), options.totals)

    frame.attrs["totals"] = len(cells) - len(frame)
    needed = wanted or (list(frame) if options.missing == "drop" else [])
    table = complete_rows(frame, needed, options.missing)
    if len(short := table.index.intersection(file.short_rows)):
        raise ValueError(f"row {short[0]} has fewer cells than the header, so its values may have shifted")
    return table


@contextlib.contextmanager
def rows_as_in_file(table: pd.DataFrame) -> Iterator[None]:
    """Models count rows from 0. This gives their messages about `table` the file's numbers instead."""
    try:
        yield
    except RowError as error:
        if error.row >= len(table):
            raise
        raise ValueError(error.message(table.index[error.row])) from error


def rows_left_out(table: pd.DataFrame) -> str:
    """Such as "2 dropped as missing", or nothing."""
    reasons = {"dropped": "dropped as missing", "totals": "dropped as totals"}
    return ", ".join(f"{count} {why}" for key, why in reasons.items() if (count := table.attrs[key]))
