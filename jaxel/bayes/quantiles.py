"""Quantiles: their exact posteriors and Bayes factors, and a prior for quantile regression.

The likelihood of a quantile is constant between observations, or on the cells of tied data, so its integrals
are finite sums.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from jaxel.bayes import supports
from jaxel.bayes.ties import TieCells, shares_below
from jaxel.models.catalogue.quantile_regression import QuantileMoments
from jaxel.models.model import Model
from jaxel.numerics.bisection import bisect
from jaxel.runtime import precision
from jaxel.runtime.arrays import on_host, xp
from jaxel.runtime.checks import check_level, check_row_multipliers, suggestion
from jaxel.runtime.data import as_vector

_NODES, _SHARES = np.polynomial.legendre.leggauss(24)
_SMALLEST_DIFFERENCE = 1e-7  # Relative to the cdf. Below this, too few of its digits are left.
_HALVINGS = 45
_SIDES = ("two-sided", "greater", "less")


@dataclasses.dataclass(frozen=True)
class _Mass:
    """A prior's mass between pairs of points. None is flat."""

    prior: Any

    def __post_init__(self) -> None:
        if self.prior is not None and not (hasattr(self.prior, "log_prob") and self.prior.shape() == ()):
            raise ValueError("the prior of a quantile must be one scalar NumPyro distribution")
        if self.prior is not None and supports.has_point_mass(self.prior):
            raise ValueError("the prior of a quantile must be continuous, with no mass at a single point")

    @functools.cached_property
    def _ends(self) -> tuple[float, float]:
        with precision.float64_scope():
            lower, upper = (-np.inf, np.inf) if self.prior is None else supports.support_ends(self.prior)
        return float(lower), float(upper)

    def clip(self, t: np.ndarray) -> np.ndarray:
        return np.clip(t, *self._ends)

    def breaks(self) -> list[float]:
        """Where the density of a mixture may jump."""
        return [
            end for part in getattr(self.prior, "component_distributions", []) for end in _Mass(part)._ends
        ]

    def _call(self, function: Callable, t: np.ndarray) -> np.ndarray:
        with precision.float64_scope():
            return np.asarray(function(precision.cast(self.prior, np.float64), jax.numpy.asarray(t)))

    def nodes(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gauss-Legendre nodes in each stretch, and the logs of their masses."""
        lower, upper = self.clip(lower)[..., None], self.clip(upper)[..., None]
        points = lower + (upper - lower) * (_NODES + 1) / 2
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log((upper - lower) * _SHARES / 2) + (
                0 if self.prior is None else self._call(supports.log_density, points)
            )
        return points, np.where(upper > lower, logs, -np.inf)

    def log(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """By the cdf, except far in a tail, where its differences are lost to rounding."""
        if self.prior is None:
            with np.errstate(divide="ignore"):
                return np.log(upper - lower)
        try:
            below, above = (self._call(supports.cdf, self.clip(end)) for end in (lower, upper))
        except (NotImplementedError, AttributeError):
            below = above = np.zeros_like(lower)
        usable = above - below > _SMALLEST_DIFFERENCE * np.maximum(above, 0.01)
        logs = np.log(np.where(usable, above - below, 1))
        return (
            logs
            if usable.all()
            else np.where(usable, logs, special.logsumexp(self.nodes(lower, upper)[1], -1))
        )


def _observed(x: Any, counts: Any, name: str) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The observations that have a count, and their counts."""
    x = np.asarray(as_vector(x, name), float)
    counts = np.ones(len(x)) if counts is None else np.asarray(as_vector(counts, "counts"), float)
    check_row_multipliers(counts, "counts", len(x))
    if len(np.unique(x[counts > 0])) < 2:
        raise ValueError(f"{name} needs at least two distinct values")
    return x[counts > 0], counts[counts > 0]


@dataclasses.dataclass(frozen=True)
class _Steps:
    """log R is `log_ratios[k]` on [edges[k], edges[k + 1]), and -inf beyond the edges."""

    edges: Float[np.ndarray, " k+1"]
    log_ratios: Float[np.ndarray, " k"]

    @classmethod
    def of(cls, cells: TieCells, counts: Float[np.ndarray, " n"], level: float) -> "_Steps":
        edges, places = np.unique(np.r_[cells.left, cells.right], return_inverse=True)
        at_left, size = counts * shares_below(cells.x, counts, level), counts.sum()
        below = np.bincount(places, np.r_[at_left, counts - at_left]).cumsum()[:-1]
        return cls(
            edges, -special.rel_entr(below, size * level) - special.rel_entr(size - below, size * (1 - level))
        )

    def at(self, t: Any) -> np.ndarray:
        return np.r_[-np.inf, self.log_ratios, -np.inf][np.searchsorted(self.edges, t, "right")]

    def log_masses(self, mass: _Mass, lowest: float = -np.inf, highest: float = np.inf) -> np.ndarray:
        edges = np.clip(self.edges, lowest, highest)
        return self.log_ratios + mass.log(edges[:-1], edges[1:])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class QuantilePosterior:
    """The exact posterior of a quantile, which is the same under EL and ETEL.

    Attributes:
        edges: The distinct observations, in order. For tied data, the ends of their cells.
        masses: The posterior probability between each and the next.
    """

    edges: Float[np.ndarray, " k+1"]
    masses: Float[np.ndarray, " k"]
    _log_integral: float
    _size: float
    _cells: TieCells
    _steps: _Steps
    _mass: _Mass

    @property
    def log_marginal_likelihood(self) -> float:
        """The log of the integral of prior × Π p_i."""
        if self._mass.prior is None:
            raise ValueError("the marginal likelihood needs a proper prior")
        return self._log_integral - self._size * np.log(self._size)

    def _expectation(self, function: Any) -> float:
        # More edges resolve a prior that is narrow beside the gaps between observations.
        edges = np.union1d(self.edges, self.quantile([1e-9, 1e-4, 0.1, 0.5, 0.9, 1 - 1e-4, 1 - 1e-9]))
        edges = np.union1d(edges, np.clip(self._mass.breaks(), edges[0], edges[-1]))
        points, logs = self._mass.nodes(edges[:-1], edges[1:])
        return (special.softmax(logs + self._steps.at(edges[:-1])[:, None]) * function(points)).sum()

    @property
    def mean(self) -> float:
        return self._expectation(lambda t: t)

    @property
    def sd(self) -> float:
        mean = self.mean
        return self._expectation(lambda t: (t - mean) ** 2) ** 0.5

    def cdf(self, t: Any) -> Float[np.ndarray, "..."]:
        t = np.clip(np.asarray(t, float), self.edges[0], self.edges[-1])
        k = np.searchsorted(self.edges[1:-1], t, "right")
        partial = np.exp(self._steps.log_ratios[k] + self._mass.log(self.edges[k], t) - self._log_integral)
        return np.where(np.isnan(t), np.nan, np.minimum(np.r_[0, self.masses.cumsum()][k] + partial, 1))[()]

    def quantile(self, probability: Any) -> Float[np.ndarray, "..."]:
        probability = np.asarray(probability, float)
        if not ((probability >= 0) & (probability <= 1)).all():
            raise ValueError(f"probability must be between 0 and 1, not {probability}")
        k = np.searchsorted(self.masses.cumsum()[:-1], probability)
        lower, upper = self._mass.clip(self.edges[k]), self._mass.clip(self.edges[k + 1])
        with on_host():
            found = bisect(
                lambda t: self.cdf(t) < probability, xp.asarray(lower), xp.asarray(upper), _HALVINGS
            )
            return np.asarray(found.middle)[()]

    def interval(self, level: float = 0.95) -> Float[np.ndarray, " 2"]:
        """The central credible interval. For tied data, it holds the value of each cell that it enters."""
        check_level(level)
        return np.ravel(self._cells.widened(self.quantile([(1 - level) / 2, (1 + level) / 2])))

    def sample(self, key: int | PRNGKeyArray = 0, n: int = 1) -> Float[np.ndarray, " n"]:
        """`n` independent draws."""
        return self.quantile(precision.uniform(key, n))

    def __repr__(self) -> str:
        return f"QuantilePosterior(mean {self.mean:.6g}, sd {self.sd:.3g})"


def _log_integral(log_masses: np.ndarray, name: str) -> float:
    if not np.isfinite(total := special.logsumexp(log_masses)):
        raise ValueError(f"the prior gives no mass to the range of {name}; widen it")
    return total


def quantile_posterior(
    x: Any, level: float = 0.5, prior: Any = None, counts: Any = None
) -> QuantilePosterior:
    """The exact posterior of the quantile at `level`. `prior` is a NumPyro distribution, or None for flat."""
    check_level(level)
    x, counts = _observed(x, counts, "x")
    cells = TieCells.of(x, counts, level)
    steps, mass = _Steps.of(cells, counts, level), _Mass(prior)
    total = _log_integral(logs := steps.log_masses(mass), "x")
    return QuantilePosterior(steps.edges, np.exp(logs - total), total, counts.sum(), cells, steps, mass)


def _steps_of_each(level: float, **samples: Any) -> list[_Steps]:
    """Samples that are compared share their cells."""
    check_level(level)
    values = [_observed(x, None, name)[0] for name, x in samples.items() if x is not None]
    pooled = np.concatenate(values)
    cells = np.array(TieCells.of(pooled, np.ones(len(pooled)), level))
    parts = np.split(cells, np.cumsum([len(x) for x in values[:-1]], dtype=int), axis=1)
    return [_Steps.of(TieCells(*part), np.ones(part.shape[1]), level) for part in parts]


def quantile_bayes_factor(
    x: Any,
    y: Any = None,
    *,
    prior: Any,
    level: float = 0.5,
    null: float | None = None,
    alternative: str = "two-sided",
    log: bool = False,
) -> float:
    """The Bayes factor against a value of a quantile, or against two samples having the same one.

    It is infinite if the null is impossible: outside the range of `x`, or if the ranges do not overlap.
    On tied data, each observed value stands for its cell, which reaches halfway to its neighbours.

    Args:
        x: A sample.
        y: A second sample, to compare with it.
        prior: A proper NumPyro distribution: of the quantile under the alternative, or for two samples, of
            each one's and of the common one.
        level: Which quantile.
        null: For one sample, the value to test.
        alternative: For one sample, `"greater"` or `"less"` keeps only that side of the prior.
        log: Gives its logarithm, which cannot overflow.
    """
    if prior is None or type(prior).__name__ == "ImproperUniform":
        raise ValueError("a Bayes factor needs a proper prior")
    if alternative not in _SIDES:
        raise ValueError(f"unknown alternative {alternative!r}: {suggestion(str(alternative), _SIDES)}")
    if (y is None) == (null is None) or (y is not None and alternative != "two-sided"):
        raise ValueError("give either null, with any alternative, or a second sample y")
    (steps, *others), mass = _steps_of_each(level, x=x, y=y), _Mass(prior)
    if null is None:
        (other,) = others
        pooled = np.union1d(steps.edges, other.edges)
        common = _Steps(pooled, steps.at(pooled[:-1]) + other.at(pooled[:-1])).log_masses(mass)
        logs = (
            _log_integral(steps.log_masses(mass), "x") + _log_integral(other.log_masses(mass), "y"),
            special.logsumexp(common),
        )
    else:
        side = {"two-sided": (-np.inf, np.inf), "greater": (null, np.inf), "less": (-np.inf, null)}[
            alternative
        ]
        below = (
            0
            if alternative == "two-sided"
            else float(mass._call(supports.cdf, mass.clip(np.array(float(null)))))
        )
        if not (np.isfinite(null) and (share := below if alternative == "less" else 1 - below) > 0):
            raise ValueError(f"the prior gives no mass to the alternative, on that side of {null}")
        logs = special.logsumexp(steps.log_masses(mass, *side)) - np.log(share), steps.at(null)
        if max(logs) == -np.inf:
            raise ValueError("neither the null nor the prior reaches the range of x")
    with np.errstate(over="ignore"):
        return float(np.subtract(*logs) if log else np.exp(np.subtract(*logs)))


def shrink_slopes(model: Model, scale: Any = 0.1, diffuse: float = 100.0) -> Any:
    """For a quantile regression, the prior that draws the levels' slopes together (Yang and He 2012).

    Each level's slopes are those of the first, plus normal noise. Both settings are in units of how far a
    slope must move to shift the fit by one standard deviation of the response, so the data's units do not
    matter.

    Args:
        model: From `jaxel.models.quantile_regression`, with an intercept.
        scale: The noise's standard deviation: one number, or one for each level after the first.
        diffuse: That of every intercept and of the first level's slopes, about a flat fit at the mean.

    Returns:
        A NumPyro multivariate normal distribution.
    """
    from numpyro.distributions import MultivariateNormal

    moments = getattr(getattr(model, "moments", None), "rest", None)
    if not isinstance(moments, QuantileMoments) or len(moments.levels) < 2:
        raise ValueError("shrink_slopes needs a quantile_regression with two or more levels")
    x, y, count = np.asarray(model.data["x"], float), np.asarray(model.data["y"], float), len(moments.levels)
    scales = np.append(
        diffuse, np.broadcast_to(scale, count - 1) if np.size(scale) in (1, count - 1) else np.nan
    )
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise ValueError(f"diffuse and scale must be positive, with one scale or {count - 1}, not {scale!r}")
    if not (constant := np.ptp(x, axis=0) == 0).any():
        raise ValueError("shrink_slopes needs an intercept")
    # The columns say how θ moves for a unit move of the fit at the regressors' mean, or of a whitened slope.
    intercept, slopes = (
        np.where(constant, 1 / np.where(constant, x[0], 1), 0),
        np.eye(x.shape[1])[:, ~constant],
    )
    slopes = (slopes - np.outer(intercept, x.mean(0) @ slopes)) @ np.linalg.inv(
        np.linalg.qr((x - x.mean(0)) @ slopes / len(x) ** 0.5, mode="r")
    )
    loadings = np.diag(scales)
    loadings[:, 0] = diffuse
    root = y.std() * np.hstack(
        [np.kron(diffuse * np.eye(count), intercept[:, None]), np.kron(loadings, slopes)]
    )
    lower = np.transpose(np.linalg.qr(root.T, mode="r"))
    with precision.float64_scope():
        return MultivariateNormal(
            np.tile(y.mean() * intercept, count), scale_tril=lower * np.sign(lower.diagonal())
        )
