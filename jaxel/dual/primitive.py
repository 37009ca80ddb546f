"""The solver as a JAX primitive, so that a plain `vmap` reaches the batched code for its platform.

`vmap` only adds a batch axis here. The solver is traced once, at lowering, when the whole batch and
the platform are known. (`custom_vmap` would trace it at every level, and for every platform.)
The derivative rule belongs to the primitive too: inside `scan`, JAX 0.10 forgets a `custom_jvp` after
its first use, which makes second derivatives silently wrong.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jaxel.dual import gpu, schedule
from jaxel.dual.careful import Outcome
from jaxel.dual.derivatives import solution_tangents
from jaxel.dual.divergences import Divergence
from jaxel.dual.schedule import Batch
from jaxel.runtime.batches import over_batch
from jaxel.runtime.compat import ShapedArray
from jaxel.runtime.precision import standard_promotion


def find_multiplier(
    g: Float[Array, "*#batch n q"],
    counts: Float[Array, "*#batch n"] | None,
    divergence: Divergence,
    careful: bool,
) -> Outcome:
    """Solves each problem. Without `careful`, which is slow to compile, some may be left `UNDECIDED`."""
    operands = [g] if counts is None else [g, counts]
    return Outcome(*_solve_p.bind(*operands, divergence=divergence, careful=careful))


def _outcome_types(g: Any, counts: Any = None, *, divergence: Divergence, careful: bool) -> list[Any]:
    shape, q = Batch(g, counts).shape, g.shape[-1]
    fields = [((q,), g.dtype), ((divergence.num_totals,), g.dtype), ((), np.int32), ((q,), np.bool_)]
    return [ShapedArray(shape + tail, np.dtype(dtype)) for tail, dtype in fields]


@standard_promotion()
def _solve_on(
    platform: str, g: Array, counts: Array | None = None, *, divergence: Divergence, careful: bool
) -> Outcome:
    batch = Batch(g, counts)
    types = Outcome(*_outcome_types(g, counts, divergence=divergence, careful=careful))
    if batch.size == 0:
        return jax.tree.map(lambda field: jnp.zeros(field.shape, field.dtype), types)
    budget = schedule.CPU if platform == "cpu" else schedule.ACCELERATOR
    with jax.enable_x64(g.dtype == np.float64):  # Lowering may happen outside the scope that traced the call.
        if platform == "cuda" and gpu.kernel_serves(batch, divergence):
            outcome = gpu.solve_fused(batch, divergence)
        else:
            outcome = schedule.solve_quickly(batch, divergence, budget)
        if careful:
            outcome = schedule.settle(outcome, batch, divergence, budget)
        return jax.tree.map(lambda values, field: values.reshape(field.shape), outcome, types)


@functools.partial(jax.jit, static_argnames=["divergence", "careful"])
def _compiled(*operands: Array, divergence: Divergence, careful: bool) -> list[Array]:
    return _solve_p.bind(*operands, divergence=divergence, careful=careful)


def _solve_now(*operands: Array, **settings: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, **settings)


def _add_batch_axis(
    operands: Sequence[Array], axes: Sequence[int | None], **settings: Any
) -> tuple[list[Array], list[int]]:
    moved = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)
    ]
    return _solve_p.bind(*moved, **settings), [0] * len(Outcome._fields)


@standard_promotion()
def _differentiate(operands: Sequence[Array], tangents: Sequence[Any], **settings: Any) -> tuple[Any, Any]:
    multiplier, _, status, kept = outcome = _solve_p.bind(*operands, **settings)
    absent = [None] * (2 - len(operands))
    moving = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    moved = over_batch(
        functools.partial(solution_tangents, settings["divergence"]),
        [*operands, *absent, *moving, *absent, multiplier, status, kept],
        ranks=[2, 1, 2, 1, 1, 0, 1],
    )
    return outcome, [*moved, *(ad.Zero(jax.typeof(field).to_tangent_aval()) for field in (status, kept))]


_solve_p = Primitive("jaxel_solve")
_solve_p.multiple_results = True
_solve_p.def_abstract_eval(_outcome_types)
_solve_p.def_impl(_solve_now)
ad.primitive_jvps[_solve_p] = _differentiate
batching.primitive_batchers[_solve_p] = _add_batch_axis
mlir.register_lowering(_solve_p, mlir.lower_fun(functools.partial(_solve_on, "other")))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(
        _solve_p, mlir.lower_fun(functools.partial(_solve_on, _platform)), platform=_platform
    )
