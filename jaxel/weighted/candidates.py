"""Rules for making candidates, each with the log prior weight that makes its posterior honest."""

import dataclasses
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
from jaxel.runtime.functions import Function, traceable
from jaxel.runtime.limits import check_memory
from jaxel.weighted.family import Candidates, Family, PerCandidate, Real, Sample, in_blocks, usable_candidates
from jaxel.weighted.optimise import climb
from jaxel.weighted.prior import default_prior
from jaxel.weighted.rounding import Rounded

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


def weighed(
    x: Sample, real: Real, family: Family, candidates: Candidates, log_prior: Any = 0.0
) -> tuple[Candidates, PerCandidate]:
    """The candidates, with their log weights. Those that are not finite have none."""
    usable, harmless = usable_candidates(candidates)
    return candidates, jnp.where(usable, family.log_likelihoods(x, real, harmless) + log_prior, -jnp.inf)


def product_grid(*axes: Any) -> Candidates:
    """Every combination of one entry from each axis, a candidate to a row. An axis may hold vectors."""

    def combine(*axes: Array) -> Array:
        check_memory(2 * len(axes) * math.prod(map(len, axes)), "the grid")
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


def _fits(x: Sample, fit: Callable, rule: Rule, key: PRNGKeyArray, shape: tuple[int, ...]) -> Candidates:
    n = len(x)
    size = rule.subset_size or min(n, max(2, math.ceil(math.prod(shape) / x[0].size)))

    def rows(i: Array) -> Array:
        if rule.name == "leave_one_out":
            return jnp.arange(n - 1) + (jnp.arange(n - 1) >= i)
        own_key = jax.random.fold_in(key, i)
        if rule.name == "bootstrap":
            return jax.random.randint(own_key, (n,), 0, n, jnp.int32)
        return _subset(own_key, n, size)

    items = jnp.arange(rule.count, dtype=jnp.int32)
    if rule.name == "leave_one_out":  # To place new candidates, a spread of the rows is enough.
        items = jnp.arange(0, n, math.ceil(n / rule.count) if rule.corrected else 1, dtype=jnp.int32)
    cost = 16 * x[0].size * (size if rule.name == "subsets" else n)
    fits = in_blocks(jax.vmap(lambda i: fit(x[rows(i)])), items, cost)
    if fits.shape[1:] != shape:
        raise ValueError(f"fit must return a parameter of shape {shape}, not {fits.shape[1:]}")
    return fits


def _around_modes(
    objective: Callable[[Array], Array],
    starts: Float[Array, "k p"],
    unit: Array,
    count: int,
    key: PRNGKeyArray,
    least_spread: Float[Array, " p"] | None,
) -> tuple[Float[Array, "m p"], PerCandidate]:
    """Draws from Student-t laws at the modes above `starts`, and minus the mixture's log density.

    Every other law is widened to `least_spread`, if there is one.
    """
    modes, scales = jax.vmap(lambda start: climb(objective, start, jnp.diag(unit)))(starts)
    # A climb that ran away gives its place to one that did not.
    heights = jax.vmap(objective)(modes)
    sound = jnp.isfinite(heights) & jnp.isfinite(jnp.linalg.inv(scales / unit[:, None])).all((1, 2))
    kept = jnp.where(sound, jnp.arange(len(starts)), sound.argmax())
    modes, scales = modes[kept], scales[kept]
    scales, p = math.sqrt(_WIDENING) * scales, starts.shape[1]

    def log_volumes(scales: Array) -> Array:
        return jnp.linalg.slogdet(scales / unit[:, None])[1]

    log_masses = jnp.nan_to_num(heights[kept] + log_volumes(scales), nan=-jnp.inf)
    shares = 0.9 * jax.nn.softmax(log_masses) + 0.1 / len(starts)  # A mode's mass is only a guess.
    if least_spread is not None:
        scales = scales.at[::2].set(jax.vmap(jnp.diag)(jnp.maximum(abs(scales[::2]).max(2), least_spread)))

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
    log_densities = -(_TAIL_DF + p) / 2 * jnp.log1p((standard**2).sum(-1) / _TAIL_DF) - log_volumes(scales)
    return draws, -logsumexp(log_densities, 1, b=shares)


def _rough_candidates(
    x: Sample, family: Family, rule: Rule, key: PRNGKeyArray, shape: tuple[int, ...]
) -> Candidates:
    """The whole sample's fit, then candidates from all over the sample, so that no mode is overlooked."""
    fit = traceable(rule.fit or family.fit, shape)
    scouts = family.single_estimates(x[:: -(-len(x) // _SCOUTS)]) if rule.name == "auto" else None
    if scouts is None:
        name = "subsets" if rule.name == "auto" else rule.name
        scouts = _fits(x, fit, dataclasses.replace(rule, name=name, count=_SCOUTS), key, shape)
    given = [] if family.rough_value is None else [jnp.asarray(family.rough_value, x.dtype)[None]]
    return jnp.concatenate([fit(x)[None], scouts, *given])


def propose(x: Sample, family: Family, rule: Rule, key: PRNGKeyArray, shape: tuple[int, ...]) -> Proposal:
    """Candidates of `shape` by any rule but `"single"`.

    Leave-one-out and bootstrap fits have seen the data, so they must be divided by their own density.
    That is unknown, and a fitted Gaussian fails for heavy tails. So, corrected, they only show where to
    draw new candidates, whose density is known.
    """
    fit_key, draw_key = jax.random.split(key)
    if rule.name == "subsets" or (rule.name != "auto" and not rule.corrected):
        return Proposal(_fits(x, traceable(rule.fit or family.fit, shape), rule, fit_key, shape))

    # Only the weights carry derivatives: the candidates are a fixed importance sample.
    x, family, rule = lax.stop_gradient((x, family, rule))
    prior = default_prior(x, jnp.ones(len(x), bool), family, shape)
    coordinates = prior.coordinates
    usable, free = usable_candidates(coordinates.free(_rough_candidates(x, family, rule, fit_key, shape)))
    free = jnp.clip(free, *prior.limits)
    heights = family.log_likelihoods(x, prior.real, coordinates.natural(free))
    ranked = jnp.argsort(-jnp.where(usable & ~jnp.isnan(heights), heights, -jnp.inf))
    starts = jnp.concatenate([free[:1], free[ranked[: _STARTS - 1]]])

    # A rough standard error, which `climb` corrects. The rough candidates vary as n to some power of it.
    deviations = abs(free - free[0])
    spread = jnp.where((typical := jnp.median(deviations, 0)) > 0, typical, deviations.mean(0))
    spread = jnp.where(spread > 0, spread, jnp.where(free[0] == 0, 1, abs(free[0]) / 1000))
    unit = spread * len(x) ** {"auto": -0.5, "bootstrap": 0, "leave_one_out": 0.5}[rule.name]
    if family.rough_value is not None:  # Fits to a few rows may be infinite, as logistic ones are.
        by_scores = (prior.scores(free[ranked[0]]) ** 2).sum(0) ** -0.5
        unit = jnp.where(by_scores > 0, jnp.minimum(unit, by_scores), unit)

    def objective(free: Array) -> Array:
        return family.log_terms(x, coordinates.natural(free)).sum() + prior.log_density(free[None])[0]

    least_spread = family.least_spread(x.shape[1:]) if isinstance(family, Rounded) else None
    draws, log_prior = _around_modes(objective, starts, unit, rule.count, draw_key, least_spread)
    return Proposal(coordinates.natural(draws), log_prior + prior.log_density(draws))
