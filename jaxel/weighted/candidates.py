"""Rules for making candidates, each with the log prior weight that makes its posterior honest."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxel.runtime import precision
from jaxel.runtime.functions import Function
from jaxel.weighted.family import Candidates, Family, PerCandidate, Sample, in_blocks, usable_candidates
from jaxel.weighted.optimise import climb

RULES = ("auto", "single", "subsets", "leave_one_out", "bootstrap")

_STARTS = 8
_SCOUTS = 256
_TAIL_DF = 5
_WIDENING = 1.5


class Rule(eqx.Module):
    name: str = eqx.field(static=True)
    count: int = eqx.field(static=True)
    subset_size: int | None = eqx.field(static=True)
    corrected: bool = eqx.field(static=True)
    fit: Function | None


class Proposal(NamedTuple):
    candidates: Candidates
    log_prior: PerCandidate | float = 0.0


class _Coordinates(NamedTuple):
    """Flat, unbounded coordinates for θ: the logarithm of each entry that must be positive."""

    positive: np.ndarray
    shape: tuple[int, ...]

    def free(self, candidates: Candidates) -> Float[Array, "m p"]:
        flat = candidates.reshape(len(candidates), -1)
        return jnp.where(self.positive, jnp.log(jnp.where(self.positive, flat, 1)), flat)

    def natural(self, free: Float[Array, "*m p"]) -> Array:
        flat = jnp.where(self.positive, jnp.exp(jnp.where(self.positive, free, 0)), free)
        return flat.reshape(free.shape[:-1] + self.shape)


def product_grid(*axes: Any) -> Candidates:
    """Every combination of one entry from each axis, a candidate to a row. An axis may hold vectors."""

    def combine(*axes: Array) -> Array:
        places = np.indices([len(axis) for axis in axes]).reshape(len(axes), -1)
        return jnp.column_stack([axis[place] for axis, place in zip(axes, places, strict=True)])

    return precision.call(combine, *(precision.as_numbers(axis, "an axis") for axis in axes))


def _subset(key: PRNGKeyArray, n: int, size: int) -> Int[Array, " size"]:
    """Floyd's sampler: distinct rows, at a cost that does not grow with n."""
    tops = jnp.arange(n - size, n, dtype=jnp.int32)
    picks = jax.random.randint(key, (size,), 0, tops + 1, jnp.int32)

    def place(i: Array, chosen: Array) -> Array:
        return chosen.at[i].set(jnp.where((chosen == picks[i]).any(), tops[i], picks[i]))

    return lax.fori_loop(0, size, place, jnp.full(size, -1, jnp.int32))


def _fits(x: Sample, fit: Callable, rule: Rule, key: PRNGKeyArray, parameters: int) -> Candidates:
    n = len(x)
    size = rule.subset_size or min(n, max(2, -(-parameters // x[0].size)))

    def rows(i: Array) -> Array:
        if rule.name == "leave_one_out":
            return jnp.arange(n - 1) + (jnp.arange(n - 1) >= i)
        own_key = jax.random.fold_in(key, i)
        return (
            jax.random.randint(own_key, (n,), 0, n, jnp.int32)
            if rule.name == "bootstrap"
            else _subset(own_key, n, size)
        )

    items = jnp.arange(n if rule.name == "leave_one_out" else rule.count, dtype=jnp.int32)
    cost = 16 * x[0].size * (size if rule.name == "subsets" else n)
    return in_blocks(jax.vmap(lambda i: jnp.asarray(fit(x[rows(i)]), x.dtype)), items, cost)


def _centre_and_spread(free: Float[Array, "m p"]) -> tuple[Array, Array]:
    """Over the finite rows. The spread is positive, and never squares a number that might overflow."""
    usable, free = usable_candidates(free)
    shares = usable.astype(free.dtype) / usable.sum().astype(free.dtype)
    centre = shares @ free
    spread = shares @ abs(free - centre)
    return centre, jnp.where(spread > 0, spread, jnp.where(centre == 0, 1, 1e-3 * abs(centre)))


def _gaussian_correction(free: Float[Array, "m p"]) -> PerCandidate:
    """Minus the log density of a Gaussian fitted to the candidates."""
    usable, harmless = usable_candidates(free)
    centre, spread = _centre_and_spread(free)
    standard = jnp.where(usable[:, None], (harmless - centre) / spread, 0)
    covariance = standard.T @ standard / usable.sum().astype(free.dtype)
    ridge = jnp.finfo(free.dtype).eps ** 0.5 * jnp.eye(len(centre), dtype=free.dtype)
    return (standard * (standard @ jnp.linalg.inv(covariance + ridge))).sum(1) / 2


def _around_modes(
    objective: Callable[[Array], Array],
    starts: Float[Array, "k p"],
    unit: Array,
    count: int,
    key: PRNGKeyArray,
) -> tuple[Float[Array, "m p"], PerCandidate]:
    """Draws from Student-t laws at the modes above `starts`, and minus the mixture's log density."""
    modes, scales = jax.vmap(lambda start: climb(objective, start, jnp.diag(unit)))(starts)
    scales, p = math.sqrt(_WIDENING) * scales, starts.shape[1]
    log_volumes = jnp.linalg.slogdet(scales / unit[:, None])[1]
    shares = 0.9 * jax.nn.softmax(
        jnp.nan_to_num(jax.vmap(objective)(modes) + log_volumes, nan=-jnp.inf)
    ) + 0.1 / len(starts)

    pairs, (normal_key, place_key) = -(-count // 2), jax.random.split(key)
    noise = jax.random.normal(normal_key, (pairs, p + _TAIL_DF), starts.dtype)
    noise = noise[:, :p] / jnp.sqrt((noise[:, p:] ** 2).mean(1, keepdims=True))
    places = (jnp.arange(pairs, dtype=starts.dtype) + jax.random.uniform(place_key, (), starts.dtype)) / pairs
    which = (places[:, None] > jnp.cumsum(shares)[:-1]).sum(1)
    moves = (scales[which] * noise[:, None]).sum(-1)
    # Mirrored pairs cancel most of the Monte Carlo error of the estimate.
    draws = jnp.concatenate([modes[which] + moves, modes[which] - moves])[:count]

    standard = jnp.einsum(
        "kij,mkj->mki", jnp.linalg.inv(scales / unit[:, None]), (draws[:, None] - modes) / unit
    )
    log_densities = -(_TAIL_DF + p) / 2 * jnp.log1p((standard**2).sum(-1) / _TAIL_DF) - log_volumes
    return draws, -logsumexp(log_densities, 1, b=shares)


def _scouts(x: Sample, family: Family, rule: Rule, key: PRNGKeyArray, parameters: int) -> Candidates:
    """Rough candidates from all over the sample, so that no mode is overlooked."""
    singles = family.single_estimates(x[:: -(-len(x) // _SCOUTS)])
    pairs = Rule("subsets", _SCOUTS, rule.subset_size, False, None)
    return _fits(x, rule.fit or family.fit, pairs, key, parameters) if singles is None else singles


def propose(x: Sample, family: Family, rule: Rule, key: PRNGKeyArray, shape: tuple[int, ...]) -> Proposal:
    """Candidates of `shape` by any rule but `"single"`."""
    fit, (fit_key, draw_key) = rule.fit or family.fit, jax.random.split(key)
    coordinates = _Coordinates(family.positive(x.shape[1:]), shape)
    if rule.name != "auto":
        fits = _fits(x, fit, rule, fit_key, math.prod(shape))
        if fits.shape[1:] != shape:
            raise ValueError(f"fit must return a parameter of shape {shape}, not {fits.shape[1:]}")
        if rule.name == "subsets" or not rule.corrected:
            return Proposal(fits)
        if rule.name == "bootstrap":
            return Proposal(fits, _gaussian_correction(coordinates.free(fits)))

    # From here on only the weights carry derivatives: the candidates are a fixed importance sample.
    x, family = lax.stop_gradient((x, family))
    if rule.name == "leave_one_out":  # They are too concentrated to reweight, so they only place new ones.
        centre, spread = _centre_and_spread(coordinates.free(lax.stop_gradient(fits)))
        starts, unit = centre[None], spread * math.sqrt(len(x))
    else:
        rough = jnp.concatenate(
            [jnp.reshape(fit(x), (1, *shape)), _scouts(x, family, rule, fit_key, math.prod(shape))]
        )
        usable, free = usable_candidates(coordinates.free(lax.stop_gradient(rough)))
        heights = family.log_likelihoods(x, jnp.ones(len(x), bool), coordinates.natural(free))
        ranked = jnp.argsort(-jnp.where(usable & ~jnp.isnan(heights), heights, -jnp.inf))
        starts = free[jnp.concatenate([jnp.zeros(1, ranked.dtype), ranked[: _STARTS - 1]])]
        typical = jnp.median(abs(free - starts[0]), 0)
        unit = jnp.where(typical > 0, typical, _centre_and_spread(free)[1]) / math.sqrt(len(x))
    draws, log_prior = _around_modes(
        lambda free: family.log_density(x, coordinates.natural(free)).sum(),
        starts,
        unit,
        rule.count,
        draw_key,
    )
    return Proposal(coordinates.natural(draws), log_prior)
