"""The jobs that are timed. Each yields rows whose answers have been checked."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import fits
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import peers
from scipy import stats
from timing import Row, Timing, checked, measure

import jaxel
from jaxel.runtime.cores import default_platform

ENTRIES = 2 * 10**7 if default_platform() == "cpu" else 2 * 10**8


def _near_the_mean(rng: np.random.Generator, n: int, q: int, skewed: bool = False) -> np.ndarray:
    """Samples tested one standard error from their mean in each coordinate."""
    shape = (ENTRIES // (n * q) if n < 10**6 else 1, n, q)
    x = rng.exponential(size=shape) if skewed else rng.standard_normal(shape)
    return x - x.mean(1, keepdims=True) - n**-0.5


def _eager(g: np.ndarray) -> Timing:
    return measure("eager", lambda: jaxel.solve(g if len(g) > 1 else g[0]).statistic, len(g))


def _vmapped(g: np.ndarray) -> Timing:
    function, resident = jax.jit(jax.vmap(lambda g: jaxel.solve(g).statistic)), jax.device_put(g)
    return measure("jit(vmap)", lambda: function(resident), len(g))


def solve(rng: np.random.Generator, n: int, q: int, skewed: bool = False) -> Iterator[Row]:
    g = _near_the_mean(rng, n, q, skewed)
    share = jax.device_put(g[: max(1, len(g) // 10)])
    theirs = [
        measure("textbook", lambda: peers.textbook(share), len(share)),
        measure("statsmodels", lambda: peers.statsmodels_statistic(g[0])),
        *peers.in_r("solve", g[0]),
    ]
    for route in _eager, _vmapped:
        yield checked(f"solve {n}×{q}{', skewed' if skewed else ''}", route(g), theirs, rtol=1e-6)


def single(rng: np.random.Generator) -> Iterator[Row]:
    """One small solve a call, where Python's overhead is nearly all of the time."""
    g = _near_the_mean(rng, 100, 2)[:1]
    theirs = [measure("statsmodels", lambda: peers.statsmodels_statistic(g[0])), *peers.in_r("solve", g[0])]
    unbatched = [peer for peer in theirs if peer.answer is not None]
    yield checked("one solve a call, 100×2", _eager(g), unbatched, rtol=1e-6)


def infeasible(rng: np.random.Generator, n: int, q: int) -> Iterator[Row]:
    """Here the peer is jaxel itself, on the same batch with every problem feasible."""
    g = _near_the_mean(rng, n, q)
    spoilt = rng.random(len(g)) < 0.05
    normal = np.full(q, q**-0.5)
    to_the_edge = (g[spoilt] @ normal).min(1)[:, None, None] * normal
    on_a_face = g[spoilt].copy()
    on_a_face[..., 0] = on_a_face[..., 0] > 0
    kinds = {
        "far outside": g[spoilt] + 10,
        "just outside": g[spoilt] - 1.001 * to_the_edge,
        "on a face": on_a_face,
    }
    for route in _eager, _vmapped:
        baseline = route(g)
        expected = np.where(spoilt, np.inf, baseline.answer)
        for kind, replacements in kinds.items():
            mixed = g.copy()
            mixed[spoilt] = replacements
            yield checked(
                f"{n}×{q}, 5% {kind}",
                route(mixed),
                [Timing("all feasible", baseline.seconds, expected)],
                1e-9,
            )


COVERAGE = """
replications = {replications}
data = {{ distribution = "LogNormal", n = 20 }}
analysis = [{{ name = "EL", model = "mean", measures = ["coverage"] }}]
"""


def coverage(rng: np.random.Generator) -> Iterator[Row]:
    """The whole of `jaxel.run`, files and report included, less the time that JAX reports for compiling."""
    g = rng.lognormal(size=(10_000, 20)) - np.exp(0.5)
    cutoff = stats.chi2.ppf(0.95, 1)
    covered = jaxel.solve(g[..., None]).statistic <= cutoff
    theirs = [
        measure(
            "statsmodels", lambda: np.mean([peers.statsmodels_statistic(one) <= cutoff for one in g]), len(g)
        ),
        *peers.in_r("coverage", g),
    ]
    checked("coverage on the peers' samples", Timing("eager", 0, covered.mean()), theirs, rtol=3e-4)

    replications, compiling = ENTRIES // 4, []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: (
            compiling.append(seconds) if event.endswith("backend_compile_duration") else None
        )
    )
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "coverage.toml")).write_text(COVERAGE.format(replications=replications))
        run, start = jaxel.run, time.perf_counter()
        summary = run(config, folder)
        seconds = time.perf_counter() - start - sum(compiling)
    ours = Timing("jaxel.run", seconds / replications, summary["value"][0], sum(compiling))
    yield checked("coverage study, n = 20", ours, theirs, rtol=0.02)  # Five of the peers' Monte Carlo errors.


def posterior(rng: np.random.Generator) -> Iterator[Row]:
    """Seconds per effective draw, warm-up included. The answer checked is a posterior sd."""
    x = np.c_[np.ones(500), rng.standard_normal((500, 4))]
    y = x.sum(1) / 2 + rng.standard_normal(500) * np.sqrt((1 + x[:, 1] ** 2) / 2)
    frame = pd.DataFrame(np.c_[y, x[:, 1:]], columns=list("yabcd"))
    theirs = peers.in_r("posterior", np.c_[y, x])

    def draw(sampler: str) -> jaxel.Posterior:
        return jaxel.sample(
            jaxel.models.regression("y ~ .", frame), dist.Normal(0, 10), "el", sampler, draws=5000
        )

    for sampler in ("auto", "independence") if theirs else ():
        timing = measure(f"sample, {sampler}", functools.partial(draw, sampler))
        ours = timing._replace(seconds=timing.seconds / timing.answer.ess.min(), answer=timing.answer.sd[1])
        yield checked("posterior 500×5", ours, theirs, rtol=0.1)


def cauchy(rng: np.random.Generator, n: int) -> Iterator[Row]:
    """Seconds per pair of observations."""
    x, family = 3 + rng.standard_cauchy(n), jaxel.families.Cauchy(scale=1.0)
    ours = measure("eager", lambda: jaxel.weighted_estimate(x, family, "single").estimate, n * n)
    yield checked(
        f"Cauchy estimate, n = {n}",
        ours,
        [measure("NumPy", lambda: peers.numpy_cauchy_estimate(x), n * n)],
        1e-9,
    )


def generalized_laplace(rng: np.random.Generator) -> Iterator[Row]:
    """Seconds per pair, at an order for which the Bessel function has no closed form."""
    family = jaxel.families.GeneralizedLaplace(shape=1.7)
    x = family.sample(int(rng.integers(1000)), 1000, location=3)
    ours = measure("eager", lambda: jaxel.weighted_estimate(x, family, "single").estimate, x.size**2)
    theirs = measure("SciPy", lambda: peers.scipy_generalized_laplace_estimate(x, 1.7), x.size**2)
    yield checked("generalized Laplace estimate, n = 1000", ours, [theirs], rtol=1e-9)


_SHAPES = [(100, 2), (1000, 5), (10_000, 10), (10**6, 3)]
if default_platform() != "cpu":
    _SHAPES += [(128, 2), (1024, 5), (8192, 10)]

WORKLOADS: dict[str, Callable[[np.random.Generator], Iterator[Row]]] = {
    **{f"solve-{n}x{q}": functools.partial(solve, n=n, q=q) for n, q in _SHAPES},
    **{
        f"skewed-{n}x{q}": functools.partial(solve, n=n, q=q, skewed=True)
        for n, q in [(37, 2), (333, 3), (2500, 20)]
    },
    **{f"infeasible-{n}x{q}": functools.partial(infeasible, n=n, q=q) for n, q in _SHAPES[:2]},
    "single": single,
    "coverage": coverage,
    **fits.WORKLOADS,
    "posterior": posterior,
    **{f"cauchy-{n}": functools.partial(cauchy, n=n) for n in (1000, 20_000)},
    "generalized-laplace": generalized_laplace,
}
