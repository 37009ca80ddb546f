"""Pictures of a posterior's draws."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from jaxel.plots import canvas
from jaxel.plots.canvas import GREY, Panels

if TYPE_CHECKING:
    from jaxel.bayes.posterior import Posterior

_MOST_CHAINS = 8
_MOST_PAIRED = 8
_MOST_DOTS = 4000
_HIDDEN_TAIL = 0.001  # A few stray draws would otherwise squeeze the rest into one bar.


def _chosen(posterior: "Posterior", which: Any) -> list[int]:
    canvas.check_drawable(posterior, "draws", "rhat")
    places = canvas.chosen(posterior.names, which)
    if not (drawn := [place for place in places if not np.isnan(float(posterior.mean[place]))]):
        raise ValueError(" ".join(["there are no draws to show.", *posterior.notes]))
    return drawn


def _histogram(ax: Axes, posterior: "Posterior", entry: int, label: str | None) -> tuple[Any, np.ndarray]:
    draws = np.asarray(posterior.draws[..., entry], float).ravel()
    extent = np.asarray(posterior.quantile([_HIDDEN_TAIL, 1 - _HIDDEN_TAIL]))[entry]
    edges = np.histogram_bin_edges(draws, int(np.clip(0.6 * len(draws) ** 0.5, 8, 80)), tuple(extent))
    shares = np.full(len(draws), 1 / (len(draws) * (edges[1] - edges[0])))
    bars: Any = ax.hist(draws, list(edges), weights=shares, histtype="stepfilled", alpha=0.45, label=label)[2]
    return bars[0].get_facecolor()[:3], edges


def densities(
    posterior: "Posterior",
    which: Any = None,
    level: float = 0.95,
    *,
    ax: Any = None,
    prior: bool = True,
    label: str | None = None,
) -> Panels:
    """A histogram of each parameter's draws, with their mean, their central interval and the prior.

    Args:
        posterior: From `jaxel.sample`.
        which: A name or a list of them. By default every parameter.
        level: Of the interval.
        ax: Axes, one for each parameter.
        prior: Whether to draw the prior, where `Posterior.prior_density` knows it.
        label: Names the posterior, so that several can share the axes.
    """
    places, ends = _chosen(posterior, which), np.asarray(posterior.interval(level))
    axes = canvas.panels(ax, len(places))
    for one, entry in zip(axes, places, strict=True):
        name = posterior.names[entry]
        colour, edges = _histogram(one, posterior, entry, label or "posterior")
        margin, top = 0.1 * np.ptp(edges), one.get_ylim()[1]
        points = np.linspace(edges[0] - margin, edges[-1] + margin, 300)
        if prior and (heights := posterior.prior_density(name, points)) is not None:
            one.plot(points, heights, "--", color=GREY, linewidth=1.2, label="prior")
            one.set_ylim(0, min(one.get_ylim()[1], 2 * top))  # A prior may be infinite at its bound.
        canvas.mark_interval(one, float(posterior.mean[entry]), ends[entry], level, colour, label is None)
        canvas.label_axes(one, name, "density")
    canvas.legend(axes, ax is None)
    return canvas.returned(axes)


def pairs(posterior: "Posterior", which: Any = None, *, ax: Any = None) -> np.ndarray:
    """The draws of each pair of parameters, below a histogram of each. `ax` is a square array of axes."""
    places = _chosen(posterior, which)
    if not 2 <= (count := len(places)) <= _MOST_PAIRED:
        raise ValueError(f"pairs needs 2 to {_MOST_PAIRED} parameters, not {count}; choose them with which")
    if ax is None:
        grid = canvas.new_panels(count, count, (side := 2 + 1.4 * count, side))
    else:
        grid = np.array(canvas.panels(ax, count**2), object).reshape(count, count)
    draws = np.asarray(posterior.draws).reshape(-1, len(posterior.names))[:, places]
    draws = draws[:: -(-len(draws) // _MOST_DOTS)]
    for column, entry in enumerate(places):
        colour, _ = _histogram(diagonal := grid[column, column], posterior, entry, None)
        diagonal.set_yticks([])
        diagonal.spines["left"].set_visible(False)
        for row, one in enumerate(grid[:, column]):
            if row < column:
                one.set_axis_off()
                continue
            if row > column:
                one.scatter(*draws[:, [column, row]].T, 4, color=colour, alpha=0.25, lw=0, rasterized=True)
                one.sharex(diagonal)
                canvas.label_axes(one, y=None if column else posterior.names[places[row]])
            one.locator_params(nbins=4)
            one.tick_params(labelbottom=row == count - 1, labelleft=column == 0)
        canvas.label_axes(grid[-1, column], posterior.names[entry])
    return grid


def traces(posterior: "Posterior", which: Any = None, *, ax: Any = None) -> Panels:
    """Each parameter's path in the first eight chains. Chains that have mixed overlap, with no trend."""
    places = _chosen(posterior, which)
    if posterior.pareto_k is not None:
        raise ValueError(
            f"sampler={posterior.sampler!r} resamples weighted points, so it has no chains to trace; "
            "judge it by ess and pareto_k"
        )
    axes = canvas.panels(ax, len(places), most_columns=1, size=(7, 2.6))
    for one, entry in zip(axes, places, strict=True):
        one.plot(np.asarray(posterior.draws[:_MOST_CHAINS, :, entry]).T, linewidth=0.5, alpha=0.7)
        one.margins(x=0)
        facts = f"R-hat {posterior.rhat[entry]:.3f}, ESS {posterior.ess[entry]:.0f}"
        one.set_title(facts, loc="right", fontsize="small")
        canvas.label_axes(one, "draw" if one is axes[-1] else None, posterior.names[entry])
    return canvas.returned(axes)
