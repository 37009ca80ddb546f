"""What `jaxel.sample` returns."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

import jaxel
from jaxel.bayes import evidence
from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.diagnostics import tail_ess
from jaxel.bayes.host import Key, conduct
from jaxel.bayes.importance import Weighted
from jaxel.bayes.prior import Prior
from jaxel.bayes.ties import cells_of
from jaxel.models import views
from jaxel.runtime import precision
from jaxel.runtime.batches import if_needed
from jaxel.runtime.checks import check_level, suggestion
from jaxel.runtime.compiling import stepwise
from jaxel.runtime.precision import AnyArray, is_traced, numpy_for
from jaxel.runtime.text import html_table

if TYPE_CHECKING:
    import pandas as pd
    import xarray

    from jaxel.bayes.recovery import Redrawn

_ESTIMATORS = ("importance", "chib_jeliazkov")


class MixingWarning(UserWarning):
    """The sampler has not explored the posterior well enough to describe it."""


class Trace(NamedTuple):
    """What the evidence is computed from, in the sampler's own coordinates."""

    target: StandardPosterior
    z: Float[Array, "draws p"]
    log_density: Float[Array, " draws"]
    weighted: Weighted | None
    key: Key
    redrawn: "Redrawn | None"


@stepwise("method")
def _evidence_of(trace: Trace, ess: Float[Array, " p"], method: str) -> evidence.Evidence:
    def afresh(key: Key) -> evidence.Evidence:
        if method == "chib_jeliazkov":
            return evidence.by_chib_jeliazkov(trace.target, trace.z, trace.log_density, ess.min(), key)
        if trace.weighted is not None:
            return evidence.of_weights(trace.target, trace.weighted)
        return evidence.by_importance(trace.target, trace.z, key)

    if trace.redrawn is None:
        return afresh(trace.key)
    happened, *known = trace.redrawn
    return if_needed(~happened, afresh, trace.key, known[_ESTIMATORS.index(method)])


_marginal_density = jax.jit(Prior.marginal_density, static_argnums=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """Draws from a posterior, with their diagnostics. Vectors are in the order of `names`.

    Attributes:
        draws: Equally weighted, of shape `(chains, draws, p)`.
        ess: The bulk effective sample size. For a weighted sampler, that of the importance weights, up to
            the number of draws.
        rhat: Rank-normalised split R-hat. Above 1.01, the chains disagree. For a weighted sampler it is
            NaN, because resampled draws always look well mixed.
        pareto_k: For a weighted sampler, the tail index of the weights. Above 0.7 they are unreliable.
        divergences: Hamiltonian transitions that left the support or lost their energy. They are rejections.
        solver_failures: Proposals at which the moments were not finite or the solver reached no verdict.
            They are rejections too.
        acceptance_rate: The mean acceptance probability.
        step_size: Each chain's, in units of the posterior's spread.
        inlier_probabilities: From `sample_robust`, each row's.
        redrawn: Whether the sampler missed mass or mixed badly, so that the draws come from independence
            chains that propose from a mixture. `divergences` and `step_size` still describe the sampler.
        status: A `jaxel.Status`. Only a traced call can have failed, and then the draws are NaN.
    """

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    sampler: str = dataclasses.field(metadata={"static": True})
    draws: Float[AnyArray, "*batch chains draws p"]
    ess: Float[AnyArray, "*batch p"]
    rhat: Float[AnyArray, "*batch p"]
    pareto_k: Any = None
    divergences: Any = 0
    solver_failures: Any = 0
    acceptance_rate: Any = None
    step_size: Any = None
    inlier_probabilities: Any = None
    status: Any = 0
    rows_dropped: Any = 0
    notes: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    redrawn: Any = False
    _trace: Trace | None = None

    @property
    def mean(self) -> Float[AnyArray, "*batch p"]:
        return self.draws.mean((-3, -2))

    @property
    def sd(self) -> Float[AnyArray, "*batch p"]:
        return self.draws.std((-3, -2), ddof=1)

    @property
    def ess_tail(self) -> Float[AnyArray, " p"]:
        """The effective sample size of the 5% and 95% quantiles. For a weighted sampler, `ess`."""
        if self.pareto_k is not None:
            return self.ess
        return precision.call(functools.partial(conduct, tail_ess), self.draws)

    def quantile(self, probability: Any) -> Float[AnyArray, "..."]:
        """Of each parameter. Several probabilities add a last axis."""
        numpy = numpy_for(self.draws, probability)
        values = numpy.quantile(self.draws, numpy.asarray(probability), axis=(-3, -2))
        return numpy.moveaxis(values, 0, -1) if np.ndim(probability) else values

    def interval(self, level: float = 0.95) -> Float[AnyArray, "*batch p 2"]:
        """Central credible intervals. For a quantile of tied data, they hold each value that they near."""
        check_level(level)
        ends = self.quantile([(1 - level) / 2, (1 + level) / 2])
        cells = self._trace and cells_of(self._trace.target.model)
        return cells.widened(ends) if cells else ends

    def evidence(self, method: str = "importance") -> evidence.Evidence:
        """The log marginal likelihood and its Monte Carlo error, by `"importance"` or `"chib_jeliazkov"`.

        It needs a proper prior. One given as a function must be normalised.
        """
        if method not in _ESTIMATORS:
            raise ValueError(f"unknown method {method!r}: {suggestion(str(method), _ESTIMATORS)}")
        if self._trace is None or self.draws.ndim > 3:
            raise ValueError(
                "a robust posterior has no marginal likelihood, nor has one of data that do not vary in "
                "every direction, and a batch gives it only inside vmap"
            )
        self._trace.target.prior.require_proper(self.names, "the marginal likelihood")
        return precision.call(functools.partial(conduct, _evidence_of, method=method), self._trace, self.ess)

    @functools.cached_property
    def _evidence(self) -> Any:
        return self.evidence()

    @property
    def log_marginal_likelihood(self) -> Float[AnyArray, ""]:
        """The log of the integral of prior × Π p_i. See `evidence`."""
        return self._evidence.log_marginal_likelihood

    @property
    def log_marginal_likelihood_mcse(self) -> Float[AnyArray, ""]:
        return self._evidence.mcse

    def prior_density(self, name: str, points: Any) -> Float[AnyArray, " m"] | None:
        """One parameter's marginal prior density at a vector of `points`.

        It is None for a prior that is flat, a function, or joint but not normal, and for `sample_robust`.
        """
        if name not in self.names:
            raise ValueError(f"{name!r} is not a parameter: {suggestion(str(name), self.names)}")
        if self._trace is None or not (prior := self._trace.target.prior).terms:
            return None
        entry, points = self.names.index(name), precision.as_numbers(points, "points").ravel()
        return precision.call(lambda prior, points: _marginal_density(prior, entry, points), prior, points)

    def quantile_lines(self, along: Any = None) -> views.QuantileLines:
        """For a quantile regression, the numbers behind `plots.quantile_lines`, at the posterior mean."""
        return views.quantile_lines(self._trace and self._trace.target.model, self.mean, along)

    def plot(self, ax: Any = None, kind: str | None = None, **options: Any) -> Any:
        """Draws `"densities"`, `"intervals"`, `"pairs"`, `"traces"` or `"quantile_lines"` of `jaxel.plots`.

        The default is the densities, or the intervals for over nine parameters or for several on one `ax`.
        `options` go to that function, whose axes are returned.
        """
        return jaxel.plots.kinds.of_posterior(self, ax, kind, options)

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each parameter."""
        import pandas as pd

        lower, upper = self.interval(level).T
        columns = {"mean": self.mean, "sd": self.sd, "lower": lower, "upper": upper, "ess": self.ess}
        columns |= (
            {"ess_tail": self.ess_tail, "rhat": self.rhat}
            if self.pareto_k is None
            else {"pareto_k": self.pareto_k}
        )
        return pd.DataFrame(columns, index=list(self.names))

    def to_xarray(self) -> "xarray.Dataset":
        """A variable for each name, with the dimensions `chain` and `draw`, as ArviZ expects."""
        import xarray

        draws = np.asarray(self.draws)
        variables = {name: (("chain", "draw"), draws[..., j]) for j, name in enumerate(self.names)}
        return xarray.Dataset(
            variables, {"chain": range(len(draws)), "draw": range(draws.shape[1])}, {"sampler": self.sampler}
        )

    def _has_table(self) -> bool:
        if is_traced(self.draws) or self.draws.ndim > 3:
            return False
        return bool(np.isfinite(np.asarray(self.draws)).any())

    def _rounded(self) -> tuple["pd.DataFrame", str]:
        """The summary as text, and a line about the sampler."""
        chains, draws, _ = self.draws.shape
        summary = self.summary().rename(columns={"lower": "2.5%", "upper": "97.5%"})

        def as_text(row: "pd.Series") -> "pd.Series":
            if math.isnan(row["sd"]):
                return type(row)(dict.fromkeys(row.index, "-"))
            decimals = max(0, 2 - math.floor(math.log10(row["sd"] or 1)))  # Three digits of the sd.
            number = f"{{:.{decimals}f}}" if decimals < 10 and row["sd"] < 1e9 else "{:.4g}"
            forms = {"ess": "{:.0f}", "ess_tail": "{:.0f}", "rhat": "{:.3f}", "pareto_k": "{:.2f}"}
            return type(row)({name: forms.get(name, number).format(value) for name, value in row.items()})

        facts = [
            f"{chains} chains of {draws} draws"
            if self.pareto_k is None
            else f"{chains * draws} resampled draws"
        ]
        if self.redrawn:
            facts += ["redrawn from a mixture after a search for missed mass"]
        elif self.sampler in ("hmc", "nuts"):
            facts += [f"{self.divergences} divergences"]
        facts += [f"{self.solver_failures} solver failures"] * bool(self.solver_failures)
        facts += [f"{self.rows_dropped} rows dropped as missing"] * bool(self.rows_dropped)
        return summary.apply(as_text, axis=1), f"{self.sampler}: {', '.join(facts)}"

    def __repr__(self) -> str:
        if not self._has_table():
            return f"Posterior({', '.join(self.names)}; draws of shape {self.draws.shape})"
        table, facts = self._rounded()
        return "\n".join([table.to_string(), facts, *self.notes])

    def _repr_html_(self) -> str | None:
        if not self._has_table():
            return None
        table, facts = self._rounded()
        return html_table(facts, [["", *table.columns], *table.itertuples()], self.notes)
