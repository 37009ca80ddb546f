"""Finding where the posterior is, how wide it is, and feasible points for the chains to start from."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxel.bayes.density import NEEDS_CARE, StandardPosterior
from jaxel.bayes.prior import Prior
from jaxel.bayes.ties import with_cells
from jaxel.dual.methods import Method
from jaxel.inference.estimate import is_smooth
from jaxel.models.estimate import FirstEstimate, first_estimate, inverse_root
from jaxel.models.group_means import combination, has_group_means, reparametrised
from jaxel.models.jumps import may_jump
from jaxel.models.model import Model
from jaxel.models.smoothing import smoothed_estimate
from jaxel.numerics.bfgs import updated_inverse
from jaxel.numerics.bounds import Box, ShearedBox
from jaxel.runtime.precision import is_traced

_MAX_ROUNDS = 200
_STEP_LENGTHS = np.r_[4, 2, 1, 0.5, 0.25 ** np.arange(1, 13)]
_SEARCH_RADII = np.r_[0, 2.0 ** np.linspace(-2, 6, 15)]
_START_RADII = np.r_[[1.5] * 8, [1.0] * 3, 0.5, 0.25, 0.1, 0.01, 0]
_START_WITHIN = 10  # Of the mode's log density, for each parameter. Further down, the walls are too steep.


class Points(NamedTuple):
    """The fields of a blackjax HMC state."""

    position: Float[Array, "*points p"]
    logdensity: Float[Array, "*points"]
    logdensity_grad: Float[Array, "*points p"]


class Start(NamedTuple):
    target: StandardPosterior
    centre: Float[Array, " p"]
    covariance: Float[Array, "p p"]
    """With `centre`, a guess at the posterior of z."""
    prior_precision: Float[Array, "p p"]
    """Of z, at the first estimate."""
    estimate: FirstEstimate
    identified: Bool[Array, ""]
    chains: Points
    """None unless the mode was climbed to. If no feasible point was found, their log densities are -inf."""
    flags: Float[Array, "chains n"] | None = None


class _Search(NamedTuple):
    best: Points
    covariance: Float[Array, "p p"]
    tried: Points
    at_mode: Bool[Array, ""]
    finished: Bool[Array, ""]
    rounds: Int[Array, ""]


def _box_for(model: Model, bounds: Float[Array, "2 p"], estimate: FirstEstimate) -> tuple[Box, Array, Array]:
    """The box, the free point at its anchor, and the moments' sensitivity to the free coordinates there."""

    def around(bounds: Array, centre: Array, sensitivity: Array) -> Box:
        errors = jnp.linalg.norm(inverse_root(sensitivity)[0], axis=1)
        return Box.around(bounds, centre, jnp.where(errors > 0, errors / 2, 1))

    if not has_group_means(model):
        box = around(bounds, estimate.params, estimate.sensitivity)
        return box, box.unconstrain(box.anchor), estimate.sensitivity
    # The density need not fall to 0 where a group's mean leaves the support, so that wall is mapped away.
    identity = jnp.eye(len(model.names), dtype=estimate.params.dtype)
    shear, of_means = combination(model, identity.dtype), reparametrised(model, identity.dtype)
    sheared = (shear != identity).any(1) & (bounds == model.bounds).all(0)  # Unless the prior has walls.
    shear = jnp.where(sheared[:, None], shear, identity)
    unshear, sensitivity = jnp.linalg.inv(shear), estimate.sensitivity @ shear
    box = around(jnp.where(sheared, of_means.bounds, bounds), unshear @ estimate.params, sensitivity)
    return (
        ShearedBox(box.lower, box.upper, box.anchor, shear, unshear),
        box.unconstrain(box.anchor),
        sensitivity,
    )


def _first_guess(model: Model, prior: Prior, method: Method, careful: bool) -> Start:
    """Scales by the sandwich covariance and the prior's curvature, and says whether they pin θ down."""
    bounds = prior.narrowed(model.bounds)
    if model.traits.smooth:
        estimate = first_estimate(model)
    else:
        confined = model.within(bounds)
        estimate = smoothed_estimate(confined, confined.start, move=not model.traits.init_is_estimate)
    box, centre, sensitivity = _box_for(model, bounds, estimate)

    def log_prior(free: Array) -> Array:
        theta, log_slopes = box.constrain(free)
        return prior.log_density(theta, model.init) + log_slopes.sum()

    curvature = jnp.nan_to_num(jax.hessian(log_prior)(centre), posinf=0, neginf=0)
    units = jnp.sqrt(jnp.where(curvature.diagonal() == 0, 1, abs(curvature.diagonal())))
    bends, directions = jnp.linalg.eigh(curvature / jnp.outer(units, units))
    prior_root = jnp.sqrt(abs(bends))[:, None] * directions.T * units
    precision_root = jnp.vstack([sensitivity, prior_root])
    scale, exists = inverse_root(precision_root)
    unscale = (precision_root @ scale).T @ precision_root
    target = StandardPosterior(model, prior, method, box, centre, scale, unscale, careful)
    pull = jnp.nan_to_num(jax.grad(log_prior)(centre) @ scale, posinf=0, neginf=0)  # One Newton step.
    identity, prior_root = jnp.eye(len(centre), dtype=centre.dtype), prior_root @ scale
    return Start(target, pull, identity, prior_root.T @ prior_root, estimate, exists.all(), None)  # type: ignore[arg-type]


def _search(target: StandardPosterior, key: PRNGKeyArray) -> _Search:
    """Each round tries a batch of points: at random until one is feasible, then uphill, and lastly
    around the mode. One loop does all three so that the solver is compiled once."""
    p, dtype = len(target.centre), target.centre.dtype

    # Copies, since JAX remembers an array in the precision of the first trace that uses it.
    lengths, search_radii, start_radii = (
        values.astype(dtype)[:, None] for values in (_STEP_LENGTHS, _SEARCH_RADII, _START_RADII)
    )

    def one_round(now: _Search) -> _Search:
        feasible = now.best.logdensity > -jnp.inf
        noise = jax.random.normal(jax.random.fold_in(key, now.rounds), (len(_STEP_LENGTHS), p), dtype)
        noise = noise @ jnp.linalg.cholesky(now.covariance).T
        uphill = now.covariance @ now.best.logdensity_grad
        moves = jnp.where(feasible, lengths * uphill, search_radii * noise)
        positions = now.best.position + jnp.where(now.at_mode, start_radii * noise, moves)
        values, gradients = lax.map(jax.value_and_grad(target.log_density), positions)
        usable = jnp.isfinite(values) & jnp.isfinite(gradients).all(1)
        tried = Points(positions, jnp.where(usable, values, -jnp.inf), gradients)

        top = jax.tree.map(lambda field: field[tried.logdensity.argmax()], tried)
        better = ~now.at_mode & (top.logdensity > now.best.logdensity)
        best = jax.tree.map(functools.partial(jnp.where, better), top, now.best)
        move, fall = best.position - now.best.position, now.best.logdensity_grad - best.logdensity_grad
        covariance = updated_inverse(now.covariance, move * feasible, fall)
        at_mode = (feasible & (best.logdensity - now.best.logdensity < 1e-4)) | (now.rounds >= _MAX_ROUNDS)
        return _Search(best, covariance, tried, at_mode, now.at_mode, now.rounds + 1)

    nowhere = Points(jnp.zeros(p, dtype), jnp.array(-jnp.inf, dtype), jnp.zeros(p, dtype))
    untried = jax.tree.map(lambda field: jnp.stack([field] * len(_STEP_LENGTHS)), nowhere)
    start = _Search(
        nowhere, jnp.eye(p, dtype=dtype), untried, jnp.array(False), jnp.array(False), jnp.array(0)
    )
    return lax.while_loop(lambda now: ~now.finished, one_round, start)


@functools.partial(jax.jit, static_argnames=["method", "chains", "careful"])
def _find_start(
    model: Model, prior: Prior, method: Method, key: PRNGKeyArray, chains: int, careful: bool
) -> Start:
    start = _first_guess(model, prior, method, careful)
    if not chains:
        return start
    search = _search(start.target, key)
    close = search.tried.logdensity >= search.best.logdensity - _START_WITHIN * len(start.centre)
    chosen = jnp.argsort(~close, stable=True)[jnp.arange(chains) % jnp.maximum(close.sum(), 1)]
    points = jax.tree.map(lambda field: field[chosen], search.tried)
    return start._replace(centre=search.best.position, covariance=search.covariance, chains=points)


def prepared(model: Model, traced: bool) -> Model:
    """Padded unless it is traced, and known to be smooth or not. Under a trace, moments that may jump do."""
    model = with_cells(model) if traced else with_cells(model).padded()
    if model.traits.smooth is not None:
        return model
    return model.knowing(smooth=not may_jump(model) or (not traced and bool(is_smooth(model))))


def find_start(
    model: Model, prior: Prior, method: Method, key: PRNGKeyArray, chains: int, climbs: bool
) -> Start:
    """With `climbs`, gradients lead to the mode, and the chains start around it."""
    traced = is_traced(model, prior, key)
    start = _find_start(model, prior, method, key, chains * climbs, careful=traced)
    if climbs and not traced and (np.asarray(start.chains.logdensity) == NEEDS_CARE).any():
        return _find_start(model, prior, method, key, chains, careful=True)
    return start
