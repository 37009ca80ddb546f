"""Comparing models by their marginal likelihoods. They must share their data and every moment."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxel.bayes.posterior import Posterior
from jaxel.models.catalogue.instruments import InstrumentMoments
from jaxel.models.catalogue.quantile_regression import QuantileMoments
from jaxel.models.catalogue.regression import ResidualMoments
from jaxel.models.estimate import inverse_root
from jaxel.models.likelihood import Likelihood, check_is_likelihood
from jaxel.models.model import Model, _Joined, as_vector
from jaxel.models.parameters import Parameters
from jaxel.models.traits import Traits
from jaxel.runtime import precision
from jaxel.runtime.arrays import product
from jaxel.runtime.functions import Function
from jaxel.runtime.precision import AnyArray

if TYPE_CHECKING:
    import pandas as pd

_SAME = 1e-8  # As a share of a moment's size.


class _Slackened(eqx.Module):
    moments: Function
    directions: Float[AnyArray, "slacks q"]

    def __call__(self, theta: tuple[PyTree, Array], row: PyTree) -> Array:
        own, slack = theta
        return as_vector(self.moments(own, row)).astype(slack.dtype) - product(
            slack, self.directions.astype(slack.dtype)
        )


@jax.jit
def _recombination(stated: Float[Array, "n k"], used: Float[Array, "n k"]) -> Float[Array, "k k"]:
    """The matrix A for which `used = stated @ A`."""
    root = inverse_root(stated)[0]
    return product(root, product(product(stated, root).T, used))


def _unit_shifts(moments: Any, data: PyTree, q: int) -> Float[AnyArray, "q q"]:
    """Row k is how the model's moments move if the k-th moment, as the user stated it, moves by 1.

    They differ if a regression has centred or recombined its instruments, to keep them well conditioned.
    """
    if isinstance(moments, _Slackened):
        return _unit_shifts(moments.moments.rest, data, q)
    if isinstance(moments, _Joined):
        return _unit_shifts(moments.own.rest, data[0] if moments.paired else data, q)
    if not (isinstance(moments, ResidualMoments | QuantileMoments) and "z" in data):
        return np.eye(q)
    stated = data.get("stated_z", data["z" if isinstance(moments, InstrumentMoments) else "x"])
    block = precision.call(_recombination, stated, data["z"])
    numpy, levels = precision.numpy_for(block), len(getattr(moments, "levels", [None]))
    changes = numpy.kron(np.eye(levels), block - np.eye(len(block)))
    return np.eye(q) + numpy.pad(changes, (0, q - len(changes)))


def with_slack(model: Likelihood, doubted: int | Sequence[int]) -> Model:
    """The model in which each doubted moment has a free mean, `slack[k]` (Chib, Shin and Simoni 2018).

    To ask whether a moment holds, compare the model with and without its slack. Deleting the moment instead
    would make the marginal likelihoods incomparable. The new θ is the pair of the old and the slacks.

    Args:
        model: It needs more moments than parameters.
        doubted: The moments' positions, counting from 0.
    """
    check_is_likelihood(model)
    model.require_rows("a slack parameter")
    model = model.equations
    g = precision.call(lambda model: model.rows(model.parameters.start).g, model)
    q, p, places = g.shape[1], len(model.names), np.ravel(doubted)
    if (
        places.dtype.kind != "i"
        or not ((places >= -q) & (places < q)).all()
        or len(set(places % q)) < len(places)
    ):
        raise ValueError(
            f"doubted must be different positions among the {q} moments, counting from 0, not {doubted!r}"
        )
    if len(places) > q - p:
        raise ValueError(
            f"{q} moments and {p} parameters allow at most {max(q - p, 0)} slacks, not {len(places)}"
        )
    chosen = tuple((places % q).tolist())
    slacks = Parameters.read(precision.numpy_for(g).zeros(len(places)), [f"slack[{k}]" for k in chosen], None)
    directions = _unit_shifts(model.moments.rest, model.data, q)[np.array(chosen)]
    return model.replace(
        moments=Function.of(_Slackened(model.moments, directions)),
        parameters=model.parameters.followed_by(slacks),
        traits=Traits(model.traits.smooth),
    )


@jax.jit
def _centred_rows(model: Model, flat: Array) -> tuple[Array, Array]:
    """Less their means, which is all that a slack can change."""
    problem = model.rows(flat)
    return (problem.g - problem.total / problem.size) * jnp.sign(problem.row_counts)[
        :, None
    ], problem.row_counts


def _check_comparable(first: tuple[str, Posterior], second: tuple[str, Posterior]) -> None:
    """Where the parameters they share are equal and the rest are 0, two models must have the same moments."""
    pair, posteriors = f"{first[0]!r} and {second[0]!r}", (first[1], second[1])
    targets = [posterior._trace.target for posterior in posteriors]  # type: ignore[union-attr]
    if targets[0].method != targets[1].method:
        raise ValueError(f"{pair} use different methods, so their likelihoods are not on one scale")
    shared = {
        name: value
        for name, value in zip(first[1].names, first[1].mean, strict=True)
        if name in second[1].names
    }
    (g, counts), (other, other_counts) = (
        precision.call(
            _centred_rows,
            target.model,
            np.array(
                [0 if name.startswith("slack[") else shared.get(name, 0) for name in target.model.names],
                float,
            ),
        )
        for target in targets
    )
    if not np.array_equal(counts, other_counts):
        raise ValueError(f"{pair} differ in their data: they have different rows or counts")
    if g.shape != other.shape:
        raise ValueError(
            f"{pair} differ in their moment vector: one has {g.shape[1]} moments and the other "
            f"{other.shape[1]}. Keep every moment in both, and free the doubted ones with with_slack"
        )
    if not (abs(g - other) <= _SAME * abs(g).max(0)).all():
        raise ValueError(
            f"{pair} differ in their data or moment vector. Models may differ only in which slacks and "
            "parameters are fixed at 0, and must name the others alike"
        )


def compare(*posteriors: Any, **named: Posterior) -> "pd.DataFrame":
    """Each model's `log_marginal_likelihood`, its `mcse`, its `log_bayes_factor` against the best, and its
    posterior `probability` if all were equally likely before.

    Give the posteriors one by one, by keyword, or as a list or dict. Their order is kept.
    """
    import pandas as pd
    from scipy import special

    given = (
        posteriors[0]
        if len(posteriors) == 1 and isinstance(posteriors[0], Mapping | Sequence)
        else posteriors
    )
    labelled: dict[Any, Any] = dict(given if isinstance(given, Mapping) else enumerate(given)) | named
    if len(labelled) < 2 or not all(getattr(posterior, "_trace", None) for posterior in labelled.values()):
        raise ValueError("compare needs two or more results of jaxel.sample")
    for first, second in itertools.combinations(labelled.items(), 2):
        _check_comparable(first, second)
    logs = np.array([posterior.log_marginal_likelihood for posterior in labelled.values()])
    columns = {
        "log_marginal_likelihood": logs,
        "mcse": [posterior.log_marginal_likelihood_mcse for posterior in labelled.values()],
        "log_bayes_factor": logs - logs.max(),
        "probability": special.softmax(logs),
    }
    return pd.DataFrame(columns, pd.Index(list(labelled), name="model"))
