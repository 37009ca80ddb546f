"""The default calibration, against textbook formulas with n × n matrices, and against its own tests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxel
from jaxel import models
from jaxel.inference.calibration import Conditional, Fisher, SquaredStudents
from tests.oracles import el_statistic, table

X = table("skewed.csv").x.to_numpy()
FORMULA = "wage ~ educ + exper + union"


def bell_mccaffrey(y, x, cluster, j):
    """Coefficient j, its CR2 standard error, and that error's degrees of freedom."""
    effects = np.linalg.pinv(x)
    annihilator = np.eye(len(y)) - x @ effects
    values, vectors = np.linalg.eigh(annihilator * (cluster[:, None] == cluster))
    loadings = (vectors / np.sqrt(values) @ vectors.T @ effects[j])[:, None] * (
        cluster[:, None] == np.unique(cluster)
    )
    gram = loadings.T @ annihilator @ loadings
    return effects[j] @ y, np.linalg.norm(y @ annihilator @ loadings), np.trace(gram) ** 2 / (gram**2).sum()


def design(frame):
    return frame.wage.to_numpy(), sm.add_constant(frame[["educ", "exper", "union"]]).to_numpy()


def test_standard_errors_are_hc2_and_chi2_keeps_the_sandwich(wages):
    fit, least_squares = jaxel.fit(models.regression(FORMULA, wages)), sm.OLS(*design(wages))
    np.testing.assert_allclose(fit.cov, least_squares.fit(cov_type="HC2").cov_params(), rtol=1e-8)
    sandwich = least_squares.fit(cov_type="HC0").bse
    np.testing.assert_allclose(fit.summary(calibration="chi2").std_error, sandwich)
    np.testing.assert_allclose(
        jaxel.fit(models.regression(FORMULA, wages), calibration="chi2").std_errors, sandwich
    )


def test_a_rare_level_gets_bell_and_mccaffreys_interval(wages):
    frame = wages.assign(union=np.arange(120) < 3, wage=np.random.default_rng(0).normal(size=120)).astype(
        float
    )
    estimate, error, df = bell_mccaffrey(*design(frame), np.arange(120), 3)
    fit = jaxel.fit(models.regression(FORMULA, frame))
    np.testing.assert_allclose(fit.confint("union"), stats.t.interval(0.95, df, estimate, error))
    test = fit.test({"union": estimate + 5 * error})
    np.testing.assert_allclose([test.p_value, test.denominator_df], [2 * stats.t.sf(5, df), df])
    assert test.chi2_p_value == stats.chi2.sf(test.statistic, 1) < 1e-6
    assert f"F(1, {df:.1f}); chi2 gives" in repr(test)


def test_a_users_own_regression_gets_the_same_correction(wages):
    y, x = design(wages.assign(union=1.0 * (np.arange(120) < 3)))
    fit = jaxel.fit(jaxel.Model(lambda beta, row: row[1] * (row[0] - row[1] @ beta), (y, x), np.zeros(4)))
    _, error, df = bell_mccaffrey(y, x, np.arange(120), 3)
    spread = fit._fitted.spreads(np.eye(4)[3:, None]).each
    np.testing.assert_allclose([fit.std_errors[3], spread.design_df[0]], [error, df])


def test_few_treated_clusters_get_cr2(wages):
    cluster = np.arange(120) // 6
    frame = wages.assign(union=1.0 * (cluster < 3))
    fit = jaxel.fit(models.regression(FORMULA, frame, cluster=cluster))
    _, errors, dfs = zip(*(bell_mccaffrey(*design(frame), cluster, j) for j in range(4)), strict=True)
    np.testing.assert_allclose(fit.std_errors, errors, rtol=0.02)
    np.testing.assert_allclose(fit._fitted.spreads(np.eye(4)[:, None]).each.design_df, dfs, rtol=0.1)


def test_two_periods_with_unit_dummies_have_the_error_of_first_differences():
    x, y = np.random.default_rng(0).normal(size=(2, 2, 8))
    columns = np.column_stack([x.ravel(), np.repeat([0, 1], 8), np.tile(np.eye(8), (2, 1))])
    differences = sm.OLS(y[1] - y[0], sm.add_constant(x[1] - x[0])).fit(cov_type="HC2")
    np.testing.assert_allclose(
        jaxel.fit(models.regression(y.ravel(), columns)).std_errors[0], differences.bse[1]
    )


@pytest.mark.parametrize("which", ["union", "educ - exper", "exp(educ)"])
def test_intervals_agree_with_tests(wages, which):
    wage = wages.wage + 30 * (np.arange(120) == 5)
    for frame in wages, wages.assign(wage=wage):
        fit = jaxel.fit(models.regression(FORMULA, frame))
        ends = fit.confint(which, 0.9)
        np.testing.assert_allclose([fit.test(f"{which} = {end}").p_value for end in ends], 0.1, rtol=1e-5)
        np.testing.assert_allclose(fit.confidence_set(which, 0.9), [ends], rtol=1e-6)
        assert fit.test(f"{which} = {ends[0]}", alternative="greater").p_value == pytest.approx(0.05, 1e-5)
    np.testing.assert_allclose(fit.p_values(), [fit.test({name: 0}).p_value for name in fit.names], rtol=1e-6)
    if which == "exp(educ)":
        np.testing.assert_allclose(np.log(ends), fit.confint("educ", 0.9), rtol=1e-6)


def test_a_region_agrees_with_its_test_and_holds_hotellings():
    pairs = table("bivariate.csv").to_numpy()
    fit = jaxel.fit(models.mean(pairs, counts=1.0 * (np.arange(60) < 8)))
    points = fit.region(points=8)
    np.testing.assert_allclose([fit.test(point).p_value for point in points], 0.05, rtol=1e-5)
    gaps = points - pairs[:8].mean(0)
    hotelling = 8 * (gaps @ np.linalg.inv(np.cov(pairs[:8].T)) * gaps).sum(1)
    assert (hotelling > 2 * 7 / 6 * stats.f.ppf(0.95, 2, 6) * (1 - 1e-9)).all()


def test_a_joint_test_is_not_misled_by_two_close_rows_in_a_rare_level():
    x = np.eye(4)[np.r_[np.arange(118) % 3, 3, 3]]
    x[:, 0] = 1
    y = np.r_[np.random.default_rng(0).normal(size=118), 3.0, 3.5]
    y[:118] -= x[:118] @ np.linalg.lstsq(x[:118], y[:118])[0]  # So all the evidence is the rare level's.
    fit = jaxel.fit(models.regression(y, x))
    estimate, error, df = bell_mccaffrey(y, x, np.arange(120), 3)
    equivalent = stats.chi2.isf(2 * stats.t.sf(estimate / error, df), 1)
    assert fit.test(lhs=np.eye(4)[1:]).p_value == pytest.approx(stats.chi2.sf(equivalent, 3), abs=0.07)
    points = fit.region("beta[1]", "beta[3]", points=8)
    p_values = [fit.test(lhs=np.eye(4)[[1, 3]], rhs=point).p_value for point in points]
    np.testing.assert_allclose(p_values, 0.05, rtol=1e-5)


def test_squared_students_hold_their_level():
    dfs = np.array([1.0, 3, 30])
    squares = np.random.default_rng(0).standard_t(dfs, (200_000, 3)) ** 2
    total = squares.sum(1)
    p_values = SquaredStudents(squares / total[:, None], dfs).tail(total, 3)
    assert 0.04 < np.mean(p_values < 0.05) < 0.052  # On 1 df the approximation is a little cautious.


def test_the_interval_keeps_its_long_side_and_tends_to_that_of_chi_square():
    x = np.random.default_rng(0).exponential(size=20_000)
    lower, upper = jaxel.fit(models.mean(x[:120])).confint("mean") - x[:120].mean()
    assert upper > -1.08 * lower
    ends = jaxel.fit(models.mean(x)).confint("mean")
    np.testing.assert_allclose([el_statistic(x - end) for end in ends], stats.chi2.ppf(0.95, 1), rtol=1e-3)


def test_one_huge_value_is_no_evidence():
    x = np.r_[np.random.default_rng(0).normal(size=39), 99999]
    test = jaxel.fit(models.mean(x)).test(-1.0)
    assert test.chi2_p_value < 1e-4
    assert test.p_value == pytest.approx(stats.ttest_1samp(x, -1).pvalue)


def test_intervals_respect_bounds_and_ranges():
    x = np.r_[np.full(39, 0.1), 50] + np.arange(40) / 1000
    bounded = jaxel.fit(models.mean(x, bounds=(0, None)))
    assert jaxel.fit(models.mean(x)).confint("mean")[0] < 0 == bounded.confint("mean")[0]
    assert bounded.test(-0.01).p_value == 0
    spread = jaxel.fit(models.variance(x))
    lower, upper = spread.confint("variance")
    assert 0 < lower < x.var() < upper
    assert spread.test({"variance": lower}).p_value == pytest.approx(0.05)
    weighted = jaxel.fit(models.mean(np.arange(40) < 2, sampling_weights=X)).confint("mean")
    assert 0 < weighted[0] < weighted[1] < 1


@pytest.mark.parametrize("calibration", ["f", "auto"])
def test_rows_that_the_moments_ignore_add_no_degrees_of_freedom(calibration):
    used = np.arange(40) < 6
    expected = jaxel.fit(models.mean(X, counts=1.0 * used), calibration=calibration).confint()
    for model in models.mean(X, sampling_weights=1.0 * used), models.conditional_mean(X, used):
        np.testing.assert_allclose(jaxel.fit(model, calibration=calibration).confint(), expected, rtol=1e-7)
    if calibration == "f":
        np.testing.assert_allclose(el_statistic(X[:6] - expected[0, 0]), stats.f.ppf(0.95, 1, 5))


def test_counts_stand_for_rows():
    counts = 1 + np.arange(40) % 3
    np.testing.assert_allclose(
        jaxel.fit(models.mean(X, counts=counts)).confint(), jaxel.fit(models.mean(X.repeat(counts))).confint()
    )


def test_a_proportions_test_holds_its_level_at_every_chance():
    n, chances = 30, np.linspace(0.002, 0.5, 250)
    fits = jaxel.fit_many(models.mean, np.arange(n) < np.arange(n + 1)[:, None])
    lower, upper = fits.confint("mean").T[..., None]
    missed = stats.binom.pmf(np.arange(n + 1)[:, None], n, chances) * ((chances < lower) | (chances > upper))
    assert 0.04 < missed.sum(0).max() < 0.075
    assert lower[0] == 0 < upper[0] < stats.beta.ppf(0.975, 1, n)  # Within Clopper and Pearson's.


def test_no_events_against_two_is_no_discovery():
    test = jaxel.fit(models.two_sample(np.zeros(30), np.arange(30) < 2)).test("difference = 0")
    assert test.statistic == pytest.approx(2.842, abs=1e-3)
    assert test.chi2_p_value < test.p_value < stats.fisher_exact([[0, 30], [2, 28]]).pvalue


def test_a_trace_gives_the_eager_interval_and_its_derivatives(x64):
    def ends(x, level):
        return jaxel.fit(models.mean(x)).confint("mean", level)

    values, (by_data, by_level) = jax.jit(lambda *at: (ends(*at), jax.jacrev(ends, (0, 1))(*at)))(X, 0.9)
    np.testing.assert_allclose(values, ends(X, 0.9), rtol=1e-8)
    move = np.random.default_rng(0).normal(size=40) * 1e-5
    np.testing.assert_allclose(by_data @ move, (ends(X + move, 0.9) - ends(X - move, 0.9)) / 2, rtol=1e-4)
    np.testing.assert_allclose(by_level, (ends(X, 0.90001) - ends(X, 0.89999)) / 2e-5, rtol=1e-4)


def test_the_chi_square_interval_has_a_derivative_in_its_level(x64):
    def upper(level):
        return jaxel.fit(models.mean(X), calibration="chi2").confint("mean", level)[1]

    np.testing.assert_allclose(
        jax.jit(jax.grad(upper))(0.9), (upper(0.90001) - upper(0.89999)) / 2e-5, rtol=1e-4
    )


def test_traced_f_quantiles_hold_in_float32_for_any_degrees_of_freedom():
    df = np.array([1, 2.5, 30, 1e3, 1e7])
    found = jax.jit(lambda df: Fisher(df + 1, 1).critical(0.05, 1))(jnp.asarray(df, jnp.float32))
    np.testing.assert_allclose(found, stats.f.isf(0.05, 1, df), rtol=1e-3)


@pytest.mark.parametrize(("strength", "extra"), [(5.0, 2), (30.0, 9), (400.0, 200), (30.0, 0)])
def test_the_conditional_reference_against_simulation(strength, extra):
    rng = np.random.default_rng(0)
    critical = Conditional(Fisher(51.0, 1), strength, extra).critical(0.05, 1)
    others = rng.gamma(extra / 2, 2, 400_000) / max(strength, critical)
    assert np.mean(rng.f(1, 50, 400_000) / critical + others > 1) == pytest.approx(0.05, abs=0.0015)
