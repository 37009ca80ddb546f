"""`jaxel.solve` and its result."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxel.dual.careful import is_pinned
from jaxel.dual.derivatives import safe_index
from jaxel.dual.divergences import EL
from jaxel.dual.eager import solve_on_host
from jaxel.dual.matrix import Matrix
from jaxel.dual.methods import Method, as_method, check_takes_support
from jaxel.dual.regularized import Regularized
from jaxel.dual.root import Problem, Root, all_probabilities, find_root, log_ratio_of
from jaxel.runtime import precision
from jaxel.runtime.batches import over_batch
from jaxel.runtime.checks import check_finite, check_row_multipliers
from jaxel.runtime.limits import check_columns, check_memory
from jaxel.runtime.precision import AnyArray
from jaxel.runtime.status import NumericalError, Status

_LARGEST_DRIFT = 1e-6


class Solution(eqx.Module):
    """The weights that balance `g`, with a leading axis for each batch axis.

    Attributes:
        log_ratio: log R, at most 0. It is -inf if infeasible, and NaN after a failure.
        multiplier: λ. EL has p_i = 1 / (n (1 + λ'g_i)); ET and ETEL have p_i ∝ exp(λ'g_i).
            It is NaN unless converged, and 0 for a column that depends on earlier ones.
        rank: The rank of `g` with any support, which is the statistic's degrees of freedom.
        status: A `jaxel.Status`, as an integer.
    """

    log_ratio: Float[Array, "*batch"]
    multiplier: Float[Array, "*batch q"]
    rank: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    method: Method = eqx.field(static=True)
    _g: Float[AnyArray, "*#batch n q"] = eqx.field(repr=False)
    _counts: Float[AnyArray, "*#batch n"] | None = eqx.field(repr=False)
    _support: Float[AnyArray, "*#batch m q"] | None = eqx.field(repr=False)

    @property
    def statistic(self) -> Float[Array, "*batch"]:
        """-2 log R."""
        if isinstance(self.log_ratio, jax.Array):
            return precision.call(lambda log_ratio: 0 - 2 * log_ratio, self.log_ratio)
        return 0 - 2 * self.log_ratio  # The subtraction avoids a negative zero.

    @property
    def probabilities(self) -> Float[Array, "*batch n"]:
        """Each row's probability, its count included, then those of any rows of the support or the method.

        They are computed when read, from the same `g`.
        """
        arguments = self._g, self._counts, self._support, self.multiplier, self.log_ratio
        probabilities, drift = precision.call(functools.partial(_probabilities, self.method), *arguments)
        # Keeping a copy of g would cost a good part of the solve, so check that it is still the same g.
        if isinstance(self.log_ratio, np.ndarray | np.generic) and (drift > _LARGEST_DRIFT).any():
            raise ValueError("g or counts was changed in place after the solve; solve again, or pass a copy")
        return probabilities

    @property
    def support_probability(self) -> Float[Array, "*batch"]:
        """The probability that the rows of the support carry together."""
        rows = 0 if self._support is None else self._support.shape[-2]
        return precision.call(lambda p: p[..., p.shape[-1] - rows :].sum(-1), self.probabilities)


@functools.partial(jax.jit, static_argnums=0)
def _probabilities(
    method: Method, g: Array, counts: Array | None, support: Array | None, multiplier: Array, log_ratio: Array
) -> tuple[Array, Array]:
    """Also gives how far these rows now are from having `log_ratio`, beyond what rounding explains."""

    def of_one(
        g: Array, counts: Array | None, support: Array | None, multiplier: Array, log_ratio: Array
    ) -> tuple[Array, Array]:
        given = Problem(g, counts, support=support)
        problem, divergence = given.under(method)
        rows = Matrix.of(problem.g, problem.counts)
        signed = divergence.multiplier_sign * multiplier
        index = safe_index(rows, signed, divergence)
        if problem.counts is not None and isinstance(divergence, EL):  # These add all but nothing to the sum.
            index = jnp.where(is_pinned(problem.counts, index), 0, index)
        recomputed = log_ratio_of(problem, divergence, signed, divergence.totals(rows, index))
        # Compared as Σ ρ, which is bounded where a Euclidean log ratio grows without limit.
        gap = divergence.criterion(-2 * recomputed, problem.size) - divergence.criterion(
            -2 * log_ratio, problem.size
        )
        drift = abs(gap) / (1 + rows.total(abs(problem.g) @ abs(multiplier)))
        drift = jnp.where(
            jnp.isfinite(log_ratio) & (not isinstance(method, Regularized)),
            jnp.nan_to_num(drift, nan=jnp.inf),
            0,
        )
        return all_probabilities(given, method, multiplier), drift

    return over_batch(of_one, [g, counts, support, multiplier, log_ratio], ranks=[2, 1, 2, 1, 0])


@functools.partial(jax.jit, static_argnums=0)
def _find_roots(method: Method, g: Array, counts: Array | None, support: Array | None) -> Root:
    def of_one(g: Array, counts: Array | None, support: Array | None) -> Root:
        return find_root(Problem(g, counts, support=support), method)

    return over_batch(of_one, [g, counts, support], ranks=[2, 1, 2])


def _find_roots_now(method: Method, g: AnyArray, counts: AnyArray | None, support: AnyArray | None) -> Root:
    devices = g.devices() if isinstance(g, jax.Array) else set()
    if len(devices) > 1 or any(device.platform != "cpu" for device in devices):
        return _find_roots(method, g, counts, support)
    counts, support = (None if values is None else np.asarray(values) for values in (counts, support))
    root = solve_on_host(np.asarray(g), counts, support, method)
    return jax.device_put(root, g.device if g.committed else None) if isinstance(g, jax.Array) else root


def _checked(g: Any, counts: Any) -> tuple[AnyArray, AnyArray | None]:
    g = precision.as_numbers(g, "g")
    if g.ndim == 0:
        raise ValueError("g must have shape (n,) or (..., n, q), with a row per observation, but is a scalar")
    if g.ndim == 1:
        g = g[:, None]
    if 0 in g.shape[-2:]:
        raise ValueError(f"g has no {'rows' if g.shape[-2] == 0 else 'columns'}: its shape is {g.shape}")
    check_columns(g.shape[-1], "the number of moments", "The rows of g are the observations")
    check_memory(3 * g.shape[-2] * g.shape[-1], "solving")
    if counts is not None:
        counts = precision.as_numbers(counts, "counts")
        check_row_multipliers(counts, "counts", g.shape[-2])
        try:
            np.broadcast_shapes(g.shape[:-2], counts.shape[:-1])
        except ValueError:
            raise ValueError(
                f"the batch axes of g {g.shape} and counts {counts.shape} do not match"
            ) from None
    return g, counts


def _checked_support(support: Any, g: AnyArray, counts: AnyArray | None) -> AnyArray | None:
    support, q = precision.as_numbers(support, "support"), g.shape[-1]
    if support.ndim == 1 and q == 1:
        support = support[:, None]
    if support.ndim < 2 or support.shape[-1] != q:
        raise ValueError(
            f"support must have shape (..., m, {q}), the moments of each possible row, not {support.shape}"
        )
    try:
        np.broadcast_shapes(g.shape[:-2], () if counts is None else counts.shape[:-1], support.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of support {support.shape} do not match those of g or counts"
        ) from None
    return support if support.shape[-2] else None


def solve(g: Any, method: str | Method = "el", counts: Any = None, *, support: Any = None) -> Solution:
    """Finds the probabilities nearest to uniform under which the rows of `g` have mean zero.

    Args:
        g: Moments of shape `(..., n, q)`, or `(n,)` for one moment. Leading axes are a batch.
        method: `"el"`, `"et"`, `"etel"`, `"hellinger"`, `"euclidean"`, `"adjusted"`, `"balanced"`,
            `"regularized"`, or a `jaxel.Divergence` or `jaxel.Augmentation`.
        counts: Frequencies of shape `(..., n)`: a row with count k stands for k rows.
        support: For EL, rows of shape `(..., m, q)` that were not observed but may carry probability.
            The answer is the limit as their counts fall to 0.

    Returns:
        A `Solution`, differentiable to any order in `g`, `counts` and `support`. If balance would leave an
        observed row no probability, because 0 is outside the convex hull or on its edge, the status is
        `INFEASIBLE`, the log ratio -inf and its gradient 0.

    Raises:
        ValueError: For a wrong shape, negative counts, or NaN in a single problem. In a batch or
            under a JAX transformation a faulty problem gets a status instead.
        NumericalError: If a single problem can be proved neither feasible nor infeasible.
    """
    method = as_method(method)
    g, counts = _checked(g, counts)
    if support is not None:
        check_takes_support(method)
        support = _checked_support(support, g, counts)
    traced = precision.is_traced(g, counts, support)
    find = _find_roots if traced else _find_roots_now
    root: Root = precision.call(functools.partial(find, method), g, counts, support)
    if not traced and root.status.ndim == 0:
        _raise_on_failure(root.status, g, support)
    return Solution(*root, method, g, counts, support)


def _raise_on_failure(status: Int[AnyArray, ""], g: Float[AnyArray, "n q"], support: AnyArray | None) -> None:
    verdict = Status(int(status))
    if verdict == Status.NON_FINITE:
        check_finite(g, "g")
        if support is not None:
            check_finite(support, "support")
    if verdict not in (Status.CONVERGED, Status.INFEASIBLE):
        raise NumericalError(verdict.message)
