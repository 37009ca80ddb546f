"""The fused GPU kernel: a thread block holds one problem in registers and runs `newton.iterate` on it."""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxel.dual.careful import Outcome
from jaxel.dual.columns import Vectors
from jaxel.dual.divergences import EL, ET, ETEL, Divergence
from jaxel.dual.newton import Progress, iterate
from jaxel.dual.schedule import Batch
from jaxel.runtime.compat import HAS_GPU_KERNELS
from jaxel.runtime.status import RUNNING

_THREADS = 128
_ENTRIES_PER_THREAD = 48  # Beyond this the columns and their products no longer fit a thread's registers.
_MOST_MOMENTS = 6
_HOPPER = 9.0


def kernel_serves(batch: Batch, divergence: Divergence) -> bool:
    """Whether this JAX, these cards and this batch suit the kernel. Otherwise plain XLA is used."""
    n, q = batch.g.shape[-2:]
    capabilities = [float(getattr(device, "compute_capability", _HOPPER)) for device in jax.local_devices()]
    return (
        HAS_GPU_KERNELS
        and all(_HOPPER <= capability < 11 for capability in capabilities)
        and batch.counts is None
        and type(divergence) in (EL, ET, ETEL)  # Others use functions that the kernel language lacks.
        and q <= _MOST_MOMENTS
        and n >= _THREADS // 4  # With fewer rows most threads would idle.
        and math.ceil(n / _THREADS) * (q + 1) <= _ENTRIES_PER_THREAD
    )


def solve_fused(batch: Batch, divergence: Divergence, interpret: Any = None) -> Outcome:
    """The kernel's counterpart of `schedule.solve_quickly`."""
    plgpu = importlib.import_module("jax.experimental.pallas.mosaic_gpu")  # Slow, and only a GPU needs it.

    g = batch.take(None).g
    problems, n, q = g.shape
    columns = jnp.pad(g.mT, [(0, 0), (0, 0), (0, -n % _THREADS)])
    layout = plgpu.Layout.WG_STRIDED(columns.shape[-1:], vec_size=1)

    def body(columns_ref: Any, numbers_ref: Any, status_ref: Any) -> None:
        problem = lax.axis_index("problem")
        loaded = [plgpu.load(columns_ref.at[problem, j], layout=layout, optimized=False) for j in range(q)]
        start = Progress([jnp.zeros((), g.dtype)] * q, jnp.int32(RUNNING), jnp.int32(0))
        end, totals = iterate(Vectors(None, loaded), divergence, start, lambda running: running)
        for field, number in enumerate([*end.multiplier, *totals]):
            numbers_ref[problem, field] = number
        status_ref[problem] = end.status

    outputs = (
        jax.ShapeDtypeStruct((problems, q + divergence.num_totals), g.dtype),
        jax.ShapeDtypeStruct((problems,), jnp.int32),
    )
    kernel = plgpu.kernel(
        body, out_type=outputs, grid=(problems,), grid_names=("problem",), interpret=interpret
    )
    numbers, status = kernel(columns)
    return Outcome(numbers[:, :q], numbers[:, q:], status, jnp.ones((problems, q), bool))
