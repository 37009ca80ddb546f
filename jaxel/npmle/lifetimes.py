"""Right-censored data, checked and put in order, and the product-limit estimate on them."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxel.runtime.checks import RowError, check_row_multipliers, surely
from jaxel.runtime.data import as_vector
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced, numpy_for

# As a share of a time. A day found by subtracting dates such as 2020.25 is off by a tenth of this.
_ROUNDING_ERROR = 1e-9
_DECIMALS = 6


class Lifetimes(NamedTuple):
    """Rows in order of time. At a tie events come first, so those censored then are still at risk."""

    time: Float[AnyArray, " n"]
    events: Float[AnyArray, " n"]
    censored: Float[AnyArray, " n"]
    """Each row's count is in `events` or here."""
    order: Int[AnyArray, " n"]


def rounding_error(time: Float[AnyArray, "..."]) -> Float[AnyArray, "..."]:
    """Times this close are the same time. Different whole numbers never are."""
    relative = max(_ROUNDING_ERROR, 8 * float(np.finfo(time.dtype).eps))
    numpy = numpy_for(time)
    return numpy.minimum(relative * numpy.abs(time), 0.5)


def _with_ties_restored(time: Float[AnyArray, " n"]) -> Float[AnyArray, " n"]:
    """Sorted times, with one value for those that only rounding error has parted.

    The value must pass a user's test `t <= c` when c is the true time. So it is the short decimal that the
    times surround, or else lies just below them all. Without such errors, no time changes.
    """
    numpy = numpy_for(time)
    fixed = lax.stop_gradient(time) if is_traced(time) else time
    is_first = numpy.append(True, ~(numpy.diff(fixed) <= rounding_error(fixed[1:])))
    earliest = numpy.maximum.accumulate(numpy.where(is_first, fixed, -np.inf))
    error, decimal = (fixed - earliest).max(), numpy.round(earliest, _DECIMALS)
    restored = numpy.where(abs(decimal - earliest) <= error, decimal, earliest - error)
    return time + numpy.where(error > 0, restored - fixed, 0)


def _check_codes(event: Float[AnyArray, " n"]) -> None:
    if surely(wrong := (event != 0) & (event != 1)):
        hint = (
            ". If 2 means an event and 1 censored, as in R, pass event == 2"
            if set(event.tolist()) <= {1, 2}
            else ""
        )
        raise RowError(
            "event must be 1 or True for an event and 0 or False if censored, but ",
            wrong.argmax(),
            f" has {event[wrong.argmax()]:g}{hint}",
            brief=True,
        )


def read_lifetimes(time: Any, event: Any, counts: Any) -> Lifetimes:
    """Traced values cannot be refused, so a fault in them makes the counts NaN."""
    time = as_vector(time, "time")
    event = as_vector(event, "event", len(time))
    if counts is not None:
        check_row_multipliers(counts := as_numbers(counts, "counts"), "counts", len(time))
        counts = as_vector(counts, "counts")
    numpy, counts = numpy_for(time, event, counts), 1 if counts is None else counts
    _check_codes(event)
    if surely(~(event * counts).any()):
        raise ValueError(
            "there are no events: every time is censored, so the data say only that lifetimes are longer"
        )
    if is_traced(time, event, counts):
        sound = numpy.isfinite(time) & ((event == 0) | (event == 1)) & (counts >= 0) & (event * counts).any()
        counts = numpy.where(sound, counts, np.nan)
    order = numpy.argsort(time)
    time = numpy.asarray(time)[order]
    if is_traced(time, event) or (np.diff(time) <= rounding_error(time[1:])).any():
        time = _with_ties_restored(time)
        # Sorting on two keys is far slower, so it is kept for ties.
        order = order[numpy.lexsort((-numpy.asarray(event)[order], time))]
    events, censored = (numpy.asarray(values)[order] for values in (event * counts, (1 - event) * counts))
    return Lifetimes(time, events, censored, order)


def from_the_end(values: Float[AnyArray, "... n"]) -> Float[AnyArray, "... n"]:
    """The sum of each entry and those after it."""
    return values[..., ::-1].cumsum(-1)[..., ::-1]


def after(values: Float[AnyArray, "... n"]) -> Any:
    """The sum of the entries after each."""
    return numpy_for(values).concatenate([from_the_end(values[..., 1:]), 0 * values[..., :1]], -1)


def before(cumulative: Float[AnyArray, "... n"], first: float) -> Float[AnyArray, "... n"]:
    """A running sum or product, one row late."""
    return numpy_for(cumulative).concatenate([0 * cumulative[..., :1] + first, cumulative[..., :-1]], -1)


def share(part: AnyArray, whole: AnyArray) -> Any:
    """`part / whole`, for a part that is 0 wherever the whole is."""
    return part / (whole + (whole == 0))


def product_limit(
    events: Float[AnyArray, "... n"], censored: Float[AnyArray, "... n"]
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """At each row: the number at risk, the hazard, and the chance of surviving past it."""
    at_risk = from_the_end(events + censored)
    hazard = share(events, at_risk)
    return at_risk, hazard, (1 - hazard).cumprod(-1)
