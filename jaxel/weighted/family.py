"""What the estimator asks of a parametric family."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxel.runtime import precision
from jaxel.runtime.padding import in_groups
from jaxel.runtime.stopping import stoppable_map

Sample = Float[Array, "n *d"]
Parameter = Float[Array, "*p"]
Candidates = Float[Array, "m *p"]
PerRow = Float[Array, " n"]
PerCandidate = Float[Array, " m"]
Real = Bool[Array, " n"]
Shape = tuple[int, ...]

CELL_POINTS = (np.arange(16) + 0.5) / 16
"""Where a density is averaged over a cell, as shares of its width."""

_PAIRS_AT_ONCE = 2**20


def in_blocks(function: Callable[[Array], Any], items: Array, cost: int) -> Any:
    """`function(items)`, for few enough at a time to bound the memory, in the gradient too."""
    blocks = min(-(-len(items) * cost // _PAIRS_AT_ONCE), len(items))
    if blocks == 1:
        return function(items)
    parts = stoppable_map(jax.checkpoint(function), in_groups(items, -(-len(items) // blocks)))
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[: len(items)], parts)


def real_mean(x: Sample, real: Real) -> Array:
    return jnp.tensordot(real.astype(x.dtype) / real.sum().astype(x.dtype), x, 1, precision="highest")


def known(value: Any, name: str, positive: bool = False, most_axes: int = 1) -> Any:
    """A family's known parameter, checked. Scalars stay Python floats, which take on the data's dtype."""
    if value is None:
        return None
    value = precision.as_numbers(value, name)
    if value.ndim > most_axes:
        raise ValueError(f"{name} has too many axes: its shape is {value.shape}")
    if precision.is_traced(value):
        return value
    value = np.asarray(value, float)
    if not (np.isfinite(value).all() and (not positive or (value > 0).all())):
        raise ValueError(f"{name} must be {'positive and ' if positive else ''}finite, not {value}")
    return value if value.ndim else float(value)


def known_covariance(value: Any) -> Any:
    """A positive definite matrix, or a variance that every coordinate has."""
    cov = known(value, "cov", positive=np.ndim(value) == 0, most_axes=2)
    if np.ndim(cov) and not precision.is_traced(cov):
        square = cov.ndim == 2 and cov.shape[0] == cov.shape[1] and (cov.diagonal() > 0).all()
        unit = cov / np.outer(*[np.sqrt(cov.diagonal())] * 2) if square else cov
        if not (square and np.allclose(unit, unit.T) and np.linalg.eigvalsh(unit)[0] > 0):
            raise ValueError(f"cov must be a symmetric, positive definite matrix, not {cov.tolist()}")
    return cov


def whitener(cov: Any, d: int, dtype: Any) -> Float[Array, "d d"]:
    """The inverse of the Cholesky factor."""
    identity = jnp.eye(d, dtype=dtype)
    if jnp.ndim(cov) == 0:
        return identity / jnp.sqrt(cov)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(cov), identity, lower=True)


def whitened(deviations: Float[Array, "*rows d"], matrix: Float[Array, "d d"]) -> list[Array]:
    """Each whitened coordinate. Written out, this fuses with what follows; a matrix product would not."""
    return [sum(matrix[i, j] * deviations[..., j] for j in range(i + 1)) for i in range(len(matrix))]  # type: ignore[misc]


def length(coordinates: list[Array]) -> Array:
    """The Euclidean norm, with a finite gradient at 0."""
    if len(coordinates) == 1:
        return abs(coordinates[0])
    squared: Any = sum(coordinate**2 for coordinate in coordinates)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def cell_average(log_density: Callable[[Sample], Array], x: Sample, width: Any) -> Array:
    """The log of the mean density over the cell around each value. No cell's probability exceeds 1."""
    values = jax.vmap(lambda point: log_density(x + (point - 0.5) * width))(CELL_POINTS.astype(x.dtype))
    return jnp.minimum(log_mean_exp(values), -jnp.log(width))


def log_mean_exp(values: Float[Array, "points *rest"]) -> Float[Array, "*rest"]:
    """Over the first axis. Where every value is -inf, the gradient is 0."""
    is_possible = (values > -jnp.inf).any(0)
    total = jax.nn.logsumexp(jnp.where(is_possible, values, 0), 0)
    return jnp.where(is_possible, total - math.log(len(values)), -jnp.inf)


class Family(eqx.Module):
    """A density with unknown parameters θ, which is a scalar or a vector."""

    @property
    def rough_value(self) -> Any:
        """Of θ, from a user whose parameters may be other than locations and scales."""
        return None

    @property
    def shape_grid(self) -> Any:
        """If θ ends with a shape that one observation does not determine, those that `"single"` tries."""
        return None

    def at_shape(self, shape: Array) -> "Family":
        """For a family with a `shape_grid`: the same likelihood, of the rest of θ."""
        raise NotImplementedError

    def read(self, row_shape: Shape) -> "Family":
        """With any function of the user's as it is now, for observations of this shape."""
        return self

    def log_density(self, x: Any, theta: Any) -> PerRow:
        """The log density of each row of `x`."""
        x = precision.as_numbers(x, "x")
        self.unknowns(x.shape[1:])
        rows = precision.call(
            _log_density,
            self.read(x.shape[1:]),
            x if x.ndim else x[None],
            precision.as_numbers(theta, "theta"),
        )
        return rows if x.ndim else rows[0]

    def mle(self, x: Any) -> Parameter:
        """The maximum likelihood estimate."""
        x = precision.as_numbers(x, "x")
        self.unknowns(x.shape[1:])
        return precision.call(_mle, self.read(x.shape[1:]), x)

    @abc.abstractmethod
    def unknowns(self, row_shape: Shape) -> dict[str, Shape]:
        """The name and shape of each part of θ, for observations of this shape. Also checks that shape."""

    @abc.abstractmethod
    def log_terms(self, x: Sample, theta: Parameter) -> PerRow:
        """The pure core of `log_density`."""

    @abc.abstractmethod
    def single_estimates(self, x: Sample) -> Candidates | None:
        """The maximum likelihood estimate from each observation alone, or None if there is no such thing."""

    @abc.abstractmethod
    def fit(self, x: Sample) -> Parameter:
        """A good estimate that is quick to compute; it makes the candidates of subsets and resamples."""

    def maximiser(self, x: Sample) -> Parameter:
        """The pure core of `mle`."""
        return self.fit(x)

    def guesses(self, x: Sample) -> Candidates:
        """Rough candidates from a few rows. Searches start from them."""
        return self.fit(x)[None] if (singles := self.single_estimates(x)) is None else singles

    def has_cells(self, row_shape: Shape) -> bool:
        """Whether the law is continuous, so that ties show rounding, and `log_cell_terms` allows for that."""
        return False

    def log_cell_terms(self, x: Sample, theta: Parameter, width: Any) -> PerRow:
        """The log of the mean density over the values that round to each row."""
        return cell_average(lambda x: self.log_terms(x, theta), x, width)

    def positive(self, row_shape: Shape) -> np.ndarray:
        """Which entries of θ must be positive. Corrected weights assume a prior flat in their logarithms."""
        parts = self.unknowns(row_shape).items()
        return np.concatenate([np.full(int(np.prod(shape)), name != "location") for name, shape in parts])

    def is_unbounded(self, row_shape: Shape) -> bool:
        """Whether the density may be infinite somewhere."""
        return False

    def in_support(self, x: Sample) -> Real:
        return jnp.ones(len(x), bool)

    def single_log_likelihoods(
        self, x: Sample, real: Real
    ) -> tuple[Candidates, Bool[Array, " m"], PerCandidate] | None:
        """The published estimator's candidates, which of them are not padding, and their log likelihoods."""
        if (candidates := self.single_estimates(x)) is None:
            return None
        usable, harmless = usable_candidates(candidates, real)
        return candidates, usable, self.log_likelihoods(x, real, harmless)

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        """Each candidate's log likelihood over the `real` rows, up to a constant that they all share."""
        of_block = jax.vmap(lambda theta: jnp.where(real, self.log_terms(x, theta), 0).sum())
        return in_blocks(of_block, candidates, x.size)


@jax.jit
def _log_density(family: Family, x: Sample, theta: Parameter) -> PerRow:
    return precision.cast(family, x.dtype).log_terms(x, theta)


@jax.jit
def _mle(family: Family, x: Sample) -> Parameter:
    return precision.cast(family, x.dtype).maximiser(x)


def usable_candidates(candidates: Candidates, wanted: Any = True) -> tuple[Bool[Array, " m"], Candidates]:
    """Which are finite and wanted, and the candidates with a usable one in place of each other."""
    usable = jnp.isfinite(candidates.reshape(len(candidates), -1)).all(1) & wanted
    return usable, jnp.where(
        usable.reshape(-1, *[1] * (candidates.ndim - 1)), candidates, candidates[usable.argmax()]
    )


def without_own_term(
    terms: Callable[[Sample, Parameter], tuple[PerRow, PerRow]],
    x: Sample,
    real: Real,
    candidates: Candidates,
    always: Any,
    cost: int,
) -> PerCandidate:
    """Log likelihoods for a density that is infinite at a candidate's own observation.

    Every candidate leaves out its nearest observation, so all have the same number of terms and the unit
    of measurement cancels. Further copies of an observation are scored at the nearest distinct one.
    `terms(x, θ)` gives each row's log density, and a measure of its distance from θ that is -inf where
    the density is infinite.
    """

    def parts(theta: Parameter) -> tuple[Array, Array, Array]:
        log_density, distance = terms(x, theta)
        counted = real & (distance != -jnp.inf)
        nearest = terms(x[jnp.where(counted, distance, jnp.inf).argmin()][None], theta)[0][0]
        return jnp.where(counted, log_density, 0).sum(), (real & ~counted).sum(dtype=x.dtype), nearest

    total, infinite, nearest = in_blocks(jax.vmap(parts), candidates, cost * x.size)
    replaced = infinite - (always | (infinite > 0).any())
    return total + replaced * jnp.where(jnp.isfinite(nearest), nearest, 0)
