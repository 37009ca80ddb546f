"""The posterior of one parameter, by quadrature."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Bool, Float

from jaxel.bayes.batch import log_densities
from jaxel.bayes.checks import check_feasible, check_moments, check_tails
from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.evidence import log_uniform
from jaxel.bayes.host import conduct
from jaxel.bayes.prior import Prior, as_prior
from jaxel.bayes.scouts import NEGLIGIBLE, Scouts, distinct, send_scouts
from jaxel.bayes.start import Start, find_start, prepared
from jaxel.dual.methods import Method, as_method
from jaxel.models.jumps import may_jump
from jaxel.models.likelihood import Likelihood, check_is_likelihood
from jaxel.numerics.bisection import bisect
from jaxel.runtime import precision
from jaxel.runtime.arrays import is_on_host, repeat, xp
from jaxel.runtime.batches import if_needed
from jaxel.runtime.checks import check_level
from jaxel.runtime.compiling import compiled, stepwise
from jaxel.runtime.precision import AnyArray, numpy_for
from jaxel.runtime.status import Status

_DEPTH = 36  # The nodes cover where the log density is within this of its peak.
_ROUNDS = 12
_PANELS = 128
_MODES_A_SET = 4  # Untraced, there are `_PANELS` for every so many modes.
_MOST_MODES = 64
_MODE_WIDTH = 4  # In standard deviations. Half of a mode's own panels lie within this.
_STARTS, _STARTS_WITH_ONE_ROOT = 100, 8
_FIRST_REACH = 10
_LINEAR_WITHIN = 8  # Panels are equal in arcsinh(z / this), so most stay near z = 0 if the tails are long.
_NODES, _SHARES = np.polynomial.legendre.leggauss(4)
# The search's points crowd towards the ends, so that it soon finds an edge of the hull closely.
_PROBES = np.tanh(np.linspace(-6, 6, 64)) / np.tanh(6)
_PROBES = np.sort(np.r_[_PROBES[np.abs(_PROBES) > 0.97], np.linspace(-0.95, 0.95, 31)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Quadrature:
    """A posterior as `nodes` with `weights`. `status` is a `jaxel.Status`; after a failure they are NaN."""

    nodes: Float[AnyArray, " nodes"]
    weights: Float[AnyArray, " nodes"]
    status: Any
    _log_evidence: Any
    _fine: tuple[Float[AnyArray, " points"], Float[AnyArray, " points"]]
    """Points close enough to interpolate between, and the cdf at them."""
    _prior: Prior

    def moment(self, order: int) -> Float[AnyArray, "*batch"]:
        """E θ^order."""
        return (self.weights * self.nodes**order).sum(-1)

    @property
    def mean(self) -> Float[AnyArray, "*batch"]:
        return self.moment(1)

    @property
    def sd(self) -> Float[AnyArray, "*batch"]:
        return (self.weights * (self.nodes - self.mean[..., None]) ** 2).sum(-1) ** 0.5

    @property
    def log_marginal_likelihood(self) -> Float[AnyArray, "*batch"]:
        """The log of the integral of prior × Π p_i. It needs a proper prior."""
        self._prior.require_proper(["the parameter"], "the marginal likelihood")
        return self._log_evidence

    def cdf(self, t: Any) -> Float[AnyArray, "..."]:
        return numpy_for(self._fine, t).interp(t, *self._fine)

    def quantile(self, probability: Any) -> Float[AnyArray, "..."]:
        numpy = numpy_for(self._fine, probability)
        return numpy.interp(numpy.asarray(probability), *self._fine[::-1])

    def interval(self, level: float = 0.95) -> Float[AnyArray, " 2"]:
        """The central credible interval."""
        check_level(level)
        return self.quantile([(1 - level) / 2, (1 + level) / 2])

    def __repr__(self) -> str:
        if precision.is_traced(self) or self.nodes.ndim > 1:
            return f"Quadrature(nodes of shape {self.nodes.shape})"
        return f"Quadrature(mean {self.mean:.6g}, sd {self.sd:.3g})"


def _compressed(z: Any) -> Any:
    return xp.arcsinh(z / _LINEAR_WITHIN)


def _between(edges: Float[Array, " panels+1"], positions: np.ndarray) -> Float[Array, "points 1"]:
    """The z at these positions, from -1 to 1, in each panel. The edges are compressed."""
    lower, upper = edges[:-1, None], edges[1:, None]
    places = (lower + upper + (upper - lower) * positions.astype(edges.dtype)) / 2
    return _LINEAR_WITHIN * xp.sinh(places).reshape(-1, 1)


def _probes(ends: Float[Array, " 2"], landmarks: Float[Array, " landmarks"]) -> Float[Array, "points 1"]:
    return xp.sort(xp.append(_between(_compressed(ends), _PROBES), landmarks))[:, None]


def _adjusted(z: Float[Array, "points 1"], values: Float[Array, " points"]) -> Float[Array, " 2"]:
    """The range, cut back to the last point that matters on each side, or widened if that is its end."""
    z = z[:, 0]
    values = xp.where(xp.isnan(values), -xp.inf, values) + xp.log(xp.hypot(_LINEAR_WITHIN, z))
    matters, width = values >= values.max() - _DEPTH, z[-1] - z[0]
    wider = xp.concatenate([z[:1] - 3 * width, z, z[-1:] + 3 * width])
    return wider[xp.array([matters.argmax(), len(z) + 1 - matters[::-1].argmax()])]


def _equal_edges(ends: Float[Array, " 2"]) -> Float[Array, " panels+1"]:
    first, last = _compressed(ends)
    return xp.linspace(first, last, _PANELS + 1)


@compiled
def _modes(scouts: Scouts, wanted: Bool[Array, " points"]) -> Scouts:
    return distinct(scouts, jnp.where(wanted, scouts.log_mass, -jnp.inf), _MOST_MODES)


@compiled
def _edges_around(modes: Scouts, ends: Float[Array, " 2"], panels: int) -> Float[Array, " panels+1"]:
    """Each mode draws an equal share of the panels towards it, and one more share spans the range."""
    first, last = _compressed(ends)

    def shares_below(edges: Array) -> Array:
        offsets = (_LINEAR_WITHIN * jnp.sinh(edges)[:, None] - modes.z[:, 0]) * modes.root[:, 0, 0]
        own = jnp.arctan(offsets / _MODE_WIDTH).sum(1, where=modes.log_density > -jnp.inf) / jnp.pi
        return own + edges / (last - first)

    least, most = shares_below(jnp.stack([first, last]))
    wanted = jnp.linspace(least, most, panels + 1)
    bracket = jnp.full_like(wanted, first), jnp.full_like(wanted, last)
    return bisect(lambda edges: shares_below(edges) < wanted, *bracket, jnp.finfo(ends.dtype).nmant).outside


def _edges(start: Start) -> Float[Array, " panels+1"]:
    """Panels that cover all the mass that scouts find, and resolve each mode."""
    target, dtype = start.target, start.target.centre.dtype
    first_ends = np.array([-_FIRST_REACH, _FIRST_REACH], dtype)

    def fitted_ends(ends: Any, landmarks: Any) -> Array:
        def adjust(_: Any, ends: Array) -> Array:
            return _adjusted(z := _probes(ends, landmarks), log_densities(target, z))

        return repeat(_ROUNDS, adjust, ends)

    if target.has_one_peak:
        return _equal_edges(fitted_ends(first_ends, first_ends[:0]))
    count = _STARTS_WITH_ONE_ROOT if target.model.traits.unique_root else _STARTS
    scouts = send_scouts(start, xp.zeros((1, 1), dtype), count).solved(target)
    z, best = scouts.z[:, 0], scouts.log_mass.argmax()
    matters = scouts.log_mass > scouts.log_mass[best] - NEGLIGIBLE
    found = xp.where(matters, z, z[best])
    landmarks = xp.stack([found.min(), z[best], found.max()])
    ends = fitted_ends(landmarks[::2] + first_ends, landmarks)

    def around_modes(wanted: Array) -> Array:
        modes = _modes(scouts, wanted)
        sets = math.ceil(xp.isfinite(modes.log_density).sum() / _MODES_A_SET) if is_on_host() else 1
        return _edges_around(modes, ends, panels=_PANELS * sets)

    elsewhere = matters & scouts.at_mode & (scouts.distances(best, scouts.z) > 1)
    return if_needed(elsewhere.any(), around_modes, matters & scouts.at_mode, _equal_edges(ends))


_FINE = np.linspace(-1, 1, 97)[1:]
# The integral, from a panel's start to each of its fine points, of the cubic through its nodes.
_PARTIAL = np.polynomial.polynomial.polyval(
    _FINE, np.polynomial.polynomial.polyint(np.linalg.inv(np.vander(_NODES, increasing=True)), lbnd=-1)
)


def _nodes(edges: Float[Array, " panels+1"]) -> Float[Array, "nodes 1"]:
    return _between(edges, _NODES)


@compiled
def _integrated(
    target: StandardPosterior, edges: Float[Array, " panels+1"], values: Float[Array, " nodes"], status: Any
) -> Quadrature:
    def thetas(z: Array) -> Array:
        return target.constrain(z)[0][:, 0] + jnp.where(status == Status.CONVERGED, 0, jnp.nan)

    z = _nodes(edges)
    slopes = jnp.hypot(_LINEAR_WITHIN, z).reshape(-1, len(_NODES)) * jnp.diff(edges)[:, None] / 2
    heights = jnp.where(jnp.isnan(values), -jnp.inf, values).reshape(slopes.shape) + jnp.log(slopes)
    log_integral = logsumexp(heights, b=_SHARES.astype(z.dtype))
    heights = jnp.exp(heights - log_integral)
    within = heights @ _PARTIAL.astype(z.dtype)
    cdf = jnp.append(0, within + (within[:, -1].cumsum() - within[:, -1])[:, None])
    points = jnp.vstack([_between(edges[:2], np.array([-1.0])), _between(edges, _FINE)])
    fine = thetas(points), jnp.clip(jax.lax.cummax(cdf), 0, 1)
    weights = (heights * _SHARES.astype(z.dtype)).ravel()
    return Quadrature(thetas(z), weights, status, log_integral + log_uniform(target), fine, target.prior)


@stepwise("method")
def _quadrature(model: Likelihood, prior: Prior, method: Method) -> Quadrature:
    start = find_start(model, prior, method)
    status = check_tails(start, check_moments(start))
    values = log_densities(start.target, _nodes(edges := _edges(start)))
    return _integrated(start.target, edges, values, check_feasible(start, values, status))


def quadrature(model: Likelihood, prior: Any = None, method: str | Method = "el") -> Quadrature:
    """The posterior of a model with one parameter and continuous moments, without sampling error.

    `prior` and `method` are as for `jaxel.sample`. It works under `jit` and `vmap`.
    """
    check_is_likelihood(model)
    if len(model.names) != 1:
        raise ValueError(f"quadrature is for one parameter, not {len(model.names)}; use jaxel.sample")
    method, parsed = as_method(method), as_prior(prior, model)

    def run(model: Likelihood, prior: Prior) -> Quadrature:
        traced = precision.is_traced(model, prior)
        model = prepared(model, traced)
        if not (traced or model.equations.traits.smooth or not may_jump(model.equations)):
            raise ValueError("quadrature needs continuous moments; use quantile_posterior or jaxel.sample")
        return conduct(_quadrature, model, prior, method=method)

    return precision.call(run, model, parsed)
