"""Analyses of `model = ...` or `formula = ...`."""

import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array
from msgspec import Meta
from scipy import special

from jaxel import models
from jaxel.bayes.posterior import Posterior
from jaxel.bayes.prior import as_prior
from jaxel.dual.divergences import METHODS, Divergence, as_divergence
from jaxel.models.estimate import first_estimate
from jaxel.models.model import Model
from jaxel.models.parameters import flatten
from jaxel.runtime.status import Status
from jaxel.studies.analyses.base import Analysis, CommonSettings, Findings, worst
from jaxel.studies.settings import (
    Table,
    choice,
    import_object,
    one_of,
    parse,
    within,
)
from jaxel.studies.sources import build_distribution


class _ModelSettings(CommonSettings, kw_only=True):
    model: str | None = None
    formula: str | None = None
    method: str = "el"


class _RatioSettings(_ModelSettings, kw_only=True):
    calibration: str = "chi2"


class _PosteriorSettings(_ModelSettings, kw_only=True):
    sampler: str = "auto"
    prior: Table | None = None
    chains: Annotated[int, Meta(ge=1, le=10**5)] = 4
    draws: Annotated[int, Meta(ge=10, le=10**7)] = 1000


class _PriorSettings(msgspec.Struct):
    distribution: str


class _OfModel(Analysis):
    """An analysis of `model = ...` or `formula = ...`."""

    def read_model(self, table: Table, folder: Path, schema: type[_ModelSettings]) -> Any:
        reference = str(table.get("model", ""))
        own = import_object(reference, folder) if ":" in reference else None
        settings, extras = parse(table, schema, own, skip=1)
        self.build: Callable[[Any], Model]
        if own:
            self.build, self.kind = functools.partial(own, **extras), reference
        elif settings.formula is not None:
            self.build, self.kind = functools.partial(models.regression, settings.formula), "coefficients"
            self.traced = False  # Formulas are evaluated by pandas.
        else:
            self.build = getattr(models, choice(reference, ["mean"], "model"))
        own_method = import_object(settings.method, folder) if ":" in settings.method else None
        method: Any = own_method() if inspect.isclass(own_method) else own_method
        self.divergence = as_divergence(method or choice(settings.method, [*METHODS, "t"], "method"))
        return settings

    def model(self, data: Any) -> Model:
        model = self.build(self.selected(data) if self.kind != "coefficients" else data)
        if not isinstance(model, Model):
            raise ValueError(f"the model function must return a jaxel.Model, not {type(model).__name__}")
        return model


@functools.partial(jax.jit, static_argnums=(0, 1))
def _statistic(
    divergence: Divergence, careful: bool, model: Model, flat: Array
) -> tuple[Array, Array, Array]:
    root = model.root(flat, divergence, careful)
    return -2 * root.log_ratio, root.rank, root.status


@jax.jit
def _estimate(model: Model) -> tuple[Array, Array]:
    first = first_estimate(model)
    return first.params, jnp.where(first.solves_equations, Status.CONVERGED, Status.MAX_STEPS)


class RatioAnalysis(_OfModel):
    """The estimate, and the likelihood ratio test of the whole parameter, at the truth or the null."""

    def configure(self, table: Table, folder: Path) -> CommonSettings:
        settings = self.read_model(table, folder, _RatioSettings)
        self.calibration = choice(settings.calibration, ["chi2", "f"], "calibration")
        return settings

    def _critical_values(self, rows: int, most: int) -> np.ndarray:
        """By rank. At rank 0 the statistic is 0, and is accepted."""
        rank = np.arange(1, most + 1)
        if self.calibration == "chi2":
            return np.r_[0, special.chdtri(rank, 1 - self.level)]
        if rows <= most:
            raise ValueError(f"the F calibration needs more than {most} rows")
        return np.r_[0, rank * (rows - 1) / (rows - rank) * special.fdtri(rank, rows - rank, self.level)]

    def find(self, key: Any, data: Any, careful: bool) -> Findings:
        model = self.model(data)
        g, counts = jax.eval_shape(Model.rows, model, flatten(model.init, model.init))
        rows, moments = g.shape
        if moments != len(model.names):
            raise ValueError(
                f"tests need as many moments as parameters, not {moments} for {len(model.names)}"
            )
        if counts is not None and self.calibration == "f":
            raise ValueError("the F calibration does not take counts")
        quantities, status = {}, jnp.int32(Status.CONVERGED)
        if {"estimate", "error", "squared_error"} & set(self.wanted):
            quantities["estimate"], status = _estimate(model)
        for quantity, value in ("covered", self.truth), ("rejected", self.null):
            if quantity in self.wanted:
                statistic, rank, solved = _statistic(self.divergence, careful, model, value(model.names))
                accepted = statistic <= jnp.asarray(self._critical_values(rows, moments))[rank]
                quantities[quantity], status = (
                    accepted if quantity == "covered" else ~accepted,
                    worst(status, solved),
                )
        return Findings(model.names, quantities, status)


class PosteriorAnalysis(_OfModel):
    """`jaxel.sample`. The estimate is the posterior mean, and the interval is central."""

    traced = False
    always_kept = ("estimate_mcse",)
    posterior: Posterior | None = None
    """For a file or data set, its one posterior."""

    def configure(self, table: Table, folder: Path) -> CommonSettings:
        from jaxel.bayes.sample import SAMPLERS  # Loads blackjax.

        settings = self.read_model(table, folder, _PosteriorSettings)
        sampler = choice(settings.sampler, SAMPLERS, "sampler")
        self.options = {"sampler": sampler, "chains": settings.chains, "draws": settings.draws}
        with within("prior"):
            self.prior = None if settings.prior is None else self._read_prior(settings.prior)
        return settings

    def _read_prior(self, table: Table) -> Any:
        if all(isinstance(value, dict) for value in table.values()):
            return {name: self._read_prior(inner) for name, inner in table.items()}
        one_of(table, ["distribution"], [])
        return build_distribution(table, _PriorSettings)[0]

    def rehearse(self, key: Any, data: Any) -> Findings:
        model = self.model(data)
        as_prior(self.prior, model)
        ones = np.ones(len(model.names))
        return self._findings(
            Posterior(model.names, np.ones((1, 2, 1)) * ones, ones, ones, 0, 1, ones, "", 0)
        )

    def find(self, key: Any, data: Any, careful: bool) -> Findings:
        from jaxel.bayes.sample import sample

        posterior = sample(self.model(data), self.prior, self.divergence, key=key, **self.options)
        if self.source.is_fixed:
            self.posterior = posterior
        return self._findings(posterior)

    def _findings(self, posterior: Posterior) -> Findings:
        lower, upper = posterior.interval(self.level).T
        quantities = {
            "estimate": posterior.mean,
            "estimate_mcse": posterior.sd / np.sqrt(posterior.ess),
            "posterior_sd": posterior.sd,
            "lower": lower,
            "upper": upper,
            "ess": posterior.ess,
            "rhat": posterior.rhat,
            "divergences": np.full(len(lower), posterior.divergences),
        }
        return Findings(posterior.names, quantities)


class StudentAnalysis(Analysis):
    """Student's t interval for a mean."""

    def configure(self, table: Table, folder: Path) -> CommonSettings:
        settings, _ = parse(table, _ModelSettings)
        if settings.model is None or settings.model.lower() != "mean":
            raise ValueError('method = "t" needs model = "mean"')
        return settings

    def find(self, key: Any, data: Any, careful: bool) -> Findings:
        model = models.mean(self.selected(data))
        x = model.data
        if len(x) < 2:
            raise ValueError("Student's t needs at least 2 rows")
        half = special.stdtrit(len(x) - 1, (1 + self.level) / 2) * x.std(0, ddof=1) / math.sqrt(len(x))
        return Findings(
            model.names, {"estimate": x.mean(0), "lower": x.mean(0) - half, "upper": x.mean(0) + half}
        )
