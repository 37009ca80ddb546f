"""Multistart: a path follows one valley, so its end is checked against other starts if it leaves doubt."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxel.runtime.arrays import choose, cond, product, scan, while_loop, xp
from jaxel.runtime.execute import Effort
from jaxel.runtime.status import RUNNING, UNDECIDED, Status
from jaxel.search.continuation import follow
from jaxel.search.landscape import NUM_DIRECTIONS, Flag, Landscape, Place, Scalar, Survey
from jaxel.search.path import FINE_STRIDE, Mode, Path, Trail

# How far aside each start lies, as a multiple of the distance from 0. Each direction gets two.
_LENGTHS = np.array([1.5, -1.5, 4, -4, 0.7, -0.7, 2.5, -2.5, 7, -7, 1, -1])
_FEWEST_RESTARTS = 4  # They suffice if all lead home.
_MOST_RESTARTS = 4 * len(_LENGTHS)
_LEAST_REACH = 2  # In standard errors: how far other valleys are looked for, however short the path.
_DRIFT = 0.75  # A valley that moves aside by this share of the distance is curved, so there may be others.
_RUNAWAY = 1000  # Times the distance from 0.
_IMPROVEMENT, _FINE_IMPROVEMENT = 1e-6, 1e-9  # As shares of the value. Less may be the same minimum again.
_DISTINCT = 100  # A minimum higher by this many improvements is another one.


class _Multistart(NamedTuple):
    best: Trail
    survey: Survey
    restarts: Int[Array, ""]
    """How many have been made, or -1 before a path with a goal is retraced in short strides."""
    wanted: Int[Array, ""]
    """The number of restarts at which to stop."""
    going_out: Flag
    """Whether the next leg follows the path itself."""


def _surveyed(landscape: Landscape, path: Path, trail: Trail) -> Survey:
    assert landscape.survey is not None
    distance = xp.maximum(abs(trail.distance), _LEAST_REACH)
    curved = xp.linalg.norm(product(landscape.free, trail.point.z)) > _DRIFT * distance
    found = landscape.survey(trail.point, distance, curved | (trail.status != Status.CONVERGED))
    # Nothing is left to check if the profile passed the level short of a goal, or the set has no end.
    has_point = trail.inside == (path.mode == Mode.REACH)
    return found._replace(risky=found.risky & has_point & landscape.free.any() & (trail.status != UNDECIDED))


def _restart(
    landscape: Landscape, best: Trail, survey: Survey, through: Place, index: Int[Array, ""]
) -> Path:
    """The path that minimises from another start, over the plane that holds `through`."""
    distance = xp.maximum(xp.linalg.norm(through), 1)
    length = xp.asarray(_LENGTHS.astype(through.dtype))[index] * distance
    converged = best.status == Status.CONVERGED
    # Round a search that ran off to infinity, as weak instruments allow, every start would be the same.
    is_centre = converged & (xp.linalg.norm(best.point.z) < _RUNAWAY * distance)
    aside = xp.where(is_centre, best.point.z, 0) + length * survey.directions[index // 2]
    home = choose(converged, best.point, best.point._replace(value=xp.full_like(length, xp.inf)))
    path = Path.settling(landscape, through + product(landscape.free, aside), home, xp.array(True))
    # The value rises as the relaxation is withdrawn, so a path that passes the best one can be given up.
    return path._replace(critical=home.value - landscape.minimum)


def follow_the_lowest(landscape: Landscape, outwards: Path, effort: Effort) -> Trail:
    """As `follow`, but if another start gets below a crossing, the path goes on from there."""
    if landscape.survey is None:
        return follow(landscape, outwards, effort)
    if effort == Effort.BRIEF:
        trail = follow(landscape, outwards, effort)
        return trail._replace(
            status=xp.where(_surveyed(landscape, outwards, trail).risky, UNDECIDED, trail.status)
        )
    blank, has_goal = Trail.blank_for(landscape), outwards.mode == Mode.REACH

    def next_path(now: _Multistart, distance: Scalar) -> Path:
        best, retracing = now.best, ~now.going_out & (now.restarts < 0)
        resumed = outwards._replace(origin=best.point.z, start=best.distance)
        # A long first stride may have left the valley that 0 is in.
        retraced = outwards._replace(first_stride=xp.full_like(distance, FINE_STRIDE))
        return cond(
            now.going_out | retracing,
            lambda: choose(now.restarts > 0, resumed, choose(retracing, retraced, outwards)),
            lambda: _restart(
                landscape, best, now.survey, outwards.direction * distance, now.restarts % len(_LENGTHS)
            ),
        )

    def leg(now: _Multistart) -> _Multistart:
        best, going_out = now.best, now.going_out
        distance = xp.where(has_goal, outwards.goal, best.distance)
        trail = follow(landscape, next_path(now, distance), effort, choose(going_out, best, blank))

        margin = (_IMPROVEMENT + 100 * landscape.resolution) * (1 + trail.point.value)
        had_none, completed = best.status != Status.CONVERGED, trail.status == Status.CONVERGED
        completed = completed & (trail.num_crossings == 0)
        improved = ~going_out & completed & ((trail.point.value < best.point.value - margin) | had_none)
        reopened = best._replace(
            point=trail.point,
            distance=distance,
            num_crossings=best.num_crossings - ~has_goal,
            status=trail.status,
        )
        undecided = (trail.status == UNDECIDED) & had_none
        best = choose(going_out | undecided, trail, choose(improved, reopened, best))
        survey = cond(going_out | improved, lambda: _surveyed(landscape, outwards, best), lambda: now.survey)

        # A start that did not lead home earns every start a turn, and so does each improvement.
        restarts = now.restarts + ~going_out
        elsewhere = trail.point.settled & (trail.point.value > best.point.value + _DISTINCT * margin)
        strayed = (~completed & ~(trail.point.homing & (trail.distance == 1))) | elsewhere
        wanted = xp.where(going_out, _FEWEST_RESTARTS, xp.maximum(now.wanted, strayed * len(_LENGTHS)))
        afresh = xp.minimum(restarts + len(_LENGTHS), _MOST_RESTARTS)
        wanted = xp.where(improved | (going_out & (restarts > 0)), afresh, wanted)
        wanted = xp.where(undecided | (going_out & ~survey.risky), -1, wanted)
        return _Multistart(best, survey, restarts, wanted, going_out=improved & ~has_goal)

    start = _Multistart(
        best=blank,
        survey=Survey(xp.array(False), xp.zeros((NUM_DIRECTIONS, len(blank.point.z)), blank.point.z.dtype)),
        restarts=-(has_goal & (outwards.goal < outwards.first_stride)).astype(xp.int32),
        wanted=xp.int32(0),
        going_out=xp.array(True),
    )
    return while_loop(lambda now: now.going_out | (now.restarts < now.wanted), leg, start).best


def least_minimum(landscape: Landscape, starts: Float[Array, "m p"], effort: Effort) -> tuple[Trail, Scalar]:
    """The lowest minimum reached from these starts, and how far above it the best distant one is."""

    def search(best: Trail, origin: Place) -> tuple[Trail, tuple[Place, Scalar]]:
        had = best.status == Status.CONVERGED
        trail = follow(landscape, Path.settling(landscape, origin, best.point, ~had), effort, precise=True)
        value = xp.where(trail.distance == 1, trail.point.value, xp.inf)
        margin = (_FINE_IMPROVEMENT + 10 * landscape.resolution) * (1 + value)
        # A search that was cut short below the best minimum shows that it is not the best.
        as_good = (trail.status == Status.CONVERGED) & ~(value > best.point.value + margin)
        better = xp.where(had, value < best.point.value - margin, as_good | (trail.status == UNDECIDED))
        trail = trail._replace(point=trail.point._replace(value=value))
        return choose(better | (best.status == RUNNING), trail, best), (trail.point.z, value)

    best, (places, values) = scan(search, Trail.blank_for(landscape), starts)
    squares, excesses = ((places - best.point.z) ** 2).sum(1), values - best.point.value
    # Any that is well below the parabola round the best lies in another valley.
    return best, xp.where((squares > 1) & (excesses < squares / 2), excesses, xp.inf).min()
