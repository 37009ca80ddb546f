"""A fitted model, or a batch of them, and the way to put questions to it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from jaxel.dual.divergences import EL
from jaxel.inference.bootstrap import Resamples, resample
from jaxel.inference.calibration import (
    ChiSquare,
    Fisher,
    Reference,
    Resampled,
    bartlett_factor,
    known_calibration,
)
from jaxel.inference.hypothesis import Contrasts, Layout
from jaxel.inference.objective import GMM, Extended, Objective
from jaxel.inference.profile import Answer, answer_queries
from jaxel.inference.queries import Query
from jaxel.inference.spread import Spread, Spreads, measure_spreads, moments_df, units_used
from jaxel.models.views import is_mean
from jaxel.runtime import precision
from jaxel.runtime.execute import Each, Effort, each_until_decided, run_many, run_one, run_shared
from jaxel.runtime.padding import padded_chunk
from jaxel.runtime.status import DECLINED, NumericalError, Status, declining

_QUERIES_AT_ONCE = 16
_RETRIED_AT_ONCE = 64
_MOST_RESAMPLES = 10**6
_RESAMPLED_AT_ONCE = 2**22  # Entries of g.


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A user's choice of reference distribution."""

    calibration: str | None = None
    resamples: int = 1999
    key: Any = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fitted:
    objective: Objective
    total_count: Any
    """The sum of the counts, or None if the independent units are simply `num_rows` rows or clusters."""
    num_rows: int = dataclasses.field(metadata={"static": True})
    calibration: str = dataclasses.field(metadata={"static": True})
    """For questions that name none."""
    traced_effort: Effort = dataclasses.field(default=Effort.FULL, metadata={"static": True})
    shared: tuple[bool, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    """In a batch, which of the model's leaves lack the batch axis. None means that all have it."""

    @property
    def batch(self) -> tuple[int, ...]:
        return self.objective.estimate.params.shape[:-1]

    @property
    def size(self) -> Any:
        """The number of independent units that the moments use."""
        model = self.objective.model
        if not (is_mean(model) and model.sampling.has_plain_rows):
            return self.run(units_used)
        return self.num_rows if self.total_count is None else self.total_count

    @property
    def num_params(self) -> int:
        return len(self.objective.model.names)

    @property
    def rank(self) -> Any:
        """Of the moments. Under a trace it is taken to be full, so that critical values are constants."""
        varies = self.objective.estimate.varies
        return varies.shape[-1] if precision.is_traced(varies) else varies.sum(-1)

    def _shared_leaves(self) -> tuple[bool, ...]:
        return self.shared or (False,) * len(jax.tree.leaves(self.objective.likelihood))

    @property
    def layout(self) -> Layout:
        model = self.objective.likelihood
        if self.batch:
            leaves, structure = jax.tree.flatten(model)
            model = jax.tree.unflatten(
                structure,
                [x if shared else x[0] for x, shared in zip(leaves, self._shared_leaves(), strict=True)],
            )
        return Layout(model.names, model.init)

    def run(self, core: Callable, *arguments: PyTree, **settings: Any) -> Any:
        """`core(objective, *arguments)`. A batch shares the arguments, except those marked `Each`."""
        if not self.batch:
            return run_one(core, (self.objective, *arguments), self.traced_effort, **settings)
        if len(self.batch) > 1 or precision.is_traced(self.objective, arguments):
            raise ValueError(
                "this fit has batch axes from vmap; call its methods inside the vmapped function"
            )
        leaves, structure = jax.tree.flatten(self.objective.likelihood)
        model = jax.tree.unflatten(
            structure,
            [x if shared else Each(x) for x, shared in zip(leaves, self._shared_leaves(), strict=True)],
        )
        objective = Objective(model, jax.tree.map(Each, self.objective.estimate), self.objective.method)
        return run_many(core, (objective, *arguments), **settings)

    def each(self, values: Any) -> Any:
        """For `run`: marks an argument that has the batch's axes, if there are any."""
        return Each(values) if self.batch else values

    @functools.cached_property
    def _last_spreads(self) -> dict[Any, Spreads]:
        return {}

    def spreads(self, lhs: Float[Any, "*batch m k p"] | None = None) -> Spreads:
        """What the automatic calibration needs for m linear hypotheses. `lhs` may lack the batch's axes."""
        p, last = self.num_params, self._last_spreads
        if lhs is None and last:
            return next(iter(last.values()))
        lhs = np.zeros((0, 1, p)) if lhs is None else lhs
        if precision.is_traced(self.objective.estimate.params, lhs):
            return self.run(measure_spreads, lhs, padded=False)
        # An interval and its tests, or a table's columns, ask for the same numbers in turn.
        if (found := last.get(key := (lhs.shape, lhs.tobytes()))) is None:
            if self.batch:
                found = self.run(measure_spreads, Each(lhs) if lhs.ndim > 3 else lhs, padded=False)
            else:  # A table of one shape lets the questions to a model share compiled code.
                m, k, _ = lhs.shape
                table = np.concatenate([lhs, np.zeros((max(p - m, 0) * (k == 1), k, p))])
                found = self.run(measure_spreads, table, padded=True)
                found = found._replace(each=Spread._make(x[:m] for x in found.each), status=found.status[:m])
            last.clear()
            last[key] = found
        return found

    def declined(self, calibration: Calibration) -> Int[Any, "*batch p"] | None:
        """For each parameter, `CONVERGED` or why it cannot be tested. None if all plainly can."""
        estimate, smooth = self.objective.estimate, self.objective.model.traits.smooth
        if self.calibration_name(calibration) != "auto":
            return None
        if smooth and not precision.is_traced(estimate) and estimate.varies.all():
            return None
        return self.spreads().parameter_status

    def covariance(self, calibration: Calibration) -> Float[Any, "*batch p p"]:
        """The sandwich, which the automatic calibration corrects. It is NaN where there is no answer."""
        estimate = self.objective.estimate
        if self.calibration_name(calibration) == "auto":
            cov, known = (spreads := self.spreads()).cov, spreads.parameter_status == Status.CONVERGED
        else:
            cov = precision.numpy_for(estimate).einsum("...ik,...jk->...ij", estimate.scale, estimate.scale)
            known = (estimate.status == Status.CONVERGED)[..., None]
        return precision.numpy_for(cov).where(known[..., None] & known[..., None, :], cov, np.nan)

    def ask(
        self,
        lhs: Float[np.ndarray, "m k p"],
        contrasts: Contrasts,
        target: Float[Any, "m k"],
        critical: Float[Any, "*batch #m"],
        is_test: bool = False,
        scan: bool = False,
    ) -> Answer:
        """The answers to m queries."""
        m, k, p = lhs.shape
        if self.batch or precision.is_traced(
            self.objective.estimate.params, contrasts.function, target, critical
        ):
            numpy = precision.numpy_for(critical)
            critical = numpy.broadcast_to(numpy.asarray(critical, float), (*self.batch, m))
            flags = np.full(m, is_test), np.full(m, scan), np.ones(m, bool)
            queries = Query._make([lhs, target, self.each(critical), *flags])
            return self.run(answer_queries, queries, contrasts.function)

        # Tables of one shape let every test and interval of a model share compiled code.
        size, rows = min(p + p % 2, _QUERIES_AT_ONCE), p if contrasts.function is None else k
        critical = np.full(m, critical, float)

        def table(start: int, stop: int) -> tuple:
            matrices, values, count = np.zeros((size, rows, p)), np.zeros((size, rows)), min(stop, m) - start
            matrices[:count, :k], values[:count, :k] = lhs[start:stop], target[start:stop]
            limits = np.ones(size)
            limits[:count] = critical[start:stop]
            flags = np.array([[is_test], [scan], [True]]) & (np.arange(size) < count)
            return (
                self.objective,
                Query._make([matrices, values, limits, *flags]),
                contrasts.function,
            )

        answer = run_shared(
            answer_queries, table, m, size, self.num_rows * len(self.objective.estimate.varies)
        )
        return answer._replace(end=answer.end[:, :k])

    def check(self, status: Any, describe: Callable[[int], str]) -> None:
        """Raises for the first failure, unless this is a batch or a trace, where the status says it."""
        if not self.batch and not precision.is_traced(status):
            for index, code in enumerate(status.ravel().tolist()):
                if code not in (Status.CONVERGED, Status.INFEASIBLE, *DECLINED):
                    raise NumericalError(f"{describe(index)}: {Status(code).message}")

    def check_testable(self, status: Any, contrasts: Contrasts) -> None:
        """As `check`, for questions about the contrasts that were declined."""
        if self.batch or precision.is_traced(status):
            return
        for code in DECLINED:
            if (status == code).any():
                involved = contrasts.lhs.any(0) | (contrasts.function is not None)
                names = np.array(self.objective.model.names)[
                    involved & (self.spreads().parameter_status == code)
                ]
                raise ValueError(declining(names.tolist(), code))

    def calibration_name(self, calibration: Calibration) -> str:
        return known_calibration(calibration.calibration or self.calibration)

    def reference(self, calibration: Calibration, contrasts: Contrasts | None) -> Reference:
        """For the statistic of c(θ), or without `contrasts`, for that of the moments themselves.

        The automatic calibration of c(θ) is more than a reference: see `judges`.
        """
        name, objective = self.calibration_name(calibration), self.objective
        if name == "chi2":
            return ChiSquare()
        if name in ("f", "conservative"):
            return Fisher(self.size, self.rank)
        if name == "auto":
            return Fisher(self.run(moments_df) + 1, self.rank)
        objective.likelihood.require_rows(f"the calibration {name!r}")
        if name == "bartlett":
            faults = {
                "a model with more moments than parameters": objective.overidentified or contrasts is None,
                "some of the parameters": contrasts is not None and len(contrasts.lhs) < self.num_params,
                "a method other than EL": not isinstance(objective.method, EL),
                "step-function moments": objective.model.traits.smooth is False,
            }
            if fault := next((fault for fault, present in faults.items() if present), None):
                raise ValueError(f"the Bartlett correction does not hold for {fault}; use 'bootstrap' or 'f'")
            return ChiSquare(self.run(bartlett_factor))
        self._check_bootstrap(calibration.resamples)
        lhs, function = (None, None) if contrasts is None else contrasts[:2]
        with precision.float64_scope():
            key = (
                calibration.key
                if precision.is_traced(calibration.key)
                else np.asarray(jax.random.key_data(precision.as_key(calibration.key)))
            )
        count = int(calibration.resamples)
        if self.batch or precision.is_traced(self.objective, lhs, function, key):
            return Resampled(
                self.run(resample, lhs, function, key, np.arange(count), effort=Effort.FULL).statistic
            )
        entries = self.num_rows * len(self.objective.estimate.varies)
        most = max(1, _RESAMPLED_AT_ONCE // entries)  # Parts use every core, and leave gaps for Ctrl-C.

        def attempt(effort: Effort, chosen: Any) -> Resamples:
            indices = np.arange(count)[chosen]
            # The few that are tried again go in tables of one size, so that they compile once.
            size = None if isinstance(chosen, slice) else min(most, _RETRIED_AT_ONCE)

            def table(start: int, stop: int) -> tuple:
                return self.objective, lhs, function, key, padded_chunk(indices, start, size or stop - start)

            return run_shared(resample, table, len(indices), size or most, entries, effort=effort)

        # Moments of deficient rank would leave every resample undecided.
        first = Effort.PLAIN if self.objective.estimate.varies.all() else Effort.FULL
        return Resampled(each_until_decided(attempt, first=first).statistic)

    def _check_bootstrap(self, resamples: int) -> None:
        if not isinstance(resamples, int | np.integer) or not 1 <= resamples <= _MOST_RESAMPLES:
            raise ValueError(
                f"resamples must be a whole number from 1 to {_MOST_RESAMPLES}, not {resamples!r}"
            )
        if isinstance(self.objective.method, GMM | Extended):
            raise ValueError(
                "the bootstrap does not hold for GMM or extended EL, which depend on θ̂; use method='el'"
            )
        counts = self.objective.model.sampling.counts
        if (
            self.total_count is not None
            and not precision.is_traced(counts)
            and (np.asarray(counts) % 1).any()
        ):
            raise ValueError(
                "the bootstrap resamples rows, so counts must be whole; are they sampling_weights?"
            )
