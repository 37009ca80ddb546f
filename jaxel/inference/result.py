"""`Fit`: an estimate, and the questions that can be put to it."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float, Int

import jaxel
from jaxel.dual.divergences import ET
from jaxel.inference import curves, implied, summary
from jaxel.inference.fitted import Calibration, Fitted
from jaxel.inference.hypothesis import Contrasts, read_contrasts, read_hypothesis, read_pair
from jaxel.inference.intervals import boundary, intervals, pieces
from jaxel.inference.testing import HypothesisTest, hypothesis_test, overidentification_test, zero_tests
from jaxel.models import views
from jaxel.runtime.precision import AnyArray, is_traced, numpy_for
from jaxel.runtime.status import DECLINED, Status
from jaxel.runtime.text import html_table, text_table

if TYPE_CHECKING:
    import pandas as pd


class PiecesWarning(UserWarning):
    """An interval encloses a confidence set that has gaps."""


def _root_diagonal(covariance: Float[AnyArray, "*batch p p"]) -> Float[AnyArray, "*batch p"]:
    return covariance.diagonal(0, -2, -1) ** 0.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """The result of `jaxel.fit`, or with a leading axis on every array, of `jaxel.fit_many`.

    Arrays list the parameters in the order of `names`. After a failure their numbers are NaN.

    Tests, intervals, sets and regions take these options:

    - `calibration`: `"auto"`, `"chi2"`, `"f"`, `"bartlett"`, `"bootstrap"` or `"conservative"`. By default it
      is the fit's own. One whose theory does not hold for the question is refused.
    - `resamples` and `key`: for the bootstrap.

    Under `"auto"`, a parameter that the data cannot test has NaN wherever every parameter is listed, and a
    line in `notes`. A question that names it raises a `ValueError`, or in a batch or a trace has a status.
    """

    _fitted: Fitted

    def _unless_failed(self, values: AnyArray) -> AnyArray:
        converged = self.status == Status.CONVERGED
        return numpy_for(values).where(
            converged.reshape(converged.shape + (1,) * (values.ndim - converged.ndim)), values, np.nan
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self._fitted.objective.model.names

    @property
    def status(self) -> Int[AnyArray, "*batch"]:
        """A `jaxel.Status`, as an integer."""
        return self._fitted.objective.estimate.status

    @property
    def notes(self) -> tuple[str, ...]:
        """Which parameters cannot be tested and why, and what the model says about these data."""
        return summary.notes(self._fitted, Calibration())

    @property
    def calibration(self) -> str:
        """For the standard errors, and for questions that name no other."""
        return self._fitted.calibration

    @property
    def params(self) -> Float[AnyArray, "*batch p"]:
        return self._unless_failed(self._fitted.objective.estimate.params)

    @property
    def cov(self) -> Float[AnyArray, "*batch p p"]:
        """The sandwich (G'S⁻¹G)⁻¹ / n, which the calibration `"auto"` corrects for leverage.

        For step functions, G is the slope over about that spread.
        """
        return self._fitted.covariance(Calibration())

    @property
    def std_errors(self) -> Float[AnyArray, "*batch p"]:
        return _root_diagonal(self.cov)

    def _needs_derivatives(self, what: str) -> None:
        if self._fitted.objective.model.traits.smooth is False:
            raise ValueError(f"{what} need smooth moments; use std_errors")

    @property
    def implied_std_errors(self) -> Float[AnyArray, "*batch p"]:
        """From the uncorrected sandwich, with G and S averaged under `probabilities`."""
        self._needs_derivatives("implied standard errors")
        return _root_diagonal(self._unless_failed(self._fitted.run(implied.implied_covariance)))

    @property
    def robust_cov(self) -> Float[AnyArray, "*batch p p"]:
        """A covariance that holds even if no θ satisfies all the moments. It needs ETEL or ET."""
        objective = self._fitted.objective
        if not objective.overidentified:
            return self.cov
        self._needs_derivatives("robust standard errors")
        if not isinstance(objective.method, ET):
            raise ValueError("errors that hold under misspecification need method='etel' or 'et'")
        return self._unless_failed(self._fitted.run(implied.robust_covariance))

    @property
    def robust_std_errors(self) -> Float[AnyArray, "*batch p"]:
        return _root_diagonal(self.robust_cov)

    @property
    def probabilities(self) -> Float[AnyArray, "*batch n"]:
        """The implied probability of each row (its count included), or of each cluster or block."""
        return self._unless_failed(
            self._fitted.run(implied.implied_probabilities)[0][..., : self._fitted.num_rows]
        )

    def probabilities_under(self, hypothesis: Any = None, **equations: Any) -> Float[AnyArray, "*batch n"]:
        """As `probabilities`, at the estimate under a hypothesis, which is given as for `test`."""
        test, fitted = self.test(hypothesis, **equations | {"calibration": "chi2"}), self._fitted
        if not fitted.batch and not is_traced(test) and test.status == Status.INFEASIBLE:
            raise ValueError("no positive weights satisfy this hypothesis; try one nearer the estimate")
        objective = fitted.objective.replace(params=test.params, status=test.status)
        return Fit(dataclasses.replace(fitted, objective=objective)).probabilities

    @property
    def averaged_rows(self) -> Float[np.ndarray, "n p"] | None:
        """For one fit of `models.mean`, its observations. Otherwise None."""
        return None if self._fitted.batch else views.averaged_rows(self._fitted.objective.model)

    @property
    def row_counts(self) -> Float[np.ndarray, " n"] | None:
        """For one fit with counts and no clusters, how many observations share each of `probabilities`."""
        return None if self._fitted.batch else views.row_counts(self._fitted.objective.model)

    @property
    def multiplier(self) -> Float[AnyArray, "*batch q"]:
        """λ at the estimate. For every method, rows with a larger λ'g weigh less."""
        return self._unless_failed(self._fitted.run(implied.implied_probabilities)[1])

    @property
    def overidentification(self) -> HypothesisTest:
        """The likelihood ratio test that all the moments hold; for GMM, Hansen's J."""
        return self.overidentification_test()

    def overidentification_test(self, kind: str = "lr", **calibration: Any) -> HypothesisTest:
        """The `"lr"`, `"lm"` or `"j"` test that all the moments hold, on rank - p degrees of freedom."""
        return overidentification_test(self._fitted, kind, Calibration(**calibration))

    def test(
        self,
        hypothesis: Any = None,
        *,
        lhs: Any = None,
        rhs: Any = None,
        alternative: str = "two-sided",
        **calibration: Any,
    ) -> HypothesisTest:
        """The likelihood ratio test, with the parameters that the hypothesis leaves free profiled out.

        Args:
            hypothesis: A value of the whole θ, a dict of values by name, or text such as `"a = b = 0"`,
                `"a = 2 * b, c = -1"` or `"a / b = 3"`.
            lhs: Instead, the hypothesis `lhs @ θ = rhs`, or `lhs(θ) = rhs` for a smooth function.
            rhs: By default 0.
            alternative: For one equation, `"greater"` or `"less"` tests by the statistic's signed root.
            **calibration: `calibration`, `resamples` and `key`.
        """
        contrasts, values = read_hypothesis(hypothesis, lhs, rhs, self._fitted.layout)
        return hypothesis_test(self._fitted, contrasts, values, alternative, Calibration(**calibration))

    def p_values(self, **calibration: Any) -> Float[AnyArray, "*batch p"]:
        """For each parameter being 0, as in `summary`. The tests share one call, and the cores."""
        p_values, status = zero_tests(self._fitted, Calibration(**calibration))
        self._fitted.check(status, lambda index: f"the test of {self.names[index]!r} failed")
        return p_values

    def confint(
        self, which: Any = None, level: float = 0.95, *, simultaneous: bool = False, **calibration: Any
    ) -> Float[AnyArray, "... 2"]:
        """Profile intervals. An end may be infinite. A set in pieces is enclosed, with a `PiecesWarning`.

        Args:
            which: By default every parameter. A name, text such as `"a - b"` or `"a / b"`, a vector of
                coefficients or a function of θ gives one interval; a list or a matrix gives several.
            level: The chance of covering.
            simultaneous: Makes `level` the chance that all the intervals cover at once.
            **calibration: `calibration`, `resamples` and `key`.
        """
        ends, status, contrasts = self._intervals(which, level, simultaneous, Calibration(**calibration))
        if which is not None or is_traced(status) or np.isin(status, DECLINED).all():
            self._fitted.check_testable(status, contrasts)
        return ends[..., 0, :] if contrasts.is_scalar else ends

    def _intervals(
        self, which: Any, level: float, simultaneous: bool, calibration: Calibration
    ) -> tuple[Float[AnyArray, "*batch k 2"], Int[AnyArray, "*batch k 2"], Contrasts]:
        fitted = self._fitted
        contrasts = read_contrasts(which, fitted.layout)
        ends, in_pieces, status = intervals(fitted, contrasts, level, calibration, simultaneous)

        def label(index: int) -> str:
            if which is None:
                return repr(self.names[index])
            return repr(which) if isinstance(which, str) else f"entry {index}"

        fitted.check(
            status,
            lambda index: f"the {('lower', 'upper')[index % 2]} end for {label(index // 2)} was not found",
        )
        if not is_traced(in_pieces) and in_pieces.any():
            labels = ", ".join(
                map(label, np.flatnonzero(in_pieces.reshape(-1, ends.shape[-2]).any(0)).tolist())
            )
            message = f"the set for {labels} is in pieces, which this interval encloses; see confidence_set"
            warnings.warn(message, PiecesWarning, stacklevel=3)
        return ends, status, contrasts

    def confidence_set(
        self, which: Any = None, level: float = 0.95, *, robust: bool = False, **calibration: Any
    ) -> list[tuple[float, float]]:
        """The values of one parameter or function that the test accepts, as a list of `(lower, upper)`.

        With `robust` it holds however weak the instruments are, provided that the other parameters are well
        identified: the statistic keeps its minimum, and has rank - p + 1 degrees of freedom. The list is
        then empty if no value fits the moments.
        """
        return pieces(
            self._fitted,
            read_contrasts(which, self._fitted.layout),
            level,
            Calibration(**calibration),
            robust,
        )

    def region(
        self,
        first: Any = None,
        second: Any = None,
        level: float = 0.95,
        *,
        points: int = 100,
        **calibration: Any,
    ) -> Float[AnyArray, "points 2"]:
        """Points in order round the joint region for two parameters or functions, the rest profiled out.

        Each is the region's end along a ray from the estimate, and is infinite if there is none.
        """
        return boundary(
            self._fitted,
            read_pair(first, second, self._fitted.layout),
            level,
            Calibration(**calibration),
            points,
        )

    def ellipse(
        self, first: Any = None, second: Any = None, level: float = 0.95, *, points: int = 100
    ) -> Float[AnyArray, "points 2"]:
        """Points round Wald's ellipse, with the F quantile that makes it Hotelling's for two means."""
        return curves.ellipse(self._fitted, read_pair(first, second, self._fitted.layout), level, points)

    def profile(
        self, which: Any = None, values: Any = None, level: float = 0.95, **calibration: Any
    ) -> curves.Profile:
        """The statistic for one parameter or function at `values`, by default around its interval."""
        contrasts = read_contrasts(which, self._fitted.layout)
        return curves.profile(self._fitted, contrasts, values, level, Calibration(**calibration))

    def quantile_lines(self, along: Any = None) -> views.QuantileLines:
        """For one fit of a quantile regression, the numbers behind `plots.quantile_lines`."""
        return views.quantile_lines(self._fitted.objective.model, self.params, along)

    def plot(self, ax: Any = None, kind: str | None = None, **options: Any) -> Any:
        """Draws `"profile"`, `"intervals"`, `"region"`, `"weights"` or `"quantile_lines"` of `jaxel.plots`.

        The default is each parameter's profile, or the intervals for a batch, for over nine parameters, or
        for several on one `ax`. `options` go to that function, whose axes are returned.
        """
        return jaxel.plots.kinds.of_fit(self, ax, kind, options)

    def summary(self, level: float = 0.95, **calibration: Any) -> "pd.DataFrame":
        """Each parameter's `estimate`, `std_error`, `lower`, `upper`, and the `p_value` for its being 0.

        `attrs` has the method, the rows used and dropped, the status and any notes. A batch has a row for
        each fit and parameter, with the columns `q_value` and `status`.
        """
        ends = self._intervals(None, level, False, Calibration(**calibration))[0]
        columns = {
            "estimate": self.params,
            "std_error": _root_diagonal(self._fitted.covariance(Calibration(**calibration))),
            "lower": ends[..., 0],
            "upper": ends[..., 1],
        }
        return summary.as_frame(self._fitted, columns, Calibration(**calibration))

    def __repr__(self) -> str:
        batch = f"{self._fitted.batch[0]} fits; " if self._fitted.batch else ""
        return f"Fit({batch}method {summary.method_name(self._fitted)}; parameters {', '.join(self.names)})"

    def _cells(self) -> tuple[str, list[list[str]], list[str]]:
        fitted = self._fitted
        if is_traced(fitted):
            return repr(self), [], []
        if fitted.batch:
            codes, counts = np.unique(self.status, return_counts=True)
            return repr(self), [], [f"{n}: {Status(c).message}" for c, n in zip(codes, counts, strict=True)]
        return summary.as_cells(fitted)

    def __str__(self) -> str:
        return text_table(*self._cells())

    def _repr_html_(self) -> str:
        return html_table(*self._cells())
