"""Each sampler, from a model to a `Posterior`. The same code runs at once or under a trace."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxel.bayes import importance
from jaxel.bayes.chains import run_chains
from jaxel.bayes.checks import check_feasible, check_start
from jaxel.bayes.draws import Draws, described
from jaxel.bayes.inliers import first_flags
from jaxel.bayes.posterior import Posterior, Trace
from jaxel.bayes.progress import Meter
from jaxel.bayes.recovery import recovered
from jaxel.bayes.start import Points, Start
from jaxel.runtime.precision import is_traced

_STAGES = 10
_PRIOR_POINTS_A_DRAW = 25
_MOST_THINNING = 20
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


def _posterior(
    start: Start,
    plan: Plan,
    key: PRNGKeyArray,
    status: Any,
    z: Any,
    values: Any,
    weighted: Any = None,
    acceptance_rate: Any = None,
    **facts: Any,
) -> Posterior:
    theta, ess, rhat = described(start.target, z, jnp.int32(status))
    draws = Draws(z, values.reshape(z.shape[:2]), theta, ess, rhat, acceptance_rate)
    if weighted is not None:
        size, pareto_k = importance.weight_diagnostics(weighted.log_weights)
        ess, rhat = (jnp.full_like(draws.ess, value) for value in (jnp.minimum(size, values.size), jnp.nan))
        draws = draws._replace(ess=ess, rhat=rhat, pareto_k=pareto_k)
    redrawn = None
    if plan.sampler not in _UNCHECKED and not start.target.has_one_peak:
        draws, redrawn = recovered(start, draws, status, key)
    trace = Trace(
        start.target,
        draws.z.reshape(-1, z.shape[-1]),
        draws.log_density.ravel(),
        weighted,
        jax.random.key_data(key),
        redrawn,
    )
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


def _pilot(start: Start, key: PRNGKeyArray, at_mode: bool) -> importance.Weighted:
    size = 256 * (2 + len(start.centre) // 2)
    return importance.amis(
        start.target,
        start.centre,
        start.covariance,
        key,
        4 if at_mode else _STAGES,
        size,
        Meter(),
        not at_mode,
    )


def _weighted(start: Start, plan: Plan, keys: PRNGKeyArray, status: Any) -> Posterior:
    total = plan.chains * plan.draws
    if plan.sampler == "prior":
        points = importance.from_prior(start.target, keys[0], plan.points_held, plan.meter)
    else:
        points = importance.amis(
            start.target,
            start.centre,
            start.covariance,
            keys[0],
            _STAGES,
            max(total // 2, 500),
            plan.meter,
            explore=True,
        )
    status = check_feasible(start, points.log_density, status)
    z, values = importance.resampled(points, keys[1], total)
    failures = jnp.isnan(points.log_density).sum()
    return _posterior(
        start,
        plan,
        keys[2],
        status,
        z.reshape(plan.chains, plan.draws, -1),
        values,
        points,
        solver_failures=failures,
    )


def _independence(start: Start, plan: Plan, keys: PRNGKeyArray, status: Any) -> Posterior:
    at_mode = start.chains is not None
    pilot = _pilot(start, keys[0], at_mode)
    status = check_feasible(start, pilot.log_density, status)
    # The worse the proposal fits, the more proposals go to a draw. Under a trace that must be guessed.
    thinning = 1 if at_mode else 3
    if not is_traced(pilot):
        efficiency = float(importance.effective_size(pilot.log_weights)) / len(pilot.z)
        thinning = min(_MOST_THINNING, math.ceil(0.25 / efficiency))
    run = importance.independence(start.target, pilot, keys[1], plan.chains, plan.draws, thinning, plan.meter)
    return _posterior(
        start,
        plan,
        keys[2],
        status,
        run.z,
        run.log_density,
        acceptance_rate=run.acceptance,
        solver_failures=run.failures,
    )


def _with_flags(start: Start, chains: int) -> Start:
    z, flags, values = first_flags(start.target)
    chosen = jnp.arange(chains) % jnp.maximum((values > values[0] - _START_WITHIN).sum(), 1)
    return start._replace(chains=Points(z[chosen], values[chosen], 0 * z[chosen]), flags=flags[chosen])


def _markov(start: Start, plan: Plan, keys: PRNGKeyArray, status: Any) -> Posterior:
    if plan.sampler == "robust":
        start = _with_flags(start, plan.chains)
    elif start.chains is None:
        pilot_key, start_key = jax.random.split(keys[0])
        pilot = _pilot(start, pilot_key, at_mode=False)
        z, values = importance.resampled(pilot, start_key, plan.chains, 0.5)
        start = start._replace(
            chains=Points(z, values, 0 * z), covariance=jax.jit(importance.Weighted.spread)(pilot)[1]
        )
    status = check_feasible(start, start.chains.logdensity, status)  # type: ignore[union-attr]
    kernel = "random_walk" if plan.sampler == "robust" else plan.sampler
    run, inliers = run_chains(start, kernel, plan.warmup, plan.draws, keys[1], plan.meter)
    return _posterior(
        start,
        plan,
        keys[2],
        status,
        run.position,
        run.log_density,
        divergences=run.divergent.sum(),
        solver_failures=run.failures.sum(),
        acceptance_rate=run.acceptance.mean(),
        step_size=run.step_size[:, -1],
        inlier_probabilities=inliers,
    )


def run_sampler(start: Start, plan: Plan, key: PRNGKeyArray) -> Posterior:
    run = {"amis": _weighted, "prior": _weighted, "independence": _independence}.get(plan.sampler, _markov)
    return run(start, plan, jax.random.split(key, 3), check_start(start))
