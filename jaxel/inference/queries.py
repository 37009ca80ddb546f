"""Putting questions about c(θ) to the search."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxel.inference.chart import Chart
from jaxel.inference.landscapes import is_convex, landscape_of
from jaxel.inference.objective import Objective
from jaxel.runtime.arrays import stop_gradient, xp
from jaxel.runtime.execute import Effort
from jaxel.runtime.functions import Function
from jaxel.runtime.status import UNDECIDED, Status
from jaxel.search.path import NUDGE, Trail
from jaxel.search.pieces import Queries, Ray, Splitting, explore


class Query(NamedTuple):
    """A test that c(θ) = `target`, or the end of a set as c(θ) moves from the estimate along `target`.

    The last four fields are those of the search's `Queries`.
    """

    lhs: Float[Array, "*queries k p"]
    target: Float[Array, "*queries k"]
    critical: Float[Array, "*queries"]
    is_test: Bool[Array, "*queries"]
    scan: Bool[Array, "*queries"]
    wanted: Bool[Array, "*queries"]


def readiness_for(objective: Objective, effort: Effort) -> Int[Array, ""]:
    """The estimate's status, except that moments of deficient rank need the full effort."""
    status = objective.estimate.status
    deficient = (status == Status.CONVERGED) & ~objective.estimate.varies.all() & (effort < Effort.FULL)
    return xp.where(deficient, UNDECIDED, status)


def geometry(objective: Objective, function: Function | None, query: Query) -> tuple[Chart, Array, Array]:
    """The chart, the unit direction of the path, and the distance to a test's hypothesis."""
    chart, model = Chart.of(objective, query.lhs, function), objective.model
    sets_one = (query.lhs != 0) & ((query.lhs != 0).sum(1) == 1)[:, None] & query.is_test & (function is None)
    values = xp.where(sets_one, query.target[:, None] / query.lhs, -xp.inf).max(0, keepdims=True)
    chart = chart._replace(
        exact=stop_gradient(
            xp.vstack([values, model.parameters.bounds]) if model.parameters.bounded else values
        )
    )
    shortest = stop_gradient(chart.towards(xp.where(query.is_test, query.target - chart.value, query.target)))
    distance = xp.linalg.norm(shortest)
    return chart, shortest / xp.where(distance > 0, distance, 1), distance


def trails_of(objective: Objective, function: Function | None, queries: Query, effort: Effort) -> Trail:
    """For a model that is known to be smooth, or known not to be."""
    model, estimate = objective.model, objective.estimate

    def ray_of(index: Int[Array, ""]) -> Ray:
        chart, direction, distance = geometry(objective, function, jax.tree.map(lambda x: x[index], queries))
        origin = NUDGE * model.parameters.bounded * chart.free.sum(1)
        return Ray(landscape_of(objective, chart, effort), origin, direction, distance)

    wanted = queries.wanted & (readiness_for(objective, effort) == Status.CONVERGED)
    p, may_split = len(estimate.params), model.traits.smooth and not is_convex(objective, function)
    return explore(
        ray_of,
        Queries(critical=queries.critical, is_test=queries.is_test, scan=queries.scan, wanted=wanted),
        Trail.blank(p, len(estimate.varies), estimate.params.dtype),
        Splitting(estimate.rival, has_valleys=p > 1) if may_split else None,
        effort,
    )
