"""What a user can say about a file. Each field is a command-line option and a key of a config's `[data]`."""

import contextlib
import contextvars
import shlex
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

_only_flags = contextvars.ContextVar("only_flags", default=False)


class ReadOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults refuse whatever could be read in two ways.

    Attributes:
        decimal: The decimal mark, where the file does not show it.
        totals: What to do with last rows that total or summarise the others.
        missing: What to do with rows that lack a wanted value.
        sheet: The sheet of a workbook, where several have the wanted columns.
        encoding: That of a text file, if it is not UTF-8, UTF-16 or cp1252.
        labels: Columns that are factors, even if their values look like numbers, as 1, 2 and 3+ do. Among
            words, `NA` is then a label like any other.
        numbers: Stata columns whose codes are to be used, and not their value labels.
        na: More values that stand for a missing one, such as -9 or "refused".
        skip: Rows below the header that describe the columns.
    """

    decimal: Literal[".", ","] | None = None
    totals: Literal["refuse", "drop", "keep"] = "refuse"
    missing: Literal["refuse", "drop"] = "refuse"
    sheet: str | None = None
    encoding: str | None = None
    labels: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    na: tuple[str | float, ...] = ()
    skip: Annotated[int, msgspec.Meta(ge=0)] = 0


@contextlib.contextmanager
def on_the_command_line() -> Iterator[None]:
    """Within it, advice says nothing of configs."""
    token = _only_flags.set(True)
    try:
        yield
    finally:
        _only_flags.reset(token)


def how_to_set(option: str, *values: str | int) -> str:
    """The same advice for the command line and for a config."""
    words = [repr(value) if value in (".", ",") else shlex.quote(str(value)) for value in values]
    flags = " or ".join(f"--{option} {word}" for word in words)
    setting = [values[0]] if isinstance(getattr(ReadOptions(), option), tuple) else values[0]
    return flags if _only_flags.get() else f"{flags} (in a config, {option} = {setting!r})"
