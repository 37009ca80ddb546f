"""Means: of a sample, of a subgroup, and of two samples."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxel.models.model import Model
from jaxel.models.support import MOST_BOUNDED_COLUMNS, Support, corners, is_binary, read_ends, within_ends
from jaxel.models.traits import GroupMeans
from jaxel.runtime.checks import check_finite, surely
from jaxel.runtime.data import as_vector, is_frame
from jaxel.runtime.names import entry_names
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced, numpy_for

_MEAN = {"smooth": True, "unique_root": True, "convex": True}


@dataclasses.dataclass(frozen=True)
class _Means(abc.ABC):
    """How a model of means lays out its data, which is all that giving it support needs to know."""

    shape: tuple[int, ...] = ()
    """Of one observation."""

    @abc.abstractmethod
    def observations(self, data: PyTree) -> AnyArray: ...

    @abc.abstractmethod
    def as_data(self, observations: AnyArray) -> PyTree:
        """Every row that these observations could make."""

    def reach(self, ends: Float[AnyArray, "2 *d"]) -> Float[AnyArray, "2 p"]:
        """The range of θ."""
        return ends.reshape(2, -1)

    def read(self, support: Any) -> Float[AnyArray, "2 *d"] | None:
        """The ends of the support, if they are given."""
        return (
            None
            if support is None or support is False or _is_auto(support)
            else read_ends(support, self.shape)
        )

    def finish(self, model: Model, support: Any, *given: Any) -> Model:
        """With its traits and support. `given` are the observations in their original dtype."""
        model = model.knowing(**_MEAN)
        if (ends := self.read(support)) is not None:
            binary = is_binary(self.observations(model.data)) & is_binary(ends)
            return self._supported(
                model, Support.of(self.as_data(corners(ends)), model.sampling, binary), ends
            )
        if not (_is_auto(support) and model.sampling.has_plain_rows):
            reach = self.reach(read_ends((0, 1), self.shape))
            return model.knowing(ranges=tuple(map(tuple, reach.T.tolist()))) if _are_binary(given) else model
        if not is_traced(self.observations(model.data)):
            return self(model, model.data)
        if _are_binary(given):
            return self._supported_as_binary(model)
        return model.knowing(automatic_support=self)

    def __call__(self, model: Model, data: PyTree) -> Model:
        """The model with support if `data` are all 0 or 1. They may have a leading axis, for a batch."""
        if not is_binary(values := np.asarray(self.observations(data))):
            return model
        if np.prod(self.shape) > 1 and (values.sum(-1) == 1).all():  # Indicators of exclusive categories.
            model = model.knowing(group_means=_ONE_GROUP._replace(exclusive=True))
            return self._supported_as_binary(model, np.eye(self.shape[0]))
        return self._supported_as_binary(model)

    def _supported_as_binary(self, model: Model, possible: np.ndarray | None = None) -> Model:
        if possible is None and np.prod(self.shape) > MOST_BOUNDED_COLUMNS:
            return model
        ends = read_ends((0, 1), self.shape)
        rows = self.as_data(corners(ends) if possible is None else possible)
        return self._supported(model, Support(rows, np.True_, automatic=True), ends)

    def _supported(self, model: Model, support: Support, ends: Float[AnyArray, "2 *d"]) -> Model:
        """The model with this support, which confines θ."""
        given, reach = model.parameters.bounds, self.reach(ends)
        bounds = numpy_for(given, reach).clip(given, *reach)
        if surely(bounds[0] >= bounds[1]):
            raise ValueError("the bounds exclude every value that the support of the data allows")
        return model.replace(support=support, parameters=dataclasses.replace(model.parameters, bounds=bounds))


def _are_binary(given: tuple[Any, ...]) -> bool:
    return all(
        getattr(x, "dtype", None) == np.bool_ or (not is_traced(x) and is_binary(np.asarray(x)))
        for x in given
    )


def _is_auto(support: Any) -> bool:
    return isinstance(support, str) and support == "auto"


class _OneSample(_Means):
    def observations(self, data: AnyArray) -> AnyArray:
        return data

    def as_data(self, observations: AnyArray) -> AnyArray:
        return observations


class _Subgroup(_Means):
    def observations(self, data: dict[str, AnyArray]) -> AnyArray:
        return data["x"] * data["where"]

    def as_data(self, observations: AnyArray) -> dict[str, AnyArray]:
        return {"x": observations, "where": np.ones(len(observations))}


class _TwoSamples(_Means):
    def observations(self, data: dict[str, AnyArray]) -> AnyArray:
        return data["x"]

    def as_data(self, observations: AnyArray) -> dict[str, AnyArray]:
        both = numpy_for(observations).tile(observations, 2)
        return {"x": both, "second": np.repeat([0.0, 1.0], len(observations))}

    def reach(self, ends: Float[AnyArray, " 2"]) -> Float[AnyArray, "2 2"]:
        return numpy_for(ends).stack([ends, ends - ends[::-1]], 1)


def _one_group(data: Array) -> Float[Array, "n 1"]:
    return jnp.ones((len(data), 1))


def _themselves(means: Array) -> Array:
    return means


def _two_groups(data: dict[str, Array]) -> Float[Array, "n 2"]:
    return jnp.stack([1 - data["second"], data["second"]], 1)


def _first_and_difference(means: Float[Array, "2 ..."]) -> Float[Array, "2 ..."]:
    return jnp.stack([means[0], means[1] - means[0]])


_ONE_GROUP = GroupMeans(_one_group, _themselves)
_TWO_GROUPS = GroupMeans(_two_groups, _first_and_difference)


def deviation(theta: Float[Array, "*d"], x: Float[Array, "*d"]) -> Float[Array, "*d"]:
    return x - theta


def mean(x: Any, *, support: Any = "auto", **options: Any) -> Model:
    """The mean of `x`, with moments x - θ.

    Args:
        x: Observations of shape `(n,)` or `(n, d)`. A data frame's columns name the parameters.
        support: The `(lowest, highest)` possible value, or a pair for each column. EL may then give them
            probability even if they were not observed. `"auto"` is (0, 1) for data that are all 0 or 1,
            without clusters or sampling weights, and `False` is none.
        **options: `counts`, `sampling_weights`, `cluster`, `block`, `names` or `bounds`, as for `Model`.
    """
    columns = list(x.columns) if is_frame(x) else None
    values = as_numbers(x, "x")
    if values.ndim not in (1, 2):
        raise ValueError(f"x must have shape (n,) or (n, d), not {values.shape}")
    if values.size == 0:
        raise ValueError(f"x has no {'rows' if len(values) == 0 else 'columns'}")
    check_finite(values, "x", columns)
    options.setdefault("names", columns or entry_names("mean", values.shape[1:]))
    means = _OneSample(values.shape[1:])
    values = within_ends(values, means.read(support), "x")
    model = Model(deviation, values, values.mean(0), **options).knowing(group_means=_ONE_GROUP)
    return means.finish(model, support, x)


def _deviation_where(theta: Float[Array, ""], row: dict[str, Array]) -> Float[Array, ""]:
    return row["where"] * (row["x"] - theta)


def conditional_mean(x: Any, where: Any, *, support: Any = "auto", **options: Any) -> Model:
    """The mean of `x` among the rows where `where` is true, with moments where × (x - θ).

    The other rows stay in the model, so that clusters, blocks and further moments still use them. `support`
    is as for `mean`.
    """
    given, x, means = x, as_vector(x, "x"), _Subgroup()
    where = as_vector(where, "where", len(x))
    if surely(~is_binary(where)):
        raise ValueError("where must be true or false in each row")
    if surely(~where.any()):
        raise ValueError("where is false in every row")
    options.setdefault("names", "mean")
    x = within_ends(x, means.read(support), "x", where > 0)
    init = (x * where).sum() / where.sum()
    return means.finish(Model(_deviation_where, {"x": x, "where": where}, init, **options), support, given)


def _group_deviations(theta: Float[Array, " 2"], row: dict[str, Array]) -> Float[Array, " 2"]:
    residual = row["x"] - theta[0] - row["second"] * theta[1]
    return jnp.stack([1 - row["second"], row["second"]]) * residual


def _equal_variances(theta: Array, row: dict[str, Array]) -> tuple[Float[Array, "1 2"], Float[Array, ""]]:
    return jnp.stack([1 - row["second"], row["second"]])[None], jnp.ones_like(row["second"])


def two_sample(x: Any, y: Any, *, support: Any = "auto", **options: Any) -> Model:
    """Two independent samples: the `mean` of `x`, and the `difference` of the means, `y` minus `x`.

    `counts`, `sampling_weights` and `cluster` have an entry for each row of `x` and then of `y`, or are a
    pair with an array for each sample. `support` is as for `mean`, and holds for both samples.
    """
    given, means = (x, y), _TwoSamples()
    x, y = (
        within_ends(as_vector(values, name), means.read(support), name)
        for values, name in zip(given, "xy", strict=True)
    )
    if min(len(x), len(y)) < 2:
        raise ValueError(f"too few observations: each sample needs 2, but x has {len(x)} and y has {len(y)}")
    for name in "counts", "sampling_weights", "cluster":
        pair = options.get(name)
        if isinstance(pair, tuple | list) and len(pair) == 2 and np.ndim(pair[0]) == 1:
            if (len(pair[0]), len(pair[1])) != (len(x), len(y)):
                raise ValueError(f"{name} must have {len(x)} entries for x and {len(y)} for y")
            options[name] = numpy_for(pair).concatenate(pair)
    numpy = numpy_for(x, y)
    data = {"x": numpy.concatenate([x, y]), "second": np.repeat([0.0, 1.0], [len(x), len(y)])}
    options.setdefault("names", ["mean", "difference"])
    init = numpy.stack([x.mean(), y.mean() - x.mean()])
    model = Model(_group_deviations, data, init, **options)
    return means.finish(
        model.knowing(group_means=_TWO_GROUPS, working_model=_equal_variances), support, *given
    )
