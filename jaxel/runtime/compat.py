"""Every workaround for a version of JAX, and the parts of JAX that it does not promise to keep.

When the oldest supported version rises, delete what no longer applies, here and where it is used.
"""

import math
import re
from typing import Any

import jax

_VERSION = jax.__version_info__

ShapedArray = jax.core.ShapedArray
Tracer = jax.core.Tracer
eval_jaxpr = jax.core.eval_jaxpr
eval_context = jax.core.eval_context
"""Computes at once, even within a trace."""

QUICK_COMPILING = {"xla_cpu_use_fusion_emitters": False} if _VERSION < (0, 11) else {}
"""Options for code with many small operations. The older emitters take a third less time, and run as fast."""

HAS_GPU_KERNELS = _VERSION >= (0, 11)
"""Whether Pallas has all that `dual.gpu` needs."""

LAUNCHES_EACH_OPERATION = _VERSION < (0, 12)
"""Whether each operation in a loop on CPU has a fixed cost, which problems side by side can share."""

VECTORISES_PRODUCTS = _VERSION < (0, 12)
"""Whether a matrix's product with a vector is vectorised along its rows on CPU."""

# jaxlib keeps a batch of under 200,000 operations in the calling thread. No routine counts 100 n³ a matrix.
_LAPACK_INLINE = 2000


def jax_option(name: str) -> Any:
    """Its value in this thread. `jax.config.read` refuses the options that a `with` block can set."""
    return getattr(jax.config, name)


def must_run_alone(function: Any, *arguments: Any) -> bool:
    """Whether calling a jitted `function` from every core at once could deadlock.

    In JAX 0.10 a large batched LAPACK call waits for helpers from the pool that it runs in; 0.12 does not.
    """
    if _VERSION >= (0, 12):
        return False
    calls = re.findall(r'@lapack_.*num_batch_dims = "[1-9].*', function.lower(*arguments).as_text())
    shapes = [
        list(map(int, sizes.split("x"))) for sizes in re.findall(r"tensor<(\d+(?:x\d+){2,})x", "".join(calls))
    ]
    return any(math.prod(one[:-2]) > 1 and math.prod(one) * max(one[-2:]) > _LAPACK_INLINE for one in shapes)
