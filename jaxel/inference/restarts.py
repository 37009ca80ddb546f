"""A profile can have several local minima: when to look for a lower one, and where from.

They differ in which rows carry the weight. So there is a risk if a modest move of the free parameters can
take some row's λ'g to -1, where its weight has no limit, and the moves to try are those that change it most.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.inference.chart import Chart
from jaxel.inference.objective import Objective
from jaxel.inference.path import Path, Trail
from jaxel.runtime.arrays import choose, product
from jaxel.runtime.status import Status

_LENGTHS = np.array([1.5, -1.5, 4, -4, 0.7, -0.7, 2.5, -2.5, 7, -7, 1, -1])  # Times the distance from θ̂.
_ROWS = len(_LENGTHS) // 2
_DRIFT = 0.75
_RUNAWAY = 1000  # Times the distance from θ̂.

NUM_RESTARTS = len(_LENGTHS)


class Survey(NamedTuple):
    risky: Bool[Array, ""]
    directions: Float[Array, "rows p"]


def survey(objective: Objective, chart: Chart, trail: Trail) -> Survey:
    point, model = trail.point, objective.model
    distance = jnp.maximum(abs(trail.distance), 2)
    index, slopes = model.row_slopes(model.confine(chart.linear_theta(point.z))[0], point.multiplier)
    slopes = product(slopes, product(chart.scale, chart.free))
    lengths = jnp.sqrt(product(slopes**2, jnp.ones_like(point.z)))  # XLA sums short rows slowly.
    reach = jnp.maximum(-index, 0) + distance * lengths
    # Moments that are far from linear in θ can have other minima too. They show in a profile that bends.
    bends = jnp.linalg.norm(product(chart.free, point.z)) > _DRIFT * distance

    def take_largest(scores: Array, _: None) -> tuple[Array, Array]:
        return scores.at[scores.argmax()].set(-1), scores.argmax()

    def directions() -> Array:
        rows = lax.scan(take_largest, jnp.nan_to_num(reach), length=_ROWS)[1]
        return jnp.nan_to_num(slopes[rows] / lengths[rows, None])

    risky = ~(reach.max() < 1) | bends | (trail.status != Status.CONVERGED)
    return Survey(risky, lax.cond(risky, directions, lambda: jnp.zeros((_ROWS, len(point.z)), slopes.dtype)))


def restart(
    objective: Objective,
    chart: Chart,
    best: Trail,
    found: Survey,
    through: Float[Array, " p"],
    index: Int[Array, ""],
) -> Path:
    """The path that minimises from another start, over the plane that holds `through`."""
    distance = jnp.maximum(jnp.linalg.norm(through), 1)
    length = jnp.asarray(_LENGTHS.astype(through.dtype))[index] * distance
    converged = best.status == Status.CONVERGED
    # Round a search that ran off to infinity, as weak instruments allow, every start would be the same.
    is_centre = converged & (jnp.linalg.norm(best.point.z) < _RUNAWAY * distance)
    aside = jnp.where(is_centre, best.point.z, 0) + length * found.directions[index // 2]
    origin = through + product(chart.free, aside)
    home = choose(converged, best.point, best.point._replace(value=jnp.full_like(length, jnp.inf)))
    path = Path.settling(objective, chart, origin, home, jnp.array(True))
    # The statistic rises as the shift is withdrawn, so a path that passes the best value can be given up.
    return path._replace(critical=home.value - objective.estimate.minimum)
