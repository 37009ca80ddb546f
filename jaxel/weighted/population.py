"""Candidates for several parameters of a density with spikes, by population Monte Carlo.

Slopes say little about such a likelihood. So each round draws from a Student-t law with the weighted mean and
covariance of the round before, after capping the weights so that enough of them count (Koblents and Míguez).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

_TAIL_DF = 3
_MOST_ROUNDS = 40
_DRAWS_PER_ROUND = 480
_CAPPED = 24
_ENOUGH = 0.15  # The share of a round's draws that must count.
_SHRINKING = 1 / 25  # This much of the last covariance is kept, so no direction can collapse.
# Draws come in groups that share their last entry, because each value of a shape needs a table of its own.
_GROUPS_PER_ROUND = 8
_GROUPS = 40
_LAST_REACH = 2.5  # The groups are at sinh(u) standard deviations, for evenly spaced u up to this.

LogDensity = Callable[[Float[Array, "groups size p"]], Float[Array, "groups size"]]


class _Proposal(NamedTuple):
    mean: Float[Array, " p"]
    root: Float[Array, "p p"]
    """Upper triangular, so the last entry of a draw depends on the last noise alone."""

    def draw(self, key: PRNGKeyArray, count: int, groups: int) -> tuple[Array, Array]:
        """Draws of shape (groups, size, p), and minus their log densities. One group shares nothing."""
        dtype, free = self.mean.dtype, len(self.mean) - (groups > 1)
        noise = jax.random.normal(key, (groups, -(-count // groups), free + _TAIL_DF), dtype)
        noise = noise[..., :free] / jnp.sqrt((noise[..., free:] ** 2).mean(-1, keepdims=True))
        log_prior = (_TAIL_DF + free) / 2 * jnp.log1p((noise**2).sum(-1) / _TAIL_DF)
        if groups > 1:
            u = np.linspace(-_LAST_REACH, _LAST_REACH, 2 * groups + 1, dtype=dtype)[1::2, None]
            noise = jnp.dstack([noise, jnp.broadcast_to(np.sinh(u), log_prior.shape)])
            log_prior += np.log(np.cosh(u))
        return self.mean + (self.root * noise[..., None, :]).sum(-1), log_prior

    def refitted(self, points: Float[Array, "m p"], weights: Float[Array, " m"]) -> "_Proposal":
        mean = self.mean + (weights[:, None] * (points - self.mean)).sum(0)
        rows = jnp.vstack([jnp.sqrt(weights)[:, None] * (points - mean), _SHRINKING**0.5 * self.root.T])
        return _Proposal(mean, jnp.linalg.qr(rows[:, ::-1], mode="r").T[::-1, ::-1])


def adaptive_draws(
    log_density: LogDensity, guesses: Float[Array, "k p"], count: int, is_grouped: bool, key: PRNGKeyArray
) -> tuple[Float[Array, "groups size p"], Float[Array, "groups size"]]:
    """About `count` draws near the mass of `log_density`, and minus the log of their own density."""
    State = tuple[_Proposal, Float[Array, ""], Int[Array, ""]]

    def adapt(state: State) -> State:
        proposal, _, rounds = state
        groups = _GROUPS_PER_ROUND if is_grouped else 1
        points, log_prior = proposal.draw(jax.random.fold_in(key, rounds), _DRAWS_PER_ROUND, groups)
        log_weights = (log_density(points) + log_prior).ravel()
        log_weights = jnp.where(jnp.isfinite(log_weights), log_weights, -jnp.inf)
        capped = jnp.minimum(log_weights, lax.top_k(log_weights, _CAPPED)[0][-1])
        ess = 1 / (jax.nn.softmax(log_weights) ** 2).sum()
        return proposal.refitted(points.reshape(len(capped), -1), jax.nn.softmax(capped)), ess, rounds + 1

    def goes_on(state: State) -> Array:
        return (state[1] < _ENOUGH * _DRAWS_PER_ROUND) & (state[2] < _MOST_ROUNDS)

    first = _Proposal(guesses.mean(0), jnp.diag(jnp.ptp(guesses, 0) / 2))
    proposal = lax.while_loop(goes_on, adapt, (first, jnp.zeros((), guesses.dtype), jnp.int32(0)))[0]
    return proposal.draw(jax.random.fold_in(key, _MOST_ROUNDS), count, _GROUPS if is_grouped else 1)
