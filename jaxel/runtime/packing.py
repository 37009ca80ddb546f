"""Passing many small arrays to or from compiled code as one, since each array has a fixed cost."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jaxel.runtime.precision import AnyArray, fetch

_SMALL = 2**10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree of arrays. The small ones are joined as float64."""

    joined: Float[AnyArray, " entries"]
    large: list[AnyArray]
    structure: Any = dataclasses.field(metadata={"static": True})
    types: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, leaves: list[Any], structure: Any, numpy: Any = np) -> "Packed":
        small = [leaf.ravel() for leaf in leaves if leaf.size <= _SMALL]
        joined = numpy.concatenate(small, dtype=np.float64) if small else np.empty(0)
        large = [leaf for leaf in leaves if leaf.size > _SMALL]
        return cls(joined, large, structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]))

    def leaves(self, load: Callable[[Any], Any] = lambda array: array) -> list[Any]:
        joined, large, start, leaves = load(self.joined), map(load, self.large), 0, []
        for shape, dtype in self.types:
            if (size := math.prod(shape)) > _SMALL:
                leaves.append(next(large))
            else:
                leaves.append(
                    (joined[start : start + size].reshape(shape) if shape else joined[start]).astype(dtype)
                )
                start += size
        return leaves

    def to_numpy(self) -> PyTree:
        """Writable arrays, and scalars for those without axes."""
        return self.structure.unflatten(self.leaves(fetch))
