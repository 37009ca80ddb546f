"""The form of reduction that XLA's CPU backend compiles well."""

from collections.abc import Callable

import numpy as np
from jax import lax
from jaxtyping import Array

GROUP = 8
"""LLVM unrolls a reduction this short, and then vectorises the loop around it."""


def reduce_together(terms: list[Array], combine: Callable, identity: float, axis: int) -> list[Array]:
    """Reduces two or more arrays in one pass, fused with the arithmetic that makes them.

    XLA never vectorises along `axis`, so it should be about `GROUP` long, with a long axis after it.
    """
    identities = [np.array(identity, term.dtype) for term in terms]
    return lax.reduce(terms, identities, lambda left, right: list(map(combine, left, right)), (axis,))
