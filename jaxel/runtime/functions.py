"""Passing a user's function through `jit`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import PyTree


class Function(eqx.Module):
    """Any callable as a pytree. If it holds arrays they are leaves, so new values compile nothing."""

    arrays: PyTree
    rest: PyTree = eqx.field(static=True)

    def __init__(self, function: Callable) -> None:
        self.arrays, self.rest = eqx.partition(function, eqx.is_array)

    def __call__(self, *arguments: Any) -> Any:
        return eqx.combine(self.arrays, self.rest)(*arguments)
