"""What every `[[analysis]]` does: turn one data set into the quantities that its measures average."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from jaxel.dual.newton import UNDECIDED
from jaxel.models.parameters import positions
from jaxel.runtime.checks import suggestion
from jaxel.runtime.precision import is_traced
from jaxel.runtime.status import Status
from jaxel.studies.measures import MEASURES
from jaxel.studies.settings import Table, Values, choice
from jaxel.studies.sources import Source

JOINT = "joint"
"""The parameter that stands for all of them, in a test or region for the whole vector."""


class Column(NamedTuple):
    analysis: str
    parameter: str
    quantity: str

    @property
    def label(self) -> str:
        return "/".join(filter(None, self))


class Findings(NamedTuple):
    """A quantity has an entry for each parameter, or is one number about them all."""

    names: Sequence[str]
    quantities: dict[str, Any]
    status: Any = Status.CONVERGED


class CommonSettings(msgspec.Struct, kw_only=True):
    name: Annotated[str, Meta(min_length=1)]
    measures: Annotated[list[str], Meta(min_length=1)]
    level: Annotated[float, Meta(gt=0, lt=1)] = 0.95
    truth: Values | None = None
    null: Values | None = None
    column: str | None = None


class Analysis(abc.ABC):
    """A subclass reads its settings in `configure`, and gives what it can in `find`."""

    kind: str = "mean"
    """Which of the source's true values this estimates."""

    traced: bool = True
    always_kept: ClassVar[tuple[str, ...]] = ()

    def __init__(self, table: Table, folder: Path, source: Source) -> None:
        self.source = source
        self.settings = self.configure(table, folder)
        self.name, self.level = self.settings.name, self.settings.level
        self.measures = list(
            dict.fromkeys(choice(name, MEASURES, "measure") for name in self.settings.measures)
        )
        self.wanted = list(
            dict.fromkeys([*(MEASURES[name].quantity for name in self.measures), *self.always_kept])
        )
        self.traced &= not source.is_fixed
        if "power" in self.measures and self.settings.null is None:
            raise ValueError("power needs null, the value to test")

    @abc.abstractmethod
    def configure(self, table: Table, folder: Path) -> CommonSettings: ...

    @abc.abstractmethod
    def find(self, key: Any, data: Any, careful: bool) -> Findings:
        """Without `careful`, the status may be `UNDECIDED`; the replication is then run again with it."""

    def rehearse(self, key: Any, data: Any) -> Findings:
        """Findings of the right shapes, to check the settings and lay out the results before any work."""
        return self.find(key, data, careful=False)

    def known_truth(self, names: Sequence[str]) -> Values | None:
        return self.source.truth(self.kind)

    def truth(self, names: Sequence[str]) -> Float[np.ndarray, " p"]:
        given = self.source.given_truth if self.settings.truth is None else self.settings.truth
        values = self.known_truth(names) if given is None else given
        if values is None:
            raise ValueError(f"the true value of {', '.join(names)} is not known for these data; give truth")
        return _vector(values, names, "truth")

    def null(self, names: Sequence[str]) -> Float[np.ndarray, " p"]:
        return self.truth(names) if self.settings.null is None else _vector(self.settings.null, names, "null")

    def selected(self, data: Any) -> Any:
        """The column asked for, or the only one, or else all the data."""
        name, has_columns = self.settings.column, hasattr(data, "keys")
        if name is None:
            return data[next(iter(data.keys()))] if self.source.is_fixed and len(data.keys()) == 1 else data
        if not has_columns or name not in data:
            hint = suggestion(name, map(str, data.keys())) if has_columns else "they are one array"
            raise ValueError(f"the data have no column {name!r}: {hint}")
        return data[name]

    def _derive(self, quantity: str, found: Findings) -> Any:
        """A quantity that `find` did not give, from those that it did. Raises KeyError if it cannot."""
        given, names = found.quantities, found.names
        if quantity in given:
            return given[quantity]
        if quantity in ("error", "squared_error"):
            return (given["estimate"] - self.truth(names)) ** (1 if quantity == "error" else 2)
        if quantity == "length":
            return given["upper"] - given["lower"]
        if quantity == "covered":
            return _contains(given["lower"], given["upper"], self.truth(names))
        if quantity == "rejected" and "p_value" in given:
            return _contains(given["p_value"], 1, round(1 - self.level, 15))  # Rounded: 1 - 0.9 is below 0.1.
        if quantity == "rejected":
            return 1 - _contains(given["lower"], given["upper"], self.null(names))
        raise KeyError(quantity)

    def record(self, found: Findings) -> dict[Column, Any]:
        """One replication's numbers. If any is missing, the analysis has failed and all are NaN."""
        numbers: dict[Column, Any] = {}
        for quantity in self.wanted:
            try:
                values = self._derive(quantity, found)
            except KeyError:
                measure = next(name for name in self.measures if MEASURES[name].quantity == quantity)
                raise ValueError(f"this analysis cannot give the measure {measure!r}") from None
            names = found.names if values.size == len(found.names) else [JOINT]
            numbers |= {
                Column(self.name, name, quantity): values.reshape(-1)[i] for i, name in enumerate(names)
            }

        numpy = jnp if is_traced(numbers, found.status) else np
        may_be_infinite = np.array([column.quantity in ("lower", "upper", "length") for column in numbers])
        row = numpy.array(list(numbers.values()), float)
        sound = (numpy.isfinite(row) | (numpy.isinf(row) & may_be_infinite)).all()
        status = numpy.where(is_answer(found.status) & ~sound, Status.NON_FINITE, found.status)
        row = numpy.where(is_answer(status), row, np.nan)
        return {self.status_column: status} | {column: row[i] for i, column in enumerate(numbers)}

    @property
    def status_column(self) -> Column:
        return Column(self.name, "", "status")


def is_answer(status: Any) -> Any:
    return (status == int(Status.CONVERGED)) | (status == int(Status.INFEASIBLE))


def worst(first: Any, second: Any) -> Array:
    """One status for two computations: undecided before failed, and failed before answered."""
    return jnp.where((first == UNDECIDED) | (second == UNDECIDED), UNDECIDED, jnp.maximum(first, second))


def _contains(lower: Any, upper: Any, value: Any) -> Any:
    numpy = jnp if is_traced(lower, upper) else np
    return numpy.where(numpy.isnan(lower) | numpy.isnan(upper), np.nan, (lower <= value) & (value <= upper))


def _vector(values: Values, names: Sequence[str], key: str) -> Float[np.ndarray, " p"]:
    vector = np.full(len(names), np.nan)
    if isinstance(values, dict):
        for name, value in values.items():
            vector[positions(name, names, key)] = value
    elif np.size(values) in (1, len(names)):
        vector[:] = values
    if not np.isfinite(vector).all():
        raise ValueError(f"{key} = {values!r} must give a finite number for each of {', '.join(names)}")
    return vector
