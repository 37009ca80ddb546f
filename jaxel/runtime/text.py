"""Results as text, and as tables for notebooks. A table's first row and first column name the others."""

import html
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_MOST_ROWS = 60
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]))


def printable(text: object) -> str:
    """With control characters spelt out: a terminal would obey them, and SVG cannot hold them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


def describe(error: BaseException) -> str:
    """An exception in one line, with the place in the user's code that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<"))]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}{place}"


def rounded(value: Any, error: float) -> str:
    """To the third digit of the standard error."""
    if not (np.isfinite(value) and error > 0):
        return f"{value:.6g}"
    decimals = 2 - int(np.floor(np.log10(error)))
    if -6 <= decimals <= 8:
        return f"{value:.{max(decimals, 0)}f}"
    return f"{value:.{max(2, decimals + int(np.floor(np.log10(abs(value) or error))))}e}"


def text_table(heading: str, table: Sequence[Sequence[str]], notes: Iterable[str] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        row[0].ljust(widths[0])
        + "".join(cell.rjust(width + 2) for cell, width in zip(row[1:], widths[1:], strict=True))
        for row in table
    ]
    return "\n".join([heading, *lines, *notes])


def _text(value: Any) -> str:
    # In its own element a dollar sign cannot pair with another, which a notebook would typeset.
    return html.escape(str(value)).replace("$", "<span>$</span>")


def _row(cells: Sequence[Any], tag: str) -> str:
    others = "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells[1:])
    return f'<tr><th style="text-align: left">{_text(cells[0])}</th>{others}</tr>'


def html_table(heading: str, table: Sequence[Sequence[Any]], notes: Iterable[str] = ()) -> str:
    """Every cell is escaped, since users choose the names."""
    parts = [f"<p>{_text(heading)}</p>"]
    if table:
        header, *rows = table
        if len(rows) > _MOST_ROWS:
            notes = [f"The middle {len(rows) - _MOST_ROWS} rows are not shown.", *notes]
            rows = [*rows[: _MOST_ROWS // 2], ["…"] * len(header), *rows[-_MOST_ROWS // 2 :]]
        body = "".join(_row(row, "td") for row in rows)
        parts.append(f"<table><thead>{_row(header, 'th')}</thead><tbody>{body}</tbody></table>")
    parts += [f"<p>{_text(note)}</p>" for note in notes]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
