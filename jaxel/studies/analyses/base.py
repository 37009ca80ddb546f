"""What every `[[analysis]]` does: turn one data set into the quantities that its measures average."""

import abc
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Float
from msgspec import Meta

from jaxel.runtime.checks import suggestion
from jaxel.runtime.execute import Effort
from jaxel.runtime.precision import AnyArray, as_numbers, float64_scope, is_traced, numpy_for
from jaxel.runtime.status import UNDECIDED, Status
from jaxel.studies.config.settings import Table, Truth, Values, choice
from jaxel.studies.config.workspace import Workspace
from jaxel.studies.data.sources import DataSource
from jaxel.studies.reporting.measures import MEASURES
from jaxel.studies.storage.columns import JOINT, Column

_MAY_BE_INFINITE = ("lower", "upper", "length", "log_bayes_factor", "pareto_k")
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Reported(NamedTuple):
    """What an analysis reports on: parameters, or functions of them."""

    names: Sequence[str]
    parameters: Sequence[str] = ()
    of_parameters: Callable[[Any], Any] | None = None


class Findings(NamedTuple):
    target: Reported
    quantities: Mapping[str, Any]
    """Each has an entry for each of the target's names."""
    status: Any = Status.CONVERGED
    joint: Mapping[str, Any] = _NOTHING
    """Each is one number about them all."""
    draws: Float[np.ndarray, "chains draws p"] | None = None


class CommonSettings(msgspec.Struct, kw_only=True):
    name: Annotated[str, Meta(min_length=1)]
    measures: Annotated[list[str], Meta(min_length=1)]
    level: Annotated[float, Meta(gt=0, lt=1)] = 0.95
    truth: Truth | None = None
    null: Values | None = None
    column: str | None = None
    columns: Annotated[list[str], Meta(min_length=1)] | None = None
    traced: bool = True
    versus: str | None = None
    null_cell: Table | None = None
    pooled: bool = False


class Analysis(abc.ABC):
    """A subclass reads its settings in `configure`, and gives what it can in `find`."""

    traced: bool = True
    always_kept: tuple[str, ...] = ()

    cost: int = 1
    """Roughly how many passes over the data it makes, in units of one solve."""

    basis_of_evidence: Any = None
    """Marginal likelihoods can be compared only if this is the same. Rehearsing finds it."""

    def __init__(self, table: Table, workspace: Workspace, source: DataSource) -> None:
        self.source, self.workspace = source, workspace
        self.settings = settings = self.configure(table)
        self.name, self.level = settings.name, settings.level
        self.alpha = 1 - self.level if is_traced(self.level) else round(1 - self.level, 15)  # 1 - 0.9 < 0.1.
        self.measures = list(dict.fromkeys(choice(name, MEASURES, "measure") for name in settings.measures))
        self.power_measures = [name for name in self.measures if name.endswith("power")]
        self._quantities = {name: MEASURES[name].quantity for name in self.measures}
        if "preferred" in self.measures:  # That comes from comparing two analyses.
            self._quantities["preferred"] = "log_evidence"
        self.wanted = list(dict.fromkeys([*self._quantities.values(), *self.always_kept]))
        self.traced &= settings.traced and not source.is_fixed
        self.asked: dict[str, Reported] = {}
        """For what it has needed its "truth" or "null"."""
        if settings.pooled and source.is_fixed:
            raise ValueError("pooled averages a measure over the parameters, and is for simulated data")
        for measure, key in ("preferred", "versus"), ("size_adjusted_power", "null_cell"):
            if measure in self.measures and getattr(settings, key) is None:
                raise ValueError(f"the measure {measure!r} needs the key {key!r}")

    @abc.abstractmethod
    def configure(self, table: Table) -> Any:
        """Returns the settings, which extend `CommonSettings`."""

    @abc.abstractmethod
    def find(self, key: Any, data: Any, effort: Effort) -> Findings:
        """Below the full effort, the status may be `UNDECIDED`; the replication is then run again."""

    def rehearse(self, key: Any, data: Any) -> Findings:
        """Untraced findings of the right shapes, to check the settings before any work."""
        return self.find(key, data, Effort.FULL)

    def needs(self, *quantities: str) -> bool:
        return not set(quantities).isdisjoint(self.wanted)

    def known_truth(self, target: Reported) -> Any:
        """From the source's true values, in any form that `truth` may be given in."""
        return None

    def population_truth(self, population: Any) -> Any:
        """What it estimates when a table stands for the population."""
        return None

    @functools.cached_property
    def _truth_of_population(self) -> Any:
        with float64_scope():
            return self.population_truth(self.source.population)

    def _number(self, value: Any) -> Any:
        """Text stands for a setting of the data, one of their true values, or a function of the settings."""
        if isinstance(value, list):
            return list(map(self._number, value))
        if isinstance(value, dict):
            return {name: self._number(inner) for name, inner in value.items()}
        if not isinstance(value, str):
            return value
        settings = self.source.settings
        if ":" in value:
            arguments = inspect.signature(function := self.workspace.load(value)).parameters
            return function(**{key: settings[key] for key in arguments if key in settings})
        if (found := settings[value] if value in settings else self.source.truth(value)) is None:
            raise ValueError(f"truth = {value!r} is not known for these data: {suggestion(value, settings)}")
        return found

    def true_values(self, target: Reported) -> Any:
        """In any form that `truth` may be given in, or None if they are not known."""
        given = self.source.settings.get("truth") if self.settings.truth is None else self.settings.truth
        values = self.known_truth(target) if given is None else self._number(given)
        if values is None and self.source.population is not None and not self.source.is_fixed:
            values = self._truth_of_population
        return values

    def truth(self, target: Reported) -> Float[AnyArray, " k"]:
        self.asked["truth"] = target
        if (values := self.true_values(target)) is None:
            names = ", ".join(target.names)
            raise ValueError(f"the true value of {names} is not known for these data; give truth")
        return _vector(values, target, "truth")

    def null(self, target: Reported) -> Float[AnyArray, " k"]:
        if self.settings.null is not None:
            self.asked["null"] = target
            return _vector(self.settings.null, target, "null")
        if self.power_measures:
            raise ValueError(f"{self.power_measures[0]} needs null, the value to test")
        return self.truth(target)

    def column(self, data: Any, name: str) -> Any:
        if not hasattr(data, "keys") or name not in data:
            hint = suggestion(name, map(str, data.keys())) if hasattr(data, "keys") else "they have no names"
            raise ValueError(f"the data have no column {name!r}: {hint}")
        return data[name]

    def selected(self, data: Any) -> Any:
        """The column or columns asked for, or a table's only one, or else all the data."""
        if self.settings.column is not None:
            return self.column(data, self.settings.column)
        if self.settings.columns is not None:
            columns = [as_numbers(self.column(data, name), name) for name in self.settings.columns]
            return numpy_for(columns).stack(columns, 1)
        is_lone = self.source.population is not None and len(data.keys()) == 1
        return data[next(iter(data.keys()))] if is_lone else data

    def arguments(self, data: Any, names: Sequence[str]) -> list[Any]:
        """The data as one argument, or as the columns that have these `names` unless others are given."""
        if not names:
            return [self.selected(data)]
        if hasattr(data, "keys") or self.settings.columns:
            parts = [self.column(data, name) for name in self.settings.columns or names]
        else:
            parts = list(data) if isinstance(data, tuple) else list(data.T) if data.ndim == 2 else [data]
        if len(parts) != len(names):
            raise ValueError(f"this needs {len(names)} columns ({', '.join(names)}), not {len(parts)}")
        return parts

    def _derive(self, quantity: str, given: Mapping[str, Any], target: Reported) -> Any:
        """A quantity that `find` gave, or one that follows from those. Otherwise None."""
        has_ends = "lower" in given and "upper" in given
        if quantity in given:
            return given[quantity]
        if quantity in ("error", "squared_error") and "estimate" in given:
            return (given["estimate"] - self.truth(target)) ** (1 if quantity == "error" else 2)
        if quantity == "length" and has_ends:
            return given["upper"] - given["lower"]
        if quantity == "covered" and has_ends:
            return contains(given["lower"], given["upper"], self.truth(target))
        if quantity == "rejected" and "p_value" in given:
            return contains(given["p_value"], 1, self.alpha)
        if quantity == "rejected" and has_ends:
            return 1 - contains(given["lower"], given["upper"], self.null(target))
        return None

    def _numbers(self, found: Findings, quantity: str) -> dict[str, Any]:
        """By parameter."""
        joint, each = self._derive(quantity, found.joint, found.target), None
        if joint is None or quantity in found.quantities or "p_value" in found.quantities:
            each = self._derive(quantity, found.quantities, found.target)
        if joint is None and each is None:
            measure = next(name for name in self.measures if self._quantities[name] == quantity)
            raise ValueError(f"this analysis cannot give the measure {measure!r}")
        numbers = {} if joint is None else {JOINT: joint.reshape(())}
        if each is None:
            return numbers
        if self.settings.pooled:
            return {"pooled": each.mean()} | numbers
        return dict(zip(found.target.names, each.reshape(-1), strict=True)) | numbers

    def record(self, found: Findings) -> dict[Column, Any]:
        """One replication's numbers. If any is missing, the analysis has failed and all are NaN."""
        numbers = {
            Column(self.name, name, quantity): value
            for quantity in self.wanted
            for name, value in self._numbers(found, quantity).items()
        }
        numpy = jnp if is_traced(list(numbers.values()), found.status) else np
        may_be_infinite = np.array([column.quantity in _MAY_BE_INFINITE for column in numbers])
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


def worst(statuses: Sequence[Any]) -> Any:
    """One status for several computations: undecided before failed, and failed before answered."""
    numpy = numpy_for(list(statuses))
    codes = numpy.hstack([numpy.ravel(status) for status in statuses])
    return numpy.where((codes == UNDECIDED).any(), UNDECIDED, codes.max())


def contains(lower: Any, upper: Any, value: Any) -> Any:
    numpy = numpy_for(lower, upper, value)
    return numpy.where(numpy.isnan(lower) | numpy.isnan(upper), np.nan, (lower <= value) & (value <= upper))


def _in_order(values: Any, names: Sequence[str]) -> Float[AnyArray, " k"] | None:
    """A number for each name, or None if `values` lacks one."""
    if not isinstance(values, dict):
        vector = as_numbers(values, "truth").ravel()
        return vector + np.zeros(len(names)) if vector.size in (1, len(names)) else None
    entries: dict[str, Any] = {}
    for stem, value in values.items():
        covered = [stem] if stem in names else [name for name in names if name.startswith(f"{stem}[")]
        if covered and value is not None and (part := _in_order(value, covered)) is not None:
            entries |= dict(zip(covered, part, strict=True))
    if len(entries) < len(names):
        return None
    return numpy_for(entries).stack([entries[name] for name in names])


def _vector(values: Any, target: Reported, key: str) -> Float[AnyArray, " k"]:
    """`values` may be for the target itself, or for the parameters that it is a function of."""
    vector = _in_order(values, target.names)
    if (
        vector is None
        and target.of_parameters
        and (theta := _in_order(values, target.parameters)) is not None
    ):
        vector = target.of_parameters(theta)
    if vector is None or not (is_traced(vector) or np.isfinite(np.asarray(vector)).all()):
        raise ValueError(
            f"{key} = {values!r} must give a finite number for each of {', '.join(target.names)}"
        )
    return vector
