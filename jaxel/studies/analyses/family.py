"""Analyses of `family = ...`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxel import families
from jaxel.runtime.status import Status
from jaxel.studies.analyses.base import Analysis, CommonSettings, Findings
from jaxel.studies.settings import Table, call_with, choice, import_object, parse
from jaxel.weighted.candidates import RULES
from jaxel.weighted.estimate import parameter_names, weighted_estimate
from jaxel.weighted.likelihood import checked_sample


class _FamilySettings(CommonSettings, kw_only=True):
    family: str
    method: str = "weighted"
    candidates: str = "auto"
    num_candidates: int = 2000
    subset_size: int | None = None
    corrected: bool = True


class FamilyAnalysis(Analysis):
    """The likelihood-weighted estimator, or a classical estimator of the same parameter."""

    def configure(self, table: Table, folder: Path) -> CommonSettings:
        name = str(table["family"])
        build = (
            import_object(name, folder)
            if ":" in name
            else families.BY_NAME[choice(name, families.BY_NAME, "family")]
        )
        settings, known = parse(table, _FamilySettings, build)
        self.family = call_with(build, known)
        self.method = choice(settings.method, ["weighted", "mle", "mean", "median"], "method")
        self.options = {key: getattr(settings, key) for key in ("num_candidates", "subset_size", "corrected")}
        self.options["candidates"] = choice(settings.candidates, RULES, "candidates")
        return settings

    def known_truth(self, names: Sequence[str]) -> Any:
        kinds = [name.partition("[")[0] for name in names]
        parts = {kind: self.source.truth(kind) for kind in kinds}
        if any(part is None for part in parts.values()):
            return None
        return np.concatenate([np.resize(part, kinds.count(kind)) for kind, part in parts.items()]).tolist()  # type: ignore[arg-type]

    def find(self, key: Any, data: Any, careful: bool) -> Findings:
        x, _ = checked_sample(self.selected(data), self.family)
        names = parameter_names(self.family, x.shape[1:])
        if self.method == "weighted":
            result = weighted_estimate(x, self.family, key=key, **self.options)
            # A collapsed posterior is one point: its interval misses, and its estimate still counts.
            lower, upper = jnp.where(result.collapsed, result.estimate, result.interval(self.level).T)
            sd = jnp.where(result.collapsed, 0, result.sd)
            quantities = {"estimate": result.estimate, "posterior_sd": sd, "lower": lower, "upper": upper}
            return Findings(names, quantities | {"ess": jnp.full(len(names), result.ess)}, result.status)
        if self.method == "mle":
            estimate = self.family.mle(x)
        elif list(self.family.unknowns(x.shape[1:])) == ["location"]:
            estimate = (jnp.mean if self.method == "mean" else jnp.median)(x, 0)
        else:
            raise ValueError(f"the {self.method} estimates only a location, not {', '.join(names)}")
        status = jnp.where(self.family.in_support(x).all(), Status.CONVERGED, Status.OUTSIDE_SUPPORT)
        return Findings(names, {"estimate": estimate}, status)
