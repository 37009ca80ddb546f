"""What tells EL, ET and ETEL apart: a weight function and a way to score the weights."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp

from jaxel.dual.rows import PerProblem, PerRow, Rows


class Divergence(eqx.Module):
    """A row's probability is proportional to `weight(λ'g)`, with λ chosen to balance the moments.

    `weight` is positive and decreasing for every divergence, so that one Newton step serves them all.
    """

    multiplier_sign: ClassVar[int] = 1
    """Turns that λ into the multiplier of the method's own literature."""

    stationary: ClassVar[bool] = True
    """Whether the totals are stationary in λ at the solution, which makes the gradient cheap."""

    num_totals: ClassVar[int] = 1

    @abc.abstractmethod
    def weight(self, index: PerRow) -> PerRow: ...

    @abc.abstractmethod
    def decay(self, index: PerRow) -> PerRow | float:
        """Minus the derivative of `log(weight(index))`."""

    @abc.abstractmethod
    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        """The sums that `log_ratio` needs. Rows with index 0 must add nothing: they are padding."""

    @abc.abstractmethod
    def log_ratio(self, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem: ...


class EL(Divergence):
    """Empirical likelihood: p_i = 1 / (n (1 + λ'g_i)), and log R = Σ log(n p_i)."""

    def weight(self, index: PerRow) -> PerRow:
        return 1 / (1 + index)

    def decay(self, index: PerRow) -> PerRow:
        return 1 / (1 + index)

    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        return (rows.total_log1p(index),)

    def log_ratio(self, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem:
        return -totals[0]


class ET(Divergence):
    """Exponential tilting: p_i ∝ exp(λ'g_i), and log R = -Σ n p_i log(n p_i)."""

    multiplier_sign = -1

    def weight(self, index: PerRow) -> PerRow:
        return jnp.exp(-index)

    def decay(self, index: PerRow) -> float:
        return 1.0

    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        return (rows.total_expm1(-index),)

    def log_ratio(self, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem:
        return size * jnp.log1p(totals[0] / size)


class ETEL(ET):
    """Exponentially tilted EL: the probabilities of `ET`, scored as log R = Σ log(n p_i)."""

    stationary = False
    num_totals = 2

    def totals(self, rows: Rows, index: PerRow) -> tuple[PerProblem, ...]:
        return (*super().totals(rows, index), rows.total(index))

    def log_ratio(self, totals: tuple[PerProblem, ...], size: PerProblem) -> PerProblem:
        return -totals[1] - super().log_ratio(totals, size)


Method = str | Divergence

METHODS: dict[str, Divergence] = {"el": EL(), "et": ET(), "etel": ETEL()}


def as_divergence(method: Method) -> Divergence:
    """The object that a `method` argument abbreviates."""
    if isinstance(method, Divergence):
        return method
    if isinstance(method, str) and method.lower() in METHODS:
        return METHODS[method.lower()]
    names = ", ".join(map(repr, METHODS))
    raise ValueError(f"unknown method {method!r}: use one of {names}, or a jaxel.Divergence")
