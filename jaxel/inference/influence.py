"""Each unit's effect on the estimate, and the leverage that hides part of its error.

A unit is a row or a cluster. With moments g, Jacobian G and the response R that turns a change in the
moments into one in θ, it moves the estimate by R g. Its leverage is the matrix L = R G, and these sum to the
identity. The estimate leans towards each unit, so its effect is restored by (I - L)^(-1/2). For least squares
that is the HC2 or CR2 correction.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxel.models.estimate import Linearisation, inverse_root, jacobian, linearise, rooted_rows
from jaxel.models.model import Model
from jaxel.runtime.arrays import product, xp
from jaxel.runtime.compiling import compiled

Vectors = Float[Array, "units p"]

_MOST_SHARE = 0.9  # Of the moments' spread, that one unit's correction allows for.


def quotient(top: ArrayLike, bottom: Array, otherwise: float = 0.0) -> Array:
    """Where `bottom` is not positive, `otherwise`, with a derivative of 0."""
    return xp.where(bottom > 0, top / xp.where(bottom > 0, bottom, 1), otherwise)


def generic_vector(size: int, dtype: np.dtype, seed: int = 0) -> Float[np.ndarray, " size"]:
    """One that lies in no subspace that a model singles out."""
    return np.random.default_rng(seed).uniform(0.5, 1.5, size).astype(dtype)


class Pooled(NamedTuple):
    """The errors of all the rows together, for a model whose rows each have one error."""

    variance: Float[Array, ""]
    kurtosis: Float[Array, ""]


@dataclasses.dataclass(frozen=True)
class Influence:
    """Vectors are in working coordinates z, with θ = θ̂ + `scale @ z`. In them the estimate would have a
    round distribution if all errors were alike, and each unit's leverage is nearly symmetric."""

    scale: Float[Array, "p p"]
    response: Float[Array, "p q"]
    counts: Float[Array, " units"]
    effects: Vectors
    restored: Vectors
    """The effects, corrected for leverage."""
    leverage: Float[Array, " units"]
    """The largest eigenvalue of each unit's L."""
    loadings: Callable[[Float[Array, " p"]], Vectors]
    """c'L for each unit: how far a contrast c rests on it."""
    efficient: Linearisation | None = None
    """With more moments than parameters, the weighting that the estimate has."""
    pooled: Pooled | None = None


@compiled
def _row_changes(model: Model, flat: Float[Array, " p"], moves: Float[Array, "n p"]) -> Float[Array, "n q"]:
    """G times a move of θ, which may differ from row to row."""

    def change(move: Array, row: PyTree) -> Array:
        return jax.jvp(lambda flat: model.moments_of(flat, row), (flat,), (move,))[1]

    return jax.vmap(change)(moves, model.data)


@compiled
def _working_rows(
    model: Model, flat: Float[Array, " p"]
) -> tuple[Float[Array, "n errors q"], Float[Array, " n"]]:
    assert model.traits.working_model is not None
    return jax.vmap(model.traits.working_model, (None, 0))(flat, model.data)


def _by_row(model: Model, vectors: Vectors) -> Float[Array, "n p"]:
    return vectors[model.sampling.cluster] if model.sampling.clustered else vectors


def unit_changes(model: Model, flat: Float[Array, " p"], moves: Vectors) -> Float[Array, "units q"]:
    return model.sampling.gathered(_row_changes(model, flat, _by_row(model, moves))).g


def _regressors_if_scores(
    model: Model, flat: Float[Array, " p"], errors: Float[Array, " p"]
) -> tuple[Float[Array, "n p"], Array]:
    """Rows s with G = ±s s', and whether there are such, as there are for any regression's scores."""
    weights = model.row_weights(flat.dtype)
    first, second = (errors * generic_vector(len(flat), flat.dtype, seed) for seed in (0, 1))
    along, across = (
        _row_changes(model, flat, xp.broadcast_to(move, (len(weights), len(flat))))
        * xp.sign(weights)[:, None]
        for move in (first, second)
    )
    square, mixed = product(along, first), product(along, second)
    misfit = abs(across * square[:, None] - along * mixed[:, None]) + abs(
        along * (product(across, first) - mixed)[:, None]
    )
    tolerance = xp.finfo(flat.dtype).eps ** 0.5 * abs(along * mixed[:, None]).sum(0)
    found = (misfit.sum(0) < tolerance).all() & ((square <= 0).all() | (square >= 0).all())
    return along * xp.sqrt(quotient(weights, abs(square), 1) + (weights == 0))[:, None], found


def _pool(model: Model, flat: Array, g: Array, instruments: Array, variances: Array, whiten: Array) -> Pooled:
    """Of each row's first error. `g` is its errors times their instruments and its sampling weight."""
    counts, weights = model.rows(flat).row_counts, model.sampling.sampling_weights
    first = product(instruments[:, 0], whiten.T) * (1 if weights is None else weights[:, None])
    lengths = (first**2).sum(1)
    squares, counts = quotient((product(g, whiten.T) * first).sum(1), lengths) ** 2, counts * (lengths > 0)
    variance = quotient(product(counts, squares), product(counts, variances))
    fourth = quotient(product(counts, squares**2), product(counts, variances**2))
    return Pooled(variance, quotient(fourth, variance**2))


def _leverage_in_weighting(g: Float[Array, "units q"], efficient: Linearisation) -> Float[Array, " units"]:
    """Estimating the moments' weights is a regression on the extra ones, in which units have leverage too."""
    whitened = product(g, efficient.whiten.T)
    identifying = product(whitened, product(efficient.estimate.sensitivity, efficient.estimate.scale))
    return xp.minimum((whitened**2).sum(1) - (identifying**2).sum(1), _MOST_SHARE)


def influence_of(model: Model, flat: Float[Array, " p"], errors: Float[Array, " p"]) -> Influence:
    """For smooth moments at their estimate. `errors` gives the units of the parameters."""
    problem, slopes, pooled = model.rows(flat), jacobian(model, flat), None
    (q, p), rooted = slopes.shape, rooted_rows(problem)
    weights = model.row_weights(flat.dtype)
    if model.traits.working_model:
        instruments, variances = _working_rows(model, flat)
        rows = instruments * xp.sqrt(variances)[:, None, None]
        working = linearise(flat, (rows * xp.sqrt(weights)[:, None, None]).reshape(-1, q), slopes)
    elif q == p > 1:
        scores, found = _regressors_if_scores(model, flat, errors)
        padded = xp.pad(rooted, ((0, len(scores) - len(rooted)), (0, 0)))
        working = linearise(flat, xp.where(found, scores, padded), slopes)
    else:
        working = linearise(flat, rooted, slopes)
    efficient = linearise(flat, rooted, slopes) if q > p and model.traits.working_model else working
    scale, unscale = working.estimate.scale, working.estimate.unscale
    response = product(unscale, efficient.response)

    if model.traits.working_model:
        design = product(rows, product(unscale, working.response).T)

        def levered(vectors: Vectors) -> Vectors:
            fitted = (design * _by_row(model, vectors)[:, None]).sum(2, keepdims=True)
            return model.sampling.gathered((design * fitted).sum(1)).g

        def loadings(contrast: Array) -> Vectors:
            return model.sampling.gathered((design * product(design, contrast)[..., None]).sum(1)).g

        if not model.sampling.clustered:
            pooled = _pool(model, flat, problem.g, instruments, variances, working.whiten)
    else:

        def levered(vectors: Vectors) -> Vectors:
            return product(unit_changes(model, flat, product(vectors, scale.T)), response.T)

        def loadings(contrast: Array) -> Vectors:
            return product(model.row_slopes(flat, product(contrast, response))[1], scale)

    # Two steps of the power method. They are exact for a row with one error, whose L has rank one.
    effects = product(problem.g, response.T)
    once = levered(effects)
    leverage = quotient((once * levered(once)).sum(1), (once**2).sum(1))
    root = xp.sqrt(xp.maximum(abs(1 - leverage), xp.finfo(flat.dtype).eps ** 0.75))
    restored = effects + once / (root * (1 + root))[:, None]
    if q > p:
        restored = restored / xp.sqrt(1 - _leverage_in_weighting(problem.g, efficient))[:, None]
    return Influence(
        scale=scale,
        response=response,
        counts=problem.row_counts,
        effects=effects,
        restored=restored,
        leverage=leverage,
        loadings=loadings,
        efficient=efficient if q > p else None,
        pooled=pooled,
    )


def influence_of_steps(model: Model, flat: Float[Array, " p"], scale: Float[Array, "p p"]) -> Influence:
    """Steps have no Jacobian, and a fit hides none of their spread. Each unit's share of it says only how
    many units a contrast rests on."""
    problem = model.rows(flat)
    whiten = inverse_root(rooted_rows(problem))[0].T
    whitened = product(problem.g, whiten.T)
    effects, leverage = whitened[:, : len(flat)], xp.minimum((whitened**2).sum(1), _MOST_SHARE)

    def loadings(contrast: Array) -> Vectors:
        return effects * product(effects, contrast)[:, None]

    return Influence(
        scale=scale,
        response=whiten[: len(flat)],
        counts=problem.row_counts,
        effects=effects,
        restored=effects,
        leverage=leverage,
        loadings=loadings,
    )
