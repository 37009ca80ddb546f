"""Turning statistics into p-values and critical values, for m hypotheses of k equations at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxel.dual.basis import Gram
from jaxel.inference import exact
from jaxel.inference.calibration import ChiSquare, Conditional, Fisher, Reference, SquaredStudents
from jaxel.inference.constraint import expand
from jaxel.inference.fitted import Calibration, Fitted
from jaxel.inference.hypothesis import Contrasts
from jaxel.inference.objective import Objective
from jaxel.inference.spread import Spread, rare_event_factors
from jaxel.inference.wald import CurvedWald, Wald, extremes, squared_length
from jaxel.models.catalogue.quantiles import has_exact_test
from jaxel.runtime.arrays import product
from jaxel.runtime.compiling import stepwise
from jaxel.runtime.functions import Function
from jaxel.runtime.precision import is_traced, numpy_for
from jaxel.runtime.status import Status

Numbers = Float[Any, "*batch m"]

_PLAINLY_REJECTED, _FAR_STATISTIC = 1e-8, 2000
_OUTWARDS = np.array([-1, 1], np.int8)
_TINY = (
    1e-30  # A critical value that accepts only the estimate, and still has a square root to differentiate.
)
_quietly = np.errstate(all="ignore")  # Failed and declined problems divide by 0, and are then masked.


class Verdict(NamedTuple):
    p_value: Numbers
    denominator_df: Numbers
    """Of the F distribution that gave it. It is 0 for an exact test, and NaN for any other."""


def tail_of(reference: Reference, statistic: Any, df: Any) -> Any:
    """With no degrees of freedom, any finite statistic is rounding error."""
    numpy = numpy_for(statistic)
    tail = reference.tail(numpy.where((df == 0) & (statistic < np.inf), 0, statistic), df + (df == 0))
    return numpy_for(tail).where(statistic >= 0, tail, np.nan)[()]


@stepwise()
def contrast_loadings(objective: Objective, lhs: Array, function: Function | None) -> tuple[Array, Array]:
    """c(θ̂), and the matrix whose product with its transpose is the sandwich covariance of that."""
    params = objective.estimate.params
    if function is None:
        return product(lhs, params), product(lhs, objective.estimate.scale)
    value, slopes, _ = expand(function, params)
    return value, product(slopes, objective.estimate.scale)


class Judge:
    """A value is accepted if its likelihood ratio statistic is below a reference's critical value."""

    status: Int[Any, "*batch m"] = np.int32(Status.CONVERGED)
    """Unless it is `CONVERGED`, why a hypothesis cannot be judged."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    def verdict(self, statistic: Numbers, df: Int[Any, "*batch m"], values: Float[Any, "m k"]) -> Verdict:
        """Of the hypotheses that the contrasts equal these values."""
        p_value = tail_of(self.reference, statistic.T, df.T).T  # The reference has only the batch's axes.
        reference = self.reference
        spare = reference.size - reference.moments if isinstance(reference, Fisher) else np.nan
        return Verdict(p_value, (spare + 0 * df.T).T)

    def critical(self, alpha: Any, df: int = 1, rays: Float[Any, "points k"] | None = None) -> Numbers:
        """`alpha` is a number or has shape (*batch, 1). `rays` are directions for one hypothesis."""
        critical = self.reference.critical(alpha[..., 0] if np.ndim(alpha) else alpha, df)
        return numpy_for(critical).asarray(critical)[..., None]

    def limit(self, p_value: float) -> Numbers:
        """A statistic past which the p-value may be taken to be 0."""
        return self.critical(p_value)

    def amended(self, ends: Float[Any, "*batch m 2"], alpha: Any) -> Float[Any, "*batch m 2"]:
        """The interval, given the ends at which the statistic reaches `critical`."""
        return ends

    def amended_set(self, pieces: list[tuple[float, float]], alpha: float) -> list[tuple[float, float]]:
        """As `amended`, for one set in pieces."""
        return pieces

    def amended_region(self, ends: Float[Any, "points 2"], rays: Any, alpha: Any) -> Float[Any, "points 2"]:
        """As `amended`, for the ends along rays."""
        return ends


@jax.jit
def _sandwich_wald(objective: Objective, lhs: Array, function: Function | None, rhs: Array) -> Array:
    value, loadings = contrast_loadings(objective, lhs, function)
    return Gram.of(loadings, jnp.ones_like(loadings[0])).norm(value - rhs)[None]


class Conservative(Judge):
    """Tests one hypothesis by the smaller of the statistic and Wald's."""

    def __init__(self, reference: Reference, fitted: Fitted, contrasts: Contrasts) -> None:
        self.reference, self.fitted, self.contrasts = reference, fitted, contrasts

    def verdict(self, statistic: Numbers, df: Any, values: Any) -> Verdict:
        wald = self.fitted.run(_sandwich_wald, *self.contrasts[:2], values[0])
        return super().verdict(numpy_for(statistic, wald).minimum(statistic, wald), df, values)


class Scaled(Judge):
    """Chi-square, times a factor for each hypothesis."""

    def __init__(self, factors: Numbers) -> None:
        self.reference, self.factors = ChiSquare(), factors

    def verdict(self, statistic: Numbers, df: Any, values: Any) -> Verdict:
        return super().verdict(statistic / self.factors, df, values)

    def critical(self, alpha: Any, df: int = 1, rays: Any = None) -> Numbers:
        return super().critical(alpha, df) * self.factors


class Corrected(Judge):
    """The automatic calibration. A value is accepted if either of two tests accepts it.

    The first scales the likelihood ratio statistic to the corrected variance, and refers it to F on the
    degrees of freedom that the data show. It gives the interval its long side. The second is Wald's test,
    which guards the short side, where the hull or a few large rows make the ratio overconfident. Its
    statistic is handicapped as the degrees of freedom grow, so that it drops out when the ratio is safe.
    """

    def __init__(
        self, objective: Objective, spread: Spread, status: Any, wald: Wald | CurvedWald | None
    ) -> None:
        self.spread, self.status, self.wald = spread, status, wald
        self.for_ratio, self.for_wald = (
            Fisher(df + 1, spread.rank) for df in (spread.ratio_df, spread.design_df)
        )
        self.reference = self.for_ratio
        if objective.overidentified and objective.model.traits.smooth is not False:
            extra = objective.estimate.varies.sum(-1, keepdims=True) - len(objective.model.names)
            self.reference = Conditional(self.for_ratio, spread.strength, extra)

    def _inflation(self, direction: Float[Any, "... k"] | None) -> Numbers:
        """The corrected variance over the sandwich's."""
        spread = self.spread
        if spread.plain.shape[-1] == 1:
            return spread.inflation
        plain, corrected = (
            squared_length(whitener, direction) for whitener in (spread.plain, spread.corrected)
        )
        numpy, varies = numpy_for(plain), (plain > 0) & (corrected > 0)
        return numpy.where(varies, plain, 1) / numpy.where(varies, corrected, 1)

    def _one_by_one(self, direction: Float[Any, "... k"]) -> Reference:
        """For Wald's statistic of several equations. Pooling their degrees of freedom would hide one that
        rests on very few rows, such as that of a factor's rare level."""
        squares = (self.spread.corrected * direction[..., None, :]).sum(-1) ** 2
        total = squares.sum(-1, keepdims=True)
        return SquaredStudents(squares / numpy_for(total).where(total > 0, total, 1), self.spread.separate_df)

    @_quietly
    def verdict(self, statistic: Numbers, df: Any, values: Any) -> Verdict:
        numpy, finite = numpy_for(statistic, self.spread, values), statistic < np.inf
        scaled = numpy.where(finite, statistic, 1) / self._inflation(values - self.spread.centre)
        p_value = numpy.where(finite, tail_of(self.reference, scaled, df), 0)
        denominator = self.for_ratio.size - self.for_ratio.moments
        if self.wald:
            handicapped = self.wald.statistic(values) + self.spread.slack
            finite = handicapped < np.inf
            handicapped, rank = numpy.where(finite, handicapped, 1), self.spread.rank
            other = finite * self.for_wald.tail(handicapped, rank)
            denominator = numpy.where(
                other > p_value, self.for_wald.size - self.for_wald.moments, denominator
            )
            p_value = numpy.maximum(p_value, other)
            if values.shape[-1] > 1:
                other = finite * self._one_by_one(values - self.spread.centre).tail(handicapped, rank)
                denominator = numpy.where(other > p_value, np.nan, denominator)
                p_value = numpy.maximum(p_value, other)
        judged = (self.status == Status.CONVERGED) & (statistic >= 0)
        return Verdict(numpy.where(judged, p_value, np.nan), denominator)

    @_quietly
    def critical(self, alpha: Any, df: int = 1, rays: Any = None) -> Numbers:
        critical = self.reference.critical(alpha, df) * self._inflation(rays)
        return numpy_for(critical).where(self.status == Status.CONVERGED, critical, 1)

    @_quietly
    def limit(self, p_value: float) -> Numbers:
        # On few degrees of freedom, F reaches a tiny p-value only at the hull's very edge, a long walk away.
        far = np.maximum(self.for_ratio.critical(_PLAINLY_REJECTED, 1), _FAR_STATISTIC)
        limit = np.minimum(self.for_ratio.critical(p_value, 1), far) * self._inflation(None)
        limit = limit if self.reference is self.for_ratio else np.inf
        return np.where(self.status == Status.CONVERGED, limit, 1)

    def _wald_critical(self, alpha: Any, df: int, rays: Any = None) -> Numbers:
        critical = self.for_wald.critical(alpha, df)
        if rays is not None:
            other = self._one_by_one(rays).critical(alpha, df)
            critical = numpy_for(critical, other).maximum(critical, other)
        return (critical - self.spread.slack).clip(_TINY)

    @_quietly
    def _wald_ends(self, alpha: Any) -> Float[Any, "*batch m 2"]:
        return self.wald.ends(self._wald_critical(alpha, 1))  # type: ignore[union-attr]

    def amended(self, ends: Any, alpha: Any) -> Any:
        numpy = numpy_for(ends, self.spread)
        if self.wald:
            other = self._wald_ends(alpha)
            ends = numpy.where((other - ends) * _OUTWARDS > 0, other, ends)
        return numpy.where((self.status == Status.CONVERGED)[..., None], ends, np.nan)

    def amended_set(self, pieces: list[tuple[float, float]], alpha: float) -> list[tuple[float, float]]:
        if not self.wald:
            return pieces
        lower, upper = self._wald_ends(alpha)[0].tolist()
        met = [(lower, upper), *(piece for piece in pieces if piece[0] <= upper and lower <= piece[1])]
        joined = min(piece[0] for piece in met), max(piece[1] for piece in met)
        return sorted([joined, *(piece for piece in pieces if piece not in met)])

    @_quietly
    def amended_region(self, ends: Any, rays: Any, alpha: Any) -> Any:
        numpy, centre = numpy_for(ends, self.spread), self.spread.centre
        if isinstance(self.wald, Wald):
            other = centre + rays * self.wald.reach(rays, self._wald_critical(alpha, 2, rays))[:, None]
            further = abs(other - centre).sum(1) > abs(ends - centre).sum(1)
            ends = numpy.where(further[:, None], other, ends)
        return numpy.where(self.status == Status.CONVERGED, ends, np.nan)


class Binomial(Judge):
    """The exact test for each hypothesis that is about one quantile, and `otherwise` for the rest."""

    def __init__(self, fitted: Fitted, lhs: Float[Any, "m 1 p"]) -> None:
        self.fitted, self.limits = fitted, _limits(fitted, lhs)
        self.applies, self.factor, self.level, self.size = fitted.run(exact.quantiles_asked, lhs[:, 0])
        self.otherwise = Judge(ChiSquare())
        if is_traced(self.applies) or not self.applies.all():
            self.otherwise = _corrected(fitted, lhs, None)
            self.status = numpy_for(self.applies).where(self.applies, Status.CONVERGED, self.otherwise.status)

    def verdict(self, statistic: Numbers, df: Any, values: Any) -> Verdict:
        below, above = self.fitted.run(exact.counts_beside, self.fitted.each(values[:, 0] / self.factor))
        numpy, otherwise = numpy_for(below, statistic), self.otherwise.verdict(statistic, df, values)
        rarer = numpy.minimum(
            exact.at_most(below, self.size, self.level), exact.at_most(above, self.size, 1 - self.level)
        )
        possible = self.limits is None or ((values >= self.limits[0]) & (values <= self.limits[1]))[..., 0]
        p_value = numpy.where(statistic >= 0, possible * numpy.minimum(2 * rarer, 1), np.nan)
        return Verdict(
            numpy.where(self.applies, p_value, otherwise.p_value),
            ~self.applies * numpy.nan_to_num(otherwise.denominator_df),
        )

    def critical(self, alpha: Any, df: int = 1, rays: Any = None) -> Numbers:
        return self.otherwise.critical(alpha, df, rays)

    def amended(self, ends: Any, alpha: Any) -> Any:
        numpy = numpy_for(ends, self.size, alpha)
        first, last = (
            exact.least_count(self.size, level, alpha / 2) for level in (self.level, 1 - self.level)
        )
        ranks = self.fitted.each(numpy.stack([first, self.size + 1 - last], -1))
        found = numpy.sort(self.fitted.run(exact.order_statistics, ranks) * self.factor[..., None])
        found = found if self.limits is None else numpy.clip(found, *self.limits)
        exists = (self.fitted.objective.estimate.status == Status.CONVERGED)[..., None, None]
        return numpy.where(self.applies[..., None] & exists, found, self.otherwise.amended(ends, alpha))

    def amended_set(self, pieces: list[tuple[float, float]], alpha: float) -> list[tuple[float, float]]:
        if not self.applies.all():
            return self.otherwise.amended_set(pieces, alpha)
        return [tuple(self.amended(np.zeros((1, 2)), alpha)[0].tolist())]


def _limits(fitted: Fitted, lhs: Float[Any, "m k p"]) -> tuple[Any, Any] | None:
    """The values of `lhs @ θ` that the bounds allow, and for several equations, the parameters' ranges."""
    model = fitted.objective.model
    box = model.parameters.bounds if model.parameters.bounded else None
    if model.traits.ranges and lhs.shape[1] > 1:
        ranges = np.transpose(model.traits.ranges).astype(lhs.dtype)
        box = ranges if box is None else numpy_for(box).clip(box, *ranges)
    return None if box is None else extremes(lhs, box)


@stepwise()
def _linearised(objective: Objective, function: Function) -> tuple[Array, Array]:
    value, slopes, _ = expand(function, objective.estimate.params)
    return value[None], slopes[None]


def _corrected(fitted: Fitted, lhs: Float[Any, "m k p"], function: Function | None) -> Judge:
    model = fitted.objective.model
    traits = model.traits
    wald: Wald | CurvedWald
    if model.support is not None:
        slopes = lhs if function is None else fitted.each(fitted.run(_linearised, function)[1])
        return Scaled(fitted.run(rare_event_factors, slopes))
    if function is None:
        spreads = fitted.spreads(lhs)
        spread, ranges = spreads.each, None
        if traits.ranges and lhs.shape[1] == 1:
            ranges = extremes(lhs, np.transpose(traits.ranges).astype(lhs.dtype))
        wald = Wald(spread.centre, spread.corrected, ranges, _limits(fitted, lhs))
    else:
        centre, slopes = fitted.run(_linearised, function)
        spreads = fitted.spreads(slopes)
        spread = spreads.each._replace(centre=centre)
        wald = Wald(centre, spread.corrected)
        if lhs.shape[1] == 1:
            with np.errstate(all="ignore"):
                direction = (spreads.cov * slopes[..., 0, :, :]).sum(-1)
                length = (direction * slopes[..., 0, 0, :]).sum(-1, keepdims=True) * abs(
                    spread.corrected[..., 0, 0]
                )
                wald = CurvedWald(fitted, function, direction / length)
    return Corrected(
        fitted.objective, spread, spreads.status, wald if fitted.objective.likelihood.has_rows else None
    )


def judge_for(fitted: Fitted, calibration: Calibration, contrasts: Contrasts, jointly: bool) -> Judge:
    """For the contrasts as one hypothesis, or for each as a hypothesis of its own."""
    name, (lhs, function, _) = fitted.calibration_name(calibration), contrasts
    if name != "auto":
        reference = fitted.reference(calibration, contrasts if jointly else contrasts._replace(lhs=lhs[:1]))
        return Conservative(reference, fitted, contrasts) if name == "conservative" else Judge(reference)
    lhs = (lhs[None] if jointly else lhs[:, None]).astype(fitted.objective.estimate.params.dtype)
    if function is None and lhs.shape[1] == 1 and has_exact_test(fitted.objective.model):
        return Binomial(fitted, lhs)
    return _corrected(fitted, lhs, function)
