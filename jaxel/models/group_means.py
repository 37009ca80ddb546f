"""The profile likelihood of linear functions of group means, in one solve.

Where a group's data do not vary, support gives the statistic walls and creases, and its least value lies on
them, where a search stalls. But the best probabilities leave each group its observed share. With that as a
constraint, the hypothesis is itself a moment condition, and no parameter is left to search over.
"""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PyTree

from jaxel.dual.divergences import EL
from jaxel.dual.root import Problem, all_probabilities, find_root
from jaxel.models.model import Model
from jaxel.models.support import without_noise
from jaxel.models.traits import GroupMeans
from jaxel.runtime.arrays import product, stop_gradient, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.functions import Function


class _OfMeans(eqx.Module):
    function: Function
    means: GroupMeans = eqx.field(static=True)

    def __call__(self, means: Float[Array, " q"], *row: PyTree) -> Any:
        return self.function(self.means.theta(means), *row)


def has_group_means(model: Model) -> bool:
    """Whether it is of several means with support, and no other bounds."""
    has_groups = model.support is not None and model.traits.group_means is not None
    return has_groups and len(model.names) > 1 and not model.parameters.bounded


def grouping(model: Model) -> GroupMeans:
    assert model.traits.group_means is not None
    return model.traits.group_means


@compiled
def combination(model: Model, *, dtype: Any) -> Float[Array, "p q"]:
    """θ is this matrix times the means."""
    return grouping(model).parameters(xp.eye(len(model.names), dtype=dtype))


@compiled
def _members(model: Model, *, dtype: Any) -> Float[Array, "rows groups"]:
    """The group of each observed row, and then of each row of the support."""
    assert model.support is not None
    return xp.vstack(
        [grouping(model).membership(rows) for rows in (model.data, model.support.rows)], dtype=dtype
    )


def _rows(problem: Problem) -> Float[Array, "rows q"]:
    assert problem.support is not None
    return xp.vstack([problem.g, problem.support])


def of_group_means(model: Model, function: Function) -> Function:
    """A function of θ, and perhaps of a row, as one of the means."""
    return Function.of(_OfMeans(function, grouping(model)))


def reparametrised(model: Model, dtype: Any) -> Model:
    """The model whose parameters are the means, bounded by the support."""
    at_zero = model.rows(xp.zeros(len(model.names), dtype))  # There the moments are the values themselves.
    possible = xp.where(_members(model, dtype=dtype) > 0, _rows(at_zero), xp.nan)[len(at_zero.g) :]
    box = stop_gradient(xp.stack([xp.nanmin(possible, 0), xp.nanmax(possible, 0)]))
    moments, parameters = of_group_means(model, model.moments), model.parameters.within(box)
    return model.replace(moments=moments, parameters=parameters).knowing(group_means=None)


@compiled
def contrast_problem(
    model: Model,
    flat: Float[Array, " p"],
    lhs: Float[Array, "k p"],
    estimate: Float[Array, " p"],
    counts: Float[Array, " n"] | None = None,
) -> Problem:
    """Its log ratio is the greatest over all θ with `lhs @ θ = lhs @ flat`. `lhs` may have rows of zeros."""
    problem = model.rows(flat)
    problem = problem if counts is None else problem._replace(counts=counts)
    given, counts, n = problem.counts, problem.row_counts, len(problem.g)
    members = _members(model, dtype=flat.dtype)
    shares = product(counts, members[:n]) / problem.size
    loadings = product(lhs, combination(model, dtype=flat.dtype)) / shares
    contrasts = without_noise(
        product(_rows(problem), loadings.T),
        product(abs(lhs), abs(flat) + abs(estimate)) * product(members, 1 / shares)[:, None],
    )
    rows = xp.hstack([contrasts, (members - shares)[:, 1:]])
    # A column of zeros would need the slow solver. Two rows that balance it alone add nothing to log R.
    filler = xp.eye(len(lhs), rows.shape[1], dtype=rows.dtype) * ~lhs.any(1, keepdims=True)
    g = xp.vstack([rows[:n] * xp.sign(counts)[:, None], filler, -filler])
    if given is None:
        return Problem(g, support=rows[n:])
    return Problem(g, xp.pad(given, (0, 2 * len(lhs)), constant_values=given.max()), support=rows[n:])


def restricted_estimate(
    model: Model, flat: Float[Array, " p"], lhs: Float[Array, "k p"], estimate: Float[Array, " p"]
) -> Float[Array, " p"]:
    """The θ at which the log ratio of `contrast_problem` is reached."""
    problem, own = contrast_problem(model, flat, lhs, estimate), model.rows(flat)
    unaided = find_root(problem._replace(support=None), EL(), careful=False)
    masses = all_probabilities(problem, EL(), unaided.multiplier)
    masses = xp.append(masses[: len(own.g)] * xp.sign(own.row_counts), masses[len(problem.g) :])
    deviations = product(masses, _rows(own)) / product(masses, _members(model, dtype=flat.dtype))
    return xp.clip(flat + product(combination(model, dtype=flat.dtype), deviations), *model.parameters.bounds)
