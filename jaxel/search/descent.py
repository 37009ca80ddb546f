"""Minimising a smooth function over the free directions, by BFGS with a backtracking line search."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from jaxel.numerics.backtracking import contraction, meets_armijo
from jaxel.numerics.bfgs import updated_inverse
from jaxel.runtime.arrays import choose, product, while_loop, xp
from jaxel.search.landscape import Flag, Landscape, Place, Point, Probe, Scalar

_REGROWTH = 8  # After an accepted step, up to a full one.
_STRETCH_IF_CONCAVE = 4
_LEAST_INFORMATIVE_MOVE = 10  # In units of rounding. Shorter ones say nothing about the curvature.
_MOST_STALLS = 4  # Steps in a row whose predicted fall is below the rounding error.
_FLAT_GAIN, _FLAT_NOISE = 1e-6, 100  # After those, a minimum is accepted if it has this little left to gain.
_HOMING_SHARE = 0.35  # A search is given up once its next step would cover all but this of the way home,
_HOMING_HEIGHT = 25  # if it is also high enough up the side of that valley.


class _Descent(NamedTuple):
    best: Point
    length: Scalar
    """The share of `best.step` to try next."""
    stalls: Int[Array, ""]
    steps: Int[Array, ""]
    finished: Flag


def _updated(best: Point, move: Place, rise: Place, length: Scalar) -> Float[Array, "p p"]:
    """The BFGS update. Where the function curves downwards, the next step along `move` is stretched."""
    stretch = (_STRETCH_IF_CONCAVE - 1) * xp.outer(move, move) / (2 * length**2 * best.gain)
    return updated_inverse(best.inverse_hessian, move, rise, if_concave=stretch)


def _is_homing(point: Point, home: Point) -> Flag:
    away = xp.linalg.norm(point.z - home.z)
    heading_there = xp.linalg.norm(point.z + point.step - home.z) < _HOMING_SHARE * xp.maximum(away, 1)
    return heading_there & (point.value - home.value > xp.minimum(away**2 / 2, _HOMING_HEIGHT))


def descend(
    probe: Callable[[Place, Point], Probe],
    landscape: Landscape,
    start: Point,
    tolerance: Callable[[Scalar], Scalar],
    home: Point,
    max_steps: int,
) -> Point:
    """Steps until less than `tolerance(value)` is left to gain, or until they lead back to `home`.

    Each turn of the loop tries one point, so the function is compiled once and a batch stays in step.
    """
    free, resolution = landscape.free, landscape.resolution

    def try_point(now: _Descent) -> _Descent:
        best, first = now.best, now.steps == 0
        move = now.length * best.step
        # Projected afresh, because a steep slope across the plane leaks into each step by rounding.
        z = start.z + product(free, best.z - start.z + move)
        value, gradient, multiplier, undecided = probe(z, best)
        value = xp.where(xp.isfinite(gradient).all(), value, xp.inf)
        feasible, size = value < xp.inf, 1 + xp.linalg.norm(best.z)
        noise = resolution * (1 + value + xp.linalg.norm(gradient) * size)
        predicted = 2 * now.length * best.gain
        armijo = meets_armijo(best.value, value, predicted, noise)

        informative = ~first & (xp.linalg.norm(move) > _LEAST_INFORMATIVE_MOVE * resolution * size)
        updated = _updated(best, move, product(free, gradient - best.gradient), now.length)
        inverse = xp.where(informative, updated, best.inverse_hessian)
        # Near a wall `inverse` is as small as its own rounding, which must not lead off the plane.
        step = -product(free, product(inverse, product(free, gradient)))
        moved = best._replace(
            z=z, value=value, gradient=gradient, inverse_hessian=inverse, step=step, multiplier=multiplier
        )
        new = choose(armijo, moved, best)

        stalls = xp.where(feasible & (predicted <= noise) & ~first, now.stalls + 1, 0)
        stalled = stalls >= _MOST_STALLS
        flat = stalled & (new.gain <= _FLAT_GAIN * (1 + new.value) + _FLAT_NOISE * noise)
        settled = (new.value < xp.inf) & ((abs(new.gain) <= tolerance(new.value)) | flat)
        homing = _is_homing(new, home)
        return _Descent(
            best=new._replace(settled=settled, homing=homing, undecided=best.undecided | undecided),
            length=now.length
            * xp.where(
                armijo, xp.minimum(_REGROWTH, 1 / now.length), contraction(best.value, value, predicted)
            ),
            stalls=stalls,
            steps=now.steps + 1,
            finished=settled | homing | (new.value == xp.inf) | stalled | (now.steps >= max_steps),
        )

    none = xp.int32(0)
    state = _Descent(
        start, length=xp.ones_like(start.value), stalls=none, steps=none, finished=xp.array(False)
    )
    return while_loop(lambda now: ~now.finished, try_point, state).best
