"""A family from a user's log density, or from any NumPyro distribution."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxel.runtime.functions import Function
from jaxel.weighted.family import (
    Candidates,
    Family,
    Parameter,
    PerCandidate,
    PerRow,
    Real,
    Sample,
    Shape,
    known,
    without_own_term,
)
from jaxel.weighted.optimise import Coordinates, maximise, maximise_scalar


class FromDensity(Family):
    """The family with `log_density(x, theta)` for one observation x, written with `jax.numpy`.

    Args:
        log_density: NaN counts as a density of zero. An infinite own term is left out.
        init: A rough value of θ, a scalar or a vector.
        single_estimate: `single_estimate(x)`, the maximum likelihood estimate from one observation. If it
            is not given it is found numerically, provided that θ has no more entries than x.
        positive: Whether θ, or each of its entries, must be positive.
    """

    function: Function
    init: Any
    single_estimate: Function | None
    _positive: tuple[bool, ...] = eqx.field(static=True)

    def __init__(
        self,
        log_density: Callable,
        init: Any = 0.0,
        single_estimate: Callable | None = None,
        positive: Any = False,
    ) -> None:
        self.function, self.init = Function.of(log_density), known(init, "init")
        self.single_estimate = None if single_estimate is None else Function.of(single_estimate)
        self._positive = tuple(np.broadcast_to(np.asarray(positive, bool), (jnp.size(self.init),)).tolist())
        if (np.ravel(self.init)[list(self._positive)] <= 0).any():
            raise ValueError(f"init must be positive where theta is, not {init}")

    @property
    def rough_value(self) -> Any:
        return self.init

    def unknowns(self, row_shape: Shape) -> dict[str, Shape]:
        return {"theta": jnp.shape(self.init)}

    def read(self, row_shape: Shape) -> "FromDensity":
        row, family = np.zeros(row_shape), copy.copy(self)
        vars(family).update(
            function=Function.read(self.function, row, np.zeros(jnp.shape(self.init))),
            single_estimate=self.single_estimate and Function.read(self.single_estimate, row),
        )
        return family

    def positive(self, row_shape: Shape) -> np.ndarray:
        return np.array(self._positive)

    def _log_density_of_row(self, row: Any, theta: Parameter) -> Any:
        return self.function(row, theta)

    def log_terms(self, x: Sample, theta: Parameter) -> PerRow:
        values = jax.vmap(lambda row: jnp.sum(self._log_density_of_row(row, theta)))(x).astype(x.dtype)
        allowed = ((theta > 0) | ~np.reshape(self._positive, theta.shape)).all()
        return jnp.where(allowed & ~jnp.isnan(values), values, -jnp.inf)

    def fit(self, x: Sample) -> Parameter:
        init, positive = jnp.asarray(self.init, x.dtype), np.array(self._positive)
        if init.ndim == 0:
            return maximise_scalar(
                lambda theta: self.log_terms(x, theta).sum(), jnp.stack([jnp.median(x), init])
            )

        coordinates = Coordinates(positive, init.shape)
        start, unit = coordinates.free(init[None])[0], jnp.where(positive | (init == 0), 1, abs(init)) / 10
        best = maximise(lambda free: self.log_terms(x, coordinates.natural(free)).sum(), start, unit)
        return coordinates.natural(best)

    def single_estimates(self, x: Sample) -> Candidates | None:
        if self.single_estimate is not None:
            return jax.vmap(self.single_estimate)(x).astype(x.dtype)
        return jax.vmap(self.fit)(x[:, None]) if jnp.size(self.init) <= x[0].size else None

    def guesses(self, x: Sample) -> Candidates:
        return jnp.concatenate([jnp.asarray(self.init, x.dtype)[None], super().guesses(x)])

    def in_support(self, x: Sample) -> Real:
        """Some θ must make the observation possible. Only a scalar θ can be searched in full."""
        if jnp.ndim(self.init):
            return super().in_support(x)
        return ~jnp.isnan(jax.vmap(self.fit)(jax.lax.stop_gradient(x)[:, None]))

    def log_likelihoods(self, x: Sample, real: Real, candidates: Candidates) -> PerCandidate:
        def terms(x: Sample, theta: Parameter) -> tuple[PerRow, PerRow]:
            return (values := self.log_terms(x, theta)), -values

        return without_own_term(terms, x, real, candidates, False, cost=1)


class FromDistribution(FromDensity):
    """The family of NumPyro distributions `distribution(theta)`, such as `lambda theta: Gumbel(theta, 1)`.

    The other arguments are those of `FromDensity`.
    """

    def __init__(
        self,
        distribution: Callable,
        init: Any = 0.0,
        single_estimate: Callable | None = None,
        positive: Any = False,
    ) -> None:
        super().__init__(
            jax.tree_util.Partial(_log_probability, distribution), init, single_estimate, positive
        )

    def has_cells(self, row_shape: Shape) -> bool:
        # Traced, so that NumPyro does not check `init`, which need not be a valid θ.
        return not row_shape and "continuous" in jax.eval_shape(
            lambda *at: self.function(*at), 0.0, self.init
        )

    def _log_density_of_row(self, row: Any, theta: Parameter) -> Any:
        return next(iter(self.function(row, theta).values()))


def _log_probability(distribution_at: Callable, row: Any, theta: Parameter) -> dict[str, Any]:
    """Under the kind of the distribution, as its one key."""
    distribution = distribution_at(theta)
    # NumPyro checks neither traced arguments nor, unless asked, the support.
    checks = [jnp.all(distribution.support(row))] + [
        jnp.all(constraint(getattr(distribution, name)))
        for name, constraint in distribution.arg_constraints.items()
        if name in vars(distribution) and type(constraint).__name__ != "_Dependent"
    ]
    value = jnp.where(functools.reduce(jnp.logical_and, checks), distribution.log_prob(row).sum(), -jnp.inf)
    return {"discrete" if distribution.support.is_discrete else "continuous": value}
