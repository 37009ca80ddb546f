"""`Model`: estimating equations together with their data."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxel.dual.divergences import EL
from jaxel.dual.methods import Method, check_takes_support
from jaxel.dual.root import Problem, Root, find_root
from jaxel.models.columns import check_read_columns
from jaxel.models.likelihood import Likelihood
from jaxel.models.parameters import Bounds, Parameters, unflatten
from jaxel.models.sampling import Sampling
from jaxel.models.support import Support, check_rows, like_the_data, typical_row, without_noise
from jaxel.models.traits import Traits
from jaxel.runtime.arrays import product
from jaxel.runtime.compiling import compiled
from jaxel.runtime.data import as_rows, count_rows
from jaxel.runtime.functions import Function, is_ours
from jaxel.runtime.limits import check_columns, check_memory
from jaxel.runtime.padding import pad_rows, padded_model_size

_COPIES_OF_THE_MOMENTS = 4


class _Joined(eqx.Module):
    """A model's moments, then some more. If these have data of their own, a row is the pair of rows."""

    own: Function
    extra: Function
    paired: bool = eqx.field(static=True)

    def __call__(self, theta: PyTree, row: PyTree) -> tuple[Any, Any]:
        own_row, extra_row = row if self.paired else (row, row)
        return self.own(theta, own_row), self.extra(theta, extra_row)


class Model(Likelihood):
    """Estimating equations E[moments(θ, row)] = 0, with the data to test them on. It is a pytree.

    `moments` is read here, with the values that its globals and attributes have now.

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
        block: For a time series: the moments are summed over non-overlapping blocks of this many rows.
        smooth: Whether the moments are continuous in θ. By default `fit` finds out.
        support: Rows, shaped like `data`, that were not observed but to which EL may give probability.
    """

    _LEAVES = ("moments", "data", "parameters", "sampling", "support", "rows_dropped")
    _FIXED = ("traits", "_column_needing_float64")

    def __init__(
        self,
        moments: Callable[[PyTree, PyTree], Any],
        data: Any,
        init: Any,
        names: Sequence[str] | None = None,
        bounds: Bounds = None,
        *,
        counts: Any = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        block: int | None = None,
        smooth: bool | None = None,
        support: Any = None,
    ) -> None:
        if not callable(moments):
            raise ValueError("moments must be a function of theta and one row of the data")
        self.data = as_rows(data)
        self.sampling = Sampling.read(count_rows(self.data), counts, sampling_weights, cluster, block)
        self.parameters = Parameters.read(init, names, bounds)
        self.traits = Traits(smooth)
        self.rows_dropped: Any = 0
        self.support: Support | None = None
        if support is not None and support is not False:
            self.support = Support.of(like_the_data(support, self.data), self.sampling)
        init, possible = self.parameters.init, self.support and self.support.rows
        if is_ours(moments):
            self.moments = Function.of(moments)
        else:
            self.moments = Function.read(moments, init, typical_row(self.data, possible))
        self._column_needing_float64 = check_read_columns(self.moments, init, self.data)
        if self.support is not None:
            check_rows(possible, self.moments, init, self.data)

    @property
    def equations(self) -> "Model":  # type: ignore[override]
        return self

    @property
    def has_rows(self) -> bool:
        return type(self).root is Model.root

    def root(self, flat: Float[Array, " p"], method: Method, careful: bool = True) -> Root:
        flat, outside = self.parameters.confine(flat)
        return find_root(self.under(method).rows(flat), method, careful).excluding(outside)

    def with_equations(self, equations: "Model") -> Any:
        return equations

    def under(self, method: object) -> Self:
        """Only EL has a use for support."""
        if self.support is None or isinstance(method, EL):
            return self
        if not self.support.automatic:
            check_takes_support(method)
        return self.replace(support=None)

    def padded(self) -> Self:
        leaves, structure = jax.tree.flatten(self.data)
        size = padded_model_size(rows := len(leaves[0]))
        data = jax.tree.unflatten(structure, [pad_rows(np.asarray(x), size) for x in leaves])
        return self.replace(data=data, sampling=self.sampling.padded(rows, size))

    def unnamed(self) -> Self:
        """The same model without the names that a float64 computation has no use for."""
        parameters = dataclasses.replace(self.parameters, names=tuple(map(str, range(len(self.names)))))
        return self.replace(parameters=parameters, _column_needing_float64=None)

    def with_moments(self, moments: Callable[[PyTree, PyTree], Any], data: Any = None) -> Self:
        """This model with more estimating equations, such as a known population rate.

        `moments(theta, row)` is given a row of `data`, or by default of this model's `data`. For a
        regression that is a dict with the response `"y"` and the regressors `"x"`.
        """
        possible = self.support.rows if self.support is not None and data is None else None
        extra = Model(moments, self.data if data is None else data, self.init, support=possible)
        rows, extra_rows = count_rows(self.data), count_rows(extra.data)
        if rows != extra_rows:
            dropped = f", after {self.rows_dropped} were dropped as missing" if self.rows_dropped else ""
            raise ValueError(f"data has {extra_rows} rows, but the model has {rows}{dropped}")
        joined = self.replace(
            moments=Function.of(_Joined(self.moments, extra.moments, data is not None)),
            traits=Traits(False if self.traits.smooth is False else None),
            _column_needing_float64=self._column_needing_float64 or extra._column_needing_float64,
        )
        if data is None:
            return joined
        if self.support is not None and not self.support.automatic:
            raise ValueError("the support has no rows for the new data; give both to jaxel.Model")
        return joined.replace(data=(self.data, extra.data), support=None)

    @property
    def num_independent_rows(self) -> int:
        """Of `g`: the clusters, or else the rows of the data."""
        return self.sampling.num_clusters or len(jax.tree.leaves(self.data)[0])

    def row_weights(self, dtype: Any) -> Float[Array, " n"]:
        """How much each row of the data weighs in an ordinary estimate."""
        return self.sampling.weights(len(jax.tree.leaves(self.data)[0]), dtype)

    def moments_of(self, flat: Float[Array, " p"], row: PyTree) -> Float[Array, " q"]:
        return as_vector(self.moments(unflatten(flat, self.init), row)).astype(flat.dtype)

    @compiled
    def rows(self, flat: Float[Array, " p"]) -> Problem:
        """The moments g, their counts and any support, at a flat θ. Rows of padding are zero."""
        self.check_precision(flat.dtype)
        g = self._moments_of_each(flat, self.data)
        check_memory(_COPIES_OF_THE_MOMENTS * g.size, f"{g.shape[1]} moments of {len(g):,} rows")
        if self.support is None:
            return self.sampling.gathered(g)
        return self.sampling.gathered(g)._replace(support=self._moments_of_each(flat, self.support.rows))

    def _moments_of_each(self, flat: Float[Array, " p"], rows: PyTree) -> Float[Array, "rows q"]:
        def at(flat: Array) -> Array:
            return jax.vmap(self.moments_of, (None, 0))(flat, rows)

        return at(flat) if self.support is None else without_noise(*jax.jvp(at, (flat,), (abs(flat),)))

    def check_precision(self, dtype: Any) -> None:
        if dtype == jnp.float32 and (column := self._column_needing_float64):
            raise ValueError(
                f"float32 would round away the information in {column}. Centre and scale it, or trace in "
                'float64 with jax.config.update("jax_enable_x64", True)'
            )

    @compiled
    def row_slopes(
        self, flat: Float[Array, " p"], multiplier: Float[Array, " q"]
    ) -> tuple[Float[Array, " n"], Float[Array, "n p"]]:
        """λ'g for each row of g, and its gradient in θ. Rows with count 0 give 0."""

        def index(flat: Array, row: PyTree) -> Array:
            return product(self.moments_of(flat, row), multiplier)

        values, slopes = jax.vmap(jax.value_and_grad(index), (None, 0))(flat, self.data)
        of_values, of_slopes = self.sampling.gathered(values[:, None]), self.sampling.gathered(slopes)
        present = jnp.sign(of_values.row_counts)
        return of_values.g[:, 0] * present, of_slopes.g * present[:, None]

    def summed_size(self, flat: Float[Array, " p"]) -> Float[Array, " q"] | float:
        """Of the terms within clusters. A cluster that is fitted exactly sums to their rounding error."""
        return self._summed_size(flat) if self.sampling.clustered else 0.0

    @compiled
    def _summed_size(self, flat: Float[Array, " p"]) -> Float[Array, " q"]:
        sizes = abs(self._moments_of_each(flat, self.data))
        return jax.lax.stop_gradient(self.sampling.gathered(sizes).total)


def as_vector(moments: Any) -> Float[Array, " q"]:
    parts = [jnp.asarray(part) for part in jax.tree.leaves(moments)]
    if not any(part.size for part in parts) or any(part.ndim > 1 for part in parts):
        shapes = [part.shape for part in parts]
        raise ValueError(
            f"moments(theta, row) must return a scalar or a vector for one row, not shapes {shapes}"
        )
    check_columns(sum(part.size for part in parts), "the number of moments")
    return jnp.hstack(parts)
