"""The estimate: a root of the moments or, if they outnumber the parameters, the best of many optima."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxel.dual.basis import Gram
from jaxel.dual.careful import input_status
from jaxel.dual.divergences import EL
from jaxel.inference.chart import Chart
from jaxel.inference.landscapes import landscape_of
from jaxel.inference.objective import GMM, Estimate, Extended, FitMethod, Objective
from jaxel.inference.untestable import silent_units
from jaxel.models.estimate import FirstEstimate, count_moments, first_estimate, inverse_root, linearise_at
from jaxel.models.jumps import jumps_near, may_jump
from jaxel.models.likelihood import Likelihood
from jaxel.models.model import Model
from jaxel.models.smoothing import smoothed_estimate
from jaxel.runtime.arrays import choose, is_on_host, product, stop_gradient, when, while_loop, xp
from jaxel.runtime.compiling import stepwise
from jaxel.runtime.execute import Effort
from jaxel.runtime.implicit import known_root, known_value
from jaxel.runtime.status import RUNNING, UNDECIDED, Status, first_verdict
from jaxel.search.path import NUDGE
from jaxel.search.restarts import least_minimum

_DISTANCES = np.array([3, -3, 10, -10, 30, -30])  # Of the starts, in standard errors.
_MAX_REWEIGHTINGS = 200


@stepwise()
def is_smooth(model: Model) -> Bool[Array, ""]:
    if not may_jump(model):
        return xp.array(True)
    first = first_estimate(model)
    return first.identified.all() & ~jumps_near(model, first)


def _unstretched(method: FitMethod) -> FitMethod:
    """Extended EL has the estimate of EL."""
    return EL() if isinstance(method, Extended) else method


def _weighting(model: Model, flat: Float[Array, " p"]) -> Gram:
    problem = model.rows(flat)
    return Gram.of(problem.g.T, problem.row_counts)


def _first_weighting(model: Model, near: Float[Array, " p"]) -> Gram:
    """Two-stage least squares, or the moments' covariance at `init`. Neither depends on any unit."""
    if model.traits.instruments is None:
        weighting = _weighting(model, model.parameters.start)
    else:
        weighting = Gram.of(model.traits.instruments(model.data).T, model.row_weights(near.dtype))
    # Its size does not move the optimum, but the search expects that of a chi-square statistic.
    problem = model.rows(near)
    size = product(problem.row_counts, product(problem.g, weighting.transform.T) ** 2).mean()
    return weighting._replace(transform=weighting.transform / stop_gradient(xp.sqrt(size)))


def _snapped(model: Model, flat: Array, scale: Array, resolution: Array) -> tuple[Array, Array]:
    """θ with any entry that all but touches a bound put on it, and whether there is one."""
    near = abs(flat - model.parameters.bounds) <= (1e-8 + 8 * resolution) * xp.linalg.norm(scale, axis=1)
    return xp.where(
        near[0], model.parameters.bounds[0], xp.where(near[1], model.parameters.bounds[1], flat)
    ), near.any()


def _best_optimum(objective: Objective, unscale: Float[Array, "p p"], effort: Effort) -> Estimate:
    """Searches from the first estimate, from `init`, and from far along each parameter's profile."""
    model, estimate = objective.model, objective.estimate
    chart = Chart.unconstrained(objective)
    lengths = xp.linalg.norm(estimate.scale, axis=1, keepdims=True)
    profiles = estimate.scale / xp.where(lengths > 0, lengths, 1)
    starts = [xp.zeros_like(estimate.params) + NUDGE * model.parameters.bounded * chart.free.sum(1)]
    if model.traits.smooth:
        starts.append(product(unscale, model.parameters.start - estimate.params))
        starts.extend(far * profiles for far in _DISTANCES)

    best, rival = least_minimum(landscape_of(objective, chart, effort), xp.vstack(starts), effort)
    params = chart.theta(best.point.z)
    return estimate._replace(
        params=_snapped(model, params, estimate.scale, estimate.resolution)[0]
        if model.parameters.bounded
        else params,
        minimum=xp.maximum(best.point.value, 0),
        rival=rival,
        status=best.status,
    )


def _reweighted(objective: Objective, unscale: Array, effort: Effort) -> tuple[Estimate, Float[Array, " p"]]:
    """GMM's last step, and the θ at which its weights were taken."""
    method: GMM = objective.method  # type: ignore[assignment]

    def step(state: tuple[Estimate, Gram, Array, Array]) -> tuple[Estimate, Gram, Array, Array]:
        last, weighting, _, steps = state
        found = _best_optimum(objective.replace(weighting=weighting), unscale, effort)
        return found, _weighting(objective.model, found.params), last.params, steps + 1

    def unsettled(state: tuple[Estimate, Gram, Array, Array]) -> Array:
        found, _, anchor, steps = state
        tolerance = 1e-7 + 10 * found.resolution if objective.model.traits.smooth else 0.1
        return (steps < 2) | (
            xp.linalg.norm(product(unscale, found.params - anchor)) > tolerance
        ) & method.iterated

    first = objective.estimate
    state = first, _first_weighting(objective.model, first.params), first.params, xp.int32(0)
    state = while_loop(lambda state: unsettled(state) & (state[3] < _MAX_REWEIGHTINGS), step, state)
    return state[0]._replace(status=xp.where(unsettled(state), Status.NO_OPTIMUM, state[0].status)), state[2]


def _verdict(model: Model, first: FirstEstimate, status: Array, effort: Effort) -> Array:
    """What the linearisation at the estimate says against it, if anything."""
    problem = model.rows(first.params)
    if effort < Effort.FULL or not model.traits.smooth:
        doubt, verdict = ~first.varies.all(), UNDECIDED if effort < Effort.FULL else Status.DEGENERATE
    else:
        shares = 1 / xp.sqrt(xp.arange(2, len(first.params) + 2, dtype=first.params.dtype))
        beside = model.parameters.confine(first.params + product(first.scale, shares))[0]

        def gains_rank() -> Array:
            gains = linearise_at(model, beside).estimate.varies.sum() > first.varies.sum()
            if not model.sampling.clustered:
                return gains
            # A cluster that is fitted exactly leaves 0 only by the model's curvature. `untestable` judges it.
            others = ~silent_units(model, first.params, first.varies)
            return gains & (
                ~others.any()
                | (inverse_root(model.rows(beside).g * others[:, None])[1].sum() > first.varies.sum())
            )

        doubt, verdict = when(~first.varies.all(), gains_rank, xp.array(False)), Status.DEGENERATE
    given = input_status(problem.g, problem.counts)
    findings = [
        (given != RUNNING, given),
        (problem.size <= problem.g.shape[1], Status.TOO_FEW_ROWS),
        (status == UNDECIDED, status),
        (~xp.isfinite(first.sensitivity).all(), Status.NON_FINITE),
        (~first.identified.all(), Status.UNIDENTIFIED),
        (status != Status.CONVERGED, status),
        (doubt, verdict),
    ]
    return first_verdict(findings, status)


def _search(likelihood: Likelihood, method: FitMethod, effort: Effort) -> tuple[Estimate, Float[Array, " p"]]:
    """The estimate, and where GMM's weights were taken, for a model that is known to be smooth or not."""
    model = likelihood.equations
    smooth, traits = model.traits.smooth, model.traits
    first = (
        first_estimate(model)
        if smooth
        else smoothed_estimate(model, model.parameters.start, move=not traits.init_is_estimate)
    )
    (q, p), zero = first.sensitivity.shape, xp.zeros((), first.params.dtype)

    def objective_at(first: FirstEstimate, status: Any) -> Objective:
        weighting = _weighting(model, first.params) if isinstance(method, GMM) else None
        numbers = first.params, first.scale, first.resolution, zero, zero + xp.inf
        estimate = Estimate(
            *numbers, first.varies, first.identified, weighting, xp.array(smooth), xp.int32(status)
        )
        return Objective(likelihood, estimate, _unstretched(method))

    def relinearised(found: Estimate) -> tuple[Estimate, FirstEstimate]:
        params = xp.where(xp.isfinite(found.params), found.params, first.params)
        last = (
            linearise_at(model, params).estimate
            if smooth
            else smoothed_estimate(model, params, first.scale, move=False)
        )
        return found._replace(
            scale=last.scale, resolution=last.resolution, varies=last.varies, identified=last.identified
        ), last

    def optimised() -> tuple[Estimate, FirstEstimate]:
        """Where Newton's method found no root. A least statistic above 0 is an estimate only on a bound."""
        usable = first.identified.all() & xp.isfinite(first.scale).all()
        start = (
            choose(usable, first, linearise_at(model, model.parameters.start).estimate) if smooth else first
        )
        found = _best_optimum(objective_at(start, Status.CONVERGED), start.unscale, effort)
        on_bound = _snapped(model, found.params, start.scale, start.resolution)[1]
        # Steps seldom balance exactly, but at their root they are well within their own sampling error.
        balanced = found.minimum < ((1e-6 + 100 * start.resolution) ** 2 if smooth else q + 2)
        solved = (found.status == Status.CONVERGED) & (on_bound | balanced)
        status = xp.where(solved | (found.status == UNDECIDED), found.status, Status.NO_SOLUTION)
        found = found._replace(minimum=xp.where(on_bound, found.minimum, 0), status=status)
        if not smooth:  # With heavy ties no θ may be feasible, and yet the moments change sign.
            found = choose(first.solved & (status == Status.NO_SOLUTION), newton.estimate, found)
        return relinearised(found)

    newton = objective_at(first, xp.where(first.solved, Status.CONVERGED, Status.NO_SOLUTION))
    anchor = None
    if q > p and isinstance(method, GMM):
        found, anchor = _reweighted(newton, first.unscale, effort)
        found, last = relinearised(found)
    elif q > p or not (likelihood.has_rows or traits.peaks_at_root):
        found, last = relinearised(_best_optimum(newton, first.unscale, effort))
    elif traits.init_is_estimate or (traits.unique_root and not model.parameters.bounded):
        found, last = newton.estimate, first
    elif not smooth:
        found, last = optimised()
    elif effort == Effort.FULL:
        found, last = when(~first.solved, optimised, (newton.estimate, first))
    else:
        found, last = (
            newton.estimate._replace(status=xp.where(first.solved, newton.estimate.status, UNDECIDED)),
            first,
        )
    found = found._replace(status=_verdict(model, last, found.status, effort))
    return found, found.params if anchor is None else anchor


def _optimum(objective: Objective, weighted: Callable[[Objective, Array], Objective]) -> Float[Array, " p"]:
    """`params` as a function of the data. `weighted` gives the objective that θ minimises, at θ."""

    def slope(z: Array, arguments: tuple[Objective, Chart]) -> Array:
        objective, chart = arguments
        objective = weighted(objective, chart.theta(z))
        gradient = jax.grad(lambda z: objective.statistic(chart.theta(z)))(z)
        return xp.where(chart.scale.any(0), gradient, z)

    params = objective.estimate.params
    chart = Chart.unconstrained(objective)
    moved = chart.theta(known_root(slope, xp.zeros_like(params), (objective, chart)))
    return params + (moved - stop_gradient(moved))


def _differentiable(objective: Objective, anchor: Float[Array, " p"]) -> Estimate:
    """The same numbers, with the derivatives that their defining equations give them."""
    model, method, estimate = objective.model, objective.method, objective.estimate
    is_root = objective.estimate_is_root
    reweighs = isinstance(method, GMM) and (method.iterated or not objective.overidentified)

    def reweighted(objective: Objective, flat: Array) -> Objective:
        return objective.replace(weighting=_weighting(objective.model, flat)) if reweighs else objective

    def first_step(objective: Objective, flat: Array) -> Objective:
        return objective.replace(weighting=_first_weighting(objective.model, stop_gradient(flat)))

    if isinstance(method, GMM) and not reweighs:
        objective = objective.replace(
            weighting=_weighting(model, _optimum(objective.replace(params=anchor), first_step))
        )
    if is_root:
        params = known_root(lambda flat, model: model.rows(flat).total, estimate.params, model)
    else:
        params = _optimum(
            Objective(objective.likelihood, objective.estimate, _unstretched(method)), reweighted
        )
    params = refusing_jumps(objective, params)
    objective = reweighted(objective, params).replace(params=params)
    scale = known_value(
        lambda at: linearise_at(at.model, at.estimate.params).estimate.scale, estimate.scale, objective
    )
    minimum = estimate.minimum
    if not is_root:
        minimum = known_value(lambda at: at.statistic(at.estimate.params), minimum, objective)
    return objective.estimate._replace(scale=refusing_jumps(objective, scale), minimum=minimum)


def refusing_jumps(objective: Objective, value: Array) -> Array:
    """`value`, with NaN derivatives if the moments jump. Autodiff would miss the jumps, and give 0."""
    if objective.model.traits.smooth or is_on_host() or not may_jump(objective.model):
        return value

    def poisoned(arguments: tuple[Array, Model, Array]) -> Array:
        value, model, smooth = arguments
        anything = sum(
            leaf.sum() for leaf in jax.tree.leaves(model) if xp.issubdtype(leaf.dtype, xp.floating)
        )
        return value + anything * xp.where(smooth, 0, xp.nan)

    return known_value(poisoned, value, (value, objective.model, objective.estimate.smooth))


@stepwise("method", "effort")
def find_estimate(likelihood: Likelihood, method: FitMethod, effort: Effort) -> Estimate:
    """Unless the status is `CONVERGED`, the numbers are where the search stopped."""
    if isinstance(method, GMM):
        likelihood.require_rows("GMM")
    likelihood = likelihood.under(method)
    model, frozen = likelihood.equations, stop_gradient(likelihood)
    if (q := count_moments(model)) < len(model.names):
        raise ValueError(
            f"fewer moments than parameters: {q} cannot identify the {len(model.names)} parameters. "
            "Add moments, or fix a parameter"
        )
    if model.traits.smooth is None and not may_jump(model):
        frozen = frozen.knowing(smooth=True)
    if frozen.equations.traits.smooth is not None:
        estimate, anchor = _search(frozen, method, effort)
    else:
        smooth = _search(frozen.knowing(smooth=True), method, effort)
        estimate, anchor = when(
            ~is_smooth(frozen.equations),
            lambda: _search(frozen.knowing(smooth=False), method, effort),
            smooth,
        )
    return _differentiable(Objective(likelihood, estimate, method), anchor)
