"""Users' names and exceptions, made fit to show."""

import sysconfig
import traceback
from pathlib import Path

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
