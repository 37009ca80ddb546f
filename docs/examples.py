"""Reads the manual's examples. `python docs/examples.py [PAGE...]` renews their text and pictures.

A page's Python examples run in order and share their names. Below an example may come the text that it
prints, and then the picture that it draws.
"""

import contextlib
import io
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import pyplot
from PIL import Image

PAGES = sorted(Path(__file__).parent.glob("*.md"))

_DOTS_PER_INCH = 100
_COLOURS = 64  # A palette makes each file several times smaller.


class Example(NamedTuple):
    code: str
    printed: str
    picture: Path | None


def read(page: Path, language: str = "python") -> list[Example]:
    pattern = rf"```{language}\n(.*?)```(?:\s*```text\n(.*?)```)?(?:\s*!\[[^\]]*\]\(([^)]*)\))?"
    return [
        Example(code, printed, page.parent / picture if picture else None)
        for code, printed, picture in re.findall(pattern, page.read_text("utf-8"), re.DOTALL)
    ]


def run(example: Example, names: dict) -> Image.Image | None:
    """Runs an example, and returns the picture that it drew, if any."""
    pyplot.switch_backend("agg")
    try:
        exec(example.code, names)
        if not pyplot.get_fignums():
            return None
        figure = pyplot.gcf()
        figure.set_dpi(_DOTS_PER_INCH)
        figure.canvas.draw()
        return Image.fromarray(np.array(figure.canvas.buffer_rgba())[..., :3])
    finally:
        pyplot.close("all")


def renew(page: Path) -> None:
    names: dict = {}
    text = page.read_text("utf-8")
    for example in read(page):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            image = run(example, names)
        before = f"{example.code}```\n\n```text\n"
        text = text.replace(f"{before}{example.printed}```", f"{before}{output.getvalue()}```")
        if image is not None and example.picture is not None:
            example.picture.parent.mkdir(exist_ok=True)
            palette = image.quantize(_COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
            palette.save(example.picture, optimize=True)
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PAGES):
        renew(page)
