"""Analyses by `function = ...`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxel.runtime import precision
from jaxel.runtime.data import as_rows
from jaxel.runtime.execute import Effort
from jaxel.runtime.names import entry_names
from jaxel.studies.analyses.base import Analysis, CommonSettings, Findings, Reported
from jaxel.studies.config.settings import Table, parse, refuse_unknown, within

_RESULTS = ("estimate", "lower", "upper", "p_value", "std_error", "posterior_sd", "posterior_cdf")
_SHARED = ("level", "null")
"""Our own keys, which the function gets too if it can take them."""


class _FunctionSettings(CommonSettings, kw_only=True):
    function: str
    names: list[str] | None = None


class FunctionAnalysis(Analysis):
    """A user's `analyse(key, data, **settings)`."""

    def configure(self, table: Table) -> Any:
        function = self.workspace.load(str(table["function"]))
        arguments = inspect.signature(function).parameters
        takes_any = any(one.kind == one.VAR_KEYWORD for one in arguments.values())
        self._takes = [key for key in _SHARED if takes_any or key in arguments]
        self._requires_null = "null" in arguments and arguments["null"].default is inspect.Parameter.empty
        supplied = functools.partial(function, **dict.fromkeys(self._takes))
        settings, extras = parse(table, _FunctionSettings, supplied, skip=2)
        self.function = functools.partial(function, **extras)
        return settings

    def _given_null(self) -> Any:
        """As the config writes it. The truth stands in for it, except that power there would be the size."""
        null = self.settings.null
        if null is None and not self.power_measures:
            null = self.true_values(Reported(self.settings.names or ()))
        if null is None and self._requires_null:
            raise ValueError("missing key 'null'")
        return null

    def population_truth(self, population: Any) -> Any:
        # The truth cannot be the null while it is being found, and an estimate does not depend on the null.
        estimate = self._call(np.zeros(2, np.uint32), population, null=0.0).quantities.get("estimate")
        return None if estimate is None else estimate.squeeze()

    def find(self, key: Any, data: Any, effort: Effort) -> Findings:
        return self._call(key, data, self._given_null() if "null" in self._takes else None)

    def _call(self, key: Any, data: Any, null: Any) -> Findings:
        values = {"level": self.level, "null": null}
        shared = {name: values[name] for name in self._takes if values[name] is not None}
        data = self.selected(data)
        if self.settings.traced and not precision.is_traced(key):
            data = jax.tree.map(jnp.asarray, as_rows(data))
        result = self.function(precision.as_key(key) if self.settings.traced else key, data, **shared)
        if not isinstance(result, Mapping) or not result:
            raise ValueError(f"the function must return a dict with some of {', '.join(_RESULTS)}")
        with within("the function's result"):
            refuse_unknown(result, _RESULTS)
        quantities = {name: precision.as_numbers(value, name).reshape(-1) for name, value in result.items()}
        size = max(len(values) for values in quantities.values())
        is_joint = size > 1 and len(quantities.get("p_value", ())) == 1
        joint = {"p_value": quantities.pop("p_value")} if is_joint else {}
        names = self.settings.names or entry_names("theta", (size,) if size > 1 else ())
        if any(len(values) != len(names) for values in quantities.values()):
            raise ValueError(
                "the function's results must all have the same length, which is that of any names"
            )
        return Findings(Reported(names), quantities, joint=joint)
