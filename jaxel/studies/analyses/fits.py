"""Analyses by `jaxel.fit`."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from jaxel.inference.calibration import CALIBRATIONS
from jaxel.inference.fit import fit, fit_traced
from jaxel.inference.fitted import Calibration, Fitted
from jaxel.inference.hypothesis import Contrasts
from jaxel.inference.intervals import each_entry, intervals, pieces
from jaxel.inference.result import Fit
from jaxel.inference.testing import hypothesis_test, overidentification_test
from jaxel.models.catalogue.quantiles import is_quantile
from jaxel.runtime.execute import Effort
from jaxel.runtime.precision import AnyArray, is_traced
from jaxel.runtime.status import Status
from jaxel.studies.analyses.base import Findings, Reported, contains, worst
from jaxel.studies.analyses.of_model import ModelSettings, OfModel, contrast_slopes, contrast_value
from jaxel.studies.analyses.wald import accepts, wald_findings
from jaxel.studies.config.settings import Table, choice

_TESTS = ("lr", "wald", "robust_wald", "weak_iv")
_ENDS = ("lower", "upper", "length")
_SEARCH_COST = 16


class _FitSettings(ModelSettings, kw_only=True):
    calibration: str = "chi2"
    resamples: Annotated[int, Meta(ge=1, le=10**6)] = 1999
    test: str = "lr"
    alternative: str = "two-sided"
    overidentification: str | None = None
    simultaneous: bool = False


class FitAnalysis(OfModel):
    """Coverage is that of the test at the truth, unless the ends are found too, which costs far more."""

    def configure(self, table: Table) -> Any:
        settings = self.read_model(table, _FitSettings)
        self.method, self.test = self.read_method(settings.method), choice(settings.test, _TESTS, "test")
        self.calibration = choice(settings.calibration, CALIBRATIONS, "calibration")
        self.alternative = choice(settings.alternative, ["two-sided", "greater", "less"], "alternative")
        plain = (
            self.calibration in ("chi2", "f", *["auto"] * (self.test == "weak_iv"))
            and self.alternative == "two-sided"
        )
        if self.test != "lr" and (not plain or settings.simultaneous or settings.overidentification):
            raise ValueError(f"test = {self.test!r} is a two-sided test of the parameters, by 'chi2' or 'f'")
        self.finds_sets = self.test == "weak_iv" and any(
            end in measure.lower() for measure in settings.measures for end in _ENDS
        )
        self.traced &= not self.finds_sets  # A set in pieces has no fixed shape.
        self.cost = 1 if self.model_name == "mean" else _SEARCH_COST
        self.cost *= settings.resamples if self.calibration == "bootstrap" else 1
        return settings

    def _judge(
        self, fitted: Fitted, calibration: Calibration, contrasts: Contrasts, value: Float[Array, " k"]
    ) -> dict[str, Any]:
        """One hypothesis. What is not used is never compiled."""
        test = hypothesis_test(fitted, contrasts, value, self.alternative, calibration)
        statistic, df, most_df, p_value = test.statistic, test.df, len(value), test.p_value
        if self.test == "weak_iv" and (extra := max(int(fitted.rank) - fitted.num_params, 0)):
            statistic, df, most_df = (
                statistic + fitted.objective.estimate.minimum,
                df + extra,
                most_df + extra,
            )
            p_value = fitted.reference(calibration, contrasts).tail(statistic, df)
        accepted = p_value > self.alpha
        if self.alternative == "two-sided" and self.calibration in ("chi2", "f", "bartlett"):
            accepted = accepts(fitted.reference(calibration, contrasts), statistic, df, most_df, self.alpha)
        return {"covered": accepted, "rejected": ~accepted, "p_value": p_value, "status": test.status}

    def _tests(
        self,
        fitted: Fitted,
        calibration: Calibration,
        contrasts: Contrasts,
        values: Float[AnyArray, "m k"],
        each: bool,
    ) -> dict[str, Array]:
        """For each row of `values`, the verdict on each entry, or on all at once."""
        traced = is_traced(fitted)

        def over(function: Any, *arguments: Any) -> Any:
            """Traced, the tests share one piece of compiled code."""
            if traced and len(arguments[0]) > 1 and not is_quantile(fitted.objective.model):
                return jax.vmap(function)(*arguments)
            return jax.tree.map(lambda *fields: jnp.stack(fields), *map(function, *arguments))

        def at_each_value(contrasts: Contrasts, values: AnyArray) -> dict[str, Array]:
            return over(functools.partial(self._judge, fitted, calibration, contrasts), values)

        if not each:
            return at_each_value(contrasts, values)
        if contrasts.function is None:
            found = over(
                lambda row, at: at_each_value(Contrasts(row[None]), at[:, None]), contrasts.lhs, values.T
            )
        else:
            parts = [at_each_value(one, values[:, [i]]) for i, one in enumerate(each_entry(contrasts))]
            found = jax.tree.map(lambda *fields: jnp.stack(fields), *parts)
        return {name: field.T for name, field in found.items()}

    def _sets(
        self, fitted: Fitted, calibration: Calibration, target: Reported, contrasts: Contrasts
    ) -> Findings:
        """Each entry's set, whose length and coverage leave out the gaps between its pieces."""
        sets = [
            np.reshape(pieces(fitted, one, self.level, calibration, True), (-1, 2))
            for one in each_entry(contrasts)
        ]
        quantities = {
            "length": np.array([np.diff(one).sum() for one in sets]),
            "lower": np.array([one.min(initial=np.inf) for one in sets]),
            "upper": np.array([one.max(initial=-np.inf) for one in sets]),
        }
        if self.needs("covered"):
            truths = zip(sets, self.truth(target), strict=True)
            quantities["covered"] = np.array(
                [contains(one[:, 0], one[:, 1], truth).any() for one, truth in truths]
            )
        return Findings(target, quantities)

    def _intervals(
        self, fitted: Fitted, calibration: Calibration, target: Reported, contrasts: Contrasts
    ) -> Findings:
        """Each entry's interval. It fills any gaps in the test's set, so it may cover a rejected value."""
        side = "two-sided" if self.settings.simultaneous else self.alternative
        level = self.level if side == "two-sided" else 1 - 2 * self.alpha
        ends, _, status = intervals(fitted, contrasts, level, calibration, self.settings.simultaneous)
        lower = jnp.where(side == "less", -jnp.inf, ends[:, 0])
        upper = jnp.where(side == "greater", jnp.inf, ends[:, 1])
        quantities = {"lower": lower, "upper": upper}
        if self.needs("covered"):
            quantities["covered"] = contains(lower, upper, self.truth(target))
        return Findings(target, quantities, status)

    def _by_ratio(
        self, fitted: Fitted, calibration: Calibration, target: Reported, contrasts: Contrasts, each: bool
    ) -> Findings:
        settings, k = self.settings, len(target.names)
        quantities: dict[str, Any] = {}
        joint: dict[str, Any] = {}
        statuses: list[Any] = [Status.CONVERGED]
        by_ends = settings.simultaneous and self.needs("covered")
        if self.needs(*_ENDS) or by_ends:
            ends = (self._sets if self.finds_sets else self._intervals)(
                fitted, calibration, target, contrasts
            )
            quantities |= ends.quantities
            statuses.append(ends.status)
            if by_ends:
                joint["covered"] = quantities.pop("covered").min()
            elif not each:
                quantities.pop("covered", None)

        of_null = list(filter(self.needs, ["rejected", "p_value"]))
        if settings.overidentification and of_null:
            if not fitted.objective.overidentified:
                raise ValueError("overidentification needs more moments than parameters")
            test = overidentification_test(fitted, settings.overidentification, calibration)
            joint["p_value"], of_null = test.p_value, []
            statuses.append(test.status)
        has_joint_test = k > 1 and self.alternative == "two-sided"
        is_covered_by_test = not by_ends and (has_joint_test or "covered" not in quantities)
        rows = {"covered": 0} if self.needs("covered") and is_covered_by_test else {}
        values = [self.truth(target)] if rows else []
        if of_null and (settings.null is not None or not rows or "power" in " ".join(self.measures)):
            values.append(self.null(target))
        rows |= dict.fromkeys(of_null, len(values) - 1)
        asks = [(quantities, k > 1)] * each + [(joint, False)] * has_joint_test
        for results, separately in asks if values else []:
            stacked = jnp.stack(values) if is_traced(values) else np.stack(values)
            found = self._tests(fitted, calibration, contrasts, stacked, separately)
            results |= {
                quantity: found[quantity][row] for quantity, row in rows.items() if quantity not in results
            }
            statuses.append(found["status"])
        return Findings(target, quantities, worst(statuses), joint)

    def find(self, key: Any, data: Any, effort: Effort) -> Findings:
        target, contrasts = self.target(model := self.model(data))
        if is_traced(model):
            fitted = fit_traced(model, self.method, effort, self.calibration)
        else:
            fitted = fit(model, self.method, self.calibration)._fitted
        calibration, k = Calibration(self.calibration, self.settings.resamples, key), len(target.names)
        each = k == 1 or self.entry.takes_formula or self.settings.parameter is not None
        result, is_wald = Fit(fitted), self.test.endswith("wald")
        status = jnp.where(result.status == Status.INFEASIBLE, Status.NO_SOLUTION, result.status)
        if is_wald:
            reference = fitted.reference(calibration, contrasts)
            cov = result.robust_cov if self.test == "robust_wald" else result.cov
            references = reference if each else None, reference if k > 1 else None
            return wald_findings(self, target, contrasts, result.params, cov, *references)._replace(
                status=status
            )

        found = self._by_ratio(fitted, calibration, target, contrasts, each)
        if not self.needs("estimate", "error", "squared_error", "std_error"):
            return found
        slopes = contrast_slopes(contrasts, result.params)
        errors = (slopes[:, :, None] * result.cov * slopes[:, None]).sum((1, 2)) ** 0.5
        estimates = {"estimate": contrast_value(contrasts, result.params), "std_error": errors}
        return found._replace(
            quantities={**found.quantities, **estimates}, status=worst([found.status, status])
        )
