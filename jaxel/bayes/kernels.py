"""One transition of a Markov chain: blackjax's HMC and NUTS, a random walk, and that with inlier flags."""

from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.mcmc.hmc import HMCState
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.inliers import flagged_log_density
from jaxel.runtime.arrays import choose, product

_MOST_DOUBLINGS = 8
_MOST_FLIPS = 50


class Setting(NamedTuple):
    target: StandardPosterior
    step_size: Float[Array, ""]
    covariance: Float[Array, "p p"]
    leapfrog_steps: Int[Array, ""]


class Move(NamedTuple):
    state: HMCState
    flags: Float[Array, " n"] | None
    acceptance: Float[Array, ""]
    divergent: Bool[Array, ""]
    failures: Int[Array, ""]


def _failures(*ends: Any) -> Int[Array, ""]:
    """Of the solver, or the moment function, at a real position."""
    return sum(jnp.int32(jnp.isnan(end.logdensity) & jnp.isfinite(end.position).all()) for end in ends)  # type: ignore[return-value]


def _hmc(key: PRNGKeyArray, state: HMCState, flags: None, setting: Setting) -> Move:
    state, info = blackjax.hmc.build_kernel()(
        key, state, setting.target.log_density, setting.step_size, setting.covariance, setting.leapfrog_steps
    )
    return Move(state, flags, info.acceptance_rate, info.is_divergent, _failures(info.proposal))


def _nuts(key: PRNGKeyArray, state: HMCState, flags: None, setting: Setting) -> Move:
    arguments = setting.target.log_density, setting.step_size, setting.covariance, _MOST_DOUBLINGS
    state, info = blackjax.nuts.build_kernel()(key, state, *arguments)
    failures = _failures(info.trajectory_leftmost_state, info.trajectory_rightmost_state)
    return Move(state, flags, info.acceptance_rate, info.is_divergent, failures)


def _random_walk(key: PRNGKeyArray, state: HMCState, flags: Array | None, setting: Setting) -> Move:
    """Several steps to a draw, since each moves so little. With flags, further steps each flip one."""
    target, (p,), dtype = setting.target, state.position.shape, state.position.dtype
    steps, flips = 2 + 2 * p, 0 if flags is None else min(len(flags) // 2, _MOST_FLIPS)
    move_key, flip_key, accept_key = jax.random.split(key, 3)
    moves = setting.step_size * product(
        jax.random.normal(move_key, (steps, p), dtype), jnp.linalg.cholesky(setting.covariance).T
    )
    rows = jax.random.randint(flip_key, (flips,), 0, target.model.rows(target.centre).size.astype(int))

    def step(
        now: tuple[HMCState, Any], offer: tuple[Array, Array, Array]
    ) -> tuple[tuple[HMCState, Any], Array]:
        (state, flags), (move, row, slack) = now, offer
        position = state.position + move
        if flags is None:
            value = target.log_density(position)
        else:
            flags = jnp.where(jnp.arange(len(flags)) == row, 1 - flags, flags)
            value = flagged_log_density(target, position, flags)
        gain = value - state.logdensity
        return choose(
            gain + slack > 0, (state._replace(position=position, logdensity=value), flags), now
        ), gain

    offers = (
        jnp.pad(moves, [(0, flips), (0, 0)]),
        jnp.pad(rows, (steps, 0), constant_values=-1),
        jax.random.exponential(accept_key, (steps + flips,), dtype),
    )
    (state, flags), gains = lax.scan(step, (state, flags), offers)
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(gains[:steps], 0))).mean()
    return Move(state, flags, acceptance, jnp.array(False), jnp.isnan(gains).sum(dtype=jnp.int32))


class Kernel(NamedTuple):
    move: Callable[[PRNGKeyArray, HMCState, Any, Setting], Move]
    acceptance: float
    """What the step size is tuned to give."""


KERNELS = {"hmc": Kernel(_hmc, 0.85), "nuts": Kernel(_nuts, 0.85), "random_walk": Kernel(_random_walk, 0.3)}
