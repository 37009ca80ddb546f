"""A parameter of any structure, seen as a flat vector with names and bounds."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxel.runtime.arrays import xp
from jaxel.runtime.checks import check_finite, suggestion
from jaxel.runtime.limits import check_columns
from jaxel.runtime.names import entry_names
from jaxel.runtime.precision import AnyArray, as_numbers, is_traced, numpy_for

Bound = tuple[float | None, float | None]
Bounds = Bound | Sequence[Bound] | Mapping[str, Bound] | None

_OPEN = np.array([[-np.inf], [np.inf]])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parameters:
    init: PyTree
    """A rough value of θ, which also fixes its structure."""
    bounds: Float[AnyArray, "2 p"]
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    bounded: bool = dataclasses.field(metadata={"static": True})
    """Whether `bounds` were imposed. If not they may still be finite, as the range of the support."""

    @classmethod
    def read(cls, init: Any, names: Sequence[str] | None, bounds: Bounds) -> "Parameters":
        """From the arguments of `Model`."""
        if names is not None and isinstance(init, dict) and list(init) != sorted(init):
            raise ValueError(
                f"JAX lists a dict in the order {sorted(init)}: write init and names in that order"
            )
        init = as_parameter(init, "init")
        if not is_traced(init):
            init = jax.tree.map(lambda leaf: np.array(leaf, np.float64), init)
        check_columns(sum(map(np.size, leaves := jax.tree.leaves(init))), "the number of parameters")
        names = _parameter_names(init, names)
        for leaf in leaves:
            check_finite(leaf, "init")
        ends = _flat_bounds(bounds, names)
        return cls(init, ends, names, bounds is not None and bool(np.isfinite(ends).any()))

    @property
    def start(self) -> Float[Array, " p"]:
        """`init` as a vector within the bounds."""
        flat = flatten(self.init, self.init)
        return xp.clip(flat, *self.bounds) if self.bounded else xp.asarray(flat)

    def confine(self, flat: Float[Array, " p"]) -> tuple[Float[Array, " p"], Bool[Array, ""]]:
        """A θ at which the moments are safe to evaluate, and whether `flat` is outside the bounds."""
        if not self.bounded:
            return flat, xp.array(False)
        outside = ((flat < self.bounds[0]) | (flat > self.bounds[1])).any()
        return xp.where(outside, self.start, flat), outside

    def within(self, bounds: Float[AnyArray, "2 p"]) -> "Parameters":
        return Parameters(self.init, bounds, self.names, True)

    def followed_by(self, others: "Parameters") -> "Parameters":
        """For a θ that is the pair of the two."""
        init, bounds = (self.init, others.init), (self.bounds, others.bounds)
        names = _parameter_names(init, self.names + others.names)
        return Parameters(init, numpy_for(bounds).hstack(bounds), names, self.bounded or others.bounded)


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(
        _is_list_of_numbers(item) or getattr(item, "ndim", None) == 0 or isinstance(item, int | float)
        for item in node
    )


def as_parameter(theta: Any, name: str) -> PyTree:
    """Float arrays in the structure of `theta`, where a list of numbers is one array."""
    return jax.tree.map(lambda leaf: as_numbers(leaf, name), theta, is_leaf=_is_list_of_numbers)


def flatten(theta: PyTree, like: PyTree) -> Float[AnyArray, " p"]:
    """`theta` as a vector. It must have the structure of `like`, or be that vector already."""
    structure: Any
    leaves, structure = jax.tree.flatten(theta)
    shapes, expected = [leaf.shape for leaf in leaves], [leaf.shape for leaf in jax.tree.leaves(like)]
    size = sum(map(math.prod, expected))
    flat = isinstance(theta, tuple) and shapes == [()] * size
    flat |= jax.tree_util.treedef_is_leaf(structure) and shapes in ([(size,)], [()] * size)
    if not flat and (structure != jax.tree.structure(like) or shapes != expected):
        wanted, given = (jax.tree.map(lambda leaf: f"shape {leaf.shape}", tree) for tree in (like, theta))
        raise ValueError(f"theta must be like the model's init ({wanted}), but has {given}")
    return numpy_for(leaves).concatenate([leaf.ravel() for leaf in leaves])


def unflatten(flat: Float[AnyArray, " p"], like: PyTree) -> PyTree:
    leaves = jax.tree.leaves(like)
    parts = jnp.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(jax.tree.structure(like), map(jnp.reshape, parts, map(jnp.shape, leaves)))


def _default_names(init: PyTree) -> list[str]:
    names = []
    for path, leaf in jax.tree.leaves_with_path(init):
        stem = jax.tree_util.keystr(path, simple=True, separator=".")
        names += entry_names(
            "theta" if not stem else f"theta.{stem}" if stem[0].isdigit() else stem, leaf.shape
        )
    return names


def _parameter_names(init: PyTree, names: Sequence[str] | str | None) -> tuple[str, ...]:
    if not (size := sum(leaf.size for leaf in jax.tree.leaves(init))):
        raise ValueError("init holds no parameters")
    if names is None:
        return tuple(_default_names(init))
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(names) != size or len(set(names)) != size:
        raise ValueError(f"names must be {size} different names, one for each entry of init, not {names}")
    return names


def positions(name: str, names: Sequence[str], role: str) -> list[int]:
    """Where `name` is in the flat vector; "beta" stands for all of "beta[0]", "beta[1]", ..."""
    if name in names:
        return [names.index(name)]
    if found := [i for i, entry in enumerate(names) if entry.startswith(f"{name}[")]:
        return found
    raise ValueError(f"{role} names {name!r}, which is not a parameter: {suggestion(str(name), names)}")


def _flat_bounds(bounds: Bounds, names: Sequence[str]) -> Float[np.ndarray, "2 p"]:
    """The lower and upper ends. A missing end is infinite."""
    if bounds is None:
        return _OPEN.repeat(len(names), 1)
    pairs = np.full((len(names), 2), np.nan)
    for name, ends in bounds.items() if isinstance(bounds, Mapping) else [(None, bounds)]:
        rows = list(range(len(names))) if name is None else positions(name, names, "bounds")
        values = as_numbers(ends, "bounds")  # None becomes NaN.
        if values.shape not in [(2,), (len(rows), 2)]:
            raise ValueError(
                f"bounds must be a (lower, upper) pair, or one pair for each parameter, not {ends}"
            )
        pairs[rows] = values
    lower, upper = np.where(np.isnan(pairs.T), _OPEN, pairs.T)
    if (empty := lower >= upper).any():
        raise ValueError(f"the lower bound of {names[empty.argmax()]!r} is not below its upper bound")
    return np.stack([lower, upper])
