"""What jaxel is compared with: a textbook solver, statsmodels, NumPy, and R if it is installed."""

import os
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special
from statsmodels.emplike.descriptive import DescStat
from timing import Timing

from jaxel.runtime.cores import num_workers


@jax.jit
@jax.vmap
def textbook(g: Array) -> Array:
    """-2 log R by damped Newton, with a library solve and a backtracking line search."""

    def log_sum(multiplier: Array) -> Array:
        return jnp.nan_to_num(jnp.log1p(g @ multiplier).sum(), nan=-jnp.inf)

    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        multiplier, _, steps = state
        scores = g / (1 + g @ multiplier)[:, None]
        gradient, height = scores.sum(0), log_sum(multiplier)
        direction = jnp.linalg.solve(scores.T @ scores, gradient)
        gain = gradient @ direction

        def falls_short(length: Array) -> Array:
            return (gain > 1e-6) & (log_sum(multiplier + length * direction) < height + 0.3 * length * gain)

        length = lax.while_loop(falls_short, lambda length: length / 2, 1.0)
        return multiplier + length * direction, gain, steps + 1

    start = jnp.zeros(g.shape[1]), jnp.inf, 0
    return 2 * log_sum(lax.while_loop(lambda state: (state[1] > 1e-12) & (state[2] < 100), step, start)[0])


def statsmodels_statistic(g: np.ndarray) -> float:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        if g.ndim == 2:
            return DescStat(g).mv_test_mean(np.zeros(g.shape[1]))[0]
        return DescStat(g).test_mean(0)[0] if g.min() < 0 < g.max() else np.inf


def numpy_cauchy_estimate(x: np.ndarray) -> float:
    """In place, a cache-sized block of candidates at a time."""
    log_likelihoods = np.empty_like(x)
    block = max(1, 50_000 // len(x))
    for start in range(0, len(x), block):
        terms = x - x[start : start + block, None]
        terms *= terms
        terms += 1
        log_likelihoods[start : start + block] = -np.log(terms, out=terms).sum(1)
    return np.average(x, weights=np.exp(log_likelihoods - log_likelihoods.max()))


def scipy_generalized_laplace_estimate(x: np.ndarray, shape: float) -> float:
    """With no skew and a variance of 1 for the normal part."""
    order, z = shape - 0.5, np.maximum(2**0.5 * abs(x - x[:, None]), 1e-30)
    log_likelihoods = (order * np.log(z) + np.log(special.kve(order, z)) - z).sum(1)
    return special.softmax(log_likelihoods) @ x


def in_r(job: str, values: np.ndarray) -> list[Timing]:
    """The routes of `peers.R` whose packages are installed."""
    if not shutil.which("Rscript"):
        return []
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PEER_THREADS": str(num_workers())}
    with tempfile.TemporaryDirectory() as folder:
        values.tofile(path := Path(folder, "values"))
        command = ["Rscript", Path(__file__).with_name("peers.R"), job, path, *map(str, values.shape)]
        output = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    lines = [line.split("\t") for line in output.splitlines()]
    return [
        Timing(route, float(time), None if answer == "NA" else float(answer)) for route, time, answer in lines
    ]
