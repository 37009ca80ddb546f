"""The commands. JAX is imported inside them, so that `--help` is quick."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import platformdirs
import typer

import jaxel

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxel {jaxel.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Inference by weighting: empirical likelihood and its relatives, on JAX."""


def _keep_compiled_code() -> None:
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxel"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def _faults_as_messages() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, jaxel.NumericalError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


@app.command()
def run(
    configs: Annotated[
        list[Path], typer.Argument(help="TOML files, or folders of them.", show_default=False)
    ],
    out: Annotated[Path, typer.Option(help="Each config's results go in a folder of its name here.")] = Path(
        "results"
    ),
) -> None:
    """Run studies, print their tables, and write summaries and reports.

    Example: jaxel run configs/quickstart --out results

    A config can name Python functions and formulas, so run only configs that you trust.
    """
    from jaxel.cli import display

    with _faults_as_messages():
        with display.status("Checking the configs"):
            _keep_compiled_code()
            from jaxel.studies.run import plan

            studies = plan(configs, out)
        for study in studies:
            with display.progress_bar(study.config.name, study.replications) as advance:
                finished = study.run(advance)
            display.show(study, finished)
