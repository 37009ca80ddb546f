"""Running a posterior's steps: as one compiled program under a trace, and otherwise from NumPy.

On the host only the functions marked `compiled`, and those given to `run_one`, wait for XLA. Unlike a fit, a
posterior is never compiled whole with use. A chain would magnify the change in rounding, and the same key
would give other draws.
"""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt32

from jaxel.runtime import precision
from jaxel.runtime.arrays import is_on_host, on_host, xp
from jaxel.runtime.cores import in_this_scope

Result = TypeVar("Result")

Key = UInt32[Array, " words"]
"""The data of a JAX key. On the host NumPy draws from it, since each of JAX's draws is slow to compile."""


def conduct(core: Callable[..., Result], *arguments: PyTree, **settings: Any) -> Result:
    """Calls a `stepwise` core. Unless it is traced, that is on the host and needs `float64_scope`."""
    if precision.is_traced(arguments):
        return core(*arguments, **settings)
    with on_host():
        return core(*precision.cast(jax.device_get(arguments), np.float64), **settings)


@contextlib.contextmanager
def meanwhile(jobs: Sequence[Callable[[], Any]]) -> Iterator[None]:
    """Does each job in a thread while the block runs, and waits for them after it, except on Ctrl-C."""
    pool = concurrent.futures.ThreadPoolExecutor(max(1, len(jobs)))
    started = [pool.submit(in_this_scope(job)) for job in jobs]
    pool.shutdown(wait=False)
    try:
        yield
    except Exception:
        concurrent.futures.wait(started)
        raise
    for job in started:
        job.result()


def key_data(key: int | PRNGKeyArray) -> Key:
    """Of a seed or any JAX key, in the width of JAX's default kind of key."""
    words: Any
    if isinstance(key, int | np.integer):  # As `jax.random.key` splits it, with nothing to compile.
        words = np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    else:
        words = jax.random.key_data(precision.as_key(key))
    shape = jax.eval_shape(jax.random.PRNGKey, 0).shape
    return words if words.shape == shape else precision.numpy_for(words).resize(words, shape)


def split(key: Key, *shape: int) -> UInt32[Array, "*shape words"]:
    if is_on_host():
        return xp.asarray(
            np.random.default_rng(key).integers(2**32, size=(*shape, len(key)), dtype=np.uint32)
        )
    return jax.random.split(key, shape)


def normal(key: Key, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    if is_on_host():
        return xp.asarray(np.random.default_rng(key).standard_normal(shape))
    return jax.random.normal(key, shape, dtype)


def cholesky(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """NaN unless the matrix is positive definite, in NumPy as in JAX."""
    try:
        return xp.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return matrix * np.nan
