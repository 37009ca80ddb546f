"""Which picture a result's `.plot()` draws."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from jaxel import plots
from jaxel.plots.canvas import Panels
from jaxel.runtime.checks import suggestion


def _by_kind(result: Any, kind: str, kinds: Sequence[str], ax: Any, options: dict[str, Any]) -> Panels:
    if kind not in kinds:
        raise ValueError(f"unknown kind of plot {kind!r}: {suggestion(str(kind), kinds)}")
    return getattr(plots, kind)(result, ax=ax, **options)


def _fits_in_panels(names: Sequence[str], ax: Any, options: dict[str, Any]) -> bool:
    """Whether there is room for a panel to each parameter. If not, `.plot` draws their intervals."""
    if ax is not None and not isinstance(ax, Axes):
        return True
    return options.get("which") is not None or len(names) <= (9 if ax is None else 1)


def of_fit(fit: Any, ax: Any, kind: str | None, options: dict[str, Any]) -> Panels:
    default = "profile" if fit.params.ndim == 1 and _fits_in_panels(fit.names, ax, options) else "intervals"
    kinds = "profile", "intervals", "region", "weights", "quantile_lines"
    return _by_kind(fit, kind or default, kinds, ax, options)


def of_posterior(posterior: Any, ax: Any, kind: str | None, options: dict[str, Any]) -> Panels:
    default = "densities" if _fits_in_panels(posterior.names, ax, options) else "intervals"
    kinds = "densities", "intervals", "pairs", "traces", "quantile_lines"
    return _by_kind(posterior, kind or default, kinds, ax, options)


def of_weighted_estimate(estimate: Any, ax: Any, kind: str | None, options: dict[str, Any]) -> Panels:
    default = "candidates" if _fits_in_panels(estimate.names, ax, options) else "intervals"
    if kind is None and default == "intervals":  # Rows have no place for the likelihood.
        options = {name: value for name, value in options.items() if name not in ("x", "family")}
    return _by_kind(estimate, kind or default, ("candidates", "intervals"), ax, options)
