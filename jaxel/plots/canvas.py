"""What every picture shares: its axes, its text and its choice of parameters."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxel.runtime.checks import suggestion
from jaxel.runtime.precision import is_traced
from jaxel.runtime.status import Status
from jaxel.runtime.text import printable, rounded

Panels = Axes | np.ndarray

GREY = "0.35"
# A user's name is never TeX, whatever characters it holds.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_MOST_PANELS = 24
_UNLABELLED = re.compile(r"_child\d+|_nolegend_|")


def new_panels(rows: int, columns: int, size: tuple[float, float]) -> np.ndarray:
    from matplotlib import pyplot

    axes = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")[1]
    for one in axes.flat:
        one.spines[["top", "right"]].set_visible(False)
        one.locator_params(nbins=6)
    return axes


def check_room(ax: Any, count: int) -> None:
    given = np.ravel(np.array(ax, object))
    if count == 0:
        raise ValueError("which is empty; name at least one parameter")
    if ax is None:
        if count > _MOST_PANELS:
            raise ValueError(f"{count} panels are too many to read; choose up to {_MOST_PANELS} with which")
    elif not all(isinstance(one, Axes) for one in given):
        raise ValueError(f"ax must be Matplotlib axes, or an array of them, not {ax!r}")
    elif len(given) < count:
        raise ValueError(
            f"this picture has {count} panels, but ax has {len(given)}; give more, or choose with which"
        )


def panels(ax: Any, count: int, most_columns: int = 3, size: tuple[float, float] = (6, 3.8)) -> list[Axes]:
    """The caller's axes, or new ones. `size` is that of a figure with one panel."""
    check_room(ax, count)
    if ax is not None:
        return list(np.ravel(np.array(ax, object))[:count])
    rows = math.ceil(count / most_columns)
    columns = math.ceil(count / rows)
    if count > 1:
        size = (3.6 * columns, 2.9 * rows) if most_columns > 1 else (7, 0.4 + 1.5 * rows)
    axes = list(new_panels(rows, columns, size).flat)
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def returned(axes: Sequence[Axes]) -> Panels:
    return axes[0] if len(axes) == 1 else np.array(axes, object)


def label_axes(ax: Axes, x: Any = None, y: Any = None) -> None:
    if x is not None:
        ax.set_xlabel(printable(x), **LITERAL)
    if y is not None:
        ax.set_ylabel(printable(y), **LITERAL)


def legend(axes: Sequence[Axes], ours: bool, **placement: Any) -> None:
    """Of all that is labelled on these axes. On a figure of `ours` it goes below them, and hides nothing."""
    entries = {
        str(artist.get_label()): artist
        for ax in axes
        for artist in [*ax.lines, *ax.collections, *ax.patches]
        if not _UNLABELLED.fullmatch(str(artist.get_label() or ""))
    }
    if not entries:
        return
    # Matplotlib would hide a label that starts with an underscore, so the text is filled in afterwards.
    arguments = list(entries.values()), ["entry"] * len(entries)
    figure = axes[0].figure
    if ours and len(axes) > 1 and isinstance(figure, Figure):
        box = figure.legend(
            *arguments, loc="outside lower center", ncols=len(entries), frameon=False, fontsize="small"
        )
    else:
        box = axes[0].legend(*arguments, framealpha=0.8, edgecolor="none", fontsize="small", **placement)
    for text, label in zip(box.get_texts(), entries, strict=True):
        text.set(text=printable(label), **LITERAL)


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def interval_text(lower: float, upper: float, centre: float | None = None) -> str:
    """With enough digits to tell the ends apart."""
    width = float(upper) - float(lower)

    def number(value: float) -> str:
        text = rounded(value, width) if 0 < width < np.inf else f"{value:.4g}"
        return text.replace("inf", "∞").replace("-", "−")

    ends = "(no interval)" if np.isnan([lower, upper]).all() else f"({number(lower)}, {number(upper)})"
    return ends if centre is None else f"{number(centre)} {ends}"


def mark_interval(ax: Axes, centre: float, ends: np.ndarray, level: float, colour: Any, named: bool) -> None:
    """A dot and a bar along the foot of the axes. If `named`, also a legend entry and their numbers."""
    style = {"color": colour, "transform": ax.get_xaxis_transform(), "clip_on": False, "zorder": 4}
    name = f"mean, {percent(level)} interval" if named and np.isfinite(ends).all() else None
    ax.plot(ends, [0, 0], linewidth=3.5, solid_capstyle="butt", label=name, **style)
    ax.plot(centre, 0, "o", markerfacecolor="white", markeredgewidth=1.5, **style)
    ax.set_title(interval_text(ends[0], ends[1], centre) if named else "", fontsize="medium")


def chosen(names: Sequence[str], which: Any) -> list[int]:
    """The places of the names in `which`, or of all. `"beta"` stands for `beta[0]`, `beta[1]`, ..."""
    if which is None:
        return list(range(len(names)))
    places: list[int] = []
    for wanted in which if isinstance(which, list | tuple) else [which]:
        entries = [j for j, name in enumerate(names) if name.startswith(f"{wanted}[")]
        if not (found := [names.index(wanted)] if wanted in names else entries):
            raise ValueError(f"{wanted!r} is not a parameter: {suggestion(str(wanted), names)}")
        places += found
    if not places:
        raise ValueError("which is empty; name at least one parameter")
    return places


def check_drawable(result: Any, *needs: str, allow_batch: bool = False) -> None:
    """Refuses a result that lacks the attributes that the picture `needs`, or that has no numbers."""
    if not all(name in dir(result) for name in needs):
        raise ValueError(f"this picture cannot be drawn from a {type(result).__name__}")
    if is_traced(result):
        raise ValueError("a traced result has no values to draw; return it from jit, and plot it then")
    status = getattr(result, "status", Status.CONVERGED)
    if np.ndim(status) > allow_batch:
        raise ValueError(
            f"this picture is of one result, not a batch of shape {np.shape(status)}; compute the one that "
            "you want on its own"
        )
    if not np.ndim(status) and status != Status.CONVERGED:
        raise ValueError(f"there is nothing to draw: {Status(int(status)).message}")
