"""Minimising a step function over the free directions, by random search in a shrinking cloud."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxel.runtime.arrays import choose, product, while_loop, xp
from jaxel.runtime.compiling import compiled
from jaxel.search.landscape import Point, Scalar

_POPULATION, _POPULATION_PER_PARAMETER = 16, 8
_NEAREST, _FURTHEST = 0.1, 2  # Of the points, in radii.
_SHRINK_AFTER_SUCCESS, _SHRINK_AFTER_FAILURE = 0.95, 0.6
_LEAST_IMPROVEMENT = 1e3  # In units of rounding.


class _Cloud(NamedTuple):
    best: Point
    radius: Scalar
    rounds: Int[Array, ""]


@compiled
def _normal_draws(index: Int[Array, ""], *, shape: tuple[int, int]) -> Float[Array, "points p"]:
    """In float32, so that the cloud is the same in either precision."""
    return jax.random.normal(jax.random.fold_in(jax.random.key(0), index), shape, np.float32)


def scatter(
    values_at: Callable[[Float[Array, "points p"]], tuple[Any, Any]],
    free: Float[Array, "p p"] | None,
    start: Point,
    enough: Scalar,
    finest: float,
) -> Point:
    """Tries a cloud of points round the best so far, until its radius is `finest` or the value is `enough`.

    Without `free` directions there is only the start to try.
    """
    if free is None:
        (value,), (undecided,) = values_at(start.z[None])
        return start._replace(value=value, settled=value < xp.inf, undecided=start.undecided | undecided)
    p, dtype = len(start.z), start.z.dtype
    size = _POPULATION + _POPULATION_PER_PARAMETER * p
    radii = np.append(0, np.geomspace(_NEAREST, _FURTHEST, size - 1)).astype(dtype)[:, None]

    def try_cloud(now: _Cloud) -> _Cloud:
        best, draws = now.best, _normal_draws(now.rounds, shape=(size, p)).astype(dtype)
        cloud = best.z + now.radius * radii * product(draws, free)
        values, undecided = values_at(cloud)
        better = values.min() < best.value - _LEAST_IMPROVEMENT * xp.finfo(dtype).eps * values.min()
        best = choose(better, best._replace(z=cloud[values.argmin()], value=values.min()), best)
        shrink = xp.where(better, _SHRINK_AFTER_SUCCESS, _SHRINK_AFTER_FAILURE) * free.any()
        best = best._replace(undecided=best.undecided | undecided.any())
        return _Cloud(best, now.radius * shrink, now.rounds + 1)

    state = _Cloud(start, radius=xp.ones((), dtype), rounds=xp.int32(0))
    best = while_loop(lambda now: (now.radius > finest) & (now.best.value > enough), try_cloud, state).best
    return best._replace(settled=best.value < xp.inf)
