"""From each replication's quantities to a measure and its Monte Carlo error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Moments(NamedTuple):
    """A count, a mean and sums of powers about it. Merging these never cancels, as raw sums would."""

    size: float = 0
    mean: float = 0.0
    second: float = 0.0
    third: float = 0.0
    fourth: float = 0.0

    @classmethod
    def of(cls, values: Float[np.ndarray, " replications"]) -> "Moments":
        if not len(values):
            return cls()
        with np.errstate(all="ignore"):  # An unbounded interval has an infinite mean length.
            deviations = values - (mean := values.mean())
            squares = deviations * deviations
            sums = squares.sum(), (squares * deviations).sum(), (squares * squares).sum()
        return cls(len(values), float(mean), *map(float, sums))

    def merge(self, other: "Moments") -> "Moments":
        if not self.size or not other.size:
            return self if self.size else other
        size = self.size + other.size
        mean = self.size / size * self.mean + other.size / size * other.mean
        second = third = fourth = 0.0
        for part in self, other:
            d = part.mean - mean
            second += part.second + part.size * d * d
            third += part.third + d * (3 * part.second + part.size * d * d)
            fourth += part.fourth + d * (4 * part.third + d * (6 * part.second + part.size * d * d))
        return Moments(size, mean, second, third, fourth)


KeptValues = Callable[[], Float[np.ndarray, " kept"]]


def _average(moments: Moments, kept: KeptValues) -> tuple[float, float]:
    size = moments.size
    return moments.mean, math.sqrt(moments.second / (size - 1) / size) if size > 1 else math.nan


def _root_of_average(moments: Moments, kept: KeptValues) -> tuple[float, float]:
    value, error = _average(moments, kept)
    return math.sqrt(value), error / (2 * math.sqrt(value)) if value else error


def _sd(moments: Moments, kept: KeptValues) -> tuple[float, float]:
    """The error uses the fourth moment, since estimates are often far from normal."""
    size = moments.size
    if size < 2 or not moments.second:
        return (math.nan, math.nan) if size < 2 else (0.0, 0.0)
    sd, kurtosis = (
        math.sqrt(moments.second / (size - 1)),
        size * moments.fourth / moments.second / moments.second,
    )
    return sd, sd / 2 * math.sqrt(max(kurtosis - (size - 3) / (size - 1), 0) / size)


def _median(moments: Moments, kept: KeptValues) -> tuple[float, float]:
    """The error is a quarter of the distribution-free interval that spans two standard errors each way."""
    values = kept()
    reach = min(0.5, 1 / math.sqrt(len(values)))
    low, middle, high = np.quantile(values, [0.5 - reach, 0.5, 0.5 + reach])
    return float(middle), float(high - low) / 4 if len(values) > 1 else math.nan


class Measure(NamedTuple):
    quantity: str
    summarise: Callable[[Moments, KeptValues], tuple[float, float]] = _average


MEASURES = {
    "estimate": Measure("estimate"),
    "mean": Measure("estimate"),
    "median": Measure("estimate", _median),
    "sd": Measure("estimate", _sd),
    "bias": Measure("error"),
    "mse": Measure("squared_error"),
    "rmse": Measure("squared_error", _root_of_average),
    "coverage": Measure("covered"),
    "lower": Measure("lower"),
    "upper": Measure("upper"),
    "length": Measure("length"),
    "size": Measure("rejected"),
    "power": Measure("rejected"),
    "p_value": Measure("p_value"),
    "posterior_sd": Measure("posterior_sd"),
    "ess": Measure("ess"),
    "rhat": Measure("rhat"),
    "divergences": Measure("divergences"),
}
