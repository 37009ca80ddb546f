"""Running blackjax's HMC and NUTS: warm-up, then draws, in short compiled runs shared among the cores."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc.hmc import HMCState
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxel.bayes.density import NEEDS_CARE, Target
from jaxel.bayes.start import Start
from jaxel.models.model import Model
from jaxel.runtime.cores import ONE_CORE, default_platform, in_threads, must_run_alone, num_workers
from jaxel.runtime.precision import AnyArray

_RUN = 100  # Transitions in a compiled call.
_RUNS_BETWEEN_JOINS = 10  # Few enough for Ctrl-C to be felt.
_ACCEPTANCE = 0.85
_MOST_LEAPFROG_STEPS = 64
_MOST_DOUBLINGS = 8
_GROUPED_FROM = 40  # Chains a core: fewer than this run faster one at a time than side by side.

_start_tuning, _tune, _ = dual_averaging_adaptation(_ACCEPTANCE)
_rows = jax.jit(Model.rows)


class Transitions(NamedTuple):
    position: Float[AnyArray, "chains draws p"]
    theta: Float[AnyArray, "chains draws p"]
    acceptance: Float[AnyArray, "chains draws"]
    divergent: Bool[AnyArray, "chains draws"]
    step_size: Float[AnyArray, "chains draws"]


class _Chain(NamedTuple):
    state: HMCState
    tuning: DualAveragingAdaptationState
    key: PRNGKeyArray


def _transition(
    sampler: str, target: Target, covariance: Array, warming_up: Array, chain: _Chain, unused: None
) -> tuple[_Chain, Transitions]:
    key, kernel_key, length_key = jax.random.split(chain.key, 3)
    step_size = jnp.exp(jnp.where(warming_up, chain.tuning.log_step_size, chain.tuning.log_step_size_avg))
    arguments = kernel_key, chain.state, target.log_density, step_size, covariance
    if sampler == "nuts":
        state, info = blackjax.nuts.build_kernel()(*arguments, _MOST_DOUBLINGS)
    else:
        # A quarter turn, π/2, takes a standard normal to an independent point. Jitter prevents cycles.
        duration = jax.random.uniform(length_key, minval=0.5, maxval=1.5) * math.pi / 2
        steps = jnp.clip(jnp.round(duration / step_size), 1, _MOST_LEAPFROG_STEPS).astype(int)
        state, info = blackjax.hmc.build_kernel()(*arguments, steps)
    tuned = _tune(chain.tuning, info.acceptance_rate)
    tuning = jax.tree.map(functools.partial(jnp.where, warming_up), tuned, chain.tuning)
    theta, _ = target.constrain(state.position)
    return _Chain(state, tuning, key), Transitions(
        state.position, theta, info.acceptance_rate, info.is_divergent, step_size
    )


@functools.partial(jax.jit, static_argnames="sampler", compiler_options=ONE_CORE)
def _run(
    sampler: str, target: Target, covariance: Array, warming_up: Array, restart: Array, chains: _Chain
) -> tuple[_Chain, Transitions]:
    def run_one(chain: _Chain) -> tuple[_Chain, Transitions]:
        fresh = _start_tuning(jnp.exp(chain.tuning.log_step_size_avg))
        chain = chain._replace(
            tuning=jax.tree.map(functools.partial(jnp.where, restart), fresh, chain.tuning)
        )
        return lax.scan(
            functools.partial(_transition, sampler, target, covariance, warming_up), chain, length=_RUN
        )

    if len(chains.key) > 1:
        return jax.vmap(run_one)(chains)
    return jax.tree.map(lambda field: field[None], run_one(jax.tree.map(lambda field: field[0], chains)))


@functools.partial(jax.jit, static_argnames="size")
def _first_groups(start: Start, key: PRNGKeyArray, size: int) -> list[_Chain]:
    count, p = start.chains.position.shape
    tuning = _start_tuning(p**-0.25)._replace(log_step_size_avg=math.log(p**-0.25))
    tuning = jax.tree.map(lambda field: jnp.full(count, field, jnp.result_type(field)), tuning)
    chains = _Chain(HMCState(*start.chains), tuning, jax.random.split(key, count))
    return [jax.tree.map(lambda field, i=i: field[i : i + size], chains) for i in range(0, count, size)]


def _join(parts: Iterable[Transitions], axis: int) -> Transitions:
    return jax.tree.map(lambda *fields: np.concatenate(fields, axis), *parts)


def _updated_covariance(previous: np.ndarray, positions: Float[np.ndarray, "chains draws p"]) -> np.ndarray:
    """The chains' own covariance. Its correlations lean towards the previous ones when draws are few."""
    p = len(previous)
    root = np.linalg.cholesky(previous)
    deviations = np.linalg.solve(root, (positions - positions.mean(1, keepdims=True)).reshape(-1, p).T)
    observed = deviations @ deviations.T / deviations.shape[1] + 1e-6 * np.eye(p)
    trust = deviations.shape[1] / (deviations.shape[1] + 20 * p)
    return root @ (trust * observed + (1 - trust) * np.diag(observed.diagonal())) @ root.T


def run_chains(start: Start, sampler: str, warmup: int, draws: int, key: PRNGKeyArray) -> Transitions:
    """The draws after warm-up. Call it inside `float64_scope`."""
    count = len(start.chains.position)
    if default_platform() != "cpu":
        size = count
    else:
        size = 1 if count < _GROUPED_FROM * num_workers() else math.ceil(count / num_workers())
    groups, covariance = _first_groups(start, key, size), np.asarray(start.covariance)
    alone = must_run_alone(_rows, start.target.model, start.estimate.params)

    def advance(runs: int, warming_up: bool) -> Transitions:
        """Each stage of warm-up tunes the step size afresh, since the covariance has changed."""

        def advance_group(run_numbers: range, i: int) -> Transitions:
            parts = []
            for run in run_numbers:
                arguments = covariance, warming_up, warming_up and run == 0, groups[i]
                groups[i], part = _run(sampler, start.target, *arguments)
                if (np.asarray(groups[i].state.logdensity) == NEEDS_CARE).any():
                    groups[i], part = _run(
                        sampler, dataclasses.replace(start.target, careful=True), *arguments
                    )
                parts.append(jax.device_get(part))
            return _join(parts, 1)

        stretches = (
            range(runs)[first : first + _RUNS_BETWEEN_JOINS] for first in range(0, runs, _RUNS_BETWEEN_JOINS)
        )
        return _join(
            [
                _join(in_threads(functools.partial(advance_group, one), range(len(groups)), alone), 0)
                for one in stretches
            ],
            1,
        )

    # Three stages learn the covariance, and the last only its step size.
    ends = [round(share * math.ceil(warmup / _RUN)) for share in (0, 1 / 6, 2 / 6, 4 / 6, 1)]
    for first, last in itertools.pairwise(ends):
        if last > first:
            positions = np.asarray(advance(last - first, True).position)
            if last < ends[-1]:
                covariance = _updated_covariance(covariance, positions)
    return jax.tree.map(lambda field: field[:, :draws], advance(math.ceil(draws / _RUN), False))
