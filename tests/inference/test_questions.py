"""Hypotheses, intervals, regions and tables, against SciPy's search over a separate solver."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxel
from jaxel import Status, models
from tests.oracles import CRITICAL, el_statistic, least
from tests.textbook import chi2_fit


def profiled(wages, complete, start):
    """The least statistic over the free parameters, which `complete` turns into all four coefficients."""
    x = np.c_[np.ones(120), wages.educ, wages.exper, wages.union]
    y = wages.wage.to_numpy()
    return least(lambda free: el_statistic(x * (y - x @ complete(*free))[:, None]), start, 0.05)[0]


def test_every_way_to_write_a_hypothesis(wage_fit, wages):
    expected = profiled(wages, lambda a, b, c: [a, b, b, c], [1, 0.6, 0])
    for test in [
        wage_fit.test("educ = exper"),
        wage_fit.test("`exper` == educ"),
        wage_fit.test("2*(educ - exper)/3 + 1e-3 = .001"),
        wage_fit.test(["educ = exper", "-educ = -exper"]),
        wage_fit.test(lhs=[0, 1, -1, 0]),
        wage_fit.test(lhs=[[0, 1e9, -1e9, 0]], rhs=[0]),
        wage_fit.test(lhs="educ - exper", rhs=0),
        wage_fit.test("educ / exper = 1"),
    ]:
        np.testing.assert_allclose(
            [test.statistic, test.df, test.p_value], [expected, 1, stats.chi2.sf(expected, 1)], rtol=1e-7
        )
        np.testing.assert_allclose(test.params[1], test.params[2])
    joint = profiled(wages, lambda a, b: [a, b, 0.4, -0.1], [1, 0.8])
    for test in wage_fit.test({"exper": 0.4, "union": -0.1}), wage_fit.test("exper = 0.4, union = -1e-1"):
        np.testing.assert_allclose([test.statistic, test.df], [joint, 2], rtol=1e-7)


def test_the_whole_parameter_however_it_is_written(wage_fit, wages):
    theta = np.array([1, 0.8, 0.5, 0.1])
    x, mixing = np.c_[np.ones(120), wages.educ, wages.exper, wages.union], np.tril(np.ones((4, 4)))
    expected = el_statistic(x * (wages.wage.to_numpy() - x @ theta)[:, None])
    by_name = dict(zip(wage_fit.names[::-1], theta[::-1], strict=True))
    for test in wage_fit.test(theta), wage_fit.test(by_name), wage_fit.test(lhs=mixing, rhs=mixing @ theta):
        np.testing.assert_allclose([test.statistic, test.df], [expected, 4])


def test_one_sided_tests_halve_the_p_value_on_their_own_side(wage_fit):
    both = wage_fit.test({"educ": 0.6}).p_value
    assert wage_fit.params[1] > 0.6
    np.testing.assert_allclose(wage_fit.test({"educ": 0.6}, alternative="greater").p_value, both / 2)
    np.testing.assert_allclose(wage_fit.test("educ = 0.6", alternative="less").p_value, 1 - both / 2)


def test_an_interval_for_a_ratio_or_a_contrast_ends_at_the_critical_value(wage_fit, wages):
    ratio = wage_fit.confint("educ / exper")
    assert ratio[0] < wage_fit.params[1] / wage_fit.params[2] < ratio[1]
    np.testing.assert_allclose(
        wage_fit.confint(lambda beta: jnp.log(beta[1] / beta[2])), np.log(ratio), rtol=1e-7
    )
    for end in ratio:
        start = [1, wage_fit.params[1] / end, 0]
        np.testing.assert_allclose(
            profiled(wages, lambda a, b, c, r=end: [a, r * b, b, c], start), CRITICAL, rtol=1e-6
        )
    for end in wage_fit.confint([0, 1, 1, 0], 0.8):
        found = profiled(wages, lambda a, b, c, s=end: [a, b, s - b, c], [1, 0.8, 0])
        np.testing.assert_allclose(found, stats.chi2.ppf(0.8, 1), rtol=1e-6)


def test_a_ratio_whose_denominator_may_be_zero_has_an_unbounded_set(wage_fit):
    assert wage_fit.test({"union": 0}).p_value > 0.05
    (lowest, gap_start), (gap_end, highest) = wage_fit.confidence_set("educ / union")
    assert (lowest, highest) == (-np.inf, np.inf)
    for end in gap_start, gap_end:
        np.testing.assert_allclose(wage_fit.test(lhs=[0, 1, 0, -end]).statistic, CRITICAL, rtol=1e-6)
    with pytest.warns(jaxel.PiecesWarning):
        assert np.isinf(wage_fit.confint("educ / union")).all()


def test_a_regions_points_are_on_its_contour_and_go_round_once(wage_fit, wages):
    points = wage_fit.region("educ", "union", 0.9, points=40)
    for educ, union in points[::10]:
        found = profiled(wages, lambda a, b, e=educ, u=union: [a, e, b, u], [1, 0.5])
        np.testing.assert_allclose(found, stats.chi2.ppf(0.9, 2), rtol=1e-6)
    offsets = (points - wage_fit.params[[1, 3]]) @ [1, 1j]
    turns = np.angle(np.roll(offsets, -1) / offsets)
    assert (turns > 0).all()
    np.testing.assert_allclose(turns.sum(), 2 * np.pi)


def test_simultaneous_intervals_use_the_largest_of_correlated_normals(wage_fit):
    contrasts = np.array([[0, 1, -1, 0], [0, 1, 0, -1], [0, 0, 1, -1.0]])
    ends = wage_fit.confint(contrasts, simultaneous=True)
    critical = [
        wage_fit.test(lhs=row, rhs=end).statistic
        for row, pair in zip(contrasts, ends, strict=True)
        for end in pair
    ]
    np.testing.assert_allclose(critical, critical[0], rtol=1e-6)
    draws = np.random.default_rng(0).multivariate_normal(np.zeros(4), wage_fit.cov, 400_000) @ contrasts.T
    np.testing.assert_allclose(((draws / draws.std(0)) ** 2 < critical[0]).all(1).mean(), 0.95, atol=0.0015)


def test_a_far_test_converges_until_no_weights_are_left():
    x = np.arange(12.0)
    y = x + np.random.default_rng(0).normal(size=12)
    fit, steepest = chi2_fit(models.regression("y ~ x", {"x": x, "y": y})), np.diff(y).max()
    inside, outside = fit.test({"x": steepest - 1e-3}), fit.test({"x": steepest + 1e-3})
    assert (inside.status, outside.status) == (Status.CONVERGED, Status.INFEASIBLE)
    assert (outside.statistic, outside.p_value, fit.test({"x": -1e9}).status) == (
        np.inf,
        0,
        Status.INFEASIBLE,
    )
    residuals = y - inside.params[0] - inside.params[1] * x
    np.testing.assert_allclose(inside.statistic, el_statistic(np.c_[residuals, residuals * x]), rtol=1e-6)


def test_profiles_find_the_lowest_of_several_local_minima():
    """With a skewed regressor, a search that only follows the path is too high in a fifth of these."""
    rng = np.random.default_rng(5)
    for _ in range(25):
        x = rng.lognormal(size=12)
        y = x + x * rng.normal(size=12)
        fit = chi2_fit(models.regression("y ~ x", {"x": x, "y": y}))
        for slope in [*fit.confint("x", 0.99), *(fit.params[1] + np.array([-3, 3]) * fit.std_errors[1])]:
            residuals = (
                y - slope * x - np.linspace((y - slope * x).min(), (y - slope * x).max(), 1000)[:, None]
            )
            scanned = jaxel.solve(np.stack([residuals, residuals * x], -1)).statistic
            assert fit.test({"x": slope}).statistic <= np.nanmin(scanned) + 1e-6


@pytest.mark.parametrize(
    ("name", "formula", "family"),
    [
        ("ccard", "AVGEXP ~ AGE + INCOME + INCOMESQ + OWNRENT", "gaussian"),
        ("longley", "TOTEMP ~ GNPDEFL + GNP + UNEMP + ARMED + POP + YEAR", "gaussian"),
        ("star98", None, "binomial"),
    ],
)
def test_real_tables_in_any_units_offsets_and_order(name, formula, family):
    frame = getattr(sm.datasets, name).load_pandas().data
    if formula is None:  # Fifteen coefficients, on scales from 1 to 10⁵.
        frame = frame.assign(share=frame.NABOVE / (frame.NABOVE + frame.NBELOW))
        formula = "share ~ " + " + ".join(frame.columns[2:16])
    response, *regressors = formula.replace("~", "+").replace(" ", "").split("+")
    fit = chi2_fit(models.regression(formula, frame, family))
    theirs = sm.GLM.from_formula(formula, frame, family=getattr(sm.families, family.title())()).fit(
        cov_type="HC0", tol=1e-13
    )
    np.testing.assert_allclose([fit.params, fit.std_errors], [theirs.params, theirs.bse], rtol=1e-5)

    ends, x = fit.confint(), theirs.model.exog
    whitened = np.linalg.qr(x / abs(x).max(0))[0]
    for name, end in zip(np.repeat(fit.names, 2), ends.ravel(), strict=True):
        residuals = frame[response].to_numpy() - theirs.family.link.inverse(x @ fit.test({name: end}).params)
        np.testing.assert_allclose(el_statistic(whitened * residuals[:, None]), CRITICAL, rtol=1e-5)

    units = 10.0 ** np.resize([6, -5, 0, 3], len(regressors))
    changed = (frame[regressors] + 100 * frame[regressors].std()) * units
    other = chi2_fit(
        models.regression(f"y ~ {'+'.join(regressors[::-1])}", changed.assign(y=frame[response]), family)
    )
    np.testing.assert_allclose(
        (other.confint(regressors) * units[:, None] - ends[1:]) / fit.std_errors[1:, None], 0, atol=1e-5
    )


def test_the_table_and_the_printed_fit(wages):
    gappy = wages.assign(educ=wages.educ.mask(wages.index < 3))
    fit = chi2_fit(models.regression("wage ~ educ + exper + union", gappy, missing="drop"))
    table = fit.summary(0.9)
    counts = {"rows": 117, "rows_dropped": 3}
    assert table.attrs == {"method": "el", "status": "CONVERGED", "calibration": "chi2", "notes": []} | counts
    expected = np.c_[
        fit.params,
        fit.std_errors,
        fit.confint(level=0.9),
        [fit.test({name: 0}).p_value for name in fit.names],
    ]
    np.testing.assert_allclose([fit.p_values()], expected.T[-1:], rtol=1e-5)
    columns = ["estimate", "std_error", "lower", "upper", "p_value"]
    pd.testing.assert_frame_equal(
        table, pd.DataFrame(expected, pd.Index(fit.names, name="parameter"), columns), atol=0
    )
    heading, _, _, educ, _, union = str(pickle.loads(pickle.dumps(fit))).splitlines()
    assert heading == "el fit: 117 rows (3 dropped as missing), 4 moments, converged"
    assert educ.split()[::5] == ["educ", "<0.0001"]
    np.testing.assert_allclose(
        np.array(union.split()[1:], float),
        [*expected[3, :2], *fit.confint("union"), expected[3, 4]],
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda fit: fit.test({"Educ": 0}), "did you mean 'educ'"),
        (lambda fit: fit.test("educc = 0"), "did you mean 'educ'"),
        (lambda fit: fit.test("educ"), "needs an '='"),
        (lambda fit: fit.test("educ > 0"), "alternative='greater'"),
        (lambda fit: fit.test("educ = = 0"), "cannot read"),
        (lambda fit: fit.test("educ = 1 / 0"), "not finite"),
        (lambda fit: fit.test("educ = [1]"), "cannot read"),
        (lambda fit: fit.test("__import__('os') = 0"), "not a parameter"),
        (lambda fit: fit.test("educ = 0, educ = 1"), "contradict"),
        (lambda fit: fit.test("educ - educ = 0"), "involves no parameter"),
        (lambda fit: fit.test({"educ": np.nan}), "non-finite"),
        (lambda fit: fit.test(0.0), "must be like the model's init"),
        (lambda fit: fit.test(), "give either"),
        (lambda fit: fit.test(lhs=[1, 0]), "a column for each"),
        (lambda fit: fit.test("educ = exper = 0", alternative="less"), "single equation"),
        (lambda fit: fit.test("educ = 0", alternative="bigger"), "unknown alternative"),
        (lambda fit: fit.test("educ = 0", calibration="boot"), "did you mean 'bootstrap'"),
        (lambda fit: fit.confint(0.9), "write level="),
        (lambda fit: fit.confint(level=95), "between 0 and 1"),
        (lambda fit: fit.confidence_set(), "name one"),
        (lambda fit: fit.region("educ", "educ"), "no area"),
    ],
)
def test_bad_questions_name_their_cause(wage_fit, ask, cause):
    with pytest.raises(ValueError, match=cause):
        ask(wage_fit)
