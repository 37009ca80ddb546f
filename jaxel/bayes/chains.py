"""Running Markov chains: warm-up, then draws, in short compiled runs that are shared among the cores."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc.hmc import HMCState
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxel.bayes.density import NEEDS_CARE, StandardPosterior
from jaxel.bayes.kernels import KERNELS, Setting
from jaxel.bayes.progress import Meter
from jaxel.bayes.start import Start
from jaxel.models.model import Model
from jaxel.runtime.arrays import choose, product
from jaxel.runtime.compat import must_run_alone
from jaxel.runtime.cores import ONE_CORE, default_platform, in_threads, num_workers
from jaxel.runtime.precision import AnyArray, is_traced

_RUN = 100  # Transitions in a compiled call.
_RUNS_BETWEEN_JOINS = 10  # Few enough for Ctrl-C to be felt.
_MOST_LEAPFROG_STEPS = 64
_GROUPED_FROM = 40  # Chains a core: fewer than this run faster one at a time than side by side.

_rows = jax.jit(Model.rows)


class Transitions(NamedTuple):
    position: Float[AnyArray, "chains draws p"]
    log_density: Float[AnyArray, "chains draws"]
    acceptance: Float[AnyArray, "chains draws"]
    divergent: Bool[AnyArray, "chains draws"]
    failures: Int[AnyArray, "chains draws"]
    step_size: Float[AnyArray, "chains draws"]


class _Tally(NamedTuple):
    """Sums over a chain's transitions in the present stage. Positions are measured from `origin`."""

    transitions: Float[Array, ""]
    origin: Float[Array, " p"]
    positions: Float[Array, " p"]
    products: Float[Array, "p p"]
    flags: Float[Array, " n"] | None


class _Chain(NamedTuple):
    state: HMCState
    flags: Float[Array, " n"] | None
    tuning: DualAveragingAdaptationState
    tally: _Tally
    key: PRNGKeyArray


class _Phase(NamedTuple):
    warming_up: Any
    new_stage: Any


def _empty_tally(state: HMCState, flags: Array | None) -> _Tally:
    zero = jnp.zeros_like(state.position)
    return _Tally(
        zero.sum(), state.position, zero, jnp.outer(zero, zero), None if flags is None else 0 * flags
    )


def _run_chains(
    sampler: str, target: StandardPosterior, covariance: Array, phase: _Phase, chains: _Chain
) -> tuple[_Chain, Transitions]:
    """As in ChEES, chains side by side share a jittered number of leapfrog steps, so none waits."""
    kernel, side_by_side = KERNELS[sampler], len(chains.key) > 1
    start_tuning, tune, _ = dual_averaging_adaptation(kernel.acceptance)
    jitters = jax.random.uniform(jax.random.fold_in(chains.key[0], 2), (_RUN,), covariance.dtype)

    def transition(chain: _Chain, jitter: Array) -> tuple[_Chain, Transitions]:
        key, move_key = jax.random.split(chain.key)
        step_size = jnp.exp(
            jnp.where(phase.warming_up, chain.tuning.log_step_size, chain.tuning.log_step_size_avg)
        )
        # A quarter turn, π/2, takes a standard normal to an independent point. Jitter prevents cycles.
        usual = lax.pmean(step_size, "chains") if side_by_side else step_size
        steps = jnp.clip(jnp.round((0.5 + jitter) * math.pi / 2 / usual), 1, _MOST_LEAPFROG_STEPS).astype(int)
        state, flags, acceptance, *faults = kernel.move(
            move_key, chain.state, chain.flags, Setting(target, step_size, covariance, steps)
        )
        tuned = tune(chain.tuning, acceptance)
        offset = state.position - chain.tally.origin
        tally = jax.tree.map(jnp.add, chain.tally, _Tally(1, 0, offset, jnp.outer(offset, offset), flags))  # type: ignore[arg-type]
        chain = _Chain(state, flags, choose(phase.warming_up, tuned, chain.tuning), tally, key)
        return chain, Transitions._make([state.position, state.logdensity, acceptance, *faults, step_size])

    def run_one(chain: _Chain) -> tuple[_Chain, Transitions]:
        # Each stage of warm-up tunes the step size afresh, since the covariance has changed.
        tuning = choose(
            phase.new_stage & phase.warming_up,
            start_tuning(jnp.exp(chain.tuning.log_step_size_avg)),
            chain.tuning,
        )
        tally = choose(phase.new_stage, _empty_tally(chain.state, chain.flags), chain.tally)
        return lax.scan(transition, chain._replace(tuning=tuning, tally=tally), jitters)

    if side_by_side:
        return jax.vmap(run_one, axis_name="chains")(chains)
    return jax.tree.map(lambda field: field[None], run_one(jax.tree.map(lambda field: field[0], chains)))


_run = jax.jit(_run_chains, static_argnames="sampler", compiler_options=ONE_CORE)


@functools.partial(jax.jit, static_argnames="size")
def _first_groups(start: Start, key: PRNGKeyArray, size: int) -> list[_Chain]:
    (count, p), dtype = start.chains.position.shape, start.covariance.dtype
    step_size = jnp.array(p**-0.25, dtype)
    tuning = dual_averaging_adaptation(0.5)[0](step_size)._replace(log_step_size_avg=jnp.log(step_size))
    tuning = jax.tree.map(
        lambda field: jnp.full(count, field, int if isinstance(field, int) else dtype), tuning
    )
    state = HMCState(*start.chains)
    chains = _Chain(
        state, start.flags, tuning, jax.vmap(_empty_tally)(state, start.flags), jax.random.split(key, count)
    )
    return [jax.tree.map(lambda field, i=i: field[i : i + size], chains) for i in range(0, count, size)]


@jax.jit
def _updated_covariance(previous: Float[Array, "p p"], tallies: list[_Tally]) -> Float[Array, "p p"]:
    """The chains' own covariance. Its correlations lean towards the previous ones when draws are few."""
    tally, p = jax.tree.map(lambda *fields: jnp.concatenate(fields), *tallies), len(previous)
    count, root = tally.transitions.sum(), jnp.linalg.cholesky(previous)
    scatter = tally.products.sum(0) - product(tally.positions.T / tally.transitions, tally.positions)
    inverse = jnp.linalg.inv(root)
    observed = product(product(inverse, scatter / count), inverse.T) + 1e-6 * jnp.eye(p, dtype=root.dtype)
    trust = count / (count + 20 * p)
    return product(product(root, trust * observed + (1 - trust) * jnp.diag(observed.diagonal())), root.T)


def _stages(warmup: int, draws: int) -> list[int]:
    """Each stage's runs. Three stages learn the covariance, one only its step size, and the last is kept."""
    ends = [round(share * math.ceil(warmup / _RUN)) for share in (0, 1 / 6, 2 / 6, 4 / 6, 1)]
    return [
        *(last - first for first, last in itertools.pairwise(ends) if last > first),
        math.ceil(draws / _RUN),
    ]


def _join(parts: Iterable[Transitions], axis: int) -> Transitions:
    return jax.tree.map(lambda *fields: np.concatenate(fields, axis), *parts)


def _on_host(
    start: Start, sampler: str, stages: list[int], key: PRNGKeyArray, meter: Meter
) -> tuple[Transitions, list[_Chain]]:
    count, target, covariance = len(start.chains.position), start.target, start.covariance
    if default_platform() != "cpu":
        size = count
    else:
        size = 1 if count < _GROUPED_FROM * num_workers() else math.ceil(count / num_workers())
    groups, alone = (
        _first_groups(start, key, size),
        must_run_alone(_rows, target.model, start.estimate.params),
    )

    def advance(warming_up: bool, runs: range, i: int) -> Transitions:
        parts = []
        for run in runs:
            arguments = covariance, _Phase(warming_up, run == 0), groups[i]
            groups[i], part = _run(sampler, target, *arguments)
            if (np.asarray(groups[i].state.logdensity) == NEEDS_CARE).any():
                groups[i], part = _run(sampler, dataclasses.replace(target, careful=True), *arguments)
            parts.append(jax.device_get(part))
        return _join(parts, 1)

    for number, runs in enumerate(stages):
        if 0 < number < len(stages) - 1:
            covariance = _updated_covariance(covariance, [group.tally for group in groups])
        stretches = []
        for first in range(0, runs, _RUNS_BETWEEN_JOINS):
            stretch = range(runs)[first : first + _RUNS_BETWEEN_JOINS]
            work = functools.partial(advance, number < len(stages) - 1, stretch)
            stretches.append(_join(in_threads(work, range(len(groups)), alone), 0))
            meter.advance(len(stretch) / sum(stages))
    return _join(stretches, 1), groups


def _traced(
    start: Start, sampler: str, stages: list[int], key: PRNGKeyArray
) -> tuple[Transitions, list[_Chain]]:
    count, last = len(start.chains.position), len(stages) - 1
    numbers = np.repeat(np.arange(len(stages)), stages)
    phases = _Phase(numbers < last, np.diff(numbers, prepend=-1) > 0)

    def run(
        state: tuple[_Chain, Array], step: tuple[_Phase, Array]
    ) -> tuple[tuple[_Chain, Array], Transitions]:
        (chains, covariance), (phase, learns) = state, step
        covariance = jnp.where(learns, _updated_covariance(covariance, [chains.tally]), covariance)
        chains, transitions = _run_chains(sampler, start.target, covariance, phase, chains)
        return (chains, covariance), transitions

    steps = phases, phases.new_stage & phases.warming_up & (numbers > 0)
    (chains, _), runs = lax.scan(run, (_first_groups(start, key, count)[0], start.covariance), steps)
    return jax.tree.map(
        lambda field: field[-stages[-1] :].swapaxes(0, 1).reshape(count, -1, *field.shape[3:]), runs
    ), [chains]


def run_chains(
    start: Start, sampler: str, warmup: int, draws: int, key: PRNGKeyArray, meter: Meter
) -> tuple[Transitions, Float[AnyArray, " n"] | None]:
    """The draws after warm-up, and if the rows have flags, the share of those in which each was set."""
    arguments = start, sampler, _stages(warmup, draws), key
    transitions, groups = _traced(*arguments) if is_traced(start, key) else _on_host(*arguments, meter)
    kept: Any = jax.tree.map(lambda field: field[:, :draws], transitions)
    if start.flags is None:
        return kept, None
    tally = jax.tree.map(
        lambda *fields: sum(field.sum(0) for field in fields), *(group.tally for group in groups)
    )
    return kept, tally.flags / tally.transitions
