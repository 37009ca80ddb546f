"""Numerical maximisers, for families whose estimates have no closed form."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxel.numerics.bisection import bisect
from jaxel.numerics.bounds import Box

_BISECTIONS = 100
_CLIMBS = 20
_STEP_LENGTHS = np.array([0, 1, 4, 16, 1 / 2, 1 / 4, 1 / 16, 1 / 256])


class Coordinates(NamedTuple):
    """Flat, unbounded coordinates for θ: the logarithm of each entry that must be positive."""

    positive: np.ndarray
    shape: tuple[int, ...]

    def free(self, candidates: Float[Array, "m *shape"]) -> Float[Array, "m p"]:
        flat = candidates.reshape(len(candidates), -1)
        return Box.positive(self.positive, flat.dtype).unconstrain(flat)

    def natural(self, free: Float[Array, "*m p"]) -> Array:
        flat = Box.positive(self.positive, free.dtype).constrain(free)[0]
        return flat.reshape(free.shape[:-1] + self.shape)


def _finite_or_lowest(values: Array) -> Array:
    return jnp.where(jnp.isnan(values), -jnp.inf, values)


def _with_implicit_gradient(objective: Callable[[Array], Array], best: Array) -> Array:
    """`best` itself, whose derivative is that of the maximiser."""
    slope = jnp.atleast_1d(jax.grad(objective)(best))
    curvature = lax.stop_gradient(jax.hessian(objective)(best)).reshape(best.size, best.size)
    inverse = jnp.nan_to_num(
        jnp.linalg.inv(curvature) if best.size > 1 else 1 / curvature, posinf=0, neginf=0
    )
    return best - jnp.nan_to_num(inverse @ (slope - lax.stop_gradient(slope))).reshape(best.shape)


def maximise_scalar(
    objective: Callable[[Array], Array], guesses: Float[Array, " guesses"]
) -> Float[Array, ""]:
    """Scans every order of magnitude, then bisects on the slope. Kinks and walls do no harm.

    A guess wins ties, and keeps its own derivative: a location's estimate may be the observation itself.
    """
    largest = int(np.log10(jnp.finfo(guesses.dtype).max)) - 4
    powers = 10.0 ** np.arange(-largest, largest, 4)
    grid = jnp.sort(
        jnp.concatenate([lax.stop_gradient(guesses), np.r_[-powers, 0, powers].astype(guesses.dtype)])
    )

    def height(theta: Array) -> Array:
        return _finite_or_lowest(lax.stop_gradient(objective(theta)))

    top = grid[jax.vmap(height)(grid).argmax()]

    def is_rising(theta: Array) -> Array:
        value, slope = lax.stop_gradient(jax.value_and_grad(objective)(theta))
        return jnp.where((value > -jnp.inf) & ~jnp.isnan(slope), slope > 0, theta < top)

    neighbours = jnp.where(grid < top, grid, grid[0]).max(), jnp.where(grid > top, grid, grid[-1]).min()
    ends = jnp.stack(bisect(is_rising, *neighbours, _BISECTIONS))
    found, guess = (points[jax.vmap(height)(points).argmax()] for points in (ends, guesses))
    keeps_guess = (height(guess) >= height(found)) & ((guess == top) | (height(guess) == jnp.inf))
    keeps_guess &= (abs(guess - found) <= 4 * jnp.finfo(guess.dtype).eps * abs(guess)) | (
        height(guess) > height(found)
    )
    estimate = jnp.where(keeps_guess, guess, _with_implicit_gradient(objective, found))
    return jnp.where(jnp.maximum(height(guess), height(found)) > -jnp.inf, estimate, jnp.nan)


def climb(
    objective: Callable[[Array], Array],
    start: Float[Array, " p"],
    scale: Float[Array, "p p"],
    steps: int = _CLIMBS,
) -> tuple[Float[Array, " p"], Float[Array, "p p"]]:
    """A mode, and a square root of the covariance around it, from a rough guess at each.

    Curvature is measured across one standard deviation, not at a point, so kinks do no harm.
    """
    gradient = jax.grad(objective)

    def step(state: tuple[Array, Array], unused: None) -> tuple[tuple[Array, Array], None]:
        point, scale = state
        slopes = jax.vmap(gradient)(jnp.vstack([point, point + scale.T, point - scale.T]))
        ahead, behind = jnp.split(slopes[1:] @ scale, 2)
        curvature = (behind - ahead + (behind - ahead).T) / 4
        too_wide = 16 * jnp.eye(len(point), dtype=point.dtype)
        values, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(curvature).all(), curvature, too_wide))
        scale = scale @ vectors / jnp.sqrt(jnp.clip(abs(values), 1 / 16, 1e4))
        move = jnp.nan_to_num(scale @ (slopes[0] @ scale))
        tried = point + _STEP_LENGTHS.astype(point.dtype)[:, None] * move
        return (tried[_finite_or_lowest(jax.vmap(objective)(tried)).argmax()], scale), None

    return lax.stop_gradient(lax.scan(step, lax.stop_gradient((start, scale)), length=steps)[0])


def maximise(
    objective: Callable[[Array], Array], start: Float[Array, " p"], unit: Float[Array, " p"]
) -> Float[Array, " p"]:
    """A local maximum of a smooth function. `unit` is a rough size for each entry."""
    best, scale = climb(objective, start, jnp.diag(unit), 2 * _CLIMBS)
    return best + scale @ _with_implicit_gradient(lambda z: objective(best + scale @ z), jnp.zeros_like(best))
