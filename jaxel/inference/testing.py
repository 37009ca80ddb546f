"""Tests of hypotheses about θ, and of the moments themselves."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxel.dual.divergences import Divergence
from jaxel.inference.calibration import ChiSquare, Fisher, q_values
from jaxel.inference.fitted import Calibration, Fitted
from jaxel.inference.hypothesis import Contrasts
from jaxel.inference.implied import score_statistics
from jaxel.inference.judges import contrast_loadings, judge_for, tail_of
from jaxel.inference.objective import GMM, Objective
from jaxel.inference.profile import Answer, answer_point
from jaxel.models.catalogue.quantiles import is_quantile
from jaxel.models.ties import sharing_ties
from jaxel.runtime.checks import suggestion
from jaxel.runtime.execute import Effort
from jaxel.runtime.precision import AnyArray, is_traced, numpy_for
from jaxel.runtime.status import Status

_SIDES = {"two-sided": 0, "greater": 1, "less": -1}
_KINDS = ("lr", "lm", "j")
_NEGLIGIBLE = {"chi2": 1e-300, "auto": 1e-100}  # P-values. F reaches them far later than chi-square.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class HypothesisTest:
    """The result of a test, with a leading axis for a batch of fits.

    Attributes:
        statistic: -2 log R at its least under the hypothesis, less its overall least. It is inf if no
            weights satisfy the hypothesis, and NaN after a failure.
        df: Its degrees of freedom.
        p_value: Under `calibration`.
        status: A `jaxel.Status`, as an integer.
        params: The estimate under the hypothesis.
        chi2_p_value: That of the statistic under chi-square, with no correction.
        denominator_df: Of the F distribution that gave the p-value, if one did. It is 0 for an exact test.
    """

    statistic: Float[AnyArray, "*batch"]
    df: Int[AnyArray, "*batch"]
    p_value: Float[AnyArray, "*batch"]
    status: Int[AnyArray, "*batch"]
    params: Float[AnyArray, "*batch p"]
    calibration: str = dataclasses.field(metadata={"static": True})
    chi2_p_value: Float[AnyArray, "*batch"]
    denominator_df: Float[AnyArray, "*batch"]

    @property
    def reference(self) -> str:
        """For one test, what its p-value comes from."""
        if self.calibration != "auto":
            return self.calibration
        if np.isnan(spare := float(self.denominator_df)):
            return "auto: corrected chi2"
        return f"auto: corrected F({self.df}, {spare:.1f})" if spare else "auto: exact binomial"

    @property
    def q_value(self) -> Float[AnyArray, "*batch"]:
        """The least false discovery rate (Benjamini and Hochberg) at which each test of the batch rejects."""
        return q_values(self.p_value)

    def __repr__(self) -> str:
        if np.ndim(self.status) or is_traced(self):
            return f"HypothesisTest(shape {np.shape(self.status)}, calibration {self.calibration!r})"
        verdict = "" if self.status == Status.CONVERGED else f"; {Status(int(self.status)).message}"
        numbers = f"statistic {self.statistic:.4g} on {self.df} df, p = {self.p_value:.4g}"
        beside = "" if self.calibration == "chi2" else f"; chi2 gives {self.chi2_p_value:.4g}"
        return f"{numbers} ({self.reference}{beside}){verdict}"


@functools.partial(jax.jit, static_argnames="effort")
def _answer_with_ties(objective: Objective, flat: Array, wanted: Array, effort: Effort) -> Answer:
    """The test of the `wanted` entries of θ, each of which is the root of one step-function moment."""
    flat = jnp.where(wanted, flat, objective.estimate.params)
    return answer_point(objective.with_model(sharing_ties(objective.model, flat, wanted)), flat, effort)


def profile_at(fitted: Fitted, contrasts: Contrasts, rhs: Float[AnyArray, " k"]) -> Answer:
    lhs, batch, model = contrasts.lhs, len(fitted.batch), fitted.objective.model
    is_quantiles = is_quantile(model)
    if contrasts.function is None and len(lhs) == fitted.num_params:
        # Evaluated directly, so that a value on the hull's very edge is not rounded off it.
        flat = rhs if (lhs == np.eye(len(lhs))).all() else np.linalg.inv(lhs) @ rhs
        one_step = len(lhs) == 1 and not model.traits.smooth and not fitted.objective.overidentified
        if one_step or is_quantiles:
            return fitted.run(_answer_with_ties, flat, np.ones(len(lhs), bool))
        return fitted.run(answer_point, flat)
    if model.traits.heaped and contrasts.function is None:
        wanted = lhs.any(0)
        if wanted.sum() == len(lhs):  # The other quantiles can always balance their own moments.
            return fitted.run(_answer_with_ties, np.linalg.pinv(lhs) @ rhs, wanted)
    answer = fitted.ask(lhs[None], contrasts, rhs[None], np.inf, is_test=True)
    return jax.tree.map(lambda field: field[(slice(None),) * batch + (0,)], answer)


def combined(judged: Any, searched: Any) -> Any:
    """The status of a question. One that cannot be judged has that reason, whatever the search found."""
    return numpy_for(judged, searched).where(judged == Status.CONVERGED, searched, judged)[()]


def hypothesis_test(
    fitted: Fitted,
    contrasts: Contrasts,
    rhs: Float[AnyArray, " k"],
    alternative: str,
    calibration: Calibration,
) -> HypothesisTest:
    if (side := _SIDES.get(str(alternative).lower().replace("_", "-").replace(".", "-"))) is None:
        raise ValueError(f"unknown alternative {alternative!r}: {suggestion(str(alternative), _SIDES)}")
    if side and len(rhs) > 1:
        raise ValueError(f"a one-sided test needs a single equation, not {len(rhs)}")
    judge = judge_for(fitted, calibration, contrasts, jointly=True)
    fitted.check_testable(judge.status, contrasts)
    statistic, params, df, _, _, status = profile_at(fitted, contrasts, rhs)
    fitted.check(status, lambda _: "the test failed")

    verdict = judge.verdict(statistic[..., None], df[..., None], rhs[None])
    status = combined(judge.status, status[..., None])[..., 0][()]
    p_values = [verdict.p_value[..., 0][()], tail_of(ChiSquare(), statistic, df)]
    if side:
        beyond = side * (fitted.run(contrast_loadings, *contrasts[:2])[0][..., 0] - rhs[0]) > 0
        p_values = [numpy_for(p, beyond).where(beyond, p / 2, 1 - p / 2)[()] for p in p_values]
    name, denominator_df = fitted.calibration_name(calibration), verdict.denominator_df[..., 0][()]
    return HypothesisTest(statistic, df, p_values[0], status, params, name, p_values[1], denominator_df)


def zero_tests(
    fitted: Fitted, calibration: Calibration, smallest: float = 0
) -> tuple[Float[AnyArray, "*batch p"], Int[AnyArray, "*batch p"]]:
    """The p-value and status for each parameter being 0. A search stops once its p-value is negligible.

    Those below `smallest` may come back as anything below it.
    """
    p, name, traits = fitted.num_params, fitted.calibration_name(calibration), fitted.objective.model.traits
    contrasts, zeros = Contrasts(np.eye(p)), np.zeros((p, 1))
    if name not in _NEGLIGIBLE:
        tests = [
            hypothesis_test(fitted, Contrasts(row[None]), zeros[0], "two-sided", calibration)
            for row in np.eye(p)
        ]
        stack = numpy_for(tests).stack
        return stack([test.p_value for test in tests], -1), stack([test.status for test in tests], -1)
    judge = judge_for(fitted, calibration, contrasts, jointly=False)
    if p == 1 or traits.heaped:
        answers = [profile_at(fitted, Contrasts(row[None]), zeros[0]) for row in np.eye(p)]
        answer = jax.tree.map(lambda *fields: numpy_for(fields).stack(fields, len(fitted.batch)), *answers)
    else:
        # With instruments, or a user's moments, the profile may fall again after rising that far.
        keeps_rising = traits.working_model is not None and traits.instruments is None
        negligible = max(_NEGLIGIBLE[name], smallest * keeps_rising)
        limit = np.inf if is_traced(judge.status) else judge.limit(negligible)
        if traits.ranges:  # An impossible value, such as a variance of 0, needs no long search.
            limit = np.where([lower < 0 < upper for lower, upper in traits.ranges], limit, 1)
        answer = fitted.ask(contrasts.lhs[:, None], contrasts, zeros, limit, is_test=True)
    return judge.verdict(answer.statistic, answer.df, zeros).p_value, combined(judge.status, answer.status)


def overidentification_test(fitted: Fitted, kind: str, calibration: Calibration) -> HypothesisTest:
    if (kind := str(kind).lower()) not in _KINDS:
        raise ValueError(f"unknown kind of test {kind!r}: {suggestion(kind, _KINDS)}")
    estimate, method = fitted.objective.estimate, fitted.objective.method
    name = fitted.calibration_name(calibration)
    if name == "bootstrap" and kind != "lr":
        raise ValueError("the bootstrap calibrates only the likelihood ratio test, kind='lr'")
    numpy, statistic, judged = numpy_for(estimate), estimate.minimum, None
    if kind != "lr" and not isinstance(method, GMM):
        statistic = fitted.run(score_statistics)[kind == "j"]
    elif isinstance(method, Divergence):
        judged = estimate.minimum if name == "bootstrap" else None  # The resamples are on that scale.
        statistic = fitted.run(_criterion)
    statistic = numpy.where(estimate.status == Status.CONVERGED, statistic, np.nan)[()]
    df = numpy.maximum(estimate.varies.sum(-1) - fitted.num_params, 0)
    reference, chi2_p_value = fitted.reference(calibration, None), tail_of(ChiSquare(), statistic, df)
    p_value = tail_of(reference, statistic if judged is None else judged + 0 * statistic, df)
    spare = reference.size - reference.moments if isinstance(reference, Fisher) else np.nan
    return HypothesisTest(
        statistic, df, p_value, estimate.status, estimate.params, name, chi2_p_value, spare + 0 * df
    )


@jax.jit
def _criterion(objective: Objective) -> Float[Array, ""]:
    method: Divergence = objective.method  # type: ignore[assignment]
    return method.criterion(objective.estimate.minimum, objective.model.rows(objective.estimate.params).size)
