"""What the data cannot test is declined with its cause, and the rest is still given."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import distributions
from scipy import stats

import jaxel
from jaxel import Status, models

FORMULA = "wage ~ educ + exper + union"
COUNTS = np.random.default_rng(0).poisson(4, 200) * 1.0


def assert_declines(fit, declined, cause):
    summary, others = fit.summary(), [name for name in fit.names if name not in declined]
    assert summary.loc[declined, ["std_error", "lower", "upper", "p_value"]].isna().all(axis=None)
    assert np.isfinite(summary.loc[others]).all(axis=None)
    assert np.isfinite(summary.estimate).all()
    (note,) = fit.notes
    assert note in str(fit)
    assert all(repr(name) in note for name in declined)
    for ask in fit.confint, fit.confidence_set, lambda name: fit.test({name: 0.5}):
        with pytest.raises(ValueError, match=f"'{declined[0]}' cannot be tested.*{cause}"):
            ask(declined[0])


@pytest.mark.parametrize("offset", [0, 1e-3, 1e4])
def test_one_treated_cluster(wages, offset):
    cluster = np.arange(120) // 6
    frame = wages.assign(union=1.0 * (cluster == 0))
    columns = np.c_[np.ones(120), frame[["educ", "exper", "union"]]]
    frame["wage"] += (
        offset - columns @ np.linalg.lstsq(columns, frame.wage)[0]
    )  # Rounding depends on θ̂'s size.
    fit = jaxel.fit(models.regression(FORMULA, frame, cluster=cluster))
    assert_declines(fit, ["union"], "do not vary")
    with pytest.raises(ValueError, match="'union' cannot be tested"):
        fit.test("educ = union = 0")
    assert fit.test("educ = exper = 0").p_value > 0.99
    assert np.isfinite(fit.confint("union", calibration="chi2")).all()


@pytest.mark.parametrize(("rows", "family"), [(1, "gaussian"), (2, "gaussian"), (1, "gamma")])
def test_a_level_whose_rows_are_alike(wages, rows, family):
    frame = wages.assign(wage=np.exp(wages.wage / 4), union=1.0 * (np.arange(120) < rows))
    frame.iloc[:rows] = frame.iloc[0].to_numpy()
    fit = jaxel.fit(models.regression(FORMULA, frame, family))
    assert_declines(fit, ["union"], "fitted exactly")
    without = jaxel.fit(models.regression("wage ~ educ + exper", frame.iloc[rows:], family))
    np.testing.assert_allclose(fit.confint()[:3], without.confint(), atol=2e-3)


def test_an_arm_with_no_events(wages):
    frame = wages.assign(ae=np.arange(120) >= 118, arm=np.arange(120) >= 60).astype(float)
    assert_declines(jaxel.fit(models.regression("ae ~ arm", frame)), ["Intercept", "arm"], "two_sample")


def test_an_exact_fit_says_why_it_has_no_intervals(wages):
    fit = jaxel.fit(models.regression(FORMULA, wages.assign(wage=1 + 2 * wages.educ)))
    assert_declines(fit, list(fit.names), "fitted exactly")
    with pytest.raises(ValueError, match="cannot be tested"):
        fit.confint()


def test_shares_can_be_tested_but_their_sum_and_a_constant_cannot():
    rng = np.random.default_rng(0)
    shares = pd.DataFrame(rng.dirichlet([2, 3], 40), columns=["a", "b"]).assign(c=7.0)
    fit = jaxel.fit(models.mean(shares))
    assert_declines(fit, ["c"], "do not vary")
    np.testing.assert_allclose(fit.confint("a"), jaxel.fit(models.mean(shares.a)).confint("mean"), rtol=1e-6)
    with pytest.raises(ValueError, match="This quantity cannot be tested"):
        fit.test("a + b = 0.9")


def test_a_batch_and_a_trace_decline_by_status():
    samples = np.random.default_rng(0).normal(size=(3, 40))
    samples[1] = 2
    fits = jaxel.fit_many(models.mean, samples)
    traced = jax.jit(jax.vmap(lambda x: jaxel.fit(models.mean(x)).test(0.1)))(samples)
    for test in fits.test(0.1), traced:
        assert test.status.tolist() == [Status.CONVERGED, Status.NO_VARIATION, Status.CONVERGED]
        assert np.isnan(test.p_value).tolist() == [False, True, False]
    np.testing.assert_allclose(traced.p_value, fits.test(0.1).p_value, rtol=1e-3)
    assert fits.summary().status.tolist() == ["CONVERGED", "NO_VARIATION", "CONVERGED"]


@pytest.mark.parametrize(
    "x", [COUNTS, COUNTS + np.random.default_rng(1).random(200)], ids=["tied", "distinct"]
)
@pytest.mark.parametrize("level", [0.5, 0.99])
def test_a_quantile_has_the_exact_test_and_interval(x, level):
    fit = jaxel.fit(models.quantile(x, level))
    for value in 3, 4, 4.5, 5, 9, 30:
        assert fit.test(value).p_value == pytest.approx(stats.quantile_test(x, q=value, p=level).pvalue)
    expected = stats.quantile_test(x, p=level).confidence_interval()
    np.testing.assert_array_equal(fit.confint("quantile"), np.nan_to_num(expected, nan=np.inf))


def test_tied_rows_count_on_either_side():
    def binomial_ratio(count):
        return 2 * stats.entropy([count, 200 - count], [1, 1]) * 200

    expected = [binomial_ratio((COUNTS <= 3).sum()), 0, binomial_ratio((COUNTS < 5).sum())]
    own, several = (
        jaxel.Model(lambda theta, x: (x < theta) - 0.5, COUNTS, 3.0),
        models.quantile(COUNTS, [0.25, 0.5]),
    )
    for model, name in (models.quantile(COUNTS), "quantile"), (own, own.names[0]), (several, "quantile[0.5]"):
        found = [jaxel.fit(model).test({name: value}).statistic for value in (3, 4, 5)]
        np.testing.assert_allclose(found, expected, atol=1e-9)
    np.testing.assert_allclose(
        [-2 * models.quantile(COUNTS).log_ratio(x) for x in (3, 4, 5)], expected, atol=1e-9
    )
    assert jaxel.fit(models.quantile(COUNTS, bandwidth="auto")).test(4).p_value == 1
    with pytest.raises(ValueError, match="tied"):
        jaxel.fit(several).confint([-1, 1])


def test_quantile_regression_declines_on_a_heap_and_not_for_a_few_ties():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.poisson(20, 200), "d": np.arange(200) % 2})
    assert_declines(jaxel.fit(models.quantile_regression("y ~ d", frame)), ["Intercept", "d"], "tied")
    rounded = jaxel.fit(models.quantile_regression("y ~ d", frame.assign(y=rng.normal(size=200).round(2))))
    assert not rounded.notes
    assert np.isfinite(rounded.confint()).all()


def test_a_posterior_declines_the_same_parameter(wages):
    frame = wages.assign(union=1.0 * (np.arange(120) < 2))
    frame.iloc[1] = frame.iloc[0]
    prior = {"union": distributions.HalfNormal(0.01), "educ": distributions.Normal(0.5, 0.1)}
    posterior = jaxel.sample(models.regression(FORMULA, frame), prior)
    without = jaxel.sample(models.regression("wage ~ educ + exper", frame.iloc[2:]), {"educ": prior["educ"]})
    assert np.isnan(posterior.summary().loc["union"]).all()
    assert "'union' cannot be tested" in repr(posterior)
    np.testing.assert_array_less(abs(posterior.mean[:3] - without.mean), 0.12 * without.sd)
    np.testing.assert_allclose(posterior.sd[:3], without.sd, rtol=0.1)


def test_a_posterior_with_nothing_to_give_says_why():
    frame = pd.DataFrame({"y": COUNTS, "d": np.arange(200) % 2})
    with pytest.raises(ValueError, match="tied at the fitted value"):
        jaxel.sample(models.quantile_regression("y ~ d", frame))


def test_one_treated_cluster_in_a_logit_and_with_extra_instruments(wages):
    cluster = np.arange(120) // 6
    frame = wages.assign(treated=1.0 * (cluster == 3), x=wages.educ + wages.exper + wages.wage)
    assert_declines(
        jaxel.fit(models.regression("union ~ treated + educ", frame, "logit", cluster=cluster)),
        ["treated"],
        "do not vary",
    )
    with pytest.raises(ValueError, match=r"cluster of row 18, .* singled out"):
        jaxel.fit(models.iv("wage ~ treated + [x ~ educ + exper]", frame, cluster=cluster))
