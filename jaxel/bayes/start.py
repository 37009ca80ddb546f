"""A first guess at where the posterior is and how wide it is, which gives the samplers their coordinates."""

from typing import NamedTuple

import jax
import numpy as np
from blackjax.mcmc.hmc import HMCState
from jaxtyping import Array, Bool, Float, PyTree

from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.prior import Prior
from jaxel.bayes.ties import with_cells
from jaxel.dual.methods import Method
from jaxel.inference.estimate import is_smooth
from jaxel.models.estimate import FirstEstimate, first_estimate, inverse_root
from jaxel.models.group_means import combination, has_group_means, reparametrised
from jaxel.models.jumps import may_jump
from jaxel.models.likelihood import Likelihood
from jaxel.models.model import Model
from jaxel.models.smoothing import smoothed_estimate
from jaxel.numerics.bounds import Box, ShearedBox, WholeSpace
from jaxel.runtime.arrays import is_on_host, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.execute import Effort, run_one


class Start(NamedTuple):
    target: StandardPosterior
    centre: Float[Array, " p"]
    covariance: Float[Array, "p p"]
    """With `centre`, a guess at the posterior of z."""
    prior_precision: Float[Array, "p p"]
    """Of z, at the first estimate."""
    estimate: FirstEstimate
    identified: Bool[Array, ""]
    chains: HMCState | None = None
    """Where each starts. If no feasible point was found, their log densities are -inf."""
    flags: Float[Array, "chains n"] | None = None


def _box_around(bounds: Float[Array, "2 p"], theta: Float[Array, " p"], sensitivity: Array) -> Box:
    """Anchored at least half a standard error inside the bounds."""
    if is_on_host() and ((bounds[0] == -np.inf) & (bounds[1] == np.inf)).all():
        return WholeSpace(bounds[0], bounds[1], theta)
    errors = xp.linalg.norm(inverse_root(sensitivity)[0], axis=1)
    return Box.around(bounds, theta, xp.where(errors > 0, errors / 2, 1))


@compiled
def _box_of_means(model: Model, bounds: Array, estimate: FirstEstimate) -> tuple[Box, Array, Array]:
    """The density need not fall to 0 where a group's mean leaves the support, so that wall is mapped away."""
    identity = xp.eye(len(model.names), dtype=estimate.params.dtype)
    shear, of_means = combination(model, dtype=identity.dtype), reparametrised(model, identity.dtype)
    sheared = (shear != identity).any(1) & (bounds == model.parameters.bounds).all(
        0
    )  # Unless the prior has walls.
    shear = xp.where(sheared[:, None], shear, identity)
    unshear, sensitivity = xp.linalg.inv(shear), estimate.sensitivity @ shear
    box = _box_around(
        xp.where(sheared, of_means.parameters.bounds, bounds), unshear @ estimate.params, sensitivity
    )
    sheared_box = ShearedBox(box.lower, box.upper, box.anchor, shear, unshear)
    return sheared_box, box.unconstrain(box.anchor), sensitivity


def _box_for(model: Model, bounds: Float[Array, "2 p"], estimate: FirstEstimate) -> tuple[Box, Array, Array]:
    """The box, the free point at its anchor, and the moments' sensitivity to the free coordinates there."""
    if has_group_means(model):
        return _box_of_means(model, bounds, estimate)
    box = _box_around(bounds, estimate.params, estimate.sensitivity)
    return box, box.unconstrain(box.anchor), estimate.sensitivity


@compiled
def _estimate_of_steps(model: Model, bounds: Float[Array, "2 p"]) -> FirstEstimate:
    confined = model.replace(parameters=model.parameters.within(bounds))
    return smoothed_estimate(confined, confined.parameters.start, move=not model.traits.init_is_estimate)


@compiled
def _prior_derivatives(prior: Prior, like: PyTree, box: Box, free: Float[Array, " p"]) -> tuple[Array, Array]:
    """The gradient and Hessian of its log density in the free coordinates, or 0 where they do not exist."""

    def log_prior(free: Array) -> Array:
        theta, log_slopes = box.constrain(free)
        return prior.log_density(theta, like) + log_slopes.sum()

    gradient, hessian = jax.grad(log_prior)(free), jax.hessian(log_prior)(free)
    return xp.nan_to_num(gradient, posinf=0, neginf=0), xp.nan_to_num(hessian, posinf=0, neginf=0)


def find_start(likelihood: Likelihood, prior: Prior, method: Method) -> Start:
    """Scales by the sandwich covariance and the prior's curvature, and says whether they pin θ down."""
    model = likelihood.equations
    bounds = prior.narrowed(model.parameters.bounds)
    estimate = first_estimate(model) if model.traits.smooth else _estimate_of_steps(model, bounds)
    box, centre, sensitivity = _box_for(model, bounds, estimate)
    gradient, curvature = _prior_derivatives(prior, model.init, box, centre)
    units = xp.sqrt(xp.where(curvature.diagonal() == 0, 1, abs(curvature.diagonal())))
    bends, directions = xp.linalg.eigh(xp.nan_to_num(curvature / xp.outer(units, units)))
    prior_root = xp.sqrt(abs(bends))[:, None] * directions.T * units
    precision_root = xp.vstack([sensitivity, prior_root])
    scale, exists = inverse_root(precision_root)
    unscale = (precision_root @ scale).T @ precision_root
    effort = Effort.PLAIN if is_on_host() else Effort.FULL
    target = StandardPosterior(likelihood, prior, method, box, centre, scale, unscale, effort)
    newton_step = xp.nan_to_num(gradient @ scale, posinf=0, neginf=0)
    identity, prior_root = xp.eye(len(centre), dtype=centre.dtype), prior_root @ scale
    return Start(target, newton_step, identity, prior_root.T @ prior_root, estimate, exists.all())


def prepared(likelihood: Likelihood, traced: bool) -> Likelihood:
    """Padded unless it is traced, and known to be smooth or not. Under a trace, moments that may jump do."""
    likelihood = with_cells(likelihood) if traced else with_cells(likelihood).padded()
    if (model := likelihood.equations).traits.smooth is not None:
        return likelihood
    return likelihood.knowing(
        smooth=not may_jump(model) or (not traced and bool(run_one(is_smooth, (model,))))
    )
