"""The result of `weighted_estimate`."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

import jaxel
from jaxel.runtime import precision
from jaxel.runtime.batches import over_batch
from jaxel.runtime.checks import check_level, suggestion
from jaxel.runtime.limits import check_memory
from jaxel.runtime.status import Status
from jaxel.runtime.text import html_table, rounded, text_table
from jaxel.weighted.family import Family, in_blocks
from jaxel.weighted.likelihood import checked_sample
from jaxel.weighted.rounding import tabulate


class CollapseWarning(UserWarning):
    """So few candidates carry the weight that they say nothing about the estimate's uncertainty."""


class WeightedEstimate(eqx.Module):
    """Weighted candidates, which together are a discrete posterior. θ is a scalar or a vector.

    Attributes:
        estimate: The weighted mean of the candidates.
        sd: Their weighted standard deviation.
        ess: 1 / Σ weights², the number of candidates that count. Tied candidates count once.
        collapsed: Whether too few do. Then only `estimate` is given: `sd`, intervals, quantiles, the
            density and draws are NaN.
        status: A `jaxel.Status`, as an integer. Unless it is `CONVERGED`, every number is NaN.
        rounding: The step to which each coordinate of the sample was taken to be rounded, or 0.
        names: One for each entry of θ.
    """

    estimate: Float[Array, "*batch_and_p"]
    sd: Float[Array, "*batch_and_p"]
    ess: Float[Array, "*batch"]
    collapsed: Bool[Array, "*batch"]
    candidates: Float[Array, "*batch_m_and_p"]
    weights: Float[Array, "*batch m"]
    status: Int[Array, "*batch"]
    rounding: Float[Array, "*batch_and_d"]
    names: tuple[str, ...] = eqx.field(static=True)

    def _each(self, function: Any, *arguments: Any) -> Array:
        """`function(candidates, weights, sd, ess, *arguments)` for each sample and each entry of θ."""
        return precision.call(
            functools.partial(_each, function), self.candidates, self.weights, self.sd, self.ess, *arguments
        )

    def quantile(self, probabilities: Any) -> Array:
        """Each entry's weighted quantiles, on the last axes. They are always candidates."""
        if not (np.min(probabilities) >= 0 and np.max(probabilities) <= 1):
            raise ValueError(f"probabilities must be between 0 and 1, not {probabilities}")
        return self._each(_quantiles, np.asarray(probabilities, float))

    def interval(self, level: float = 0.95) -> Array:
        """Each entry's central interval, with the two ends on the last axis."""
        check_level(level)
        return self.quantile([(1 - level) / 2, (1 + level) / 2])

    def density(self, points: Any) -> Array:
        """Each entry's marginal density at `points`: Gaussian kernels of width 1.06 sd ESS^(-1/5)."""
        return self._each(_density, precision.as_numbers(points, "points"))

    def draws(self, size: int = 1000, key: int | PRNGKeyArray = 0) -> Array:
        """Candidates drawn with replacement by their weights, in place of the candidates' axis."""
        check_memory(2 * size * np.size(self.estimate), f"{size:,} draws")
        return precision.call(functools.partial(_draws, size), self.candidates, self.weights, self.sd, key)

    def relative_likelihood(self, points: Any, x: Any, family: Family, name: str | None = None) -> Array:
        """The likelihood that weighs candidates, at `points` of one entry of θ, as a share of the highest.

        Other entries stay at their estimates. `name` says which moves, and is the first by default.
        """
        x, family, shape = checked_sample(x, family)
        if shape != np.shape(self.estimate):
            raise ValueError(
                f"x and family give θ the shape {shape}, but the estimate has {np.shape(self.estimate)}"
            )
        if name is not None and name not in self.names:
            raise ValueError(f"{name!r} is not a parameter: {suggestion(str(name), self.names)}")
        points, entry = precision.as_numbers(points, "points").ravel(), self.names.index(name) if name else 0
        if np.any(self.rounding):
            x, family = tabulate(np.asarray(x), family, np.asarray(self.rounding))
        return precision.call(_relative_likelihood, x, family, self.estimate, entry, points)

    def plot(self, ax: Any = None, kind: str | None = None, **options: Any) -> Any:
        """Draws `"candidates"` or `"intervals"` of `jaxel.plots`, and returns the axes.

        The default is the candidates, or the intervals for over nine parameters or for several on one `ax`.
        `options` go to that function: `x=` and `family=` add the likelihood.
        """
        return jaxel.plots.kinds.of_weighted_estimate(self, ax, kind, options)

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of one estimate should know."""
        steps = ", ".join(f"{step:.6g}" for step in np.ravel(self.rounding))
        notes = {
            f"The sample has ties, so it is taken as rounded to steps of {steps}.": np.any(self.rounding),
            "The weight has collapsed, so there is no interval.": self.collapsed,
        }
        return tuple(note for note, applies in notes.items() if applies)

    def _cells(self) -> tuple[str, list[list[str]], list[str]]:
        if precision.is_traced(self) or np.ndim(self.status):
            return f"WeightedEstimate({', '.join(self.names)}; weights of shape {self.weights.shape})", [], []
        if self.status != Status.CONVERGED:
            return f"weighted estimate: {Status(int(self.status)).message}", [], []
        table = [["", "estimate", "sd", "2.5%", "97.5%"]]
        numbers = np.c_[np.ravel(self.estimate), np.ravel(self.sd), np.reshape(self.interval(), (-1, 2))]
        for name, row in zip(self.names, numbers, strict=True):
            table.append([name, *(rounded(number, row[1]) for number in row)])
        heading = f"weighted estimate: {len(self.weights)} candidates, effective number {self.ess:.1f}"
        return heading, table, list(self.notes)

    def __str__(self) -> str:
        return text_table(*self._cells())

    def _repr_html_(self) -> str:
        return html_table(*self._cells())


@jax.jit
def _relative_likelihood(x: Array, family: Family, estimate: Array, entry: int, points: Array) -> Array:
    moves = jnp.arange(estimate.size) == entry
    thetas = jnp.where(moves, points[:, None], estimate.ravel()).reshape(-1, *estimate.shape)
    values = precision.cast(family, x.dtype).log_likelihoods(x, jnp.ones(len(x), bool), thetas)
    values = jnp.where(jnp.isnan(values), -jnp.inf, values)  # Such as at a negative scale.
    return jnp.exp(values - values.max())


@functools.partial(jax.jit, static_argnums=0)
def _each(function: Any, candidates: Array, weights: Array, sd: Array, ess: Array, *arguments: Any) -> Array:
    if candidates.ndim > weights.ndim:
        candidates, weights, ess = candidates.mT, weights[..., None, :], ess[..., None]

    def of_one(*fields: Array) -> Array:
        return jnp.where(jnp.isnan(fields[2]), jnp.nan, function(*fields, *arguments))

    return over_batch(of_one, [candidates, weights, sd, ess], ranks=[1, 1, 0, 0])


def _quantiles(candidates: Array, weights: Array, sd: Array, ess: Array, probabilities: Array) -> Array:
    order = jnp.argsort(jnp.where(weights > 0, candidates, jnp.inf), stable=False)
    below = jnp.cumsum(weights[order])
    rank = (below < probabilities[..., None] * below[-1]).sum(-1)
    return candidates[order[jnp.minimum(rank, (weights > 0).sum() - 1)]]


def _density(candidates: Array, weights: Array, sd: Array, ess: Array, points: Array) -> Array:
    width, centres = 1.06 * sd * ess**-0.2, jnp.where(weights > 0, candidates, 0)

    def of_block(block: Array) -> Array:
        return (weights * jnp.exp(-(((block[:, None] - centres) / width) ** 2) / 2)).sum(1)

    return in_blocks(of_block, points.ravel(), len(centres)).reshape(points.shape) / (
        width * math.sqrt(2 * math.pi)
    )


@functools.partial(jax.jit, static_argnums=0)
def _draws(size: int, candidates: Array, weights: Array, sd: Array, key: Any) -> Array:
    def of_one(candidates: Array, weights: Array, sd: Array) -> Array:
        return jnp.where(
            jnp.isnan(sd), jnp.nan, jax.random.choice(precision.as_key(key), candidates, (size,), p=weights)
        )

    extra = candidates.ndim - weights.ndim
    return over_batch(of_one, [candidates, weights, sd], ranks=[1 + extra, 1, extra])
