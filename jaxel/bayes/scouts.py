"""Looking far from a posterior's known mass: along each parameter's profile, and for other modes.

Scouts use the normal approximation to the moments' mean. It needs no solver, and exists outside the convex
hull, so Gauss-Newton steps can find a narrow mode from a long way off.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from jaxel.bayes.batch import cheap_log_densities, log_densities
from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.start import Start
from jaxel.bayes.tails import profile_directions
from jaxel.models.estimate import jacobian, rooted_rows
from jaxel.runtime.arrays import is_on_host, product, stop_gradient, xp
from jaxel.runtime.execute import Effort, prepare_one, run_one

# Distances are in standard errors.
_RUNGS = np.r_[2 ** np.arange(2, 7.5, 0.5), 4.0 ** np.arange(4, 13)]
_TRIAL_DISTANCE = 30  # Where the profiles are ranked, to find those that level off.
_AXIS_DISTANCE = 1e4
_NEAREST_START, _FARTHEST_START = 4, 1e6
_STARTS_A_LADDER = 10
_MOST_STEPS = 30
_MOST_STEPS_WITH_ONE_ROOT = 3  # Only the prior can then make another mode.
_SETTLED = 0.3
_SPREAD_AMONG_MODES = 1.2  # Times the distance to the farthest.
NEGLIGIBLE = 20  # A log mass this far below the largest.


class Scouts(NamedTuple):
    """Points z, each with a normal approximation to the posterior around it."""

    z: Float[Array, "points p"]
    root: Float[Array, "points p p"]
    """Lower triangular. `root @ root.T` is the precision."""
    log_density: Float[Array, " points"]
    at_mode: Bool[Array, " points"]

    @property
    def log_mass(self) -> Float[Array, " points"]:
        """Of each point's neighbourhood, by Laplace's approximation and up to a constant."""
        return self.log_density - xp.log(self.root.diagonal(0, -2, -1)).sum(-1)

    def distances(self, scout: Any, z: Float[Array, "others p"]) -> Float[Array, " others"]:
        """From one scout, in its own standard deviations."""
        return (((z - self.z[scout]) @ self.root[scout]) ** 2).sum(-1) ** 0.5

    def solved(self, target: StandardPosterior, few: bool = False) -> "Scouts":
        """With true densities. The approximation stays where only the careful solver could replace it."""
        if is_on_host() and target.effort == Effort.FULL:
            values = log_densities(target, self.z, few)
        else:
            values = cheap_log_densities(target, self.z, self.log_density, few)
        usable = (values > -np.inf) & (self.log_density > -np.inf)
        return self._replace(log_density=xp.where(usable, values, -np.inf))


def _cholesky(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """Of a matrix that may be singular."""
    diagonal = matrix.diagonal()
    ridge = jnp.where(diagonal > 0, 64 * jnp.finfo(matrix.dtype).eps * diagonal, 1)
    return jnp.linalg.cholesky(matrix + jnp.diag(ridge))


def _misfit(
    target: StandardPosterior, z: Float[Array, " p"]
) -> tuple[Float[Array, " q"], Float[Array, "q q"], Array]:
    """The moments' whitened total, the Cholesky factor that whitens it, and the approximate log R."""
    problem = target.model.rows(target.constrain(z)[0])
    mean = problem.total / problem.size
    centred = (problem.g - mean) * jnp.sign(problem.row_counts)[:, None]
    rooted = rooted_rows(problem._replace(g=centred))
    # One more row at the mean keeps a moment that has become constant from counting infinitely.
    factor = _cholesky(product(rooted.T, rooted) + jnp.diag(mean**2))
    misfit = solve_triangular(factor, problem.total, lower=True)
    return misfit, factor, -problem.size / 2 * jnp.log1p(misfit @ misfit / problem.size)


def _slopes(target: StandardPosterior, z: Float[Array, " p"]) -> Float[Array, "q p"]:
    """Of the moments' total in z. For steps, the secants over a standard error each way."""
    if target.model.traits.smooth:
        theta, log_slopes = target.constrain(z)
        return product(jacobian(target.model, theta) * jnp.exp(log_slopes), target.scale)
    axes = jnp.eye(len(z), dtype=z.dtype)
    totals = lax.map(lambda end: target.model.rows(target.constrain(end)[0]).total, z + jnp.r_[axes, -axes])
    return jnp.subtract(*jnp.split(totals, 2)).T / 2


def _descend(
    target: StandardPosterior, prior_precision: Array, home: Array, z: Array, most_steps: Array
) -> Scouts:
    """One scout, after Gauss-Newton steps."""
    identity = jnp.eye(len(z), dtype=z.dtype)

    def step(state: tuple[Scouts, Array, Array]) -> tuple[Scouts, Array, Array]:
        _, z, steps = state
        misfit, factor, log_ratio = _misfit(target, z)
        sensitivity = solve_triangular(factor, _slopes(target, z), lower=True)
        log_prior, pull = jax.value_and_grad(target.log_prior)(z)
        # Neither a neighbourhood nor a step may be much longer than the way home.
        reach = 1 + jnp.linalg.norm(z - home)
        root = _cholesky(product(sensitivity.T, sensitivity) + prior_precision + identity / reach**2)
        gradient = pull - product(misfit, sensitivity)
        move = cho_solve((root, True), gradient)
        usable = jnp.isfinite(root).all() & (log_prior + log_ratio > -jnp.inf)
        scout = Scouts(
            z,
            jnp.where(usable, root, identity),
            jnp.where(usable, log_prior + log_ratio, -jnp.inf),
            usable & (most_steps > 0) & (move @ gradient < _SETTLED**2),
        )
        return scout, z + move * jnp.minimum(1, 2 * reach / jnp.linalg.norm(move)), steps + 1

    def goes_on(state: tuple[Scouts, Array, Array]) -> Any:
        scout, z, steps = state
        return ~scout.at_mode & (steps <= most_steps) & jnp.isfinite(z).all()

    absent = Scouts(home, identity, jnp.array(-jnp.inf, z.dtype), jnp.array(False))
    return lax.while_loop(goes_on, step, (absent, z, jnp.int32(0)))[0]


def _far_points(target: StandardPosterior, home: Float[Array, " p"], count: int) -> tuple[Array, Array]:
    """Rungs along the profiles that fall least, and starts for Gauss-Newton. Those out of bounds are NaN."""
    p, dtype, random = len(home), home.dtype, np.random.default_rng(0)
    theta, directions = target.constrain(home)[0], profile_directions(target, home, np.ones(p, bool))

    def along(directions: Array, distances: Any) -> Array:
        distances = np.r_[distances, -distances].astype(dtype)
        return (theta + distances[:, None, None] * directions).reshape(-1, p)

    flattest = directions
    if p > (ladders := max(3, count // _STARTS_A_LADDER)):
        falls = lax.map(
            lambda z: -_misfit(target, z)[2], target.standardise(along(directions, _TRIAL_DISTANCE))
        )
        flattest = directions[jnp.argsort(jnp.fmin(*falls.reshape(2, p)))[:ladders]]
    rungs = along(flattest, _RUNGS)

    # Modes often differ in their signs, or by about the size of θ. Otherwise any distance is as likely.
    normal = random.standard_normal((2, count // 2, p)).astype(dtype)
    starts = [
        -theta[None],
        0 * theta[None],
        theta + 2 * (abs(theta) + abs(directions.diagonal())) * normal[0],
    ]
    if not target.model.traits.unique_root:
        starts += [theta - 2 * jnp.diag(theta), along(directions, _AXIS_DISTANCE)]
    radii = np.geomspace(_NEAREST_START, _FARTHEST_START, count // 2, dtype=dtype)
    around = home + (radii / np.linalg.norm(normal[1], axis=1))[:, None] * normal[1]
    z = target.standardise(jnp.vstack([rungs, *starts]))
    return z[: len(rungs)], jnp.vstack([home, 0 * home, around, z[len(rungs) :]])


def _scouts(
    target: StandardPosterior, prior_precision: Array, known: Float[Array, "known p"], count: int
) -> Scouts:
    """One after another. Where there are two modes there may be more, so the last ones start among them."""
    home = known[0]
    rungs, starts = _far_points(target, home, count)
    fixed = jnp.vstack([known, rungs, starts])
    among = _SPREAD_AMONG_MODES * np.random.default_rng(1).standard_normal((count, len(home)))
    most = _MOST_STEPS_WITH_ONE_ROOT if target.model.traits.unique_root else _MOST_STEPS
    limits = np.repeat(np.array([0, most], np.int32), [len(known) + len(rungs), len(starts) + count])

    def send(
        found: tuple[Array, Array], order: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Scouts]:
        (extent, largest), (z, limit, is_fixed) = found, order
        among_modes = jnp.where(extent.max() > _NEAREST_START, home + extent * z, jnp.nan)
        scout = _descend(target, prior_precision, home, jnp.where(is_fixed, z, among_modes), limit)
        matters = scout.at_mode & (scout.log_mass > largest - NEGLIGIBLE)
        return (
            jnp.maximum(extent, jnp.where(matters, jnp.abs(scout.z - home), 0)),
            jnp.maximum(largest, scout.log_mass),
        ), scout

    orders: Any = jnp.vstack([fixed, among.astype(home.dtype)]), limits, np.arange(len(limits)) < len(fixed)
    return lax.scan(send, (0 * home, jnp.array(-jnp.inf, home.dtype)), orders)[1]


def send_scouts(start: Start, known: Float[Array, "known p"], count: int) -> Scouts:
    """The `known` points, then others from around the first of them, with approximate densities.

    `count` of them start at random, and as many among the modes, whatever the sampler's key.
    """
    return run_one(_scouts, stop_gradient((start.target, start.prior_precision, known)), count=count)


def compiler_of_scouts(start: Start, known: Float[Array, "known p"], count: int) -> Callable[[], bool]:
    """A job for any thread."""
    return functools.partial(prepare_one, _scouts, (start.target, start.prior_precision, known), count=count)


def distinct(scouts: Scouts, priority: Float[Array, " points"], most: int) -> Scouts:
    """By priority, those at least a standard deviation from every earlier one. The rest have no density."""

    def take(priority: Array, _: None) -> tuple[Array, Scouts]:
        best = priority.argmax()
        scout = jax.tree.map(lambda field: field[best], scouts)
        density = jnp.where(priority[best] > -jnp.inf, scout.log_density, -jnp.inf)
        return jnp.where(scouts.distances(best, scouts.z) > 1, priority, -jnp.inf), scout._replace(
            log_density=density
        )

    return lax.scan(take, priority, length=most)[1]
