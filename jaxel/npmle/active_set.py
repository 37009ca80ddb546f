"""The log-concave MLE, by an active-set method.

The log density φ is linear between knots, and maximises Σ w φ(x) - ∫ exp φ. Newton steps on the knots'
values cost O(knots), and a knot is dropped when it stops being a corner. A pass over all the points then
adds a knot to each stretch in which the certificate H(t) = ∫ᵗ (F̂ - F_n) is positive.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxel.numerics.backtracking import backtrack, meets_armijo
from jaxel.runtime.arrays import on_host
from jaxel.runtime.precision import AnyArray, numpy_for

_SERIES_BELOW = 0.25
_SERIES_TERMS = 12
_MAX_PASSES = 500
_SAFE_CHANGE = 0.3  # In φ. A step that changes it by less needs no check.
_SUFFICIENT_SHARE = 0.1
_MAX_STEPS = 1000
_TOLERANCE = 1e-13


def exponential_moment(fall: AnyArray, power: int) -> Any:
    """∫ u^power exp(-fall u) du from 0 to 1, for fall ≥ 0. The closed form cancels where it is small."""
    numpy, small = numpy_for(fall), fall < _SERIES_BELOW
    large = numpy.where(small, 1, fall)
    closed = -numpy.expm1(-large) / large
    for order in range(1, power + 1):
        closed = (order * closed - numpy.exp(-large)) / large
    coefficients = [(-1) ** k / (math.factorial(k) * (k + power + 1)) for k in reversed(range(_SERIES_TERMS))]
    return numpy.where(small, numpy.polyval(numpy.array(coefficients, closed.dtype), fall * small), closed)


def mean_height(left: AnyArray, right: AnyArray) -> Any:
    """Of exp φ on a stretch, given φ at its ends. It is measured from the higher end, so cannot overflow."""
    numpy = numpy_for(left, right)
    return numpy.exp(numpy.maximum(left, right)) * exponential_moment(numpy.abs(left - right), 0)


def _from_the_top(values: Float[np.ndarray, " k"], powers: int) -> list[np.ndarray]:
    """For each stretch, the means of exp φ times 1, u, ..., where u runs from 0 at its higher end to 1."""
    higher = np.maximum(values[:-1], values[1:])
    fall = abs(values[1:] - values[:-1])
    top = np.exp(higher)
    return [top * exponential_moment(fall, power) for power in range(powers)]


def _newton(knots: np.ndarray, values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The Newton direction for the knots' values, and twice the gain that it promises."""
    from scipy.linalg import solveh_banded

    whole, first, second = (np.diff(knots) * moment for moment in _from_the_top(values, 3))
    falling = values[:-1] >= values[1:]

    def at_knots(at_top: np.ndarray, at_bottom: np.ndarray) -> np.ndarray:
        return np.append(np.where(falling, at_top, at_bottom), 0) + np.append(
            0, np.where(falling, at_bottom, at_top)
        )

    gradient = weights - at_knots(whole - first, first)
    direction = solveh_banded(
        [at_knots(whole - 2 * first + second, second), np.append(first - second, 0)],
        gradient,
        lower=True,
        check_finite=False,
    )
    return direction, float(direction @ gradient)


def _corners(knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """How much the slope falls at each inner knot."""
    return -np.diff(np.diff(values) / np.diff(knots))


def _step_length(
    objective: Callable, values: np.ndarray, direction: np.ndarray, gain: float, limit: Any
) -> Any:
    def too_long(length: Any) -> Any:
        after = objective(values + length * direction)
        return ~meets_armijo(-objective(values), -after, length * gain, share=_SUFFICIENT_SHARE)

    with on_host():
        return backtrack(too_long, limit, _SAFE_CHANGE / abs(direction).max())


def _maximise(
    x: np.ndarray, places: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Over concave functions with knots among `places`. `weights` are the data's shares of the knots."""

    def objective(values: np.ndarray) -> float:
        return weights @ values - np.diff(x[places]) @ mean_height(values[:-1], values[1:])

    for _ in range(_MAX_STEPS):
        knots = x[places]
        direction, gain = _newton(knots, values, weights)
        flattening = -_corners(knots, direction)
        room = np.where(flattening > 0, np.maximum(_corners(knots, values), 0) / flattening, np.inf)
        limit = min(1, room.min(initial=1))
        length = _step_length(objective, values, direction, gain, limit)
        values = values + length * direction
        if length == limit < 1:
            j = room.argmin() + 1
            towards_right = (knots[j] - knots[j - 1]) / (knots[j + 1] - knots[j - 1])
            weights[[j - 1, j + 1]] += weights[j] * np.array([1 - towards_right, towards_right])
            places, values, weights = (np.delete(field, j) for field in (places, values, weights))
        elif abs(direction / np.maximum(1, abs(values))).max() < 1e-7 or gain < 1e-24:
            break
    return places, values


def _knot_weights(x: np.ndarray, weights: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each point's weight, shared between the knots on either side."""
    lengths = np.diff(places)
    starts = x[places[:-1]].repeat(lengths)
    right = np.add.reduceat(weights[:-1] * (x[:-1] - starts), places[:-1]) / np.diff(x[places])
    return np.append(np.add.reduceat(weights[:-1], places[:-1]) - right, weights[-1]) + np.append(0, right)


def certificate(
    x: np.ndarray, weights: np.ndarray, places: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, float]:
    """H at each point, and the fitted mass less 1. At the MLE, H ≤ 0, with equality at every knot."""
    heights, gaps = np.interp(x, x[places], values), np.diff(x)
    whole, first = _from_the_top(heights, 2)
    excess = np.cumsum(np.append(0, gaps * whole) - weights)
    within = gaps * np.where(heights[:-1] >= heights[1:], whole - first, first)
    return np.append(0, np.cumsum(gaps * (excess[:-1] + within))), float(excess[-1])


def _with_peaks(x: np.ndarray, places: np.ndarray, integral: np.ndarray) -> np.ndarray:
    """The knots, and in each stretch the point where the certificate fails most, if it does."""
    tops = [start + int(integral[start:stop].argmax()) for start, stop in itertools.pairwise(places.tolist())]
    widths = np.diff(x[places]).clip(max=1)
    failing: np.ndarray = integral[tops] > _TOLERANCE * widths
    peaks = np.compress(failing, tops)
    return np.union1d(places, peaks)


def fit_knots(
    x: Float[np.ndarray, " n"], weights: Float[np.ndarray, " n"]
) -> tuple[Int[np.ndarray, " k"], Float[np.ndarray, " k"]]:
    """The knots' places among the distinct, sorted `x`, and φ there. The weights add up to 1."""
    places = wider = np.array([0, len(x) - 1])
    values, seen = np.full(2, -np.log(x[-1] - x[0])), set()
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):  # A step that overflows is halved.
        for _ in range(_MAX_PASSES):
            places, values = _maximise(
                x, wider, np.interp(x[wider], x[places], values), _knot_weights(x, weights, wider)
            )
            if (key := places.tobytes()) in seen:  # Only rounding is left.
                break
            seen.add(key)
            integral = certificate(x, weights, places, values)[0]
            integral -= np.interp(x, x[places], integral[places])  # Removes the rounding of the running sums.
            wider = _with_peaks(x, places, integral)
            if len(wider) == len(places):
                break
    return places, values
