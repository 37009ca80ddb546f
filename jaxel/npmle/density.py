"""The maximum likelihood estimate of a log-concave density in one dimension."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

import jaxel
from jaxel.npmle.active_set import certificate, fit_knots, mean_height
from jaxel.runtime import precision
from jaxel.runtime.checks import check_row_multipliers, surely
from jaxel.runtime.data import as_vector
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced, numpy_for
from jaxel.runtime.status import NumericalError
from jaxel.runtime.text import html_table

_LARGEST_VIOLATION = 1e-8
_SAME_POINT = 1e-13  # As a share of the mean absolute deviation.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LogConcave:
    """The result of `log_concave`. Its functions take a number or an array, and can be traced.

    Attributes:
        knots: The observations at which the log density bends, and the two extremes. Beyond those it is -inf.
        knot_values: The log density at the knots. It is linear between them.
        violation: How far the fit is from its optimality certificate, as a share of the data's range.
    """

    knots: Float[np.ndarray, " k"]
    knot_values: Float[np.ndarray, " k"]
    violation: float

    @property
    def mode(self) -> float:
        """A highest point of the density."""
        return self.knots[self.knot_values.argmax()]

    def _arrays(self, values: AnyArray) -> tuple[Any, AnyArray, AnyArray, AnyArray]:
        """The library to use with `values`, the knots, the log density there, and the cdf there."""
        numpy = numpy_for(self, values)
        masses = (self.knots[1:] - self.knots[:-1]) * mean_height(self.knot_values[:-1], self.knot_values[1:])
        below = numpy_for(masses).append(0, masses.cumsum() / masses.sum())
        return numpy, *(numpy.asarray(field, values.dtype) for field in (self.knots, self.knot_values, below))

    def log_density(self, t: Any) -> Float[AnyArray, "..."]:
        t = as_numbers(t, "t")
        numpy, knots, values, _ = self._arrays(t)
        return numpy.where((t < knots[0]) | (t > knots[-1]), -np.inf, numpy.interp(t, knots, values))[()]

    def density(self, t: Any) -> Float[AnyArray, "..."]:
        log_density = self.log_density(t)
        return numpy_for(log_density).exp(log_density)

    def cdf(self, t: Any) -> Float[AnyArray, "..."]:
        t = as_numbers(t, "t")
        numpy, knots, values, below = self._arrays(t)
        inside = numpy.clip(t, knots[0], knots[-1])
        left = numpy.searchsorted(knots[1:-1], inside, side="right")
        partial = (inside - knots[left]) * mean_height(values[left], numpy.interp(inside, knots, values))
        return numpy.where(t >= knots[-1], 1, numpy.minimum(below[left] + partial, 1))[()]

    def quantile(self, probability: Any) -> Float[AnyArray, "..."]:
        probability = as_numbers(probability, "probability")
        if surely(~((probability >= 0) & (probability <= 1))):
            raise ValueError(f"probability must be between 0 and 1, not {probability}")
        numpy, knots, values, below = self._arrays(probability)
        left = numpy.searchsorted(below[1:-1], probability)
        # From the stretch's higher end, since the density at the other may have underflowed.
        top = left + (values[left + 1] > values[left])
        slope = (values[left + 1] - values[left]) / (knots[left + 1] - knots[left])
        flat_distance = (probability - below[top]) * numpy.exp(-values[top])
        growth = numpy.maximum(slope * flat_distance, -1 + float(np.finfo(slope.dtype).epsneg))
        distance = flat_distance * numpy.where(growth == 0, 1, numpy.log1p(growth) / (growth + (growth == 0)))
        inner = numpy.clip(knots[top] + distance, knots[left], knots[left + 1])
        return numpy.where(probability == 0, knots[0], numpy.where(probability == 1, knots[-1], inner))[()]

    def sample(self, key: int | PRNGKeyArray = 0, n: int = 1) -> Float[AnyArray, " n"]:
        """`n` independent draws."""
        return self.quantile(precision.uniform(key, n))

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draws `jaxel.plots.log_concave`, and returns the axes. `x=` adds the observations."""
        return jaxel.plots.log_concave(self, ax=ax, **options)

    def _repr_html_(self) -> str:
        columns = np.c_[self.knots, self.density(self.knots), self.cdf(self.knots)]
        rows = [[f"{knot:.6g}", f"{height:.4g}", f"{below:.4f}"] for knot, height, below in columns]
        return html_table(repr(self), [["knot", "density", "cdf"], *rows])

    def __repr__(self) -> str:
        if is_traced(self):
            return f"LogConcave({len(self.knots)} knots)"
        support = f"{self.knots[0]:.6g} to {self.knots[-1]:.6g}"
        return f"LogConcave({len(self.knots)} knots from {support}, mode {self.mode:.6g})"


def log_concave(x: Any, counts: Any = None) -> LogConcave:
    """The most likely density for `x` among all whose logarithm is concave. It needs no bandwidth.

    The number of knots depends on the data, so the fit itself cannot be traced.

    Args:
        x: Observations of shape `(n,)`, with at least two distinct values.
        counts: Frequencies, or any weights: only their proportions matter.

    Raises:
        NumericalError: If the fit does not satisfy its optimality certificate.
    """
    if is_traced(x, counts):
        raise ValueError("log_concave cannot be traced, since its number of knots depends on the data")
    x = np.asarray(as_vector(x, "x"), float)
    counts = np.ones(len(x)) if counts is None else as_numbers(counts, "counts")
    check_row_multipliers(counts, "counts", len(x))
    counts = np.asarray(as_vector(counts, "counts"), float)
    points, places = np.unique(x[counts > 0], return_inverse=True)
    if len(points) < 2:
        raise ValueError(
            f"a log-concave density needs at least two distinct values, but x has only {points[0]:g}"
        )
    weights = np.bincount(places, counts[counts > 0] / counts.sum())

    centre = points[np.searchsorted(weights.cumsum(), 0.5)]
    spread = weights @ abs(points - centre)
    scaled = (points - centre) / spread
    distinct = np.flatnonzero(np.append(True, np.diff(scaled) > _SAME_POINT))  # Such as 0.3 and 0.1 + 0.2.
    scaled, weights = scaled[distinct], np.add.reduceat(weights, distinct)
    places, values = fit_knots(scaled, weights)

    integral, excess_mass = certificate(scaled, weights, places, values)
    violation = max(abs(excess_mass), max(integral.max(), abs(integral[places]).max()) / np.ptp(scaled))
    if not violation <= _LARGEST_VIOLATION:
        raise NumericalError(
            f"the log-concave fit misses its optimality certificate by {violation:.1e}; "
            "look for extreme values or counts"
        )
    starts = distinct[places[:-1]]
    knots = np.append(points[starts], points[-1])
    return LogConcave(knots, values - np.log(spread), float(violation))
