"""The Kaplan-Meier estimate of a survival function."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool, Float

import jaxel
from jaxel.npmle.lifetimes import Lifetimes, from_the_end, product_limit, read_lifetimes, rounding_error
from jaxel.runtime.checks import check_level, suggestion, surely
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced, numpy_for
from jaxel.runtime.text import html_table

if TYPE_CHECKING:
    import pandas as pd

_ROUNDING = 1e-12  # A survival of exactly one half may be computed a little above it.
_CALIBRATIONS = ("auto", "chi2")
_SMALL_SAMPLE = 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class KaplanMeier:
    """The result of `kaplan_meier`. `survival` and `quantile` can be traced; the intervals cannot.

    If the largest time was censored, the data say nothing of later times. The curve then keeps its last
    value, its intervals reach down to 0, and a quantile that the curve does not reach is infinite.
    """

    _lifetimes: Lifetimes
    _survival: Float[AnyArray, " n"]

    @property
    def largest_censored(self) -> Bool[AnyArray, ""]:
        return self._survival[..., -1] > 0

    def survival(self, t: Any) -> Float[AnyArray, "..."]:
        """P(T > t), for a time or an array of them."""
        t = as_numbers(t, "t")
        numpy = numpy_for(self, t)
        passed = numpy.searchsorted(self._lifetimes.time, t + rounding_error(t), side="right")
        return numpy.where(
            numpy.isnan(t + self._survival[-1]), np.nan, numpy.append(1, self._survival)[passed]
        )[()]

    def quantile(self, probability: Any = 0.5) -> Float[AnyArray, "..."]:
        """The first time at which P(T ≤ t) reaches `probability`. By default the median."""
        remaining = _remaining(probability)
        numpy = numpy_for(self, remaining)
        slack = max(_ROUNDING, 10 * float(np.finfo(self._survival.dtype).eps))
        reached = numpy.searchsorted(-self._survival, -remaining * (1 + slack))
        return (numpy.append(self._lifetimes.time, np.inf)[reached] + 0 * self._survival[-1])[()]

    def _event_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct event times, and the numbers at risk and of events at each."""
        if is_traced(self):
            raise ValueError(
                "these intervals cannot be traced; fit censored_mean(time, event, of=lambda t: t > t0)"
            )
        time, events, censored = (np.asarray(values, float) for values in self._lifetimes[:3])
        firsts = np.flatnonzero(np.append(True, np.diff(time) > 0))
        at_risk, totals = (
            np.asarray(product_limit(events, censored)[0])[firsts],
            np.add.reduceat(events, firsts),
        )
        # Rounding in fractional counts must not leave anyone at risk after the last event.
        totals = np.where(np.isclose(totals, at_risk, 1e-12, 0), at_risk, totals)
        return time[firsts][totals > 0], at_risk[totals > 0], totals[totals > 0]

    @property
    def times(self) -> Float[np.ndarray, " k"]:
        """The distinct event times, where the curve drops."""
        return self._event_table()[0]

    @property
    def censored_times(self) -> Float[np.ndarray, " c"]:
        """The distinct times at which someone was censored."""
        return np.unique(np.asarray(self._lifetimes.time, float)[np.asarray(self._lifetimes.censored) > 0])

    def _exposed(self, t: Float[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
        """How many are still at risk after any events at t."""
        time, events, censored = (np.asarray(values, float) for values in self._lifetimes[:3])
        later_events = np.append(from_the_end(events), 0)[
            np.searchsorted(time, t + rounding_error(t), "right")
        ]
        return (
            later_events + np.append(from_the_end(censored), 0)[np.searchsorted(time, t - rounding_error(t))]
        )

    def _critical_values(self, t: Float[np.ndarray, " m"], level: float) -> Float[np.ndarray, " m"]:
        """χ²'s, except where the statistic takes too few values to follow it."""
        from scipy import special

        size = float((self._lifetimes.events + self._lifetimes.censored).sum())
        critical = np.full(len(t), special.chdtri(1, 1 - level))
        if 1 < size < _SMALL_SAMPLE:
            is_binomial = t <= self.censored_times.min(initial=np.inf)
            critical[is_binomial] = special.fdtri(1, size - 1, level)
        # If none or all have failed, this gives the exact one-sided binomial bound.
        return np.where(np.isin(self.survival(t), (0, 1)), -2 * np.log1p(-level), critical)

    def confint(
        self, t: Any = None, level: float = 0.95, calibration: str = "auto"
    ) -> Float[np.ndarray, "... 2"]:
        """Pointwise likelihood ratio intervals for P(T > t), by default at each of `times`.

        `calibration="chi2"` gives Thomas and Grunkemeier's, which let the curve drop only at event times,
        and so are (1, 1) before the first. `"auto"` differs only where few have failed or few are at risk.
        """
        from scipy import special

        from jaxel.npmle.thomas_grunkemeier import survival_intervals

        check_level(level)
        if calibration not in _CALIBRATIONS:
            raise ValueError(f"unknown calibration {calibration!r}: {suggestion(calibration, _CALIBRATIONS)}")
        times, at_risk, events = self._event_table()
        t = times if t is None else np.asarray(as_numbers(t, "t"))
        points, places = np.unique(t, return_inverse=True)
        if calibration == "auto":
            exposed, critical = self._exposed(points), self._critical_values(points, level)
        else:
            exposed, critical = (
                np.full(len(points), each) for each in (np.inf, special.chdtri(1, 1 - level))
            )
        last_event = np.searchsorted(times, points + rounding_error(points), side="right") - 1
        late, ends = last_event >= 0, np.ones((len(points), 2))
        ends[late] = survival_intervals(at_risk, events, last_event[late], exposed[late], critical[late])
        ends[~late, 0] = np.exp(-critical[~late] / (2 * exposed[~late]))
        return np.where(np.isnan(t)[..., None], np.nan, ends[places.reshape(t.shape)])

    def band(self, level: float = 0.95, calibration: str = "auto") -> tuple[np.ndarray, np.ndarray]:
        """The start of follow-up and each distinct time, and the interval from each to the next."""
        observed = np.union1d(self.times, self.censored_times)
        starts = np.append(0 if observed[0] >= 0 else -np.inf, observed)
        within = np.r_[-np.inf, observed[:-1] / 2 + observed[1:] / 2, np.inf]
        return starts, self.confint(within, level, calibration)

    def quantile_confint(
        self, probability: Any = 0.5, level: float = 0.95, calibration: str = "auto"
    ) -> Float[np.ndarray, "... 2"]:
        """[lower, upper): the times at which P(T ≤ t) = `probability` is accepted."""
        remaining, (starts, ends) = np.asarray(_remaining(probability)), self.band(level, calibration)
        times, (lower, upper) = np.append(starts, np.inf), ends.T
        first = np.searchsorted(-np.minimum.accumulate(lower), -remaining)
        past_last = np.searchsorted(-np.maximum.accumulate(upper[::-1])[::-1], -remaining, side="right")
        return np.stack([times[first], times[past_last]], -1)

    def summary(self, level: float = 0.95, calibration: str = "auto") -> "pd.DataFrame":
        """At each event time: `at_risk`, `events`, `survival`, and the `lower` and `upper` ends for it."""
        import pandas as pd

        (times, at_risk, events), (lower, upper) = (
            self._event_table(),
            self.confint(None, level, calibration).T,
        )
        columns = {
            "at_risk": at_risk,
            "events": events,
            "survival": self.survival(times),
            "lower": lower,
            "upper": upper,
        }
        frame = pd.DataFrame(columns, pd.Index(times, name="time"))
        frame.attrs = {"largest_censored": bool(self.largest_censored)}
        return frame

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draws `jaxel.plots.survival`, and returns the axes."""
        return jaxel.plots.survival(self, ax=ax, **options)

    def _repr_html_(self) -> str | None:
        if is_traced(self) or self._survival.ndim > 1 or np.isnan(float(self._survival[-1])):
            return None
        heading, *notes = repr(self).splitlines()
        rows = [
            [f"{time:.6g}", f"{at_risk:.10g}", f"{events:.10g}", *(f"{value:.3f}" for value in chances)]
            for time, at_risk, events, *chances in self.summary().itertuples()
        ]
        return html_table(heading, [["time", "at risk", "events", "survival", "2.5%", "97.5%"], *rows], notes)

    def __repr__(self) -> str:
        if is_traced(self) or self._survival.ndim > 1:
            return f"KaplanMeier(shape {self._survival.shape})"
        time, events, censored, _ = self._lifetimes
        rows = f"{events.sum():.10g} events, {censored.sum():.10g} censored"
        text = f"Kaplan-Meier: {rows}, median {self.quantile():.6g}"
        if self.largest_censored:
            text += (
                f"\nThe largest time, {time[censored > 0][-1]:.6g}, was censored: the curve stops at "
                f"{self._survival[-1]:.3g}, so only a restricted mean can be estimated."
            )
        return text


def _remaining(probability: Any) -> AnyArray:
    probability = as_numbers(probability, "probability")
    if surely(~((probability > 0) & (probability < 1))):
        raise ValueError(
            f"probability must be between 0 and 1, such as 0.5 for the median, not {probability}"
        )
    return 1 - probability


def kaplan_meier(time: Any, event: Any, counts: Any = None) -> KaplanMeier:
    """The product-limit estimate. Those censored at an event's time count as at risk for it.

    Args:
        time: Of the event, or of censoring.
        event: 1 or True where the event was seen, and 0 or False where the time is censored.
        counts: Frequencies: a row with count k stands for k rows.
    """
    lifetimes = read_lifetimes(time, event, counts)
    return KaplanMeier(lifetimes, product_limit(lifetimes.events, lifetimes.censored)[2])
