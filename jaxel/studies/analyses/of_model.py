"""What the analyses of `model = ...` or `formula = ...` share: a model, and its target."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import msgspec
import numpy as np
from jaxtyping import Float
from msgspec import Meta

from jaxel.dual.augmentations import Adjusted, Balanced
from jaxel.dual.divergences import CressieRead
from jaxel.dual.regularized import Regularized
from jaxel.inference.fit import fit
from jaxel.inference.hypothesis import Contrasts, Layout, read_contrasts
from jaxel.inference.objective import FIT_METHODS, as_fit_method
from jaxel.models.likelihood import Likelihood
from jaxel.runtime.precision import AnyArray, numpy_for
from jaxel.studies.analyses.base import Analysis, CommonSettings, Reported
from jaxel.studies.analyses.catalogue import MODELS, ROW_OPTIONS, Entry
from jaxel.studies.analyses.direct import DIRECT
from jaxel.studies.config.settings import Table, call_with, choice, parse, within

_TUNABLE = {
    "cressie_read": CressieRead,
    "adjusted": Adjusted,
    "balanced": Balanced,
    "regularized": Regularized,
}


class ModelSettings(CommonSettings, kw_only=True):
    model: str | None = None
    formula: str | None = None
    method: str | Table = "el"
    parameter: str | Annotated[list[str], Meta(min_length=1)] | None = None
    counts: str | None = None
    sampling_weights: str | None = None
    cluster: str | None = None
    block: Annotated[int, Meta(ge=1)] | None = None


class _NamedMethod(msgspec.Struct):
    name: str


def contrast_value(contrasts: Contrasts, theta: Float[AnyArray, "... p"]) -> Float[AnyArray, "... k"]:
    if contrasts.function is None:
        return (contrasts.lhs * theta[..., None, :]).sum(-1)
    return jax.numpy.vectorize(contrasts.function.__call__, signature="(p)->(k)")(theta)


def contrast_slopes(contrasts: Contrasts, theta: Float[AnyArray, " p"]) -> Float[AnyArray, "k p"]:
    return contrasts.lhs if contrasts.function is None else jax.jacfwd(contrasts.function)(theta)


class OfModel(Analysis):
    methods: ClassVar[Mapping[str, Any]] = FIT_METHODS
    method: Any = "el"

    def _entry_of_design(self) -> Entry:
        if (build := self.source.model) is None:
            raise ValueError('model = "design" is for a design that has moments of its own')
        return Entry(lambda options, data: build(data), lambda known: known("design"))

    def read_model(self, table: Table, schema: type[ModelSettings]) -> Any:
        has_instruments = re.search(r"\[[^\]]*~", str(table.get("formula")))
        name = str(table.get("model", "iv" if has_instruments else "regression"))
        if ":" in name:
            own = self.workspace.load(name)
            settings, self.extras = parse(table, schema, own, skip=1)
            self.entry = Entry(
                lambda options, data, **extras: own(data, **extras), lambda known, **extras: None
            )
        else:
            name = choice(name, [*MODELS, *DIRECT, "design"], "model")
            self.entry = MODELS.get(name) or self._entry_of_design()
            arguments = 2 if self.entry.takes_formula else len(self.entry.columns) or 1
            settings, self.extras = parse(table, schema, self.entry.build, skip=1 + arguments)
        if self.entry.takes_support and str(table.get("calibration")).lower() == "auto":
            self.extras.setdefault("support", "auto")
        self.model_name, self.formula = name, settings.formula
        unused = [key for key in (*ROW_OPTIONS, "block") if name not in MODELS and getattr(settings, key)]
        if unused := unused + ["formula"] * bool(self.formula and not self.entry.takes_formula):
            raise ValueError(f"the model {name!r} does not take {unused[0]}")
        if self.entry.takes_formula:
            from jaxel.formulas.traced import can_trace  # Loads formulaic.

            if (formula := self.formula or self.source.formula) is None:
                raise ValueError("missing key 'formula'")
            self.formula, self.traced = formula, self.source.traced and can_trace(formula)
        self.traced &= settings.cluster is None  # The number of clusters would decide the shapes.
        return settings

    def read_method(self, given: str | Table) -> Any:
        """A name, `"module:variant"`, or a table with either as its `name` and then the method's settings."""
        table = {"name": given} if isinstance(given, str) else given
        name = str(table.get("name"))
        if ":" in name:
            method = self.workspace.load(name)
        else:
            name = choice(name, [*self.methods, *_TUNABLE], "method")
            method = _TUNABLE.get(name) or self.methods[name]
        with within("method"):
            is_built = not (inspect.isclass(method) or inspect.isfunction(method))
            _, settings = parse(table, _NamedMethod, None if is_built else method)
            return as_fit_method(method if is_built else call_with(method, settings))

    def model(self, data: Any) -> Likelihood:
        options: dict[str, Any] = {key: getattr(self.settings, key) for key in (*ROW_OPTIONS, "block")}
        options = {key: value for key, value in options.items() if value is not None}
        if self.entry.takes_formula:
            model = self.entry.build(options, self.formula, data, **self.extras)
        else:
            options |= {key: self.column(data, options[key]) for key in ROW_OPTIONS if key in options}
            if self.model_name == "mean" and self.settings.columns:
                options["names"] = self.settings.columns
            arguments = self.arguments(data, self.entry.columns)
            if self.model_name == "mean" and isinstance(columns := arguments[0], dict):
                options["names"], arguments = (
                    list(columns),
                    [numpy_for(columns).stack(list(columns.values()), 1)],
                )
            model = self.entry.build(options, *arguments, **self.extras)
        if not isinstance(model, Likelihood):
            raise ValueError(f"the model function must return a jaxel.Model, not {type(model).__name__}")
        # Traced data cannot show that they are all 0 or 1, but their source may.
        if self.entry.takes_support and (add_support := model.equations.traits.automatic_support):
            if self.source.is_binary:
                return add_support(
                    model.equations, jax.tree.map(lambda x: np.zeros(x.shape), model.equations.data)
                )
            if self.source.population is not None:
                return add_support(model.equations, self.model(self.source.population).equations.data)
        return model

    def target(self, model: Likelihood) -> tuple[Reported, Contrasts]:
        which, layout = self.settings.parameter or self.entry.parameter, Layout(model.names, model.init)
        contrasts = read_contrasts(which, layout)
        if which is None:
            return Reported(model.names, model.names), contrasts
        names = [which] if isinstance(which, str) else which
        if len(names) < len(contrasts.lhs):  # "beta" stands for "beta[0]", "beta[1]", ...
            names = [name for name in model.names if name.startswith(f"{which}[")]
        return Reported(names, model.names, functools.partial(contrast_value, contrasts)), contrasts

    def known_truth(self, target: Reported) -> Any:
        # A design's coefficients are those of its own response and regressors.
        if self.entry.takes_formula and not str(self.formula).replace(" ", "").startswith("y~"):
            return None
        truth = self.entry.truth(self.source.truth, **self.extras)
        is_other_model = (
            self.entry.takes_formula and truth is not None and set(truth) != set(target.parameters)
        )
        return None if is_other_model else truth

    def population_truth(self, population: Any) -> Any:
        found = fit(self.model(population), self.method)
        return dict(zip(found.names, found.params, strict=True))
