"""Quantiles, exact and smoothed."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxel.dual.methods import Method, as_method
from jaxel.models.likelihood import evaluate
from jaxel.models.model import Model
from jaxel.models.sampling import Sampling
from jaxel.models.ties import LARGEST_HEAP, sharing_ties
from jaxel.runtime.checks import surely
from jaxel.runtime.data import as_vector
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced, numpy_for


class _Below(eqx.Module):
    """1{x ≤ θ} - level. With a bandwidth, the step is an integrated Epanechnikov kernel."""

    level: Float[AnyArray, "*levels"]
    bandwidth: Float[AnyArray, ""] | None

    def __call__(self, theta: Float[Array, "*levels"], x: Float[Array, ""]) -> Float[Array, "*levels"]:
        if self.bandwidth is None:
            return (x <= theta) - self.level
        u = jnp.clip((theta - x) / self.bandwidth, -1, 1)
        return 0.5 + u * (3 - u**2) / 4 - self.level


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_ratio(method: Method, careful: bool, model: Model, flat: Array) -> tuple[Array, Array]:
    root = sharing_ties(model, flat).root(flat, method, careful)
    return root.log_ratio, root.status


class Quantiles(Model):
    """Observations equal to θ may count on either side of it."""

    def log_ratio(self, theta: Any, method: str | Method = "el") -> Float[Array, ""]:
        return evaluate(_log_ratio, self, theta, as_method(method))


def is_quantile(model: Model) -> bool:
    """Whether it is from `quantile`, with no further moments."""
    return isinstance(model.moments.rest, _Below)


def levels_of(model: Model) -> Float[AnyArray, "*levels"]:
    return model.moments.arrays.level


def has_exact_test(model: Model) -> bool:
    """Smoothing is no help on a heap of ties, so there it is ignored."""
    if not is_quantile(model) or model.sampling.clustered or model.sampling.sampling_weights is not None:
        return False
    return model.moments.arrays.bandwidth is None or model.traits.heaped


def _is_heaped(x: np.ndarray, counts: np.ndarray, level: np.ndarray) -> bool:
    """Whether one value near a quantile has a large share of the spread of the number below it."""
    values, places = np.unique(x, return_inverse=True)
    heaps, size, levels = np.bincount(places, counts), counts.sum(), level.reshape(-1, 1)
    if len(values) == size:
        return False
    spread, below = np.sqrt(size * levels * (1 - levels)), heaps.cumsum()
    near = (below >= size * levels - 3 * spread) & (below - heaps <= size * levels + 3 * spread)
    return bool((near & (heaps - 1 > LARGEST_HEAP * spread)).any())


def sample_quantile(x: Float[AnyArray, " n"], weights: Float[AnyArray, " n"], level: Any) -> AnyArray:
    """The smallest observation with at least that share of the weight at or below it."""
    numpy = numpy_for(x, weights, level)
    order = numpy.argsort(x)
    below = numpy.cumsum(numpy.asarray(weights)[order])
    reached = level * below[-1] * (1 - 4 * float(jnp.finfo(below.dtype).eps))  # 0.7 × 10 rounds above 7.
    return numpy.asarray(x)[order][numpy.searchsorted(below, reached)]


def quantile(x: Any, level: Any = 0.5, bandwidth: float | str | None = None, **options: Any) -> Model:
    """A quantile of `x`, with moments 1{x ≤ θ} - level. The ends of its interval are observations.

    Args:
        x: Observations of shape `(n,)`.
        level: A probability, or several.
        bandwidth: Smooths the step over this distance on each side (Chen and Hall 1993), which gives
            gradients and coverage nearer to nominal. `"auto"` is a robust standard deviation over √n.
        **options: As for `Model`.
    """
    x, level = as_vector(x, "x"), as_numbers(level, "level")
    if level.ndim > 1 or surely(~((level > 0) & (level < 1))):
        raise ValueError(f"level must be between 0 and 1, or a list of such numbers, not {level}")
    labels = [f"quantile[{i if is_traced(level) else level[i]:g}]" for i in range(level.size * level.ndim)]
    options.setdefault("names", labels or "quantile")
    unsolved = Sampling.read(len(x), options.get("counts"), options.get("sampling_weights"), None, None)
    counts, weights = (
        np.ones(len(x)) if w is None else w for w in (unsolved.counts, unsolved.sampling_weights)
    )

    width: Any = bandwidth
    if isinstance(bandwidth, str) and bandwidth == "auto":
        lower, upper = sample_quantile(x, counts * weights, np.array([0.25, 0.75]))
        width = (upper - lower) / 1.349 / counts.sum() ** 0.5
    if width is not None:
        width = as_numbers(width, "bandwidth")
        if width.ndim or surely(~((width > 0) & (width < np.inf))):
            raise ValueError(f"bandwidth must be a positive number, but {bandwidth!r} gives {width}")
    model = Quantiles(_Below(level, width), x, sample_quantile(x, counts * weights, level), **options)
    heaped = not is_traced(x, counts, level) and _is_heaped(*map(np.asarray, (x, counts, level)))
    # Even a smoothed step has too few rows within its bandwidth to give a standard error.
    return model.knowing(
        smooth=False, init_is_estimate=width is None and not model.parameters.bounded, heaped=heaped
    )
