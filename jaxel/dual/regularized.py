"""Regularized ETEL (Kim, MacEachern and Peruggia), which has no hull.

Beside the rows stands a normal distribution of mass τ, with mean ḡ. It is tilted along with them, so λ
minimises log[Σ exp(λ'g) + τ exp(λ'ḡ + λ'Σλ/2)], which always has a minimum.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxel.dual.basis import Gram
from jaxel.dual.divergences import ETEL
from jaxel.dual.newton import step_tolerance
from jaxel.numerics.backtracking import backtrack, meets_armijo
from jaxel.runtime.arrays import product
from jaxel.runtime.implicit import known_root

_SUFFICIENT_SHARE = 0.25
_MAX_STEPS = 200


class Regularized(ETEL):
    """ETEL that is finite everywhere, with tails like a normal likelihood's.

    Attributes:
        tau: The normal's mass, in rows. By default log n.
        variance: Makes its covariance this multiple of the identity. By default it is the rows' own, so that
            no unit matters.
        reduced: Leaves the normal's own term out of the log ratio.
    """

    tau: float | None = eqx.field(static=True, default=None)
    variance: float | None = eqx.field(static=True, default=None)
    reduced: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        for name, value in ("tau", self.tau), ("variance", self.variance):
            if value is not None and not 0 < value < float("inf"):
                raise ValueError(f"{name} must be a positive number, not {value}")


class RowsAndNormal(NamedTuple):
    """The rows, about their mean, and the normal, whose covariance is `root' diag(root_weights) root`."""

    mean: Float[Array, " q"]
    centred: Float[Array, "n q"]
    counts: Float[Array, " n"]
    root: Float[Array, "k q"]
    root_weights: Float[Array, " k"]
    tau: Float[Array, ""]

    @classmethod
    def of(cls, method: Regularized, mean: Array, centred: Array, counts: Array) -> "RowsAndNormal":
        size = counts.sum()
        tau = jnp.log(size) if method.tau is None else jnp.full_like(size, method.tau)
        if method.variance is None:
            return cls(mean, centred, counts, centred, counts / (size - 1), tau)
        return cls(
            mean,
            centred,
            counts,
            jnp.eye(len(mean), dtype=mean.dtype),
            jnp.full_like(mean, method.variance),
            tau,
        )

    def _exponents(self, multiplier: Float[Array, " q"]) -> Float[Array, " n+1"]:
        """Less their common part, λ'ḡ. The normal's is last."""
        rows = jnp.where(self.counts > 0, product(self.centred, multiplier), 0)
        return jnp.append(rows, product(self.root_weights, product(self.root, multiplier) ** 2) / 2)

    def log_mean(self, multiplier: Float[Array, " q"]) -> Float[Array, ""]:
        masses, exponents = jnp.append(self.counts, self.tau), self._exponents(multiplier)
        top = lax.stop_gradient(exponents.max())
        return top + jnp.log(product(masses, jnp.exp(exponents - top)) / masses.sum())

    def objective(self, multiplier: Float[Array, " q"]) -> Float[Array, ""]:
        return product(multiplier, self.mean) + self.log_mean(multiplier)

    def curvature(self, multiplier: Float[Array, " q"]) -> Gram:
        """The covariance of the tilted mixture."""
        shares = jnp.append(self.counts, self.tau) * jax.nn.softmax(self._exponents(multiplier))
        shares /= shares.sum()
        means = jnp.vstack(
            [self.centred, product(self.root_weights * product(self.root, multiplier), self.root)]
        )
        return Gram.of(
            jnp.vstack([means - product(shares, means), self.root]).T,
            jnp.append(shares, shares[-1] * self.root_weights),
        )

    def log_ratio(self, multiplier: Float[Array, " q"], reduced: bool) -> Float[Array, ""]:
        own = 0 if reduced else self._exponents(multiplier)[-1] - self.log_mean(multiplier)
        return own - self.counts.sum() * self.log_mean(multiplier)


def tilt(mixture: RowsAndNormal) -> tuple[Float[Array, " q"], Array]:
    """λ, by Newton's method with step halving, and whether it converged."""
    frozen = lax.stop_gradient(mixture)
    tolerance, eps = step_tolerance(mixture.mean.dtype) ** 2, float(jnp.finfo(mixture.mean.dtype).eps)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        multiplier, _, steps = state
        value, gradient = jax.value_and_grad(frozen.objective)(multiplier)
        move = -frozen.curvature(multiplier).solve(gradient)
        gain, noise = -product(move, gradient), 100 * eps * (1 + abs(value))

        def too_long(length: Array) -> Array:
            after = frozen.objective(multiplier + length * move)
            return ~meets_armijo(value, after, length * gain, noise, _SUFFICIENT_SHARE)

        length = backtrack(too_long, jnp.ones_like(gain), eps)
        return multiplier + length * move, gain / (1 + abs(value)), steps + 1

    start = jnp.zeros_like(mixture.mean), jnp.array(jnp.inf, mixture.mean.dtype), jnp.int32(0)
    multiplier, gain, _ = lax.while_loop(
        lambda state: (state[1] > tolerance) & (state[2] < _MAX_STEPS), step, start
    )
    multiplier = known_root(
        lambda multiplier, mixture: jax.grad(mixture.objective)(multiplier),
        multiplier,
        mixture,
        lambda multiplier, mixture, change: -mixture.curvature(multiplier).solve(change),
    )
    return multiplier, gain <= tolerance
