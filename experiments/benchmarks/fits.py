"""The frequentist and nonparametric jobs. Those without a peer in Python are skipped if R is missing.

The peers refer their statistics to chi-square, so jaxel does too. calibration.py times the default.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import pandas as pd
import peers
from scipy import stats
from statsmodels.emplike.descriptive import DescStat
from timing import Row, Timing, checked, measure

import jaxel
from jaxel import models, npmle

_chi2_fit = functools.partial(jaxel.fit, calibration="chi2")


def _against_r(workload: str, job: str, values: np.ndarray, ours: list[Timing], rtol: float) -> Iterator[Row]:
    if theirs := peers.in_r(job, values):
        yield from (checked(workload, timing, theirs, rtol) for timing in ours)


def mean_interval(rng: np.random.Generator, n: int) -> Iterator[Row]:
    """From the data to the interval."""
    samples = rng.lognormal(size=(200_000 // n, n))
    x, resident = samples[0], jax.device_put(samples)
    theirs = [measure("statsmodels", lambda: DescStat(x).ci_mean()[0]), *peers.in_r("mean", x[:, None])]

    def interval(x: np.ndarray) -> np.ndarray:
        return _chi2_fit(models.mean(x)).confint("mean")

    batched = jax.jit(jax.vmap(interval))
    for ours in [
        measure("eager", lambda: interval(x)),
        measure("jit(vmap)", lambda: batched(resident), len(samples)),
        measure(
            "fit_many", lambda: jaxel.fit_many(models.mean, samples).confint(calibration="chi2"), len(samples)
        ),
    ]:
        yield checked(f"interval for a mean, n = {n}", ours, theirs, rtol=1e-3)


def _regression_table(rng: np.random.Generator, n: int, logistic: bool, size: float) -> pd.DataFrame:
    """Six coefficients, each about `size` standard errors from 0."""
    x = rng.standard_normal((n, 5))
    index = (1 + x.sum(1)) * size / np.sqrt(n)
    y = (
        rng.logistic(size=n) < 2 * index
        if logistic
        else index + rng.normal(0, np.sqrt((1 + x[:, 0] ** 2) / 2))
    )
    return pd.DataFrame(np.c_[y, x], columns=list("yabcde"))


def six_tests(rng: np.random.Generator) -> Iterator[Row]:
    for label, size in ("six tests", 2), ("six far tests", 16):
        frame = _regression_table(rng, 1000, False, size)

        def together(frame: pd.DataFrame = frame) -> np.ndarray:
            return _chi2_fit(models.regression("y ~ .", frame)).p_values()

        def one_by_one(frame: pd.DataFrame = frame) -> list[float]:
            fit = _chi2_fit(models.regression("y ~ .", frame))
            return [fit.test({name: 0}).p_value for name in fit.names]

        timings = measure("p_values", together), measure("six calls of test", one_by_one)
        ours = [timing._replace(answer=stats.chi2.isf(timing.answer, 1)) for timing in timings]
        yield from _against_r(f"regression 1000×6, formula to {label}", "tests", frame.to_numpy(), ours, 1e-3)


def _residual_moments(beta: jax.Array, row: jax.Array) -> jax.Array:
    return row[1:] * (row[0] - row[1:] @ beta)


def six_intervals(rng: np.random.Generator, n: int, logistic: bool) -> Iterator[Row]:
    """The fit is left out of both sides. The answer checked is the first interval's length."""
    frame = _regression_table(rng, n, logistic, 2)
    fits = {"eager": _chi2_fit(models.regression("y ~ .", frame, "binomial" if logistic else "gaussian"))}
    if not logistic:
        rows = np.insert(frame.to_numpy(), 1, 1, axis=1)
        fits["own Model"] = _chi2_fit(jaxel.Model(_residual_moments, rows, np.zeros(6)))
    ours = [measure(route, lambda fit=fit: np.ptp(fit.confint()[0])) for route, fit in fits.items()]
    job, label = ("logistic", "logistic") if logistic else ("linear", "regression")
    yield from _against_r(f"{label} {n}×6, six intervals", job, frame.to_numpy(), ours, 1e-2)


def instruments(rng: np.random.Generator) -> Iterator[Row]:
    z, errors = rng.standard_normal((1000, 5)), rng.standard_normal(1000)
    x = (
        z @ np.array([[2, 1, 1, 0, 0], [0, 0, 1, 1, 2]]).T / 2
        + errors[:, None] / 2
        + rng.standard_normal((1000, 2))
    )
    frame = pd.DataFrame(np.c_[1 + x @ [1, -1] + errors, x, z], columns=list("yabvwxzu"))

    def fit() -> jaxel.Fit:
        return _chi2_fit(models.iv("y ~ [a + b ~ v + w + x + z + u]", frame))

    yield from _against_r(
        "IV fit, n = 1000", "iv", frame.to_numpy(), [measure("eager", lambda: fit().params[1])], 1e-3
    )
    interval = measure("eager", functools.partial(fit().confint, "a"))
    yield from _against_r("IV interval, n = 1000", "iv_interval", frame.to_numpy(), [interval], 1e-3)


def genes(rng: np.random.Generator) -> Iterator[Row]:
    """Per gene. The peer is jaxel itself, one gene at a time."""
    means = np.exp(rng.uniform(0, 7, (20_000, 1)))
    counts = rng.poisson(rng.gamma(3, means / 3, (20_000, 30)))

    def build(row: np.ndarray) -> jaxel.Model:
        return models.two_sample(row[:15], row[15:])

    null = {"difference": 0}
    looped = measure(
        "a loop of fit", lambda: [jaxel.fit(build(row)).test(null).statistic for row in counts[:100]], 100
    )
    ours = measure("fit_many", lambda: jaxel.fit_many(build, counts).test(null).statistic, len(counts))
    yield checked("20,000 genes, 15 against 15", ours, [looped], 1e-6)


def _lifetimes(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    life, limit = rng.exponential([[1], [3]], (2, n))
    return np.minimum(life, limit), life <= limit


def censored(rng: np.random.Generator) -> Iterator[Row]:
    """From the data to the test, one standard error from the estimate."""
    time, event = _lifetimes(rng, 1000)
    null = jaxel.fit(npmle.censored_mean(time, event)).params[0] + event.sum() ** -0.5
    ours = [
        measure("fit, test", lambda: _chi2_fit(npmle.censored_mean(time, event)).test(null).statistic),
        measure("log_ratio", lambda: -2 * npmle.censored_mean(time, event).log_ratio(null)),
    ]
    yield from _against_r(
        "censored mean, n = 1000", "censored", np.c_[time, event, 0 * time + null], ours, 1e-4
    )


def growth(rng: np.random.Generator) -> Iterator[Row]:
    """Seconds per n log n. The peer is jaxel itself, on a hundredth of the rows; 1× is growth as n log n."""
    jobs = {
        "censored mean, one test": lambda time, event: (
            jaxel.fit(npmle.censored_mean(time, event)).test(1).p_value
        ),
        "Kaplan-Meier, every interval": lambda time, event: npmle.kaplan_meier(time, event).confint(),
        "log-concave density": lambda time, _: npmle.log_concave(np.log(time)).mode,
    }
    for workload, job in jobs.items():
        large, small = (
            measure(f"n = {n}", functools.partial(job, *_lifetimes(rng, n)), n * np.log(n))
            for n in (10**6, 10**4)
        )
        yield Row(workload, large, [small])


WORKLOADS: dict[str, Callable[[np.random.Generator], Iterator[Row]]] = {
    **{f"fit-mean-{n}": functools.partial(mean_interval, n=n) for n in (100, 10_000)},
    "fit-tests": six_tests,
    "fit-intervals": functools.partial(six_intervals, n=1000, logistic=False),
    "fit-logistic": functools.partial(six_intervals, n=2000, logistic=True),
    "fit-iv": instruments,
    "fit-genes": genes,
    "censored": censored,
    "growth": growth,
    "large-intervals": functools.partial(six_intervals, n=100_000, logistic=False),
}
