"""A first estimate and its spread, by iterated GMM. It needs no feasible point to start from."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from jaxel.dual.basis import orthogonalise, rank_tolerance
from jaxel.dual.root import Problem
from jaxel.models.model import Model
from jaxel.numerics.backtracking import backtrack
from jaxel.runtime.arrays import in_turn, is_on_host, product, stop_gradient, while_loop, xp
from jaxel.runtime.compiling import compiled

_MAX_STEPS = 200
_MAX_OVERIDENTIFIED_STEPS = 20  # There it is only a start, and may cycle.
_FAR = 0.25  # The share of a moment's mean square that is due to its mean.
_SHORTEST = 0.5**60
_TANGENTS_AT_ONCE = 2**21
_NEGLIGIBLE_POWER = (
    0.4  # Of eps. From a spread this much below the support's, no search would reach its ends.
)


class FirstEstimate(NamedTuple):
    """`scale @ scale.T` is the sandwich covariance, and `sensitivity.T @ sensitivity` its inverse."""

    params: Float[Array, " p"]
    scale: Float[Array, "p p"]
    unscale: Float[Array, "p p"]
    """Turns a change of θ into standard errors: the inverse of `scale`, on the directions that it spans."""
    sensitivity: Float[Array, "q p"]
    varies: Bool[Array, " q"]
    """False for a moment that depends on earlier ones."""
    identified: Bool[Array, " p"]
    solved: Bool[Array, ""]

    @property
    def resolution(self) -> Float[Array, ""]:
        """The smallest change, in standard errors, that rounding leaves meaningful."""
        eps = float(xp.finfo(self.params.dtype).eps)
        return eps * (100 + xp.linalg.norm(product(abs(self.unscale), abs(self.params))))


class Linearisation(NamedTuple):
    estimate: FirstEstimate
    response: Float[Array, "p q"]
    """Turns the moments' total into minus the Gauss-Newton step."""
    whiten: Float[Array, "q q"]


def inverse_root(matrix: Float[Array, "m k"]) -> tuple[Float[Array, "k k"], Bool[Array, " k"]]:
    """S such that `matrix @ S` has orthonormal columns, whatever their units, and which of them exist."""
    basis = orthogonalise(matrix.T, xp.ones(matrix.shape[1], bool), rank_tolerance(matrix.dtype))
    return basis.transform.T, basis.kept


def rooted_rows(problem: Problem) -> Float[Array, "n q"]:
    """Rows whose cross product is Σ count g g'."""
    return problem.g if problem.counts is None else problem.g * xp.sqrt(problem.counts)[:, None]


def far_ridge(problem: Problem) -> Float[Array, " q"]:
    """Each moment's length if any is far from balance, and otherwise 0.

    Far away the moments share a large constant, and full weighting would explain one by another instead of
    moving. This diagonal, added to the rows, stops that.
    """
    lengths = xp.linalg.norm(rooted_rows(problem), axis=0)
    return lengths * (problem.total**2 > _FAR * problem.size * lengths**2).any()


def jacobian(
    model: Model, flat: Float[Array, " p"], weights: Float[Array, " n"] | None = None
) -> Float[Array, "q p"]:
    """Of the moments' total, or of their sum with these weights."""
    if not (is_on_host() and model.traits.working_model):
        return _forward_jacobian(model, flat, weights)
    # A regression's intervals will compile `row_slopes` anyway, so this saves waiting for one more program.
    problem = model.rows(flat)
    weights = problem.row_counts if weights is None else weights
    return in_turn(lambda unit: product(weights, model.row_slopes(flat, unit)[1]), xp.eye(problem.g.shape[1]))


@compiled
def _forward_jacobian(model: Model, flat: Float[Array, " p"], weights: Array | None) -> Float[Array, "q p"]:
    def total(flat: Array) -> Array:
        problem = model.rows(flat)
        return problem.total if weights is None else product(weights, problem.g)

    def column(direction: Array) -> Array:
        return jax.jvp(total, (flat,), (direction,))[1]

    directions = xp.eye(len(flat), dtype=flat.dtype)
    entries = len(jax.tree.leaves(model.data)[0]) * len(flat) ** 2
    return (jax.vmap(column)(directions) if entries <= _TANGENTS_AT_ONCE else in_turn(column, directions)).T


def _unseen_spread(
    rooted: Float[Array, "n q"], support: Float[Array, "m q"], noise: Float[Array, " q"]
) -> Float[Array, "m q"]:
    """Where the rows do not vary, the spread of one observation at the support's far end."""
    q, eps = len(noise), float(xp.finfo(rooted.dtype).eps)
    noise = noise + eps**_NEGLIGIBLE_POWER * abs(support).max(0)
    seen = orthogonalise(rooted.T, xp.ones(q, bool), rank_tolerance(rooted.dtype), noise)
    unseen = support - product(product(support, seen.transform.T), product(seen.orthonormal, rooted))
    lengths = xp.linalg.norm(unseen, axis=0)
    return unseen * xp.where(~seen.kept & (lengths > noise), abs(unseen).max(0) / lengths, 0)


def linearise(
    flat: Float[Array, " p"],
    rooted: Float[Array, "n q"],
    slopes: Float[Array, "q p"],
    support: Float[Array, "m q"] | None = None,
    summed: Float[Array, " q"] | float = 0.0,
) -> Linearisation:
    """The sandwich, for moments with this Jacobian. The support gives it a scale where the rows give none.

    `summed` is the size of the terms that were added up to make the rows.
    """
    (q, p), eps = slopes.shape, float(xp.finfo(flat.dtype).eps)
    # A moment that varies less than the rounding of θ moves it, or than that of those sums, is constant.
    noise = 4 * eps * (product(abs(slopes), abs(flat)) + summed)
    if support is not None:
        rooted = xp.vstack([rooted, _unseen_spread(*stop_gradient((rooted, support, noise)))])
    basis = orthogonalise(rooted.T, xp.ones(q, bool), rank_tolerance(flat.dtype), noise)
    whiten, sensitivity = basis.transform, product(basis.transform, slopes)
    if q == p:  # A moment with no spread of its own must still be solved. Any weight of fair size serves.
        lengths = xp.linalg.norm(sensitivity, axis=0)
        sizes = (abs(slopes) / xp.where(lengths > 0, lengths, 1)).max(1)
        whiten = whiten + xp.diag(stop_gradient(xp.where(~basis.kept & (sizes > 0), 1 / sizes, 0)))
    weighted = product(whiten, slopes)
    root, identified = inverse_root(weighted)
    directions = product(weighted, root)
    response = product(root, product(directions.T, whiten))
    # Zeros must be exact, or a parameter that the data fix exactly would drift with the others.
    rounding = 16 * eps * xp.outer(abs(root).sum(1), abs(whiten).sum(0))
    response = response - stop_gradient(xp.where(abs(response) <= rounding, response, 0))
    if q == p:
        scale, unscale = product(response, product(basis.orthonormal, rooted).T), sensitivity
    else:
        scale, unscale = root, product(directions.T, sensitivity)
    estimate = FirstEstimate(flat, scale, unscale, sensitivity, basis.kept, identified, xp.array(False))
    return Linearisation(estimate, response, whiten)


def linearise_at(model: Model, flat: Float[Array, " p"]) -> Linearisation:
    problem = model.rows(flat)
    return linearise(
        flat, rooted_rows(problem), jacobian(model, flat), problem.support, model.summed_size(flat)
    )


def count_moments(model: Model) -> int:
    problem = (
        model.rows(model.parameters.start)
        if is_on_host()
        else jax.eval_shape(model.rows, model.parameters.start)
    )
    return problem.g.shape[1]


def blank_estimate(start: Float[Array, " p"], q: int) -> FirstEstimate:
    p = len(start)
    square, tall = xp.zeros((p, p), start.dtype), xp.zeros((q, p), start.dtype)
    return FirstEstimate(start, square, square, tall, xp.zeros(q, bool), xp.zeros(p, bool), xp.array(False))


def first_estimate(model: Model, start: Float[Array, " p"] | None = None) -> FirstEstimate:
    """Gauss-Newton steps from `model.init`, halved until the weighted moments shrink.

    With as many moments as parameters this is their root, to within rounding, if `solved`.
    """
    start = model.parameters.start if start is None else start
    q = count_moments(model)
    tolerance, max_steps = (1e-9, _MAX_STEPS) if q <= len(start) else (1e-2, _MAX_OVERIDENTIFIED_STEPS)

    def step(state: tuple[FirstEstimate, Array, Array]) -> tuple[FirstEstimate, Array, Array]:
        (flat, *_), _, steps = state
        problem = model.rows(flat)
        rooted = rooted_rows(problem)
        rooted = rooted if q <= len(start) else xp.vstack([rooted, xp.diag(far_ridge(problem))])
        estimate, response, whiten = linearise(
            flat, rooted, jacobian(model, flat), problem.support, model.summed_size(flat)
        )
        move = -product(response, problem.total)
        misfit = xp.linalg.norm(product(whiten, problem.total))
        size = misfit if q <= len(start) else xp.linalg.norm(product(estimate.unscale, move))

        def moved(length: Array) -> Array:
            return (
                xp.clip(flat + length * move, *model.parameters.bounds)
                if model.parameters.bounded
                else flat + length * move
            )

        far = size > tolerance + 4 * estimate.resolution

        def too_long(length: Array) -> Array:
            return far & ~(xp.linalg.norm(product(whiten, model.rows(moved(length)).total)) < misfit)

        length = backtrack(too_long, xp.ones_like(size), _SHORTEST)
        stuck = (length <= _SHORTEST) | ~xp.isfinite(move).all()
        # Rounding inside the moment function can stop the steps short of the tolerance.
        solved = (size <= 1e3 * (tolerance + estimate.resolution)) & (stuck | ~far)
        return (
            estimate._replace(params=xp.where(stuck, flat, moved(length)), solved=solved),
            far & ~stuck,
            steps + 1,
        )

    state = blank_estimate(start, q), xp.array(True), xp.array(0)
    return while_loop(lambda state: state[1] & (state[2] < max_steps), step, state)[0]
