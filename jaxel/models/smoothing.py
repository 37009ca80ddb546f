"""A first estimate and its spread without derivatives, by induced smoothing (Brown and Wang 2005).

The moments are averaged over a normal cloud of parameters, and their slope across it is the Jacobian. The
cloud moves to where they balance and takes the shape of the sandwich covariance. It may only double or halve
in a round, so from a poor start it grows until it meets the data, and then closes in on them.
"""

from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.models.estimate import (
    FirstEstimate,
    count_moments,
    far_ridge,
    inverse_root,
    linearise,
    rooted_rows,
)
from jaxel.models.model import Model
from jaxel.numerics.bisection import bisect
from jaxel.runtime.arrays import in_turn, product, when, while_loop, xp
from jaxel.runtime.compiling import compiled

_WIDTH = 1.5  # Of the cloud, in standard errors.
_MAX_ROUNDS = 250
_CALM_ROUNDS = 5
_RIDGE = 0.1  # Far from the data, step moments are constant. This share of a row keeps them of full rank.
_SECANT_HALVINGS = 24
_ENTRIES_AT_ONCE = 2**16


class _SmoothingCloud(NamedTuple):
    centre: Float[Array, " p"]
    axes: Float[Array, "p p"]
    slopes: Float[Array, "q p"]
    """Of the moments' total, along the axes."""
    collapsed: Bool[Array, ""]
    calm_rounds: Int[Array, ""]
    rounds: Int[Array, ""]


def _offsets(p: int) -> Float[np.ndarray, "points p"]:
    """Normal points, in opposite pairs, whose covariance is exactly the identity."""
    half = np.linalg.qr(np.random.default_rng(0).standard_normal((24 + 8 * p, p)))[0]
    return np.vstack([half, -half]) * len(half) ** 0.5


def _total(model: Model, flat: Float[Array, " p"]) -> Float[Array, " q"]:
    return model.rows(xp.clip(flat, *model.parameters.bounds)).total


@compiled
def _totals(model: Model, points: Float[Array, "points p"]) -> Float[Array, "points q"]:
    entries = model.num_independent_rows * count_moments(model)
    at_once = max(size for size in (1, 4, 16) if size == 1 or size * entries <= _ENTRIES_AT_ONCE)
    return lax.map(lambda flat: _total(model, flat), points, batch_size=at_once)


def _rooted(model: Model, flat: Float[Array, " p"], moving: bool = False) -> Float[Array, "rows q"]:
    problem = model.rows(flat)
    largest, rooted = abs(problem.g).max(0), rooted_rows(problem)
    ridge = xp.where(inverse_root(rooted)[1], 0, xp.where(largest > 0, _RIDGE * largest, 1))
    return xp.vstack(
        [rooted, xp.diag(ridge + (far_ridge(problem) if moving and len(ridge) > len(flat) else 0))]
    )


def _is_resolved(lengths: Float[Array, " p"], flat: Float[Array, " p"]) -> Bool[Array, " p"]:
    info = xp.finfo(flat.dtype)
    return lengths > 64 * info.eps * abs(flat) + info.tiny ** (1 / 6)


def _eigen(matrix: Float[Array, "p p"]) -> tuple[Float[Array, " p"], Float[Array, "p p"]]:
    """NaN unless the matrix is finite, where NumPy would raise an error."""
    finite = xp.isfinite(matrix).all()
    values, vectors = xp.linalg.eigh(xp.where(finite, matrix, 0))
    return xp.where(finite, values, xp.nan), vectors


def _evolve(model: Model, start: _SmoothingCloud, move: bool) -> _SmoothingCloud:
    offsets = _offsets(len(start.centre)).astype(start.centre.dtype)

    def one_round(now: _SmoothingCloud) -> _SmoothingCloud:
        points = now.centre + _WIDTH * product(offsets, now.axes.T)
        totals = _totals(model, points)
        # Where the moments are undefined, they are taken to be as at the centre.
        finite = xp.isfinite(totals).all(1, keepdims=True)
        totals = xp.where(finite, totals, _total(model, now.centre))
        slopes = product(totals.T, offsets) / (_WIDTH * len(offsets))

        whiten = inverse_root(_rooted(model, now.centre, move))[0].T
        sensitivity = product(whiten, slopes)
        squares, directions = _eigen(product(sensitivity.T, sensitivity))
        strengths = xp.sqrt(xp.maximum(squares, 0))
        pull = product(product(product(whiten, totals.mean(0)), sensitivity), directions)
        step = -move * product(directions, pull / (squares + 0.1))
        length = xp.linalg.norm(step)
        moved = xp.clip(
            now.centre + product(now.axes, step) / xp.maximum(length, 1), *model.parameters.bounds
        )
        stretch = xp.clip(strengths**-0.7, 0.5, 2 if not move else xp.where(length > 1, 2, 1.5))
        stretch = xp.maximum(stretch, 1.0 * (length > 1.5))  # A cloud that has far to go must not shrink yet.
        stretch = xp.where(finite.mean() < 0.7, 0.5, stretch)
        axes = product(now.axes, product(directions * stretch, directions.T))

        calm_rounds = now.calm_rounds + ((abs(xp.log(strengths)).max() < 0.25) & (length < 0.25))
        collapsed = ~_is_resolved(xp.linalg.norm(axes, axis=1), moved).all()
        moved = xp.where(xp.isfinite(_total(model, moved)).all(), moved, now.centre)
        return _SmoothingCloud(
            moved,
            xp.where(calm_rounds < _CALM_ROUNDS, axes, now.axes),
            slopes,
            collapsed,
            calm_rounds,
            now.rounds + 1,
        )

    return while_loop(
        lambda now: (now.calm_rounds < _CALM_ROUNDS) & ~now.collapsed & (now.rounds < _MAX_ROUNDS),
        one_round,
        start,
    )


def _secants(model: Model, flat: Float[Array, " p"]) -> tuple[Float[Array, "p p"], Float[Array, "q p"]]:
    """For a cloud that collapses onto a heap of ties: along each parameter, the chord to the next heap.

    It reaches as far each way as it takes for the moments to change by two standard deviations.
    """
    whiten, here, limit = (
        inverse_root(_rooted(model, flat))[0].T,
        _total(model, flat),
        xp.finfo(flat.dtype).maxexp / 5,
    )

    def reach(axis: Array) -> Array:
        def is_short(power: Array) -> Array:
            return xp.linalg.norm(product(whiten, _total(model, flat + 2**power * axis) - here)) < 2

        most = xp.array(limit, flat.dtype)
        power = bisect(is_short, -most, most, _SECANT_HALVINGS).outside
        return xp.clip(flat + xp.where(power < limit, 2**power, 0) * axis, *model.parameters.bounds)

    identity = xp.eye(len(flat), dtype=flat.dtype)
    ends = in_turn(reach, xp.vstack([identity, -identity]))
    totals = in_turn(lambda end: _total(model, end), ends)
    return xp.subtract(*xp.split(ends, 2)).T, xp.subtract(*xp.split(totals, 2)).T


def smoothed_estimate(
    model: Model, start: Float[Array, " p"], axes: Float[Array, "p p"] | None = None, move: bool = True
) -> FirstEstimate:
    """Without `move`, only the spread at `start`. `axes` is a guess at the result's `scale`."""
    plain = xp.diag(xp.where(start == 0, 1, abs(start)) / 16)
    axes = plain if axes is None else xp.where(axes.any(0).all() & xp.isfinite(axes).all(), axes, plain)
    slopes = xp.zeros((count_moments(model), len(start)), start.dtype)
    cloud = _evolve(
        model, _SmoothingCloud(start, axes, slopes, xp.array(False), xp.int32(0), xp.int32(0)), move
    )
    calm = cloud.calm_rounds >= _CALM_ROUNDS
    axes, slopes = when(~calm, lambda: _secants(model, cloud.centre), (cloud.axes, cloud.slopes))

    local = linearise(xp.zeros_like(start), _rooted(model, cloud.centre), slopes).estimate
    scale = product(axes, local.scale)
    # The inverse of `axes`, with each parameter in units of its own spread so that none is lost.
    units = xp.where(axes.any(1), xp.linalg.norm(axes, axis=1), 1)
    root = inverse_root(axes / units[:, None])[0]
    to_axes = product(root, product(axes / units[:, None], root).T) / units
    errors = xp.linalg.norm(scale, axis=1)
    return local._replace(
        params=cloud.centre,
        scale=scale,
        unscale=product(local.unscale, to_axes),
        sensitivity=product(local.sensitivity, to_axes),
        identified=local.identified & _is_resolved(errors, cloud.centre),
        solved=calm | cloud.collapsed | (not move),
    )
