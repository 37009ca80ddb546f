"""The forms that a prior may take, as one log density of the flat parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxel.bayes.supports import has_point_mass, log_density, support_ends, unwrapped
from jaxel.models.likelihood import Likelihood
from jaxel.models.parameters import positions, unflatten
from jaxel.runtime.arrays import xp
from jaxel.runtime.functions import Function
from jaxel.runtime.precision import AnyArray, is_traced

_IMPROPER = ("ImproperUniform", "MaskedDistribution")
_LOG_CONCAVE = ("Normal", "MultivariateNormal", "HalfNormal", "Uniform", "Laplace", "Logistic", "Exponential")


class _Term(eqx.Module):
    """A NumPyro distribution for some entries of θ."""

    distribution: Any
    entries: tuple[int, ...] = eqx.field(static=True)

    @property
    def is_proper(self) -> bool:
        return type(unwrapped(self.distribution)).__name__ not in _IMPROPER

    def log_density(self, flat: Float[Array, " p"]) -> Float[Array, ""]:
        return log_density(self.distribution, flat[np.array(self.entries)]).sum()

    def marginal_density(self, entry: int, points: Float[Array, " m"]) -> Float[Array, " m"] | None:
        """None if the entries depend on each other, unless they are jointly normal."""
        from numpyro import distributions

        joint, place = unwrapped(self.distribution), self.entries.index(entry)
        if isinstance(joint, distributions.MultivariateNormal):
            joint = distributions.Normal(joint.mean, joint.variance**0.5)
        if joint.event_shape:
            return None
        values = jnp.repeat(points[:, None], len(self.entries), 1)
        return jnp.exp(log_density(joint, values))[:, place]


class Prior(eqx.Module):
    """Entries of θ that no term covers have a flat prior."""

    terms: tuple[_Term, ...] = ()
    function: Function | None = None

    def log_density(self, flat: Float[Array, " p"], like: PyTree) -> Float[Array, ""]:
        total = sum((term.log_density(flat) for term in self.terms), jnp.zeros((), flat.dtype))
        if self.function is not None:
            total += jnp.sum(jnp.asarray(self.function(unflatten(flat, like))))
        return total.astype(flat.dtype)

    @property
    def is_log_concave(self) -> bool:
        """As far as the names of its distributions show."""
        names = {type(unwrapped(term.distribution)).__name__ for term in self.terms}
        return self.function is None and names.issubset(_LOG_CONCAVE)

    def covered(self, p: int) -> Bool[np.ndarray, " p"]:
        """Which entries have a proper distribution."""
        proper = [term for term in self.terms if term.is_proper]
        return np.isin(np.arange(p), [entry for term in proper for entry in term.entries])

    def marginal_density(self, entry: int, points: Float[Array, " m"]) -> Float[Array, " m"] | None:
        for term in self.terms:
            if entry in term.entries and term.is_proper:
                return term.marginal_density(entry, points)
        return None

    def can_draw(self, p: int) -> bool:
        return bool(self.covered(p).all())

    def require_proper(self, names: Sequence[str], purpose: str) -> None:
        """A function is taken on trust."""
        if self.function is None and not self.can_draw(len(names)):
            flat = ", ".join(np.array(names)[~self.covered(len(names))])
            raise ValueError(f"{purpose} needs a proper prior, but that of {flat} is flat")

    def draw(self, key: PRNGKeyArray, count: int, like: Float[Array, " p"]) -> Float[Array, "count p"]:
        draws = jnp.zeros((count, len(like)), like.dtype)
        for term, own_key in zip(self.terms, jax.random.split(key, len(self.terms)), strict=True):
            each = len(term.entries) // math.prod(term.distribution.shape())
            values = term.distribution.sample(own_key, (count, each)).reshape(count, -1)
            draws = draws.at[:, np.array(term.entries)].set(values.astype(like.dtype))
        return draws

    def narrowed(self, model_bounds: Float[AnyArray, "2 p"]) -> Float[Array, "2 p"]:
        """The part of the model's bounds that this prior's support leaves."""
        lower, upper = xp.asarray(model_bounds)
        for term in self.terms:
            places = np.arange(len(lower))[:, None] == np.array(term.entries)
            least, most = (xp.asarray(end, lower.dtype) for end in support_ends(term.distribution))
            lower = xp.maximum(lower, xp.where(places, least, -xp.inf).max(1))
            upper = xp.minimum(upper, xp.where(places, most, xp.inf).min(1))
        return xp.stack([lower, upper])


def _term(distribution: Any, entries: list[int], role: str) -> _Term:
    from numpyro.distributions import Distribution, constraints

    if not isinstance(distribution, Distribution):
        raise ValueError(f"{role} must be a NumPyro distribution, not {type(distribution).__name__}")
    if distribution.shape() not in [(), (1,), (len(entries),)]:
        raise ValueError(f"{role} has shape {distribution.shape()}, but there are {len(entries)} parameters")
    support = unwrapped(distribution).support
    support = getattr(support, "base_constraint", support)
    is_interval = hasattr(support, "lower_bound") or hasattr(support, "upper_bound")
    if support.is_discrete or not (is_interval or isinstance(support, type(constraints.real))):
        raise ValueError(f"{role} must be continuous on an interval for each parameter, not on {support}")
    if has_point_mass(distribution):
        raise ValueError(f"{role} must be continuous, but has a point mass, which no sampler would visit")
    if is_traced(distribution):
        return _Term(distribution, tuple(entries))

    centre, spread = (
        np.asarray(getattr(distribution, "loc", 0.0)),
        np.asarray(getattr(distribution, "scale", 1.0)),
    )
    if centre.dtype == np.float32 and (abs(centre) * np.finfo(np.float32).eps > 0.01 * spread).any():
        raise ValueError(
            f"{role} was built in float32, which cannot place it to within its own scale. "
            "Build it inside `with jax.enable_x64(True):`"
        )
    # As NumPy, the prior has no say in whether results are JAX arrays.
    as_numpy = jax.tree.map(lambda leaf: np.asarray(leaf, float) if _is_number(leaf) else leaf, distribution)
    return _Term(as_numpy, tuple(entries))


def _is_number(leaf: Any) -> bool:
    return np.asarray(leaf).dtype.kind in "if"


def as_prior(prior: Any, model: Likelihood) -> Prior:
    """Reads the `prior` argument of `sample` and `log_posterior`."""
    if prior is None:
        return Prior()
    if isinstance(prior, Mapping):
        terms = [
            _term(one, positions(name, model.names, "prior"), f"the prior of {name!r}")
            for name, one in prior.items()
        ]
        entries = [entry for term in terms for entry in term.entries]
        if len(set(entries)) < len(entries):
            raise ValueError("prior gives one parameter two distributions")
        return Prior(tuple(terms))
    if callable(prior) and not hasattr(prior, "log_prob"):
        return Prior(function=Function.read(prior, model.init))
    return Prior((_term(prior, list(range(len(model.names))), "prior"),))
