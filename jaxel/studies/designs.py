"""Named ways of simulating data. Each is `simulate(key, n, **settings)` with the truth that goes with it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxel.studies.settings import Values


class Design(NamedTuple):
    simulate: Callable
    truth: Values


def _schennach(key: PRNGKeyArray, n: int, scale: float = 1.0) -> Float[Array, " n"]:
    """Normal data, for moments that assert a variance of 1. Any other scale misspecifies them."""
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    return scale * jax.random.normal(key, (n,))


DESIGNS = {"schennach": Design(_schennach, truth=0.0)}
