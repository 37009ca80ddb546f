"""Hull repairs: rules that add rows to g, so that 0 is always inside the hull."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxel.dual.basis import Gram
from jaxel.dual.divergences import EL, Divergence
from jaxel.runtime.arrays import product


class Augmentation(eqx.Module):
    """For a rule of your own, subclass this and define `extra_rows`. Each extra row counts once."""

    divergence: ClassVar[Divergence] = EL()

    @abc.abstractmethod
    def extra_rows(self, g: Float[Array, "n q"], counts: Float[Array, " n"]) -> Float[Array, "*k q"]:
        """Weigh the rows by `counts`, which are always given, because some rows may be padding."""


def _check_positive(value: float, name: str) -> None:
    if not 0 < value < float("inf"):
        raise ValueError(f"{name} must be a positive number, not {value}")


class Adjusted(Augmentation):
    """Adjusted EL (Chen, Variyath and Abraham 2008) adds the row -a ḡ. By default a = max(1, log(n) / 2)."""

    a: float | None = eqx.field(static=True, default=None, converter=lambda a: a if a is None else float(a))

    def __check_init__(self) -> None:
        if self.a is not None:
            _check_positive(self.a, "a")

    def extra_rows(self, g: Float[Array, "n q"], counts: Float[Array, " n"]) -> Float[Array, " q"]:
        size = counts.sum()
        return -(self.a or jnp.maximum(1, jnp.log(size) / 2)) * product(counts, g) / size


class Balanced(Augmentation):
    """Balanced EL (Emerson and Owen 2009) adds -u and 2ḡ + u, where u is `s` standard deviations along ḡ."""

    s: float = eqx.field(static=True, default=1.9, converter=float)

    def __check_init__(self) -> None:
        _check_positive(self.s, "s")

    def extra_rows(self, g: Float[Array, "n q"], counts: Float[Array, " n"]) -> Float[Array, "2 q"]:
        size = counts.sum()
        mean = product(counts, g) / size
        squared_distance = (size - 1) * Gram.of((g - mean).T, counts).norm(mean)
        reach = self.s * mean / jnp.sqrt(jnp.where(squared_distance > 0, squared_distance, 1))
        return jnp.stack([-reach, 2 * mean + reach])
