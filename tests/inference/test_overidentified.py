"""More moments than parameters: GMM, misspecification and weak instruments."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxel
from jaxel import models
from tests.oracles import el_statistic, table
from tests.textbook import chi2_fit


def test_iterated_gmm_is_the_fixed_point_of_its_weights():
    frame = table("iv_invalid.csv")
    x, z = (
        np.c_[np.ones(len(frame)), frame[["x", "w"]]],
        np.c_[np.ones(len(frame)), frame[["w", "z1", "z2", "z3", "z4"]]],
    )
    y, beta = frame.y.to_numpy(), np.zeros(3)
    for _ in range(100):
        g = z * (y - x @ beta)[:, None]
        weighted = np.linalg.solve(g.T @ g, z.T @ x).T
        beta = np.linalg.solve(weighted @ z.T @ x, weighted @ z.T @ y)
    fit = chi2_fit(models.iv("y ~ [x ~ z1 + z2 + z3 + z4] + w", frame), "iterated_gmm")
    np.testing.assert_allclose(fit.params, beta, rtol=1e-7)
    # The criterion is quadratic, so its intervals are Wald's.
    np.testing.assert_allclose(
        fit.confint(), beta[:, None] + np.outer(fit.std_errors, stats.norm.interval(0.95)), rtol=1e-6
    )


def unit_variance(theta, x):
    return x - theta, (x - theta) ** 2 - 1


def test_etels_robust_errors_are_schennachs_sandwich():
    x = np.random.default_rng(2).normal(0, 0.7, 250)
    fit = chi2_fit(jaxel.Model(unit_variance, x, 0.3), "etel")

    def equations(v):
        tau, kappa, tilt, theta = v[0], v[1:3], v[3:5], v[5]
        g, slopes = np.stack(unit_variance(theta, x), 1), np.c_[-np.ones(250), -2 * (x - theta)]
        e = np.exp(g @ tilt)
        shared = tau - e + e * (g @ kappa)
        return np.c_[
            e - tau, e[:, None] * g, shared[:, None] * g, e * (slopes @ kappa) + shared * (slopes @ tilt)
        ]

    root = optimize.root(lambda v: equations(v).mean(0), [1, 0, 0.3, 0, 0.3, 0], tol=1e-13).x
    bread = np.linalg.inv(
        [(equations(root + h) - equations(root - h)).sum(0) / 2e-6 for h in 1e-6 * np.eye(6)]
    ).T
    error = np.linalg.norm(equations(root) @ bread[-1])
    np.testing.assert_allclose([fit.params[0], fit.robust_std_errors[0]], [root[-1], error], rtol=1e-6)
    assert abs(error / fit.std_errors[0] - 1) > 0.05


def test_robust_errors_are_refused_for_el():
    with pytest.raises(ValueError, match="need method='etel'"):
        _ = chi2_fit(models.iv("y ~ [x ~ z1 + z2 + z3 + z4] + w", table("iv.csv"))).robust_std_errors


def test_moments_that_no_weights_can_balance():
    with pytest.raises(ValueError, match="no parameter was found at which positive weights"):
        chi2_fit(jaxel.Model(unit_variance, np.linspace(0, 1, 250), 0.3), "etel")


def test_estimates_and_sets_under_weak_instruments_match_a_scan_of_the_whole_line():
    rng = np.random.default_rng(6)
    grid, shapes = np.tan(np.linspace(-1.57, 1.57, 1500)), set()
    for _ in range(40):
        z, (u, v) = rng.normal(size=(24, 3)), rng.normal(size=(2, 24))
        x = z @ [0.35, 0.2, 0] + 0.8 * u + 0.6 * v
        y = x + u
        fit = chi2_fit(models.iv(y, x[:, None], z))
        scanned, minimum = (
            jaxel.solve(z * (y - grid[:, None] * x)[..., None]).statistic,
            fit.overidentification.statistic,
        )
        np.testing.assert_allclose(minimum, el_statistic(z * (y - fit.params * x)[:, None]))
        assert minimum <= scanned.min() + 1e-9
        for robust, critical in (False, minimum + stats.chi2.ppf(0.95, 1)), (True, stats.chi2.ppf(0.95, 3)):
            pieces = fit.confidence_set(robust=robust)
            shapes.add(len(pieces))
            inside = sum(((lower <= grid) & (grid <= upper) for lower, upper in pieces), 0 * grid) > 0
            np.testing.assert_array_equal(inside, scanned <= critical)
    assert shapes >= {0, 1, 2}


def test_an_interval_encloses_a_second_root():
    x = np.random.default_rng(0).normal(4, 1, 40)
    fit = chi2_fit(jaxel.Model(lambda theta, x: x - jnp.square(theta), x, 1.0))
    lower, upper = chi2_fit(models.mean(x)).confint("mean") ** 0.5
    np.testing.assert_allclose(fit.confidence_set(), [(-upper, -lower), (lower, upper)])
