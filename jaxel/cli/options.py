"""Groups of options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jaxel.tables import ReadOptions


def _in_panel(panel: str) -> Callable[..., Any]:
    def option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
        return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, **more)

    return option


def _checked_seed(seed: int) -> int:
    if not 0 <= seed < 2**63:
        raise typer.BadParameter("it must be at least 0 and below 2^63")
    return seed


def _checked_quantiles(levels: list[float] | None) -> list[float] | None:
    if not all(0 < level < 1 for level in levels or ()):
        raise typer.BadParameter("it must be between 0 and 1, such as 0.5 for the median")
    return levels


of_file, of_model, of_method, of_output = map(_in_panel, ("File", "Model", "Method", "Output"))

Seed = Annotated[int, of_method("Of the random numbers.", "N", callback=_checked_seed)]


@dataclasses.dataclass(frozen=True)
class Source:
    file: Annotated[Path, typer.Argument(help="CSV, TSV, xlsx, Parquet or Stata; - is standard input.")]
    missing: Annotated[Literal["refuse", "drop"], of_file("For rows that lack a value.")] = "refuse"
    totals: Annotated[Literal["refuse", "drop", "keep"], of_file("For rows that total others.")] = "refuse"
    decimal: Annotated[Literal[".", ","] | None, of_file("The decimal mark, if 1,234 is ambiguous.")] = None
    labels: Annotated[
        list[str] | None, of_file("Its values are names, not numbers. Repeatable.", "COLUMN")
    ] = None
    numbers: Annotated[
        list[str] | None, of_file("Use its Stata codes, not their labels. Repeatable.", "COLUMN")
    ] = None
    na: Annotated[list[str] | None, of_file("Also means missing, as -9 may. Repeatable.", "VALUE")] = None
    skip: Annotated[int, of_file("Rows of descriptions below the header.", "N", min=0)] = 0
    sheet: Annotated[str | None, of_file("Of a workbook.", "NAME")] = None
    encoding: Annotated[str | None, of_file("If not UTF-8, UTF-16 or cp1252.", "NAME")] = None

    def read_options(self) -> ReadOptions:
        given: dict[str, Any] = {name: getattr(self, name) for name in ReadOptions.__struct_fields__}
        given |= {name: tuple(given[name] or ()) for name in ("labels", "numbers", "na")}
        return ReadOptions(**given)


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    formula: Annotated[
        str, typer.Argument(help='Such as "y ~ x + C(group)". A bare column name means its mean.')
    ]
    family: Annotated[
        str | None, of_model("gaussian (default), binomial, probit, poisson, quasipoisson or gamma.", "NAME")
    ] = None
    quantile: Annotated[
        list[float] | None,
        of_model("Model this quantile, not the mean. Repeatable.", "LEVEL", callback=_checked_quantiles),
    ] = None
    offset: Annotated[str | None, of_model("Added to the linear predictor.", "COLUMN")] = None
    counts: Annotated[str | None, of_model("How many rows each row stands for.", "COLUMN")] = None
    sampling_weights: Annotated[str | None, of_model("Survey weights, on any scale.", "COLUMN")] = None
    cluster: Annotated[str | None, of_model("Rows with the same label are dependent.", "COLUMN")] = None


@dataclasses.dataclass(frozen=True)
class KnownParameters:
    """Arguments of a family of the weighted estimator."""

    scale: Annotated[float | None, of_model("The scale, if known.", "X")] = None
    loc: Annotated[float | None, of_model("The location, if known.", "X")] = None
    df: Annotated[float | None, of_model("For student_t.", "X")] = None
    shape: Annotated[float | None, of_model("For gamma and generalized_laplace.", "X")] = None
    skew: Annotated[float | None, of_model("For generalized_laplace.", "X")] = None
    cov: Annotated[float | None, of_model("For generalized_laplace.", "X")] = None


@dataclasses.dataclass(frozen=True)
class Output:
    level: Annotated[float, of_output("Of the intervals.", "CHANCE")] = 0.95
    json: Annotated[bool, of_output("Print JSON instead of a table.", None, "--json")] = False
    plot: Annotated[Path | None, of_output("Save a picture, as .png, .pdf or .svg.", "FILE")] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each dataclass among a command's parameters as its fields."""
    own = inspect.signature(command).parameters
    groups = {name: one.annotation for name, one in own.items() if isinstance(one.annotation, type)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def ungrouped(**values: Any) -> None:
        built = {name: groups[name](*map(values.pop, fields[name])) for name in groups}
        command(**built, **values)

    flat = [
        field for name, one in own.items() for field in (fields[name].values() if name in groups else [one])
    ]
    ungrouped.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in flat])  # type: ignore[attr-defined]
    ungrouped.__annotations__ = {one.name: one.annotation for one in flat}
    return ungrouped
