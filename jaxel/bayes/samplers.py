"""Each sampler, from a model to a `Posterior`. The same code runs on the host or under a trace."""

import dataclasses
import math
from typing import Any

from blackjax.mcmc.hmc import HMCState

from jaxel.bayes import importance
from jaxel.bayes.chains import compiler_of_chains, run_chains
from jaxel.bayes.checks import check_feasible, check_moments, check_tails
from jaxel.bayes.climb import climbed
from jaxel.bayes.draws import Draws
from jaxel.bayes.host import Key, meanwhile, split
from jaxel.bayes.inliers import first_flags
from jaxel.bayes.kernels import KERNELS
from jaxel.bayes.posterior import Posterior, Trace
from jaxel.bayes.prior import Prior
from jaxel.bayes.progress import SILENT, Meter
from jaxel.bayes.recovery import compiler_of_first_look, recovered
from jaxel.bayes.start import Start, find_start
from jaxel.dual.methods import Method
from jaxel.models.likelihood import Likelihood
from jaxel.runtime.arrays import is_on_host, xp
from jaxel.runtime.compiling import compiled, stepwise

_STAGES, _STAGES_FROM_THE_MODE = 10, 4
_LEAST_STAGE_SIZE = 500
_PRIOR_POINTS_A_DRAW = 25
_EFFECTIVE_PROPOSALS_A_DRAW = 0.25
_GUESSED_THINNING, _MOST_THINNING = 3, 20
# Points from the prior already come from everywhere, and a robust posterior is one of flags as well as θ.
_UNCHECKED = ("prior", "robust")
_START_WITHIN = 10  # Of the best start's log density.


@dataclasses.dataclass(frozen=True)
class Plan:
    sampler: str
    chains: int
    draws: int
    warmup: int
    meter: Meter

    @property
    def points_held(self) -> int:
        return self.chains * self.draws * (_PRIOR_POINTS_A_DRAW if self.sampler == "prior" else 1)

    def looks_for_missed_mass(self, start: Start) -> bool:
        return self.sampler not in _UNCHECKED and not start.target.has_one_peak


def _posterior(
    start: Start, plan: Plan, key: Key, status: Any, draws: Draws, weighted: Any = None, **facts: Any
) -> Posterior:
    redrawn = None
    if plan.looks_for_missed_mass(start):
        draws, redrawn = recovered(start, draws, status, key)
    z = draws.z.reshape(draws.log_density.size, -1)
    trace = Trace(start.target, z, draws.log_density.ravel(), weighted, key, redrawn)
    return Posterior(
        start.target.model.names,
        plan.sampler,
        draws.theta,
        draws.ess,
        draws.rhat,
        pareto_k=draws.pareto_k,
        acceptance_rate=draws.acceptance,
        redrawn=redrawn is not None and redrawn.happened,
        status=status,
        _trace=None if start.flags is not None else trace,
        **facts,
    )


def _pilot(start: Start, key: Key, at_mode: bool) -> importance.Weighted:
    stages, size = _STAGES_FROM_THE_MODE if at_mode else _STAGES, 256 * (2 + len(start.centre) // 2)
    return importance.amis(
        start.target, start.centre, start.covariance, key, stages, size, SILENT, not at_mode
    )


def _weighted(start: Start, plan: Plan, keys: Key, status: Any) -> Posterior:
    total, target = plan.chains * plan.draws, start.target
    if plan.sampler == "prior":
        points = importance.from_prior(target, keys[0], plan.points_held, plan.meter)
    else:
        size = max(total // 2, _LEAST_STAGE_SIZE)
        points = importance.amis(
            target, start.centre, start.covariance, keys[0], _STAGES, size, plan.meter, explore=True
        )
    status = check_feasible(start, points.log_density, status)
    z, values = importance.resampled(points, keys[1], count=total)
    draws = Draws.of(target, z.reshape(plan.chains, plan.draws, -1), values, status)
    ess, pareto_k = importance.weight_diagnostics(points.log_weights)
    draws = draws._replace(
        ess=xp.full_like(draws.ess, xp.minimum(ess, total)),
        rhat=xp.full_like(draws.rhat, xp.nan),
        pareto_k=pareto_k,
    )
    return _posterior(
        start, plan, keys[2], status, draws, points, solver_failures=xp.isnan(points.log_density).sum()
    )


def _independence(start: Start, plan: Plan, keys: Key, status: Any) -> Posterior:
    at_mode = start.chains is not None
    pilot = _pilot(start, keys[0], at_mode)
    status = check_feasible(start, pilot.log_density, status)
    # The worse the proposal fits, the more proposals go to a draw. Under a trace that must be guessed.
    thinning = 1 if at_mode else _GUESSED_THINNING
    if is_on_host():
        efficiency = float(importance.effective_size(pilot.log_weights)) / len(pilot.z)
        thinning = min(_MOST_THINNING, math.ceil(_EFFECTIVE_PROPOSALS_A_DRAW / efficiency))
    run = importance.independence(start.target, pilot, keys[1], plan.chains, plan.draws, thinning, plan.meter)
    draws = Draws.of(start.target, run.z, run.log_density, status)._replace(acceptance=run.acceptance)
    return _posterior(start, plan, keys[2], status, draws, solver_failures=run.failures)


def _with_flags(start: Start, chains: int) -> Start:
    z, flags, values = first_flags(start.target)
    chosen = xp.arange(chains) % xp.maximum((values > values[0] - _START_WITHIN).sum(), 1)
    return start._replace(chains=HMCState(z[chosen], values[chosen], 0 * z[chosen]), flags=flags[chosen])


def _from_a_pilot(start: Start, key: Key, chains: int) -> Start:
    pilot_key, start_key = split(key, 2)
    pilot = _pilot(start, pilot_key, at_mode=False)
    z, values = importance.resampled(pilot, start_key, count=chains, power=importance.DISPERSING)
    return start._replace(
        chains=HMCState(z, values, 0 * z), covariance=compiled(importance.Weighted.spread)(pilot)[1]
    )


def _markov(start: Start, plan: Plan, keys: Key, status: Any) -> Posterior:
    if plan.sampler == "robust":
        start = _with_flags(start, plan.chains)
    elif start.chains is None:
        start = _from_a_pilot(start, keys[0], plan.chains)
    assert start.chains is not None
    status = check_feasible(start, start.chains.logdensity, status)
    kernel = "random_walk" if plan.sampler == "robust" else plan.sampler
    run, inliers = run_chains(start, kernel, plan.warmup, plan.draws, keys[1], plan.meter)
    draws = Draws.of(start.target, run.position, run.log_density, status)
    return _posterior(
        start,
        plan,
        keys[2],
        status,
        draws._replace(acceptance=run.acceptance.mean()),
        divergences=run.divergent.sum(),
        solver_failures=run.failures.sum(),
        step_size=run.step_size[:, -1],
        inlier_probabilities=inliers,
    )


def _compilers(start: Start, plan: Plan, key: Key) -> list:
    """Of the longest waits that are already certain."""
    if not is_on_host():
        return []
    chains = [compiler_of_chains(start, plan.sampler, plan.chains, key)] if plan.sampler in KERNELS else []
    return chains + ([compiler_of_first_look(start)] if plan.looks_for_missed_mass(start) else [])


@stepwise("method", "plan")
def run_sampler(model: Likelihood, prior: Prior, key: Key, method: Method, plan: Plan) -> Posterior:
    start, keys = find_start(model, prior, method), split(key, 4)
    climbs = plan.sampler in ("hmc", "nuts") or (
        bool(model.equations.traits.smooth) and plan.sampler not in _UNCHECKED
    )
    status = check_moments(start)
    with meanwhile(_compilers(start, plan, key)):
        status = check_tails(start, status, few=climbs)
        start = climbed(start, keys[3], plan.chains) if climbs else start
    run = {"amis": _weighted, "prior": _weighted, "independence": _independence}.get(plan.sampler, _markov)
    return run(start, plan, keys, status)
