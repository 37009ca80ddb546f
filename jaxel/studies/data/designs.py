"""Named ways of simulating data. A design is a function of its settings, listed in `DESIGNS`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

from jaxel.bayes.supports import support_ends
from jaxel.families import GeneralizedLaplace
from jaxel.models.model import Model
from jaxel.runtime.data import as_vector
from jaxel.runtime.limits import MOST_COLUMNS
from jaxel.runtime.precision import is_traced, numpy_for
from jaxel.studies.data.distributions import build_distribution, true_value
from jaxel.weighted.family import known

_G_AND_K_LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])


class DataDesign(NamedTuple):
    simulate: Callable[[PRNGKeyArray, int], Any]
    truth: Callable[..., Any]
    """Of a kind such as "mean", "coefficients", or "quantile" and its level. None if it is not known."""
    formula: str | None = None
    model: Callable[[Any], Model] | None = None
    """The moments that the design is studied with. Their truth has the kind "design"."""


def _number(value: Any, name: str, positive: bool = False) -> Any:
    return known(value, name, positive, most_axes=0)


def _within(value: Any, name: str, lowest: float, highest: float) -> Any:
    if not (is_traced(value := _number(value, name)) or lowest <= value <= highest):
        raise ValueError(f"{name} must be from {lowest} to {highest}")
    return value


def _count(value: Any, name: str, fewest: int) -> int:
    if not isinstance(value, int) or not fewest <= value <= MOST_COLUMNS:
        raise ValueError(f"{name} must be a whole number from {fewest} to {MOST_COLUMNS}")
    return value


def _law(given: Any, name: str, **default: Any) -> Any:
    if given is not None and not (hasattr(given, "log_prob") and given.shape() == ()):
        raise ValueError(f'{name} must be a scalar distribution, such as {{ distribution = "Normal" }}')
    return build_distribution(default)[0] if given is None else given


def _lookup(**truths: Any) -> Callable[..., Any]:
    return lambda kind, *at: truths[kind](*at) if callable(truths.get(kind)) else truths.get(kind)


def _generalized_laplace(shape: float, skew: Any = 0.0, cov: Any = 1.0, location: Any = 0.0) -> DataDesign:
    family, location = GeneralizedLaplace(_number(shape, "shape"), skew, cov), known(location, "location")
    truth = _lookup(location=location, shape=shape, mean=location + shape * family.skew)
    return DataDesign(lambda key, n: family.sample(key, n, location), truth)


def _heteroscedastic(
    intercept: float = 1.0, slope: float = 2.0, spread: float = 1.0, regressor: Any = None, errors: Any = None
) -> DataDesign:
    """y = intercept + slope x + (1 + spread x) e, where e is `errors` less its mean, if it has one."""
    intercept, slope = _number(intercept, "intercept"), _number(slope, "slope")
    spread = _within(spread, "spread", 0, np.inf)
    regressor = _law(regressor, "regressor", distribution="Uniform", low=0.0, high=2.0)
    errors = _law(errors, "errors", distribution="Normal")
    mean = true_value(errors, "mean")
    centre = 0.0 if mean is None else jnp.nan_to_num(mean, posinf=0) if is_traced(mean) else mean

    def simulate(key: PRNGKeyArray, n: int) -> dict[str, Array]:
        first, second = jax.random.split(key)
        x, e = regressor.sample(first, (n,)) * 1.0, errors.sample(second, (n,)) - centre
        return {"x": x, "y": intercept + slope * x + (1 + spread * x) * e}

    def at_level(level: float) -> dict[str, Any] | None:
        if (e := true_value(errors, "quantile", level)) is None:
            return None
        lowest = support_ends(regressor)[0]
        numpy = numpy_for(spread, lowest)
        # Quantiles are linear in x only while the errors' scale stays positive.
        e = numpy.where((spread == 0) | (spread * numpy.maximum(lowest, -1e300) >= -1), e - centre, np.nan)
        return {"Intercept": intercept + e, "x": slope + spread * e}

    coefficients = None if mean is None else {"Intercept": intercept, "x": slope}
    return DataDesign(simulate, _lookup(coefficients=coefficients, quantile_coefficients=at_level), "y ~ x")


def _weak_iv(
    instruments: int = 3, concentration: float = 10.0, endogeneity: float = 0.5, slope: float = 1.0
) -> DataDesign:
    """y = slope x + u and x = π Σz + v, all standard normal, with corr(u, v) = endogeneity."""
    names = [f"z{j + 1}" for j in range(_count(instruments, "instruments", 1))]
    concentration = _within(concentration, "concentration", 0, np.inf)
    rho, slope = _within(endogeneity, "endogeneity", -1, 1), _number(slope, "slope")

    def simulate(key: PRNGKeyArray, n: int) -> dict[str, Array]:
        v, w, *z = jax.random.normal(key, (2 + instruments, n))
        x = (concentration / (n * instruments)) ** 0.5 * sum(z) + v
        return {"x": x, "y": slope * x + rho * v + (1 - rho**2) ** 0.5 * w} | dict(zip(names, z, strict=True))

    formula = f"y ~ [x ~ {' + '.join(names)}]"
    return DataDesign(simulate, _lookup(coefficients={"Intercept": 0.0, "x": slope}), formula)


def _unit_variance(theta: Float[Array, ""], x: Float[Array, ""]) -> tuple[Array, Array]:
    return x - theta, (x - theta) ** 2 - 1


def _schennach(scale: float = 1.0) -> DataDesign:
    """Normal data, and moments that assert a variance of 1. Any other scale misspecifies them."""
    scale = _number(scale, "scale", positive=True)
    return DataDesign(
        lambda key, n: scale * jax.random.normal(key, (n,)),
        _lookup(mean=0.0, location=0.0, scale=scale, variance=scale**2, design=0.0),
        model=lambda x: Model(_unit_variance, x, x.mean(), ["theta"], smooth=True),
    )


def _asset_prices(theta: Float[Array, ""], x: Float[Array, " k"]) -> Float[Array, " k"]:
    residual = jnp.expm1(-0.72 - theta * (x[0] + x[1]) + 3 * x[1])
    return residual * jnp.hstack([1, x[1], x[2:] - 1])


def _hall_horowitz(moments: int = 4) -> DataDesign:
    """θ = 0 satisfies every moment but the second, so the search is kept within [1.5, 5.5]."""
    squared = np.arange(_count(moments, "moments", 2)) >= 2

    def simulate(key: PRNGKeyArray, n: int) -> Float[Array, "n k"]:
        z = jax.random.normal(key, (n, moments))
        return jnp.where(squared, z**2, 0.4 * z)

    def model(x: Float[Array, "n k"]) -> Model:
        return Model(_asset_prices, x, 3.5, ["theta"], (1.5, 5.5), smooth=True)

    return DataDesign(simulate, _lookup(design=3.0), model=model)


def _symmetric_errors(theta: Float[Array, " 2"], row: dict[str, Array]) -> tuple[Array, ...]:
    error = row["y"] - theta[0] - theta[1] * row["x"]
    return error, error * row["x"], error**3


def _chib_shin_simoni(skew: float = 1.0) -> DataDesign:
    """Errors ½ N(0.75, (1 - skew/4)²) + ½ N(-0.75, (1 + skew/4)²), and moments that deny any skew."""
    skew = _within(skew, "skew", -4, 4)

    def simulate(key: PRNGKeyArray, n: int) -> dict[str, Array]:
        x, noise, side = jax.random.normal(key, (3, n))
        side = jnp.sign(side)
        return {"x": x + 0.5, "y": x + 0.5 + 0.75 * side + (1 - side * skew / 4) * noise}

    def model(data: dict[str, Array]) -> Model:
        return Model(_symmetric_errors, data, np.zeros(2), ["Intercept", "x"], smooth=True)

    line = {"Intercept": 0.0, "x": 1.0}
    truth = _lookup(coefficients=line, design=line | {"slack[2]": -1.125 * skew})
    return DataDesign(simulate, truth, "y ~ x", model)


def _g_and_k_at(theta: Any, z: Any) -> Any:
    location, scale, g, k = theta
    return location + scale * (1 + 0.8 * numpy_for(theta, z).tanh(g * z / 2)) * (1 + z**2) ** k * z


def _below_g_and_k(theta: Float[Array, " 4"], x: Float[Array, ""]) -> Float[Array, " levels"]:
    return (x <= _g_and_k_at(theta, special.ndtri(_G_AND_K_LEVELS))) - _G_AND_K_LEVELS


def _g_and_k(A: float = 3.0, B: float = 1.0, g: float = 2.0, k: float = 0.5) -> DataDesign:
    """A distribution that has only a quantile function, and moments for five of its quantiles."""
    theta = _number(A, "A"), _number(B, "B", positive=True), _number(g, "g"), _within(k, "k", 0, np.inf)

    def model(x: Any) -> Model:
        numpy = numpy_for(x := as_vector(x, "x"))
        lower, middle, upper = numpy.quantile(x, numpy.array([0.25, 0.5, 0.75]))
        init = numpy.stack([middle, (upper - lower) / 1.6, 0 * middle + 1, 0 * middle + 0.5])
        return Model(_below_g_and_k, x, init, ["A", "B", "g", "k"], smooth=False)

    def quantile(level: float) -> Any:
        return _g_and_k_at(theta, special.ndtri(level))

    truth = _lookup(design=list(theta), quantile=quantile)
    return DataDesign(lambda key, n: _g_and_k_at(theta, jax.random.normal(key, (n,))), truth, model=model)


def _censored(lifetime: Any = None, censoring: Any = None) -> DataDesign:
    """The earlier of two independent times, and whether it was the lifetime's end."""
    lifetime = _law(lifetime, "lifetime", distribution="Exponential")
    censoring = _law(censoring, "censoring", distribution="Exponential", rate=0.25)

    def simulate(key: PRNGKeyArray, n: int) -> dict[str, Array]:
        first, second = jax.random.split(key)
        ends, losses = lifetime.sample(first, (n,)), censoring.sample(second, (n,))
        return {"time": jnp.minimum(ends, losses) * 1.0, "event": (ends <= losses) * 1.0}

    return DataDesign(simulate, functools.partial(true_value, lifetime))


DESIGNS: dict[str, Callable[..., DataDesign]] = {
    "censored": _censored,
    "chib_shin_simoni": _chib_shin_simoni,
    "g_and_k": _g_and_k,
    "generalized_laplace": _generalized_laplace,
    "hall_horowitz": _hall_horowitz,
    "heteroscedastic": _heteroscedastic,
    "schennach": _schennach,
    "weak_iv": _weak_iv,
}
