"""How far the data can be trusted about a contrast: its corrected variance, and that variance's precision."""

import functools
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from jaxel.dual.basis import orthogonalise, rank_tolerance
from jaxel.inference.influence import (
    Influence,
    generic_vector,
    influence_of,
    influence_of_steps,
    quotient,
    unit_changes,
)
from jaxel.inference.objective import Objective
from jaxel.inference.untestable import verdicts
from jaxel.models.estimate import inverse_root, linearise_at, rooted_rows
from jaxel.models.model import Model
from jaxel.models.traits import chance_of_none
from jaxel.runtime.arrays import blank_like, choose, cond, in_turn, product, scan, stop_gradient, xp
from jaxel.runtime.compiling import compiled, stepwise
from jaxel.runtime.execute import Effort
from jaxel.runtime.status import Status

_NORMAL_KURTOSIS = 3
_HEAVY_KURTOSIS = 9  # That of the exponential distribution.
_NO_EVENTS_ALLOWANCE = 0.65
_SLACK_FOR_WEAKNESS = 15  # Wald's statistic is off by about this over the root of the strength, at 5%.
_JOINT_GAIN = 0.75  # With many equations, the share by which a regression's degrees of freedom are raised.
_MOST_LEVERAGE = 0.999  # Past this the degrees of freedom hardly change, and rounding would swamp them.


class _Handicap(NamedTuple):
    """What is added to Wald's statistic: nothing up to `trusted_df`, then `rate` for each further one."""

    trusted_df: float
    rate: float

    def slack(self, df: Array) -> Array:
        return self.rate * xp.maximum(df - self.trusted_df, 0)


_SMOOTH = _Handicap(15, 0.1)  # With fewer, a sample's skewness says too little about the population's.
_STEPS = _Handicap(2.3, 20)  # With fewer, the truth is often outside the hull.


class Spread(NamedTuple):
    """Of the estimate of k linear functions of θ."""

    centre: Float[Array, " k"]
    plain: Float[Array, "k k"]
    """Turns a change of the functions into sandwich standard errors."""
    corrected: Float[Array, "k k"]
    """Turns it into corrected standard errors."""
    inflation: Float[Array, ""]
    """For the first function, the corrected variance over the sandwich's."""
    rank: Int[Array, ""]
    design_df: Float[Array, ""]
    """The variance's degrees of freedom if the errors were normal and alike (Bell and McCaffrey 2002)."""
    separate_df: Float[Array, " k"]
    """The same for each row of `corrected` by itself."""
    ratio_df: Float[Array, ""]
    """Satterthwaite's, from the effects' own kurtosis. They are few if a few units dominate."""
    slack: Float[Array, ""]
    """What is added to Wald's statistic: the more, the less the likelihood ratio needs it as a guard."""
    strength: Float[Array, ""]
    """How well instruments identify the functions: see `Conditional`."""


class Spreads(NamedTuple):
    """For m hypotheses."""

    each: Spread
    status: Int[Array, " m"]
    """`CONVERGED`, or why the hypothesis cannot be tested."""
    cov: Float[Array, "p p"]
    """Of θ̂, corrected for leverage."""
    parameter_status: Int[Array, " p"]


def _design_df(influence: Influence, contrasts: Float[Array, "k p"], weights: Array) -> tuple[Array, ...]:
    """Satterthwaite's, extended to k orthonormal contrasts by Pustejovsky and Tipton (2018). Also each
    contrast's own, and its variance if every row had variance 1."""
    counts, rank = influence.counts, contrasts.any(1).sum()

    def add(shares: Array, contrast: Array) -> tuple[Array, tuple[Array, Array, Array, Array]]:
        loadings = influence.loadings(contrast)
        own = product(loadings, contrast)
        total = product(counts, weights * own)
        share = quotient(weights, total)
        # A unit's residual holds part of the others' errors, so the terms of the variance are correlated.
        leverage = xp.clip(xp.maximum(influence.leverage, own), 0, _MOST_LEVERAGE)
        factors = share / (1 - leverage)
        overlap = (product(loadings.T * (counts * factors), loadings) ** 2).sum()
        between = xp.maximum(overlap - product(counts, (factors * (loadings**2).sum(1)) ** 2), 0)
        within = product(counts * share**2, (product(loadings, contrasts.T) ** 2).sum(1))
        return shares + share * own, (product(counts, (share * own) ** 2), within, between, total)

    shares, (squares, within, between, totals) = scan(add, xp.zeros_like(counts), contrasts)
    variance = (product(counts, shares**2) + within.sum()) * (1 + quotient(between.sum(), squares.sum()))
    return quotient(rank * (rank + 1), variance, 1), quotient(1, squares + between, 1), totals


def _floor(influence: Influence, design_df: Array, totals: Float[Array, " k"]) -> Float[Array, " k"]:
    """If large errors are rare, the rows that a contrast rests on may hold none by chance. The variance is
    then not allowed far below the one that all the rows' errors give."""
    if influence.pooled is None:
        return xp.zeros_like(totals)
    variance, kurtosis = influence.pooled
    heaviness = xp.clip((kurtosis - _NORMAL_KURTOSIS) / (_HEAVY_KURTOSIS - _NORMAL_KURTOSIS), 0, 1)
    return variance * totals * heaviness * chance_of_none(quotient(design_df, kurtosis))


def _first_stage(objective: Objective, influence: Influence, lhs: Float[Array, "k p"]) -> Array:
    """With as many instruments as regressors, about the first stage's F: the precision of the Jacobian."""

    def noise(contrast: Array) -> Array:
        multiplier = product(contrast, influence.response)
        slopes = product(
            objective.model.row_slopes(objective.estimate.params, multiplier)[1], influence.scale
        )
        return product(influence.counts, product(slopes - influence.loadings(contrast), contrast) ** 2)

    contrasts = orthogonalise(product(lhs, influence.scale), xp.ones(len(lhs), bool)).orthonormal
    return 1 / (in_turn(noise, contrasts).max() + xp.finfo(lhs.dtype).eps)


def _strength(objective: Objective, influence: Influence, lhs: Float[Array, "k p"]) -> Array:
    """Kleibergen's (2005) statistic for the Jacobian being 0, in the weakest of the contrasts' directions."""
    if influence.efficient is None:
        return (
            _first_stage(objective, influence, lhs)
            if objective.model.traits.instruments
            else xp.ones((), lhs.dtype)
        )
    estimate, counts = influence.efficient.estimate, influence.counts
    identifying = product(estimate.sensitivity, estimate.scale)
    moments = product(objective.model.rows(estimate.params).g, influence.efficient.whiten.T)
    extra = estimate.varies.sum() - lhs.shape[1]

    def along(direction: Array) -> Array:
        moves = xp.broadcast_to(product(estimate.scale, direction), influence.effects.shape)
        slopes = product(unit_changes(objective.model, estimate.params, moves), influence.efficient.whiten.T)  # type: ignore[union-attr]
        slopes = slopes - product(moments, product(moments.T * counts, slopes))
        signal = product(counts, slopes)
        noise = slopes - signal / counts.sum()
        noise = product(counts, (noise**2).sum(1) - (product(noise, identifying) ** 2).sum(1))
        noise = quotient(noise, extra * (1 - estimate.varies.sum() / counts.sum()))  # For the residuals' df.
        eps = xp.finfo(noise.dtype).eps
        return xp.where(direction.any(), product(signal, signal) / (noise + eps), 1 / eps)

    directions = orthogonalise(product(lhs, estimate.scale), xp.ones(len(lhs), bool)).orthonormal
    return in_turn(along, directions).min()


def _whitener(matrix: Float[Array, "k k"]) -> tuple[Float[Array, "k k"], Array]:
    """The inverse of a covariance's Cholesky factor, without the rows that have no variance, and its rank."""
    k = len(matrix)
    least = xp.finfo(matrix.dtype).eps ** 0.75 * matrix.diagonal().max()

    def eliminate(rest: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        left, rows = rest
        inverse = quotient(1, xp.where(left[j, j] > least, left[j, j], 0))
        rest = left - xp.outer(left[j] * inverse, left[j]), rows - xp.outer(left[j] * inverse, rows[j])
        return rest, xp.where(inverse > 0, rows[j] * xp.sqrt(xp.where(inverse > 0, inverse, 1)), 0)

    whitener = scan(eliminate, (matrix, xp.eye(k, dtype=matrix.dtype)), xp.arange(k))[1]
    return whitener, whitener.any(1).sum(dtype=xp.int32)


@compiled
def _least_variances(model: Model, flat: Float[Array, " p"]) -> Float[Array, " p"]:
    assert model.traits.least_variances is not None
    return model.traits.least_variances(flat, model.rows(flat))


def _spread(objective: Objective, influence: Influence, units: Array, lhs: Float[Array, "k p"]) -> Spread:
    model, counts = objective.model, influence.counts
    basis = orthogonalise(product(lhs, influence.scale), xp.ones(len(lhs), bool), rank_tolerance(lhs.dtype))
    weights, given = xp.ones_like(counts), model.sampling.sampling_weights
    if given is not None and model.traits.smooth and not model.sampling.clustered:
        weights = weights * given
    design_df, separate_df, totals = _design_df(influence, basis.orthonormal, weights)
    effects, restored = (product(basis.orthonormal, x.T) for x in (influence.effects, influence.restored))
    variance = product(restored * counts, restored.T)
    unfloored, rank = _whitener(variance)
    fourth = product(counts, (product(unfloored, restored) ** 2).sum(0) ** 2)
    floor = _floor(influence, design_df, totals)
    if model.traits.least_variances and not model.sampling.clustered:
        flat = objective.estimate.params
        floor = product(product(basis.transform, lhs) ** 2, _least_variances(model, flat))
    shortfall = xp.maximum(floor - variance.diagonal(), 0)
    plain, corrected = (
        product(_whitener(matrix)[0], basis.transform)
        for matrix in (product(effects * counts, effects.T), variance + xp.diag(shortfall))
    )
    observed_df = quotient(rank * (rank + 1), xp.maximum(fourth - rank / units, 1 / units))
    strength, rank = _strength(objective, influence, lhs), xp.maximum(rank, 1)
    # Equal steps are bounded and their spread is known, so only the hull can mislead their ratio.
    bounded = not model.traits.smooth and model.sampling.has_plain_rows
    ratio_df = units - objective.estimate.varies.sum() + rank - 1
    if len(lhs) > 1 and model.traits.smooth and model.traits.working_model and not model.traits.instruments:
        # Matching a Wishart law's variance overstates the small eigenvalues that unequal loadings cause.
        gain = xp.clip(
            quotient(ratio_df, design_df, 1), 1, 1 + _JOINT_GAIN * (1 - 1 / rank.astype(lhs.dtype))
        )
        design_df, observed_df = gain * xp.maximum(design_df, rank), gain * observed_df
    ratio_df = ratio_df if bounded else xp.minimum(ratio_df, observed_df)
    fewest = xp.minimum(ratio_df, design_df)
    slack = (_STEPS if bounded else _SMOOTH).slack(fewest / len(lhs))
    if model.traits.instruments and not objective.overidentified:
        slack = slack + _SLACK_FOR_WEAKNESS / xp.sqrt(strength)
    return Spread(
        centre=product(lhs, objective.estimate.params),
        plain=plain,
        corrected=corrected,
        inflation=quotient(plain[0, 0] ** 2, corrected[0, 0] ** 2, 1),
        rank=rank,
        design_df=xp.maximum(design_df, rank),
        separate_df=xp.maximum(separate_df, 1),
        ratio_df=xp.maximum(ratio_df if objective.likelihood.has_rows else fewest, rank),
        slack=xp.where(corrected.any(1).all(), slack, xp.inf),  # Wald's test is blind without a variance.
        strength=strength,
    )


def _by_kind(
    objective: Objective, lhs: Float[Array, "m k p"], units: Array, smooth: bool, skip: bool
) -> tuple[Spread, Array]:
    model, estimate = objective.model.knowing(smooth=smooth), objective.estimate
    influence = (
        influence_of(model, estimate.params, xp.linalg.norm(stop_gradient(estimate.scale), axis=1))
        if smooth
        else influence_of_steps(model, estimate.params, estimate.scale)
    )
    spread = functools.partial(_spread, objective.with_model(model), influence, units)

    def if_wanted(rows: Array) -> Spread:
        return cond(rows.any(), lambda: spread(rows), lambda: blank_like(spread, rows))

    restored = product(influence.restored, influence.scale.T)
    cov = product(restored.T * influence.counts, restored)
    if model.support is not None:  # Where no row varies, the estimate's own scale comes from the support.
        effects = product(influence.effects, influence.scale.T)
        cov = cov + (
            product(estimate.scale, estimate.scale.T) - product(effects.T * influence.counts, effects)
        )
    return in_turn(if_wanted if skip else spread, lhs), cov


@stepwise("effort", "padded")
def measure_spreads(
    objective: Objective, lhs: Float[Array, "m k p"], effort: Effort, padded: bool
) -> Spreads:
    """If the table is `padded`, hypotheses that are all zeros cost nothing."""
    model, estimate, units = objective.model, objective.estimate, units_used(objective)
    if model.traits.smooth is None:
        steps = _by_kind(*stop_gradient((objective, lhs, units)), False, padded)
        each, cov = choose(estimate.smooth, _by_kind(objective, lhs, units, True, padded), steps)
    else:
        each, cov = _by_kind(objective, lhs, units, model.traits.smooth, padded)
    (m, k, p), frozen = lhs.shape, stop_gradient(lhs)
    rows = xp.vstack([xp.eye(p, dtype=lhs.dtype), frozen.reshape(-1, p)])
    status = objective.by_route(lambda objective: verdicts(objective, rows, effort))
    status = xp.where(estimate.status == Status.CONVERGED, status, estimate.status)
    of_rows = status[p:].reshape(m, k)
    worst = xp.where(of_rows.min(1) < Status.CONVERGED, of_rows.min(1), of_rows.max(1))
    return Spreads(each, worst, cov, status[:p])


@stepwise()
def units_used(objective: Objective) -> Float[Array, ""]:
    """Not those whose moments are 0 whatever θ is, such as rows of weight 0."""
    model, estimate = stop_gradient((objective.model, objective.estimate))
    flat, eps = estimate.params, xp.finfo(estimate.params.dtype).eps
    move = generic_vector(len(flat), flat.dtype) * (abs(estimate.scale).sum(1) + eps**0.5 * (1 + abs(flat)))
    problem = objective.model.rows(flat)
    return product(problem.row_counts, ((problem.g != 0) | (model.rows(flat + move).g != 0)).any(1))


@stepwise()
def moments_df(objective: Objective) -> Float[Array, ""]:
    """The degrees of freedom of all the moments' covariance, from their multivariate kurtosis."""
    problem = objective.model.rows(objective.estimate.params)
    whiten, kept = inverse_root(rooted_rows(problem))
    fourth, rank = product(problem.row_counts, (product(problem.g, whiten) ** 2).sum(1) ** 2), kept.sum()
    return xp.clip(quotient(rank * (rank + 2), fourth), rank + 1, units_used(objective) - 1)


@stepwise()
def rare_event_factors(objective: Objective, lhs: Float[Array, "m k p"]) -> Float[Array, " m"]:
    """With support, the ratio needs only an allowance for moments whose spread comes from very few rows.

    With none, it gives about the mid-p interval for a binomial count of 0.
    """
    model, flat = objective.model, objective.estimate.params
    problem, response = model.rows(flat), linearise_at(model, flat).response
    squares, lhs = problem.g**2, xp.where(xp.isfinite(lhs), lhs, 1)  # As for a ratio to a rate of 0.
    events = quotient(product(problem.row_counts, squares) ** 2, product(problem.row_counts, squares**2))
    used = abs(product(lhs, response)) > xp.finfo(flat.dtype).eps ** 0.5 * product(abs(lhs), abs(response))
    fewest = xp.where(used.any(1), events, problem.size).min(1)
    return 1 + _NO_EVENTS_ALLOWANCE / (lhs.shape[1] * (1 + fewest))
