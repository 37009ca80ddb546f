"""Curves to set beside an interval or region: the profile statistic, and the ellipse of normal theory."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxel.inference.calibration import Fisher
from jaxel.inference.fitted import Calibration, Fitted
from jaxel.inference.hypothesis import Contrasts
from jaxel.inference.intervals import intervals, pieces, wald_rays
from jaxel.inference.judges import contrast_loadings, judge_for
from jaxel.runtime.checks import check_level
from jaxel.runtime.data import as_vector
from jaxel.runtime.precision import AnyArray, is_traced

_POINTS = 60
_POINTS_FOR_STEPS = 400
_BEYOND_THE_ENDS = 0.45  # As a share of each end's distance from the estimate.
_UNBOUNDED_REACH = 12  # In standard errors.


class Profile(NamedTuple):
    """The profile likelihood of one quantity.

    Attributes:
        values: Of the quantity.
        statistic: Of the test of each value. It is inf where infeasible, and NaN where the search failed.
        estimate: Where the statistic is 0.
        critical: The largest statistic that is accepted.
        pieces: The accepted values, as a list of `(lower, upper)`.
        is_step: Whether the statistic is a step function.
    """

    values: Float[np.ndarray, " m"]
    statistic: Float[np.ndarray, " m"]
    estimate: float
    critical: float
    pieces: list[tuple[float, float]]
    is_step: bool


def _grid(estimate: float, error: float, accepted: list[tuple[float, float]], count: int) -> np.ndarray:
    ends = np.ravel(accepted)
    marks = np.append(ends[np.isfinite(ends)], estimate)
    unbounded = max(_UNBOUNDED_REACH * error, np.ptp(marks))
    lower, upper = (
        mark + side * (unbounded if np.isinf(end) else _BEYOND_THE_ENDS * max(abs(mark - estimate), error))
        for mark, end, side in [(marks.min(), ends[0], -1), (marks.max(), ends[-1], 1)]
    )
    # A wide set would leave too few points near the estimate, where the curve bends most.
    near = np.clip(estimate + error * np.linspace(-5, 5, count // 2), lower, upper)
    is_wide = upper - lower > _UNBOUNDED_REACH * error
    return np.unique(np.concatenate([np.linspace(lower, upper, count), marks, near if is_wide else []]))


def profile(
    fitted: Fitted, contrasts: Contrasts, values: Any, level: float, calibration: Calibration
) -> Profile:
    if fitted.batch or is_traced(fitted, contrasts.function, values):
        raise ValueError("a profile cannot be traced or batched; test gives the statistic at one value")
    if len(contrasts.lhs) != 1:
        raise ValueError(f"a profile is of one parameter or function, not {len(contrasts.lhs)}; name one")
    ends, in_pieces, status = intervals(fitted, contrasts, level, calibration)
    fitted.check_testable(status, contrasts)
    fitted.check(status, lambda _: "the interval was not found")
    accepted = (
        pieces(fitted, contrasts, level, calibration, robust=False)
        if in_pieces.any()
        else [(float(ends[0, 0]), float(ends[0, 1]))]
    )
    (estimate,), loadings = fitted.run(contrast_loadings, *contrasts[:2])
    is_step = not fitted.objective.model.traits.smooth
    if values is None:
        count = _POINTS_FOR_STEPS if is_step and fitted.num_params == 1 else _POINTS
        values = _grid(estimate, float(np.linalg.norm(loadings)), accepted, count)
    values = np.asarray(as_vector(values, "values"), float)
    lhs = np.broadcast_to(contrasts.lhs, (len(values), *contrasts.lhs.shape))
    statistic = fitted.ask(lhs, contrasts, values[:, None], np.inf, is_test=True).statistic
    (critical,) = judge_for(fitted, calibration, contrasts, jointly=False).critical(1 - level)
    return Profile(values, np.asarray(statistic), float(estimate), float(critical), accepted, is_step)


def ellipse(fitted: Fitted, contrasts: Contrasts, level: float, points: int) -> Float[AnyArray, "points 2"]:
    check_level(level)
    centre, rays = wald_rays(fitted, contrasts, points)
    # The sandwich divides by n, and Hotelling's covariance by n - 1.
    size = fitted.size
    critical = Fisher(size, 2).critical(1 - level, 2) * size / (size - 1)
    return centre + rays * critical**0.5
