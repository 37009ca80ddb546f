"""The mean."""

from typing import Any

from jaxtyping import Array, Float

from jaxel.models.data import is_frame
from jaxel.models.model import Model
from jaxel.runtime.checks import check_finite
from jaxel.runtime.names import entry_names
from jaxel.runtime.precision import as_numbers


def _deviation(theta: Float[Array, "*d"], x: Float[Array, "*d"]) -> Float[Array, "*d"]:
    return x - theta


def mean(x: Any, **options: Any) -> Model:
    """The mean of `x`, with moments x - θ.

    Args:
        x: Observations of shape `(n,)` or `(n, d)`. A data frame's columns name the parameters.
        **options: `counts`, `sampling_weights`, `cluster`, `names` or `bounds`, as for `Model`.
    """
    values = as_numbers(x, "x")
    if values.ndim not in (1, 2):
        raise ValueError(f"x must have shape (n,) or (n, d), not {values.shape}")
    if values.size == 0:
        raise ValueError(f"x has no {'rows' if len(values) == 0 else 'columns'}")
    check_finite(values, "x", list(x.columns) if is_frame(x) else None)
    options.setdefault("names", list(x.columns) if is_frame(x) else entry_names("mean", values.shape[1:]))
    return Model(_deviation, values, values.mean(0), **options)
