"""The differentiable solve of one problem, which is the core of every verb."""

import functools
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, Num

from jaxel.dual.augmentations import Augmentation
from jaxel.dual.basis import Gram, independent_columns
from jaxel.dual.careful import input_status, is_pinned
from jaxel.dual.derivatives import safe_index
from jaxel.dual.divergences import EL, ET, Divergence, Euclidean
from jaxel.dual.host import solve_in_numpy
from jaxel.dual.matrix import Matrix
from jaxel.dual.methods import Method
from jaxel.dual.primitive import find_multiplier
from jaxel.dual.regularized import Regularized, RowsAndNormal, tilt
from jaxel.dual.support import Masses, solve_for_masses
from jaxel.runtime.arrays import choose, is_on_host, product, stop_gradient, xp
from jaxel.runtime.status import RUNNING, UNDECIDED, Status, first_verdict

NumRows = Int[Array, ""] | int | None

_SLACK_SUPPORT = 0.1  # A row of the support whose 1 + λ's is above this certainly has no probability.


class Root(NamedTuple):
    """A problem's answer. Unless it converged, the log ratio is -inf (infeasible) or NaN, and λ is NaN."""

    log_ratio: Float[Array, ""]
    multiplier: Float[Array, " q"]
    rank: Int[Array, ""]
    status: Int[Array, ""]

    def masked(self) -> "Root":
        """With the numbers that the status calls for."""
        converged, infeasible = self.status == Status.CONVERGED, self.status == Status.INFEASIBLE
        log_ratio = self.log_ratio - stop_gradient(xp.maximum(self.log_ratio, 0))  # Rounding can pass 0.
        return Root(
            xp.where(converged, log_ratio, xp.where(infeasible, -xp.inf, xp.nan)),
            xp.where(converged, self.multiplier, xp.nan),
            self.rank,
            self.status.astype(xp.int32),
        )

    def excluding(self, impossible: Bool[Array, ""]) -> "Root":
        return self._replace(
            log_ratio=xp.where(impossible, -xp.inf, self.log_ratio),
            status=xp.where(impossible, Status.INFEASIBLE, self.status),
        )


class Problem(NamedTuple):
    """Rows after the first `num_rows` are padding: they must be zero, with count 0.

    The rows of `support` were not observed, but may carry probability. Only EL makes use of them.
    """

    g: Float[Array, "n q"]
    counts: Num[Array, " n"] | None = None
    num_rows: NumRows = None
    support: Float[Array, "m q"] | None = None

    @property
    def row_counts(self) -> Float[Array, " n"]:
        """The counts, even if none were given."""
        if self.counts is not None:
            return self.counts.astype(self.g.dtype)
        return (xp.arange(len(self.g)) < self.size).astype(self.g.dtype)

    @property
    def size(self) -> Float[Array, ""]:
        if self.counts is not None:
            return self.row_counts.sum()
        return xp.asarray(len(self.g) if self.num_rows is None else self.num_rows, self.g.dtype)

    @property
    def total(self) -> Float[Array, " q"]:
        return self.g.sum(0) if self.counts is None else product(self.row_counts, self.g)

    def keeping(self, columns: Bool[Array, " q"]) -> "Problem":
        """With zeros for the other moments."""
        support = None if self.support is None else xp.where(columns, self.support, 0)
        return self._replace(g=xp.where(columns, self.g, 0), support=support)

    def shifted(self, shift: Float[Array, " q"]) -> "Problem":
        """With `shift` taken from every row but the padding."""
        support = None if self.support is None else self.support - shift
        return self._replace(g=self.g - shift * xp.sign(self.row_counts)[:, None], support=support)

    def under(self, method: Method) -> tuple["Problem", Divergence]:
        """What `method` solves. Any rows that it adds come last."""
        if not isinstance(method, Augmentation):
            return self, method
        extra = xp.asarray(method.extra_rows(self.g, self.row_counts), self.g.dtype)
        extra = extra.reshape(-1, self.g.shape[1])
        counts = None if self.counts is None else xp.append(self.counts, xp.ones(len(extra), extra.dtype))
        num_rows = None if self.num_rows is None else self.num_rows + len(extra)
        return Problem(xp.vstack([self.g, extra]), counts, num_rows), method.divergence


def probabilities(
    problem: Problem, divergence: Divergence, multiplier: Float[Array, " q"]
) -> Float[Array, " n"]:
    """For λ in the sign convention of EL. Padding gets its share, unless it has counts."""
    rows = Matrix.of(problem.g, problem.counts)
    index = safe_index(rows, multiplier, divergence)
    # Far from the data every tilted weight would underflow. Only their ratios matter.
    weight = divergence.weight(
        index - stop_gradient(index.min()) if isinstance(divergence, Regularized) else index
    )
    return rows.counted(weight) / rows.total(weight)


def _solve_without_hull(problem: Problem, method: Euclidean | Regularized) -> Root:
    """About the rows' mean, so that no digits are lost far from the data."""
    g, counts, size = problem.g, problem.row_counts, problem.size
    mean = problem.total / size
    # Shifting by a row first leaves exact zeros in a constant column.
    shifted = g - stop_gradient(g[counts.argmax()])
    centred = shifted - product(counts, shifted) / size
    gram = Gram.of(centred.T, counts)
    rank = independent_columns(stop_gradient(g.T * xp.sign(counts))).sum(dtype=xp.int32)
    # A combination of the moments that is constant, and not 0, cannot be balanced.
    given = input_status(g, counts)
    findings = [(given != RUNNING, given), (rank > gram.kept.sum(), Status.INFEASIBLE)]
    if isinstance(method, Euclidean):
        slopes = size * gram.solve(mean)
        distance = product(slopes, mean)
        return Root(
            -size * distance / 2, slopes / (1 + distance), rank, first_verdict(findings, Status.CONVERGED)
        )
    mixture = RowsAndNormal.of(method, mean, centred, counts)
    multiplier, converged = tilt(mixture)
    findings = [*(findings if method.variance is None else findings[:1]), (~converged, Status.MAX_STEPS)]
    return Root(
        mixture.log_ratio(multiplier, method.reduced),
        multiplier,
        rank,
        first_verdict(findings, Status.CONVERGED),
    )


def _has_tiny_weights(totals: tuple[Array, ...], size: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether tilting's mean weight, which `totals` give as a difference from 1, has lost many digits."""
    return 1 + totals[0] / size < xp.finfo(size.dtype).eps ** 0.25


def log_ratio_of(
    problem: Problem, divergence: Divergence, multiplier: Float[Array, " q"], totals: tuple[Array, ...]
) -> Float[Array, ""]:
    """`divergence.log_ratio`, even if tilting has had to move the probability onto rows of tiny count."""
    if problem.counts is None or not isinstance(divergence, ET):
        return divergence.log_ratio(totals, problem.size)
    rows, tiny = Matrix.of(problem.g, problem.counts), _has_tiny_weights(totals, problem.size)
    total_weight = rows.total(divergence.weight(safe_index(rows, multiplier, divergence)))
    near_one = xp.log1p(xp.where(tiny, 0, totals[0] / problem.size))
    return divergence.score(
        xp.where(tiny, xp.log(total_weight / problem.size), near_one), totals, problem.size
    )


def _solve_by_newton(
    problem: Problem, divergence: Divergence, careful: bool, may_be_tiny: bool, guess: Array | None
) -> Root:
    solver = functools.partial(solve_in_numpy, guess=guess) if is_on_host() else find_multiplier
    multiplier, found, status, kept = solver(problem.g, problem.counts, divergence, careful)
    converged = status == Status.CONVERGED
    totals = tuple(xp.where(converged, found, 0))
    if careful and may_be_tiny:
        log_ratio = log_ratio_of(problem, divergence, xp.where(converged, multiplier, 0), totals)
    else:
        log_ratio = divergence.log_ratio(totals, problem.size)
    if may_be_tiny and not careful and isinstance(divergence, ET):
        status = xp.where(_has_tiny_weights(totals, problem.size), UNDECIDED, status)
    return Root(log_ratio, divergence.multiplier_sign * multiplier, kept.sum(dtype=xp.int32), status)


def _solve_for_masses(problem: Problem, wanted: Bool[Array, ""]) -> Masses:
    g, counts = problem.g, problem.row_counts
    possible = counts != 0
    if problem.support is not None:
        g, extra = xp.vstack([g, problem.support]), (0, len(problem.support))
        counts, possible = xp.pad(counts, extra), xp.pad(possible, extra, constant_values=True)
    return solve_for_masses(g, counts, possible, wanted)


def _needs_masses(problem: Problem, root: Root) -> Bool[Array, ""]:
    """Whether the answer for the observed rows alone falls short."""
    if problem.support is None:
        return root.status == Status.MAX_STEPS
    return (root.status != Status.CONVERGED) | ~(product(problem.support, root.multiplier) >= -1).all()


def solves_on_host(method: object) -> bool:
    """Whether `find_root` can run in NumPy."""
    return type(method) in (EL, ET)


def find_root(problem: Problem, method: Method, careful: bool = True, guess: Array | None = None) -> Root:
    """Without `careful`, which is slow to compile, the status may be `UNDECIDED`.

    Counts of an integer type are known not to be tiny, which saves compiling the solver for those. On the
    host, a `guess` at λ in the sign convention of EL saves steps.
    """
    may_be_tiny = problem.counts is not None and xp.issubdtype(problem.counts.dtype, xp.floating)
    if problem.counts is not None:
        problem = problem._replace(counts=problem.row_counts)
    problem, divergence = problem.under(method)
    if isinstance(divergence, Euclidean | Regularized):
        return _solve_without_hull(problem, divergence).masked()
    has_support = isinstance(divergence, EL) and problem.support is not None
    root = _solve_by_newton(problem, divergence, careful and not has_support, may_be_tiny, guess)
    if has_support or (isinstance(divergence, EL) and careful and may_be_tiny):
        needed = _needs_masses(problem, root)
        found = _solve_for_masses(problem, needed)
        root = choose(needed, Root(found.log_ratio, found.multiplier, found.rank, found.status), root)
    return root.masked()


def all_probabilities(
    problem: Problem, method: Method, multiplier: Float[Array, " q"]
) -> Float[Array, " rows"]:
    """Of the problem's rows, then of those that the method or the support adds.

    λ is the `Root`'s. Where it does not give them, as for the support or tiny counts, they are solved for.
    """
    problem, divergence = problem.under(method)
    multiplier = divergence.multiplier_sign * multiplier
    if not isinstance(divergence, EL) or (problem.support is None and problem.counts is None):
        return probabilities(problem, divergence, multiplier)
    needed = is_pinned(problem.row_counts, product(problem.g, multiplier)).any()
    if problem.support is not None:
        needed = needed | ~(1 + product(problem.support, multiplier) > _SLACK_SUPPORT).all()
    shares = probabilities(
        problem._replace(counts=problem.row_counts), divergence, xp.where(needed, 0, multiplier)
    )
    found = _solve_for_masses(problem, needed)
    solved = xp.where(found.status == Status.CONVERGED, found.masses / found.masses.sum(), xp.nan)
    return xp.where(needed, solved, xp.pad(shares, (0, len(solved) - len(shares))))
