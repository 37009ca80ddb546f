"""Answering queries in turn: one path each, and a wider scan if a set may be in several pieces."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxel.runtime.arrays import choose, while_loop, with_row, xp
from jaxel.runtime.execute import Effort
from jaxel.runtime.status import UNDECIDED, Status, first_verdict
from jaxel.search.landscape import Flag, Landscape, Place, Scalar
from jaxel.search.path import FINE_STRIDE, MAX_CROSSINGS, Mode, Path, Trail, horizon
from jaxel.search.restarts import follow_the_lowest

_FIRST_STRIDE = 6  # In standard errors.
_SUSPECT = 2  # A set that reaches this many times as far as a parabola's may have other pieces.
_FAR_TEST = 1e4  # In standard errors.


class Queries(NamedTuple):
    """Each is a test, which wants the profile at a distance, or an end of the set below a level.

    Queries 2i and 2i + 1 are the two ends of one interval.
    """

    critical: Float[Array, "*queries"]
    """The level. For a test, a height past which it need not be followed."""
    is_test: Bool[Array, "*queries"]
    scan: Bool[Array, "*queries"]
    """Whether to look for every piece of the set, even if nothing suggests that it has several."""
    wanted: Bool[Array, "*queries"]


class Ray(NamedTuple):
    """Where a query is to be answered."""

    landscape: Landscape
    origin: Place
    direction: Place
    """Of length 1, and at right angles to the free directions."""
    distance: Scalar
    """Of a test. For an end, it is 0 only if there is nowhere to go."""


class Splitting(NamedTuple):
    """What is known about a profile that may fall below the level again."""

    rival: Scalar
    """The height of the best distant minimum that is known."""
    has_valleys: bool
    """Whether another piece may lie in another valley."""


class _Stage(enum.IntEnum):
    """A scan follows one valley of the profile, but with weak instruments a half-line can lie in another."""

    OUTWARDS = 0
    FAR_TEST = 1
    """Of a distant value, if the scan rejected any. A test tries other valleys."""
    RETURN = 2
    """From a distant value that is accepted, to where its piece of the set begins."""


class _Agenda(NamedTuple):
    trails: Trail
    waiting: Bool[Array, " queries"]
    scan: Bool[Array, " queries"]
    stage: Int[Array, ""]
    """Of the first query that is waiting."""
    last_z: Place
    """Where the previous stage ended."""


def _path(ray: Ray, query: Queries, stage: Int[Array, ""], last_z: Place) -> Path:
    far_test, returning = stage == _Stage.FAR_TEST, stage == _Stage.RETURN
    far, zero = min(_FAR_TEST, horizon(ray.distance.dtype)), xp.zeros_like(ray.distance)
    modes = [
        (far_test | query.is_test | ~(ray.distance > 0), Mode.REACH),
        (returning, Mode.RETURN),
        (query.scan, Mode.SCAN),
    ]
    return Path(
        mode=first_verdict(modes, Mode.CROSS),
        origin=xp.where(returning, last_z, ray.origin),
        direction=xp.where(returning, -ray.direction, ray.direction),
        start=zero - returning * far,
        goal=xp.where(far_test, far, xp.where(query.is_test, ray.distance, 0)),
        first_stride=zero + _FIRST_STRIDE,
        critical=xp.where(far_test, xp.inf, query.critical),
        relaxation=xp.zeros(ray.landscape.q, zero.dtype),
        persist=xp.array(True),
        home=Trail.blank_for(ray.landscape).point,
    )


def _with_half_line(trail: Trail, back: Trail) -> Trail:
    """Adds the values that `back` passed on its way in from afar, and all beyond them."""
    begins, places = xp.where(back.inside, 0, -back.distance), xp.arange(MAX_CROSSINGS)
    before = ((places < trail.num_crossings) & (trail.crossings < begins)).sum(dtype=xp.int32)
    return trail._replace(
        crossings=xp.where(places == before, begins, trail.crossings),
        num_crossings=xp.minimum(before + before % 2, MAX_CROSSINGS - 1),
        status=back.status,
        lowest=xp.minimum(trail.lowest, back.lowest),
    )


def _after_stage(
    ray: Ray, query: Queries, stage: Int[Array, ""], earlier: Trail, found: Trail
) -> tuple[Trail, Int[Array, ""]]:
    """The query's trail so far, and the stage that comes next. `OUTWARDS` is that of the next query."""
    outwards, far_test = stage == _Stage.OUTWARDS, stage == _Stage.FAR_TEST
    converged, rejects = found.status == Status.CONVERGED, found.num_crossings > 0
    # A scan from afar would stride over a gap so near 0, and take it to be closed.
    narrow = found.inside & (found.crossings[xp.maximum(found.num_crossings - 1, 0)] < FINE_STRIDE)
    # A scan that ended in a wall shows that the parameter is well identified.
    doubtful = outwards & query.scan & ~query.is_test & converged & rejects & found.ended_feasible & ~narrow
    accepted = far_test & converged & (found.point.value - ray.landscape.minimum <= query.critical)
    trail = choose(outwards, found, choose(far_test, earlier, _with_half_line(earlier, found)))
    return trail, xp.where(doubtful | accepted, stage + 1, xp.int32(_Stage.OUTWARDS))


def _may_have_pieces(query: Queries, trail: Trail, splitting: Splitting) -> Flag:
    long = (trail.num_crossings == 0) | (trail.distance**2 > _SUSPECT**2 * query.critical)
    return ~query.is_test & ~query.scan & (long | (splitting.rival < query.critical))


def explore(
    ray_of: Callable[[Int[Array, ""]], Ray],
    queries: Queries,
    blank: Trail,
    splitting: Splitting | None,
    effort: Effort,
) -> Trail:
    """A trail for each query. If either end of an interval suggests other pieces, both are scanned."""
    count, outwards = len(queries.critical), xp.int32(_Stage.OUTWARDS)
    has_stages = splitting is not None and splitting.has_valleys and effort != Effort.BRIEF

    def answer_next(now: _Agenda) -> _Agenda:
        index, stage = now.waiting.argmax(), now.stage if has_stages else outwards
        query, earlier = jax.tree.map(
            lambda field: field[index], (queries._replace(scan=now.scan), now.trails)
        )
        ray = ray_of(index)
        trail = found = follow_the_lowest(ray.landscape, _path(ray, query, stage, now.last_z), effort)
        if has_stages:
            trail, stage = _after_stage(ray, query, stage, earlier, found)
        suspect = xp.array(False) if splitting is None else _may_have_pieces(query, trail, splitting)
        if effort == Effort.BRIEF:
            trail, suspect = (
                trail._replace(status=xp.where(suspect, UNDECIDED, trail.status)),
                xp.array(False),
            )
        again = suspect & (xp.arange(count) // 2 == index // 2) & queries.wanted
        finished = (xp.arange(count) == index) & (stage == _Stage.OUTWARDS)
        return _Agenda(
            trails=jax.tree.map(lambda fields, field: with_row(fields, index, field), now.trails, trail),
            waiting=(now.waiting & ~finished) | again,
            scan=now.scan | again,
            stage=stage,
            last_z=found.point.z,
        )

    blank = blank._replace(status=xp.int32(Status.CONVERGED))
    start = _Agenda(
        trails=jax.tree.map(lambda field: xp.broadcast_to(field, (count, *field.shape)), blank),
        # With no finite level, the set is the whole line, walls and all.
        waiting=queries.wanted & (queries.is_test | (queries.critical < xp.inf)),
        scan=queries.scan,
        stage=outwards,
        last_z=blank.point.z,
    )
    return while_loop(lambda now: now.waiting.any(), answer_next, start).trails
