"""`jaxel.fit` and `jaxel.fit_many`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxel.inference.calibration import known_calibration
from jaxel.inference.estimate import find_estimate, is_smooth
from jaxel.inference.fitted import Fitted
from jaxel.inference.objective import Estimate, FitMethod, Objective, as_fit_method
from jaxel.inference.result import Fit
from jaxel.models.jumps import may_jump
from jaxel.models.likelihood import Likelihood, check_is_likelihood
from jaxel.models.model import Model
from jaxel.runtime import precision
from jaxel.runtime.checks import check_finite
from jaxel.runtime.data import as_rows, count_rows, is_frame
from jaxel.runtime.execute import Each, Effort, run_many, run_one
from jaxel.runtime.status import NumericalError, Status


def _total_count(model: Model) -> Any:
    counts = model.sampling.counts
    return None if counts is None or model.sampling.clustered else counts.sum(-1)


def _explain(model: Model, padded: Model, estimate: Estimate) -> None:
    """Raises the error that best says why there is no estimate."""
    status, names = Status(int(estimate.status)), model.names
    where = ", ".join(f"{name} = {value:.6g}" for name, value in zip(names, estimate.params, strict=True))
    if status == Status.TOO_FEW_ROWS:
        size = model.num_independent_rows if _total_count(model) is None else _total_count(model)
        units = "clusters or blocks" if model.sampling.clustered else "rows"
        raise ValueError(
            f"too few observations: {len(estimate.varies)} moments need more than {size:g} {units}"
        )
    if model.traits.diagnose:
        model.traits.diagnose(model)
    if status == Status.NON_FINITE:
        with precision.float64_scope():
            check_finite(
                precision.cast(model, np.float64).rows(jax.numpy.asarray(estimate.params)).g,
                f"at {where}, the moment function",
            )
        raise ValueError(f"the moment function has no finite derivative at {where}; give another init")
    if status == Status.UNIDENTIFIED:
        loose = ", ".join(
            repr(name) for name, known in zip(names, estimate.identified, strict=True) if not known
        )
        ties = "" if padded.traits.smooth else ". With step functions, the data may have too many ties there"
        raise ValueError(
            f"the moments do not identify {loose} at {where}: they do not depend on it, or only as they "
            f"do on other parameters. Remove it, add moments or give another init{ties}"
        )
    if status == Status.INFEASIBLE:
        raise ValueError(
            "no parameter was found at which positive weights balance the moments; the search ended at "
            f"{where}. They may contradict the data or each other. The methods 'euclidean' and 'adjusted' "
            "need no such weights"
        )
    if status in (Status.NO_SOLUTION, Status.DEGENERATE):
        raise ValueError(f"{status.message}. The search ended at {where}")
    raise NumericalError(f"{status.message}. The search ended at {where}")


def fit_traced(likelihood: Likelihood, method: FitMethod, effort: Effort, calibration: str) -> Fitted:
    model = likelihood.equations
    if model.traits.smooth is None and not precision.call(may_jump, model):
        likelihood = likelihood.knowing(smooth=True)
    likelihood = likelihood.under(method)
    estimate = precision.call(functools.partial(find_estimate, method=method, effort=effort), likelihood)
    objective = Objective(precision.cast(likelihood, estimate.params.dtype), estimate, method)
    return Fitted(objective, _total_count(model), model.num_independent_rows, calibration, effort)


def fit(model: Likelihood, method: str | FitMethod = "el", calibration: str = "auto") -> Fit:
    """Estimates θ. The result gives standard errors, tests, intervals and regions.

    With as many moments as parameters, the estimate makes them average 0. With more, it is the best optimum
    found from several distant starts. Eager calls use float64. Under `jit` and `vmap` a failure gives NaN
    and a status, and the estimate is differentiable in the data.

    Args:
        model: A `Model`, such as those of `jaxel.models`.
        method: Any that `solve` takes, `"gmm"` (two-step), `"iterated_gmm"` or `"extended"`.
        calibration: For the standard errors, and for every test, interval and region that names no other.
            `"auto"` corrects for small samples, and declines what the data cannot test. `"chi2"` is the
            large-sample reference, with the plain sandwich.

    Raises:
        ValueError: If there is no estimate, with the reason.
        NumericalError: If the search does not converge.
    """
    check_is_likelihood(model)
    method, calibration = as_fit_method(method), known_calibration(calibration)
    if precision.is_traced(model):
        return Fit(fit_traced(model, method, Effort.FULL, calibration))
    padded, equations = model.under(method).padded(), model.equations
    if equations.traits.smooth is None:
        padded = padded.knowing(smooth=bool(run_one(is_smooth, (padded.equations,))))
    estimate = run_one(find_estimate, (padded,), method=method)
    if int(estimate.status) != Status.CONVERGED:
        _explain(equations, padded.equations, estimate)
    objective = Objective(padded, estimate, method)
    return Fit(Fitted(objective, _total_count(equations), equations.num_independent_rows, calibration))


def fit_many(
    build: Callable[[Any], Likelihood], data: Any, method: str | FitMethod = "el", calibration: str = "auto"
) -> Fit:
    """Fits `build(data[i])` for every i, as one float64 batch on every core.

    Results gain a leading axis, and tests also give `q_value`. A fit that fails has NaN and a status.

    Args:
        build: Makes a model from one problem's data. It is traced, so it must use `jax.numpy` on them.
        data: An array or frame with a problem (a gene, say) in each row, or a dict or tuple of arrays.
        method: As for `fit`.
        calibration: As for `fit`.
    """
    if not callable(build):
        raise ValueError("build must be a function that makes a model from one row of the data")
    method, data = (
        as_fit_method(method),
        as_rows(precision.as_numbers(data, "data") if is_frame(data) else data),
    )
    if precision.is_traced(data):
        raise ValueError("fit_many cannot be traced; inside jit, use jax.vmap of a function that calls fit")
    count_rows(data)
    calibration = known_calibration(calibration)
    built: list[Any] = []

    def varying_leaves(row: Any) -> list[Any]:
        """What is the same for every problem, such as a design matrix, is not copied for each."""
        check_is_likelihood(model := build(row))
        built[:] = *jax.tree.flatten(model), model.equations.num_independent_rows
        return [leaf for leaf in built[0] if precision.is_traced(leaf)]

    with precision.float64_scope():
        try:
            varying = precision.to_numpy(jax.vmap(varying_leaves)(precision.cast(data, np.float64)))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                "build is traced: it must use jax.numpy on its argument, keep shapes fixed, and use the "
                "array form of a regression and not a formula"
            ) from error
    structure: Any
    leaves, structure, num_rows = built
    if not varying:
        raise ValueError("the model that build makes does not depend on its argument")
    each = iter(varying)
    model = structure.unflatten([next(each) if precision.is_traced(leaf) else leaf for leaf in leaves])
    if add_support := model.equations.traits.automatic_support:
        model = add_support(model, model.data)
    leaves, structure = jax.tree.flatten(model.under(method))
    shared = tuple(not any(leaf is one for one in varying) for leaf in leaves)
    marked = structure.unflatten(
        [leaf if same else Each(leaf) for leaf, same in zip(leaves, shared, strict=True)]
    )
    model, estimate = structure.unflatten(leaves), run_many(find_estimate, (marked,), method=method)
    if (
        model.equations.traits.smooth is None
        and len(found := np.unique(estimate.smooth[estimate.status == Status.CONVERGED])) == 1
    ):
        model = model.knowing(smooth=bool(found[0]))
    return Fit(
        Fitted(
            Objective(model, estimate, method),
            _total_count(model.equations),
            num_rows,
            calibration,
            shared=shared,
        )
    )
