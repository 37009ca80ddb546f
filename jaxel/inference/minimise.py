"""Minimising the statistic over the free directions of a chart, with derivatives or without."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.runtime.arrays import choose, product

Statistic = Callable[
    [Float[Array, " p"]], tuple[Float[Array, ""], tuple[Float[Array, " q"], Bool[Array, ""]]]
]
"""Gives the value, which is inf wherever there is none, then λ and whether the solver left it undecided."""

_HOMING = 0.35  # A search is given up once its next step would cover all but this share of the way home.
_HIGH = 25  # And it is high enough up the side of that valley.
_STALLS = 4
_POPULATION = 16  # And 8 more for each parameter.
_SHRINK = 0.6


class Point(NamedTuple):
    z: Float[Array, " p"]
    value: Float[Array, ""]
    gradient: Float[Array, " p"]
    inverse: Float[Array, "p p"]
    """Of the Hessian, on the free directions."""
    step: Float[Array, " p"]
    """The quasi-Newton step from here."""
    multiplier: Float[Array, " q"]
    settled: Bool[Array, ""]
    homing: Bool[Array, ""]
    """Whether the search was given up, because it was heading for a known optimum."""
    doubt: Bool[Array, ""]
    """Whether the solver left any point on the way undecided."""

    @classmethod
    def untried(cls, z: Float[Array, " p"], inverse: Float[Array, "p p"], q: int) -> "Point":
        no = jnp.array(False)
        return cls(
            z,
            jnp.array(jnp.inf, z.dtype),
            jnp.zeros_like(z),
            inverse,
            jnp.zeros_like(z),
            jnp.zeros(q, z.dtype),
            no,
            no,
            no,
        )

    @property
    def gain(self) -> Float[Array, ""]:
        """How much lower the value would be after `step`."""
        return -product(self.step, self.gradient) / 2


class _Descent(NamedTuple):
    best: Point
    length: Float[Array, ""]
    stalls: Int[Array, ""]
    steps: Int[Array, ""]
    finished: Bool[Array, ""]


def _updated(best: Point, move: Array, rise: Array, length: Array) -> Float[Array, "p p"]:
    """BFGS. Where the statistic curves downwards, the next step along `move` is four times as long."""
    curvature, image = product(move, rise), product(best.inverse, rise)
    square, cross = jnp.outer(move, move), jnp.outer(move, image)
    convex = ((1 + product(rise, image) / curvature) * square - cross - cross.T) / curvature
    updated = best.inverse + jnp.where(curvature > 0, convex, 3 * square / (2 * length**2 * best.gain))
    return jnp.where(jnp.isfinite(updated).all(), updated, best.inverse)


def descend(
    statistic: Statistic,
    start: Point,
    free: Float[Array, "p p"],
    tolerance: Callable[[Array], Array],
    resolution: Float[Array, ""],
    home: Point,
    max_steps: int,
) -> Point:
    """Quasi-Newton steps until less than `tolerance(value)` is left to gain, or they lead back to `home`.

    Each turn of the loop tries one point, so the solver is compiled once and a batch stays in step.
    """

    def try_point(now: _Descent) -> _Descent:
        best, first = now.best, now.steps == 0
        move = now.length * best.step
        # Projected afresh, because a steep slope across the plane leaks into each step by rounding.
        z = start.z + product(free, best.z - start.z + move)
        (value, (multiplier, doubt)), gradient = jax.value_and_grad(statistic, has_aux=True)(z)
        value = jnp.where(jnp.isfinite(gradient).all(), value, jnp.inf)
        noise = resolution * (1 + value + jnp.linalg.norm(gradient) * (1 + jnp.linalg.norm(best.z)))
        expected = 2 * now.length * best.gain
        accepted = (value < jnp.inf) & (value <= best.value - 1e-4 * expected + noise)
        # Changes below the noise say nothing about the curvature.
        informative = ~first & (jnp.linalg.norm(move) > 10 * resolution * (1 + jnp.linalg.norm(best.z)))
        inverse = jnp.where(
            informative,
            _updated(best, move, product(free, gradient - best.gradient), now.length),
            best.inverse,
        )
        # Near the hull's edge `inverse` is as small as its own rounding, which must not lead off the plane.
        step = -product(free, product(inverse, product(free, gradient)))
        new = choose(
            accepted,
            Point(z, value, gradient, inverse, step, multiplier, best.settled, best.homing, doubt),
            best,
        )

        bottom = jnp.where(value < jnp.inf, expected / (2 * (value - best.value + expected)), 0.25)
        length = now.length * jnp.where(accepted, jnp.minimum(8, 1 / now.length), jnp.clip(bottom, 0.1, 0.5))
        stalled = (value < jnp.inf) & (expected <= noise) & ~first
        stalls = jnp.where(stalled, now.stalls + 1, 0)
        flat = (stalls >= _STALLS) & (new.gain <= 1e-6 * (1 + new.value) + 100 * noise)
        settled = (new.value < jnp.inf) & ((abs(new.gain) <= tolerance(new.value)) | flat)
        away = jnp.linalg.norm(new.z - home.z)
        homing = jnp.linalg.norm(new.z + new.step - home.z) < _HOMING * jnp.maximum(away, 1)
        homing &= new.value - home.value > jnp.minimum(away**2 / 2, _HIGH)
        finished = settled | homing | (new.value == jnp.inf) | (stalls >= _STALLS) | (now.steps >= max_steps)
        return _Descent(
            new._replace(settled=settled, homing=homing, doubt=best.doubt | doubt),
            length,
            stalls,
            now.steps + 1,
            finished,
        )

    state = _Descent(start, jnp.ones_like(start.value), jnp.int32(0), jnp.int32(0), jnp.array(False))
    return lax.while_loop(lambda now: ~now.finished, try_point, state).best


def scatter(
    statistic: Statistic,
    start: Point,
    free: Float[Array, "p p"] | None,
    enough: Float[Array, ""],
    finest: float,
) -> Point:
    """For step functions: tries a cloud of points round the best so far, which shrinks when none is better.

    It stops when the cloud's radius is below `finest` standard errors, or the value is below `enough`.
    Without `free` directions there is only the start to try.
    """
    if free is None:
        value, (_, doubt) = statistic(start.z)
        return start._replace(value=value, settled=value < jnp.inf, doubt=start.doubt | doubt)
    p, dtype = len(start.z), start.z.dtype
    size = _POPULATION + 8 * p
    radii = jnp.append(0, jnp.geomspace(0.1, 2, size - 1)).astype(dtype)[:, None]

    def try_cloud(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        best, radius, rounds = state
        # Drawn in float32, so that the cloud is the same in either precision.
        noise = jax.random.normal(
            jax.random.fold_in(jax.random.key(0), rounds), (size, p), jnp.float32
        ).astype(dtype)
        cloud = best.z + radius * radii * product(noise, free)
        values, (_, doubts) = jax.vmap(statistic)(cloud)
        better = values.min() < best.value - 1e3 * jnp.finfo(dtype).eps * values.min()
        best = choose(better, best._replace(z=cloud[values.argmin()], value=values.min()), best)
        radius *= jnp.where(better, 0.95, _SHRINK) * free.any()
        return best._replace(doubt=best.doubt | doubts.any()), radius, rounds + 1

    state = start, jnp.ones((), dtype), jnp.int32(0)
    best, _, _ = lax.while_loop(
        lambda state: (state[1] > finest) & (state[0].value > enough), try_cloud, state
    )
    return best._replace(settled=best.value < jnp.inf)
