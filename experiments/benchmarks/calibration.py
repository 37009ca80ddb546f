"""What the default calibration costs, as a ratio to chi-square's time for the same job from the raw data.

Usage: python experiments/benchmarks/calibration.py [PREFIX ...]      such as: mean regression
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from run import duration
from timing import measure

import jaxel
from jaxel import models, npmle

Job = Callable[[str], Any]


def jobs(rng: np.random.Generator) -> dict[str, Job]:
    def interval(x: np.ndarray, calibration: str) -> Any:
        return jaxel.fit(models.mean(x), calibration=calibration).confint("mean")

    def regression(
        n: int, p: int, ask: Callable[[jaxel.Fit], Any], family: str = "gaussian", **options: Any
    ) -> Job:
        x = np.c_[np.ones(n), rng.normal(size=(n, p - 1))]
        index = x.sum(1) * 2 / n**0.5
        y = rng.logistic(size=n) < index if family == "logit" else index + rng.standard_t(8, n)
        return lambda calibration: ask(
            jaxel.fit(models.regression(y, x, family, **options), calibration=calibration)
        )

    def genes(calibration: str) -> Any:
        fits = jaxel.fit_many(
            lambda row: models.two_sample(row[:15], row[15:]), counts, calibration=calibration
        )
        return fits.test("difference = 0").p_value

    def summary(build: Callable[[], jaxel.Model]) -> Job:
        return lambda calibration: jaxel.fit(build(), calibration=calibration).summary().to_numpy()

    samples, large, counts = (
        rng.gamma(3, size=(2000, 100)),
        rng.gamma(3, size=100_000),
        rng.poisson(30, (20_000, 30)),
    )
    batched = {
        name: jax.jit(jax.vmap(functools.partial(interval, calibration=name))) for name in ("auto", "chi2")
    }
    z, (shared, own) = np.c_[np.ones(1000), rng.normal(size=(1000, 5))], rng.normal(size=(2, 1000))
    x = np.c_[z[:, 0], z[:, 1:].sum(1) / 2 + shared]
    life, stay = rng.exponential([[1], [3]], (2, 1000))
    return {
        "mean, n = 100, interval": functools.partial(interval, samples[0]),
        "mean, n = 100,000, interval": functools.partial(interval, large),
        "mean, 2000 intervals, `jit(vmap)`": lambda name: batched[name](samples),
        "mean, 2000 intervals, `fit_many`": lambda name: jaxel.fit_many(
            models.mean, samples, "el", name
        ).confint(),
        "genes, 20,000 tests, `fit_many`": genes,
        "proportion, n = 100, interval": functools.partial(interval, samples[0] > 4),
        "regression 1000×6, summary": regression(1000, 6, lambda fit: fit.summary().to_numpy()),
        "regression 1000×6, one test": regression(1000, 6, lambda fit: fit.test({"beta[1]": 0}).p_value),
        "regression 1000×6, standard errors": regression(1000, 6, lambda fit: fit.std_errors),
        "regression 100,000×10, intervals": regression(100_000, 10, jaxel.Fit.confint),
        "regression 5000×40, 500 clusters, intervals": regression(
            5000, 40, jaxel.Fit.confint, cluster=np.arange(5000) // 10
        ),
        "logit 2000×6, intervals": regression(2000, 6, jaxel.Fit.confint, "logit"),
        "IV, 1000 rows, 5 instruments, summary": summary(lambda: models.iv(shared / 2 + own, x, z)),
        "variance, n = 1000, summary": summary(lambda: models.variance(large[:1000])),
        "median, n = 1000, summary": summary(lambda: models.quantile(large[:1000])),
        "censored mean, n = 1000, summary": summary(
            lambda: npmle.censored_mean(np.minimum(life, stay), life <= stay)
        ),
    }


def main(prefixes: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    print("| job | chi-square | default | ratio | first call's ratio |")
    print("| --- " * 5 + "|")
    for name, job in jobs(np.random.default_rng(2027)).items():
        if name.startswith(tuple(prefixes) or ""):
            timings = []
            for calibration in "chi2", "auto":
                jax.clear_caches()
                timings.append(measure(calibration, functools.partial(job, calibration)))
            plain, default = timings
            first = (default.seconds + default.compiling) / (plain.seconds + plain.compiling)
            times = f"{duration(plain.seconds)} | {duration(default.seconds)}"
            print(f"| {name} | {times} | {default.seconds / plain.seconds:.2f} | {first:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
