"""Variance, skewness, kurtosis and correlation. Each is a plain sample moment, with divisor n."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxel.dual.root import Problem
from jaxel.models.model import Model
from jaxel.models.traits import POSITIVE, REAL, chance_of_none
from jaxel.runtime.arrays import product
from jaxel.runtime.checks import surely
from jaxel.runtime.data import as_vector
from jaxel.runtime.precision import AnyArray, numpy_for

_ROWS_PER_LARGE_POWER = 200
_RANGES = {"variance": POSITIVE, "kurtosis": (-2.0, np.inf), "correlation": (-1.0, 1.0)}


def _model(moments: Any, data: Any, init: dict[str, Any], options: dict[str, Any]) -> Model:
    options.setdefault("names", list(init))
    flat = numpy_for(init).stack(list(init.values()))
    ranges = tuple(_RANGES.get(name.partition("_")[0], REAL) for name in init)
    return Model(moments, data, flat, **options).knowing(smooth=True, unique_root=True, ranges=ranges)


def _standardised(x: Float[AnyArray, " n"], name: str) -> Float[AnyArray, " n"]:
    if surely(x.min() == x.max()):
        raise ValueError(f"{name} does not vary, so it cannot be standardised")
    return (x - x.mean()) / x.std()


def _first_two(theta: Float[Array, " 2"], x: Float[Array, ""]) -> tuple[Array, ...]:
    return x - theta[0], (x - theta[0]) ** 2 - theta[1]


def variance(x: Any, **options: Any) -> Model:
    """The `mean` and `variance` of `x`. Options are as for `Model`."""
    x = as_vector(x, "x")
    return _model(_first_two, x, {"mean": x.mean(), "variance": x.var()}, options)


def _kurtoses(problem: Problem, columns: int) -> Float[Array, " columns"]:
    """Of the first moments, which are deviations from the means."""
    squares = problem.g[:, :columns] ** 2
    return problem.size * product(problem.row_counts, squares**2) / product(problem.row_counts, squares) ** 2


@dataclasses.dataclass(frozen=True)
class _LeastForShape:
    """A sample without its rare large values hides how much its skewness and kurtosis vary.

    So their variance is at least that of normal data, or less by a power of the kurtosis for lighter tails.
    """

    normal_variance: float
    power: int
    """It keeps the floor just under the true variance for uniform data."""

    def __call__(self, theta: Float[Array, " 3"], problem: Problem) -> Float[Array, " 3"]:
        lightness = jnp.minimum(_kurtoses(problem, 1)[0] / 3, 1) ** self.power
        doubt = chance_of_none(problem.size / _ROWS_PER_LARGE_POWER)
        return jnp.zeros_like(theta).at[2].set(self.normal_variance / problem.size * lightness * doubt)


def _with_third(theta: Float[Array, " 3"], x: Float[Array, ""]) -> tuple[Array, ...]:
    return *_first_two(theta, x), (x - theta[0]) ** 3 - theta[2] * theta[1] ** 1.5


def skewness(x: Any, **options: Any) -> Model:
    """The `mean`, `variance` and `skewness` of `x`."""
    x = as_vector(x, "x")
    init = {"mean": x.mean(), "variance": x.var(), "skewness": (_standardised(x, "x") ** 3).mean()}
    return _model(_with_third, x, init, options).knowing(least_variances=_LeastForShape(6, 3))


def _with_fourth(theta: Float[Array, " 3"], x: Float[Array, ""]) -> tuple[Array, ...]:
    return *_first_two(theta, x), (x - theta[0]) ** 4 - (theta[2] + 3) * theta[1] ** 2


def kurtosis(x: Any, **options: Any) -> Model:
    """The `mean`, `variance` and excess `kurtosis` of `x`, which is 0 for a normal distribution."""
    x = as_vector(x, "x")
    init = {"mean": x.mean(), "variance": x.var(), "kurtosis": (_standardised(x, "x") ** 4).mean() - 3}
    return _model(_with_fourth, x, init, options).knowing(least_variances=_LeastForShape(24, 6))


def _with_product(theta: Float[Array, " 5"], pair: Float[Array, " 2"]) -> tuple[Array, ...]:
    deviations, variances = pair - theta[:2], theta[2:4]
    covariance = theta[4] * jnp.sqrt(variances[0]) * jnp.sqrt(variances[1])
    return deviations, deviations**2 - variances, deviations[0] * deviations[1] - covariance


def _least_for_correlation(theta: Float[Array, " 5"], problem: Problem) -> Float[Array, " 5"]:
    """Fisher's variance, unless the sample is large enough to hold rows in which both values are extreme."""
    kurtoses = _kurtoses(problem, 2)
    variance = (1 - theta[4] ** 2) ** 2 / problem.size
    return jnp.zeros_like(theta).at[4].set(variance * chance_of_none(problem.size / kurtoses.prod()))


def correlation(x: Any, y: Any, **options: Any) -> Model:
    """Pearson's `correlation`, after the nuisances `mean_x`, `mean_y`, `variance_x`, `variance_y`."""
    x = as_vector(x, "x")
    y = as_vector(y, "y", len(x))
    init = {"mean_x": x.mean(), "mean_y": y.mean(), "variance_x": x.var(), "variance_y": y.var()}
    init["correlation"] = (_standardised(x, "x") * _standardised(y, "y")).mean()
    pairs = numpy_for(x, y).stack([x, y], 1)
    return _model(_with_product, pairs, init, options).knowing(least_variances=_least_for_correlation)
