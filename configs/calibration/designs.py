"""Data for the calibration studies. With `effect = 0` the null hypothesis is true.

With `effect = 1` the parameter is moved by `shift`, which is chosen to give a good test middling power.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, PRNGKeyArray

import jaxel

Table = dict[str, Any]

_ZERO_INFLATED_SHARE = 0.2


def noise(key: PRNGKeyArray, shape: tuple[int, ...], law: str) -> Float[Array, "..."]:
    """Draws with mean 0."""
    first, second = random.split(key)
    normal = random.normal(first, shape)
    spends = random.bernoulli(second, _ZERO_INFLATED_SHARE, shape)
    return {
        "normal": lambda: normal,
        "exponential": lambda: random.exponential(first, shape) - 1,
        "lognormal": lambda: jnp.exp(normal) - np.exp(0.5),
        "lognormal(0, 2)": lambda: jnp.exp(2 * normal) - np.exp(2),
        "t3": lambda: random.t(first, 3, shape),
        "mostly zeros": lambda: spends * jnp.exp(normal) - _ZERO_INFLATED_SHARE * np.exp(0.5),
        "one typo": lambda: (
            normal + 99999 * (jnp.arange(shape[0]) == random.randint(second, (), 0, shape[0]))
        ),
    }[law]()


def sample(
    key: PRNGKeyArray, n: int, effect: float, shift: float, law: str = "normal", columns: int = 0
) -> Array:
    return noise(key, (n, columns) if columns else (n,), law) + effect * shift


def events(key: PRNGKeyArray, n: int, effect: float, shift: float, chance: float) -> Array:
    return random.bernoulli(key, chance + effect * shift, (n,))


def counts(key: PRNGKeyArray, n: int, effect: float, shift: float, mean: float) -> Array:
    return random.poisson(key, mean + effect * shift, (n,)) * 1.0


def rescaled(key: PRNGKeyArray, n: int, effect: float, shift: float, law: str = "normal") -> Array:
    return noise(key, (n,), law) * (1 + effect * shift)


def reshaped(key: PRNGKeyArray, n: int, effect: float, shift: float, power: int) -> Array:
    """Normal data, which a square makes skewed and a cube heavy-tailed."""
    normal = random.normal(key, (n,))
    return normal + effect * shift * normal**power


def pairs(key: PRNGKeyArray, n: int, effect: float, shift: float, law: str = "normal") -> Table:
    x, y = noise(key, (2, n), law)
    return {"x": x, "y": y + effect * shift * x}


def survey(key: PRNGKeyArray, n: int, effect: float, shift: float) -> Table:
    """With lognormal weights, and a domain that holds about a third of the rows."""
    x, log_weight, domain = random.normal(key, (3, n))
    return {"x": x + effect * shift, "weight": jnp.exp(log_weight), "where": (domain > 0.43) * 1.0}


def two_samples(
    key: PRNGKeyArray, n: int, effect: float, shift: float, other: int, law: str = "normal", spread: float = 1
) -> Table:
    first, second = random.split(key)
    return {"x": noise(first, (other,), law), "y": spread * noise(second, (n,), law) + effect * shift}


def two_arms(key: PRNGKeyArray, n: int, effect: float, shift: float, other: int, chance: float) -> Table:
    first, second = random.split(key)
    return {"x": random.bernoulli(first, chance, (other,)), "y": events(second, n, effect, shift, chance)}


def _regressors(key: PRNGKeyArray, n: int, controls: int, regressor: str | int) -> Float[Array, "n p"]:
    """An intercept, the regressor that is tested, and the controls. A number is that of the treated rows."""
    first, second = random.split(key)
    tested = np.arange(n) < regressor if isinstance(regressor, int) else noise(first, (n,), regressor)
    return jnp.column_stack([jnp.ones(n), tested, random.normal(second, (n, controls))])


def line(
    key: PRNGKeyArray,
    n: int,
    effect: float,
    shift: float,
    controls: int = 0,
    regressor: str | int = "normal",
    law: str = "normal",
    heteroscedastic: bool = False,
) -> Table:
    first, second = random.split(key)
    x = _regressors(first, n, controls, regressor)
    spread = 1 + heteroscedastic * abs(x[:, 1])
    return {"y": effect * shift * x[:, 1] + spread * noise(second, (n,), law), "x": x}


def factor(key: PRNGKeyArray, n: int, effect: float, shift: float, levels: int, rare: int) -> Table:
    """The last level has `rare` rows, and it is the second whose mean is moved."""
    x = np.eye(levels)[np.r_[np.arange(n - rare) % (levels - 1), np.full(rare, levels - 1)]]
    x[:, 0] = 1
    return {"y": effect * shift * x[:, 1] + random.normal(key, (n,)), "x": jnp.asarray(x)}


def responses(
    key: PRNGKeyArray,
    n: int,
    effect: float,
    shift: float,
    law: str,
    intercept: float = 0,
    regressor: str | int = "normal",
) -> Table:
    """For a GLM with two controls, one of which matters."""
    first, second, third = random.split(key, 3)
    x = _regressors(first, n, 2, regressor)
    index = intercept + effect * shift * x[:, 1] + 0.4 * x[:, 2]
    waits = jnp.exp(index) * random.exponential(third, (n,))
    y = {
        "logit": lambda: random.bernoulli(second, jax.nn.sigmoid(index)),
        "probit": lambda: index + random.normal(second, (n,)) > 0,
        "poisson": lambda: random.poisson(second, jnp.exp(index)),
        "overdispersed": lambda: random.poisson(second, waits),
        "exponential": lambda: waits,
    }[law]()
    return {"y": y * 1.0, "x": x}


def two_periods(key: PRNGKeyArray, n: int, effect: float, shift: float) -> Table:
    """With a dummy for the second period and for each unit."""
    treatment, errors = random.normal(key, (2, n))
    dummies = np.tile(np.eye(n // 2), (2, 1))
    x = jnp.column_stack([np.arange(n) >= n // 2, treatment, dummies])
    return {"y": effect * shift * treatment + errors, "x": x}


def cluster_labels(n: int, clusters: int, unequal: bool = False) -> np.ndarray:
    """Unequal sizes fall as one over the cluster's rank."""
    sizes = 1 / np.arange(1, clusters + 1) ** unequal
    return np.searchsorted(sizes.cumsum() / sizes.sum(), (np.arange(n) + 0.5) / n)


def clustered(
    key: PRNGKeyArray,
    n: int,
    effect: float,
    shift: float,
    clusters: int,
    controls: int = 1,
    regressor: str | int = "normal",
    unequal: bool = False,
) -> Table:
    """A cluster's rows share the regressor, and half of the errors' variance."""
    keys, labels = random.split(key, 4), cluster_labels(n, clusters, unequal)
    x = _regressors(keys[0], clusters, controls, regressor)[labels]
    x = x.at[:, 2:].add(random.normal(keys[1], (n, controls)))
    errors = random.normal(keys[2], (clusters,))[labels] + random.normal(keys[3], (n,))
    return {"y": effect * shift * x[:, 1] + errors, "x": x}


def instrumented(
    key: PRNGKeyArray,
    n: int,
    effect: float,
    shift: float,
    instruments: int,
    concentration: float,
    endogeneity: float,
) -> Table:
    first, second = random.split(key)
    z, (shared, own) = random.normal(first, (n, instruments)), random.normal(second, (2, n))
    x = z.sum(1) * (concentration / n / instruments) ** 0.5 + shared
    y = effect * shift * x + endogeneity * shared + (1 - endogeneity**2) ** 0.5 * own
    return {"y": y, "x": jnp.column_stack([jnp.ones(n), x]), "z": jnp.column_stack([jnp.ones(n), z])}


def invalid(key: PRNGKeyArray, n: int, effect: float, shift: float, instruments: int) -> Table:
    """Strong instruments, of which the first may also enter the response."""
    data = instrumented(key, n, 0, 0, instruments, concentration=n, endogeneity=0.5)
    return data | {"y": data["y"] + effect * shift * data["z"][:, 1]}


def lifetimes(key: PRNGKeyArray, n: int, effect: float, shift: float, censoring: float) -> Table:
    """Exponential with mean 1, censored at that rate."""
    life, stay = random.exponential(key, (2, n))
    life, stay = life * (1 + effect * shift), stay / censoring
    return {"time": jnp.minimum(life, stay), "event": life <= stay}


def two_sample(data: Table) -> jaxel.Model:
    return jaxel.models.two_sample(data["x"], data["y"])


def regression(
    data: Table, family: str = "gaussian", clusters: int = 0, unequal: bool = False
) -> jaxel.Model:
    labels = cluster_labels(len(data["y"]), clusters, unequal) if clusters else None
    return jaxel.models.regression(data["y"], data["x"], family, cluster=labels)


def every_slope(key: PRNGKeyArray, data: Table, calibration: str = "chi2", clusters: int = 0) -> Table:
    """A config's `parameter` would test each slope by itself as well, which takes far longer."""
    fit = jaxel.fit(regression(data, clusters=clusters), calibration=calibration)
    return {"p_value": fit.test(lhs=np.eye(data["x"].shape[1])[1:]).p_value}


def _normal_log_density(beta: Float[Array, " p"], row: Table) -> Float[Array, ""]:
    return -((row["y"] - row["x"] @ beta) ** 2) / 2


def score(data: Table) -> jaxel.Model:
    """Least squares as a user would write it, so that jaxel is told nothing about it."""
    p = data["x"].shape[1]
    return jaxel.models.score(_normal_log_density, data, np.zeros(p), names=[f"beta[{j}]" for j in range(p)])


def iv(data: Table) -> jaxel.Model:
    return jaxel.models.iv(data["y"], data["x"], data["z"])


def quantile_regression(data: Table, quantile: float = 0.5) -> jaxel.Model:
    return jaxel.models.quantile_regression(data["y"], data["x"], quantile)
