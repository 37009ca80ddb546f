"""The distributions that a statistic is compared with. Each works on NumPy arrays and on traced ones."""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxel.dual.basis import Gram
from jaxel.inference.objective import Objective
from jaxel.runtime.arrays import product
from jaxel.runtime.checks import suggestion
from jaxel.runtime.implicit import known_root, known_value
from jaxel.runtime.precision import is_traced, numpy_for

CALIBRATIONS = ("auto", "chi2", "f", "bartlett", "bootstrap", "conservative")

_JOINT_DRAWS = 2**16
_QUANTILE_DEGREE, _LEAST_ALPHA = 40, 1e-8  # So far into the tail, the series has eight digits.
_MOST_SECANT_STEPS = 60
_LONGEST_SECANT_STEP = 4  # In the logarithm of the statistic.
_CHI_REACH = 7  # A chi variable stays this near the root of its degrees of freedom.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)


def known_calibration(name: Any) -> str:
    if str(name).lower() not in CALIBRATIONS:
        raise ValueError(f"unknown calibration {name!r}: {suggestion(str(name), CALIBRATIONS)}")
    return name.lower()


def special_for(*values: Any) -> Any:
    if is_traced(values):
        return jax.scipy.special
    from scipy import special

    return special


class Reference(abc.ABC):
    @abc.abstractmethod
    def tail(self, statistic: Any, df: Any) -> Any:
        """The p-value. `df` is at least 1."""

    def critical(self, alpha: Any, df: int) -> Any:
        """The statistic whose p-value is `alpha`. JAX has no quantile functions, so `tail` is inverted."""
        if not is_traced(self, alpha):
            return _inverse(self, alpha, df)

        def excess(statistic: Array, arguments: tuple[Reference, Array]) -> Array:
            return arguments[0].tail(statistic, df) - arguments[1]

        def cancel(statistic: Array, arguments: tuple[Reference, Array], change: Array) -> Array:
            return (
                -change
                / jax.jvp(lambda x: excess(x, arguments), (statistic,), (jnp.ones_like(statistic),))[1]
            )

        return known_root(excess, _inverse(*lax.stop_gradient((self, alpha)), df), (self, alpha), cancel)


def _inverse(reference: Reference, alpha: Any, df: int) -> Any:
    """By the secant method on log(-log tail), which is nearly linear in the logarithm of the statistic."""
    traced = is_traced(reference, alpha)
    numpy: Any = jnp if traced else np
    first = reference.tail(df + 0 * alpha, df)
    info, zero = jnp.finfo(first.dtype), numpy.zeros_like(first)

    def miss_of(tail: Any) -> Any:
        return numpy.log(numpy.log(numpy.clip(tail, info.tiny, 1 - info.eps)) / numpy.log(alpha))

    def step(state: tuple) -> tuple:
        place, miss, move, steps = state
        new = miss_of(reference.tail(numpy.exp(place + move), df))
        slope = (new - miss) / numpy.where(move == 0, 1, move)
        following = numpy.clip(
            -new / numpy.where(slope > 0, slope, 1), -_LONGEST_SECANT_STEP, _LONGEST_SECANT_STEP
        )
        return place + move, new, numpy.where(abs(move) > info.eps**0.6, following, 0), steps + 1

    def unsettled(state: tuple) -> Any:
        return (abs(state[2]) > info.eps**0.6).any() & (state[3] < _MOST_SECANT_STEPS)

    state = zero + math.log(df), miss_of(first), zero + 1, 0
    if traced:
        state = lax.while_loop(unsettled, step, state)
    while not traced and unsettled(state):
        state = step(state)
    return numpy.exp(state[0] + state[2])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChiSquare(Reference):
    factor: Any = 1.0
    """Bartlett's."""

    def tail(self, statistic: Any, df: Any) -> Any:
        return special_for(statistic, df, self.factor).gammaincc(df / 2, statistic / (2 * self.factor))

    def critical(self, alpha: Any, df: int) -> Any:
        return (
            super().critical(alpha, df) if is_traced(alpha) else self.factor * special_for().chdtri(df, alpha)
        )


def _traced_f_tail(spare: Array, df: Array, log_share: Array) -> Array:
    """P(Beta(spare / 2, df / 2) < share), with the derivative in `spare` that JAX lacks."""
    spare, df, log_share = jnp.broadcast_arrays(
        *(jnp.asarray(x, log_share.dtype) for x in (spare, df, log_share))
    )
    eps = float(jnp.finfo(spare.dtype).eps)
    # Rounding ruins a beta function of many degrees of freedom. Box's scaling gives the same tail from fewer.
    fewer = jnp.minimum(spare, eps ** (-1 / 3))
    share = jnp.exp(log_share * (spare + df / 2 - 1) / jnp.where(fewer < spare, fewer + df / 2 - 1, 1))
    share = jnp.where(fewer < spare, share, jnp.exp(log_share))

    def tail(spare: Array, df: Array, share: Array) -> Array:
        return jax.scipy.special.betainc(lax.stop_gradient(spare) / 2, lax.stop_gradient(df) / 2, share)

    def interpolated(arguments: tuple[Array, Array, Array]) -> Array:
        spare, *others = arguments
        step = eps**0.25 * lax.stop_gradient(spare)
        below, here, above = (tail(spare + side * step, *others) for side in (-1, 0, 1))
        offset = (spare - lax.stop_gradient(spare)) / step
        return here + offset * (above - below) / 2 + offset**2 * (above - 2 * here + below) / 2

    return known_value(interpolated, tail(fewer, df, lax.stop_gradient(share)), (fewer, df, share))


@functools.lru_cache
def _f_quantile_series(alpha: float, df: int) -> list[float]:
    """The logarithm of df times an F quantile, as a Chebyshev series in the root of 1 / (its other df).

    For many problems that is far quicker than inverting each one's beta function.
    """

    def log_quantile(place: Any) -> Any:
        spare = (2 / (place + 1)) ** 2
        special = special_for()
        return np.log(
            spare
            * special.betainccinv(df / 2, spare / 2, alpha)
            / special.betaincinv(spare / 2, df / 2, alpha)
        )

    return np.polynomial.chebyshev.chebinterpolate(log_quantile, _QUANTILE_DEGREE).tolist()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fisher(Reference):
    """df (n - 1) / (n - q) times an F variable on df and n - q degrees of freedom, for q moments."""

    size: Any
    moments: Any

    def tail(self, statistic: Any, df: Any) -> Any:
        spare, ratio = self.size - self.moments, statistic / (self.size - 1)
        if is_traced(statistic, df, self):
            return _traced_f_tail(spare, df, -jnp.log1p(ratio))
        return special_for().betainc(spare / 2, df / 2, 1 / (1 + np.asarray(ratio)))

    def critical(self, alpha: Any, df: int) -> Any:
        traced = is_traced(self.size, self.moments, alpha)
        if (
            (traced or np.size(self.size) > _QUANTILE_DEGREE)
            and isinstance(alpha, float)
            and alpha > _LEAST_ALPHA
        ):
            numpy, spare = numpy_for(self), (self.size - self.moments) * 1.0
            place, following, last = 2 / numpy.sqrt(numpy.maximum(spare, 1)) - 1, 0, 0
            for coefficient in _f_quantile_series(alpha, df)[::-1]:  # Clenshaw's recurrence.
                following, last = coefficient + 2 * place * following - last, following
            return numpy.where(
                spare >= 1, numpy.exp(following - place * last) * (self.size - 1) / spare, np.nan
            )
        if traced:
            return super().critical(alpha, df)
        with np.errstate(divide="ignore", over="ignore"):
            return (self.size - 1) * (
                1 / special_for().betaincinv((self.size - self.moments) / 2, df / 2, alpha) - 1
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Conditional(Reference):
    """The likelihood ratio's law given how well the moments identify θ (Moreira 2003).

    The statistic exceeds s when X / s + Q / `strength` > 1, where X follows `base` and Q is chi-square on
    the `extra` moments. So it is X when the instruments are strong, and X + Q when they are useless.
    """

    base: Fisher
    strength: Any
    extra: Any

    def tail(self, statistic: Any, df: Any) -> Any:
        numpy: Any = jnp if is_traced(statistic, df, self) else np
        statistic, df, strength, extra, size, moments = (
            numpy.asarray(x)[..., None]
            for x in (statistic, df, self.strength, self.extra, self.base.size, self.base.moments)
        )
        finite = numpy.where(statistic < np.inf, statistic, 1)
        strength, centre = numpy.maximum(strength, finite), numpy.sqrt(numpy.maximum(extra, 1))
        # Gauss-Legendre nodes for the root of Q, closer together towards the integrand's cusp.
        last = numpy.minimum(numpy.sqrt(strength), centre + _CHI_REACH)
        first = numpy.minimum(numpy.maximum(centre - _CHI_REACH, 0), last / 2)
        angles = (np.pi / 4 * (_NODES + 1)).astype(strength.dtype)
        roots = first + (last - first) * np.sin(angles)
        logs = (centre**2 - 1) * numpy.log(roots) - roots**2 / 2
        weights = numpy.exp(logs - logs.max(-1, keepdims=True)) * (_WEIGHTS * np.cos(angles)).astype(
            logs.dtype
        )
        beyond = ChiSquare().tail(last**2, centre**2) * (last < centre + _CHI_REACH)
        tails = Fisher(size, moments).tail(finite * (1 - (extra > 0) * roots**2 / strength), df)
        mixed = (weights * tails).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
        return numpy.where(statistic == np.inf, 0, mixed + (extra > 0) * beyond * (1 - mixed))[..., 0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SquaredStudents(Reference):
    """A sum of independent squared t variables, which make up these `shares` of the statistic.

    Each is replaced by the squared normal variable with the same tail, by Wallace's approximation.
    """

    shares: Float[Any, "... k"]
    dfs: Float[Any, "... k"]

    def tail(self, statistic: Any, df: Any) -> Any:
        numpy, dfs = numpy_for(statistic, self), self.dfs
        squares = numpy.asarray(statistic)[..., None] * self.shares
        normal = dfs * numpy.log1p(squares / dfs) * ((8 * dfs + 1) / (8 * dfs + 3)) ** 2
        return ChiSquare().tail(normal.sum(-1), df)


@dataclasses.dataclass(frozen=True)
class Resampled(Reference):
    """The observed statistic counts as one more resample, so no p-value is 0."""

    statistics: Float[Any, "*batch resamples"]

    def tail(self, statistic: Any, df: Any) -> Any:
        numpy = numpy_for(self.statistics, statistic)
        # With discrete data many resamples tie with the statistic, and rounding must not break the ties.
        threshold = numpy.asarray(statistic)[..., None] * (1 - jnp.finfo(self.statistics.dtype).eps ** 0.5)
        return (1 + (self.statistics >= threshold).sum(-1)) / (1 + self.statistics.shape[-1])

    def critical(self, alpha: Any, df: int) -> Any:
        numpy, count = numpy_for(self.statistics, alpha), self.statistics.shape[-1]
        above = numpy.floor(alpha * (count + 1) + 1e-6)
        place = numpy.broadcast_to(count - numpy.maximum(above, 1), self.statistics.shape[:-1]).astype(int)
        quantile = numpy.take_along_axis(numpy.sort(self.statistics), place[..., None], -1)[..., 0]
        return numpy.where(above >= 1, quantile, np.inf)


@jax.jit
def bartlett_factor(objective: Objective) -> Float[Array, ""]:
    """1 + b / n, with b estimated from the third and fourth moments of g (Liu and Chen 2010)."""
    problem = objective.model.rows(objective.estimate.params)
    shares = problem.row_counts / problem.size
    gram = Gram.of(jnp.where(objective.estimate.varies, problem.g, 0).T, shares)
    whitened, dual = (
        product(gram.transform, problem.g.T),
        gram.solve_whitened(product(gram.transform, problem.g.T)),
    )
    fourth = product(shares, (whitened * dual).sum(0) ** 2)

    def slice_of_third(pair: tuple[Array, Array]) -> Array:
        return (
            product(whitened * shares * pair[0], whitened.T) * product(dual * shares * pair[1], dual.T)
        ).sum()

    third = lax.map(slice_of_third, (whitened, dual)).sum()
    return 1 + (fourth / 2 - third / 3) / jnp.maximum(gram.kept.sum(), 1) / problem.size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Largest(Reference):
    """A chi-square variable times one of `shares`, chosen at random."""

    shares: Float[Array, " groups"]

    def tail(self, statistic: Any, df: Any) -> Any:
        return ChiSquare().tail(statistic / self.shares, df).mean()


@jax.jit
def joint_alpha(
    loadings: Float[Array, "m p"], alpha: Float[Array, ""], key: PRNGKeyArray
) -> Float[Array, ""]:
    """The level for each of the normal variables `loadings @ z` at which any is rejected with chance `alpha`.

    The length of z is integrated exactly, and only its direction is drawn.
    """
    lengths = jnp.linalg.norm(loadings, axis=1, keepdims=True)
    draws = jax.random.normal(key, (_JOINT_DRAWS, loadings.shape[1]), jnp.float32).astype(loadings.dtype)
    reach = (product(draws, (loadings / jnp.where(lengths > 0, lengths, 1)).T) ** 2).max(1) / (draws**2).sum(
        1
    )
    largest = _Largest(lax.stop_gradient(jnp.sort(reach).reshape(256, -1).mean(1)))
    each = ChiSquare().tail(largest.critical(alpha, loadings.shape[1]), 1)
    return jnp.clip(each, 1 - (1 - alpha) ** (1 / len(loadings)), alpha)


def q_values(p_values: Float[Any, "*batch"]) -> Float[Any, "*batch"]:
    """Benjamini and Hochberg's adjustment, over all the p-values that are not NaN."""
    numpy = numpy_for(p_values)
    flat = numpy.ravel(p_values)
    order, missing = numpy.argsort(flat), numpy.isnan(flat)
    scaled = numpy.nan_to_num(flat[order] * (~missing).sum() / numpy.arange(1, len(flat) + 1), nan=1)
    adjusted = numpy.minimum.accumulate(scaled[::-1])[::-1][numpy.argsort(order)]
    return numpy.where(missing, np.nan, numpy.minimum(adjusted, 1)).reshape(np.shape(p_values))[()]
