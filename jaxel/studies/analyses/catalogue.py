"""The models that a config can name: how each is built from columns, and what it estimates."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxel import models, npmle
from jaxel.models.likelihood import Likelihood

ROW_OPTIONS = ("counts", "sampling_weights", "cluster")


class Entry(NamedTuple):
    build: Callable[..., Any]
    """Of the options of `Model`, then the data's columns, then its own settings."""
    truth: Callable[..., Any]
    """Of the source's `truth`, and the same settings."""
    columns: tuple[str, ...] = ()
    """Their usual names, if there are several."""
    parameter: str | None = None
    """The one of interest, if the others are nuisances."""
    takes_formula: bool = False
    takes_support: bool = False


def _plain(
    build: Callable[..., Likelihood], name: str, columns: tuple[str, ...] = (), **fields: Any
) -> Entry:
    def truth(known: Callable[..., Any]) -> Any:
        values = {kind: known(kind) for kind in ("mean", "variance", "correlation")}
        return None if values.get(name) is None else values

    if columns:
        return Entry(lambda options, x, y: build(x, y, **options), truth, columns, **fields)
    return Entry(lambda options, x: build(x, **options), truth, **fields)


def _of_means(
    build: Callable[..., Likelihood], truth: Callable[..., Any], *columns: str, **fields: Any
) -> Entry:
    """A study examines the textbook method, so these have no support unless the config asks for it."""

    def of_one(options: dict, x: Any, support: Any = False) -> Likelihood:
        return build(x, support=support, **options)

    def of_two(options: dict, x: Any, y: Any, support: Any = False) -> Likelihood:
        return build(x, y, support=support, **options)

    return Entry(
        of_two if columns else of_one,
        lambda known, support=False: truth(known),
        columns,
        takes_support=True,
        **fields,
    )


def _levels(quantile: Any) -> list[float]:
    return [float(level) for level in (quantile if isinstance(quantile, list) else [quantile])]


def _quantile(options: dict, x: Any, quantile: Any = 0.5, bandwidth: Any = None) -> Likelihood:
    levels = _levels(quantile)
    return models.quantile(x, levels if len(levels) > 1 else levels[0], bandwidth, **options)


def _true_quantile(known: Callable[..., Any], quantile: Any = 0.5, bandwidth: Any = None) -> Any:
    values = [known("quantile", level) for level in _levels(quantile)]
    return None if any(value is None for value in values) else values


def _regression(
    options: dict, formula: str, data: Any, family: str = "gaussian", offset: Any = None
) -> Likelihood:
    return models.regression(formula, data, family, offset, **options)


def _iv(options: dict, formula: str, data: Any, offset: Any = None) -> Likelihood:
    return models.iv(formula, data, offset=offset, **options)


def _true_line(known: Callable[..., Any], family: str = "gaussian", offset: Any = None) -> Any:
    return known("coefficients") if str(family).lower() == "gaussian" and offset is None else None


def _quantile_regression(options: dict, formula: str, data: Any, quantile: Any = 0.5) -> Likelihood:
    return models.quantile_regression(formula, data, _levels(quantile), **options)


def _true_quantile_lines(known: Callable[..., Any], quantile: Any = 0.5) -> Any:
    lines = {level: known("quantile_coefficients", level) for level in _levels(quantile)}
    if any(line is None for line in lines.values()):
        return None
    label = "{}[{:g}]" if len(lines) > 1 else "{}"
    return {label.format(name, level): value for level, line in lines.items() for name, value in line.items()}


def _censored_mean(
    options: dict, time: Any, event: Any, horizon: Any = None, beyond: Any = None
) -> Likelihood:
    if horizon is not None and beyond is not None:
        raise ValueError("give horizon for a restricted mean or beyond for a probability, not both")
    of: Any = None if horizon is None else functools.partial(jnp.minimum, horizon)
    return npmle.censored_mean(time, event, of if beyond is None else lambda t: t > beyond, **options)


def _true_censored_mean(known: Callable[..., Any], horizon: Any = None, beyond: Any = None) -> Any:
    if beyond is not None:
        return known("survival", beyond)
    return known("mean") if horizon is None else known("restricted_mean", horizon)


def _true_difference(known: Callable[..., Any]) -> Any:
    """For two columns of one distribution."""
    if (mean := known("mean")) is None or mean.size > 2:
        return None
    first, second = mean.ravel()[0], mean.ravel()[-1]
    return {"mean": first, "difference": second - first}


MODELS = {
    "mean": _of_means(models.mean, lambda known: known("mean")),
    "conditional_mean": _of_means(models.conditional_mean, lambda known: None, "x", "where"),
    "variance": _plain(models.variance, "variance", parameter="variance"),
    "skewness": _plain(models.skewness, "skewness", parameter="skewness"),
    "kurtosis": _plain(models.kurtosis, "kurtosis", parameter="kurtosis"),
    "correlation": _plain(models.correlation, "correlation", ("x", "y"), parameter="correlation"),
    "two_sample": _of_means(models.two_sample, _true_difference, "x", "y", parameter="difference"),
    "quantile": Entry(_quantile, _true_quantile),
    "regression": Entry(_regression, _true_line, takes_formula=True),
    "iv": Entry(_iv, _true_line, takes_formula=True),
    "quantile_regression": Entry(_quantile_regression, _true_quantile_lines, takes_formula=True),
    "censored_mean": Entry(_censored_mean, _true_censored_mean, ("time", "event")),
}
