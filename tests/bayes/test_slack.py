"""A slack frees the moment that the user stated, however the model conditions its instruments."""

import numpy as np
import pandas as pd
import pytest

import jaxel
from jaxel import bayes, models

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(120, 5)), columns=["a", "b", "c", "x", "y"]).assign(
    year=RNG.integers(1990, 2020, 120).astype(float)
)


def assert_frees(model, stated, doubted):
    """`stated(theta)` gives the moments as the user wrote them."""
    theta, slack = np.asarray(model.init), 0.02
    g = stated(theta)
    g[:, doubted] -= slack
    found = bayes.with_slack(model, doubted).log_ratio((theta, np.array([slack])))
    assert np.isfinite(found)
    np.testing.assert_allclose(found, jaxel.solve(np.linalg.qr(g)[0]).log_ratio, rtol=1e-6)


@pytest.mark.parametrize("powers", [0, 1, 2])
@pytest.mark.parametrize("doubted", [-3, -1])
def test_instruments_beside_raw_years(powers, doubted):
    controls = FRAME.year.to_numpy()[:, None] ** np.arange(powers + 1)
    x, z = np.c_[controls, FRAME.x], np.c_[controls, FRAME[["a", "b", "c"]]]
    y = FRAME.y.to_numpy()
    assert_frees(models.iv(y, x, z), lambda beta: z * (y - x @ beta)[:, None], doubted)


def test_a_regression_with_an_added_moment():
    x, y = np.c_[np.ones(120), FRAME.year], FRAME.y.to_numpy()
    model = models.regression(y, x).with_moments(lambda _, a: a, FRAME.a.to_numpy())
    assert_frees(model, lambda beta: np.c_[x * (y - x @ beta)[:, None], FRAME.a], 1)
