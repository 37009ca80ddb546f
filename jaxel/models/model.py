"""`Model`: estimating equations together with their data."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxel.dual.divergences import Divergence, Method, as_divergence
from jaxel.dual.newton import UNDECIDED
from jaxel.dual.root import Root, find_root
from jaxel.models import data as tables
from jaxel.models import parameters
from jaxel.runtime import precision
from jaxel.runtime.checks import check_finite, check_row_multipliers
from jaxel.runtime.functions import Function
from jaxel.runtime.padding import pad_rows, padded_size
from jaxel.runtime.precision import AnyArray
from jaxel.runtime.status import NumericalError, Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Observations:
    """Everything that has one entry per row."""

    data: PyTree
    counts: Float[AnyArray, " n"] | None
    sampling_weights: Float[AnyArray, " n"] | None
    cluster: Int[AnyArray, " n"] | None


@dataclasses.dataclass(frozen=True)
class _Description:
    names: tuple[str, ...]
    num_clusters: int | None
    column_needing_float64: str | None


@jax.tree_util.register_pytree_node_class
class Model:
    """Estimating equations E[moments(θ, row)] = 0, with the data to test them on. It is a pytree.

    Args:
        moments: `moments(theta, row)` gives one row's q moments, using `jax.numpy`.
        data: An array, or a dict, tuple or data frame of arrays, with one row per observation.
        init: A rough value of θ, which also fixes its structure: a scalar, a vector or any pytree.
        names: A name for each entry of θ. Results list θ flat, with a dict's keys in sorted order.
        bounds: `(lower, upper)` for every entry, a pair for each, or a dict of pairs by name. None is
            an open end. Outside the bounds the log ratio is -inf.
        counts: Frequencies: a row with count k stands for k rows.
        sampling_weights: Survey weights. They multiply each row's moments, so their scale is irrelevant.
        cluster: A label for each row. The moments are summed within each cluster.
    """

    def __init__(
        self,
        moments: Callable[[PyTree, PyTree], Any],
        data: Any,
        init: Any,
        names: Sequence[str] | None = None,
        bounds: parameters.Bounds = None,
        *,
        counts: Any = None,
        sampling_weights: Any = None,
        cluster: Any = None,
    ) -> None:
        if not callable(moments):
            raise ValueError("moments must be a function of theta and one row of the data")
        if names is not None and isinstance(init, dict) and list(init) != sorted(init):
            raise ValueError(
                f"JAX lists a dict in the order {sorted(init)}: write init and names in that order"
            )
        data = tables.as_rows(data)
        rows = tables.count_rows(data)
        init = parameters.as_parameter(init, "init")
        if not precision.is_traced(init):
            init = jax.tree.map(lambda leaf: np.array(leaf, np.float64), init)
        names = parameters.parameter_names(init, names)
        check_finite(parameters.flatten(init, init), "init")
        column_needing_float64 = tables.check_columns(moments, init, data)
        codes, num_clusters = (None, None) if cluster is None else tables.cluster_codes(cluster, rows)

        self.moments = Function(moments)
        self.observations = Observations(
            data,
            _per_row(counts, "counts", rows),
            _per_row(sampling_weights, "sampling_weights", rows),
            codes,
        )
        self.init = init
        self.bounds = parameters.flat_bounds(bounds, names)
        self.num_real_rows: int | None = None
        self.rows_dropped: Any = 0
        self._description = _Description(names, num_clusters, column_needing_float64)

    _LEAVES = ("moments", "observations", "init", "bounds", "num_real_rows", "rows_dropped")

    def tree_flatten(self) -> tuple[list[Any], _Description]:
        return [getattr(self, name) for name in self._LEAVES], self._description

    @classmethod
    def tree_unflatten(cls, description: _Description, leaves: Sequence[Any]) -> "Model":
        model = object.__new__(cls)
        vars(model).update(zip(cls._LEAVES, leaves, strict=True), _description=description)
        return model

    def __repr__(self) -> str:
        dropped = f" ({self.rows_dropped} dropped as missing)" if self.rows_dropped else ""
        return f"Model({tables.count_rows(self.data)} rows{dropped}; parameters {', '.join(self.names)})"

    @property
    def names(self) -> tuple[str, ...]:
        return self._description.names

    @property
    def data(self) -> PyTree:
        return self.observations.data

    def log_ratio(self, theta: Any, method: Method = "el") -> Float[Array, ""]:
        """log R(θ), differentiable in θ and the data. It is -inf, with gradient 0, where infeasible."""
        return self.evaluate(_log_ratio, theta, as_divergence(method))

    def rows(self, flat: Float[Array, " p"]) -> tuple[Float[Array, "n q"], Float[Array, " n"] | None]:
        """The moments g and their counts at a flat θ. Rows of padding are zero."""
        if flat.dtype == jnp.float32 and (column := self._description.column_needing_float64):
            raise ValueError(
                f"float32 would round away the information in {column}. Centre and scale it, or trace in "
                'float64 with jax.config.update("jax_enable_x64", True)'
            )
        observed, theta = self.observations, parameters.unflatten(flat, self.init)
        g = jax.vmap(lambda row: _as_vector(self.moments(theta, row)))(observed.data).astype(flat.dtype)
        counts = None if observed.counts is None else jnp.asarray(observed.counts)
        if self.num_real_rows is not None:
            real = jnp.arange(len(g)) < self.num_real_rows
            g, counts = jnp.where(real[:, None], g, 0), None if counts is None else jnp.where(real, counts, 0)
        if observed.sampling_weights is not None:
            g *= jnp.where(observed.sampling_weights < 0, jnp.nan, observed.sampling_weights)[:, None]
        if observed.cluster is None:
            return g, counts
        counted = g if counts is None else g * jnp.where(counts < 0, jnp.nan, counts)[:, None]
        return jax.ops.segment_sum(counted, observed.cluster, self._description.num_clusters), None

    def root(self, flat: Float[Array, " p"], divergence: Divergence, careful: bool = True) -> Root:
        """The pure core of `log_ratio`: the solver's whole answer at a flat θ."""
        lower, upper = self.bounds
        outside = ((flat < lower) | (flat > upper)).any()
        g, counts = self.rows(
            jnp.where(outside, jnp.clip(parameters.flatten(self.init, self.init), lower, upper), flat)
        )
        num_rows = self.num_real_rows if self.observations.cluster is None else None
        root = find_root(g, counts, divergence, num_rows, careful)
        log_ratio, status = (
            jnp.where(outside, -jnp.inf, root.log_ratio),
            jnp.where(outside, Status.INFEASIBLE, root.status),
        )
        return root._replace(log_ratio=log_ratio, status=status)

    def padded(self) -> "Model":
        """The same model with its rows rounded up in NumPy, so that nearby sizes share compiled code."""
        model = self.tree_unflatten(*self.tree_flatten()[::-1])
        rows = len(jax.tree.leaves(self.data)[0])
        model.observations = jax.tree.map(
            lambda x: pad_rows(np.asarray(x), padded_size(rows)), self.observations
        )
        model.num_real_rows = rows
        return model

    def evaluate(
        self, core: Callable, theta: Any, divergence: Divergence, *extras: PyTree
    ) -> Float[Array, ""]:
        """Calls a jitted `core(divergence, careful, model, flat θ, *extras) -> (value, status)`."""
        flat = parameters.flatten(parameters.as_parameter(theta, "theta"), self.init)
        if precision.is_traced(self, flat, extras):
            return precision.call(functools.partial(core, divergence, True), self, flat, *extras)[0]

        def at_once(model: Model, *others: PyTree) -> Array:
            for careful in False, True:
                value, status = core(divergence, careful, model.padded(), *others)
                if (verdict := int(status)) != UNDECIDED:
                    break
            if verdict == Status.NON_FINITE:
                check_finite(flat, "theta")
                check_finite(model.rows(others[0])[0], f"at theta = {flat}, the moment function")
            if verdict not in (Status.CONVERGED, Status.INFEASIBLE):
                raise NumericalError(f"at theta = {flat}, {Status(verdict).message}")
            return value

        try:
            return precision.call(at_once, self, flat, *extras)
        except jax.errors.UnexpectedTracerError:  # The moment function closes over a traced value.
            return core(divergence, True, self, jnp.asarray(flat), *extras)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_ratio(divergence: Divergence, careful: bool, model: Model, flat: Array) -> tuple[Array, Array]:
    root = model.root(flat, divergence, careful)
    return root.log_ratio, root.status


def _per_row(values: Any, name: str, rows: int) -> Float[AnyArray, " n"] | None:
    if values is None:
        return None
    values = precision.as_numbers(values, name)
    if values.ndim > 1:
        raise ValueError(f"{name} must be a vector, but has shape {values.shape}")
    check_row_multipliers(values, name, rows)
    return values.copy()


def _as_vector(moments: Any) -> Float[Array, " q"]:
    parts = [jnp.asarray(part) for part in jax.tree.leaves(moments)]
    if not any(part.size for part in parts) or any(part.ndim > 1 for part in parts):
        shapes = [part.shape for part in parts]
        raise ValueError(
            f"moments(theta, row) must return a scalar or a vector for one row, not shapes {shapes}"
        )
    return jnp.hstack(parts)
