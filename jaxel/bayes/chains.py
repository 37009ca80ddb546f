"""Running Markov chains: warm-up, then draws, in short compiled runs that are shared among the cores."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.mass_matrix import WelfordAlgorithmState, welford_algorithm
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc.hmc import HMCState
from blackjax.mcmc.metrics import gaussian_euclidean
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.host import Key, cholesky, split
from jaxel.bayes.kernels import KERNELS, Setting
from jaxel.bayes.progress import Meter
from jaxel.bayes.start import Start
from jaxel.runtime.arrays import choose, is_on_host, on_host, product, xp
from jaxel.runtime.cores import default_platform, in_threads, num_workers
from jaxel.runtime.execute import Effort, prepare_one, run_one
from jaxel.runtime.status import UNDECIDED, Status

_RUN = 100  # Transitions in a compiled call.
_RUNS_BETWEEN_JOINS = 10  # Few enough for Ctrl-C to be felt.
_MOST_LEAPFROG_STEPS = 64
_GROUPED_FROM = 40  # Chains a core: fewer than this run faster one at a time than side by side.
_STAGE_ENDS = 0, 1 / 6, 2 / 6, 4 / 6, 1  # As shares of the warm-up.
_DRAWS_TO_TRUST = 20  # For each parameter, before the correlations observed count for half.
_LEAST_VARIANCE = 1e-6  # As a share of the last stage's.
# A quarter turn, π/2, takes a standard normal to an independent point. Varying it prevents cycles.
_TRAJECTORY_LENGTHS = math.pi / 2 * np.random.default_rng(0).permutation(np.linspace(0.5, 1.5, _RUN))


class Transitions(NamedTuple):
    position: Float[Array, "chains draws p"]
    log_density: Float[Array, "chains draws"]
    acceptance: Float[Array, "chains draws"]
    divergent: Bool[Array, "chains draws"]
    failures: Int[Array, "chains draws"]
    step_size: Float[Array, "chains draws"]


class _Tally(NamedTuple):
    """Over a chain's transitions in the present stage."""

    positions: WelfordAlgorithmState
    flags: Float[Array, " n"] | None
    """How often each was set."""


class _Chain(NamedTuple):
    state: HMCState
    flags: Float[Array, " n"] | None
    tuning: DualAveragingAdaptationState
    tally: _Tally


class _Phase(NamedTuple):
    warming_up: Any
    new_stage: Any


class _Run(NamedTuple):
    chains: _Chain
    transitions: Transitions
    status: Int[Array, ""]


def _run(
    target: StandardPosterior,
    covariance: Float[Array, "p p"],
    phase: _Phase,
    chains: _Chain,
    keys: UInt32[Array, "chains run words"],
    sampler: str,
    effort: Effort,
) -> _Run:
    """As in ChEES, chains side by side share a varying number of leapfrog steps, so none waits."""
    target, kernel, side_by_side = target.making(max(effort, target.effort)), KERNELS[sampler], len(keys) > 1
    start_tuning, tune, _ = dual_averaging_adaptation(kernel.acceptance)
    _, add_position, _ = welford_algorithm(is_diagonal_matrix=False)
    root, metric = cholesky(covariance), gaussian_euclidean(covariance.astype(float))

    def transition(chain: _Chain, order: tuple[Key, Array]) -> tuple[_Chain, Transitions]:
        (key, length), tuning = order, chain.tuning
        step_size = jnp.exp(jnp.where(phase.warming_up, tuning.log_step_size, tuning.log_step_size_avg))
        usual = lax.pmean(step_size, "chains") if side_by_side else step_size
        steps = jnp.clip(jnp.round(length / usual), 1, _MOST_LEAPFROG_STEPS).astype(int)
        state, flags, acceptance, *faults = kernel.move(
            key, chain.state, chain.flags, Setting(target, step_size, root, metric, steps)
        )
        tally = _Tally(
            add_position(chain.tally.positions, state.position),
            jax.tree.map(jnp.add, chain.tally.flags, flags),
        )
        chain = _Chain(state, flags, choose(phase.warming_up, tune(tuning, acceptance), tuning), tally)
        return chain, Transitions._make([state.position, state.logdensity, acceptance, *faults, step_size])

    def run_chain(chain: _Chain, keys: Array) -> tuple[_Chain, Transitions]:
        # Each stage of warm-up tunes the step size afresh, since the covariance has changed.
        afresh = start_tuning(jnp.exp(chain.tuning.log_step_size_avg))
        chain = chain._replace(
            tuning=choose(phase.new_stage & phase.warming_up, afresh, chain.tuning),
            tally=choose(phase.new_stage, jax.tree.map(jnp.zeros_like, chain.tally), chain.tally),
        )
        return lax.scan(transition, chain, (keys, xp.asarray(_TRAJECTORY_LENGTHS.astype(covariance.dtype))))

    if side_by_side:
        chains, transitions = jax.vmap(run_chain, axis_name="chains")(chains, keys)
    else:
        only = run_chain(*jax.tree.map(lambda field: field[0], (chains, keys)))
        chains, transitions = jax.tree.map(lambda field: field[None], only)
    # Below the full effort, the solver may have failed only for want of its careful path.
    undecided = transitions.failures.any() & (target.effort < Effort.FULL)
    return _Run(chains, transitions, jnp.where(undecided, UNDECIDED, Status.CONVERGED))


def _first_chains(state: HMCState, flags: Float[Array, "chains n"] | None) -> _Chain:
    """The first run starts its tuning from the average step size. Counts are floats, to keep float32."""
    zeros, p = xp.zeros_like(state.position), state.position.shape[1]
    zero = zeros[:, 0]
    tuning = DualAveragingAdaptationState(zero, zero - math.log(p) / 4, zero, zero, zero)
    positions = WelfordAlgorithmState(zeros, zeros[:, None] * zeros[..., None], zero)
    return _Chain(state, flags, tuning, _Tally(positions, jax.tree.map(xp.zeros_like, flags)))


def _updated_covariance(previous: Float[Array, "p p"], positions: WelfordAlgorithmState) -> Array:
    """The chains' own covariance. Its correlations lean towards the previous ones when draws are few."""
    count, root, p = positions.sample_size.sum(), cholesky(previous), len(previous)
    inverse, floor = xp.linalg.inv(root), _LEAST_VARIANCE * xp.eye(p, dtype=root.dtype)
    observed = product(product(inverse, positions.m2.sum(0) / count), inverse.T) + floor
    trust = count / (count + _DRAWS_TO_TRUST * p)
    return product(product(root, trust * observed + (1 - trust) * xp.diag(observed.diagonal())), root.T)


def _stages(warmup: int, draws: int) -> list[int]:
    """Each stage's runs. Three stages learn the covariance, one only its step size, and the last is kept."""
    ends = [round(share * math.ceil(warmup / _RUN)) for share in _STAGE_ENDS]
    return [
        *(last - first for first, last in itertools.pairwise(ends) if last > first),
        math.ceil(draws / _RUN),
    ]


def _join(parts: Iterable[Any], axis: int = 0) -> Any:
    return jax.tree.map(lambda *fields: np.concatenate(fields, axis), *parts)


def _groups(chains: _Chain) -> list[_Chain]:
    """Those that run side by side."""
    size = count = len(chains.state.position)
    if default_platform() == "cpu":
        size = 1 if count < _GROUPED_FROM * num_workers() else math.ceil(count / num_workers())
    return [jax.tree.map(lambda field, i=i: field[i : i + size], chains) for i in range(0, count, size)]


def _arguments(start: Start, phase: _Phase, group: _Chain, key: Key) -> tuple:
    return start.target, start.covariance, phase, group, split(key, len(group.state.position), _RUN)


def compiler_of_chains(start: Start, sampler: str, count: int, key: Key) -> Callable[[], bool]:
    """A job for any thread. It needs only shapes, and says whether the chains must keep to one thread."""
    zeros = xp.zeros((count, len(start.centre)))
    group = _groups(_first_chains(HMCState(zeros, zeros[:, 0], zeros), start.flags))[0]
    return functools.partial(
        prepare_one, _run, _arguments(start, _Phase(True, True), group, key), sampler=sampler
    )


def _on_host(start: Start, chains: _Chain, sampler: str, stages: list[int], key: Key, meter: Meter) -> tuple:
    groups, alone = _groups(chains), compiler_of_chains(start, sampler, len(chains.state.position), key)()

    @on_host()
    def advance(start: Start, warming_up: bool, runs: range, keys: Array, i: int) -> Transitions:
        parts = []
        for run in runs:
            arguments = _arguments(start, _Phase(warming_up, run == 0), groups[i], keys[i, run])
            groups[i], part, _ = run_one(_run, arguments, sampler=sampler)
            parts.append(part)
        return _join(parts, 1)

    for number, (runs, stage_key) in enumerate(zip(stages, split(key, len(stages)), strict=True)):
        if 0 < number < len(stages) - 1:
            positions = _join(group.tally.positions for group in groups)
            start = start._replace(covariance=_updated_covariance(start.covariance, positions))
        keys, stretches = split(stage_key, len(groups), runs), []
        for first in range(0, runs, _RUNS_BETWEEN_JOINS):
            stretch = range(runs)[first : first + _RUNS_BETWEEN_JOINS]
            work = functools.partial(advance, start, number < len(stages) - 1, stretch, keys)
            stretches.append(_join(in_threads(work, range(len(groups)), alone)))
            meter.advance(len(stretch) / sum(stages))
    return _join(stretches, 1), _join(group.tally for group in groups)


def _traced(start: Start, chains: _Chain, sampler: str, stages: list[int], key: Key) -> tuple:
    numbers = np.repeat(np.arange(len(stages)), stages)
    phases = _Phase(numbers < len(stages) - 1, np.diff(numbers, prepend=-1) > 0)

    def advance(state: tuple[_Chain, Array], order: tuple[_Phase, Array, Key]) -> tuple[tuple, Transitions]:
        (chains, covariance), (phase, learns, key) = state, order
        covariance = jnp.where(learns, _updated_covariance(covariance, chains.tally.positions), covariance)
        arguments = _arguments(start._replace(covariance=covariance), phase, chains, key)
        chains, transitions, _ = run_one(_run, arguments, sampler=sampler)
        return (chains, covariance), transitions

    def kept(field: Array) -> Array:
        return field[-stages[-1] :].swapaxes(0, 1).reshape(field.shape[1], -1, *field.shape[3:])

    orders = phases, phases.new_stage & phases.warming_up & (numbers > 0), split(key, len(numbers))
    (chains, _), runs = lax.scan(advance, (chains, start.covariance), orders)
    return jax.tree.map(kept, runs), chains.tally


def run_chains(
    start: Start, sampler: str, warmup: int, draws: int, key: Key, meter: Meter
) -> tuple[Transitions, Float[Array, " n"] | None]:
    """The draws after warm-up, and if the rows have flags, the share of those in which each was set."""
    arguments = start, _first_chains(start.chains, start.flags), sampler, _stages(warmup, draws), key
    transitions, tally = _on_host(*arguments, meter) if is_on_host() else _traced(*arguments)
    shares = None if start.flags is None else tally.flags.sum(0) / tally.positions.sample_size.sum()
    return jax.tree.map(lambda field: field[:, :draws], transitions), shares
