"""Analyses with a `prior` or a `sampler`. The estimate is the posterior mean, and the interval is central."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from msgspec import Meta

from jaxel import bayes
from jaxel.bayes.prior import as_prior
from jaxel.dual.methods import METHODS
from jaxel.models.likelihood import Likelihood
from jaxel.models.model import Model
from jaxel.runtime.execute import Effort
from jaxel.runtime.status import LARGEST_PARETO_K, LARGEST_RHAT
from jaxel.studies.analyses.base import Findings, Reported
from jaxel.studies.analyses.of_model import ModelSettings, OfModel, contrast_value
from jaxel.studies.config.settings import Table, call_with, choice, within
from jaxel.studies.data.distributions import build_distribution
from jaxel.studies.storage.columns import UNMIXED

_WITHOUT_DRAWS = ("quadrature", "exact")
_OF_DRAWS = ("ess", "rhat", "pareto_k", "acceptance", "divergences")
_QUADRATURE_COST = 256


class _PosteriorSettings(ModelSettings, kw_only=True):
    sampler: str = "auto"
    prior: Table | str | None = None
    chains: Annotated[int, Meta(ge=1, le=10**5)] = 4
    draws: Annotated[int, Meta(ge=10, le=10**7)] = 1000
    warmup: Annotated[int, Meta(ge=1, le=10**7)] = 600
    slack: list[int] = []  # noqa: RUF012  msgspec copies it.


def _distributions(table: Table) -> Any:
    if table and all(isinstance(value, dict) for value in table.values()):
        return {name: _distributions(inner) for name, inner in table.items()}
    return build_distribution(table)[0]


class PosteriorAnalysis(OfModel):
    methods = METHODS
    always_kept: tuple[str, ...] = ("estimate_mcse",)

    def configure(self, table: Table) -> Any:
        from jaxel.bayes.sample import SAMPLERS  # Loads blackjax.

        settings = self.read_model(table, _PosteriorSettings)
        self.method = self.read_method(settings.method)
        self.sampler = choice(settings.sampler, [*SAMPLERS, *_WITHOUT_DRAWS, "robust"], "sampler")
        if self.sampler not in _WITHOUT_DRAWS:
            self.always_kept += (UNMIXED,)
        self.options = {"chains": settings.chains, "draws": settings.draws, "warmup": settings.warmup}
        if self.sampler == "exact" and (self.model_name != "quantile" or self.extras.get("bandwidth")):
            raise ValueError('sampler = "exact" is for model = "quantile", without a bandwidth')
        if self.sampler in _WITHOUT_DRAWS and settings.parameter is not None:
            raise ValueError(
                f"sampler = {self.sampler!r} is for a model with one parameter; remove parameter"
            )
        prior: Any = settings.prior
        self.shrinking = (
            dict(prior) if isinstance(prior, dict) and prior.get("name") == "shrink_slopes" else {}
        )
        with within("prior"):
            if prior is not None and not self.shrinking:
                prior = self.workspace.load(prior) if isinstance(prior, str) else _distributions(prior)
        self._prior, self.traced = prior, self.traced and not self.shrinking and self.sampler != "exact"
        self.cost = _QUADRATURE_COST if self.sampler in _WITHOUT_DRAWS else settings.chains * settings.draws
        return settings

    def model(self, data: Any) -> Likelihood:
        model = super().model(data)
        return bayes.with_slack(model, self.settings.slack) if self.settings.slack else model

    def _prior_for(self, model: Likelihood) -> Any:
        if not self.shrinking:
            return self._prior
        with within("prior"):
            settings = {key: value for key, value in self.shrinking.items() if key != "name"}
            return call_with(bayes.shrink_slopes, settings, model)

    def _note_basis(self, model: Model) -> None:
        if self.needs("log_evidence"):
            self.basis_of_evidence = self.method, jax.eval_shape(model.rows, model.parameters.start).g.shape

    def rehearse(self, key: Any, data: Any) -> Findings:
        """Without sampling, which may be most of the work."""
        if self.sampler in _WITHOUT_DRAWS:
            return super().rehearse(key, data)
        self._note_basis((model := self.model(data)).equations)
        as_prior(self._prior_for(model), model)
        target, _ = self.target(model)
        if self.needs("posterior_cdf"):
            self.truth(target)
        absent = ("rhat", "acceptance") if self.sampler in ("amis", "prior") else ("pareto_k",)
        names = ["estimate", "estimate_mcse", "posterior_sd", "lower", "upper", "posterior_cdf", *_OF_DRAWS]
        ones = {name: np.ones(len(target.names)) for name in names if name not in absent}
        return Findings(target, ones, joint=dict.fromkeys(["log_evidence", UNMIXED], np.float64(0)))

    def _integrated(self, model: Likelihood, prior: Any) -> Findings:
        target = Reported(model.names, model.names)
        if self.sampler == "exact":
            model = model.equations
            level, counts = self.extras.get("quantile", 0.5), model.sampling.counts
            if (
                len(model.names) > 1
                or model.sampling.clustered
                or model.sampling.sampling_weights is not None
            ):
                raise ValueError("the exact posterior is for one quantile of independent rows")
            posterior: Any = bayes.quantile_posterior(model.data, np.ravel(level)[0], prior, counts)
        else:
            posterior = bayes.quadrature(model, prior, self.method)
        lower, upper = posterior.interval(self.level)
        numbers = {"estimate": posterior.mean, "posterior_sd": posterior.sd, "lower": lower, "upper": upper}
        if self.needs("posterior_cdf"):
            numbers["posterior_cdf"] = posterior.cdf(self.truth(target))
        quantities = {
            name: jnp.ravel(jnp.asarray(x)) for name, x in (numbers | {"estimate_mcse": 0.0}).items()
        }
        joint = (
            {"log_evidence": jnp.asarray(posterior.log_marginal_likelihood)}
            if self.needs("log_evidence")
            else {}
        )
        return Findings(target, quantities, getattr(posterior, "status", 0), joint)

    def _sampled(self, model: Likelihood, prior: Any, key: Any) -> Findings:
        from jaxel.bayes.sample import sample

        target, contrasts = self.target(model)
        if self.sampler == "robust":
            posterior = bayes.sample_robust(model, prior, key=key, progress=False, **self.options)
        else:
            posterior = sample(
                model, prior, self.method, self.sampler, key=key, progress=False, **self.options
            )
        draws = jnp.asarray(contrast_value(contrasts, posterior.draws))
        lower, upper = jnp.quantile(draws, jnp.stack([self.alpha / 2, 1 - self.alpha / 2]), (0, 1))
        # A function of several parameters is judged by the worst of them.
        involved = (contrasts.lhs != 0) | (contrasts.function is not None)
        sd, ess = draws.std((0, 1), ddof=1), jnp.where(involved, posterior.ess, jnp.inf).min(1)
        quantities = {
            "estimate": draws.mean((0, 1)),
            "estimate_mcse": sd / ess**0.5,
            "posterior_sd": sd,
            "lower": lower,
            "upper": upper,
            "ess": ess,
            "divergences": posterior.divergences + 0 * sd,
        }
        if posterior.pareto_k is None:
            quantities["rhat"] = jnp.where(involved, posterior.rhat, 0).max(1)
            quantities["acceptance"] = posterior.acceptance_rate + 0 * sd
            mixed = jnp.all(posterior.rhat <= LARGEST_RHAT)
        else:
            quantities["pareto_k"] = posterior.pareto_k + 0 * sd
            mixed = jnp.all(posterior.pareto_k <= LARGEST_PARETO_K)
        if self.needs("posterior_cdf"):
            quantities["posterior_cdf"] = (draws <= self.truth(target)).mean((0, 1), float)
        joint = {"log_evidence": posterior.log_marginal_likelihood} if self.needs("log_evidence") else {}
        joint[UNMIXED] = ~mixed
        return Findings(
            target, quantities, posterior.status, joint, np.asarray(draws) if self.source.is_fixed else None
        )

    def find(self, key: Any, data: Any, effort: Effort) -> Findings:
        self._note_basis((model := self.model(data)).equations)
        prior = self._prior_for(model)
        return (
            self._integrated(model, prior)
            if self.sampler in _WITHOUT_DRAWS
            else self._sampled(model, prior, key)
        )
