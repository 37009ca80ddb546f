"""Likelihood ratio intervals for survival probabilities (Thomas and Grunkemeier 1975), at many times at once.

With r at risk before an event time and a after it, the constrained survival is Π (a + λ) / (r + λ), and the
statistic is 2 Σ [r log(1 + λ/r) - a log(1 + λ/a)], over the event times so far. Done directly, all the times
would cost O(n²). But λ is small beside all except the last few a, so the earlier terms are a power series in
λ, whose coefficients are running sums.

The constrained curve may also drop at the time asked about, where no event was seen. With m still at risk
there, that pays once λ reaches -m, and a drop by the factor exp(-h) adds 2mh to the statistic.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

_RATIO = 0.25  # The series is used for terms with |λ| / a below this.
_POWERS = np.arange(1, 25)
_EVENTS_NEEDED = 24  # Times the critical value: with this many events, λ is within `_RATIO` of their a.
_MAX_STEPS = 200
_ENTRIES_AT_ONCE = 2**18


class _Terms(NamedTuple):
    """For each time: Σ (a⁻ᵐ - r⁻ᵐ) over the early terms, then a and r for the rest, padded with a = r."""

    sums: Float[np.ndarray, "powers times"]
    left: Float[np.ndarray, "window times"]
    at_risk: Float[np.ndarray, "window times"]

    def _series(self, multiplier: np.ndarray, divisors: np.ndarray) -> np.ndarray:
        """Σ_m (-λ)^(m - 1) sums_m / divisor_m."""
        coefficients = self.sums / divisors[:, None]
        return np.polynomial.polynomial.polyval(-multiplier, coefficients, tensor=False)

    def statistic(self, multiplier: np.ndarray) -> np.ndarray:
        late = special.xlog1py(self.at_risk, multiplier / self.at_risk)
        late -= special.xlog1py(self.left, multiplier / np.where(self.left > 0, self.left, np.inf))
        return 2 * (multiplier**2 * self._series(multiplier, _POWERS + 1) + late.sum(0))

    def slope(self, multiplier: np.ndarray) -> np.ndarray:
        late = (self.at_risk - self.left) / ((self.left + multiplier) * (self.at_risk + multiplier))
        return 2 * multiplier * (self._series(multiplier, np.ones(len(_POWERS))) + late.sum(0))

    def log_factor(self, multiplier: np.ndarray) -> np.ndarray:
        """The log of the constrained survival, less that of the early terms' own."""
        late = np.log1p((self.left - self.at_risk) / (self.at_risk + multiplier))
        return multiplier * self._series(multiplier, _POWERS) + late.sum(0)


def _solve(terms: _Terms, critical: np.ndarray, guess: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The λ between 0 and `limit` at which the statistic is critical, by safeguarded Newton on its root."""
    inner, outer = np.zeros_like(guess), limit
    multiplier = np.where(abs(guess) < abs(limit), guess, limit / 2)
    for _ in range(_MAX_STEPS):
        statistic = terms.statistic(multiplier)
        inside = statistic < critical
        inner, outer = np.where(inside, multiplier, inner), np.where(inside, outer, multiplier)
        newton = multiplier + 2 * (np.sqrt(critical * statistic) - statistic) / terms.slope(multiplier)
        following = np.where(
            (newton - inner) * (newton - outer) <= 0,
            newton,
            np.where(np.isinf(outer), 4 * inner, (inner + outer) / 2),
        )
        settled = (
            (abs(statistic - critical) < 1e-7 * critical)
            | (abs(outer - inner) <= 1e-15 * abs(inner))
            | (limit == 0)
        )
        multiplier = following
        if settled.all():
            break
    return multiplier


def _log_lower_end(
    terms: _Terms, critical: np.ndarray, guess: np.ndarray, limit: np.ndarray, exposed: np.ndarray
) -> np.ndarray:
    """As `log_factor`, at the lower end. -λ is at most `limit`, and at most the number still `exposed`."""
    unspent = np.where(exposed < limit, critical - terms.statistic(-exposed), 0)
    drops = unspent > 0
    multiplier = np.where(drops, -exposed, _solve(terms, critical, -guess, np.where(drops, 0, -limit)))
    return terms.log_factor(multiplier) - np.where(drops, unspent / (2 * exposed), 0)


def survival_intervals(
    at_risk: Float[np.ndarray, " k"],
    events: Float[np.ndarray, " k"],
    wanted: Int[np.ndarray, " m"],
    exposed: Float[np.ndarray, " m"],
    critical: Float[np.ndarray, " m"],
) -> Float[np.ndarray, "m 2"]:
    """After the event times numbered in `wanted`, at times when `exposed` are still at risk."""
    # In these units the powers stay within range. The statistic scales with the counts.
    unit = at_risk[0] ** 0.5
    at_risk, events, exposed, critical = (values / unit for values in (at_risk, events, exposed, critical))
    left = np.maximum(at_risk - events, 0)
    usable = slice(len(left) - (left[-1] == 0))
    with np.errstate(all="ignore"):  # The last a may be 0. Its terms are never in the series.
        log_steps = np.log1p(-events / at_risk)
        variances = np.cumsum(events / (at_risk * left))
        log_survival, events_before = np.append(0, log_steps[usable].cumsum()), np.append(0, events.cumsum())

        # Where the series will not do alone, the last terms are taken directly: enough to bound λ.
        enough = _EVENTS_NEEDED * critical
        is_easy = variances[wanted] * left[wanted] ** 2 > enough
        starts = np.where(
            is_easy,
            wanted + 1,
            np.maximum(np.searchsorted(events_before, events_before[wanted + 1] - enough) - 1, 0),
        )
        sums = np.empty((len(_POWERS), len(wanted)))
        for power in _POWERS:
            sums[power - 1] = np.append(
                0, np.cumsum(-np.expm1(power * log_steps[usable]) / left[usable] ** power)
            )[starts]
        reach = np.where(starts > 0, _RATIO * left[starts - 1], np.inf)

        ends = np.empty((len(wanted), 2))
        for group in np.flatnonzero(is_easy), np.flatnonzero(~is_easy):
            window = (wanted[group] + 1 - starts[group]).max(initial=0)
            for part in np.array_split(group, 1 + len(group) * (window + len(_POWERS)) // _ENTRIES_AT_ONCE):
                last, places = wanted[part], starts[part] + np.arange(window)[:, None]
                risk = at_risk[np.minimum(places, last)]
                terms = _Terms(
                    sums[:, part], np.where(places <= last, left[np.minimum(places, last)], risk), risk
                )
                guess = np.where(left[last] > 0, np.sqrt(critical[part] / variances[last]), at_risk[last])
                limit = np.minimum(reach[part], left[last])
                lower = _log_lower_end(terms, critical[part], guess, limit, exposed[part])
                upper = terms.log_factor(_solve(terms, critical[part], guess, reach[part]))
                ends[part] = np.exp(log_survival[starts[part]] + [lower, upper]).T
    return ends
