"""The function of a lifetime whose mean is wanted, and whether censored data identify that mean."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxel.npmle.lifetimes import rounding_error
from jaxel.runtime import precision
from jaxel.runtime.checks import surely
from jaxel.runtime.functions import Function
from jaxel.runtime.names import entry_names
from jaxel.runtime.precision import AnyArray, as_numbers, numpy_for

Of = Callable | Sequence[Callable] | Mapping[str, Callable] | None

# Where `of` is tried after the last time, in lengths of the follow-up: closely at first, then ever further.
_LATER = np.r_[np.linspace(0, 2, 128, endpoint=False), np.geomspace(2, 1e12, 64)]


class Estimand(NamedTuple):
    values: Float[AnyArray, "n d"]
    """At each row's time, or for a survivor, beyond it."""
    names: list[str]
    unidentified: Bool[AnyArray, ""]
    """Whether some survivor has no one value. That takes traced data: others are refused."""


def _values(of: Any, time: Float[AnyArray, " n"]) -> tuple[Float[AnyArray, "n d"], list[str]]:
    """Each function of each time, and their names."""
    if not all(map(callable, jax.tree.leaves(of, callable))):
        raise ValueError("of must be a function of an array of times, or a list or dict of such functions")

    def evaluate(function: Callable) -> Any:
        try:
            return precision.call(function, time)
        except jax.errors.UnexpectedTracerError:  # It closes over a traced value.
            return precision.call(lambda read, time: read(time), Function.read(function, time), time)

    found = (
        evaluate(of)
        if callable(of)
        else {k: evaluate(f) for k, f in of.items()}
        if isinstance(of, Mapping)
        else list(map(evaluate, of))
    )
    parts = (
        list(found.values())
        if isinstance(found, Mapping)
        else found
        if isinstance(found, list | tuple)
        else [found]
    )
    columns = [as_numbers(part, "the result of `of`") for part in parts]
    if not columns or any(column.ndim not in (1, 2) or len(column) != len(time) for column in columns):
        raise ValueError(
            f"of must give a row for each of the {len(time)} times, not shapes {[c.shape for c in columns]}"
        )
    values = numpy_for(columns).column_stack(columns)
    if isinstance(found, Mapping) and len(found) == values.shape[1]:
        return values, list(map(str, found))
    return values, entry_names("mean", values.shape[1:] if values.shape[1] > 1 else ())


def estimand(
    of: Of,
    time: Float[AnyArray, " n"],
    ends: Float[AnyArray, " groups"],
    survivors: Bool[AnyArray, "groups n"],
) -> Estimand:
    """`survivors` are the rows censored at their group's largest time, which is in `ends`."""
    numpy = numpy_for(time, survivors)
    if of is None:  # Groups share the horizon, or their difference would be one of follow-up.
        horizon = numpy.where(survivors, time, np.inf).min()
        return Estimand(numpy.minimum(time, horizon)[:, None], ["mean"], np.array(False))
    values, names = _values(of, time)
    if surely(~survivors.any()):
        return Estimand(values, names, np.array(False))

    follow_up = numpy.maximum(numpy.abs(time).max(), np.finfo(time.dtype).tiny ** 0.5)
    just_after = numpy.maximum(rounding_error(ends), 4 * np.finfo(time.dtype).eps * follow_up)
    later = (ends + just_after)[:, None] + follow_up * _LATER.astype(time.dtype)
    with np.errstate(all="ignore"):
        beyond = _values(of, later.ravel())[0].reshape(*later.shape, -1)
        numpy = numpy_for(beyond, survivors)
        size = numpy.maximum(abs(numpy.nan_to_num(values, posinf=0, neginf=0)).max(0), abs(beyond[:, 0]))
        is_constant = (numpy.abs(beyond - beyond[:, :1]) <= rounding_error(size)[:, None]).all(1)
    varies = ~is_constant & numpy.any(survivors, 1)[:, None]
    if surely(varies):
        group = min(np.flatnonzero(varies.any(1)), key=lambda group: ends[group])
        raise ValueError(
            f"the largest time{' of one group' * (len(ends) > 1)}, {ends[group]:.6g}, was censored, and `of` "
            f"varies beyond it, so the data do not identify {names[varies[group].argmax()]!r}. Restrict the "
            f"function, as in lambda t: jnp.minimum(t, {ends[group]:.6g})"
        )
    values = numpy.where(
        numpy.any(survivors, 0)[:, None], numpy.asarray(beyond)[survivors.argmax(0), 0], values
    )
    return Estimand(values, names, varies.any())
