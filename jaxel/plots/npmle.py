"""Survival curves and log-concave densities."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from jaxel.plots import canvas
from jaxel.runtime.checks import check_finite
from jaxel.runtime.precision import as_numbers

if TYPE_CHECKING:
    from jaxel.npmle.density import LogConcave
    from jaxel.npmle.survival import KaplanMeier

_MOST_TICKS = 300


def survival(
    curve: "KaplanMeier", level: float | None = 0.95, *, ax: Any = None, label: str | None = None
) -> Axes:
    """A Kaplan-Meier curve, with its pointwise intervals as a band and a tick at each censored time.

    Args:
        curve: From `npmle.kaplan_meier`.
        level: Of the intervals, or None for no band.
        ax: The axes to draw on.
        label: Names the curve, so that several can share the axes.
    """
    canvas.check_drawable(curve, "survival")
    if np.ndim(curve.largest_censored):
        raise ValueError(
            "this picture is of one curve, not a batch; compute the one that you want on its own"
        )
    censored = curve.censored_times
    observed = np.append(curve.times, censored)
    times = np.concatenate([[min(0, observed.min())], curve.times, [observed.max()]])
    heights = np.append(1, curve.survival(times[1:]))
    band = None if level is None else curve.band(level)

    (one,) = canvas.panels(ax, 1)
    colour = one.step(times, heights, where="post", label=label)[0].get_color()
    if band is not None:
        starts, ends = band
        lower, upper = np.vstack([ends[:-1], ends[-2]]).T  # The band stops with the follow-up.
        starts = np.maximum(starts, times[0])
        one.fill_between(starts, lower, upper, step="post", color=colour, alpha=0.15, linewidth=0)
    if len(censored) <= _MOST_TICKS:
        one.plot(censored, curve.survival(censored), "|", color=colour, markersize=8)
    one.set_ylim(0, 1.03)
    bands = "" if level is None else f", with {canvas.percent(level)} intervals"
    canvas.label_axes(one, "time", f"survival{bands}")
    canvas.legend([one], ax is None, loc="upper right")
    return one


def log_concave(
    density: "LogConcave", x: Any = None, *, log: bool = False, ax: Any = None, label: str | None = None
) -> Axes:
    """A log-concave density, with a dot at each knot.

    Args:
        density: From `npmle.log_concave`.
        x: The observations, to draw as a histogram beneath.
        log: Whether the vertical axis is logarithmic, on which the fit is straight between its knots.
        ax: The axes to draw on.
        label: Names the curve, so that several can share the axes.
    """
    canvas.check_drawable(density, "knots")
    name, knots = getattr(x, "name", None), np.asarray(density.knots)
    if x is not None:
        check_finite(x := np.ravel(as_numbers(x, "x")), "x")
    (one,) = canvas.panels(ax, 1)
    if x is not None:
        bins = int(np.clip(1.5 * len(x) ** 0.5, 5, 60))
        one.hist(x, bins, density=True, histtype="stepfilled", color="0.85", label="observations")
    points = np.union1d(knots, np.linspace(knots[0], knots[-1], 400))
    colour = one.plot(points, density.density(points), label=label or "log-concave fit")[0].get_color()
    one.plot(knots, density.density(knots), "o", color=colour, markersize=4, label=None if label else "knots")
    if log:
        one.set_yscale("log")
    else:
        one.set_ylim(0, 1.05 * one.dataLim.ymax)
    canvas.label_axes(one, name or "x", "density")
    canvas.legend([one], ax is None)
    return one
