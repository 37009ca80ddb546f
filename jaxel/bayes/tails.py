"""Whether a posterior is improper, by its fall far out along each parameter's profile."""

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxel.bayes.batch import log_densities
from jaxel.bayes.density import StandardPosterior
from jaxel.runtime.arrays import product, xp

_LEAST_POWER = 1.05  # A density that falls no faster than 1 / distance has no integral.
_SPAN = 100


def profile_directions(
    target: StandardPosterior, z: Float[Array, " p"], moving: Bool[np.ndarray, " p"]
) -> Float[Array, "p p"]:
    """Row j moves parameter j by a standard error, with the other `moving` ones following it."""
    spread = (moving * xp.exp(target.constrain(z)[1]))[:, None] * target.scale
    covariance = product(spread, spread.T)
    return covariance / xp.sqrt(covariance.diagonal())[:, None]


def _probes(target: StandardPosterior) -> tuple[Float[Array, "4p p"], Float[Array, " 4p"]]:
    """Two distances each way for each parameter, with the others that lack a prior following it."""
    origin = xp.zeros_like(target.centre)
    centre = target.constrain(origin)[0]
    profiles = profile_directions(target, origin, ~target.prior.covered(len(origin)))
    near = float(xp.finfo(centre.dtype).eps) ** -0.25
    distances = near * np.array([1, _SPAN, -1, -_SPAN], centre.dtype)
    z = target.standardise((centre + distances[:, None, None] * profiles).reshape(-1, len(centre)))
    return z, target.constrain(z)[1].sum(1)


def levels_off(target: StandardPosterior, few: bool) -> Bool[Array, " p"]:
    """For each parameter that lacks a proper prior. However low a level is, its integral is infinite."""
    p = len(target.centre)
    if target.prior.covered(p).all():
        return xp.zeros(p, bool)
    z, log_slopes = _probes(target)
    near, far = (log_densities(target, z, few) - log_slopes).reshape(2, 2, p).swapaxes(0, 1)
    return (far > near - _LEAST_POWER * np.log(_SPAN)).any(0)
