"""Analyses of `family = ...`."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxel import families
from jaxel.runtime.status import Status
from jaxel.studies.analyses.base import Analysis, CommonSettings, Findings
from jaxel.studies.settings import (
    Table,
    call_with,
    choice,
    parse,
)
from jaxel.weighted.estimate import weighted_estimate
from jaxel.weighted.likelihood import checked


class _FamilySettings(CommonSettings, kw_only=True):
    family: str
    method: str = "weighted"


class FamilyAnalysis(Analysis):
    """The likelihood-weighted estimator, or a classical estimator of the same parameter."""

    def configure(self, table: Table, folder: Path) -> CommonSettings:
        names = [name for name in families.__all__ if name != "Family"]
        constructor = getattr(families, choice(table["family"], names, "family"))
        settings, known = parse(table, _FamilySettings, constructor)
        self.family = call_with(constructor, known) if known else constructor()
        self.kind = self.family.parameter
        methods = ["weighted", "mle"] + (["mean", "median"] if self.kind == "location" else [])
        self.method = choice(settings.method, methods, "method")
        return settings

    def find(self, key: Any, data: Any, careful: bool) -> Findings:
        x, _ = checked(self.selected(data), self.family, "single")
        if self.method != "weighted":
            estimate = {"mle": self.family.mle, "mean": jnp.mean, "median": jnp.median}[self.method](x)
            status = jnp.where(self.family.in_support(x).all(), Status.CONVERGED, Status.OUTSIDE_SUPPORT)
            return Findings([self.kind], {"estimate": estimate}, status)
        result = weighted_estimate(x, self.family)
        lower, upper = result.interval(self.level)
        quantities = {"estimate": result.estimate, "posterior_sd": result.sd, "ess": result.ess}
        return Findings([self.kind], quantities | {"lower": lower, "upper": upper}, result.status)
