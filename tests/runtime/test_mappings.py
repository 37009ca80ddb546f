import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxel
from jaxel.runtime import mappings


@pytest.fixture
def look(monkeypatch):
    """Makes a library call, with this share of the mappings in use before a release and after it."""
    monkeypatch.setattr(mappings, "_left_by_release", 0.0)

    def look_at(before, after):
        shares = iter([before, after])
        monkeypatch.setattr(mappings, "_next_look", 0)
        monkeypatch.setattr(mappings, "share_in_use", lambda: next(shares, 0.0))
        jaxel.models.mean([1, 2, 6]).log_ratio(2.0)

    return look_at


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits mappings")
def test_our_code_is_released_and_the_users_is_not(look, compilations):
    def count():
        return len(Path("/proc/self/maps").read_text().splitlines())

    x = np.array([-1.0, 2, 6])
    users = [jax.jit(lambda x: x.sum() + 1), jax.jit(jaxel.solve), jax.jit(jax.scipy.special.logsumexp)]
    for function in users:
        function(x)
    look(0, 0)
    mappings.release_own_code()
    with jaxel.compilation("always"):
        bare = count()
        ends, crowded = jaxel.fit(jaxel.models.mean(x), calibration="chi2").confint(), count()
        mappings.release_own_code()
        assert count() - bare < (crowded - bare) / 2
    with compilations() as seen:
        for function in users:
            function(x)
    assert not seen
    np.testing.assert_allclose(jaxel.fit(jaxel.models.mean(x), calibration="chi2").confint(), ends)


def test_a_crowd_of_other_code_costs_one_release_and_then_warns(look, monkeypatch):
    releases = []
    monkeypatch.setattr(mappings, "release_own_code", lambda: releases.append(1))
    monkeypatch.setattr(jax, "clear_caches", pytest.fail)
    counts = []
    for before, after in (0.6, 0.6), (0.75, 0.74), (0.76, 0.74), (0.85, 0.1), (0.71, 0.1):
        look(before, after)
        counts.append(len(releases))
    assert counts == [0, 1, 1, 2, 3]
    with pytest.warns(RuntimeWarning, match=r"jax\.clear_caches"):
        look(0.95, 0.94)
