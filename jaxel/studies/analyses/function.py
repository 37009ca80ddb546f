"""Analyses by `function = ...`."""

import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxel.models.data import as_rows
from jaxel.runtime import precision
from jaxel.runtime.names import entry_names
from jaxel.studies.analyses.base import Analysis, CommonSettings, Findings
from jaxel.studies.settings import (
    Table,
    import_object,
    parse,
    refuse_unknown,
    within,
)


class _FunctionSettings(CommonSettings, kw_only=True):
    function: str
    traced: bool = True


class FunctionAnalysis(Analysis):
    """A user's `analyse(key, data, **settings)`."""

    def configure(self, table: Table, folder: Path) -> CommonSettings:
        function = import_object(str(table["function"]), folder)
        arguments = inspect.signature(function).parameters
        # The function gets `level` and `null` if it asks for them, though they are also our own keys.
        shared = {key: table[key] for key in ("level", "null") if key in arguments and key in table}
        settings, extras = parse(table, _FunctionSettings, functools.partial(function, **shared), skip=2)
        self.function, self.traced = functools.partial(function, **shared, **extras), settings.traced
        self.takes_jax_key = settings.traced
        return settings

    def find(self, key: Any, data: Any, careful: bool) -> Findings:
        data = self.selected(data)
        if self.takes_jax_key and self.source.is_fixed:
            data = jax.tree.map(jnp.asarray, as_rows(data))
        result = self.function(precision.as_key(key) if self.takes_jax_key else key, data)
        known = ["estimate", "lower", "upper", "p_value"]
        if not isinstance(result, Mapping) or not result:
            raise ValueError(f"the function must return a dict with some of {', '.join(known)}")
        with within("the function's result"):
            refuse_unknown(result, known)
        quantities = {name: precision.as_numbers(value, name).reshape(-1) for name, value in result.items()}
        size = max(len(values) for values in quantities.values())
        if any(
            len(values) != size and (name, len(values)) != ("p_value", 1)
            for name, values in quantities.items()
        ):
            raise ValueError("the function's results must all have the same length")
        return Findings(entry_names("theta", (size,) if size > 1 else ()), quantities)
