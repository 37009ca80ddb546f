"""`Model`: estimating equations together with their data."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxel.dual.divergences import EL
from jaxel.dual.methods import Method, as_method, check_takes_support
from jaxel.dual.root import Problem, Root, find_root
from jaxel.models import data as tables
from jaxel.models import parameters
from jaxel.models.observations import Observations, per_row
from jaxel.models.support import Support, read_rows, without_noise
from jaxel.models.traits import Traits
from jaxel.runtime import precision
from jaxel.runtime.arrays import product, xp
from jaxel.runtime.checks import check_finite
from jaxel.runtime.compiling import compiled
from jaxel.runtime.functions import Function
from jaxel.runtime.limits import check_columns, check_memory
from jaxel.runtime.padding import pad_rows, padded_model_size
from jaxel.runtime.precision import AnyArray
from jaxel.runtime.status import UNDECIDED, NumericalError, Status

_COPIES_OF_THE_MOMENTS = 4


class _Description(NamedTuple):
    names: tuple[str, ...]
    num_clusters: int | None
    column_needing_float64: str | None
    bounded: bool
    traits: Traits


class _Joined(eqx.Module):
    """A model's moments, then some more. If these have data of their own, a row is the pair of rows."""

    own: Function
    extra: Function
    paired: bool = eqx.field(static=True)

    def __call__(self, theta: PyTree, row: PyTree) -> tuple[Any, Any]:
        own_row, extra_row = row if self.paired else (row, row)
        return self.own(theta, own_row), self.extra(theta, extra_row)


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
        block: For a time series: the moments are summed over non-overlapping blocks of this many rows.
        smooth: Whether the moments are continuous in θ. By default `fit` finds out.
        support: Rows, shaped like `data`, that were not observed but to which EL may give probability.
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
        block: int | None = None,
        smooth: bool | None = None,
        support: Any = None,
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
        check_columns(sum(map(np.size, jax.tree.leaves(init))), "the number of parameters")
        names = parameters.parameter_names(init, names)
        for leaf in jax.tree.leaves(init):
            check_finite(leaf, "init")
        column_needing_float64 = tables.check_columns(moments, init, data)
        codes, num_clusters = tables.cluster_codes(cluster, block, rows)

        self.moments = Function.of(moments).with_closure(lambda: (init, tables.first_row(data)))
        self.observations = Observations(
            data,
            per_row(counts, "counts", rows),
            per_row(sampling_weights, "sampling_weights", rows),
            codes,
        )
        self.init = init
        self.bounds = parameters.flat_bounds(bounds, names)
        self.num_real_rows: int | None = None
        self.rows_dropped: Any = 0
        bounded = bounds is not None and bool(np.isfinite(self.bounds).any())
        self._description = _Description(names, num_clusters, column_needing_float64, bounded, Traits(smooth))
        self.support: Support | None = None
        if support is not None and support is not False:
            self.support = self.supported(read_rows(support, moments, init, data)).support

    _LEAVES = ("moments", "observations", "init", "bounds", "num_real_rows", "rows_dropped", "support")

    def tree_flatten(self) -> tuple[list[Any], _Description]:
        return [getattr(self, name) for name in self._LEAVES], self._description

    @classmethod
    def tree_unflatten(cls, description: _Description, leaves: Sequence[Any]) -> "Model":
        model = object.__new__(cls)
        vars(model).update(zip(cls._LEAVES, leaves, strict=True), _description=description)
        return model

    def __repr__(self) -> str:
        dropped = f" ({self.rows_dropped} dropped as missing)" if self.rows_dropped else ""
        text = f"Model({tables.count_rows(self.data)} rows{dropped}; parameters {', '.join(self.names)})"
        return "\n".join([text, *self.notes])

    @property
    def names(self) -> tuple[str, ...]:
        return self._description.names

    @property
    def data(self) -> PyTree:
        return self.observations.data

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of any result should know about these data."""
        return ()

    @property
    def bounded(self) -> bool:
        """Whether `bounds` were imposed. If not they may still be finite, as the range of the support."""
        return self._description.bounded

    @property
    def traits(self) -> Traits:
        return self._description.traits

    @property
    def clustered(self) -> bool:
        return self.observations.cluster is not None

    @property
    def num_independent_rows(self) -> int:
        """Of `g`: the clusters, or else the rows of the data."""
        return self._description.num_clusters or len(jax.tree.leaves(self.data)[0])

    @property
    def start(self) -> Float[Array, " p"]:
        """`init` as a vector within the bounds."""
        flat = parameters.flatten(self.init, self.init)
        return xp.clip(flat, *self.bounds) if self.bounded else xp.asarray(flat)

    def _copy(self) -> "Model":
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def knowing(self, **traits: Any) -> "Model":
        """The same model with these `Traits`."""
        model = self._copy()
        model._description = self._description._replace(traits=self.traits._replace(**traits))
        return model

    @property
    def has_plain_rows(self) -> bool:
        """Whether each row of the data is a row of `g` as it stands, so that an unobserved one can be too."""
        return not self.clustered and self.observations.sampling_weights is None

    def supported(self, support: Support, reach: Float[AnyArray, "2 p"] | None = None) -> "Model":
        """The same model with this support, which confines θ to `reach`."""
        if not self.has_plain_rows:
            raise ValueError(
                "support needs independent rows: with cluster, block or sampling_weights, the possible "
                "totals or weights of an unobserved unit are unknown. Leave out the support"
            )
        model = self._copy()
        model.support = support
        if reach is not None:
            model.bounds = precision.numpy_for(self.bounds, reach).clip(self.bounds, *reach)
            if not precision.is_traced(model.bounds) and (model.bounds[0] >= model.bounds[1]).any():
                raise ValueError("the bounds exclude every value that the support of the data allows")
        return model

    def under(self, method: object) -> "Model":
        """The model as this method sees it. Only EL has a use for support."""
        if self.support is None or isinstance(method, EL):
            return self
        if not self.support.automatic:
            check_takes_support(method)
        return self.unsupported()

    def unsupported(self) -> "Model":
        model = self._copy()
        model.support = None
        return model

    def unnamed(self) -> "Model":
        """The same model without the names that a float64 computation has no use for."""
        model = self._copy()
        names = tuple(map(str, range(len(self.names))))
        model._description = self._description._replace(names=names, column_needing_float64=None)
        return model

    def with_moments(self, moments: Callable[[PyTree, PyTree], Any], data: Any = None) -> "Model":
        """This model with more estimating equations, such as a known population rate.

        `moments(theta, row)` is given a row of `data`, or by default of this model's `data`. For a
        regression that is a dict with the response `"y"` and the regressors `"x"`.
        """
        self.require_rows("adding moments")
        extra = Model(moments, self.data if data is None else data, self.init)
        rows, extra_rows = tables.count_rows(self.data), tables.count_rows(extra.data)
        if rows != extra_rows:
            dropped = f", after {self.rows_dropped} were dropped as missing" if self.rows_dropped else ""
            raise ValueError(f"data has {extra_rows} rows, but the model has {rows}{dropped}")
        model = self._copy()
        model.moments = Function.of(_Joined(self.moments, extra.moments, data is not None))
        if data is not None:
            model.observations = dataclasses.replace(self.observations, data=(self.data, extra.data))
            if self.support is not None and not self.support.automatic:
                raise ValueError("the support has no rows for the new data; give both to jaxel.Model")
            model.support = None
        model._description = self._description._replace(
            column_needing_float64=self._description.column_needing_float64
            or extra._description.column_needing_float64,
            traits=Traits(False if self.traits.smooth is False else None),
        )
        return model

    def extended(self, moments: Callable, init: PyTree, more_names: Sequence[str]) -> "Model":
        """The same rows, for a θ that has more parameters after this model's."""
        model, names = self._copy(), parameters.parameter_names(init, [*self.names, *more_names])
        model.moments, model.init = Function.of(moments), init
        model.bounds = precision.numpy_for(self.bounds).hstack(
            [self.bounds, parameters.flat_bounds(None, more_names)]
        )
        model._description = self._description._replace(names=names, traits=Traits(self.traits.smooth))
        return model

    def reparametrised(self, moments: Function, bounds: Float[Array, "2 p"]) -> "Model":
        """The same rows, for other parameters of the same shape."""
        model = self.within(bounds).knowing(group_means=None)
        model.moments = moments
        return model

    def counting(self, counts: Float[Array, " n"]) -> "Model":
        """The same model with other counts."""
        model = self._copy()
        model.observations = dataclasses.replace(self.observations, counts=counts)
        return model

    def within(self, bounds: Float[Array, "2 p"]) -> "Model":
        """The same model with other bounds."""
        model = self._copy()
        model.bounds, model._description = bounds, self._description._replace(bounded=True)  # type: ignore[assignment]
        return model

    def log_ratio(self, theta: Any, method: str | Method = "el") -> Float[Array, ""]:
        """log R(θ), differentiable in θ and the data. It is -inf, with gradient 0, where infeasible."""
        return self.evaluate(_log_ratio, theta, as_method(method))

    def moments_of(self, flat: Float[Array, " p"], row: PyTree) -> Float[Array, " q"]:
        return as_vector(self.moments(parameters.unflatten(flat, self.init), row)).astype(flat.dtype)

    @compiled
    def rows(self, flat: Float[Array, " p"]) -> Problem:
        """The moments g, their counts and any support, at a flat θ. Rows of padding are zero."""
        self.check_precision(flat.dtype)
        g = self._moments_of_each(flat, self.data)
        check_memory(_COPIES_OF_THE_MOMENTS * g.size, f"{g.shape[1]} moments of {len(g):,} rows")
        if self.support is None:
            return self.gathered(g)
        return self.gathered(g)._replace(support=self._moments_of_each(flat, self.support.rows))

    def _moments_of_each(self, flat: Float[Array, " p"], rows: PyTree) -> Float[Array, "rows q"]:
        def at(flat: Array) -> Array:
            return jax.vmap(self.moments_of, (None, 0))(flat, rows)

        return at(flat) if self.support is None else without_noise(*jax.jvp(at, (flat,), (abs(flat),)))

    def check_precision(self, dtype: Any) -> None:
        if dtype == jnp.float32 and (column := self._description.column_needing_float64):
            raise ValueError(
                f"float32 would round away the information in {column}. Centre and scale it, or trace in "
                'float64 with jax.config.update("jax_enable_x64", True)'
            )

    def require_rows(self, purpose: str) -> None:
        if not self.traits.has_rows:
            raise ValueError(
                f"{purpose} needs a likelihood of independent rows, which this model does not have"
            )

    @compiled
    def row_slopes(
        self, flat: Float[Array, " p"], multiplier: Float[Array, " q"]
    ) -> tuple[Float[Array, " n"], Float[Array, "n p"]]:
        """λ'g for each row of g, and its gradient in θ. Rows with count 0 give 0."""

        def index(flat: Array, row: PyTree) -> Array:
            return product(self.moments_of(flat, row), multiplier)

        values, slopes = jax.vmap(jax.value_and_grad(index), (None, 0))(flat, self.data)
        present = jnp.sign(self.gathered(values[:, None]).row_counts)
        return self.gathered(values[:, None]).g[:, 0] * present, self.gathered(slopes).g * present[:, None]

    def summed_size(self, flat: Float[Array, " p"]) -> Float[Array, " q"] | float:
        """Of the terms within clusters. A cluster that is fitted exactly sums to their rounding error."""
        return self._summed_size(flat) if self.clustered else 0.0

    @compiled
    def _summed_size(self, flat: Float[Array, " p"]) -> Float[Array, " q"]:
        return jax.lax.stop_gradient(self.gathered(abs(self._moments_of_each(flat, self.data))).total)

    def gathered(self, g: Float[Array, "rows q"]) -> Problem:
        """From a row for each observation to the weighted, independent rows."""
        return self.observations.gathered(g, self.num_real_rows, self._description.num_clusters)

    def row_weights(self, dtype: Any) -> Float[Array, " n"]:
        """How much each row of the data weighs in an ordinary estimate."""
        return self.observations.weights(self.num_real_rows, dtype)

    def confine(self, flat: Float[Array, " p"]) -> tuple[Float[Array, " p"], Bool[Array, ""]]:
        """A θ at which the moments are safe to evaluate, and whether `flat` is outside the bounds."""
        if not self.bounded:
            return flat, xp.array(False)
        outside = ((flat < self.bounds[0]) | (flat > self.bounds[1])).any()
        return xp.where(outside, self.start, flat), outside

    def root(self, flat: Float[Array, " p"], method: Method, careful: bool = True) -> Root:
        """The pure core of `log_ratio`: the solver's whole answer at a flat θ."""
        flat, outside = self.confine(flat)
        return find_root(self.under(method).rows(flat), method, careful).excluding(outside)

    def padded(self) -> "Model":
        """The same model with its rows rounded up in NumPy, so that nearby sizes share compiled code."""
        model = self._copy()
        leaves, structure = jax.tree.flatten(self.observations)
        rows = len(leaves[0])
        model.observations = jax.tree.unflatten(
            structure, [pad_rows(np.asarray(x), padded_model_size(rows)) for x in leaves]
        )
        model.num_real_rows = rows
        return model

    def evaluate(self, core: Callable, theta: Any, method: Method, *extras: PyTree) -> Float[Array, ""]:
        """Calls a jitted `core(method, careful, model, flat θ, *extras) -> (value, status)`."""
        flat = parameters.flatten(parameters.as_parameter(theta, "theta"), self.init)
        if precision.is_traced(self, flat, extras):
            return precision.call(functools.partial(core, method, True), self, flat, *extras)[0]

        def at_once(model: Model, *others: PyTree) -> Array:
            for careful in False, True:
                value, status = core(method, careful, model.padded(), *others)
                if (verdict := int(status)) != UNDECIDED:
                    break
            if verdict == Status.NON_FINITE:
                check_finite(flat, "theta")
                check_finite(model.rows(others[0])[0], f"at theta = {flat}, the moment function")
            if verdict not in (Status.CONVERGED, Status.INFEASIBLE):
                raise NumericalError(f"at theta = {flat}, {Status(verdict).message}")
            return value

        return precision.call(at_once, self, flat, *extras)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_ratio(method: Method, careful: bool, model: Model, flat: Array) -> tuple[Array, Array]:
    root = model.root(flat, method, careful)
    return root.log_ratio, root.status


def check_is_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"expected a jaxel.Model, such as jaxel.models.mean(x), not {type(model).__name__}")


def as_vector(moments: Any) -> Float[Array, " q"]:
    parts = [jnp.asarray(part) for part in jax.tree.leaves(moments)]
    if not any(part.size for part in parts) or any(part.ndim > 1 for part in parts):
        shapes = [part.shape for part in parts]
        raise ValueError(
            f"moments(theta, row) must return a scalar or a vector for one row, not shapes {shapes}"
        )
    check_columns(sum(part.size for part in parts), "the number of moments")
    return jnp.hstack(parts)
