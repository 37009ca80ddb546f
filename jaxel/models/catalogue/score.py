"""Maximum likelihood as an estimating equation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxel.models.model import Model


def _score(log_density: Callable, theta: PyTree, row: PyTree) -> list[Array]:
    gradient = jax.grad(lambda theta: jnp.sum(log_density(theta, row)))(theta)
    return [part.ravel() for part in jax.tree.leaves(gradient)]


def score(log_density: Callable[[PyTree, PyTree], Any], data: Any, init: Any, **options: Any) -> Model:
    """The gradient of `log_density(theta, row)` as moments. The estimate is the MLE, and tests and
    intervals for it hold even if the density is wrong. Options are as for `Model`."""
    if not callable(log_density):
        raise ValueError("log_density must be a function of theta and one row of the data")
    return Model(functools.partial(_score, log_density), data, init, **options)
