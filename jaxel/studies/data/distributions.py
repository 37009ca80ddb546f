"""NumPyro distributions from a config's tables, and what is true of their draws."""

import contextlib
import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float

from jaxel.bayes.supports import cdf, log_density, support_ends, unwrapped
from jaxel.numerics.bisection import bisect
from jaxel.runtime import precision
from jaxel.studies.config.settings import Table, call_with, choice, parse, within

_CENTRED_ON_LOC = (
    "Cauchy",
    "Laplace",
    "Logistic",
    "MultivariateNormal",
    "MultivariateStudentT",
    "Normal",
    "StudentT",
)
# Their `mean` and `variance` are those of directions, which no mean of numbers estimates.
_CIRCULAR = ("ProjectedNormal", "SineBivariateVonMises", "SineSkewed", "VonMises")
_MOST_STEPS = 4096
_HALVINGS = 100
_UNKNOWN = (NotImplementedError, ImportError, AttributeError)


class _NamedDistribution(msgspec.Struct):
    distribution: str


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return math.isfinite(value) if is_number else isinstance(value, jax.Array | np.ndarray | np.number)


def as_arguments(settings: Table) -> Table:
    """Numbers, arrays and distributions, from the numbers, lists and tables that spell them."""

    def argument(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            with within(key):
                return build_distribution(value)[0]
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            return [argument(key, item) for item in value]
        if not _is_numeric(value):
            raise ValueError(f"bad value {key} = {value!r}: expected a finite number or a list of them")
        return precision.as_numbers(value, key) if isinstance(value, list) else value

    return {key: argument(key, value) for key, value in settings.items()}


def build_distribution(table: Table, schema: type[msgspec.Struct] = _NamedDistribution) -> tuple[Any, Any]:
    """The distribution that a table names, and the table's other fields."""
    from numpyro import distributions

    if "distribution" not in table:
        raise ValueError("missing key 'distribution', as in { distribution = \"Normal\", scale = 2 }")
    names = [name for name in distributions.__all__ if name[0].isupper()]
    constructor = getattr(distributions, choice(table["distribution"], names, "distribution"))
    signature = functools.partial(constructor.__init__, None) if inspect.isclass(constructor) else constructor
    fields, settings = parse(table, schema, signature)
    return call_with(constructor, as_arguments(settings) | {"validate_args": True}), fields


@jax.jit
def _inverted_cdf(distribution: Any, level: Float[Array, ""]) -> Float[Array, "..."]:
    """By bisection, since NumPyro inverts few of its cdfs."""
    lowest, highest = (jnp.arcsinh(jnp.clip(end, -1e300, 1e300) * 1.0) for end in support_ends(distribution))
    zero = jnp.zeros(distribution.batch_shape)
    found = bisect(lambda t: cdf(distribution, jnp.sinh(t)) < level, zero + lowest, zero + highest, _HALVINGS)
    return jnp.sinh(found.outside)


def _is_discrete(distribution: Any) -> bool:
    return unwrapped(distribution).support.is_discrete


def is_binary(distribution: Any) -> bool:
    from numpyro.distributions import constraints

    return isinstance(unwrapped(distribution).support, type(constraints.boolean))


def _quantile(distribution: Any, level: Any) -> Any:
    found = precision.call(_inverted_cdf, distribution, level)
    return precision.numpy_for(found).round(found) if _is_discrete(distribution) else found


def _restricted_mean(distribution: Any, horizon: Any) -> Any:
    """The area under the survival curve. The nodes crowd towards 0, where its slope may be infinite."""
    nodes, shares = np.polynomial.legendre.leggauss(200)
    u = (nodes + 1) / 2
    area = horizon * (2 * u**3 * shares) @ (1 - cdf(distribution, horizon * u**4)).clip(0, 1)
    if not _is_discrete(distribution):
        return area
    steps = np.arange(_MOST_STEPS, dtype=float)
    exact = (horizon - steps).clip(0, 1) @ (1 - cdf(distribution, steps))
    return jnp.where(horizon <= _MOST_STEPS, exact, area)


def _correlation(distribution: Any) -> Any:
    (a, b), (_, c) = distribution.covariance_matrix[:2, :2]
    return b / (a * c) ** 0.5


def _attribute(name: str, kinds: tuple[str, ...]) -> Any:
    return lambda distribution: getattr(distribution, name) if type(distribution).__name__ in kinds else None


def _compiled(function: Any) -> Any:
    """As one program, since compiling each of its steps would take longer."""
    return functools.partial(precision.call, jax.jit(function))


def _moment(name: str) -> Any:
    return lambda law: None if type(unwrapped(law)).__name__ in _CIRCULAR else getattr(law, name)


_TRUTHS = {
    "mean": _moment("mean"),
    "variance": _moment("variance"),
    "correlation": _correlation,
    "location": _attribute("loc", _CENTRED_ON_LOC),
    "scale": _attribute("scale", _CENTRED_ON_LOC),
    "rate": _attribute("rate", ("Exponential", "Gamma")),
    "shape": _attribute("concentration", ("Gamma",)),
    "quantile": _quantile,
    "survival": _compiled(lambda distribution, time: 1 - cdf(distribution, time)),
    "density": _compiled(lambda distribution, point: jnp.exp(log_density(distribution, point))),
    "restricted_mean": _compiled(_restricted_mean),
}


def true_value(distribution: Any, kind: str, *at: Any) -> Any:
    """Such as the "mean", or the "quantile" at a level. None if it is not known, or not finite."""
    # It may be asked for while an analysis is being traced.
    scope = contextlib.nullcontext() if precision.is_traced(distribution, at) else precision.float64_scope()
    try:
        with scope:
            value = _TRUTHS[kind](distribution, *at) if kind in _TRUTHS else None
    except _UNKNOWN:
        return None
    if value is None or precision.is_traced(value):
        return value
    return np.asarray(value, float) if np.isfinite(value).all() else None
