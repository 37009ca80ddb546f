"""Reference distributions, against their formulas and against a bootstrap done one resample at a time."""

import numpy as np
import pytest
from scipy import stats

import jaxel
from jaxel import models
from tests.oracles import CRITICAL, el_statistic, table
from tests.textbook import chi2_fit

X = table("skewed.csv").x.to_numpy()
PAIRS = table("bivariate.csv").to_numpy()


def test_f():
    fit, n = chi2_fit(models.mean(PAIRS)), len(PAIRS)
    expected = stats.f.sf(el_statistic(PAIRS - [4, 2]) * (n - 2) / (2 * (n - 1)), 2, n - 2)
    np.testing.assert_allclose(fit.test([4, 2], calibration="F").p_value, expected)
    counts = 1 + np.arange(40) % 3
    ends = chi2_fit(models.mean(X, counts=counts)).confint("mean", calibration="f")
    np.testing.assert_allclose(
        [el_statistic(X.repeat(counts) - end) for end in ends], stats.f.ppf(0.95, 1, counts.sum() - 1)
    )


def test_bartlett():
    b = (stats.kurtosis(X) + 3) / 2 - stats.skew(X) ** 2 / 3
    ends = chi2_fit(models.mean(X)).confint("mean", calibration="bartlett")
    np.testing.assert_allclose([el_statistic(X - end) for end in ends], CRITICAL * (1 + b / 40))
    centred = PAIRS - PAIRS.mean(0)
    inner = centred @ np.linalg.solve(np.cov(PAIRS.T, ddof=0), centred.T)
    b = ((inner.diagonal() ** 2).mean() / 2 - (inner**3).mean() / 3) / 2
    found = chi2_fit(models.mean(PAIRS)).test([4, 2], calibration="bartlett").p_value
    np.testing.assert_allclose(found, stats.chi2.sf(el_statistic(PAIRS - [4, 2]) / (1 + b / len(PAIRS)), 2))


def agree(p_value, statistics, observed):
    share = np.mean(np.array(statistics) >= observed)
    assert 0.03 < share < 0.6
    np.testing.assert_allclose(
        p_value, share, atol=3.5 * np.sqrt(share * (1 - share) * (1 / len(statistics) + 1 / 1999))
    )


@pytest.mark.parametrize("counts", [None, 1 + np.arange(40) % 2], ids=["rows", "counts"])
def test_the_bootstrap_of_a_mean(counts):
    x = X if counts is None else X.repeat(counts)
    fit = chi2_fit(models.mean(X, counts=counts))
    resampled = jaxel.solve(np.random.default_rng(0).choice(x, (20_000, len(x), 1)) - x.mean()).statistic
    test = fit.test(4.2, calibration="bootstrap")
    agree(test.p_value, resampled, test.statistic)
    for end in fit.confint("mean", 0.9, calibration="bootstrap", key=3):
        agree(0.1, resampled, el_statistic(x - end))
    assert (
        test.p_value
        == fit.test(4.2, calibration="bootstrap").p_value
        != fit.test(4.2, calibration="bootstrap", key=1).p_value
    )
    assert np.isinf(fit.confint(level=0.9999, calibration="bootstrap")).all()


def test_the_bootstrap_of_a_profile(wage_fit, wages):
    rng = np.random.default_rng(0)
    null = {"lhs": [0, 1, -1, 0], "rhs": wage_fit.params[1] - wage_fit.params[2]}
    rows = rng.integers(0, 120, (600, 120))
    resampled = [
        chi2_fit(models.regression("wage ~ educ + exper + union", wages.iloc[r])).test(**null).statistic
        for r in rows
    ]
    test = wage_fit.test(lhs=null["lhs"], rhs=null["rhs"] - 0.2, calibration="bootstrap")
    agree(test.p_value, resampled, test.statistic)


def test_an_overidentified_bootstrap_resamples_with_the_fitted_weights():
    frame, rng = table("iv.csv"), np.random.default_rng(0)
    formula = "y ~ [x ~ z1 + z2 + z3 + z4] + w"
    fit = chi2_fit(models.iv(formula, frame))
    rows = rng.choice(len(frame), (300, len(frame)), p=fit.probabilities)
    resampled = [chi2_fit(models.iv(formula, frame.iloc[r])).overidentification.statistic for r in rows]
    test = fit.overidentification_test(calibration="bootstrap")
    agree(test.p_value, resampled, test.statistic)


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda: chi2_fit(models.mean(PAIRS)).confint(calibration="bartlett"), "some of the parameters"),
        (lambda: chi2_fit(models.mean(X), "etel").test(3, calibration="bartlett"), "other than EL"),
        (lambda: chi2_fit(models.quantile(X)).test(3, calibration="bartlett"), "step-function"),
        (lambda: chi2_fit(models.mean(X)).overidentification_test(calibration="bartlett"), "more moments"),
        (lambda: chi2_fit(models.mean(X), "extended").test(3, calibration="bootstrap"), "does not hold"),
        (
            lambda: chi2_fit(models.mean(X, counts=X)).test(3, calibration="bootstrap"),
            "counts must be whole",
        ),
        (
            lambda: chi2_fit(models.mean(X)).test(3, calibration="bootstrap", resamples=0),
            "resamples must be",
        ),
        (
            lambda: chi2_fit(models.mean(X)).confidence_set(robust=True, calibration="bootstrap"),
            "weak instruments",
        ),
    ],
)
def test_a_calibration_without_theory_is_refused(ask, cause):
    with pytest.raises(ValueError, match=cause):
        ask()


def test_extended_el_stretches_the_interval():
    plain, fit = chi2_fit(models.mean(X)).confint("mean"), chi2_fit(models.mean(X), "extended")
    np.testing.assert_allclose(
        fit.confint("mean") - X.mean(), (plain - X.mean()) * (1 + CRITICAL / 80), rtol=1e-7
    )
    inner = el_statistic(X - 12)
    outside_the_hull = X.mean() + (12 - X.mean()) * (1 + inner / 80)
    assert outside_the_hull > X.max()
    np.testing.assert_allclose(fit.test(outside_the_hull).statistic, inner)


def test_an_adjusted_interval_is_unbounded_if_the_statistic_levels_off_too_low():
    assert np.isinf(chi2_fit(models.mean(X), "adjusted").confint(level=1 - 1e-7)).all()
