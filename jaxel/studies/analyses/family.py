"""Analyses of `family = ...`."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxel import families
from jaxel.inference.calibration import ChiSquare
from jaxel.runtime.execute import Effort
from jaxel.runtime.precision import AnyArray
from jaxel.runtime.status import Status
from jaxel.studies.analyses.base import Analysis, CommonSettings, Findings, Reported
from jaxel.studies.config.settings import Table, call_with, choice, parse
from jaxel.weighted.automatic import climbs_to_modes
from jaxel.weighted.candidates import RULES
from jaxel.weighted.estimate import parameter_names, weighted_estimate
from jaxel.weighted.likelihood import checked_sample

_CANDIDATES_IN_A_SOLVE = 100


class _FamilySettings(CommonSettings, kw_only=True):
    family: str
    method: str = "weighted"
    candidates: str | None = None
    num_candidates: int = 2000
    subset_size: int | None = None
    corrected: bool = True


class FamilyAnalysis(Analysis):
    """The likelihood-weighted estimator, or a classical estimator of the same parameter."""

    def configure(self, table: Table) -> Any:
        name = str(table["family"])
        build = (
            self.workspace.load(name)
            if ":" in name
            else families.BY_NAME[choice(name, families.BY_NAME, "family")]
        )
        settings, known = parse(table, _FamilySettings, build)
        self.family = call_with(build, known)
        self.method = choice(settings.method, ["weighted", "mle", "mean", "median"], "method")
        self.options = {key: getattr(settings, key) for key in ("num_candidates", "subset_size", "corrected")}
        self.rule = None if settings.candidates is None else choice(settings.candidates, RULES, "candidates")
        if self.method == "weighted" and self.rule not in (None, "single"):
            self.cost = 1 + settings.num_candidates // _CANDIDATES_IN_A_SOLVE
        return settings

    def known_truth(self, target: Reported) -> Any:
        parts = {kind: self.source.truth(kind) for kind in (name.partition("[")[0] for name in target.names)}
        return None if any(part is None for part in parts.values()) else parts

    def population_truth(self, population: Any) -> Any:
        return self._point_estimate(checked_sample(self.selected(population), self.family)[0])

    def _point_estimate(self, x: Float[AnyArray, "n *d"]) -> Array:
        if self.method in ("mle", "weighted"):
            return jnp.asarray(self.family.mle(x))
        if list(unknowns := self.family.unknowns(x.shape[1:])) != ["location"]:
            raise ValueError(f"the {self.method} estimates only a location, not {', '.join(unknowns)}")
        return (jnp.mean if self.method == "mean" else jnp.median)(x, 0)

    def _weighted(self, key: Any, x: Float[AnyArray, "n *d"], target: Reported) -> Findings:
        k = len(target.names)
        # Unless a config asks for another, a study is of the published estimator, wherever that is usable.
        rule = self.rule or ("auto" if climbs_to_modes(self.family, x.shape[1:], (k,)) else "single")
        result = weighted_estimate(x, self.family, rule, key, **self.options)
        # A collapsed posterior is one point: its interval misses, and its estimate still counts.
        lower, upper = jnp.where(result.collapsed, result.estimate, result.interval(self.level).T)
        quantities = {
            "estimate": result.estimate,
            "posterior_sd": jnp.where(result.collapsed, 0, result.sd),
            "lower": lower,
            "upper": upper,
            "ess": jnp.full(k, result.ess),
        }
        if self.needs("posterior_cdf"):
            below = result.candidates.reshape(-1, k) <= self.truth(target)
            quantities["posterior_cdf"] = (result.weights[:, None] * below).sum(0)
        return Findings(target, quantities, result.status)

    def _ratio_tests(self, x: Float[AnyArray, "n *d"], estimate: Array, target: Reported) -> dict[str, Array]:
        """The parametric likelihood ratio test of the whole θ."""

        def p_value(value: AnyArray) -> Array:
            best, there = (
                self.family.log_density(x, theta) for theta in (estimate, value.reshape(estimate.shape))
            )
            return ChiSquare().tail(jnp.maximum(2 * (best - there).sum(), 0), estimate.size)

        tests = {"p_value": p_value(self.null(target))} if self.needs("rejected", "p_value") else {}
        if self.needs("covered"):
            tests["covered"] = jnp.where(jnp.isnan(p := p_value(self.truth(target))), jnp.nan, p > self.alpha)
        return tests

    def find(self, key: Any, data: Any, effort: Effort) -> Findings:
        x = checked_sample(self.selected(data), self.family)[0]
        target = Reported(parameter_names(self.family, x.shape[1:]))
        if self.method == "weighted":
            return self._weighted(key, x, target)
        estimate = self._point_estimate(x)
        has_tests = self.method == "mle" and not self.family.is_unbounded(x.shape[1:])
        tests = self._ratio_tests(x, estimate, target) if has_tests else {}
        status = jnp.where(self.family.in_support(x).all(), Status.CONVERGED, Status.OUTSIDE_SUPPORT)
        if estimate.size == 1:
            return Findings(target, {"estimate": estimate} | tests, status)
        return Findings(target, {"estimate": estimate}, status, tests)
