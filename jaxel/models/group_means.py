"""The profile likelihood of linear functions of group means, in one solve.

Where a group's data do not vary, support gives the statistic walls and creases, and its least value lies on
them, where a search stalls. But the best probabilities leave each group its observed share. With that as a
constraint, the hypothesis is itself a moment condition, and no parameter is left to search over.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxel.dual.basis import product
from jaxel.dual.divergences import EL
from jaxel.dual.root import Problem, all_probabilities, find_root
from jaxel.models.model import Model
from jaxel.models.support import without_noise
from jaxel.models.traits import GroupMeans


def _layout(model: Model, dtype: jnp.dtype) -> tuple[Float[Array, "p q"], Float[Array, "rows groups"]]:
    """θ as a combination of the means, and the group of each observed row and then of the support's."""
    means: GroupMeans = model.traits.group_means  # type: ignore[assignment]
    members = [means.membership(rows) for rows in (model.data, model.support.rows)]  # type: ignore[union-attr]
    return means.parameters(jnp.eye(len(model.names), dtype=dtype)), jnp.vstack(members, dtype=dtype)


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
    combination, members = _layout(model, flat.dtype)
    shares = product(counts, members[:n]) / problem.size
    loadings = product(lhs, combination) / shares
    contrasts = without_noise(
        product(jnp.vstack([problem.g, problem.support]), loadings.T),  # type: ignore[list-item]
        product(abs(lhs), abs(flat) + abs(estimate)) * product(members, 1 / shares)[:, None],
    )
    rows = jnp.hstack([contrasts, (members - shares)[:, 1:]])
    # A column of zeros would need the slow solver. Two rows that balance it alone add nothing to log R.
    filler = jnp.eye(len(lhs), rows.shape[1], dtype=rows.dtype) * ~lhs.any(1, keepdims=True)
    g = jnp.vstack([rows[:n] * jnp.sign(counts)[:, None], filler, -filler])
    if given is None:
        return Problem(g, support=rows[n:])
    return Problem(g, jnp.pad(given, (0, 2 * len(lhs)), constant_values=given.max()), support=rows[n:])


def restricted_estimate(
    model: Model, flat: Float[Array, " p"], lhs: Float[Array, "k p"], estimate: Float[Array, " p"]
) -> Float[Array, " p"]:
    """The θ at which the log ratio of `contrast_problem` is reached."""
    problem, own = contrast_problem(model, flat, lhs, estimate), model.rows(flat)
    unaided = find_root(problem._replace(support=None), EL(), careful=False)
    masses = all_probabilities(problem, EL(), unaided.multiplier)
    masses = jnp.append(masses[: len(own.g)] * jnp.sign(own.row_counts), masses[len(problem.g) :])
    combination, members = _layout(model, flat.dtype)
    rows = jnp.vstack([own.g, own.support])  # type: ignore[list-item]
    return jnp.clip(
        flat + product(combination, product(masses, rows) / product(masses, members)), *model.bounds
    )
