"""Posteriors of data that cannot inform every parameter, by the rule of `fit`.

Where some observations do not vary, the likelihood is 0 off a plane through the estimate. The posterior is
drawn on that plane, and the parameters that rest on those observations are left out of it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree

from jaxel.bayes.posterior import Posterior
from jaxel.bayes.prior import Prior
from jaxel.bayes.start import Start
from jaxel.dual.basis import orthogonalise, rank_tolerance
from jaxel.inference.fit import fit
from jaxel.inference.influence import generic_vector
from jaxel.inference.untestable import is_heaped
from jaxel.models.catalogue.quantile_regression import QuantileMoments
from jaxel.models.likelihood import Likelihood
from jaxel.models.model import Model, as_vector
from jaxel.models.parameters import unflatten
from jaxel.runtime.arrays import is_on_host, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.execute import run_one
from jaxel.runtime.functions import Function
from jaxel.runtime.precision import AnyArray
from jaxel.runtime.status import Status, declining, first_verdict


class Declined(ValueError):
    """Raised at the start of sampling, which may go on without the parameters that `status` rules out."""

    def __init__(self, names: tuple[str, ...], status: int) -> None:
        super().__init__(declining(names, status))
        self.status = status


def check_informative(start: Start) -> Any:
    """A status under a trace, and otherwise an error, if the posterior would be confined to a plane or
    would rest on a heap of ties."""
    model, estimate = start.target.model, start.estimate
    solved = estimate.identified.all() & xp.isfinite(estimate.sensitivity).all()
    findings = [(solved & (estimate.varies.sum() < len(model.names)), Status.NO_VARIATION)]
    if isinstance(model.moments.rest, QuantileMoments):
        findings.append((compiled(is_heaped)(model, estimate.params, estimate.scale), Status.TIED))
    status = first_verdict(findings, Status.CONVERGED)
    if is_on_host() and status != Status.CONVERGED:
        raise Declined(model.names, int(status))
    return status


class _Plane(eqx.Module):
    """θ as a linear function of its `free` entries."""

    centre: Float[AnyArray, " p"]
    slopes: Float[AnyArray, "p free"]
    free: Int[AnyArray, " free"]

    def __call__(self, entries: Float[AnyArray, "... free"]) -> Float[AnyArray, "... p"]:
        return self.centre + (entries - jnp.asarray(self.centre)[self.free]) @ self.slopes.T


class _MomentsOnPlane(eqx.Module):
    moments: Function
    like: PyTree
    plane: _Plane
    varying: Int[AnyArray, " rank"]

    def __call__(self, entries: Float[AnyArray, " free"], row: PyTree) -> Float[AnyArray, " rank"]:
        return as_vector(self.moments(unflatten(jnp.asarray(self.plane(entries)), self.like), row))[
            self.varying
        ]


class _PriorOfFree(eqx.Module):
    """The other entries are held fixed, lest their prior inform the free ones through the plane."""

    prior: Prior
    like: PyTree
    held: Float[AnyArray, " p"]
    free: Int[AnyArray, " free"]

    def __call__(self, entries: Float[AnyArray, " free"]) -> Float[AnyArray, ""]:
        return self.prior.log_density(jnp.asarray(self.held).at[self.free].set(entries), self.like)


def _inside(values: AnyArray, bounds: np.ndarray) -> np.ndarray:
    margin = np.minimum(bounds[1] - bounds[0], 2) / 2
    moved = np.clip(values, bounds[0] + margin, bounds[1] - margin)
    return np.where((values > bounds[0]) & (values < bounds[1]), values, moved)


def _without_fitted_rows(model: Model, errors: Float[np.ndarray, " p"]) -> Model:
    """Gives weight 0 to rows that the plane fits exactly, lest their rounding error extend the hull."""
    if model.sampling.clustered:
        return model
    moves = np.outer([0, 1], errors * generic_vector(len(errors), errors.dtype))
    sizes = abs(np.hstack([run_one(Model.rows, (model, model.init + move)).g for move in moves]))
    if (moving := (sizes > rank_tolerance(float) ** 0.5 * sizes.mean(0)).any(1)).all():
        return model
    given = model.sampling.sampling_weights
    weights = moving * (1.0 if given is None else given)
    return model.replace(sampling=dataclasses.replace(model.sampling, sampling_weights=weights))


def on_plane(likelihood: Likelihood, prior: Prior, draw: Callable[[Model, Prior], Posterior]) -> Posterior:
    """The posterior of the parameters that can be tested. The others have NaN, and a note."""
    model, found = likelihood.equations, fit(likelihood)
    estimate, declined = found._fitted.objective.estimate, np.isnan(np.asarray(found.std_errors))
    if declined.all() or not likelihood.has_rows:
        raise ValueError(declining(np.array(model.names)[declined].tolist(), Status.NO_VARIATION))

    order = np.argsort(declined, stable=True)
    independent = orthogonalise(
        estimate.scale[order], jnp.ones(len(order), bool), rank_tolerance(float) ** 0.5
    )
    free, units = np.sort(order[np.asarray(independent.kept)]), np.linalg.norm(estimate.scale, axis=1)
    slopes = estimate.scale @ np.linalg.pinv(estimate.scale[free] / units[free, None]) / units[free]
    plane, bounds = _Plane(estimate.params, slopes, free), np.asarray(prior.narrowed(model.parameters.bounds))
    observed = model.sampling
    reduced = Model(
        _MomentsOnPlane(model.moments, model.init, plane, np.flatnonzero(estimate.varies)),
        model.data,
        estimate.params[free],
        [model.names[j] for j in free],
        bounds.T[free],
        counts=observed.counts,
        sampling_weights=observed.sampling_weights,
        cluster=observed.cluster,
        smooth=model.traits.smooth,
    )
    reduced = _without_fitted_rows(reduced, units[free])
    if prior.terms or prior.function:
        held = _inside(estimate.params, bounds)
        prior = Prior(function=Function.of(_PriorOfFree(prior, model.init, held, free)))
    posterior = draw(reduced, prior)

    def widened(diagnostic: AnyArray, worst: Callable) -> np.ndarray:
        values = np.full(len(order), worst(diagnostic))
        values[free] = diagnostic
        return np.where(declined, np.nan, values)

    return dataclasses.replace(
        posterior,
        names=model.names,
        draws=np.where(declined, np.nan, np.asarray(plane(posterior.draws))),
        ess=widened(posterior.ess, np.min),
        rhat=widened(posterior.rhat, np.max),
        notes=found.notes,
        _trace=None,
    )
