"""`jaxel.sample`, and its robust form."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxel.bayes.checks import check_mixing
from jaxel.bayes.declining import Declined, on_plane
from jaxel.bayes.host import conduct, key_data
from jaxel.bayes.kernels import KERNELS
from jaxel.bayes.posterior import Posterior
from jaxel.bayes.prior import Prior, as_prior
from jaxel.bayes.progress import SILENT, Meter
from jaxel.bayes.samplers import Plan, run_sampler
from jaxel.bayes.start import prepared
from jaxel.dual.methods import Method, as_method
from jaxel.models.jumps import may_jump
from jaxel.models.likelihood import Likelihood, check_is_likelihood
from jaxel.models.model import Model
from jaxel.runtime import precision
from jaxel.runtime.checks import suggestion
from jaxel.runtime.limits import check_memory
from jaxel.runtime.status import Status

SAMPLERS = ("auto", "hmc", "nuts", "independence", "random_walk", "amis", "prior")

_MOST_FOR_INDEPENDENCE = 8  # Parameters. With more, a rough posterior accepts too few proposals.
_MOST_NUMBERS = 10**9


def _chosen(sampler: str, model: Model, prior: Prior) -> str:
    if sampler == "auto":
        return (
            "hmc"
            if model.traits.smooth
            else "independence"
            if len(model.names) <= _MOST_FOR_INDEPENDENCE
            else "random_walk"
        )
    if sampler in ("hmc", "nuts") and not model.traits.smooth and may_jump(model):
        raise ValueError(
            f"{sampler!r} follows gradients, but these moments jump, and have zero derivative between the "
            "jumps. Use sampler='auto', or if they are continuous, Model(..., smooth=True)"
        )
    if sampler == "prior" and not prior.can_draw(len(model.names)):
        raise ValueError(
            "sampler='prior' draws from the prior, so each parameter needs a proper NumPyro distribution"
        )
    return sampler


def _draw(model: Likelihood, prior: Any, method: Method, plan: Plan, key: Any) -> Posterior:
    check_is_likelihood(model)
    for name, value, least in (
        ("chains", plan.chains, 1),
        ("draws", plan.draws, 10),
        ("warmup", plan.warmup, 1),
    ):
        if not isinstance(value, int | np.integer) or value < least:
            raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")
    if plan.chains * plan.draws * len(model.names) > _MOST_NUMBERS:
        raise ValueError(f"chains × draws × parameters must be at most {_MOST_NUMBERS:,}")
    check_memory(4 * plan.points_held * len(model.names), "the draws")
    parsed = as_prior(prior, model)
    traced = precision.is_traced(model, parsed, key)

    def run(model: Likelihood, prior: Prior, key: Any) -> Posterior:
        model = prepared(model, traced)
        sampler = _chosen(plan.sampler, model.equations, prior)
        if sampler in KERNELS or sampler == "robust":  # Only Markov chains hold their moments side by side.
            check_memory(
                plan.chains * model.equations.num_independent_rows * len(model.names),
                f"{plan.chains:,} chains",
            )
        chosen = dataclasses.replace(plan, sampler=sampler, meter=SILENT if traced else plan.meter)
        return conduct(run_sampler, model, prior, key_data(key), method=method, plan=chosen)

    if traced:
        return precision.call(run, model, parsed, key)

    def at_once(model: Likelihood, prior: Prior) -> Posterior:
        posterior = run(precision.cast(model, np.float64), prior, key)
        return dataclasses.replace(posterior, notes=model.notes)

    with precision.float64_scope(), plan.meter:
        try:
            posterior = at_once(model, parsed)
        except Declined as declined:
            if declined.status != Status.NO_VARIATION:
                raise
            posterior = on_plane(model, parsed, at_once)
    check_mixing(posterior)
    return dataclasses.replace(posterior, rows_dropped=int(model.equations.rows_dropped))


def sample(
    model: Likelihood,
    prior: Any = None,
    method: str | Method = "el",
    sampler: str = "auto",
    chains: int = 4,
    draws: int = 1000,
    key: int | PRNGKeyArray = 0,
    *,
    warmup: int = 600,
    progress: bool | None = None,
) -> Posterior:
    """Draws from the posterior proportional to prior(θ) R(θ).

    It finds a feasible start, the posterior's scale and a step size by itself. It then looks far away for
    mass that the draws missed, and if there is any, draws again with it. Eager calls use float64. Under `jit`
    and `vmap`, a failure gives NaN draws and a status. A parameter that `fit` would decline has NaN draws and
    a line in `notes`.

    Args:
        model: A `Model`, smooth or not.
        prior: A NumPyro distribution (a scalar one applies to each parameter), a dict of them by name,
            a function of θ giving the log density, or None. Parameters without one have a flat prior.
        method: Any that `solve` takes. `"etel"` is the Bayesian exponentially tilted EL.
        sampler: `"hmc"`, `"nuts"`, `"independence"`, `"random_walk"`, `"amis"` or `"prior"`. `"auto"` is
            HMC for smooth moments, and for step functions a sampler without gradients.
        chains: The number of chains.
        draws: Kept from each chain.
        key: An integer seed or a JAX key.
        warmup: Transitions of each chain that tune HMC, NUTS or the random walk, rounded up to hundreds.
        progress: Whether to show a bar. By default a long run shows one in a terminal or notebook.

    Raises:
        ValueError: If there is no posterior to sample, or it is improper, with the reason.
        NumericalError: If a chain does not move.
    """
    if sampler not in SAMPLERS:
        raise ValueError(f"unknown sampler {sampler!r}: {suggestion(str(sampler), SAMPLERS)}")
    return _draw(model, prior, as_method(method), Plan(sampler, chains, draws, warmup, Meter(progress)), key)


def sample_robust(
    model: Likelihood,
    prior: Any = None,
    chains: int = 4,
    draws: int = 1000,
    key: int | PRNGKeyArray = 0,
    *,
    warmup: int = 600,
    progress: bool | None = None,
) -> Posterior:
    """Robust BETEL, in jaxel's own formulation: more than half of the rows satisfy the moments.

    Each row has a flag, which a random walk updates beside θ. The model needs extra moments that outliers
    violate. The result's `inlier_probabilities` rank the rows, but are not calibrated. Arguments are as for
    `sample`.
    """
    check_is_likelihood(model)
    model.require_rows("flagging outliers")
    model = model.equations
    if model.sampling.counts is not None or model.sampling.clustered or model.traits.smooth is False:
        raise ValueError(
            "flagging outliers needs smooth moments and a row for each observation: no counts or clusters"
        )
    posterior = _draw(
        model, prior, as_method("etel"), Plan("robust", chains, draws, warmup, Meter(progress)), key
    )
    return dataclasses.replace(
        posterior, inlier_probabilities=posterior.inlier_probabilities[: model.num_independent_rows]
    )
