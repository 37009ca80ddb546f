"""A mixture of Student-t proposals, fitted by population Monte Carlo (Cappé and others 2008)."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Bool, Float, Int

from jaxel.bayes.batch import log_densities
from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.host import Key, split
from jaxel.bayes.importance import CHAIN_DF, StudentProposal, Weighted, least_ess
from jaxel.bayes.scouts import NEGLIGIBLE, Scouts, distinct
from jaxel.runtime.arrays import choose, scan
from jaxel.runtime.compiling import compiled

_COMPONENTS = 64
_EQUAL_SHARE = 0.2  # Of the points. A component that has yet to find its mass still gets some.
_STAGE_SIZE = 4096
_ADAPTING_STAGES = 12
_POWERS = 0.5 ** np.arange(10)


class MixtureProposal(NamedTuple):
    components: StudentProposal
    masses: Float[Array, " components"]
    """The share of the posterior that each is responsible for."""
    used: Bool[Array, " components"]

    @property
    def shares(self) -> Float[Array, " components"]:
        return (1 - _EQUAL_SHARE) * self.masses + _EQUAL_SHARE * self.used.astype(
            self.masses.dtype
        ) / self.used.sum()

    def draw(self, key: Key, count: int, df: int) -> tuple[Array, Int[Array, " count"]]:
        """Points, and the component that each came from."""
        choice_key, noise_key = jax.random.split(key)
        centres, roots = self.components
        chosen = jax.random.choice(choice_key, len(centres), (count,), p=self.shares)
        noise = StudentProposal(0 * centres[0], jnp.eye(centres.shape[1], dtype=roots.dtype)).draw(
            noise_key, count, df
        )
        return centres[chosen] + (roots[chosen] * noise[:, None]).sum(-1), chosen

    def log_density(self, z: Float[Array, "points p"], df: int) -> Float[Array, " points"]:
        def add(component: Array, total: Array) -> Array:
            one = jax.tree.map(lambda field: field[component], self.components)
            return jnp.logaddexp(total, jnp.log(shares[component]) + one.log_density(z, df)).astype(z.dtype)

        shares = self.shares  # Those in use come first.
        return lax.fori_loop(0, self.used.sum(), add, jnp.full(len(z), -jnp.inf, z.dtype))


@compiled
def mixture_of(scouts: Scouts) -> MixtureProposal:
    """A component at each mode, and then at the other scouts that have most mass."""
    log_mass = scouts.log_mass - scouts.log_mass.max()
    priority = jnp.where(log_mass > -NEGLIGIBLE, log_mass + NEGLIGIBLE * scouts.at_mode, -jnp.inf)
    chosen = distinct(scouts, priority, _COMPONENTS)
    inverse = lax.map(jnp.linalg.inv, chosen.root)
    components = lax.map(
        lambda each: StudentProposal.of(*each), (chosen.z, (inverse[..., None] * inverse[:, :, None]).sum(1))
    )
    return MixtureProposal(components, jax.nn.softmax(chosen.log_mass), jnp.isfinite(chosen.log_density))


def _refitted(mixture: MixtureProposal, points: Weighted, chosen: Int[Array, " points"]) -> MixtureProposal:
    """Each component moves towards its own weighted points. If few carry the weight, it is first tempered."""
    (centres, roots), p, dtype = mixture.components, points.z.shape[1], points.z.dtype
    total = functools.partial(jax.ops.segment_sum, segment_ids=chosen, num_segments=len(centres))
    feasible = points.log_weights > -jnp.inf
    largest = jax.ops.segment_max(points.log_weights, chosen, len(centres))[chosen]
    relative = jnp.where(feasible, points.log_weights - largest, -jnp.inf)
    tempered = jnp.exp(relative[:, None] * _POWERS.astype(dtype))
    sizes = jnp.nan_to_num(total(tempered) ** 2 / total(tempered**2))
    enough = sizes >= jnp.minimum(least_ess(p), total(feasible.astype(dtype)) / 2)[:, None]
    power = enough.at[:, -1].set(True).argmax(1)
    weights, ess = tempered[np.arange(len(chosen)), power[chosen]], sizes[np.arange(len(centres)), power]

    # The old component counts as some points of its own, which keeps the new one of full rank.
    trust = ess / (ess + p * (p + 3) / 2)
    weights = jnp.where(feasible, weights * (trust / total(weights))[chosen], 0)
    offsets = points.z - centres[chosen]
    move = total(weights[:, None] * offsets)
    scale = (
        total(weights[:, None, None] * offsets[:, None] * offsets[..., None])
        + (1 - trust)[:, None, None] * (roots[:, None] * roots[:, :, None]).sum(-1)
        - move[:, None] * move[..., None]
    )
    fitted = lax.map(lambda each: StudentProposal.of(*each), (centres + move, scale))
    components = jax.vmap(choose)(jnp.isfinite(fitted.root).all((1, 2)), fitted, mixture.components)
    masses = jnp.where(
        feasible.any(), total(jnp.exp(points.log_weights - logsumexp(points.log_weights))), mixture.masses
    )
    return MixtureProposal(components, masses, mixture.used)


@compiled
def _proposed(mixture: MixtureProposal, key: Key) -> tuple[Array, Array]:
    return mixture.draw(key, _STAGE_SIZE, CHAIN_DF)


@compiled
def _learnt(
    mixture: MixtureProposal, z: Array, chosen: Array, values: Array, adapts: Bool[Array, ""]
) -> tuple[MixtureProposal, Weighted]:
    points = Weighted.of(z, values, mixture.log_density(z, CHAIN_DF))
    return choose(adapts, _refitted(mixture, points, chosen), mixture), points


def adapt_and_draw(
    target: StandardPosterior, mixture: MixtureProposal, key: Key, count: int
) -> tuple[MixtureProposal, Weighted]:
    """The mixture after it has adapted, and `count` fresh points from it.

    One loop does both, so that a trace holds the solver once.
    """

    def one_stage(mixture: MixtureProposal, order: tuple[Key, Array]) -> tuple[MixtureProposal, Weighted]:
        key, adapts = order
        z, chosen = _proposed(mixture, key)
        return _learnt(mixture, z, chosen, log_densities(target, z), adapts)

    stages = _ADAPTING_STAGES + math.ceil(count / _STAGE_SIZE)
    mixture, points = scan(one_stage, mixture, (split(key, stages), np.arange(stages) < _ADAPTING_STAGES))
    return mixture, Weighted._make(
        field[_ADAPTING_STAGES:].reshape(-1, *field.shape[2:])[:count] for field in points
    )
