"""Effective sample sizes and R-hat (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021).

blackjax has these too, but only in JAX, where compiling them takes longer than sampling a small model.
"""

import math
from collections.abc import Callable

import jax.scipy.special
import scipy.special
from jaxtyping import Array, Float

from jaxel.runtime.arrays import each, is_on_host, xp
from jaxel.runtime.compiling import compiled
from jaxel.runtime.cores import default_platform

Chains = Float[Array, "chains draws"]
Scalar = Float[Array, ""]

_TAIL = 0.05
_BLOM = 3 / 8  # The offset that turns ranks into plotting positions.
_WORTH_AN_ACCELERATOR = 2**20  # Numbers among the draws.


def _split(x: Chains) -> Chains:
    """Each half as a chain of its own, so that a drift shows as disagreement."""
    half = x.shape[1] // 2
    return x[:, : 2 * half].reshape(-1, half)


def _normal_scores(x: Chains) -> Chains:
    """Of the ranks among all the chains. Tied draws share theirs."""
    order = xp.argsort(x.ravel())
    ordered = x.ravel()[order]
    below, through = (xp.searchsorted(ordered, ordered, side).astype(x.dtype) for side in ("left", "right"))
    positions = ((below + 1 + through) / 2 - _BLOM) / (x.size + 1 - 2 * _BLOM)
    scores = (scipy.special if is_on_host() else jax.scipy.special).ndtri(positions)
    return scores[xp.argsort(order)].reshape(x.shape)


def _variances(x: Chains) -> tuple[Scalar, Scalar]:
    """Within the chains, and the estimate of the posterior's that counts their disagreement too."""
    within, length = x.var(1, ddof=1).mean(), x.shape[1]
    return within, within * (length - 1) / length + x.mean(1).var(ddof=1)


def _rhat(x: Chains) -> Scalar:
    within, pooled = _variances(x)
    return xp.sqrt(pooled / within)


def _ess(x: Chains) -> Scalar:
    """By Geyer's initial monotone sequence. It is 0 if no chain moves."""
    length, (within, pooled) = x.shape[1], _variances(x)
    padded = 2 ** (2 * length - 1).bit_length()  # So that the lags do not wrap round.
    power = (abs(xp.fft.rfft(x - x.mean(1, keepdims=True), padded)) ** 2).mean(0)
    covariances = xp.fft.irfft(power, padded)[: length - length % 2] / length
    correlations = xp.where(xp.arange(len(covariances)) == 0, 1, 1 - (within - covariances) / pooled)
    pairs = xp.minimum.accumulate(correlations[::2] + correlations[1::2])
    # The even lag of the first pair that is left out steadies the estimate for antithetic chains.
    next_even = xp.where((pairs <= 0).any(), correlations[::2][(pairs <= 0).argmax()], 0)
    time = 2 * xp.maximum(pairs, 0).sum() - 1 + xp.maximum(next_even, 0)
    return xp.where((x == x[:, :1]).all(), 0, x.size / xp.maximum(time, 1 / math.log10(x.size)))


def _bulk(x: Chains) -> Float[Array, " 2"]:
    scores, folded = _normal_scores(x), _normal_scores(abs(x - xp.median(x)))
    return xp.stack([_ess(scores), xp.maximum(_rhat(scores), _rhat(folded))])


def _tails(x: Chains) -> Scalar:
    lower, upper = xp.quantile(x, xp.array([_TAIL, 1 - _TAIL], x.dtype))
    return xp.minimum(_ess((x <= lower).astype(x.dtype)), _ess((x >= upper).astype(x.dtype)))


def _of_each(draws: Float[Array, "chains draws p"], measure: Callable[[Chains], Array]) -> Array:
    return each(lambda x: xp.where(xp.isnan(x).any(), xp.nan, measure(_split(x))), xp.moveaxis(draws, -1, 0))


def _measured(draws: Float[Array, "chains draws p"], measure: Callable[[Chains], Array]) -> Array:
    """NumPy sorts faster than XLA does on a CPU, but far slower than an accelerator."""
    accelerated = draws.size >= _WORTH_AN_ACCELERATOR and default_platform() != "cpu"
    return (compiled(_of_each) if accelerated else _of_each)(draws, measure=measure)


def ess_and_rhat(draws: Float[Array, "chains draws p"]) -> Float[Array, "2 p"]:
    """The bulk effective sample size, and the larger of the R-hats for location and for scale."""
    return _measured(draws, _bulk).T


def tail_ess(draws: Float[Array, "chains draws p"]) -> Float[Array, " p"]:
    """The smaller of the effective sample sizes of the 5% and 95% quantiles."""
    return _measured(draws, _tails)
