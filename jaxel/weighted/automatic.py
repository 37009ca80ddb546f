"""`candidates="auto"`: new candidates, whose weights make them the posterior under `prior.default_prior`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxel.weighted.candidates import Rule, propose, weighed
from jaxel.weighted.family import Candidates, Family, PerCandidate, Real, Sample, Shape
from jaxel.weighted.optimise import Coordinates
from jaxel.weighted.population import adaptive_draws
from jaxel.weighted.prior import default_prior
from jaxel.weighted.quadrature import NODES_PER_ROUND, adaptive_grid
from jaxel.weighted.rounding import Rounded

_GUESSED_ROWS = NODES_PER_ROUND - 3  # That leaves room for the two extremes and a rough value.
_NEAR_AN_END = 0.05

Weighed = tuple[Candidates, PerCandidate]


def climbs_to_modes(family: Family, row_shape: Shape, shape: Shape) -> bool:
    """If so, the candidates are refined from fits to the rows, and padding is not allowed."""
    return math.prod(shape) > 1 and not family.is_unbounded(row_shape)


def _extremes(x: Sample) -> Sample:
    """The rows that are likely to limit the support."""
    first = x.reshape(len(x), -1)[:, 0]
    return x[jnp.stack([first.argmin(), first.argmax()])]


def _guesses(x: Sample, real: Real, family: Family) -> Candidates:
    spread = np.linspace(0, 1, _GUESSED_ROWS, endpoint=False, dtype=x.dtype) * real.sum()
    return family.guesses(jnp.concatenate([x[spread.astype(int)], _extremes(x)]))


def _moving_with_a_wall(
    free: Float[Array, " m"],
    guesses: Float[Array, "k 1"],
    x: Sample,
    family: Family,
    coordinates: Coordinates,
) -> Float[Array, " m"]:
    """Where an observation ends the posterior, as for Uniform(0, θ), the grid takes on its derivative."""

    rows, ends = _extremes(x), free[np.array([0, -1])]
    gaps = abs(guesses[-2:] - ends)
    is_wall = (gaps < _NEAR_AN_END * abs(ends - free[len(free) // 2])).any(1)
    # Another row's estimate may have no finite derivative.
    rows = jnp.where(is_wall.reshape(2, *[1] * (x.ndim - 1)), rows, lax.stop_gradient(rows))
    walls = coordinates.free(family.guesses(rows)[-2:])[:, 0]
    return free + jnp.where(is_wall.any(), (walls - lax.stop_gradient(walls))[is_wall.argmax()], 0)


def _on_a_grid(x: Sample, real: Real, family: Family, count: int, shape: Shape) -> Weighed:
    fixed_x, fixed_family = lax.stop_gradient((x, family))
    prior = default_prior(fixed_x, real, fixed_family, shape)
    coordinates = prior.coordinates

    def log_posterior(free: Float[Array, " m"]) -> PerCandidate:
        _, heights = weighed(fixed_x, real, fixed_family, coordinates.natural(free[:, None]))
        return lax.stop_gradient(heights + prior.log_density(free[:, None]))

    guesses = lax.stop_gradient(coordinates.free(_guesses(fixed_x, real, fixed_family)))
    free, log_widths = adaptive_grid(log_posterior, guesses[:, 0], count)
    log_prior = lax.stop_gradient(log_widths + prior.log_density(free[:, None]))
    if family.rough_value is not None:
        free = _moving_with_a_wall(free, guesses, x, family, coordinates)
    return weighed(x, real, family, coordinates.natural(free[:, None]), log_prior)


def _among_spikes(
    x: Sample, real: Real, family: Family, count: int, key: PRNGKeyArray, shape: Shape
) -> Weighed:
    coordinates, is_grouped = Coordinates(family.positive(x.shape[1:]), shape), family.shape_grid is not None

    def log_likelihoods(x: Sample, family: Family, free: Float[Array, "groups size p"]) -> Array:
        def at_one_shape(group: Candidates) -> PerCandidate:
            locations = group[:, :-1].reshape(-1, *x.shape[1:])
            return family.at_shape(group[0, -1]).log_likelihoods(x, real, locations)

        groups = coordinates.natural(free)
        if is_grouped:
            return lax.map(jax.checkpoint(at_one_shape), groups)
        return family.log_likelihoods(x, real, groups[0])[None]

    fixed_x, fixed_family = lax.stop_gradient((x, family))
    guesses = coordinates.free(_guesses(fixed_x, real, fixed_family))
    free, log_prior = adaptive_draws(
        lambda free: log_likelihoods(fixed_x, fixed_family, free), guesses, count, is_grouped, key
    )
    log_weights = (log_likelihoods(x, family, free) + log_prior).ravel()
    return coordinates.natural(free).reshape(-1, *shape), jnp.where(
        jnp.isnan(log_weights), -jnp.inf, log_weights
    )


def refined(x: Sample, real: Real, family: Family, rule: Rule, key: PRNGKeyArray, shape: Shape) -> Weighed:
    """Candidates and their log weights. Only the weights carry derivatives."""
    if climbs_to_modes(family, x.shape[1:], shape):
        return weighed(x, real, family, *propose(x, family, rule, key, shape))
    if math.prod(shape) == 1:
        return _on_a_grid(x, real, family, rule.count, shape)
    return _among_spikes(x, real, family, rule.count, key, shape)


@jax.custom_batching.custom_vmap
def _in_any_sample(holds: Bool[Array, ""]) -> Bool[Array, ""]:
    """One answer for a whole batch, so that under `vmap` a `cond` on it still runs only one branch."""
    return holds


@_in_any_sample.def_vmap
def _in_any_of_a_batch(size: int, batched: list[bool], holds: Bool[Array, " batch"]) -> tuple[Array, bool]:
    return _in_any_sample(holds.any()), False


def refined_with_rounding(
    x: Sample, family: Family, width: Float[Array, "*d"], rule: Rule, key: PRNGKeyArray, shape: Shape
) -> Weighed:
    """`refined`, when a trace hides whether the `width` of the rounding is 0."""
    real, is_rounded = jnp.ones(len(x), bool), (width > 0).any()
    rounded = Rounded(family, jnp.where(is_rounded, width, 1), real.astype(x.dtype))
    exactly = jax.jit(lambda: refined(x, real, family, rule, key, shape))

    def nothing() -> Weighed:
        return jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), exactly.eval_shape())

    by_cells = lax.cond(
        _in_any_sample(is_rounded), lambda: refined(x, real, rounded, rule, key, shape), nothing
    )
    by_points = lax.cond(_in_any_sample(~is_rounded), exactly, nothing)
    return jax.tree.map(lambda one, other: jnp.where(is_rounded, one, other), by_cells, by_points)
