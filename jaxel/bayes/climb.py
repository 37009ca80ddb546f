"""Following gradients to the posterior's mode, and finding feasible points around it for the chains."""

from typing import NamedTuple

import jax
import numpy as np
from blackjax.mcmc.hmc import HMCState
from jaxtyping import Array, Bool, Float, Int

from jaxel.bayes.batch import HANDFUL, with_gradients
from jaxel.bayes.density import StandardPosterior
from jaxel.bayes.host import Key, cholesky, normal, split
from jaxel.bayes.start import Start
from jaxel.numerics.bfgs import updated_inverse
from jaxel.runtime.arrays import choose, while_loop, xp
from jaxel.runtime.execute import Effort

_MAX_ROUNDS = 200
_SETTLED_GAIN = 1e-4
# A value for each point of a round. The radii are in standard deviations.
_STEP_LENGTHS = np.r_[4, 2, 1, 0.5, 0.25 ** np.arange(1, HANDFUL - 3)]
_SEARCH_RADII = np.r_[0, 2.0 ** np.linspace(-2, 6, HANDFUL - 1)]
_START_RADII = np.r_[[1.5] * (HANDFUL - 8), [1.0] * 3, 0.5, 0.25, 0.1, 0.01, 0]
_START_WITHIN = 10  # Of the mode's log density, for each parameter. Further down, the walls are too steep.


class _Ascent(NamedTuple):
    best: HMCState
    covariance: Float[Array, "p p"]
    tried: HMCState
    at_mode: Bool[Array, ""]
    finished: Bool[Array, ""]
    rounds: Int[Array, ""]
    needed_care: Bool[Array, ""]


def _ascend(target: StandardPosterior, key: Key) -> _Ascent:
    """Each round tries a batch of points: at random until one is feasible, then uphill, and lastly
    around the mode. One loop does all three so that a trace holds the solver once."""
    p, dtype, keys = len(target.centre), target.centre.dtype, split(key, _MAX_ROUNDS + 2)

    # Copies, since JAX remembers an array in the precision of the first trace that uses it.
    lengths, search_radii, start_radii = (
        values.astype(dtype)[:, None] for values in (_STEP_LENGTHS, _SEARCH_RADII, _START_RADII)
    )

    def one_round(now: _Ascent) -> _Ascent:
        feasible = now.best.logdensity > -xp.inf
        noise = normal(keys[now.rounds], (HANDFUL, p), dtype) @ cholesky(now.covariance).T
        uphill = now.covariance @ now.best.logdensity_grad
        moves = xp.where(feasible, lengths * uphill, search_radii * noise)
        positions = now.best.position + xp.where(now.at_mode, start_radii * noise, moves)
        values, _, gradients, with_care = with_gradients(target, positions)
        assert gradients is not None
        assert with_care is not None
        usable = xp.isfinite(values) & xp.isfinite(gradients).all(1)
        tried = HMCState(positions, xp.where(usable, values, -xp.inf), gradients)

        top = jax.tree.map(lambda field: field[tried.logdensity.argmax()], tried)
        best = choose(~now.at_mode & (top.logdensity > now.best.logdensity), top, now.best)
        move, fall = best.position - now.best.position, now.best.logdensity_grad - best.logdensity_grad
        settled = feasible & (best.logdensity - now.best.logdensity < _SETTLED_GAIN)
        return _Ascent(
            best=best,
            covariance=updated_inverse(now.covariance, move * feasible, fall),
            tried=tried,
            at_mode=settled | (now.rounds >= _MAX_ROUNDS),
            finished=now.at_mode,
            rounds=now.rounds + 1,
            needed_care=now.needed_care | with_care.any(),
        )

    nowhere = HMCState(xp.zeros(p, dtype), xp.array(-xp.inf, dtype), xp.zeros(p, dtype))
    untried, no = jax.tree.map(lambda field: xp.stack([field] * HANDFUL), nowhere), xp.array(False)
    start = _Ascent(nowhere, xp.eye(p, dtype=dtype), untried, no, no, xp.int32(0), no)
    return while_loop(lambda now: ~now.finished, one_round, start)


def climbed(start: Start, key: Key, chains: int) -> Start:
    """Centred on the mode, with the chains around it. If the solver needed care there, it keeps it."""
    target, ascent = start.target, _ascend(start.target, key)
    if target.effort < Effort.FULL and ascent.needed_care:
        target = target.making(Effort.FULL)
    close = ascent.tried.logdensity >= ascent.best.logdensity - _START_WITHIN * len(start.centre)
    chosen = xp.argsort(~close, stable=True)[xp.arange(chains) % xp.maximum(close.sum(), 1)]
    points = jax.tree.map(lambda field: field[chosen], ascent.tried)
    return start._replace(
        target=target, centre=ascent.best.position, covariance=ascent.covariance, chains=points
    )
