"""Telling moments that jump as θ moves from those that are continuous."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array, Bool, PyTree

from jaxel.models.estimate import FirstEstimate
from jaxel.models.model import Model
from jaxel.runtime.arrays import in_jax, product
from jaxel.runtime.compiling import compiled
from jaxel.runtime.data import first_row

_ROUNDING_OPERATIONS = {"sign", "floor", "ceil", "round", "rem"}
_PROBE_WIDTH = 4  # In standard errors.
_PROBE_HALVINGS = 24


def _is_discrete(operation: Any) -> bool:
    inner = [step for program in jaxprs_in_params(operation.params) for step in program.eqns]
    return (
        operation.primitive.name in _ROUNDING_OPERATIONS
        or any(not jnp.issubdtype(variable.aval.dtype, jnp.floating) for variable in operation.outvars)
        or any(map(_is_discrete, inner))
    )


def may_jump(model: Model) -> bool:
    """Whether the moment function compares or rounds anything that depends on θ."""
    start = jax.ShapeDtypeStruct((len(model.names),), jnp.result_type(*jax.tree.leaves(model.init)))
    with in_jax():
        program = jax.make_jaxpr(model.moments_of)(start, first_row(model.data)).jaxpr
    moving = {id(program.invars[0])}
    for operation in program.eqns:
        if moving.intersection(map(id, operation.invars)):
            if _is_discrete(operation):
                return True
            moving.update(map(id, operation.outvars))
    return False


@compiled
def jumps_near(model: Model, estimate: FirstEstimate) -> Bool[Array, ""]:
    """Bisects a line through the estimate, for each row, towards the change that its derivative misses.

    What is left at the end is a jump. A mere kink, as in Huber's ψ, leaves nothing.
    """
    p = len(estimate.params)
    # Unequal shares, so that no simple combination of the parameters stays fixed along the line.
    along = _PROBE_WIDTH * product(
        estimate.scale, jnp.sqrt(jnp.arange(1, p + 1, dtype=estimate.scale.dtype) / p)
    )
    halvings = min(_PROBE_HALVINGS, int(jnp.finfo(along.dtype).nmant) // 2)

    def of_row(row: PyTree, spread: Array) -> Array:
        def moments(position: Array) -> Array:
            return (
                model.moments_of(jnp.clip(estimate.params + position * along, *model.parameters.bounds), row)
                / spread
            )

        def unexplained(middle: Array, reach: Array) -> Array:
            _, change = jax.jvp(moments, (middle,), (2 * reach,))
            return jnp.nan_to_num(abs(moments(middle + reach) - moments(middle - reach) - change)).max()

        def halve(turn: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            middle, reach, _ = state
            halves = middle + jnp.array([-0.5, 0.5], reach.dtype) * reach
            misses = jax.vmap(unexplained, (0, None))(halves, reach / 2)
            return halves[misses.argmax()], reach / 2, misses.max()

        one = jnp.ones((), along.dtype)
        return lax.fori_loop(0, halvings, halve, (one / 7, one, one))[2]

    spread = abs(jax.vmap(model.moments_of, (None, 0))(estimate.params, model.data)).mean(0)
    left = jax.vmap(of_row, (0, None))(model.data, jnp.where(spread > 0, spread, 1))
    return left.max() > 0.5 ** (halvings / 2) + 100 * estimate.resolution
