"""Splitting text into cells: which separator it has, and whether its rows start with R's row names."""

import contextlib
import csv
import io
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from jaxel.tables.cells import Sheet, as_frame
from jaxel.tables.header import HEADER_WITHIN, Candidate, headers

_SEPARATORS = (";", "\t", "|", ",")  # The first serves a lone column, where a comma is part of a number.
_SPACES = " "
_FEWEST_NUMBERED = 10  # So many rows do not start with 1, 2, 3 and so on by chance.


def _records(lines: Iterable[str], separator: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line on which it starts."""
    if separator == _SPACES:
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    lines = ("\n" if line.isspace() else line for line in lines)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), first
    try:
        for record in reader:
            yield start, record
            start = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"row {start} cannot be split into cells ({error}); check its quotes") from None


def _split_alone(top: Sequence[str], separator: str) -> list[Candidate[str]]:
    """The record that would start at each line."""
    candidates = []
    for skipped in range(len(top)):
        with contextlib.suppress(ValueError):  # Its quotes may suit another separator.
            candidates.append(Candidate(separator, *next(_records(top[skipped:], separator, skipped + 1))))
    return candidates


def _spaced_headers(top: Sequence[str]) -> Iterator[Candidate[str]]:
    """Titles and names have spaces too, so the rows below must split into as many cells."""
    rows = [one for one in _split_alone(top, _SPACES) if one.cells]
    for place, one in enumerate(rows[:-1]):
        width = statistics.median_low(len(below.cells) for below in rows[place + 1 :])
        is_comment = one.cells[0] == "#" and len(one.cells) == width + 1  # As `np.savetxt` writes it.
        if 1 < len(cells := one.cells[is_comment:]) <= width:
            yield one._replace(cells=cells)


def _find_header(top: Sequence[str], wanted: Collection[str]) -> Candidate[str]:
    candidates = [one for separator in _SEPARATORS for one in _split_alone(top, separator)]
    divided = [one for one in candidates if len(one.names) > 1]
    if not any(one.num_words > 1 and not one.lacks(wanted) for one in divided):
        taken = {one.row for one in divided}
        # Without names to look for, any line of a lone column of words could pass for a header.
        spaced = [one for one in _spaced_headers(top) if wanted or one.row == 1]
        candidates += [one for one in spaced if one.row not in taken]
    if not any(one.names for one in candidates):
        list(_records(top, _SPACES, 1))  # If quotes are to blame, this says where.
    return headers(candidates, wanted)[0]


def _has_row_names(top: Sequence[str], header: Candidate[str]) -> bool:
    """R's `write.table` starts each row with a name of its own, which has no cell in the header."""
    rows = {}
    with contextlib.suppress(ValueError):  # The top may end within a quoted cell.
        for number, row in itertools.islice(
            _records(top[header.row - 1 :], header.layout, header.row), 1, None
        ):
            if "".join(row).strip():
                rows[number] = row
    longer = {number: row for number, row in rows.items() if len(row) == len(header.cells) + 1}
    names = [row[0] for row in longer.values()]
    if 2 * sum(bool(row[-1]) for row in longer.values()) <= len(rows) or len(set(names)) < len(names):
        return False
    if all(top[number - 1].startswith('"') for number in longer):
        return True
    # Without quotes, the extra cell could also be part of a value, or a last column that lacks a name.
    if header.layout == ",":  # As in 1,5.
        return False
    if len(names) >= _FEWEST_NUMBERED and names == [str(i + 1) for i in range(len(names))]:
        return True
    return len(header.cells) > 1 and not any(re.fullmatch(r"[-+]?\d*[.,]\d+", name) for name in names)


def _with_row_names(top: Sequence[str], header: Candidate[str]) -> Candidate[str] | None:
    """The header with an empty cell above the row names, if there are any. A lone name shows no separator."""
    for separator in [*_SEPARATORS, _SPACES] if len(header.cells) == 1 else [header.layout]:
        if _has_row_names(top, header._replace(layout=separator)):
            return Candidate(separator, header.row, ["", *header.cells])
    return None


def _too_many_cells(row: int, separator: str) -> ValueError:
    return ValueError(
        f"row {row} has more cells than the header. Name every column, and put quotes round a value with "
        + ("a space" if separator == _SPACES else "the separator")
    )


def from_text(text: str, wanted: Collection[str]) -> Sheet:
    lines = io.StringIO(text, newline=None)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    header = _find_header(top, wanted)
    separator, start, cells = _with_row_names(top, header) or header
    names = [name.strip() for name in cells]
    named = max(i for i, name in enumerate(names) if name) + 1
    records = _records(itertools.chain(top[start - 1 :], lines), separator, start)
    next(records)
    lengths = []

    def measured() -> Iterator[tuple[int, list[str]]]:
        for number, row in records:
            if len(row) > len(names) and "".join(row[named:]).strip():
                raise _too_many_cells(number, separator)
            if "".join(row).strip() or len(row) == len(names) == 1:  # A lone column's empty cell is "".
                lengths.append(len(row))
                yield number, row

    body = as_frame(measured(), named)
    if body.empty:
        return Sheet(names[:named], body)
    counts = np.array(lengths)
    if (long := counts > max(len(names), int(np.bincount(counts).argmax()))).any():
        raise _too_many_cells(body.index[long.argmax()], separator)
    short = counts < named
    # Some programs leave off a row's last cells if they are empty. Between spaces, any cell may be the one.
    may_have_shifted = separator == _SPACES or (short.mean() < 0.5 and (body[named - 1][~short] != "").all())
    short_rows = body.index[short & may_have_shifted].tolist()
    return Sheet(names[:named], body, separator if len(names) > 1 else None, short_rows)
