"""Inverting tests: intervals, sets that may be in pieces, and the boundaries of regions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxel.inference.calibration import joint_alpha
from jaxel.inference.fitted import Calibration, Fitted
from jaxel.inference.hypothesis import Contrasts
from jaxel.inference.judges import Judge, contrast_loadings, judge_for
from jaxel.inference.objective import Objective
from jaxel.inference.profile import Answer
from jaxel.inference.testing import combined
from jaxel.runtime.checks import check_level
from jaxel.runtime.functions import Function
from jaxel.runtime.precision import AnyArray, is_traced, numpy_for
from jaxel.runtime.status import Status

_MOST_POINTS = 10**5


class Intervals(NamedTuple):
    ends: Float[AnyArray, "*batch k 2"]
    in_pieces: Bool[AnyArray, "*batch k"]
    status: Int[AnyArray, "*batch k 2"]


@dataclasses.dataclass(frozen=True)
class _Entry:
    index: int

    def __call__(self, function: Function, flat: Float[Array, " p"]) -> Float[Array, " 1"]:
        return function(flat)[self.index, None]


def each_entry(contrasts: Contrasts) -> list[Contrasts]:
    lhs, function, _ = contrasts
    if function is None or len(lhs) == 1:
        return [Contrasts(row[None], function) for row in lhs]
    return [
        Contrasts(lhs[:1], Function.of(jax.tree_util.Partial(_Entry(i), function))) for i in range(len(lhs))
    ]


def _check_spread(fitted: Fitted, calibration: Calibration) -> None:
    varies = fitted.objective.estimate.varies
    if fitted.calibration_name(calibration) == "auto":  # It declines each parameter with its own reason.
        return
    if varies.ndim == 1 and not is_traced(varies) and not varies.any():
        raise ValueError("the data do not vary: every moment is 0 at the estimate, so no interval exists")


def _both_ways(fitted: Fitted, contrasts: Contrasts, critical: Any, scan: bool = False) -> Answer:
    """For each row of a matrix, or for a function with one value: downwards, then upwards."""
    lhs = contrasts.lhs[:, None].repeat(2, 0)
    critical = critical if critical.shape[-1] == 1 else critical.repeat(2, -1)
    return fitted.ask(lhs, contrasts, np.array([[-1.0], [1.0]] * len(contrasts.lhs)), critical, scan=scan)


@jax.jit
def _simultaneous_alpha(objective: Objective, lhs: Array, function: Function | None, alpha: Array) -> Array:
    return joint_alpha(contrast_loadings(objective, lhs, function)[1], alpha, jax.random.key(0))


def _judged_intervals(
    fitted: Fitted, contrasts: Contrasts, alpha: Any, calibration: Calibration
) -> Intervals:
    judge = judge_for(fitted, calibration, contrasts, jointly=False)
    answer = _both_ways(fitted, contrasts, judge.critical(alpha))
    ends, status, returns = (
        field.reshape(*fitted.batch, -1, 2) for field in (answer.end, answer.status, answer.crossings[..., 1])
    )
    in_pieces = ~numpy_for(returns).isnan(returns).all(-1) & (judge.status == Status.CONVERGED)
    return Intervals(judge.amended(ends, alpha), in_pieces, combined(judge.status[..., None], status))


def intervals(
    fitted: Fitted, contrasts: Contrasts, level: float, calibration: Calibration, simultaneous: bool = False
) -> Intervals:
    check_level(level)
    _check_spread(fitted, calibration)
    if contrasts.function is None and not contrasts.lhs.any(1).all():
        raise ValueError("a contrast involves no parameter")
    alpha: Any = 1 - level
    if simultaneous and len(contrasts.lhs) > 1:
        alpha = fitted.run(_simultaneous_alpha, *contrasts[:2], numpy_for(alpha).asarray(alpha))[..., None]
    # A matrix goes in one call, unless each row has its own critical value.
    together = contrasts.function is None and fitted.calibration_name(calibration) != "bootstrap"
    parts = [contrasts] if together else each_entry(contrasts)
    found = [_judged_intervals(fitted, part, alpha, calibration) for part in parts]
    if len(found) == 1:
        return found[0]
    return jax.tree.map(lambda *fields: numpy_for(fields).concatenate(fields, len(fitted.batch)), *found)


def pieces(
    fitted: Fitted, contrasts: Contrasts, level: float, calibration: Calibration, robust: bool
) -> list[tuple[float, float]]:
    check_level(level)
    estimate = fitted.objective.estimate
    if fitted.batch or is_traced(estimate, contrasts.function):
        raise ValueError("a set has no fixed shape, so it cannot be traced or batched; confint encloses it")
    if len(contrasts.lhs) != 1:
        raise ValueError(
            f"a confidence set is for one parameter or function, not {len(contrasts.lhs)}; name one"
        )
    _check_spread(fitted, calibration)
    if robust and fitted.calibration_name(calibration) not in ("auto", "chi2", "f"):
        raise ValueError("under weak instruments only the 'auto', 'chi2' and 'f' calibrations hold")
    judge = judge_for(fitted, calibration, contrasts, jointly=False)
    fitted.check_testable(judge.status, contrasts)
    if extra_df := max(int(fitted.rank) - fitted.num_params, 0) if robust else 0:
        judge = Judge(fitted.reference(calibration, contrasts))
    critical = judge.critical(1 - level, 1 + extra_df) - robust * estimate.minimum
    if critical <= 0:
        return []
    answer = _both_ways(fitted, contrasts, critical, scan=True)
    fitted.check(answer.status, lambda _: "the confidence set was not found")
    below, above = ([x for x in side if not np.isnan(x)] for side in answer.crossings.tolist())
    # An even number of crossings ends inside the set.
    ends = [-np.inf] * (1 - len(below) % 2) + below[::-1] + above + [np.inf] * (1 - len(above) % 2)
    return judge.amended_set(list(zip(ends[::2], ends[1::2], strict=True)), 1 - level)


def wald_rays(
    fitted: Fitted, contrasts: Contrasts, points: int
) -> tuple[Float[AnyArray, " 2"], Float[AnyArray, "points 2"]]:
    """The estimate of two quantities, and steps of one standard error that are evenly spaced round it."""
    if fitted.batch:
        raise ValueError("a region is for one fit, not a batch")
    if not isinstance(points, int | np.integer) or not 3 <= points <= _MOST_POINTS:
        raise ValueError(f"points must be a whole number from 3 to {_MOST_POINTS}, not {points!r}")
    centre, (first, second) = fitted.run(contrast_loadings, *contrasts[:2])
    with np.errstate(all="ignore"):
        length = (first @ first) ** 0.5
        along = first @ second / length
        across = ((second - along * first / length) ** 2).sum() ** 0.5
    if not is_traced(across) and not across > 1e-7 * abs(along):
        raise ValueError("the two quantities do not vary separately, so their region has no area")
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
    rays = numpy_for(length).stack(
        [length * np.cos(angles), along * np.cos(angles) + across * np.sin(angles)], 1
    )
    return centre, rays


def boundary(
    fitted: Fitted, contrasts: Contrasts, level: float, calibration: Calibration, points: int
) -> Float[AnyArray, "points 2"]:
    """Along rays from the estimate that are evenly spaced round Wald's ellipse."""
    check_level(level)
    judge = judge_for(fitted, calibration, contrasts, jointly=True)
    fitted.check_testable(judge.status, contrasts)
    if fitted.objective.model.traits.heaped and fitted.calibration_name(calibration) == "auto":
        raise ValueError("tied quantiles have no region; use confint(simultaneous=True), or test a pair")
    _, rays = wald_rays(fitted, contrasts, points)
    critical = judge.critical(1 - level, 2, rays)
    answer = fitted.ask(
        np.broadcast_to(contrasts.lhs, (points, *contrasts.lhs.shape)), contrasts, rays, critical
    )
    fitted.check(answer.status, lambda _: "the region's boundary was not found")
    return judge.amended_region(answer.end, rays, 1 - level)
