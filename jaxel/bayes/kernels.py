"""One transition of a Markov chain: blackjax's HMC and NUTS, a random walk, and that with inlier flags."""

from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.mcmc.hmc import HMCState
from blackjax.mcmc.metrics import Metric
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.host import Key
from jaxel.bayes.inliers import flagged_log_density
from jaxel.runtime.arrays import choose, product
from jaxel.runtime.precision import cast

_MOST_DOUBLINGS = 8
_MOST_FLIPS = 50


class Setting(NamedTuple):
    target: StandardPosterior
    step_size: Float[Array, ""]
    root: Float[Array, "p p"]
    """The Cholesky factor of the posterior's covariance."""
    metric: Metric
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


def _by_blackjax(
    kernel: Callable, key: Key, state: HMCState, setting: Setting, steps: Any
) -> tuple[HMCState, Any]:
    """blackjax moves in JAX's default float, which under x64 may be wider than the model's."""
    dtype, wide = state.position.dtype, jnp.result_type(float)

    def log_density(z: Array) -> Array:
        return setting.target.log_density(z.astype(dtype)).astype(wide)

    moved = kernel(key, cast(state, wide), log_density, setting.step_size.astype(wide), setting.metric, steps)
    return cast(moved, dtype)


def _hmc(key: Key, state: HMCState, flags: None, setting: Setting) -> Move:
    state, info = _by_blackjax(blackjax.hmc.build_kernel(), key, state, setting, setting.leapfrog_steps)
    return Move(state, flags, info.acceptance_rate, info.is_divergent, _failures(info.proposal))


def _nuts(key: Key, state: HMCState, flags: None, setting: Setting) -> Move:
    state, info = _by_blackjax(blackjax.nuts.build_kernel(), key, state, setting, _MOST_DOUBLINGS)
    failures = _failures(info.trajectory_leftmost_state, info.trajectory_rightmost_state)
    return Move(state, flags, info.acceptance_rate, info.is_divergent, failures)


def _random_walk(key: Key, state: HMCState, flags: Array | None, setting: Setting) -> Move:
    """Several steps to a draw, since each moves so little. With flags, further steps each flip one."""
    target, (p,), dtype = setting.target, state.position.shape, state.position.dtype
    steps, flips = 2 + 2 * p, 0 if flags is None else min(len(flags) // 2, _MOST_FLIPS)
    move_key, flip_key, accept_key = jax.random.split(key, 3)
    moves = setting.step_size * product(jax.random.normal(move_key, (steps, p), dtype), setting.root.T)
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
    move: Callable[[Key, HMCState, Any, Setting], Move]
    acceptance: float
    """What the step size is tuned to give."""


KERNELS = {"hmc": Kernel(_hmc, 0.85), "nuts": Kernel(_nuts, 0.85), "random_walk": Kernel(_random_walk, 0.3)}
