"""What tells EL, ET and their relatives apart: a weight function and a way to score the weights."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxel.dual.rows import PerProblem, PerRow, Rows
from jaxel.runtime.arrays import xp


def _slope(function: object, index: PerRow) -> tuple[PerRow, PerRow]:
    return jax.jvp(function, (index,), (jnp.ones_like(index),))  # type: ignore[arg-type]


class Divergence(eqx.Module):
    """A row's probability is proportional to ρ'(λ'g), where λ maximises Σ ρ(λ'g).

    For a divergence of your own, subclass this and define `rho`. The rest follows by differentiation, and
    the statistic is scaled to be chi-square. The built-in ones override the rest for speed.
    """

    multiplier_sign: ClassVar[int] = 1
    """Turns that λ into the multiplier of the method's own literature."""

    stationary: ClassVar[bool] = True
    """Whether the totals are stationary in λ at the solution, which makes the gradient cheap."""

    num_totals: ClassVar[int] = 1

    def rho(self, index: PerRow) -> PerRow:
        """An increasing, strictly concave function of each entry, such as `jnp.log1p` for EL."""
        raise NotImplementedError(f"{type(self).__name__} must define rho(self, v)")

    def weight(self, index: PerRow) -> PerRow:
        """ρ', or NaN outside the domain of ρ, where a formula may still give a number."""
        slope, bend = _slope(lambda index: _slope(self.rho, index)[1], index)
        return jnp.where((slope >= 0) & (bend <= 0), slope, jnp.nan)

    def decay(self, index: PerRow) -> PerRow | float:
        """Minus the derivative of `log(weight(index))`."""
        weight, slope = _slope(self.weight, index)
        return jnp.where(weight > 0, -slope / jnp.where(weight > 0, weight, 1), 1)

    @property
    def steepness(self) -> float:
        """How much faster than in EL a rising weight nears the edge of the domain."""
        return 1.0

    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        """The sums that `log_ratio` needs. Rows with index 0 must add nothing: they are padding."""
        zero = jnp.zeros((), index.dtype)
        return (rows.total(self.rho(index) - self.rho(zero)) * self.decay(zero) / self.weight(zero),)

    def log_ratio(self, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem:
        return -totals[0]

    def criterion(self, statistic: PerProblem, size: PerProblem) -> PerProblem:
        """2 Σ ρ(λ'g), the likelihood ratio statistic of Newey and Smith, from -2 `log_ratio`."""
        return statistic


class EL(Divergence):
    """Empirical likelihood: p_i = 1 / (n (1 + λ'g_i)), and log R = Σ log(n p_i)."""

    def weight(self, index: PerRow) -> PerRow:
        return 1 / (1 + index)

    def decay(self, index: PerRow) -> PerRow:
        return 1 / (1 + index)

    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        return (rows.total_log1p(index),)


class ET(Divergence):
    """Exponential tilting: p_i ∝ exp(λ'g_i), and log R = -Σ n p_i log(n p_i)."""

    multiplier_sign = -1

    def weight(self, index: PerRow) -> PerRow:
        return xp.exp(-index)

    def decay(self, index: PerRow) -> float:
        return 1.0

    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        return (rows.total_expm1(-index),)

    def log_ratio(self, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem:
        return self.score(xp.log1p(totals[0] / size), totals, size)

    def score(self, log_mean: PerProblem, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem:
        """The log ratio, given the logarithm of the rows' mean weight."""
        return size * log_mean

    def criterion(self, statistic: PerProblem, size: PerProblem) -> PerProblem:
        return -2 * size * jnp.expm1(-statistic / (2 * size))


class ETEL(ET):
    """Exponentially tilted EL: the probabilities of `ET`, scored as log R = Σ log(n p_i)."""

    stationary = False
    num_totals = 2

    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        return (*super().totals(rows, index), rows.total(index))

    def score(self, log_mean: PerProblem, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem:
        return -totals[1] - size * log_mean

    def criterion(self, statistic: PerProblem, size: PerProblem) -> PerProblem:
        return statistic


class CressieRead(Divergence):
    """p_i ∝ (1 - γ λ'g_i)^(1/γ), and -2 log R = 2 Σ [(n p_i)^(γ + 1) - 1] / (γ (γ + 1)).

    γ = -1 is EL, -1/2 Hellinger, 0 ET and 1 `Euclidean`. For any other γ > 0, probabilities stop at 0.
    """

    gamma: float = eqx.field(static=True, converter=float)

    def __check_init__(self) -> None:
        if not math.isfinite(self.gamma):
            raise ValueError(f"gamma must be a finite number, not {self.gamma}")

    def _power(self, index: PerRow, exponent: float) -> tuple[PerRow, PerRow]:
        """The logarithm of (1 - γ index)^exponent, and where that base is positive."""
        inside = self.gamma * index < 1
        return exponent * jnp.log1p(-self.gamma * jnp.where(inside, index, 0)), inside

    def rho(self, index: PerRow) -> PerRow:
        log_power, inside = self._power(index, 1 + 1 / self.gamma)
        return -jnp.where(inside, jnp.expm1(log_power), -1 if self.gamma > 0 else jnp.nan) / (self.gamma + 1)

    def weight(self, index: PerRow) -> PerRow:
        log_power, inside = self._power(index, 1 / self.gamma)
        power = (1 + index / 2) ** -2 if self.gamma == -0.5 else jnp.exp(log_power)
        return jnp.where(inside, power, 0 if self.gamma > 0 else jnp.nan)

    def decay(self, index: PerRow) -> PerRow:
        return 1 / (1 - jnp.where(self.gamma * index < 1, self.gamma * index, 0))

    @property
    def steepness(self) -> float:
        return max(1.0, -self.gamma)

    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        return (rows.total(self.rho(index)),)

    def log_ratio(self, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem:
        gamma = self.gamma
        return -size * jnp.expm1(-gamma * jnp.log1p(-(gamma + 1) * totals[0] / size)) / (gamma * (gamma + 1))

    def criterion(self, statistic: PerProblem, size: PerProblem) -> PerProblem:
        gamma = self.gamma
        log_mean = -jnp.log1p(statistic * gamma * (gamma + 1) / (2 * size)) / gamma
        return -2 * size * jnp.expm1(log_mean) / (gamma + 1)


class Euclidean(CressieRead):
    """-2 log R = n ḡ'S⁻¹ḡ, with S the rows' covariance. Probabilities may be negative: there is no hull."""

    def __init__(self) -> None:
        self.gamma = 1.0

    def rho(self, index: PerRow) -> PerRow:
        return index - index**2 / 2

    def weight(self, index: PerRow) -> PerRow:
        return 1 - index
