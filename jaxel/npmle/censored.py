"""The mean of a function of a right-censored time, as a model."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxel.dual.divergences import EL
from jaxel.dual.methods import Method
from jaxel.dual.root import Root
from jaxel.models.likelihood import Likelihood
from jaxel.models.model import Model
from jaxel.npmle.estimands import Of, estimand
from jaxel.npmle.lifetimes import Lifetimes, after, before, product_limit, read_lifetimes, share
from jaxel.npmle.likelihood import Sample, censored_root
from jaxel.runtime.checks import check_finite, surely
from jaxel.runtime.padding import pad_rows
from jaxel.runtime.precision import AnyArray, is_traced, numpy_for
from jaxel.runtime.status import Status


def _group_means(theta: Float[Array, " p"], groups: int) -> Float[Array, "groups d"]:
    return theta.reshape(groups, -1).cumsum(0)


def _linearised(theta: Float[Array, " p"], row: dict[str, Array]) -> Float[Array, " p"]:
    """Each subject's influence on the Kaplan-Meier estimate. Their spread gives Greenwood's errors."""
    return (row["member"][:, None] * (row["influenced"] - _group_means(theta, len(row["member"])))).ravel()


class Subjects(NamedTuple):
    """In order of time."""

    values: Float[AnyArray, "n d"]
    """Of the function whose mean is wanted."""
    events: Bool[AnyArray, " n"]
    members: Bool[AnyArray, "n groups"]
    survivors: Bool[AnyArray, " n"]
    """Those censored at their group's largest time."""


class CensoredMean(Likelihood):
    """The likelihood of censored data, which is not that of independent rows."""

    _LEAVES = ("equations", "subjects")
    _FIXED = ("is_of_time",)

    def __init__(self, equations: Model, subjects: Subjects, is_of_time: bool) -> None:
        super().__init__(equations)
        self.subjects, self.is_of_time = subjects, is_of_time

    @property
    def largest_censored(self) -> Any:
        """Whether the largest time, in either group, was censored."""
        return self.subjects.survivors.any(-1)

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.is_of_time or is_traced(self.subjects.values) or not surely(self.subjects.survivors):
            return ()
        values, _, _, survivors = map(np.asarray, self.subjects)
        horizons = np.unique(values[np.broadcast_to(survivors, values.shape[:-1])])
        horizon = f"{horizons[0]:.6g}" if len(horizons) == 1 else "that time"
        return (f"The largest time was censored, so this is a restricted mean: that of min(T, {horizon}).",)

    def under(self, method: object) -> Self:
        if isinstance(method, Method) and not isinstance(method, EL):
            self.require_rows("a method other than EL")
        return self

    def padded(self) -> Self:
        equations = self.equations.padded()
        subjects = (pad_rows(np.asarray(x), equations.num_independent_rows) for x in self.subjects)
        return self.replace(equations=equations, subjects=Subjects(*subjects))

    def root(self, flat: Float[Array, " p"], method: Method, careful: bool = True) -> Root:
        values, events, members, _ = map(jnp.asarray, self.under(method).subjects)
        flat, outside = self.equations.parameters.confine(flat)
        self.equations.check_precision(flat.dtype)
        counts = members.T * self.equations.row_weights(flat.dtype)

        def of_group(arguments: tuple[Array, Array]) -> Root:
            means, counts = arguments
            return censored_root(Sample(values - means, counts * events, counts * ~events), careful)

        # Each group is its own problem, one after the other: see `runtime.cores.must_run_alone`.
        roots = lax.map(of_group, (_group_means(flat, len(counts)), counts))
        status = jnp.where(roots.status.min() < Status.CONVERGED, roots.status.min(), roots.status.max())
        unidentified = ~members.any()
        return Root(
            jnp.where(unidentified, jnp.nan, roots.log_ratio.sum()),
            roots.multiplier.ravel(),
            roots.rank.sum(dtype=jnp.int32),
            jnp.where(unidentified, Status.UNIDENTIFIED, status),
        ).excluding(outside)


def _members(group: Any, lifetimes: Lifetimes) -> Float[AnyArray, "groups n"]:
    n = len(lifetimes.time)
    if group is None:
        return np.ones((1, n))
    if np.shape(group) != (n,):
        raise ValueError(
            f"group must have one label for each of the {n} rows, but has shape {np.shape(group)}"
        )
    if is_traced(group):
        second = group == group.max()
    else:
        import pandas as pd

        codes, labels = pd.factorize(
            pd.Series(np.asarray(group) if isinstance(group, jax.Array) else group), sort=True
        )
        if len(labels) != 2 or (codes < 0).any():
            raise ValueError(
                f"group must have two different labels and none missing, but has {labels.tolist()[:5]}"
            )
        second = codes == 1
    numpy = numpy_for(second, lifetimes)
    members = numpy.stack([~second, second])[:, lifetimes.order] * 1.0
    if surely(~(has_events := members @ lifetimes.events > 0)):
        raise ValueError(f"there are no events in the group {labels.tolist()[has_events.argmin()]!r}")
    return members


def _influences(
    values: Float[AnyArray, "n d"], events: Float[AnyArray, " n"], counts: Float[AnyArray, " n"]
) -> tuple[AnyArray, AnyArray]:
    """The Kaplan-Meier mean, and each row's effect on it, times the sample size. `events` are 0 or 1."""
    at_risk, hazard, survival = product_limit(counts * events, counts * (1 - events))
    origin = numpy_for(values, hazard).asarray(values)[
        hazard.argmax()
    ]  # So that a constant has exactly its own value as its mean.
    earlier, deviations = before(survival, 1), (values - origin).T
    masses = hazard * earlier
    effects = share(earlier * (deviations - share(after(masses * deviations), survival)), at_risk)
    return origin + deviations @ masses, counts.sum() * (events * effects - (hazard * effects).cumsum(1)).T


def censored_mean(
    time: Any, event: Any, of: Of = None, *, group: Any = None, counts: Any = None, **options: Any
) -> CensoredMean:
    """A model for E of(T), where the time T is right-censored independently of its value.

    The estimate is Kaplan and Meier's, and the likelihood is that of censored data, on the event times.
    If the largest time was censored, the data do not say when its survivors fail. The plain mean is then the
    one restricted to that time, in both groups, and `of` must be constant beyond it.

    Args:
        time: Of the event, or of censoring.
        event: 1 or True where the event was seen, and 0 or False where the time is censored.
        of: Maps an array of times to an array with a row for each, or is a list or dict of such functions.
            By default the time itself. `lambda t: t > 5` gives a survival probability, and
            `lambda t: jnp.minimum(t, 5)` a restricted mean.
        group: Two labels. The parameters are then the first group's `mean` (in sorted order), and the
            `difference`, the second's less the first's.
        counts: Frequencies.
        **options: `names` or `bounds`, as for `Model`.
    """
    if refused := [
        name for name in ("sampling_weights", "cluster", "block") if options.get(name) is not None
    ]:
        raise ValueError(
            f"the censored likelihood is not calibrated with {refused[0]}; it needs independent rows"
        )
    lifetimes = read_lifetimes(time, event, counts)
    members, sizes = _members(group, lifetimes), lifetimes.events + lifetimes.censored
    ends = numpy_for(lifetimes, members).where(members * sizes > 0, lifetimes.time, -np.inf).max(1)
    survivors = (members > 0) & (lifetimes.time == ends[:, None]) & (lifetimes.censored > 0)
    values, names, unidentified = estimand(of, lifetimes.time, ends, survivors)
    numpy = numpy_for(lifetimes, values, members)
    # The mass beyond a group's last time has one value, so its survivors count as events there.
    events = ((lifetimes.events > 0) | survivors.any(0)) * 1.0
    values = numpy.where(
        events[:, None] > 0, values, numpy.asarray(values)[events.argmax()]
    )  # Censored times carry no mass.
    if not is_traced(values, sizes) and not np.isfinite(values).all():
        check_finite(values[np.argsort(lifetimes.order)], "of(time)")

    means, effects = zip(*(_influences(values, events, sizes * member) for member in members), strict=True)
    influenced = sum(
        member[:, None] * (mean + effect)
        for member, mean, effect in zip(members, means, effects, strict=True)
    )
    if group is not None:
        means = means[0], means[1] - means[0]
        names += [
            name.replace("mean", "difference") if name.startswith("mean") else f"{name}_difference"
            for name in names
        ]
    options.setdefault("names", names)
    members = (members.T > 0) & ~unidentified  # Without subjects, `fit` too finds it unidentified.
    equations = Model(
        _linearised,
        {"influenced": influenced, "member": members},
        numpy.concatenate(means),
        counts=sizes if counts is not None or is_traced(sizes) else None,
        **options,
    )
    likelihood = CensoredMean(equations, Subjects(values, events > 0, members, survivors.any(0)), of is None)
    return likelihood.knowing(smooth=True, unique_root=True, convex=True, peaks_at_root=True)
