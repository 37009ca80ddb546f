"""A function for each picture. They read results, and compute no statistics.

Each draws on the Matplotlib axes `ax`, or on a new figure, and returns the axes. A picture with several
panels takes and returns an array of them.
"""

from typing import TYPE_CHECKING

from jaxel.runtime.lazy import loader

if TYPE_CHECKING:
    from jaxel.plots import kinds as kinds
    from jaxel.plots.coefficients import intervals
    from jaxel.plots.fits import profile, region, weights
    from jaxel.plots.npmle import log_concave, survival
    from jaxel.plots.posteriors import densities, pairs, traces
    from jaxel.plots.regression import quantile_lines
    from jaxel.plots.weighted import candidates

__all__ = [
    "candidates",
    "densities",
    "intervals",
    "log_concave",
    "pairs",
    "profile",
    "quantile_lines",
    "region",
    "survival",
    "traces",
    "weights",
]

__getattr__ = loader(
    __name__,
    {
        "coefficients": ["intervals"],
        "fits": ["profile", "region", "weights"],
        "npmle": ["log_concave", "survival"],
        "posteriors": ["densities", "pairs", "traces"],
        "regression": ["quantile_lines"],
        "weighted": ["candidates"],
    },
    ["kinds"],
)


def __dir__() -> list[str]:
    return __all__
