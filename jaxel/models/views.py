"""What a ready-made model's data and parameters look like together."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxel.models.catalogue.location import deviation
from jaxel.models.catalogue.quantile_regression import QuantileMoments
from jaxel.models.model import Model
from jaxel.runtime.checks import suggestion
from jaxel.runtime.data import as_vector


class QuantileLines(NamedTuple):
    """The observations `x` and `y`, and for each of `levels` the `fitted` quantile at each of `grid`."""

    name: str
    x: Float[np.ndarray, " n"]
    y: Float[np.ndarray, " n"]
    levels: tuple[float, ...]
    grid: Float[np.ndarray, " m"]
    fitted: Float[np.ndarray, "levels m"]


def _without_padding(model: Model, values: Any) -> np.ndarray:
    return np.asarray(values, float)[
        : None if model.sampling.num_real_rows is None else int(model.sampling.num_real_rows)
    ]


def is_mean(model: Model) -> bool:
    return model.moments.rest is deviation


def averaged_rows(model: Model) -> Float[np.ndarray, "n p"] | None:
    """The observations, if the model is their mean."""
    if not is_mean(model):
        return None
    return _without_padding(model, model.data).reshape(-1, len(model.names))


def row_counts(model: Model) -> Float[np.ndarray, " n"] | None:
    counts = model.sampling.counts
    return None if counts is None or model.sampling.clustered else _without_padding(model, counts)


def quantile_lines(model: Model | None, params: Any, along: Any) -> QuantileLines:
    if model is None or not isinstance(moments := model.moments.rest, QuantileMoments):
        raise ValueError("quantile lines need a model from jaxel.models.quantile_regression")
    x, y = (_without_padding(model, model.data[name]) for name in "xy")
    coefficients = np.reshape(params, (len(moments.levels), -1))
    if not (along is None or isinstance(along, str)):
        places = np.asarray(as_vector(along, "along", len(y)))
        grid, firsts = np.unique(places, return_index=True)
        name = str(getattr(along, "name", None) or "x")
        return QuantileLines(name, places, y, moments.levels, grid, coefficients @ x[firsts].T)

    suffix = f"[{moments.levels[0]:g}]" if len(moments.levels) > 1 else ""
    varying = {model.names[j].removesuffix(suffix): j for j in np.flatnonzero(np.ptp(x, axis=0)).tolist()}
    if not varying:
        raise ValueError("no regressor varies, so there is no line to draw")
    if along is None and len(varying) > 1:
        raise ValueError(
            f"choose the horizontal axis with along: {', '.join(map(repr, varying))}, or an array"
        )
    name = next(iter(varying)) if along is None else along
    if name not in varying:
        raise ValueError(f"{name!r} is not a regressor: {suggestion(name, varying)}")
    places, ends = x[:, varying[name]], np.tile(x.mean(0), (2, 1))
    ends[:, varying[name]] = grid = np.array([places.min(), places.max()])
    return QuantileLines(name, places, y, moments.levels, grid, coefficients @ ends.T)
