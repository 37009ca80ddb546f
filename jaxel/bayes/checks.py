"""Saying why there is no posterior, or why its draws cannot be trusted. A traced call gets a status."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxel.bayes.declining import check_informative
from jaxel.bayes.posterior import MixingWarning, Posterior
from jaxel.bayes.start import Start
from jaxel.bayes.tails import levels_off
from jaxel.runtime.checks import check_finite
from jaxel.runtime.precision import is_traced
from jaxel.runtime.status import LARGEST_PARETO_K, LARGEST_RHAT, NumericalError, Status, first_verdict

_FEWEST_MOVES = 0.02  # As a share of a chain's transitions.
_SMALLEST_ESS = 100
_MOST_FAILURES = 0.01


def _place(start: Start) -> str:
    pairs = zip(start.target.model.names, start.estimate.params.tolist(), strict=True)
    return ", ".join(f"{name} = {value:.6g}" for name, value in pairs)


def _explain_moments(start: Start) -> None:
    model, where = start.target.model, _place(start)
    estimate, box = jax.device_get((start.estimate, start.target.box))
    if (empty := box.lower >= box.upper).any():
        raise ValueError(
            f"the prior of {model.names[empty.argmax()]!r} excludes everything within its bounds"
        )
    if not np.isfinite(estimate.sensitivity).all() or not estimate.varies.any():
        check_finite(model.rows(start.estimate.params).g, f"at {where}, the moment function")
        if not np.isfinite(estimate.sensitivity).all():
            raise ValueError(f"the moment function has no finite derivative at {where}; give another init")
        raise ValueError(
            f"every moment is zero at {where}: the data do not vary, so the posterior is that point"
        )
    check_informative(start)
    if not start.identified:
        raise ValueError(
            "the moments do not identify every parameter, so the posterior is improper: add moments, remove "
            "a parameter or give a proper prior"
        )


def check_start(start: Start) -> Any:
    """Whether a posterior exists, as far as the moments and its tails show."""
    traced = is_traced(start)
    if not traced:
        _explain_moments(start)
    level = levels_off(start.target)
    if traced:
        faults = [
            (~start.estimate.varies.any(), Status.NON_FINITE),
            ((informative := check_informative(start)) != Status.CONVERGED, informative),
            (~start.identified | level.any(), Status.IMPROPER),
        ]
        return first_verdict(faults, Status.CONVERGED)
    if level.any():
        names = ", ".join(
            repr(name) for name, flat in zip(start.target.model.names, level, strict=True) if flat
        )
        raise ValueError(
            f"the posterior is improper: far out in {names} the likelihood levels off, as it does for "
            "instrumental variables and adjusted EL, and the prior does not fall. Give a proper prior"
        )
    return Status.CONVERGED


def check_feasible(start: Start, log_densities: Any, status: Any) -> Any:
    """Given the values at the points that were tried."""
    found = (log_densities > -np.inf).any()
    if is_traced(found):
        return first_verdict(
            [(status != Status.CONVERGED, status), (~found, Status.NO_START)], Status.CONVERGED
        )
    if found:
        return status
    if start.target.model.root(start.estimate.params, start.target.method).log_ratio > -np.inf:
        raise ValueError(
            "the prior excludes the data's convex hull, or no point tried fell within both: the likelihood "
            f"is positive around {_place(start)}. Widen the prior's support, or try the default sampler"
        )
    raise ValueError(f"found no feasible start near {_place(start)}: {Status.NO_START.message}")


def check_mixing(posterior: Posterior) -> None:
    ess, complaints = np.nanmin(posterior.ess), []
    if posterior.pareto_k is not None:
        if ess < _SMALLEST_ESS or posterior.pareto_k > LARGEST_PARETO_K:
            advice = (
                "Try sampler='amis', which adapts"
                if posterior.sampler == "prior"
                else "Raise draws, or try the default sampler"
            )
            complaints.append(
                f"few points carry the weight: ESS {ess:.0f}, Pareto k {posterior.pareto_k:.2f}. {advice}"
            )
    else:
        moves = (np.diff(posterior.draws, axis=1) != 0).mean(1).min(1)
        if moves.min() <= _FEWEST_MOVES:
            raise NumericalError(
                f"chain {moves.argmin()} did not move: it changed in {moves.min():.1%} of its transitions. "
                "The posterior may be a single point or improper; check the moments and the prior"
            )
        if not (np.nanmax(posterior.rhat) <= LARGEST_RHAT and ess >= _SMALLEST_ESS):
            other = "nuts" if posterior.sampler == "hmc" else "amis"
            complaints.append(
                f"the chains have not mixed: R-hat {np.nanmax(posterior.rhat):.3f}, ESS {ess:.0f}. "
                f"Raise draws and warmup, or try sampler={other!r}; if neither helps, narrow the prior"
            )
    if posterior.solver_failures > _MOST_FAILURES * posterior.draws[..., 0].size:
        complaints.append(
            f"{posterior.solver_failures} proposals were rejected because the moments were not finite or the "
            "solver failed. Give bounds that keep θ within the moments' domain"
        )
    for complaint in complaints:
        warnings.warn(complaint, MixingWarning, stacklevel=4)
