"""Checking a sampler's draws for mass that they missed, and drawing again with it.

Scouts look far from the draws. If they find mass, or if the draws mixed badly, a mixture is fitted to all the
mass that is known, and independence chains that propose from it give the new draws.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxel.bayes import evidence, importance
from jaxel.bayes.draws import Draws
from jaxel.bayes.host import Key, split
from jaxel.bayes.mixture import MixtureProposal, adapt_and_draw, mixture_of
from jaxel.bayes.scouts import Scouts, compiler_of_scouts, send_scouts
from jaxel.bayes.start import Start
from jaxel.dual.methods import Augmentation
from jaxel.runtime.arrays import choose, is_on_host, xp
from jaxel.runtime.batches import if_needed
from jaxel.runtime.compiling import compiled
from jaxel.runtime.status import Status

_FIRST_STARTS, _THOROUGH_STARTS = 32, 400
_TRACED_STARTS = 128  # A trace would compile a second search whether or not it ran, so it has only one.
_KNOWN_DRAWS = 8
_FAR = 6  # In standard deviations, for one parameter.
_BEYOND_THE_DRAWS = 1.25  # Times the distance of the farthest.
# As shares of the mass near the best draw. A far region that the chains did enter may have the wrong share.
_UNVISITED_MASS, _VISITED_MASS = 5e-4, 1e-2
_APPROXIMATION_ERROR = 3  # In a scout's log density.
_POOR_ESS, _GOOD_ESS = 0.1, 0.25  # As shares of the number of draws.
_THINNING, _MOST_THINNING = 4, 32
_EFFECTIVE_POINTS_A_DRAW = 1.5


class Redrawn(NamedTuple):
    """The two estimates of the evidence come from the mixture, and hold only if it `happened`."""

    happened: Bool[Array, ""]
    by_importance: evidence.Evidence
    by_chib_jeliazkov: evidence.Evidence


def _is_far(scouts: Scouts, z: Float[Any, "points p"]) -> Bool[Any, " points"]:
    return scouts.distances(0, z) ** 2 > _FAR**2 + z.shape[1]


def _shows_missed_mass(scouts: Scouts, z: Float[Any, "draws p"], slack: float = 0) -> Bool[Any, ""]:
    far = _is_far(scouts, scouts.z)
    unvisited = scouts.distances(0, scouts.z) > _BEYOND_THE_DRAWS * scouts.distances(0, z).max()
    least = xp.log(xp.where(unvisited, _UNVISITED_MASS, _VISITED_MASS))
    return (far & (scouts.log_mass + slack > xp.where(far, -np.inf, scouts.log_mass).max() + least)).any()


def compiler_of_first_look(start: Start) -> Callable[[], bool]:
    return compiler_of_scouts(start, start.centre[None], _FIRST_STARTS)


def _first_look(start: Start, z: Float[Any, "draws p"], best: Float[Any, "1 p"]) -> bool:
    """Whether a few scouts show missed mass. If their approximation is clear, the solver is not compiled."""
    scouts = send_scouts(start, best, _FIRST_STARTS)
    doubtful = (
        _shows_missed_mass(scouts, z, _APPROXIMATION_ERROR)
        or (scouts.at_mode & _is_far(scouts, scouts.z)).any()
        or isinstance(start.target.method, Augmentation)  # Added rows defeat the approximation.
    )
    return doubtful and _shows_missed_mass(scouts.solved(start.target, few=start.chains is not None), z)


@compiled
def _best(
    start: Start,
    scouts: Scouts,
    old: Draws,
    new: Draws,
    mixture: MixtureProposal,
    points: importance.Weighted,
) -> tuple[Draws, Redrawn]:
    """The new draws, if they mix well or better, or if they confirm the mass that the old ones missed."""
    old_z, new_z = (draws.z.reshape(len(old.log_density.ravel()), -1) for draws in (old, new))
    missed = jax.nn.softmax(points.log_weights) @ _is_far(scouts, points.z) - _is_far(scouts, old_z).mean()
    mixes = new.ess.min() > jnp.minimum(old.ess.min(), _GOOD_ESS * len(old_z))
    happened, values = mixes | (missed > _VISITED_MASS), new.log_density.ravel()
    ratios = values - mixture.log_density(new_z, importance.CHAIN_DF)
    return choose(happened, new, old), Redrawn(
        happened,
        evidence.of_weights(start.target, points),
        evidence.of_ratios(start.target, ratios, values.argmax(), points.log_weights, new.ess.min()),
    )


def _redrawn(start: Start, old: Draws, scouts: Scouts, key: Key) -> tuple[Draws, Redrawn]:
    target, keys, total = start.target, split(key, 3), old.log_density.size
    thinning = _THINNING
    mixture, points = adapt_and_draw(target, mixture_of(scouts), keys[0], total * thinning)
    # If the mixture fits badly, it adapts further and more proposals go to a draw. A trace cannot decide so.
    if is_on_host():
        enough = (
            float(importance.weight_diagnostics(points.log_weights)[0]) / total / _EFFECTIVE_POINTS_A_DRAW
        )
        if 0 < enough < 1:
            thinning = min(_MOST_THINNING, math.ceil(thinning / enough))
            mixture, points = adapt_and_draw(target, mixture, keys[1], total * thinning)
    run = importance.accepted(
        points, mixture, points.z, points.log_density, keys[2], chains=len(old.z), thinning=thinning
    )
    new = Draws.of(target, run.z, run.log_density)
    if old.acceptance is not None:
        new = new._replace(acceptance=run.acceptance)
    else:
        size, pareto_k = importance.weight_diagnostics(points.log_weights)
        new = new._replace(rhat=old.rhat, ess=xp.minimum(new.ess, size), pareto_k=pareto_k)
    return _best(start, scouts, old, new, mixture, points)


def recovered(start: Start, draws: Draws, status: Any, key: Key) -> tuple[Draws, Redrawn]:
    """The same draws, unless there is evidence that they missed some of the posterior."""
    z = draws.z.reshape(draws.log_density.size, -1)
    known = z[xp.append(draws.log_density.argmax(), np.linspace(0, len(z) - 1, _KNOWN_DRAWS, dtype=int))]

    def search(count: int) -> Scouts:
        return send_scouts(start, known, count).solved(start.target)

    scouts = None if is_on_host() else search(_TRACED_STARTS)
    missed = _first_look(start, z, known[:1]) if scouts is None else _shows_missed_mass(scouts, z)
    unknown = evidence.Evidence(*np.full(2, np.nan, z.dtype))
    return if_needed(
        (status == Status.CONVERGED) & (missed | (draws.ess.min() < _POOR_ESS * len(z))),
        lambda key: _redrawn(start, draws, scouts or search(_THOROUGH_STARTS), key),
        key,
        (draws, Redrawn(np.False_, unknown, unknown)),  # type: ignore[arg-type]
    )
