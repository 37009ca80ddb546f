"""The wait for a first answer: each job runs in a new process with no cache, compiling included.

Run it on a quiet machine: python experiments/benchmarks/wait.py [PREFIX ...]
T is the time to import JAX, pandas and formulaic, which is not counted. Loading jaxel is.
Times are medians.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import formulaic  # noqa: F401
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxel

REPEATS = 3
REGRESSORS = ["educ", "exper", "square", "black", "south", "urban", "married", "north"]
JOBS: dict[str, Callable[[], Callable[[], Any]]] = {}


def wages(rows: int = 3010) -> pd.DataFrame:
    """Simulated after a survey of young men's wages: whole years, dummies, and errors with heavy tails."""
    rng = np.random.default_rng(1995)
    shares = {"black": 0.23, "south": 0.4, "urban": 0.7, "married": 0.7, "north": 0.2, "near": 0.68}
    frame = pd.DataFrame({name: 1.0 * (rng.random(rows) < share) for name, share in shares.items()})
    frame["parents"] = np.round(rng.normal(10, 3, rows))
    frame["educ"] = np.round(10 + 0.8 * frame.near + 0.3 * frame.parents + rng.normal(0, 2.4, rows))
    frame["exper"] = np.maximum(rng.integers(24, 35, rows) - frame.educ - 6, 0)
    frame["square"] = frame.exper**2 / 100
    slopes = [0.074, 0.084, -0.22, -0.19, -0.12, 0.16, 0.1, 0.02]
    frame["wage"] = 4.7 + frame[REGRESSORS] @ slopes + 0.33 * rng.standard_t(8, rows)
    return frame.assign(high=1.0 * (frame.wage > 6.5), visits=rng.poisson(np.exp(frame.educ / 15)))


WAGES = wages()
FORMULA = "wage ~ educ + exper + black"


def job(name: str) -> Callable:
    """Of a function that does any untimed preparation, and returns the work to time."""
    return lambda prepare: JOBS.setdefault(name, prepare)


def printed(name: str, model: Callable[[], Any], method: str = "el") -> None:
    job(name)(lambda: lambda: str(jaxel.fit(model(), method)))


def regression(formula: str = FORMULA, **options: Any) -> jaxel.Model:
    return jaxel.models.regression(formula, WAGES, **options)


def own_moments() -> jaxel.Model:
    data = {"y": WAGES.wage, "x": np.c_[np.ones(len(WAGES)), WAGES[REGRESSORS[:3]]]}
    return jaxel.Model(lambda beta, row: row["x"] * (row["y"] - row["x"] @ beta), data, np.zeros(4))


@job("eight regressions")
def eight() -> Callable:
    formulas = ["wage ~ " + " + ".join(REGRESSORS[:count]) for count in range(1, 9)]
    return lambda: [str(jaxel.fit(regression(formula))) for formula in formulas]


printed("one regression", regression)
printed("your own moments", own_moments)
printed("logistic regression", lambda: regression("high ~ educ + exper + black", family="logit"))
printed("Poisson regression", lambda: regression("visits ~ educ + exper + black", family="poisson"))
printed("clustered regression", lambda: regression(cluster=np.arange(len(WAGES)) % 80))
printed("IV", lambda: jaxel.models.iv("wage ~ exper + black + [educ ~ near]", WAGES))
printed(
    "IV, over-identified", lambda: jaxel.models.iv("wage ~ exper + black + [educ ~ near + parents]", WAGES)
)
printed("regression by ETEL", regression, "etel")
printed("median regression", lambda: jaxel.models.quantile_regression("wage ~ educ", WAGES))
printed("two proportions", lambda: jaxel.models.two_sample(WAGES.high[:60], WAGES.high[60:120]))


@job("a new function's interval")
def new_function() -> Callable:
    str(fit := jaxel.fit(regression()))
    return lambda: fit.confint(lambda beta: jnp.exp(beta[1]))


@job("the same moments in a new lambda")
def new_lambda() -> Callable:
    str(jaxel.fit(own_moments()))
    return lambda: str(jaxel.fit(own_moments()))


@job("bootstrap test of a mean")
def bootstrap_mean() -> Callable:
    return lambda: jaxel.fit(jaxel.models.mean(WAGES.wage[:200])).test(6.2, calibration="bootstrap")


@job("bootstrap interval of a slope")
def bootstrap_slope() -> Callable:
    return lambda: jaxel.fit(jaxel.models.regression(FORMULA, WAGES[:200])).confint(
        "educ", calibration="bootstrap"
    )


@job("posterior of a small regression")
def posterior() -> Callable:
    return lambda: str(jaxel.sample(jaxel.models.regression("foodexp ~ income", jaxel.datasets.engel())))


def time_here(name: str) -> None:
    work = JOBS[name]()
    clock, cpu = time.perf_counter(), time.process_time()
    work()
    print(time.perf_counter() - clock, time.process_time() - cpu)


def compare_with_melt(seconds: float) -> None:
    """melt's own search can stop short on these data, so our answer is checked against least squares."""
    import statsmodels.formula.api as smf
    from peers import in_r

    formula = "wage ~ " + " + ".join(REGRESSORS)
    width = np.ptp(jaxel.fit(regression(formula)).confint("educ", calibration="chi2"))
    wald = smf.ols(formula, WAGES).fit(cov_type="HC0").conf_int().loc["educ"]
    np.testing.assert_allclose(width, np.ptp(wald), rtol=0.01)
    for peer in in_r("eight", WAGES[["wage", *REGRESSORS]].to_numpy()):
        print(f"{'  in melt':36}{peer.seconds:6.2f} s, {peer.seconds / seconds:.1f} times as long")
        print(f"  melt's last interval for educ has {peer.answer / width:.0%} of the width")


def time_all(prefixes: list[str], environment: dict[str, str]) -> None:
    from timing import spawn

    imports = [sys.executable, "-c", "import jax.numpy, pandas, formulaic"]
    unit = np.median([spawn(imports, environment).seconds for _ in range(1 + REPEATS)][1:])
    print(f"{'T':36}{unit:6.2f} s")
    subprocess.run([sys.executable, "-c", "from jaxel import *"], env=environment, check=True)
    for name in (name for name in JOBS if name.startswith(tuple(prefixes or [""]))):
        command = [sys.executable, __file__, "--here", name]
        runs = [subprocess.check_output(command, env=environment).split() for _ in range(REPEATS)]
        seconds, cpu = np.median(np.array(runs, float), 0)
        print(f"{name:36}{seconds:6.2f} s = {seconds / unit:.2f} T   (CPU {cpu:.2f} s)")
        if name == "eight regressions":
            compare_with_melt(seconds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        time_here(sys.argv[2])
    else:
        # Without bytecode, T would be three times as long, and every ratio flattering.
        with tempfile.TemporaryDirectory() as bytecode:
            settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
            time_all(sys.argv[1:], os.environ | settings | {"JAX_ENABLE_COMPILATION_CACHE": "false"})
