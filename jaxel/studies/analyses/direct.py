"""Estimators that are not models of moments. They are not traced."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxel import bayes, npmle
from jaxel.runtime.execute import Effort
from jaxel.runtime.names import entry_names
from jaxel.studies.analyses.base import Analysis, CommonSettings, Findings, Reported
from jaxel.studies.analyses.catalogue import Entry
from jaxel.studies.config.settings import Table, choice, parse
from jaxel.studies.data.distributions import build_distribution


class _DirectSettings(CommonSettings, kw_only=True):
    model: str


def _of_one(name: str, **numbers: Any) -> Findings:
    return Findings(
        Reported([name]), {key: np.array(value, float).reshape(1) for key, value in numbers.items()}
    )


def _kaplan_meier(
    analysis: Analysis,
    time: Any,
    event: Any,
    at: Any = None,
    quantile: float = 0.5,
    calibration: str = "chi2",
) -> Findings:
    curve = npmle.kaplan_meier(time, event)
    if at is None:
        lower, upper = curve.quantile_confint(quantile, analysis.level, calibration=calibration)
        return _of_one("quantile", estimate=curve.quantile(quantile), lower=lower, upper=upper)
    lower, upper = curve.confint(at, analysis.level, calibration=calibration)
    return _of_one("survival", estimate=curve.survival(at), lower=lower, upper=upper)


def _log_concave(analysis: Analysis, x: Any, at: Any = None, quantile: Any = None) -> Findings:
    density = npmle.log_concave(x)
    if at is not None:
        return _of_one("density", estimate=density.density(at))
    if quantile is not None:
        return _of_one("quantile", estimate=density.quantile(quantile))
    return _of_one("mode", estimate=density.mode)


def _true_feature(known: Callable[..., Any], at: Any = None, quantile: Any = None) -> Any:
    if at is not None:
        return known("density", at)
    return known("location") if quantile is None else known("quantile", quantile)


def _james_stein(analysis: Analysis, x: Any, centre: float | None = None) -> Findings:
    found = bayes.james_stein(*(x if isinstance(x, tuple) else [x]), centre=centre)
    names = entry_names("mean", found.estimate.shape)
    return Findings(Reported(names), {"estimate": found.estimate, "posterior_sd": found.sd})


def _bayes_factor(
    analysis: Analysis,
    x: Any,
    prior: Table,
    quantile: float = 0.5,
    alternative: str = "two-sided",
    threshold: float = 3.0,
) -> Findings:
    """Of one sample against `null`, or of a pair of samples. It rejects above `threshold`."""
    samples = x if isinstance(x, tuple) else list(x.values()) if isinstance(x, dict) else np.asarray(x).T
    samples = [samples] if np.ndim(samples[0]) == 0 else samples
    if len(samples) > 2:
        raise ValueError(f"a Bayes factor is for one sample or two, not {len(samples)}")
    null = analysis.null(Reported(["quantile"]))[0] if len(samples) == 1 else None
    options: dict[str, Any] = {"level": quantile, "null": null, "alternative": alternative, "log": True}
    value = bayes.quantile_bayes_factor(*samples, prior=build_distribution(prior)[0], **options)
    return _of_one("quantile", log_bayes_factor=value, rejected=value > np.log(threshold))


DIRECT = {
    "kaplan_meier": Entry(
        _kaplan_meier,
        lambda known, at=None, quantile=0.5: (
            known("quantile", quantile) if at is None else known("survival", at)
        ),
        ("time", "event"),
    ),
    "log_concave": Entry(_log_concave, _true_feature),
    "james_stein": Entry(_james_stein, lambda known, centre=None: known("mean")),
    "quantile_bayes_factor": Entry(
        _bayes_factor, lambda known, quantile=0.5, **others: known("quantile", quantile)
    ),
}


class DirectAnalysis(Analysis):
    traced = False

    def configure(self, table: Table) -> Any:
        self.entry = DIRECT[choice(table["model"], DIRECT, "model")]
        settings, self.extras = parse(
            table, _DirectSettings, self.entry.build, 1 + (len(self.entry.columns) or 1)
        )
        return settings

    def find(self, key: Any, data: Any, effort: Effort) -> Findings:
        return self.entry.build(self, *self.arguments(data, self.entry.columns), **self.extras)

    def known_truth(self, target: Reported) -> Any:
        return self.entry.truth(self.source.truth, **self.extras)

    def population_truth(self, population: Any) -> Any:
        if self.entry.build is _bayes_factor:
            return np.quantile(
                self.selected(population), self.extras.get("quantile", 0.5), method="inverted_cdf"
            )
        return self.find(None, population, Effort.FULL).quantities["estimate"]
