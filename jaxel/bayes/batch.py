"""The posterior density at many points, on every core unless it is traced."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxel.bayes.density import StandardPosterior
from jaxel.runtime.cores import default_platform
from jaxel.runtime.execute import Each, run_many
from jaxel.runtime.precision import is_traced
from jaxel.runtime.status import UNDECIDED, Status

State = TypeVar("State")


class _Values(NamedTuple):
    log_density: Float[Array, " points"]
    status: Int[Array, " points"]


def _fitting(target: StandardPosterior, entries: int, most: int) -> int:
    """How many points have about this many entries of g on a CPU, as a power of two."""
    each = target.model.num_independent_rows * len(target.centre)
    more = 1 if default_platform() == "cpu" else 2**6
    return min(most * more, 2 ** max(0, (entries * more // each).bit_length() - 1))


def _block(target: StandardPosterior, z: Float[Array, "points p"], careful: bool) -> _Values:
    target = dataclasses.replace(target, careful=careful)
    absent = jnp.isnan(z).any(1)
    values, status = lax.map(
        target.evaluate, jnp.nan_to_num(z), batch_size=min(len(z), _fitting(target, 2**16, 256))
    )
    return _Values(jnp.where(absent, -jnp.inf, values), jnp.where(absent, Status.INFEASIBLE, status))


def log_densities(
    target: StandardPosterior, z: Float[Any, "points p"], instead_of_care: Float[Any, " points"] | None = None
) -> Float[Any, " points"]:
    """-inf outside the support or at a NaN point, and NaN where the solver failed.

    Values `instead_of_care` serve where the solver's fast path is undecided, so that no other is compiled.
    """
    if is_traced(target, z):
        values, status = _block(target, z, careful=instead_of_care is None)
        return values if instead_of_care is None else jnp.where(status == UNDECIDED, instead_of_care, values)

    def in_blocks(z: np.ndarray, size: int, careful: bool) -> _Values:
        blocks = np.resize(z, (-(-len(z) // size), size, z.shape[1]))
        return _Values(
            *(
                field.ravel()[: len(z)]
                for field in run_many(_block, (target, Each(blocks)), 1, careful=careful)
            )
        )

    size = _fitting(target, 2**20, 256)  # One size for every call, so that it compiles once.
    values, status = in_blocks(z := np.asarray(z), size, careful=False)
    if instead_of_care is not None:
        return np.where(status == UNDECIDED, instead_of_care, values)
    if (undecided := status == UNDECIDED).any():
        values[undecided] = in_blocks(z[undecided], max(1, size // 8), careful=True).log_density
    return values


def repeat(step: Callable[[Any, State], State], state: State, times: int, traced: bool) -> State:
    """`step(index, state)` in turn. Untraced, each step may use every core, and Ctrl-C is felt."""
    if traced:
        return lax.fori_loop(0, times, step, state)
    for index in range(times):
        state = step(np.int64(index), state)
    return state


def on_host(arrays: State) -> State:
    """As NumPy unless they are traced, so that small steps with them compile nothing."""
    return arrays if is_traced(arrays) else jax.device_get(arrays)
