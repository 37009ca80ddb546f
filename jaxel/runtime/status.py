"""The verdict that travels with every number."""

import enum
from collections.abc import Sequence
from typing import Any


class Status(enum.IntEnum):
    """How a computation ended. Results hold these as integers, so that they survive `vmap`.

    `CONVERGED` and `INFEASIBLE` are answers. With `NO_VARIATION` and `TIED` there is an estimate, but the
    data cannot test it. The rest are failures, and their numbers are NaN.
    """

    CONVERGED = 0
    INFEASIBLE = 1
    MAX_STEPS = 2
    NON_FINITE = 3
    BAD_COUNTS = 4
    OUTSIDE_SUPPORT = 5
    ZERO_LIKELIHOOD = 6
    RAISED = 7
    TOO_FEW_ROWS = 8
    UNIDENTIFIED = 9
    NO_SOLUTION = 10
    NO_OPTIMUM = 11
    DEGENERATE = 12
    IMPROPER = 13
    NO_START = 14
    LOCAL_OPTIMUM = 15
    NO_VARIATION = 16
    TIED = 17

    @property
    def message(self) -> str:
        """The cause and the next step, in words."""
        return _MESSAGES[self]


RUNNING, UNDECIDED = -1, -2
"""Statuses that never reach a user: still at work, and in need of more effort."""

LARGEST_RHAT, LARGEST_PARETO_K = 1.05, 0.7
"""Past these, a sampler's draws do not describe its posterior."""

DECLINED = (Status.NO_VARIATION, Status.TIED)
"""The computation succeeded, but the data cannot support a test or an interval."""

_MOST_NAMES = 8
_MESSAGES = {
    Status.CONVERGED: "converged",
    Status.INFEASIBLE: "no positive weights balance the moments: 0 is not inside their convex hull",
    Status.MAX_STEPS: (
        "the solver proved neither feasibility nor infeasibility; 0 is too close to the edge of the "
        "moments' convex hull for this precision. Use float64, or a parameter nearer the estimate"
    ),
    Status.NON_FINITE: "the input has NaN or infinite values; remove or replace them",
    Status.BAD_COUNTS: "counts must be finite and non-negative, and at least one must be positive",
    Status.OUTSIDE_SUPPORT: "an observation lies outside the family's support; check the family",
    Status.ZERO_LIKELIHOOD: (
        "every candidate has likelihood zero or is not finite; check that the data vary, and that the "
        "candidates are near them"
    ),
    Status.RAISED: "an untraced analysis raised an error in this replication",
    Status.TOO_FEW_ROWS: "too few observations: there must be more of them (or of clusters) than moments",
    Status.UNIDENTIFIED: (
        "the moments do not identify every parameter; remove a parameter, add moments or give another init"
    ),
    Status.NO_SOLUTION: (
        "no parameter was found at which the moments average 0; there may be none, or init may be far off"
    ),
    Status.NO_OPTIMUM: (
        "the search over the parameters did not reach an optimum; check that the moments are finite and "
        "smooth there, and give bounds to keep the search within their domain"
    ),
    Status.LOCAL_OPTIMUM: (
        "a parameter was found that fits the moments better than the estimate, which is therefore only a "
        "local optimum; fit again with an init nearer the value in question, or with bounds that exclude it"
    ),
    Status.NO_VARIATION: (
        "the estimate rests on observations that do not vary or are fitted exactly (such as one treated "
        "cluster, a level whose rows are alike, or an arm with no events), so the data say nothing of its "
        "error. Merge levels or add data; for 0/1 outcomes, mean and two_sample allow for zero cells"
    ),
    Status.TIED: (
        "many observations are tied at the fitted value, so the moments jump past 0 and no calibration "
        "holds. Use models.quantile for each group, or model the mean"
    ),
    Status.IMPROPER: "the posterior is improper, since the likelihood levels off; give a proper prior",
    Status.NO_START: (
        "0 is outside the moments' convex hull at every point tried. There may be too few observations, the "
        "moments, bounds or prior may contradict the data, or init may be far off"
    ),
    Status.DEGENERATE: (
        "the moments are linearly dependent at the estimate but not beside it, so no calibration holds; "
        "the data may take too few distinct values for this model"
    ),
}


def declining(names: Sequence[str], status: int) -> str:
    """Why these parameters, or without names the quantity asked about, get no answer."""
    shown = ", ".join(map(repr, names[:_MOST_NAMES])) or "This quantity"
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return f"{shown}{more} cannot be tested: {Status(status).message}."


def first_verdict(findings: Sequence[tuple[Any, Any]], otherwise: Any) -> Any:
    """The status of the first `(condition, status)` whose condition holds, for traced conditions."""
    from jaxel.runtime.arrays import xp  # The command line reads statuses before it needs JAX.

    return xp.select(
        [found for found, _ in findings], [xp.int32(code) for _, code in findings], xp.int32(otherwise)
    )


class NumericalError(RuntimeError):
    """Valid input on which an eager call could not reach an answer."""
