"""The statistic as a function of θ, for every method that `fit` takes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, Int

from jaxel.dual.augmentations import Augmentation
from jaxel.dual.basis import Gram
from jaxel.dual.divergences import EL
from jaxel.dual.methods import METHODS, Method, as_method
from jaxel.dual.root import Problem, Root, find_root, solves_on_host
from jaxel.models.group_means import contrast_problem
from jaxel.models.likelihood import Likelihood
from jaxel.models.model import Model
from jaxel.runtime.arrays import product, stop_gradient, when, while_loop, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.execute import Effort
from jaxel.runtime.implicit import known_root
from jaxel.runtime.status import Status

Result = TypeVar("Result")

_MAX_STRETCH_STEPS = 200
_MOST_ENTRIES_FOR_NUMPY = 2**18  # Of g. With more, a compiled solver repays its wait within a few intervals.


class GMM(eqx.Module):
    """Efficient GMM in two steps, or `iterated` until the weights settle."""

    iterated: bool = eqx.field(static=True, default=False)


class Extended(eqx.Module):
    """Extended EL (Tsao and Wu 2013): the contour of EL at level c, stretched about θ̂ by 1 + c / 2n."""


FitMethod = Method | GMM | Extended

_OWN_METHODS: dict[str, FitMethod] = {"gmm": GMM(), "iterated_gmm": GMM(True), "extended": Extended()}
FIT_METHODS: dict[str, FitMethod] = {**METHODS, **_OWN_METHODS}


def as_fit_method(method: str | FitMethod) -> FitMethod:
    if isinstance(method, GMM | Extended):
        return method
    return _OWN_METHODS.get(method.lower() if isinstance(method, str) else "") or as_method(
        method, _OWN_METHODS
    )


class Estimate(NamedTuple):
    params: Float[Array, " p"]
    scale: Float[Array, "p p"]
    """`scale @ scale.T` is the covariance."""
    resolution: Float[Array, ""]
    """The smallest change, in standard errors, that rounding leaves meaningful."""
    minimum: Float[Array, ""]
    """The statistic at `params`."""
    rival: Float[Array, ""]
    """How far above `minimum` the statistic is at the best distant optimum."""
    varies: Bool[Array, " q"]
    """False for a moment that depends on the others wherever `scale` reaches."""
    identified: Bool[Array, " p"]
    weighting: Gram | None
    smooth: Bool[Array, ""]
    status: Int[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    likelihood: Likelihood
    estimate: Estimate
    method: FitMethod = dataclasses.field(metadata={"static": True})
    contrast: Float[Array, "k p"] | None = None
    """If given, the statistic at θ is the least among those with the same `contrast @ θ`."""

    @property
    def model(self) -> Model:
        """The likelihood's estimating equations, for standard errors. Only `root` gives the statistic."""
        return self.likelihood.equations

    def with_model(self, model: Model) -> "Objective":
        return dataclasses.replace(self, likelihood=self.likelihood.with_equations(model))

    @property
    def estimate_is_root(self) -> bool:
        """Whether the equations balance at the estimate, so that the statistic is 0 there."""
        peaks_there = self.likelihood.has_rows or self.model.traits.peaks_at_root
        return peaks_there and not (self.overidentified or self.model.parameters.bounded)

    @property
    def overidentified(self) -> bool:
        return self.estimate.varies.shape[-1] > self.estimate.params.shape[-1]

    @property
    def solver_method(self) -> Method:
        """The method whose multiplier and probabilities belong to the estimate."""
        if isinstance(self.method, GMM | Extended):
            return METHODS["euclidean" if isinstance(self.method, GMM) else "el"]
        return self.method

    @property
    def multiplier_sign(self) -> int:
        """Turns the method's λ into that of EL's convention."""
        method = self.solver_method
        return (method.divergence if isinstance(method, Augmentation) else method).multiplier_sign

    def replace(self, **fields: object) -> "Objective":
        return dataclasses.replace(self, estimate=self.estimate._replace(**fields))  # type: ignore[arg-type]

    def by_route(self, work: Callable[["Objective"], Result]) -> Result:
        """`work` on a model that is known to be smooth, or known not to be. It is not differentiable."""
        if self.model.traits.smooth is not None:
            return work(stop_gradient(self))

        def route(smooth: bool) -> Result:
            return work(stop_gradient(self.with_model(self.model.knowing(smooth=smooth))))

        return when(~self.estimate.smooth, lambda: route(False), route(True))

    def root(
        self,
        flat: Float[Array, " p"],
        effort: Effort,
        counts: Float[Array, " n"] | None = None,
        shift: Float[Array, " q"] | None = None,
    ) -> Root:
        """At θ, optionally with other counts for the rows, and with `shift` taken from each."""
        work = Objective._root if self.suits_numpy else compiled(Objective._root)
        return work(self, flat, counts, shift, effort=effort)

    @property
    def suits_numpy(self) -> bool:
        """Whether on the host the solver too is better not compiled."""
        entries = self.model.num_independent_rows * len(self.estimate.varies)
        return self.likelihood.has_rows and entries <= _MOST_ENTRIES_FOR_NUMPY and solves_on_host(self.method)

    def problem(
        self, flat: Array, effort: Effort, counts: Array | None = None, shift: Array | None = None
    ) -> Problem:
        """What the solver is given, at a θ within the bounds."""
        if self.contrast is not None:
            return contrast_problem(self.model, flat, self.contrast, self.estimate.params, counts)
        problem = self.model.rows(flat)
        problem = problem if shift is None else problem.shifted(shift)
        if effort == Effort.FULL:  # Their rounding errors would otherwise be taken for constraints.
            problem = problem.keeping(self.estimate.varies)
        return problem if counts is None else problem._replace(counts=counts, num_rows=None)

    def solve(self, problem: Problem, effort: Effort, guess: Array | None = None) -> Root:
        if self.contrast is not None:
            return find_root(problem, self.solver_method)
        root = find_root(problem, self.solver_method, effort == Effort.FULL, guess)
        if effort < Effort.FULL or not isinstance(self.method, EL):
            return root
        return root.excluding(stop_gradient(self)._balanced_by_rounding(*stop_gradient((problem, root))))

    def _root(self, flat: Array, counts: Array | None, shift: Array | None, *, effort: Effort) -> Root:
        flat, outside = self.model.parameters.confine(flat)
        if isinstance(self.method, Extended):
            return _stretched(self, flat, effort).excluding(outside)
        if not self.likelihood.has_rows:
            return self.likelihood.root(flat, self.solver_method, effort == Effort.FULL).excluding(outside)
        problem = self.problem(flat, effort, counts, shift)
        if not isinstance(self.method, GMM):
            return self.solve(problem, effort).excluding(outside)
        weighting: Gram = self.estimate.weighting  # type: ignore[assignment]
        statistic = weighting.norm(problem.total)
        status = xp.where(xp.isfinite(statistic), xp.int32(Status.CONVERGED), xp.int32(Status.NON_FINITE))
        rank = weighting.kept.sum(dtype=xp.int32)
        return Root(-statistic / 2, weighting.solve(problem.total), rank, status).excluding(outside)

    def _balanced_by_rounding(self, problem: Problem, root: Root) -> Bool[Array, ""]:
        """Whether θ is inside the hull by less than the rounding error of the part that the data fix.

        Where a moment does not vary, θ is held on the hull's edge, so that error alone would decide.
        """

        def has_vanishing_weight() -> Array:
            index = product(problem.g, root.multiplier) * xp.sign(problem.row_counts)
            return index.max() * self.estimate.resolution > 1

        return when(~self.estimate.varies.all(), has_vanishing_weight, xp.array(False))

    def statistic(self, flat: Float[Array, " p"]) -> Float[Array, ""]:
        return -2 * self.root(flat, Effort.FULL).log_ratio


def _stretched(objective: Objective, flat: Float[Array, " p"], effort: Effort) -> Root:
    """Finds the point on the way from θ̂ that the stretch takes to θ. It is 1 / (1 + excess) of the way."""

    def misfit(excess: Array, arguments: tuple[Objective, Array]) -> tuple[Array, Root]:
        objective, flat = arguments
        centre = objective.estimate.params
        inner = centre + (flat - centre) / (1 + excess)
        root = Objective(objective.likelihood, objective.estimate, METHODS["el"]).root(inner, effort)
        return -root.log_ratio / objective.model.rows(inner).size - excess, root

    frozen, eps = stop_gradient((objective, flat)), float(xp.finfo(flat.dtype).eps)

    def narrow(state: tuple) -> tuple:
        (last, last_miss), (lower, upper), excess, _, steps = state
        miss, root = misfit(excess, frozen)
        above = miss <= 0
        lower, upper = xp.where(above, lower, excess), xp.where(above, excess, upper)
        secant = excess - miss * xp.where(xp.isfinite(last_miss), (excess - last) / (miss - last_miss), -1)
        halfway = xp.where(upper < xp.inf, (lower + upper) / 2, 2 * lower + 0.1)
        following = xp.where((secant >= lower) & (secant <= upper) & xp.isfinite(secant), secant, halfway)
        settled = abs(following - excess) <= eps**0.8 * excess + eps**2
        return (excess, miss), (lower, upper), following, root, xp.where(settled, -1, steps + 1)

    zero = xp.zeros((), flat.dtype)
    blank = Root(zero, xp.zeros(objective.estimate.varies.shape, flat.dtype), xp.int32(0), xp.int32(0))
    state = (zero, zero + xp.inf), (zero, zero + xp.inf), zero, blank, xp.int32(0)
    _, (_, upper), excess, root, _ = while_loop(
        lambda state: (state[-1] >= 0) & (state[-1] < _MAX_STRETCH_STEPS), narrow, state
    )
    excess = known_root(
        lambda excess, arguments: misfit(excess, arguments)[0], excess[None], (objective, flat)
    )[0]
    found = (upper < xp.inf) | (root.status == Status.CONVERGED)
    log_ratio = xp.where(found, -excess * objective.model.rows(flat).size, root.log_ratio)
    return root._replace(log_ratio=log_ratio, status=xp.where(found, xp.int32(Status.CONVERGED), root.status))
