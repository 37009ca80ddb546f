"""The posterior density at many points, on every core unless it is traced."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxel.bayes.density import StandardPosterior
from jaxel.runtime.arrays import in_turn, is_on_host, xp
from jaxel.runtime.cores import default_platform
from jaxel.runtime.execute import Each, Effort, each_until_decided, run_many, run_one
from jaxel.runtime.padding import in_groups
from jaxel.runtime.status import UNDECIDED, Status

HANDFUL = 16
"""The number of points at which `with_gradients` is compiled."""

_MOST_AT_ONCE = 256
_ENTRIES_SIDE_BY_SIDE, _ENTRIES_A_CALL = 2**16, 2**20  # Of g, on a CPU.
_MORE_ON_AN_ACCELERATOR = 64
_FEWER_WITH_CARE = 8


class Evaluated(NamedTuple):
    """The log density is -inf outside the support or at a NaN point, and NaN where the solver failed."""

    log_density: Float[Array, " points"]
    status: Int[Array, " points"]
    gradient: Float[Array, "points p"] | None = None
    with_care: Bool[Array, " points"] | None = None

    def without(self, z: Float[Array, "points p"]) -> "Evaluated":
        """With no density where z is NaN."""
        absent = jnp.isnan(z).any(1)
        return self._replace(
            log_density=jnp.where(absent, -jnp.inf, self.log_density),
            status=jnp.where(absent, Status.INFEASIBLE, self.status),
        )


def _fitting(target: StandardPosterior, entries: int) -> int:
    """How many points have about this many entries of g on a CPU, as a power of two."""
    each = target.model.num_independent_rows * len(target.centre)
    more = 1 if default_platform() == "cpu" else _MORE_ON_AN_ACCELERATOR
    return min(_MOST_AT_ONCE * more, 2 ** max(0, (entries * more // each).bit_length() - 1))


def _block(target: StandardPosterior, z: Float[Array, "points p"]) -> Evaluated:
    size = min(len(z), _fitting(target, _ENTRIES_SIDE_BY_SIDE))
    return Evaluated(*lax.map(target.evaluate, jnp.nan_to_num(z), batch_size=size)).without(z)


def _in_blocks(target: StandardPosterior, z: Float[Array, "points p"]) -> Evaluated:
    if not is_on_host():
        return _block(target, z)
    size = _fitting(target, _ENTRIES_A_CALL)  # One size for every call, so that it compiles once.
    size = max(1, size // _FEWER_WITH_CARE) if target.effort == Effort.FULL else size
    return jax.tree.map(
        lambda field: field.ravel()[: len(z)], run_many(_block, (target, Each(in_groups(z, size))), 1)
    )


def _with_gradients(target: StandardPosterior, z: Float[Array, "points p"]) -> Evaluated:
    (values, status), gradients = lax.map(
        jax.value_and_grad(target.evaluate, has_aux=True), jnp.nan_to_num(z)
    )
    return Evaluated(values, status, gradients, jnp.full(len(z), target.effort == Effort.FULL)).without(z)


def _in_handfuls(target: StandardPosterior, z: Float[Array, "points p"]) -> Evaluated:
    found = in_turn(lambda z: run_one(_with_gradients, (target, z)), in_groups(z, HANDFUL))
    return jax.tree.map(lambda field: field.reshape(-1, *field.shape[2:])[: len(z)], found)


def _decided(evaluate: Callable[..., Evaluated], target: StandardPosterior, z: Array) -> Evaluated:
    if not is_on_host():
        return evaluate(target, z)
    return each_until_decided(lambda effort, rows: evaluate(target.making(effort), z[rows]))


def log_densities(
    target: StandardPosterior, z: Float[Array, "points p"], few: bool = False
) -> Float[Array, " points"]:
    """With `few`, by the slower code of `with_gradients`, which a sampler that climbs has compiled anyway."""
    return _decided(_in_handfuls if few else _in_blocks, target, z).log_density


def cheap_log_densities(
    target: StandardPosterior, z: Float[Array, "points p"], if_undecided: Float[Array, " points"], few: bool
) -> Float[Array, " points"]:
    """As `log_densities`, but never compiling the solver's careful path."""
    found = (_in_handfuls if few else _in_blocks)(target.making(Effort.PLAIN), z)
    return xp.where(found.status == UNDECIDED, if_undecided, found.log_density)


def with_gradients(target: StandardPosterior, z: Float[Array, "points p"]) -> Evaluated:
    return _decided(_in_handfuls, target, z)
