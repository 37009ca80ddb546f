import concurrent.futures
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxel
from jaxel.runtime.stopping import hears_ctrl_c, listening, run_stoppably, stoppable_map
from jaxel.weighted import estimate


@pytest.fixture
def hearing_ctrl_c():
    """A job that a shell starts in the background ignores it."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def test_ctrl_c_ends_a_loop_that_would_take_hours(hearing_ctrl_c):
    def slow(x):
        return jax.lax.fori_loop(0, 10**6, lambda _, x: jnp.sin(x), x)

    @listening(True)
    def work():
        compiled = jax.jit(lambda x: stoppable_map(slow, x)).lower(x := np.ones(10**6)).compile()
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        return compiled(x)

    with pytest.raises(KeyboardInterrupt):
        run_stoppably(work)
    afterwards = listening(True)(lambda: stoppable_map(jnp.negative, np.ones(3)))
    np.testing.assert_array_equal(run_stoppably(afterwards), -1)


def test_only_the_main_thread_listens_whatever_the_others_are_called():
    with concurrent.futures.ThreadPoolExecutor(1, "MainThread") as pool:
        assert not pool.submit(hears_ctrl_c).result()


def test_a_stoppable_estimate_is_the_plain_one(monkeypatch):
    monkeypatch.setattr(estimate, "_PAIRS_WORTH_STOPPING", 0)
    x = np.random.default_rng(0).standard_cauchy(2000)
    expected = special.softmax(stats.cauchy.logpdf(x[:, None] - x).sum(0)) @ x
    np.testing.assert_allclose(
        jaxel.weighted_estimate(x, jaxel.families.Cauchy(scale=1.0), "single").estimate, expected
    )
