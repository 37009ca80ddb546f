"""`jaxel.weighted_estimate`."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxel.runtime import precision
from jaxel.runtime.checks import RowError, suggestion
from jaxel.runtime.cores import default_platform
from jaxel.runtime.functions import Function
from jaxel.runtime.limits import check_memory
from jaxel.runtime.names import entry_names
from jaxel.runtime.padding import pad_rows, padded_size
from jaxel.runtime.status import Status, first_verdict
from jaxel.runtime.stopping import hears_ctrl_c, listening, run_stoppably
from jaxel.weighted.automatic import climbs_to_modes, refined, refined_with_rounding
from jaxel.weighted.candidates import RULES, Rule, propose, weighed
from jaxel.weighted.collapse import WHOLE_INTERVAL, judged, squared_totals
from jaxel.weighted.family import Family, Shape, usable_candidates
from jaxel.weighted.likelihood import (
    AT_THE_GRIDS_END,
    NO_SINGLE_ESTIMATES,
    checked_candidates,
    checked_sample,
)
from jaxel.weighted.result import CollapseWarning, WeightedEstimate
from jaxel.weighted.rounding import Rounded, rounding_width, tabulate

_MOST_CANDIDATES = 10**8
_COPIES_OF_A_CANDIDATE = 10
_PAIRS_WORTH_STOPPING = 2**29
_SHARES_AT_A_GRIDS_END = 6  # An end with this many equal shares of the weight has cut the posterior short.
_WEIGHT_AT_INFINITY = 1e-3
_TOO_MANY_TIES = 1.1  # The mean, over rows, of each one's number of copies.

_MESSAGES = {
    Status.NO_OPTIMUM: AT_THE_GRIDS_END,
    Status.IMPROPER: (
        "the likelihood does not fall away as the parameter grows, so these data do not determine it. If the "
        "parameter has a range, make the density NaN outside it, or give an array of candidates"
    ),
}


class TiesWarning(UserWarning):
    """Tied observations were scored at their nearest neighbour, because the density at a tie is infinite."""


def parameter_names(family: Family, row_shape: Shape) -> tuple[str, ...]:
    return tuple(name for part in family.unknowns(row_shape).items() for name in entry_names(*part))


def _mean_and_sd(candidates: Array, weights: Array) -> tuple[Array, Array]:
    """Measured from the best candidate and in units of the spread, nothing cancels or overflows."""
    best = lax.stop_gradient(candidates[weights.argmax()])
    weights = weights.reshape(-1, *[1] * (candidates.ndim - 1))
    offsets = jnp.where(weights > 0, candidates - best, 0)
    unit = lax.stop_gradient((abs(offsets) * jnp.sqrt(weights)).max(0))
    unit = jnp.where(unit > 0, unit, 1)
    shift = (weights * offsets).sum(0)
    spread = jnp.where(weights > 0, offsets - shift, 0) / unit
    variance = (weights * spread * spread).sum(0)
    return best + shift, jnp.where(variance == 0, 0, unit * jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def _name(source: Rule | Array) -> str:
    return source.name if isinstance(source, Rule) else "array"


def _may_have_ties(source: Rule | Array) -> bool:
    """Refined candidates are all different."""
    if not isinstance(source, Rule) or source.name in ("single", "subsets"):
        return True
    return source.name != "auto" and not source.corrected


def _log_weights(
    x: Array, real: Array, family: Family, source: Rule | Array, key: Any, shape: Shape
) -> tuple[Array, Array]:
    if not isinstance(source, Rule):
        return weighed(x, real, family, source)
    if source.name == "auto":
        return refined(x, real, family, source, precision.as_key(key), shape)
    if source.name != "single":
        return weighed(x, real, family, *propose(x, family, source, precision.as_key(key), shape))
    if (scored := family.single_log_likelihoods(x, real)) is None:
        raise ValueError(NO_SINGLE_ESTIMATES)
    candidates, usable, log_likelihoods = scored
    return candidates, jnp.where(usable, log_likelihoods, -jnp.inf)


def _is_at_the_grids_end(shapes: Array, weights: Array, grid: Array) -> Array:
    at_an_end = jnp.stack([(weights * (shapes == end)).sum() for end in (grid.min(), grid.max())]).max()
    return (len(grid) > 1) & (at_an_end > min(WHOLE_INTERVAL, _SHARES_AT_A_GRIDS_END / len(grid)))


def _is_improper(candidates: Array, weights: Array, positive: np.ndarray) -> Array:
    """Only the range of floating-point numbers has stopped the posterior."""
    sizes, vast = abs(candidates.reshape(len(weights), -1)), float(jnp.finfo(weights.dtype).max) ** 0.94
    return (weights * ((sizes > vast) | (positive & (sizes < 1 / vast))).any(1)).sum() > _WEIGHT_AT_INFINITY


def _summarise(
    x: Array, real: Array, family: Family, name: str, candidates: Array, log_weights: Array, rounding: Array
) -> WeightedEstimate:
    weights, row_shape = jax.nn.softmax(log_weights), x.shape[1:]
    faults = [
        (~jnp.isfinite(x).all(), Status.NON_FINITE),
        (~family.in_support(x).all(), Status.OUTSIDE_SUPPORT),
        ((log_weights == -jnp.inf).all(), Status.ZERO_LIKELIHOOD),
        (~jnp.isfinite(log_weights.max()), Status.NON_FINITE),
    ]
    collapsed = jnp.array(False)
    if name == "single" and family.shape_grid is not None:
        faults.append(
            (_is_at_the_grids_end(candidates[:, -1], weights, family.shape_grid), Status.NO_OPTIMUM)
        )
    if name == "auto":
        faults.append((_is_improper(candidates, weights, family.positive(row_shape)), Status.IMPROPER))
        if family.is_unbounded(row_shape) and not family.has_cells(row_shape):  # Its spikes swallow ties.
            collapsed = squared_totals(x, real.astype(x.dtype)) > _TOO_MANY_TIES * real.sum()
    status = first_verdict(faults, Status.CONVERGED)
    weights = jnp.where(status == Status.CONVERGED, weights, jnp.nan)
    estimate, sd = _mean_and_sd(usable_candidates(candidates)[1], weights)
    ess, names = 1 / (weights**2).sum(), parameter_names(family, row_shape)
    return WeightedEstimate(estimate, sd, ess, collapsed, candidates, weights, status, rounding, names)


@functools.partial(jax.jit, static_argnames=("shape", "stoppable"))
def _weigh(
    x: Array,
    family: Family,
    source: Rule | Array,
    key: Any,
    num_rows: Any,
    shape: Shape,
    stoppable: bool = False,
) -> WeightedEstimate:
    """Rows after `num_rows` are padding, which rules that fit to the rows do not allow.

    `stoppable` code is for `run_stoppably`.
    """
    real, family = jnp.arange(len(x)) < num_rows, precision.cast(family, x.dtype)
    rounding = jnp.asarray(family.width if isinstance(family, Rounded) else jnp.zeros_like(x[0]))
    with listening(stoppable):
        candidates, log_weights = _log_weights(x, real, family, source, key, shape)
    return _summarise(x, real, family, _name(source), candidates, log_weights, rounding)


@functools.partial(jax.jit, static_argnames="shape")
def _weigh_traced(x: Array, family: Family, source: Rule | Array, key: Any, shape: Shape) -> WeightedEstimate:
    if not (isinstance(source, Rule) and source.name == "auto" and family.has_cells(x.shape[1:])):
        return judged(_weigh(x, family, source, key, len(x), shape), _may_have_ties(source))
    family, real = precision.cast(family, x.dtype), jnp.ones(len(x), bool)
    width = rounding_width(lax.stop_gradient(x), family)
    found = refined_with_rounding(x, family, width, source, precision.as_key(key), shape)
    return judged(_summarise(x, real, Rounded(family, width, real), "auto", *found, width), False)


def _warn(result: WeightedEstimate, name: str, has_infinite_ties: bool) -> None:
    if result.collapsed:
        cause = f"the weight has collapsed onto about {result.ess:.1f} distinct candidates"
        if name == "auto" and has_infinite_ties:
            cause = "x has too many tied rows for a density that is infinite at them"
        remedy = "" if name == "auto" else ". candidates='auto' gives them"
        warnings.warn(
            f"{cause}, so there is an estimate but no sd or interval{remedy}", CollapseWarning, stacklevel=5
        )
    if has_infinite_ties and name != "auto":
        message = "x has ties, where the density is infinite; copies are scored at their nearest neighbour"
        warnings.warn(message, TiesWarning, stacklevel=5)


def _prepared(x: np.ndarray, family: Family, name: str, shape: Shape) -> tuple[np.ndarray, Family, int]:
    """The rows to weigh by, their family, and how many of them are not padding."""
    if name == "auto" and (width := rounding_width(x, family)).any() and family.has_cells(x.shape[1:]):
        rows, rounded = tabulate(x, family, width)
        return rows, rounded, len(rows)
    if name in ("single", "array") or (name == "auto" and not climbs_to_modes(family, x.shape[1:], shape)):
        return pad_rows(x, padded_size(len(x))), family, len(x)
    return x, family, len(x)


def _weigh_now(x: Array, family: Family, source: Rule | Array, key: Any, shape: Shape) -> WeightedEstimate:
    name = _name(source)
    padded, likelihood, rows = _prepared(np.asarray(x), family, name, shape)
    count = rows if name == "single" else source.count if isinstance(source, Rule) else len(source)
    is_long = padded.size * count > _PAIRS_WORTH_STOPPING and default_platform() == "cpu" and hears_ctrl_c()
    weigh = functools.partial(_weigh, padded, likelihood, source, key, rows, shape, is_long)
    result = jax.tree.map(precision.fetch, run_stoppably(weigh) if is_long else weigh())
    verdict = Status(int(result.status))
    if verdict == Status.OUTSIDE_SUPPORT:
        row = int(np.argmin(likelihood.in_support(jnp.asarray(x))))
        raise RowError(
            f"x = {x[row]} at ", row, f" is outside the support of {type(family).__name__}", brief=True
        )
    if verdict != Status.CONVERGED:
        raise ValueError(_MESSAGES.get(verdict, verdict.message))
    kept = len(result.weights) * rows // len(padded) if name == "single" else len(result.weights)
    trimmed = dataclasses.replace(result, candidates=result.candidates[:kept], weights=result.weights[:kept])
    result = judged(trimmed, _may_have_ties(source))
    _warn(result, name, family.is_unbounded(x.shape[1:]) and len(np.unique(np.asarray(x), axis=0)) < len(x))
    return jax.tree.map(lambda field: field[()], result)


def _rule(
    name: str,
    x: Any,
    family: Family,
    shape: Shape,
    fit: Callable | None,
    count: int,
    size: int | None,
    corrected: bool,
) -> Rule:
    if name not in RULES:
        raise ValueError(f"unknown candidates {name!r}: {suggestion(name, RULES)}, or give an array")
    makes_no_fits = name == "single" or (name == "auto" and not climbs_to_modes(family, x.shape[1:], shape))
    if makes_no_fits and (fit is not None or size is not None):
        raise ValueError("fit and subset_size need candidates='subsets', 'leave_one_out' or 'bootstrap'")
    if name in ("leave_one_out", "bootstrap") and len(x) < 2:
        raise ValueError(f"too few observations: candidates={name!r} needs at least 2")
    if not (isinstance(count, int | np.integer) and 2 <= count <= _MOST_CANDIDATES):
        raise ValueError(
            f"num_candidates must be a whole number from 2 to {_MOST_CANDIDATES:,}, not {count!r}"
        )
    if name != "single":
        check_memory(_COPIES_OF_A_CANDIDATE * count * math.prod(shape), f"{count:,} candidates")
    if size is not None and not (isinstance(size, int | np.integer) and 1 <= size <= len(x)):
        raise ValueError(f"subset_size must be a whole number from 1 to the {len(x)} rows, not {size!r}")
    return Rule(name, count, size, corrected, None if fit is None else Function.for_one_call(fit, x))


def weighted_estimate(
    x: Any,
    family: Family,
    candidates: Any = "auto",
    key: int | PRNGKeyArray = 0,
    *,
    fit: Callable | None = None,
    num_candidates: int = 2000,
    subset_size: int | None = None,
    corrected: bool = True,
) -> WeightedEstimate:
    """Averages candidate estimates, each weighted by the likelihood that it gives the whole sample.

    This is the estimator of Hossain, Kozubowski and Podgórski (2018). It works in logarithms, needs
    memory proportional to the rows plus the candidates, and is differentiable in `x` and the family.

    Args:
        x: The sample, of shape `(n,)` or `(n, d)`.
        family: Such as `jaxel.families.Cauchy(scale=1.0)`.
        candidates: `"single"` for each observation's own maximum likelihood estimate, as published;
            `"subsets"`, `"leave_one_out"` or `"bootstrap"` for fits to those rows; or an array with a
            candidate to a row. `"auto"` places new candidates where the likelihood is high, and weights
            them to be a posterior whose intervals cover. It takes ties in continuous data as rounding.
        key: An integer seed or a JAX key, for random candidates.
        fit: `fit(rows)` makes a candidate, in JAX or, more slowly, in NumPy. The default is the family's own.
        num_candidates: How many new or random candidates to make.
        subset_size: By default 2, or the fewest rows that determine θ.
        corrected: Leave-one-out and bootstrap fits have already seen the data, so weighting them plainly
            gives intervals that are far too short. False does that all the same.

    Raises:
        ValueError: If `x` is not finite or is outside the family's support, no candidate has a positive
            likelihood, or the data do not determine θ. Under a JAX transformation these are statuses instead.
    """
    x, family, shape = checked_sample(x, family)
    source: Any
    if isinstance(candidates, str):
        source = _rule(candidates, x, family, shape, fit, num_candidates, subset_size, corrected)
    else:
        source = checked_candidates(candidates, shape)
    if precision.is_traced(x, family, source, key):
        return precision.call(functools.partial(_weigh_traced, shape=shape), x, family, source, key)
    return precision.call(functools.partial(_weigh_now, shape=shape), x, family, source, key)
