"""The check of Monahan and Boos (1992): a valid posterior's cdf at the true θ is uniform."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxel.bayes.grid import quadrature
from jaxel.bayes.prior import as_prior
from jaxel.bayes.sample import sample
from jaxel.dual.methods import Method
from jaxel.models.jumps import may_jump
from jaxel.models.likelihood import Likelihood
from jaxel.runtime import precision
from jaxel.runtime.checks import check_level
from jaxel.runtime.execute import Each, run_many

_AT_ONCE = 32


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Validity:
    """`values` has each replication's posterior cdf at the truth, for each parameter; NaN if it failed."""

    values: Float[np.ndarray, "replications p"]
    names: tuple[str, ...]

    @property
    def failures(self) -> int:
        return int(np.isnan(self.values).any(1).sum())

    def coverage(self, level: float = 0.95) -> Float[np.ndarray, " p"]:
        """Of the central credible intervals, over the replications that did not fail."""
        check_level(level)
        return (abs(self.values - 0.5) < level / 2).sum(0) / (~np.isnan(self.values)).sum(0)

    def __repr__(self) -> str:
        shares = ", ".join(
            f"{name} {share:.3f}" for name, share in zip(self.names, self.coverage(), strict=True)
        )
        return (
            f"Validity({len(self.values)} replications, {self.failures} failed; 95% intervals cover {shares})"
        )


def check_validity(
    simulate: Callable[[PRNGKeyArray, Any], Any],
    build: Callable[[Any], Likelihood],
    prior: Any,
    replications: int = 1000,
    method: str | Method = "el",
    key: int | PRNGKeyArray = 0,
    **options: Any,
) -> Validity:
    """Draws θ from the prior and data given θ, many times, and finds where θ falls in its posterior.

    The replications run as one float64 batch. Validity is only asymptotic, so judge the coverage with a
    tolerance: enough replications would make any test of uniformity reject.

    Args:
        simulate: `simulate(key, theta)` gives one data set, with `jax.random`. θ has the shape of a draw.
        build: Makes the model from a data set.
        prior: A proper NumPyro distribution for the whole of θ.
        replications: How many data sets to draw.
        method: As for `jaxel.sample`.
        key: A JAX key or an integer seed.
        **options: For `jaxel.sample`. Without them, one continuous parameter is integrated by quadrature.
    """
    if not hasattr(prior, "sample"):
        raise ValueError("prior must be a proper NumPyro distribution, since the truth is drawn from it")
    if not isinstance(replications, int | np.integer) or not 1 <= replications <= 10**7:
        raise ValueError(f"replications must be a whole number from 1 to 10,000,000, not {replications!r}")
    names: list[str] = []

    def replicate(key_data: Array) -> Float[Array, " p"]:
        truth_key, data_key, sample_key = jax.random.split(precision.as_key(key_data), 3)
        truth = precision.cast(prior, np.float64).sample(truth_key).astype(float)
        model = build(simulate(data_key, truth))
        names[:] = model.names
        if truth.size != len(names) or not as_prior(prior, model).can_draw(len(names)):
            raise ValueError(
                f"a draw from the prior must have an entry for each of {', '.join(names)}; use prior.expand"
            )
        if len(names) == 1 and not options and not may_jump(model.equations):
            return jnp.asarray(quadrature(model, prior, method).cdf(truth.ravel()))
        draws = sample(model, prior, method, key=sample_key, **options).draws
        return jnp.where(jnp.isnan(draws), jnp.nan, draws <= truth.ravel()).mean((0, 1))

    with precision.float64_scope():
        keys = np.asarray(jax.random.key_data(jax.random.split(precision.as_key(key), replications)))
    return Validity(run_many(replicate, (Each(keys),), most=_AT_ONCE), tuple(names))
