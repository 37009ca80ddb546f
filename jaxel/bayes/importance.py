"""Samplers that evaluate whole batches of proposals: from the prior, by AMIS, and by independence chains."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from blackjax.diagnostics import psis_weights
from blackjax.smc.resampling import systematic
from jax import lax
from jax.scipy.special import gammaln, logsumexp
from jaxtyping import Array, Float, Int

from jaxel.bayes.batch import log_densities
from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.host import Key, cholesky, split
from jaxel.bayes.progress import Meter
from jaxel.numerics.bisection import bisect
from jaxel.runtime.arrays import choose, product, repeat, with_row, xp
from jaxel.runtime.compiling import compiled

_AMIS_DF = 3
CHAIN_DF = 6
DISPERSING = 0.5  # The power of the weights by which chains' starts are drawn.
_TAILORED_SCALE = 0.9  # Of the pilot's covariance. The t's tails add more than the rest.
_LOWEST_LOG_POWER, _POWER_HALVINGS = -20, 12  # Of the search for a power that tempers the weights.


class StudentProposal(NamedTuple):
    centre: Float[Array, " p"]
    root: Float[Array, "p p"]
    """Lower triangular. `root @ root.T` is the scale matrix."""

    @classmethod
    def of(cls, centre: Float[Array, " p"], scale: Float[Array, "p p"]) -> "StudentProposal":
        return cls(centre, cholesky(scale))

    def draw(self, key: Key, count: int, df: int) -> Float[Array, "count p"]:
        # As sums of squares, because JAX's gamma draws cost more than a solve.
        p = len(self.centre)
        normal = jax.random.normal(key, (count, p + df), self.centre.dtype)
        return self.centre + product(normal[:, :p], self.root.T) * lax.rsqrt(
            (normal[:, p:] ** 2).mean(1, keepdims=True)
        )

    def log_density(self, z: Float[Array, "... p"], df: int) -> Float[Array, "..."]:
        p = len(self.centre)
        squares = (product(z - self.centre, jnp.linalg.inv(self.root).T) ** 2).sum(-1)
        constant = gammaln((df + p) / 2) - gammaln(df / 2) - p / 2 * jnp.log(df * jnp.pi)
        return constant - jnp.log(self.root.diagonal()).sum() - (df + p) / 2 * jnp.log1p(squares / df)


def effective_size(log_weights: Float[Array, " points"]) -> Float[Array, ""]:
    weights = xp.exp(log_weights - log_weights.max())
    return xp.nan_to_num(weights.sum() ** 2 / (weights**2).sum())


def least_ess(p: int) -> int:
    """The fewest effective points to which a proposal is fitted."""
    return 20 + 4 * p


@compiled
def weight_diagnostics(log_weights: Float[Array, " points"]) -> tuple[Array, Array]:
    """The ESS and Pareto k."""
    # With few distinct weights, as for a step function under its prior, the tail has no shape and k is NaN.
    return effective_size(log_weights), psis_weights(log_weights)[1]


class Weighted(NamedTuple):
    """The mean of the weights estimates the integral of the target's density."""

    z: Float[Array, "points p"]
    log_density: Float[Array, " points"]
    log_weights: Float[Array, " points"]

    @classmethod
    def of(cls, z: Array, log_density: Array, log_proposal: Array) -> "Weighted":
        return cls(
            xp.nan_to_num(z),
            log_density,
            xp.where(log_density > -xp.inf, log_density - log_proposal, -xp.inf),
        )

    def spread(self) -> tuple[Float[Array, " p"], Float[Array, "p p"], Float[Array, ""]]:
        """The mean, the covariance and their ESS. If few points carry the weight, it is first tempered."""
        wanted = jnp.minimum(least_ess(self.z.shape[1]), jnp.isfinite(self.log_weights).sum() / 2)

        def leaves_enough(log_power: Array) -> Array:
            return effective_size(jnp.exp(log_power) * self.log_weights) >= wanted

        zero = jnp.zeros((), self.z.dtype)
        log_power = bisect(leaves_enough, zero + _LOWEST_LOG_POWER, zero, _POWER_HALVINGS).inside
        tempered = jnp.exp(log_power) * self.log_weights
        shares = jax.nn.softmax(tempered)
        mean = product(shares, self.z)
        return mean, product((self.z - mean).T * shares, self.z - mean), effective_size(tempered)


@compiled
def resampled(points: Weighted, key: Key, count: int, power: float = 1.0) -> tuple[Array, Array]:
    """Equally weighted points and their log densities, in random order. A `power` below 1 disperses them."""
    offset_key, order_key = jax.random.split(key)
    shares = jax.nn.softmax(power * points.log_weights)
    chosen = systematic(offset_key, shares, count)
    # If the shares round to a total below 1, the last point may be chosen although it is infeasible.
    chosen = jax.random.permutation(order_key, jnp.where(shares[chosen] > 0, chosen, shares.argmax()))
    return points.z[chosen], points.log_density[chosen]


@compiled
def _prior_points(target: StandardPosterior, key: Key, count: int) -> tuple[Array, Array]:
    z = target.standardise(target.prior.draw(key, count, target.centre))
    return z, jax.vmap(target.log_prior)(z)


def from_prior(target: StandardPosterior, key: Key, count: int, meter: Meter) -> Weighted:
    z, log_prior = _prior_points(target, key, count=count)
    return Weighted.of(z, meter.in_steps(functools.partial(log_densities, target), z), log_prior)


class _Stages(eqx.Module):
    proposals: StudentProposal
    z: Float[Array, "stages size p"]
    log_density: Float[Array, "stages size"]
    prior_first: bool = eqx.field(static=True)


@compiled
def _reweighted(target: StandardPosterior, stages: _Stages, done: Int[Array, ""]) -> Weighted:
    """Every point so far, against the mixture of every proposal so far."""
    z = stages.z.reshape(-1, stages.z.shape[-1])
    each = lax.map(lambda proposal: proposal.log_density(z, _AMIS_DF), stages.proposals)
    if stages.prior_first:
        each = each.at[0].set(jax.vmap(target.log_prior)(z))
    mixture = logsumexp(each, 0, where=(jnp.arange(len(each)) < done)[:, None]) - jnp.log(done)
    return Weighted.of(z, stages.log_density.ravel(), mixture.astype(z.dtype))


@compiled
def _proposed(
    target: StandardPosterior, stages: _Stages, stage: Int[Array, ""], key: Key
) -> tuple[_Stages, Array]:
    size = stages.z.shape[1]
    last = jax.tree.map(lambda field: field[jnp.maximum(stage - 1, 0)], stages.proposals)
    mean, covariance, ess = _reweighted(target, stages, stage).spread()
    # A little of the last scale keeps the new one of full rank. With no feasible point yet, look further.
    fitted = StudentProposal.of(mean, (ess * covariance + product(last.root, last.root.T) / 4) / (ess + 1))
    proposal = choose(
        stage <= int(stages.prior_first), last, choose(ess > 0, fitted, last._replace(root=2 * last.root))
    )
    z = proposal.draw(key, size, _AMIS_DF)
    if stages.prior_first:
        z = jnp.where(stage == 0, _prior_points(target, key, size)[0], z)
    proposals = jax.tree.map(lambda fields, field: fields.at[stage].set(field), stages.proposals, proposal)
    return dataclasses.replace(stages, proposals=proposals, z=stages.z.at[stage].set(z)), z


def _no_stages(centre: Array, covariance: Array, count: int, size: int, prior_first: bool) -> _Stages:
    proposals = jax.tree.map(lambda field: xp.stack([field] * count), StudentProposal.of(centre, covariance))
    z = xp.zeros((count, size, len(centre)), centre.dtype)
    return _Stages(proposals, z, xp.full((count, size), -xp.inf, centre.dtype), prior_first)


def amis(
    target: StandardPosterior,
    centre: Array,
    covariance: Array,
    key: Key,
    count: int,
    size: int,
    meter: Meter,
    explore: bool,
) -> Weighted:
    """Adaptive multiple importance sampling in `count` stages: a guess, and then fits to the weights.

    With `explore`, the prior comes first, if it can be drawn from.
    """

    def add_stage(stage: Any, stages: _Stages) -> _Stages:
        stages, z = _proposed(target, stages, stage, keys[stage])
        meter.advance(1 / count)
        return dataclasses.replace(
            stages, log_density=with_row(stages.log_density, stage, log_densities(target, z))
        )

    keys, prior_first = split(key, count), explore and target.prior.can_draw(len(centre))
    stages = repeat(count, add_stage, _no_stages(centre, covariance, count, size, prior_first))
    return _reweighted(target, stages, xp.int32(count))


class IndependenceRun(NamedTuple):
    z: Float[Array, "chains draws p"]
    log_density: Float[Array, "chains draws"]
    acceptance: Float[Array, ""]
    failures: Int[Array, ""]


@compiled
def _tailored(pilot: Weighted, key: Key, count: int) -> tuple[StudentProposal, Array]:
    mean, covariance, _ = pilot.spread()
    proposal = StudentProposal.of(mean, _TAILORED_SCALE * covariance)
    return proposal, proposal.draw(key, count, CHAIN_DF)


@compiled
def accepted(
    pilot: Weighted,
    proposal: Any,
    z: Array,
    values: Array,
    key: Key,
    chains: int,
    thinning: int,
) -> IndependenceRun:
    """Independence chains through the points z, from a `StudentProposal` or a mixture of them."""
    start_key, accept_key = jax.random.split(key)
    first_z, first_values = resampled(pilot, start_key, chains, DISPERSING)
    z, values = jnp.vstack([first_z, z]), jnp.append(first_values, values)
    ratios = (values - proposal.log_density(z, CHAIN_DF)).reshape(-1, chains)
    slack = jax.random.exponential(accept_key, ratios.shape, ratios.dtype)

    def move(
        state: tuple[Array, Array], offer: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        accept = offer[1] + offer[2] > state[1]
        state = jnp.where(accept, offer[0], state[0]), jnp.where(accept, offer[1], state[1])
        return state, (state[0], accept)

    places = jnp.arange(len(z)).reshape(ratios.shape)
    held, moved = lax.scan(move, (places[0], ratios[0]), (places[1:], ratios[1:], slack[1:]))[1]
    kept = held[thinning - 1 :: thinning].T
    return IndependenceRun(z[kept], values[kept], moved.mean(), jnp.isnan(values).sum())


def independence(
    target: StandardPosterior,
    pilot: Weighted,
    key: Key,
    chains: int,
    draws: int,
    thinning: int,
    meter: Meter,
) -> IndependenceRun:
    """Metropolis-Hastings with one Student-t proposal, tailored to the pilot's weights."""
    proposal_key, chain_key = split(key, 2)
    proposal, z = _tailored(pilot, proposal_key, count=chains * draws * thinning)
    values = meter.in_steps(functools.partial(log_densities, target), z)
    return accepted(pilot, proposal, z, values, chain_key, chains=chains, thinning=thinning)
