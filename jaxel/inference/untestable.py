"""Finding the contrasts about which the data hold no evidence of their own error."""

from jaxtyping import Array, Bool, Float, Int

from jaxel.dual.basis import Gram, orthogonalise
from jaxel.inference.influence import generic_vector, quotient
from jaxel.inference.objective import Objective
from jaxel.models.catalogue.quantiles import has_exact_test
from jaxel.models.estimate import inverse_root, jacobian, linearise_at, rooted_rows
from jaxel.models.model import Model
from jaxel.models.ties import LARGEST_HEAP
from jaxel.runtime.arrays import product, xp
from jaxel.runtime.batches import if_needed
from jaxel.runtime.execute import Effort
from jaxel.runtime.status import UNDECIDED, Status


def _negligible(dtype: xp.dtype) -> float:
    return float(xp.finfo(dtype).eps) ** 0.4


def _well_scaled(model: Model, flat: Float[Array, " p"]) -> tuple[Array, Array, Array]:
    """The Jacobian, and the matrices on its left and right that make its columns orthonormal."""
    whiten, slopes = linearise_at(model, flat).whiten, jacobian(model, flat)
    return slopes, whiten, inverse_root(product(whiten, slopes))[0]


def silent_units(model: Model, flat: Float[Array, " p"], varies: Bool[Array, " q"]) -> Bool[Array, " units"]:
    """Those that θ fits exactly: some combination of the moments is 0 in every unit at the estimate, but
    would not be in these if θ moved."""
    problem, (slopes, _, root) = model.rows(flat), _well_scaled(model, flat)
    sizes = xp.linalg.norm(product(slopes, root), axis=1)
    mixture = xp.where(varies, 0, quotient(generic_vector(len(varies), flat.dtype), sizes))
    explained = product(problem.row_counts * product(problem.g, mixture), problem.g)
    constant = mixture - Gram.of(problem.g.T, problem.row_counts, varies).solve(explained)
    moved, uncancelled = (
        xp.linalg.norm(product(model.row_slopes(flat, weights)[1], root), axis=1)
        for weights in (constant, mixture)
    )
    return moved > _negligible(flat.dtype) * uncancelled.max()


def _without_variation(objective: Objective, rows: Float[Array, "m p"]) -> Bool[Array, " m"]:
    """A contrast is untestable if it has no variance, or if only the silent units identify it."""
    model, estimate = objective.model, objective.estimate
    flat, tolerance = estimate.params, _negligible(rows.dtype)
    slopes, whiten, root = _well_scaled(model, flat)
    others = model.rows(flat).row_counts * ~silent_units(model, flat, estimate.varies)
    sensitivity = product(product(whiten, jacobian(model, flat, others)), root)
    identified = orthogonalise(sensitivity, xp.ones(len(slopes), bool), noise=tolerance).orthonormal
    wanted = product(rows, root)
    unexplained = xp.linalg.norm(wanted - product(product(wanted, identified.T), identified), axis=1)
    errors = xp.linalg.norm(product(rows, estimate.scale), axis=1)
    constant = errors <= tolerance * product(abs(rows), xp.linalg.norm(estimate.scale, axis=1))
    return constant | (others.any() & (unexplained > 10 * tolerance * xp.linalg.norm(wanted, axis=1)))


def is_heaped(model: Model, flat: Float[Array, " p"], scale: Float[Array, "p p"]) -> Bool[Array, ""]:
    """Whether so many rows jump at the estimate that no θ near it can balance the moments. Without ties,
    as many rows jump as there are parameters."""
    p, errors, eps = len(flat), xp.linalg.norm(scale, axis=1), xp.finfo(flat.dtype).eps
    move = generic_vector(p, flat.dtype) * (eps**0.5 * errors + eps**0.6 * abs(flat))
    problem, rooted = model.rows(flat), rooted_rows(model.rows(flat))
    whiten = inverse_root(rooted)[0]
    jumps = product(model.rows(flat + move).g - model.rows(flat - move).g, whiten)
    sizes = xp.sqrt((jumps**2).mean(1))
    jumping = problem.row_counts * (sizes > eps**0.25 * abs(product(problem.g, whiten)).max(1))
    return product(jumping, sizes) * (1 - quotient(p, jumping.sum(), 1)) > LARGEST_HEAP


def verdicts(objective: Objective, rows: Float[Array, "m p"], effort: Effort) -> Int[Array, " m"]:
    """`CONVERGED` for each contrast that can be tested."""
    estimate, fine = objective.estimate, xp.full(len(rows), Status.CONVERGED, xp.int32)
    if not objective.model.traits.smooth:
        # With one parameter, tied rows are shared between the two sides: see `models.ties`.
        if rows.shape[1] == 1:
            return fine
        is_exact = has_exact_test(objective.model) & ((rows != 0).sum(1) == 1)
        return xp.where(
            is_heaped(objective.model, estimate.params, estimate.scale) & ~is_exact, Status.TIED, fine
        )
    doubtful = ~estimate.varies.all() & (estimate.status == Status.CONVERGED)
    if effort < Effort.FULL:
        return xp.where(doubtful, UNDECIDED, fine)
    declined = if_needed(
        doubtful, lambda given: _without_variation(*given), (objective, rows), xp.zeros(len(rows), bool)
    )
    return xp.where(declined, Status.NO_VARIATION, fine)
