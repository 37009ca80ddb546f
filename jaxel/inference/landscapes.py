"""The statistic in a chart, as the search sees it.

Its local minima differ in which rows carry the weight. So there may be a lower one if a modest move of the
free parameters can take some row's λ'g to -1, where its weight has no limit, and the moves to try are those
that change it most.
"""

import functools
from typing import Any, cast

import jax
from jaxtyping import Array, Bool, Float

from jaxel.dual.divergences import Divergence
from jaxel.dual.root import Root, all_probabilities, probabilities
from jaxel.inference.chart import Chart
from jaxel.inference.objective import Objective
from jaxel.runtime.arrays import cond, is_on_host, product, scan, with_row, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.execute import Effort
from jaxel.runtime.functions import Function
from jaxel.runtime.status import UNDECIDED, Status
from jaxel.search.landscape import (
    NUM_DIRECTIONS,
    Flag,
    Jagged,
    Landscape,
    Place,
    Point,
    Probe,
    Relaxation,
    Scalar,
    Smooth,
    Survey,
)

Counts = Float[Array, " n"] | None


def is_convex(objective: Objective, function: Function | None) -> bool:
    method, model = objective.method, objective.model
    if function is not None or not isinstance(method, Divergence) or not method.stationary:
        return False
    return model.traits.convex and model.sampling.has_plain_rows


def _statistic(root: Root) -> Scalar:
    return xp.where(root.status == Status.CONVERGED, -2 * root.log_ratio, xp.inf)


def _probe(objective: Objective, root: Root, gradient: Place) -> Probe:
    # A contrast's multiplier belongs to other moments.
    multiplier = (
        objective.multiplier_sign * root.multiplier if objective.contrast is None else xp.zeros_like(gradient)
    )
    return Probe(_statistic(root), gradient, multiplier, root.status == UNDECIDED)


@compiled
def _differentiated(
    objective: Objective, counts: Counts, flat: Place, shift: Relaxation, *, effort: Effort
) -> Probe:
    def statistic(flat: Place) -> tuple[Scalar, Root]:
        return _statistic(root := objective.root(flat, effort, counts, shift)), root

    gradient, root = jax.grad(statistic, has_aux=True)(flat)
    return _probe(objective, root, gradient)


@compiled
def _weighted_slope(
    objective: Objective, flat: Place, weights: Array, multiplier: Array, *, effort: Effort
) -> Place:
    """The gradient of Σ weight λ'g, over the rows and then the support."""

    def total(flat: Place) -> Scalar:
        problem = objective.problem(flat, effort)
        rows = problem.g if problem.support is None else xp.vstack([problem.g, problem.support])
        return product(weights, product(rows, multiplier))

    return jax.grad(total)(flat)


def _by_the_envelope_theorem(
    objective: Objective, flat: Place, shift: Relaxation, effort: Effort, guess: Array
) -> Probe:
    """For EL and ET on the host. λ is stationary, so the gradient is that of 2n times the mean of λ'g."""
    flat, outside = objective.model.parameters.confine(flat)
    problem = objective.problem(flat, effort, shift=shift if shift.any() else None)
    root = objective.solve(problem, effort, guess).excluding(outside)
    if root.status != Status.CONVERGED:
        return _probe(objective, root, xp.zeros_like(flat))
    method, counted = cast(Divergence, objective.method), problem._replace(counts=problem.row_counts)
    multiplier = method.multiplier_sign * root.multiplier
    if problem.support is None and effort < Effort.FULL:
        # The survey compiles `row_slopes` anyway.
        slopes = objective.model.row_slopes(flat, multiplier)[1]
        slope = product(probabilities(counted, method, multiplier), slopes)
    else:
        shares = all_probabilities(counted, method, root.multiplier)
        slope = _weighted_slope(objective, flat, shares, multiplier, effort=effort)
    return _probe(objective, root, 2 * problem.size * slope)


@compiled
def _values(
    objective: Objective,
    chart: Chart,
    counts: Counts,
    cloud: Float[Array, "m p"],
    shift: Relaxation,
    *,
    effort: Effort,
) -> tuple[Float[Array, " m"], Bool[Array, " m"]]:
    def value(z: Place) -> tuple[Scalar, Flag]:
        root = objective.root(chart.theta(z), effort, counts, shift)
        return _statistic(root), root.status == UNDECIDED

    return jax.vmap(value)(cloud)


def _survey(objective: Objective, chart: Chart, point: Point, distance: Scalar, in_doubt: Flag) -> Survey:
    model = objective.model
    index, slopes = model.row_slopes(
        model.parameters.confine(chart.linear_theta(point.z))[0], point.multiplier
    )
    slopes = product(slopes, product(chart.scale, chart.free))
    lengths = xp.sqrt(product(slopes**2, xp.ones_like(point.z)))  # XLA sums short rows slowly.
    reach = xp.maximum(-index, 0) + distance * lengths

    def take_largest(scores: Array, _: Any) -> tuple[Array, Array]:
        return with_row(scores, scores.argmax(), -1), scores.argmax()

    def directions() -> Array:
        rows = scan(take_largest, xp.nan_to_num(reach), xp.arange(NUM_DIRECTIONS))[1]
        return xp.nan_to_num(slopes[rows] / lengths[rows, None])

    risky = ~(reach.max() < 1) | in_doubt
    return Survey(
        risky, cond(risky, directions, lambda: xp.zeros((NUM_DIRECTIONS, len(point.z)), slopes.dtype))
    )


def landscape_of(objective: Objective, chart: Chart, effort: Effort, counts: Counts = None) -> Landscape:
    """The relaxation is a shift that is taken from every row of the moments."""
    model = objective.model

    def probe(z: Place, shift: Relaxation, near: Point) -> Probe:
        flat, pull_back = chart.linearised(z)
        if is_on_host() and objective.suits_numpy:
            found = _by_the_envelope_theorem(objective, flat, shift, effort, near.multiplier)
        else:
            found = _differentiated(objective, counts, flat, shift, effort=effort)
        return found._replace(gradient=pull_back(found.gradient))

    def balancing_shift(z: Place) -> Relaxation:
        problem = model.rows(model.parameters.confine(chart.theta(z))[0])
        problem = problem if counts is None else problem._replace(counts=counts)
        return xp.nan_to_num(problem.total / problem.size, posinf=0, neginf=0)

    values = functools.partial(_values, objective, chart, counts, effort=effort)
    has_freedom = chart.lhs.shape != (1, 1) or chart.function is not None
    one_valley = len(chart.free) == 1 or not model.traits.smooth or is_convex(objective, chart.function)
    return Landscape(
        function=Smooth(probe) if model.traits.smooth else Jagged(values, has_freedom),
        free=chart.free,
        minimum=objective.estimate.minimum,
        resolution=chart.resolution,
        q=len(objective.estimate.varies),
        relaxation=balancing_shift,
        is_out_of_bounds=lambda z: model.parameters.confine(chart.linear_theta(z))[1],
        survey=None if one_valley else functools.partial(_survey, objective, chart),
    )
