"""Effective sample sizes and R-hat, against blackjax's and the theory of autoregressions."""

import jax
import numpy as np
from blackjax import diagnostics
from scipy import signal

from jaxel.bayes.diagnostics import ess_and_rhat, tail_ess
from jaxel.runtime.arrays import on_host


def autoregression(correlation, shape):
    return signal.lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=shape))


def ours(draws):
    return *ess_and_rhat(draws), tail_ess(draws)


def test_they_are_blackjaxs_on_the_host_and_compiled(x64):
    sticky, antithetic = autoregression(0.8, (3, 401)), autoregression(-0.3, (3, 401))
    unequal = antithetic * np.c_[[1, 1, 1.3]]
    broken = np.where(np.arange(401) == 7, np.nan, sticky)
    draws = np.stack([sticky, antithetic, sticky.round(), unequal, broken], -1)
    expected = jax.jit(lambda x: (diagnostics.ess_bulk(x), diagnostics.rhat(x), diagnostics.ess_tail(x)))(
        draws
    )
    with on_host():
        np.testing.assert_allclose(ours(draws), expected, rtol=1e-9)
    np.testing.assert_allclose(jax.jit(ours)(draws), expected, rtol=1e-9)


def test_the_size_of_an_autoregression_of_stuck_chains_and_of_chains_apart():
    draws = autoregression(0.5, (4, 20000))
    apart = np.arange(4)[:, None]
    with on_host():
        ess, rhat = ess_and_rhat(np.stack([draws, 0 * draws + apart, draws + 9 * apart], -1))
    np.testing.assert_allclose(ess[:2], [80000 * (1 - 0.5) / (1 + 0.5), 0], rtol=0.05)
    assert ess[2] < 10
    assert rhat[0] < 1.001 < 2 < rhat[2]
