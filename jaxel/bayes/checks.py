"""Saying why there is no posterior, or why its draws cannot be trusted. A traced call gets a status."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Bool

from jaxel.bayes.declining import check_informative
from jaxel.bayes.posterior import MixingWarning, Posterior
from jaxel.bayes.start import Start
from jaxel.bayes.tails import levels_off
from jaxel.runtime.arrays import is_on_host, xp
from jaxel.runtime.checks import check_finite
from jaxel.runtime.status import LARGEST_PARETO_K, LARGEST_RHAT, NumericalError, Status

_FEWEST_MOVES = 0.02  # As a share of a chain's transitions.
_SMALLEST_ESS = 100
_MOST_FAILURES = 0.01


def _place(start: Start) -> str:
    pairs = zip(start.target.model.names, start.estimate.params.tolist(), strict=True)
    return ", ".join(f"{name} = {value:.6g}" for name, value in pairs)


def _unless(status: Any, fault: Bool[Array, ""], verdict: Status, cause: Callable[[], str]) -> Any:
    """`status`, unless there is this fault. That is an error on the host, and under a trace its verdict."""
    if is_on_host() and fault:
        raise ValueError(cause())
    return xp.where((status == Status.CONVERGED) & fault, xp.int32(verdict), xp.int32(status))


def check_moments(start: Start) -> Any:
    """Whether a posterior exists, as far as the bounds and the moments at the estimate show."""
    model, estimate, box = start.target.model, start.estimate, start.target.box
    empty, has_slopes = box.lower >= box.upper, xp.isfinite(estimate.sensitivity).all()

    def no_room() -> str:
        return f"the prior of {model.names[empty.argmax()]!r} excludes everything within its bounds"

    def no_spread() -> str:
        where = _place(start)
        check_finite(model.rows(estimate.params).g, f"at {where}, the moment function")
        if has_slopes:
            return f"every moment is zero at {where}: the data do not vary, so the posterior is that point"
        return f"the moment function has no finite derivative at {where}; give another init"

    def unidentified() -> str:
        return (
            "the moments do not identify every parameter, so the posterior is improper: add moments, remove "
            "a parameter or give a proper prior"
        )

    status = _unless(Status.CONVERGED, empty.any(), Status.NO_START, no_room)
    status = _unless(status, ~has_slopes | ~estimate.varies.any(), Status.NON_FINITE, no_spread)
    status = xp.where(status == Status.CONVERGED, check_informative(start), status)
    return _unless(status, ~start.identified, Status.IMPROPER, unidentified)


def check_tails(start: Start, status: Any, few: bool = False) -> Any:
    """`few` is as for `batch.log_densities`."""
    level = levels_off(start.target, few)

    def cause() -> str:
        names = ", ".join(map(repr, itertools.compress(start.target.model.names, level)))
        return (
            f"the posterior is improper: far out in {names} the likelihood levels off, as it does for "
            "instrumental variables and adjusted EL, and the prior does not fall. Give a proper prior"
        )

    return _unless(status, level.any(), Status.IMPROPER, cause)


def check_feasible(start: Start, log_densities: Any, status: Any) -> Any:
    """Given the values at the points that were tried."""

    def cause() -> str:
        if start.target.likelihood.root(start.estimate.params, start.target.method).log_ratio > -np.inf:
            return (
                "the prior excludes the data's convex hull, or no point tried fell within both: the "
                f"likelihood is positive around {_place(start)}. Widen the prior's support, or try the "
                "default sampler"
            )
        return f"found no feasible start near {_place(start)}: {Status.NO_START.message}"

    return _unless(status, ~(log_densities > -np.inf).any(), Status.NO_START, cause)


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
