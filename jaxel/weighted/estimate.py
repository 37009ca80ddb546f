"""`jaxel.weighted_estimate` and its result."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxel.runtime import precision
from jaxel.runtime.checks import check_level
from jaxel.runtime.padding import pad_rows, padded_size
from jaxel.runtime.status import Status
from jaxel.weighted.families import Family
from jaxel.weighted.likelihood import checked


class WeightedEstimate(eqx.Module):
    """Candidates with weights proportional to their likelihoods. Together they are a discrete posterior.

    Attributes:
        estimate: The weighted mean of the candidates.
        sd: Their weighted standard deviation.
        ess: 1 / Σ weights², the number of candidates that count. Below about 5, `sd` and `interval`
            understate the uncertainty.
        status: A `jaxel.Status`, as an integer. Unless it is `CONVERGED`, the numbers are NaN.
    """

    estimate: Float[Array, "*batch"]
    sd: Float[Array, "*batch"]
    ess: Float[Array, "*batch"]
    candidates: Float[Array, "*batch m"]
    weights: Float[Array, "*batch m"]
    status: Int[Array, "*batch"]

    def interval(self, level: float = 0.95) -> Float[Array, "*batch 2"]:
        """The central interval of the weighted candidates. Both ends are candidates."""
        check_level(level)
        return precision.call(_central_interval, self.candidates, self.weights, (1 - level) / 2)


def _central_interval(candidates: Array, weights: Array, tail: float) -> Array:
    numpy = np if isinstance(weights, np.ndarray) else jnp  # NumPy spares an eager call a compilation.
    order = numpy.argsort(candidates, axis=-1)
    below = numpy.cumsum(numpy.take_along_axis(weights, order, -1), -1)
    ranks = numpy.stack([(below < share * below[..., -1:]).sum(-1) for share in (tail, 1 - tail)], -1)
    ends = numpy.take_along_axis(candidates, numpy.take_along_axis(order, ranks, -1), -1)
    return numpy.where(numpy.isnan(below[..., -1:]), numpy.nan, ends)


@jax.jit
def _weigh(x: Array, family: Family, given: Array | None, num_rows: int | Array) -> WeightedEstimate:
    """Rows after `num_rows` are padding."""
    real = jnp.arange(len(x)) < num_rows
    candidates = family.single_estimates(x) if given is None else given
    usable = jnp.isfinite(candidates) & (real if given is None else True)
    finite = jnp.where(usable, candidates, candidates[usable.argmax()])
    log_likelihoods = jnp.where(usable, family.log_likelihoods(x, real, finite), -jnp.inf)

    faults = {
        Status.NON_FINITE: ~jnp.isfinite(x).all() | jnp.isnan(candidates).any(),
        Status.OUTSIDE_SUPPORT: ~family.in_support(x).all(),
        Status.ZERO_LIKELIHOOD: (log_likelihoods == -jnp.inf).all(),
    }
    otherwise = jnp.where(jnp.isfinite(log_likelihoods.max()), Status.CONVERGED, Status.NON_FINITE)
    status = jnp.select(list(faults.values()), list(map(int, faults)), otherwise).astype(jnp.int32)
    weights = jnp.where(status == Status.CONVERGED, jax.nn.softmax(log_likelihoods), jnp.nan)

    # Measured from the best candidate and in units of the spread, nothing cancels or overflows.
    best = jax.lax.stop_gradient(finite[log_likelihoods.argmax()])
    offsets = jnp.where(weights > 0, finite - best, 0)
    unit = jax.lax.stop_gradient((abs(offsets) * jnp.sqrt(weights)).max())
    unit = jnp.where(unit > 0, unit, 1)
    shift = (weights * offsets).sum()
    spread = (offsets - shift) / unit
    variance = (weights * spread * spread).sum()
    sd = jnp.where(variance == 0, 0, unit * jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    return WeightedEstimate(best + shift, sd, 1 / (weights**2).sum(), candidates, weights, status)


def _weigh_now(x: Array, family: Family, given: Array | None) -> WeightedEstimate:
    rows = len(x)
    result = jax.device_get(_weigh(pad_rows(np.asarray(x), padded_size(rows)), family, given, rows))
    verdict = Status(int(result.status))
    if verdict == Status.OUTSIDE_SUPPORT:
        row = int(np.argmin(family.in_support(x)))
        raise ValueError(f"x = {x[row]} at row {row} is outside the support of {type(family).__name__}")
    if verdict != Status.CONVERGED:
        raise ValueError(verdict.message)
    kept = rows if given is None else len(given)
    return jax.tree.map(lambda field: np.array(field[:kept] if field.ndim else field)[()], result)


def weighted_estimate(
    x: Any, family: Family, candidates: Any = "auto", key: int | PRNGKeyArray = 0
) -> WeightedEstimate:
    """Averages candidate estimates, each weighted by the likelihood that it gives the whole sample.

    This is the estimator of Hossain, Kozubowski and Podgórski (2018). It works in logarithms, needs
    memory proportional to the rows plus the candidates, and is differentiable in `x` and the family.

    Args:
        x: The sample, of shape `(n,)`.
        family: Such as `jaxel.families.Cauchy(scale=1.0)`.
        candidates: An array, or `"single"` (which `"auto"` picks) for each observation's own maximum
            likelihood estimate.
        key: For random candidates. None of the choices above is random.

    Raises:
        ValueError: If `x` is not finite or is outside the family's support, or no candidate has a
            positive likelihood. Under a JAX transformation these are statuses instead.
    """
    x, given = checked(x, family, candidates)
    if precision.is_traced(x, family, given):
        return precision.call(_weigh, x, family, given, len(x))
    return precision.call(_weigh_now, x, family, given)
