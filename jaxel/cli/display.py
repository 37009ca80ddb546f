"""What the terminal shows. Tables go to standard output, and progress to standard error."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.status import Status
from rich.table import Table

if TYPE_CHECKING:
    from jaxel.studies.run import Finished, Study

_WIDEST = 10_000


def _console(**options: bool | int) -> Console:
    """Users' names stay text: nothing in them is read as markup."""
    return Console(markup=False, emoji=False, highlight=False, **options)  # type: ignore[arg-type]


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def status(message: str) -> Status:
    return _console(stderr=True).status(message)


@contextlib.contextmanager
def progress_bar(name: str, total: int) -> Iterator[Callable[[int], None]]:
    columns = (
        progress.SpinnerColumn(finished_text="✓"),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=_console(stderr=True), refresh_per_second=4) as bar:
        yield functools.partial(bar.advance, bar.add_task(_printable(name), total=total))


def show(study: "Study", finished: "Finished") -> None:
    from jaxel.studies.summary import caption, readable

    axes = list(study.config.axes)
    text = readable(finished.summary, axes)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(text.columns):
        table.add_column(_printable(name), justify="left" if position < len(axes) + 2 else "right")
    for row in text.to_numpy():
        table.add_row(*map(_printable, row))

    console = _console(width=_WIDEST)  # A narrow terminal may wrap the lines, but no digit is cut off.
    console.print(_printable(study.title), style="bold")
    console.print(table)
    console.print(caption(finished.summary), style="dim")
    if finished.earlier_results:
        console.print(f"Earlier results moved to {finished.earlier_results}", style="dim")
    console.print(f"Report: {study.folder / 'report.html'}\n")
