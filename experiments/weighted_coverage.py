"""The coverage of the weighted estimator's intervals: `python -m experiments.weighted_coverage [TEXT...]`.

It prints the manual's table, or the rows whose names contain any TEXT. A sample with no interval is a miss.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

import jaxel
from jaxel import families

Draw = Callable[[np.random.Generator, int], np.ndarray]


class Design(NamedTuple):
    family: families.Family
    draw: Draw
    truth: Any
    sizes: tuple[int, ...] = (5, 30)
    samples: int = 1000
    rules: tuple[str, ...] = ("auto", "single")


def _generalized_laplace(shape: float, skew: Any = 0.0) -> Draw:
    def draw(rng: np.random.Generator, n: int) -> np.ndarray:
        mixing = rng.gamma(shape, size=(n, *[1] * np.ndim(skew)))
        return mixing * skew + np.sqrt(mixing) * rng.normal(size=(n, *np.shape(skew)))

    return draw


def _rounded(draw: Draw, location: float = 2.3, scale: float = 1) -> Draw:
    return lambda rng, n: np.round(location + scale * draw(rng, n))


def _normal(rng: np.random.Generator, n: int) -> np.ndarray:
    return rng.normal(size=n)


def _cauchy(rng: np.random.Generator, n: int) -> np.ndarray:
    return rng.standard_cauchy(n)


def _laplace(rng: np.random.Generator, n: int) -> np.ndarray:
    return rng.laplace(size=n)


def _logistic_rows(rng: np.random.Generator, n: int) -> np.ndarray:
    z = rng.normal(size=n)
    return np.c_[z, rng.random(n) < special.expit(0.9 * z)]


def _logistic_density(row: Any, slope: Any) -> Any:
    return row[1] * slope * row[0] - jnp.logaddexp(0, slope * row[0])


_GL, _AUTO, _TIED = families.GeneralizedLaplace, ("auto",), (8, 200)
_POISSON = families.FromDistribution(dist.Poisson, 1.0, positive=True)

DESIGNS = {
    "normal location": Design(families.Normal(1.0), _normal, 0),
    "Cauchy location": Design(families.Cauchy(1.0), _cauchy, 0, (5, 10, 30)),
    "Cauchy scale": Design(families.Cauchy(loc=0.0), _cauchy, 1),
    "exponential rate": Design(families.Exponential(), lambda rng, n: rng.exponential(size=n), 1),
    "normal location, scale": Design(families.Normal(), _normal, [0, 1], rules=_AUTO),
    "Cauchy location, scale": Design(families.Cauchy(), _cauchy, [0, 1], rules=_AUTO),
    "spike: shape 0.2, location": Design(_GL(0.2, -1), _generalized_laplace(0.2, -1), 0, samples=500),
    "spike: shape 0.55, two dimensions": Design(
        _GL(0.55, [2, 3]), _generalized_laplace(0.55, np.array([2, 3])), 0, samples=500
    ),
    "spike: location, shape 0.75": Design(_GL(), _generalized_laplace(0.75), [0, 0.75], (10,), 300, _AUTO),
    "rounded normal location": Design(families.Normal(1.0), _rounded(_normal), 2.3, _TIED),
    "rounded Laplace location": Design(families.Laplace(1.0), _rounded(_laplace), 2.3, _TIED),
    "rounded Cauchy location, scale 0.5": Design(
        families.Cauchy(), _rounded(_cauchy, scale=0.5), [2.3, 0.5], (8,), rules=_AUTO
    ),
    "rounded spike: shape 0.2, location": Design(
        _GL(0.2), _rounded(_generalized_laplace(0.2)), 2.3, _TIED, 500
    ),
    "Poisson mean 2.3": Design(_POISSON, lambda rng, n: rng.poisson(2.3, n), 2.3, (5, 200), 500),
    "Poisson mean 0.4": Design(_POISSON, lambda rng, n: rng.poisson(0.4, n), 0.4, (5, 200), 500),
    "logistic slope 0.9": Design(families.FromDensity(_logistic_density), _logistic_rows, 0.9, (10, 30), 500),
    "5 degrees of freedom": Design(
        families.FromDistribution(dist.StudentT, 5.0, positive=True),
        lambda rng, n: rng.standard_t(5, n),
        5,
        (30,),
        500,
        _AUTO,
    ),
}


def coverage(design: Design, n: int, rule: str) -> np.ndarray:
    rng, covered = np.random.default_rng(n), np.zeros(1)
    for key in range(design.samples):
        try:
            lower, upper = jaxel.weighted_estimate(design.draw(rng, n), design.family, rule, key).interval().T
        except ValueError:
            continue
        covered = covered + ((lower <= design.truth) & (design.truth <= upper))
    return covered / design.samples


def main(wanted: list[str]) -> None:
    warnings.simplefilter("ignore", jaxel.CollapseWarning)
    warnings.simplefilter("ignore", jaxel.TiesWarning)
    for name, design in DESIGNS.items():
        if any(text in name for text in wanted or [""]):
            for n in design.sizes:
                found = (
                    ", ".join(f"{100 * one:.1f}" for one in coverage(design, n, rule))
                    for rule in design.rules
                )
                print(f"| {name} | {n} | {design.samples} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
