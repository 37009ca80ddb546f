"""Pictures of a fit: its profiles, its joint regions and its weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from jaxel.plots import canvas
from jaxel.plots.canvas import GREY, Panels
from jaxel.runtime.precision import as_numbers

if TYPE_CHECKING:
    from jaxel.inference.curves import Profile
    from jaxel.inference.result import Fit

_WIDEST_VIEW = 6  # In widths of a region.
_FAR = 1000  # Beyond any view.
_MOST_STEMS = 500
_MOST_AS_VECTORS = 5000  # More markers than this make a PDF or SVG file slow to open.


def profile(
    fit: "Fit",
    which: Any = None,
    level: float = 0.95,
    *,
    ax: Any = None,
    values: Any = None,
    label: str | None = None,
    **calibration: Any,
) -> Panels:
    """The profile statistic -2 log R, with the critical value and the interval where it is lower.

    Args:
        fit: From `jaxel.fit`.
        which: A name or text such as `"a / b"`, or a list of them. By default each parameter has a panel.
        level: Of the interval.
        ax: Axes, one for each panel.
        values: Where to compute the curve. By default, over the interval and a little beyond.
        label: Names the curve, so that several fits can share the axes.
        **calibration: As for `Fit.confint`.
    """
    canvas.check_drawable(fit, "profile")
    wanted: list[Any] = []
    testable = [
        name for name, error in zip(fit.names, fit.std_errors, strict=True) if not np.isnan(float(error))
    ]
    for one in (
        testable or fit.names if which is None else which if isinstance(which, list | tuple) else [which]
    ):
        entries = [name for name in fit.names if name.startswith(f"{one}[")]
        wanted += [one] if one in fit.names or not entries else entries
    canvas.check_room(ax, len(wanted))
    curves = [fit.profile(one, values, level, **calibration) for one in wanted]
    axes = canvas.panels(ax, len(curves))
    for one, name, curve in zip(axes, wanted, curves, strict=True):
        _draw_profile(one, curve, level, label)
        canvas.label_axes(one, name if isinstance(name, str) else "value", "−2 log likelihood ratio")
        if values is None:  # The statistic soars at the hull's edge, which would flatten the rest.
            one.set_ylim(0, min(one.get_ylim()[1], 2.5 * curve.critical))
    canvas.legend(axes, ax is None, loc="upper center")
    return canvas.returned(axes)


def _draw_profile(ax: Axes, curve: "Profile", level: float, label: str | None) -> None:
    heights = np.where(np.isfinite(curve.statistic), curve.statistic, np.nan)
    style = "steps-post" if curve.is_step else "default"
    colour = ax.plot(curve.values, heights, drawstyle=style, label=label)[0].get_color()
    if np.isfinite(curve.critical):
        ax.axhline(curve.critical, color=GREY, linestyle="--", linewidth=1, label="critical value")
    extent = curve.values.min(), curve.values.max()
    for piece in curve.pieces:
        if piece[1] >= extent[0] and piece[0] <= extent[1]:
            name = None if label else f"{canvas.percent(level)} confidence set"
            ax.axvspan(*np.clip(piece, *extent), color=colour, alpha=0.15, linewidth=0, label=name)
    ax.plot(curve.estimate, 0, "o", color=colour, clip_on=False, label=None if label else "estimate")
    ax.set_ylim(0, max(ax.get_ylim()[1], 1.1 * np.nan_to_num(curve.critical, posinf=0)))
    text = " ∪ ".join(canvas.interval_text(*piece) for piece in curve.pieces)
    ax.set_title("" if label else text, fontsize="medium")


def region(
    fit: "Fit",
    first: Any = None,
    second: Any = None,
    levels: float | Sequence[float] = 0.95,
    *,
    ax: Any = None,
    data: Any = "auto",
    hotelling: bool = True,
    label: str | None = None,
    **calibration: Any,
) -> Axes:
    """Joint confidence regions for two quantities, beside the ellipses of normal theory.

    Args:
        fit: From `jaxel.fit`.
        first: A name or text such as `"a - b"`. A fit with two parameters needs neither this nor `second`.
        second: Likewise.
        levels: One or several.
        ax: The axes to draw on.
        data: Points of shape `(n, 2)` to draw beneath, or None. By default, the observations of a mean.
        hotelling: Whether to add `Fit.ellipse` at each level, dashed.
        label: Names the regions, so that several fits can share the axes.
        **calibration: As for `Fit.region`.
    """
    canvas.check_drawable(fit, "region")
    shown = sorted(np.ravel(levels).tolist())
    outlines = [np.asarray(fit.region(first, second, level, **calibration)) for level in shown]
    names = _pair_names(fit.names, first, second)
    places = [fit.names.index(name) for name in names if name in fit.names]
    if isinstance(data, str) and data == "auto":
        data = fit.averaged_rows[:, places] if fit.averaged_rows is not None and len(places) == 2 else None
    if data is not None and (data := as_numbers(data, "data")).shape[1:] != (2,):
        raise ValueError(f"data must have shape (n, 2), not {data.shape}")

    (one,) = canvas.panels(ax, 1, size=(5.6, 4.6))
    if data is not None:
        scatter(one, data[:, 0], data[:, 1], label="observations")
    ellipses = [np.asarray(fit.ellipse(first, second, level)) for level in shown]
    centre, bounded = ellipses[0].mean(0), all(np.isfinite(outline).all() for outline in outlines)
    name = f"{label or 'likelihood ratio'}: {', '.join(map(canvas.percent, shown))}"
    colour = one.plot(*centre, "+", markersize=9, markeredgewidth=1.5)[0].get_color()
    for outline, ellipse in zip(outlines, ellipses, strict=True):
        # Both have their points on the same rays, so the ellipse says which way an infinite end lies.
        ends = np.where(np.isfinite(outline).all(1)[:, None], outline, centre + _FAR * (ellipse - centre))
        one.plot(*_closed(ends), color=colour, label=name + " (unbounded)" * (not bounded))
        one.fill(*ends.T, color=colour, alpha=0.12, linewidth=0)
        if hotelling:
            kind = "Wald" if fit.averaged_rows is None else "Hotelling"
            one.plot(*_closed(ellipse), "--", color="0.1", linewidth=1, label=kind)
    if not bounded or (data is not None and ax is None):
        _zoom(one, outlines[-1] if bounded else ellipses[-1])
    canvas.label_axes(one, *names)
    canvas.legend([one], ax is None)
    return one


def _closed(outline: np.ndarray) -> np.ndarray:
    return np.vstack([outline, outline[:1]]).T


def _zoom(ax: Axes, outline: np.ndarray) -> None:
    """A large sample, or an end far away, would leave the outline a dot."""
    reach = _WIDEST_VIEW / 2 * np.ptp(outline, axis=0)
    lowest, highest = outline.mean(0) - reach, outline.mean(0) + reach
    ax.set_xlim(*np.clip(ax.get_xlim(), lowest[0], highest[0]))
    ax.set_ylim(*np.clip(ax.get_ylim(), lowest[1], highest[1]))


def _pair_names(names: Sequence[str], first: Any, second: Any) -> list[str]:
    given = [first, second] if second is not None else first if isinstance(first, list | tuple) else None
    if given is None:
        stem = "" if first is None else f"{first}["
        given = [name for name in names if name.startswith(stem)] or [None, None]
    return [name if isinstance(name, str) else f"quantity {j + 1}" for j, name in enumerate(given)]


def scatter(ax: Axes, x: Any, y: Any, label: str | None = None) -> None:
    """Observations, as a background."""
    size, dense = np.clip(3000 / len(x), 2, 18), len(x) > _MOST_AS_VECTORS
    ax.scatter(x, y, size, color="0.55", alpha=0.6, linewidths=0, label=label, rasterized=dense)


def weights(fit: "Fit", hypothesis: Any = None, *, against: Any = None, ax: Any = None) -> Axes:
    """The probability that the likelihood gives each observation, cluster or block.

    A row with a count shows the probability of one of the observations that it stands for.

    Args:
        fit: From `jaxel.fit`.
        hypothesis: As for `Fit.test`: shows how the data must be reweighted for it to hold. Without one the
            weights are those at the estimate, which are equal unless there are more moments than parameters.
        against: A number for each weight, for the horizontal axis. By default the observations of a scalar
            mean, or else the row numbers.
        ax: The axes to draw on.
    """
    canvas.check_drawable(fit, "probabilities_under")
    heights = np.asarray(fit.probabilities if hypothesis is None else fit.probabilities_under(hypothesis))
    name, rows = getattr(against, "name", None), fit.averaged_rows
    if against is not None:
        places = np.asarray(as_numbers(against, "against"))
        if places.shape != heights.shape:
            raise ValueError(f"against must have shape {heights.shape}, like the weights, not {places.shape}")
    elif rows is not None and rows.shape == (len(heights), 1):
        places, name = rows[:, 0], "observation"
    else:
        places, name = np.arange(len(heights)), "row, cluster or block"

    counts = np.ones(len(heights)) if fit.row_counts is None else fit.row_counts
    present, equal = counts > 0, 1 / counts.sum()
    places, heights = places[present], heights[present] / counts[present]

    (one,) = canvas.panels(ax, 1)
    dots = one.plot(places, heights, "o", markersize=3, rasterized=len(heights) > _MOST_AS_VECTORS)[0]
    if len(heights) <= _MOST_STEMS:
        one.vlines(places, equal, heights, color=dots.get_color(), linewidth=0.7, alpha=0.5)
    one.axhline(equal, color=GREY, linestyle="--", linewidth=1, label="equal weights")
    one.set_ylim(min(0, 1.1 * heights.min()), 1.1 * max(heights.max(), 1.5 * equal))
    canvas.label_axes(one, name, "probability")
    canvas.legend([one], ax is None)
    return one
