"""Named ways of simulating data. Each gives `simulate(key, n)` and the true values, from its settings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxel.families import GeneralizedLaplace
from jaxel.weighted.family import known


class Design(NamedTuple):
    simulate: Callable
    truths: dict[str, Any]
    """By kind: "mean", "location" and so on."""


def _schennach(scale: float = 1.0) -> Design:
    """Normal data, for moments that assert a variance of 1. Any other scale misspecifies them."""
    scale = known(scale, "scale", positive=True, most_axes=0)
    return Design(
        lambda key, n: scale * jax.random.normal(key, (n,)), {"mean": 0.0, "location": 0.0, "scale": scale}
    )


def _generalized_laplace(shape: float, skew: Any = 0.0, cov: Any = 1.0, location: Any = 0.0) -> Design:
    family, location = (
        GeneralizedLaplace(known(shape, "shape", most_axes=0), skew, cov),
        known(location, "location"),
    )
    truths = {"location": location, "shape": shape, "mean": location + shape * family.skew}
    return Design(lambda key, n: family.sample(key, n, location), truths)


DESIGNS: dict[str, Callable[..., Design]] = {
    "generalized_laplace": _generalized_laplace,
    "schennach": _schennach,
}
