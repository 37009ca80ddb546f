"""From each replication's quantities to a measure and its Monte Carlo error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxel.studies.storage.sums import Sums

Rows = Float[np.ndarray, " replications"]

_SUBSAMPLES = 400
_LARGEST_SUBSAMPLE = 5000
_ENOUGH_BLOCKS = 200  # With so many, disjoint subsamples give the error to 5%, and far sooner.
_FEW = 10  # Replications.


def _average(sums: Sums) -> tuple[float, float]:
    return sums.mean, sums.sd / math.sqrt(sums.size)


def _root_of_average(sums: Sums) -> tuple[float, float]:
    value, error = _average(sums)
    return math.sqrt(value), error / (2 * math.sqrt(value)) if value else error


def _sd(sums: Sums) -> tuple[float, float]:
    """The error uses the fourth moment, since estimates are often far from normal."""
    size, sd = sums.size, sums.sd
    return sd, sd / 2 * math.sqrt(max(sums.kurtosis - (size - 3) / (size - 1), 0) / size) if sd > 0 else sd


def is_dominated(sums: Sums) -> bool:
    """Whether a few replications make up the variance, so that neither a mean nor its error can be trusted.

    size / kurtosis is their effective number. Of a short run's squared normal errors it is size / 15.
    """
    return sums.size / sums.kurtosis < min(_FEW, 1 + sums.size / 60)


def _median(values: Rows) -> float:
    """Unlike `np.median`, it does not average a finite middle value with an infinite one into NaN."""
    split = np.partition(values, middle := len(values) // 2)  # Far quicker than at two places.
    lower, upper = split[: middle + len(values) % 2].max(), split[middle]
    return float(lower if lower == upper else lower / 2 + upper / 2)


def _distance_from_uniform(values: Rows) -> float:
    gaps = np.sort(values) - np.arange(len(values)) / len(values)
    return float(max(gaps.max(), 1 / len(values) - gaps.min()))


def adjusted_power(p_values: Rows, null_p_values: Rows, alpha: float) -> float:
    """The power at the threshold that rejects exactly `alpha` of the true nulls, with ties broken by lot."""
    threshold = np.quantile(null_p_values, alpha, method="inverted_cdf")
    chance = (alpha - (null_p_values < threshold).mean()) / (null_p_values == threshold).mean()
    return float((p_values < threshold).mean() + chance * (p_values == threshold).mean())


def has_threshold(null_p_values: Rows, alpha: float) -> bool:
    """If more than `alpha` of them are 0, as outside the hull, every threshold rejects too many."""
    return (null_p_values == 0).sum() <= alpha * np.isfinite(null_p_values).sum()


def by_subsampling(statistic: Callable[..., float], *columns: Rows) -> tuple[float, float]:
    """A statistic of the replications in which nothing failed, with the error that its subsamples show."""
    rows = min(map(len, columns))
    table = np.stack([values[:rows] for values in columns])
    if (failed := np.isnan(table).any(0)).any():
        table = table[:, ~failed]
    if (size := table.shape[1]) < 4:
        return statistic(*table) if size else math.nan, math.nan
    rng, part = np.random.default_rng(0), min(size // 2, _LARGEST_SUBSAMPLE)
    if (blocks := min(size // part, _SUBSAMPLES)) >= _ENOUGH_BLOCKS:
        parts, share = np.split(table[:, : blocks * part], blocks, 1), part / size
    else:
        parts = [table[:, rng.choice(size, part, False)] for _ in range(_SUBSAMPLES)]
        share = part / (size - part)
    with np.errstate(invalid="ignore"):  # An infinite median has no error.
        return statistic(*table), float(np.std([statistic(*one) for one in parts], ddof=1) * math.sqrt(share))


class Measure(NamedTuple):
    """By default the mean of its quantity. One with neither function needs a second cell."""

    quantity: str
    of_sums: Callable[[Sums], tuple[float, float]] | None = _average
    """The value and its error, from every replication."""
    of_rows: Callable[[Rows], float] | None = None
    """The value from the rows that are kept, for quantiles and for paired differences."""


def _root_mean(values: Rows) -> float:
    return math.sqrt(values.mean())


MEASURES = {
    "estimate": Measure("estimate"),
    "mean": Measure("estimate"),
    "median": Measure("estimate", None, _median),
    "sd": Measure("estimate", _sd, lambda values: values.std(ddof=1)),
    "bias": Measure("error"),
    "median_bias": Measure("error", None, _median),
    "mse": Measure("squared_error"),
    "rmse": Measure("squared_error", _root_of_average, _root_mean),
    "median_absolute_error": Measure("error", None, lambda errors: _median(abs(errors))),
    "std_error": Measure("std_error"),
    "coverage": Measure("covered"),
    "lower": Measure("lower"),
    "upper": Measure("upper"),
    "length": Measure("length"),
    "median_length": Measure("length", None, _median),
    "size": Measure("rejected"),
    "power": Measure("rejected"),
    "size_adjusted_power": Measure("p_value", None),
    "p_value": Measure("p_value"),
    "posterior_sd": Measure("posterior_sd"),
    "calibration": Measure("posterior_cdf", None, _distance_from_uniform),
    "log_evidence": Measure("log_evidence"),
    "preferred": Measure("preferred"),
    "log_bayes_factor": Measure("log_bayes_factor", None, _median),
    "ess": Measure("ess"),
    "median_ess": Measure("ess", None, _median),
    "rhat": Measure("rhat"),
    "pareto_k": Measure("pareto_k"),
    "acceptance": Measure("acceptance"),
    "divergences": Measure("divergences"),
}
