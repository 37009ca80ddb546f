"""Each public computation, eager, batched and differentiated, at three sizes, with the worst gaps first.

Usage: python experiments/benchmarks/surface.py [PREFIX ...]

The peer is statsmodels or SciPy where they have the feature, and its answer is checked. Otherwise the
baseline is statsmodels' test of one mean on as many rows, so 0.1 means that the job costs ten such tests.
"""

import json
import resource
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import peers
import statsmodels.api as sm
from run import duration
from scipy import stats
from statsmodels.emplike.descriptive import DescStat
from timing import checked, measure, megabytes

import jaxel
from jaxel import bayes, families, fit, models, npmle

SIZES = 37, 503, 5030
BATCHED_ROWS = 2**15
Data = dict[str, Any]


class Feature(NamedTuple):
    job: Callable[[Data], Any]
    peer: Callable[[Data], Any] | None = None
    routes: str = "eager"
    """`vmap` and `gradient` compile for long, so they run at the middle size alone."""


def draw(rng: np.random.Generator, n: int) -> Data:
    """Skewed and discrete columns, with hypotheses about one standard error from the truth."""
    x, z, noise = rng.gamma(4, size=n), rng.poisson(3, n) * 1.0, rng.standard_t(6, n)
    life, limit = rng.exponential([[1], [3]], (2, n))
    data = {
        "x": x,
        "z": z,
        "y": x / 2 + z + noise,
        "time": np.minimum(life, limit),
        "event": 1.0 * (life <= limit),
    }
    return data | {"design": np.c_[np.ones(n), x, z], "wide": rng.exponential(size=(n, min(50, n // 10))) - 1}


def _solve(method: str, shift: float = 0) -> Callable[[Data], Any]:
    return lambda d: jaxel.solve(d["wide"] + shift, method).statistic


def _test(build: Callable, name: str, value: float, *columns: str) -> Callable[[Data], Any]:
    return lambda d: fit(build(*(d[column] for column in columns))).test({name: value}).statistic


def _line(d: Data, family: str = "gaussian", response: str = "y") -> jaxel.Model:
    return models.regression(d[response], d["design"], family)


def _weighted(family: families.Family, candidates: str = "auto") -> Callable[[Data], Any]:
    return lambda d: jaxel.weighted_estimate(d["x"], family, candidates).estimate.sum()


ALL = "eager vmap gradient"
FEATURES = {
    "solve, up to 50 moments": Feature(_solve("el"), lambda d: peers.statsmodels_statistic(d["wide"]), ALL),
    "solve, infeasible": Feature(_solve("el", 1.0), routes="eager vmap"),
    "solve, ETEL": Feature(_solve("etel"), routes="eager vmap"),
    "solve, adjusted": Feature(_solve("adjusted")),
    "solve, regularized": Feature(_solve("regularized")),
    "mean, interval by chi-square": Feature(
        lambda d: fit(models.mean(d["x"]), calibration="chi2").confint("mean")[1],
        lambda d: DescStat(d["x"]).ci_mean()[1],
        ALL,
    ),
    "mean, default interval": Feature(lambda d: fit(models.mean(d["x"])).confint("mean")[1], routes=ALL),
    "mean, bootstrap test": Feature(
        lambda d: fit(models.mean(d["z"])).test(3, calibration="bootstrap").p_value
    ),
    "variance, test": Feature(
        _test(models.variance, "variance", 4, "x"), lambda d: DescStat(d["x"]).test_var(4)[0], "eager vmap"
    ),
    "skewness, test": Feature(
        _test(models.skewness, "skewness", 0.9, "x"), lambda d: DescStat(d["x"]).test_skew(0.9)[0]
    ),
    "correlation, test": Feature(
        _test(models.correlation, "correlation", 0.43, "x", "y"),
        lambda d: DescStat(np.c_[d["x"], d["y"]]).test_corr(0.43)[0],
    ),
    "two samples, test": Feature(_test(models.two_sample, "difference", -1, "x", "z")),
    "median, interval": Feature(lambda d: fit(models.quantile(d["x"])).confint()),
    "regression, test": Feature(
        _test(lambda y, x: models.regression(y, x), "beta[1]", 0.5, "y", "design"),
        lambda d: sm.OLS(d["y"], d["design"]).fit().el_test(np.array([0.5]), np.array([1]))[0],
        ALL,
    ),
    "Poisson regression, intervals": Feature(
        lambda d: fit(models.regression(d["z"], d["design"][:, :2], "poisson")).confint()
    ),
    "regression, region": Feature(lambda d: fit(_line(d)).region("beta[1]", "beta[2]")),
    "quantile regression, fit": Feature(
        lambda d: fit(models.quantile_regression(d["y"], d["design"])).params
    ),
    "posterior, HMC": Feature(lambda d: jaxel.sample(_line(d), draws=250).mean),
    "posterior, quadrature": Feature(
        lambda d: bayes.quadrature(models.mean(d["x"])).mean, routes="eager vmap"
    ),
    "posterior of a quantile": Feature(lambda d: bayes.quantile_posterior(d["x"]).mean),
    "James-Stein": Feature(lambda d: bayes.james_stein(d["wide"]).estimate),
    "Kaplan-Meier": Feature(
        lambda d: npmle.kaplan_meier(d["time"], d["event"]).survival(1.0),
        lambda d: stats.ecdf(stats.CensoredData.right_censored(d["time"], d["event"] == 0)).sf.evaluate(1.0),
    ),
    "censored mean, test": Feature(
        lambda d: fit(npmle.censored_mean(d["time"], d["event"])).test(1).statistic, routes="eager vmap"
    ),
    "log-concave density": Feature(lambda d: npmle.log_concave(d["x"]).mode),
    "weighted, Cauchy": Feature(
        _weighted(families.Cauchy(scale=1.0), "single"), lambda d: peers.numpy_cauchy_estimate(d["x"]), ALL
    ),
    "weighted, Cauchy, default": Feature(_weighted(families.Cauchy(scale=1.0))),
    "weighted, two parameters": Feature(_weighted(families.Logistic())),
}


def time_feature(name: str) -> Iterator[dict[str, Any]]:
    (job, peer, routes), rng = FEATURES[name], np.random.default_rng(2027)
    for n in SIZES:
        batch = [draw(rng, n) for _ in range(BATCHED_ROWS // n)]
        data, stacked = batch[0], jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *batch))
        baseline = peer or (lambda d: DescStat(d["x"]).test_mean(4))
        theirs = measure("peer" if peer else "baseline", lambda: baseline(data))  # noqa: B023
        calls = {
            "eager": (job, data, 1),
            "vmap": (jax.jit(jax.vmap(job)), stacked, len(batch)),
            "gradient": (jax.jit(jax.vmap(jax.value_and_grad(job))), stacked, len(batch)),
        }
        for route in routes.split() if n == SIZES[1] else ["eager"]:
            function, argument, units = calls[route]
            ours = measure(route, lambda: function(argument), units)  # noqa: B023
            if peer:
                checked(name, ours._replace(answer=jax.tree.leaves(ours.answer)[0]), [theirs], rtol=0.01)
            peak = megabytes(resource.getrusage(resource.RUSAGE_SELF))
            yield {
                "name": name,
                "n": n,
                "ours": ours[:2],
                "theirs": theirs[:2],
                "first": ours.compiling,
                "peak": peak,
            }


def main(prefixes: list[str]) -> None:
    rows = []
    for name in (name for name in FEATURES if name.startswith(tuple(prefixes) or "")):
        # A process for each, so that its peak memory and compiling are its own.
        child = subprocess.run([sys.executable, __file__, "--one", name], stdout=subprocess.PIPE, check=True)
        rows += json.loads(child.stdout)
    print(
        "| feature | n | through | time | against | ratio | compiling | peak memory |\n" + "| --- " * 8 + "|"
    )
    for row in sorted(rows, key=lambda row: (row["theirs"][0] != "peer", row["theirs"][1] / row["ours"][1])):
        (route, ours), (against, theirs) = row["ours"], row["theirs"]
        cells = row["name"], row["n"], route, duration(ours), against, f"{theirs / ours:.3g}×"
        print(f"| {' | '.join(map(str, cells))} | {row['first']:.1f} s | {row['peak']:.0f} MB |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        jax.config.update("jax_enable_x64", True)
        warnings.simplefilter("ignore")
        print(json.dumps(list(time_feature(sys.argv[2]))))
    else:
        main(sys.argv[1:])
