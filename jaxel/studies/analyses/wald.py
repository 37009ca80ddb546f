"""Tests and intervals from an estimate and its covariance."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxel.inference.calibration import Reference
from jaxel.inference.hypothesis import Contrasts
from jaxel.runtime.arrays import product
from jaxel.runtime.implicit import solve_square
from jaxel.runtime.precision import AnyArray, is_traced
from jaxel.studies.analyses.base import Analysis, Findings, Reported
from jaxel.studies.analyses.of_model import contrast_slopes, contrast_value


def accepts(reference: Reference, statistic: Any, df: Any, most_df: int, alpha: Any) -> Any:
    """By critical values where they are constants, since a p-value would cost more than a solve."""
    if is_traced(getattr(reference, "size", None)):
        return reference.tail(statistic, df) > alpha
    by_df = [reference.critical(alpha, count) for count in range(1, most_df + 1)]
    return statistic <= jnp.stack([jnp.zeros_like(by_df[0]), *by_df])[df]


def wald_findings(
    analysis: Analysis,
    target: Reported,
    contrasts: Contrasts,
    params: Float[AnyArray, " p"],
    cov: Float[AnyArray, "p p"],
    each: Reference | None,
    joint: Reference | None,
) -> Findings:
    """`each` judges one entry of the target and `joint` all of them. Either may be left out."""
    estimate, slopes = contrast_value(contrasts, params), contrast_slopes(contrasts, params)
    cov = product(product(slopes, cov), slopes.T)
    errors, k = jnp.sqrt(cov.diagonal()), len(estimate)
    quantities, of_all = {"estimate": estimate, "std_error": errors}, {}
    if each and analysis.needs("lower", "upper", "length"):
        half = errors * each.critical(analysis.alpha, 1) ** 0.5
        quantities |= {"lower": estimate - half, "upper": estimate + half}

    def judge(quantity: str, reference: Reference, statistic: Array, df: int) -> Array:
        if quantity == "p_value":
            return reference.tail(statistic, df)
        accepted = accepts(reference, statistic, df, df, analysis.alpha)
        return jnp.where(jnp.isnan(statistic), jnp.nan, accepted == (quantity == "covered"))

    for quantity in filter(analysis.needs, ["covered", "rejected", "p_value"]):
        gap = estimate - (analysis.truth if quantity == "covered" else analysis.null)(target)
        # With no spread, the interval is the estimate alone.
        z = jnp.where(gap == 0, 0, gap / errors)
        if each:
            quantities[quantity] = judge(quantity, each, z**2, 1)
        if joint:
            statistic = product(z, solve_square(cov / jnp.outer(errors, errors), z))
            of_all[quantity] = judge(quantity, joint, statistic, k)
    return Findings(target, quantities, joint=of_all)
