"""The marginal likelihood, from any sampler's draws."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from jaxel.bayes.batch import log_densities
from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.host import Key
from jaxel.bayes.importance import StudentProposal, Weighted, amis, effective_size
from jaxel.bayes.progress import SILENT
from jaxel.runtime.arrays import product
from jaxel.runtime.compiling import compiled

_STAGES = 4
_STAGE_SIZE = 3000
_CHIB_DF = 15


class Evidence(NamedTuple):
    """The log of the integral of prior × Π p_i, and its Monte Carlo standard error."""

    log_marginal_likelihood: Any
    mcse: Any


def log_uniform(target: StandardPosterior) -> Float[Array, ""]:
    """log Π p_i for equal probabilities, which turns R into a likelihood."""
    size = target.model.rows(target.constrain(jnp.zeros_like(target.centre))[0]).size
    return -size * jnp.log(size)


def _moments(z: Float[Array, "draws p"]) -> tuple[Array, Array]:
    return z.mean(0), product((z - z.mean(0)).T, z - z.mean(0)) / len(z)


@compiled
def of_weights(target: StandardPosterior, points: Weighted) -> Evidence:
    count = len(points.log_weights)
    error = jnp.sqrt(jnp.maximum(1 / effective_size(points.log_weights) - 1 / count, 0))
    return Evidence(logsumexp(points.log_weights) - jnp.log(count) + log_uniform(target), error)


def by_importance(target: StandardPosterior, z: Float[Array, "draws p"], key: Key) -> Evidence:
    """From fresh points, with the first proposal fitted to the draws."""
    mean, covariance = _moments(z)
    return of_weights(
        target, amis(target, mean, covariance, key, _STAGES, _STAGE_SIZE, SILENT, explore=False)
    )


@compiled
def _chib_offers(z: Float[Array, "draws p"], key: Key) -> Array:
    return StudentProposal.of(*_moments(z)).draw(key, _STAGES * _STAGE_SIZE, _CHIB_DF)


def of_ratios(target: StandardPosterior, ratios: Array, mode: Array, offered: Array, ess: Array) -> Evidence:
    """Chib and Jeliazkov's, from log(posterior / proposal) at the draws and at points `offered` by that."""
    arriving = jnp.exp(jnp.minimum(ratios[mode] - ratios, 0))
    leaving = jnp.nan_to_num(jnp.exp(jnp.minimum(offered - ratios[mode], 0)))
    variance = arriving.var() / arriving.mean() ** 2 / ess + leaving.var() / leaving.mean() ** 2 / len(
        leaving
    )
    return Evidence(
        ratios[mode] - jnp.log(arriving.mean() / leaving.mean()) + log_uniform(target), jnp.sqrt(variance)
    )


@compiled
def _chib(
    target: StandardPosterior, z: Array, values: Array, offers: Array, offered: Array, ess: Array
) -> Evidence:
    proposal = StudentProposal.of(*_moments(z))
    ratios, offered = (
        values - proposal.log_density(z, _CHIB_DF),
        offered - proposal.log_density(offers, _CHIB_DF),
    )
    return of_ratios(target, ratios, values.argmax(), offered, ess)


def by_chib_jeliazkov(
    target: StandardPosterior,
    z: Float[Array, "draws p"],
    values: Float[Array, " draws"],
    ess: Array,
    key: Key,
) -> Evidence:
    """From the chances that an independence sampler moves to the mode, and away from it."""
    offers = _chib_offers(z, key)
    return _chib(target, z, values, offers, log_densities(target, offers), ess)
