"""From a file of any format to the cells below its header."""

import contextlib
import io
import itertools
import re
import sys
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from jaxel.runtime.checks import suggestion
from jaxel.tables.cells import Sheet, as_frame
from jaxel.tables.delimited import from_text
from jaxel.tables.header import HEADER_WITHIN, Candidate, headers, position
from jaxel.tables.numbers import as_unambiguous_text, is_text
from jaxel.tables.options import ReadOptions, how_to_set

LARGEST_FILE = 10**9  # Bytes, after unpacking.

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_STATA = re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00")
_OTHER_FORMATS = re.compile(rb"\xd0\xcf\x11\xe0|\x1f\x8b|\$FL[23]|%PDF|\x89PNG|\x00{8}")
_FORMATS = "CSV, TSV, xlsx, Parquet or Stata"


def read_cells(source: Path, wanted: Collection[str], only_wanted: bool, options: ReadOptions) -> Sheet:
    """The format is told by the content, since standard input has no extension."""
    content = _read_bytes(source)
    if content.startswith(b"PK\x03\x04"):
        return _from_workbook(content, wanted, options)
    if options.sheet is not None:
        raise ValueError("a sheet was named, but the file is not an xlsx workbook")
    if content.startswith(b"PAR1"):
        return _from_parquet(content, wanted, only_wanted)
    if _STATA.match(content):
        return _from_stata(content, wanted)
    if _OTHER_FORMATS.match(content):
        raise ValueError(f"the file is not {_FORMATS}; save it as one of those")
    return from_text(_decode(content, options.encoding), wanted)


def _check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise ValueError(
            f"the table is larger than the limit of {LARGEST_FILE / 1e9:g} GB; save only the columns needed"
        )


def _read_bytes(source: Path) -> bytes:
    if str(source) == "-":
        content = sys.stdin.buffer.read(LARGEST_FILE + 1)
    else:
        try:
            _check_size(source.stat().st_size)
            with source.open("rb") as file:
                content = file.read(LARGEST_FILE + 1)  # A pipe has no size.
        except OSError as error:
            raise ValueError(f"cannot open the file: {str(error.strerror).lower()}") from None
    _check_size(len(content))
    return content


def _guess_encoding(content: bytes) -> str | None:
    if b"\0" not in content:  # UTF-16 has zero bytes, and nothing else passes for UTF-8 by chance.
        with contextlib.suppress(UnicodeError):
            content.decode("utf-8")
            return "utf-8-sig"
    import chardet  # Seldom needed, and slow to load.

    return chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=LARGEST_FILE)["encoding"]


def _decode(content: bytes, encoding: str | None) -> str:
    encoding = encoding or _guess_encoding(content)
    try:
        return content.decode(encoding or "utf-8")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"the file cannot be read as text ({error}). Save it as {_FORMATS}, or name its encoding, "
            f"as with {how_to_set('encoding', 'cp1252')}"
        ) from None


@contextlib.contextmanager
def _parsing(kind: str) -> Iterator[None]:
    """A damaged file makes these parsers raise errors of any type, and their warnings concern styles."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise ValueError(f"the file cannot be read as {kind}: {error}") from None


def _sheet_rows(sheet: Any, decimal: str | None) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some programs record the wrong ones, which would cut the table short.
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [as_unambiguous_text(value, decimal or ".") for value in row]
        if "".join(cells).strip():
            yield number, cells


def _from_workbook(content: bytes, wanted: Collection[str], options: ReadOptions) -> Sheet:
    import openpyxl

    with _parsing("xlsx"):
        _check_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()))
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        candidates = [
            Candidate(sheet.title, *row)
            for sheet in book.worksheets
            if sheet.title == options.sheet or (options.sheet is None and sheet.sheet_state == "visible")
            for row in itertools.islice(_sheet_rows(sheet, options.decimal), HEADER_WITHIN)
        ]
    if options.sheet is not None and options.sheet not in book.sheetnames:
        raise ValueError(f"there is no sheet {options.sheet!r}: {suggestion(options.sheet, book.sheetnames)}")
    found = headers(candidates, wanted)
    if len(sheets := list(dict.fromkeys(one.layout for one in found))) > 1:
        raise ValueError(f"several sheets could hold the table: choose {how_to_set('sheet', *sheets)}")
    sheet, row, names = found[0]
    with _parsing("xlsx"):
        below = (one for one in _sheet_rows(book[sheet], options.decimal) if one[0] > row)
        body = as_frame(below, len(names))
    return Sheet([name.strip() for name in names], body)


def _from_typed(frame: pd.DataFrame) -> Sheet:
    names = [str(name).strip() for name in frame.columns]
    body = frame.set_axis(range(len(names)), axis=1).set_axis(range(1, len(frame) + 1))
    return Sheet(names, body, is_typed=True)


def _from_parquet(content: bytes, wanted: Collection[str], only_wanted: bool) -> Sheet:
    import pyarrow
    from pyarrow import parquet

    with _parsing("Parquet"):
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
    names = file.schema_arrow.names
    headers([Candidate(None, 0, names)], wanted)
    if only_wanted:
        stripped = [name.strip() for name in names]
        names = list({names[position(name, stripped)] for name in wanted})
    else:
        names = [name for name in names if not name.startswith("__index_level_")]
    _check_size(8 * file.metadata.num_rows * len(names))
    with _parsing("Parquet"):
        # By default, one missing value turns integers into floats, which would merge long IDs.
        integers = filter(pyarrow.types.is_integer, file.schema_arrow.types)
        whole: dict[Any, Any] = dict.fromkeys(integers, pd.Int64Dtype())
        whole[pyarrow.uint64()] = pd.UInt64Dtype()
        frame = file.read(names).to_pandas(ignore_metadata=True, types_mapper=whole.get)
        # Only pandas' notes show a factor whose levels are numbers. As for Stata, 0 and 1 serve as they are.
        notes = (file.schema_arrow.pandas_metadata or {}).get("columns", [])
        factors = {note.get("field_name") for note in notes if note.get("pandas_type") == "categorical"}
        for name, values in frame.items():
            if name in factors and not is_text(values) and not values.dropna().isin([0, 1]).all():
                frame[name] = values.astype(object).astype("category")
        return _from_typed(frame)


def _from_stata(content: bytes, wanted: Collection[str]) -> Sheet:
    with _parsing("Stata"), pd.read_stata(io.BytesIO(content), iterator=True) as reader:
        frame, sets = reader.read(convert_categoricals=False), reader.value_labels()
        # pandas has no public list of the set of labels that each column uses.
        value_labels = {i: sets[name] for i, name in enumerate(reader._lbllist) if name in sets}
    headers([Candidate(None, 0, list(frame.columns))], wanted)
    return _from_typed(frame)._replace(value_labels=value_labels)
