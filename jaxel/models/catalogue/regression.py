"""Linear and generalised linear regression."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float

from jaxel.models.catalogue.design import ColumnSpace, conditioned, read_design, regression_model
from jaxel.models.model import Model
from jaxel.models.traits import POSITIVE, REAL
from jaxel.runtime.arrays import product
from jaxel.runtime.checks import RowError, check_row_multipliers, suggestion, surely
from jaxel.runtime.data import as_vector
from jaxel.runtime.precision import as_numbers, is_traced

_WHOLE = 1e-6  # A response this near a whole number is one, but for rounding.


class _Family(NamedTuple):
    residual: Callable[[Array, Array], Array]
    """Of the response and the linear predictor."""

    rough_link: Callable[[np.ndarray], np.ndarray]
    """Of the responses. Least squares on it gives the start."""

    lowest: float = -np.inf
    highest: float = np.inf
    has_dispersion: bool = False

    variance: Callable[[Array], Array] = jnp.ones_like
    """Of the residual at a linear predictor, up to the dispersion, if the family is true."""

    remedy_for_averages: str | None = None
    """For a family of whole numbers: how to give responses that are averages of them."""


def _logit(y: Array, index: Array) -> Array:
    """y - expit(index), in a form that does not round to 0 for a well-predicted row."""
    return y * jax.nn.sigmoid(-index) - (1 - y) * jax.nn.sigmoid(index)


def _probit(y: Array, index: Array) -> Array:
    log_density = jax.scipy.stats.norm.logpdf(index)
    return y * jnp.exp(log_density - log_ndtr(index)) - (1 - y) * jnp.exp(log_density - log_ndtr(-index))


def _logit_variance(index: Array) -> Array:
    return jax.nn.sigmoid(index) * jax.nn.sigmoid(-index)


def _probit_variance(index: Array) -> Array:
    return jnp.exp(2 * jax.scipy.stats.norm.logpdf(index) - log_ndtr(index) - log_ndtr(-index))


def _shrunk_log(y: np.ndarray) -> np.ndarray:
    return np.log((y + (y.mean() or 1)) / 2)


_FOR_PROPORTIONS = (
    "If it is a proportion of that many trials, give each group two rows: one with response 1 and the "
    "successes as its count, and one with response 0 and the failures. Or give the trials as "
    "sampling_weights, which makes each group one observation"
)
_FOR_RATES = (
    "If it is a rate over that much exposure, give the exposure as sampling_weights, or make the number of "
    "events the response and the log of the exposure the offset"
)
_BINOMIAL = _Family(
    _logit, lambda y: 4 * y - 2, 0, 1, variance=_logit_variance, remedy_for_averages=_FOR_PROPORTIONS
)
_POISSON = _Family(
    lambda y, index: y - jnp.exp(index), _shrunk_log, 0, variance=jnp.exp, remedy_for_averages=_FOR_RATES
)
FAMILIES = {
    "gaussian": _Family(lambda y, index: y - index, lambda y: y),
    "binomial": _BINOMIAL,
    "logit": _BINOMIAL,
    "probit": _BINOMIAL._replace(
        residual=_probit, variance=_probit_variance, rough_link=lambda y: 2.5 * y - 1.25
    ),
    "poisson": _POISSON,
    "quasipoisson": _POISSON._replace(has_dispersion=True),
    "gamma": _Family(lambda y, index: y * jnp.exp(-index) - 1, _shrunk_log, 0),
}


def _linear_predictor(theta: Float[Array, " p"], row: dict[str, Array]) -> Float[Array, ""]:
    return product(row["x"], theta[: len(row["x"])]) + row.get("offset", 0)


@dataclasses.dataclass(frozen=True)
class ResidualMoments:
    """The residual times the instruments `z`, which are the regressors if the row has none."""

    family: str

    def __call__(self, theta: Float[Array, " p"], row: dict[str, Array]) -> tuple[Array, ...]:
        family = FAMILIES[self.family]
        index = _linear_predictor(theta, row)
        residual = family.residual(row["y"], index)
        pearson = [residual**2 * jnp.exp(-index) - theta[-1]] if family.has_dispersion else []
        z = row.get("z", row["x"])
        # Broadcast by a product, whose transpose XLA computes faster than the sum of a short row.
        return z * product(residual[None], jnp.ones((1, len(z)), residual.dtype)), *pearson


@dataclasses.dataclass(frozen=True)
class WorkingModel:
    """The family's own variance function. It only guides the calibration, and need not be true."""

    family: str

    def __call__(
        self, theta: Float[Array, " p"], row: dict[str, Array]
    ) -> tuple[Float[Array, "errors q"], Float[Array, ""]]:
        family, z = FAMILIES[self.family], row.get("z", row["x"])[None]
        variance = jnp.maximum(family.variance(_linear_predictor(theta, row)), jnp.finfo(theta.dtype).tiny)
        if family.has_dispersion:  # A squared Pearson residual has variance about 2 dispersion².
            z = jax.scipy.linalg.block_diag(z, jnp.sqrt(2 * theta[-1] / variance)[None, None])
        return z, variance


@dataclasses.dataclass(frozen=True)
class _SeparationCheck:
    """Looks for the sparsest direction that moves responses at an end of their range, and no others.

    It is compared and pickled by its range, so a model that has been loaded reuses compiled code.
    """

    lowest: float
    highest: float

    def __call__(self, model: Model) -> None:
        from scipy.optimize import linprog

        present = np.asarray(model.row_weights(float)) > 0
        y, x = np.asarray(model.data["y"])[present], np.asarray(model.data["x"])[present]
        side = (y == self.highest) * 1.0 - (y == self.lowest)
        signed = np.c_[x, -x] / np.tile(np.linalg.norm(x, axis=0), 2)
        at_an_end = side[side != 0, None] * signed[side != 0]
        equal = np.vstack([signed[side == 0], at_an_end.sum(0)])
        found = linprog(
            np.ones(signed.shape[1]), -at_an_end, np.zeros(len(at_an_end)), equal, np.r_[0 * equal[1:, 0], 1]
        )
        if found.status == 0:
            shares = abs(np.subtract(*found.x.reshape(2, -1)))
            culprits = np.flatnonzero(shares > 1e-7 * shares.max())
            raise ValueError(
                f"separation: {', '.join(repr(model.names[int(k)]) for k in culprits)} can predict some "
                "responses perfectly, so no finite estimate exists. Remove a regressor, merge its levels, "
                "or remove those rows"
            )


def _check_response(y: Any, family: str) -> None:
    lowest, highest = FAMILIES[family].lowest, FAMILIES[family].highest
    if surely(outside := (y < lowest) | (y > highest)):
        row = int(outside.argmax())
        allowed = "between 0 and 1" if highest == 1 else "non-negative"
        raise RowError(f"a {family} response must be {allowed}, but ", row, f" has {y[row]:g}", brief=True)


def _checked_counts(y: Any, counts: Any, family: str) -> Any:
    """Refuses an average that is counted as many identical rows, which would hide the variation within it.

    Under a trace its count becomes NaN, so that the result has a failed status.
    """
    if counts is None or (remedy := FAMILIES[family].remedy_for_averages) is None:
        return counts
    check_row_multipliers(counts := as_numbers(counts, "counts"), "counts", len(y))
    counts = as_vector(counts, "counts")
    averaged = (abs(y - y.round()) > _WHOLE) & (counts > 1)
    if is_traced(averaged):
        return jnp.where(averaged, jnp.nan, counts)
    if averaged.any():
        row = int(averaged.argmax())
        raise RowError(
            "",
            row,
            f" has the {family} response {y[row]:g} and the count {counts[row]:g}, but counts "
            f"stand for identical rows. {remedy}. If the rows really are identical, repeat them",
            brief=True,
        )
    return counts


def regression(
    formula: Any,
    data: Any,
    family: str = "gaussian",
    offset: Any = None,
    *,
    missing: str = "raise",
    **options: Any,
) -> Model:
    """Regression of a mean, with moments x × residual. The errors' variance may depend on x in any way.

    Args:
        formula: Such as `"y ~ x + C(g)"`. It may call `np`, and has an intercept unless it says `0 +`.
            For the array form, which can be traced, give the response `y` here.
        data: A data frame or a dict of columns. For the array form, the `(n, p)` regressors, to which
            no intercept is added.
        family: `"gaussian"`, `"binomial"` (or `"logit"`), `"probit"`, or with a log link `"poisson"`,
            `"quasipoisson"` (which adds the parameter `dispersion`) or `"gamma"`.
        offset: Added to the linear predictor.
        missing: `"drop"` leaves out rows with a missing value, and `rows_dropped` counts them.
        **options: As for `Model`. With a formula, `counts`, `sampling_weights`, `cluster` and `offset` may
            each be the name of a column.
    """
    if (family := str(family).lower()) not in FAMILIES:
        raise ValueError(f"unknown family {family!r}: {suggestion(family, FAMILIES)}")
    design = read_design(formula, data, None, missing, options, offset)
    if design.instruments is not None:
        raise ValueError("the formula has instruments in brackets; give it to jaxel.models.iv")
    y, (x, names), offset = design.response, design.regressors, design.per_row["offset"]
    _check_response(y, family)
    design.per_row["counts"] = _checked_counts(y, design.per_row["counts"], family)

    basis, init = None, np.zeros(len(names))
    if not design.is_traced:
        basis = ColumnSpace.of(
            design.regressors, rows := design.present_rows(), "regressor", may_single_out=True
        )
        rough = FAMILIES[family].rough_link(np.asarray(y, float)[rows])
        init = basis.least_squares(rough if offset is None else rough - np.asarray(offset)[rows])
    if FAMILIES[family].has_dispersion:
        init, names = np.append(init, 1), [*names, "dispersion"]
    columns = {"y": y, "x": x, "z": conditioned(x, basis), "offset": offset}
    model = regression_model(design, ResidualMoments(family), columns, init, names, options)
    separation = _SeparationCheck(FAMILIES[family].lowest, FAMILIES[family].highest)
    return model.knowing(
        diagnose=None if family == "gaussian" else separation,
        working_model=WorkingModel(family),
        ranges=(*[REAL] * (len(names) - 1), POSITIVE) if FAMILIES[family].has_dispersion else None,
    )
