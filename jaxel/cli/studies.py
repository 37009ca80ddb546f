"""The `run` and `replay` commands."""

import contextlib
import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box, progress
from rich.table import Table

from jaxel.cli.display import console, faults_as_messages, status
from jaxel.cli.startup import collect_garbage_rarely, keep_compiled_code
from jaxel.runtime.text import printable

if TYPE_CHECKING:
    import pandas as pd

    from jaxel.studies.run import Finished, Observer, Study

_MOST_FAILURES_SHOWN = 10

_Quick = Annotated[bool, typer.Option("--quick", help="Run the config's quick size, in a folder of its own.")]


@contextlib.contextmanager
def _progress_bar(study: "Study") -> Iterator["Observer"]:
    from jaxel.studies.run import Observer

    bar = progress.Progress(
        progress.SpinnerColumn(finished_text="✓"),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console(stderr=True),
        refresh_per_second=2,
    )

    class Bar(Observer):
        def waiting(self) -> None:
            bar.console.print(printable(f"Waiting for another run to finish with {study.folder}"))

        def recomputing(self, reason: str) -> None:
            bar.console.print(printable(reason))

        def starting(self, stored: int, total: int) -> None:
            if stored:
                bar.console.print(f"{stored:,} of {total:,} replications are stored already")
            self.task = bar.add_task(printable(study.manifest.name), total=total, completed=stored)

        def advance(self, replications: int) -> None:
            bar.advance(self.task, replications)

    with bar:
        yield Bar()


def _print_table(title: str, frame: "pd.DataFrame", labels: int, notes: list[str]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(frame.columns):
        table.add_column(printable(name), justify="left" if position < labels else "right")
    for row in frame.to_numpy(object):
        table.add_row(*(printable(cell) for cell in row))
    terminal = console()
    terminal.print(printable(title), style="bold")
    terminal.print(table)
    terminal.print("\n".join(map(printable, notes)) + "\n")


def _show(study: "Study", finished: "Finished") -> None:
    from jaxel.studies.reporting.export import caption, readable

    moved = [f"Earlier results are kept in {finished.earlier_results}"] * bool(finished.earlier_results)
    if (results := finished.results) is None:
        done = (
            f"Part {study.options.shard} is stored in {study.folder}. A run without --shard merges the parts."
        )
        console().print("\n".join(map(printable, [*moved, done])))
        return
    failures = [
        f"Cell {one.cell}, {one.analysis}: {one.replications:,} failed, first in replication {one.first}. "
        f"{one.message}"
        for one in results.failures.head(_MOST_FAILURES_SHOWN).itertuples()
    ]
    notes = [
        caption(results.summary),
        *study.manifest.notes,
        *failures,
        *moved,
        f"Report: {study.folder / 'report.html'}",
    ]
    _print_table(study.manifest.title, *readable(results.summary), notes)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))


def _show_forecast(study: "Study") -> None:
    from jaxel.studies.forecast import forecast

    with status("Timing a few replications"):
        cells, compiling = forecast(study)
    total = f"Estimated time on this machine: {_duration(cells['seconds'].sum() + compiling)}"
    table = cells.assign(time=cells["seconds"].map(_duration)).drop(columns="seconds")
    notes = [f"{total}, of which {_duration(compiling)} is compiling. Nothing was written."]
    notes += filter(None, [study.reason_to_recompute()])
    _print_table(study.manifest.title, table, len(table.columns) - 3, notes)


def run(
    configs: Annotated[
        list[Path], typer.Argument(help="TOML files, or folders of them.", show_default=False)
    ],
    out: Annotated[Path, typer.Option(help="Each config's results go in a folder of its name here.")] = Path(
        "results"
    ),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells and estimate the time.")] = False,
    quick: _Quick = False,
    workers: Annotated[
        int | None, typer.Option(help="By default one for each core, or two for each GPU.")
    ] = None,
    chunk: Annotated[int | None, typer.Option(help="Replications that a worker takes at once.")] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run one part, in a job array.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on a Dask cluster.")] = None,
) -> None:
    """Run studies, print their tables, and write summaries and reports. The same command resumes one.

    Example: jaxel run configs/quickstart --out results

    A config can name Python functions and formulas, so run only configs that you trust.
    """
    with faults_as_messages():
        with status("Checking the configs"):
            collect_garbage_rarely()
            keep_compiled_code()
            from jaxel.studies.run import Options, plan

            studies = plan(configs, out, Options(quick, workers, chunk, shard, scheduler))
        for study in studies:
            if dry_run:
                _show_forecast(study)
                continue
            with _progress_bar(study) as bar:
                finished = study.run(bar)
            _show(study, finished)


def _as_frame(data: Any) -> "pd.DataFrame":
    import pandas as pd

    from jaxel.runtime.data import named_columns

    if isinstance(data, pd.DataFrame):
        return data
    frames = {
        name: pd.DataFrame(x) for name, x in (data if isinstance(data, dict) else named_columns(data)).items()
    }
    return pd.DataFrame(
        {
            name if frame.shape[1] == 1 else f"{name}[{j}]": frame[j]
            for name, frame in frames.items()
            for j in frame
        }
    )


def replay(
    config: Annotated[Path, typer.Argument(help="A TOML file.", show_default=False)],
    replication: Annotated[int, typer.Argument(help="Its index, from 0.", show_default=False)],
    cell: Annotated[int, typer.Option(help="Its cell's number, as --dry-run lists it.")] = 0,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save its data as CSV, in a new file.")
    ] = None,
    quick: _Quick = False,
) -> None:
    """Run one replication of a study again, and print its data and every analysis's numbers.

    Example: jaxel replay study.toml 1234 --cell 2 --data odd.csv
    """
    with faults_as_messages():
        keep_compiled_code()
        import jaxel
        from jaxel.studies.reporting.export import as_csv

        found = jaxel.replay(config, replication, cell, quick=quick)
        frame = _as_frame(found.data)
        if data:
            with data.open("x", encoding="utf-8") as stream:
                stream.write(as_csv(frame))
        title = ", ".join(
            [f"Replication {replication}", *(f"{key} = {value}" for key, value in found.point.items())]
        )
        console().print(
            "\n".join(map(printable, frame.to_string(max_rows=20, max_cols=12).splitlines())) + "\n"
        )
        _print_table(
            title, found.values, 3, [f"{one.analysis} failed. {one.message}" for one in found.failures]
        )


def register(app: typer.Typer) -> None:
    app.command()(run)
    app.command()(replay)
