import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import jaxel
from tests.oracles import root_log_ratio
from tests.studies.pieces import OWN, assert_within_error, config


def test_coverage_of_binary_data_is_a_binomial_sum_and_leaving_the_hull_is_no_failure(run):
    summary = run("""
        replications = 60_000
        [data]
        distribution = "Bernoulli"
        probs = 0.2
        n = 12
        [grid]
        analysis.method = ["el", "ETEL"]
        [[analysis]]
        name = "chi2"
        model = "mean"
        measures = ["coverage", "size", "bias"]
        [[analysis]]
        name = "F"
        model = "mean"
        calibration = "f"
        measures = ["coverage"]
    """)
    k = np.arange(1, 12)
    statistic = 2 * (stats.binom.logpmf(k, 12, k / 12) - stats.binom.logpmf(k, 12, 0.2))
    chi2, f = (
        stats.binom.pmf(k, 12, 0.2) @ (statistic < c)
        for c in (stats.chi2.ppf(0.95, 1), stats.f.ppf(0.95, 1, 11))
    )
    assert not summary["failures"].any()
    assert_within_error(summary, [chi2, 1 - chi2, 0, f] * 2)


def test_a_study_adds_support_only_on_request(run):
    summary = run("""
        replications = 4000
        data = { distribution = "Bernoulli", probs = 0.05, n = 12 }
        analysis = [
            { name = "textbook", model = "mean", measures = ["coverage"] },
            { name = "auto", model = "mean", support = "auto", measures = ["coverage"] },
            { name = "bounds", model = "mean", support = [0, 1], measures = ["coverage"] },
        ]
    """)
    k = np.arange(13)
    statistic = 2 * (stats.binom.logpmf(k, 12, k / 12) - stats.binom.logpmf(k, 12, 0.05))
    covered = stats.binom.pmf(k, 12, 0.05) * (statistic < stats.chi2.ppf(0.95, 1))
    assert_within_error(summary, [covered[1:].sum(), covered.sum(), covered.sum()])


def test_an_unbounded_density_beside_the_classical_estimators(run):
    family = 'family = "generalized_laplace", shape = 0.2, skew = -1'
    summary = run(f"""
        replications = 4000
        data = {{ design = "generalized_laplace", n = 10, shape = 0.2, skew = -1, location = 5 }}
        analysis = [
            {{ name = "weighted", {family}, measures = ["rmse", "coverage"] }},
            {{ name = "best", {family}, method = "mle", measures = ["rmse"] }},
            {{ name = "mean", {family}, method = "mean", measures = ["bias"] }},
        ]
    """).set_index(["analysis", "measure"])
    assert not summary["failures"].any()
    assert summary["value"][:, "rmse"].max() < 0.06
    assert_within_error(summary.loc["mean"], -0.2)


def test_location_with_scale(run):
    summary = run("""
        replications = 600
        data = { distribution = "Normal", n = 20, loc = 5, scale = 3 }
        analysis = [{ name = "weighted", family = "normal", num_candidates = 500, measures = ["coverage"] }]
    """)
    assert summary["parameter"].tolist() == ["location", "scale"]
    assert_within_error(summary, 0.95)


def test_a_users_singular_model_and_method_match_the_built_in_ones(run):
    theirs = 'model = "own:twice"\nfactor = 3\nmethod = "own:Tilted"\nmeasures = ["coverage"]'
    summary = run(config(theirs, 'model = "mean"\nmethod = "etel"\nmeasures = ["coverage"]'), own_py=OWN)
    assert summary["parameter"].tolist() == ["joint", "mean"]
    assert 0.5 < summary["value"][0] == summary["value"][1] < 1


def test_a_file_is_analysed_once(run, folder):
    engel = jaxel.datasets.engel()
    summary = (
        run(
            """
        [data]
        file = "engel.csv"
        [[analysis]]
        name = "Bayes"
        formula = "foodexp ~ income"
        prior.income = { distribution = "Normal", loc = 0.6, scale = 0.001 }
        measures = ["estimate", "posterior_sd"]
        [[analysis]]
        name = "EL"
        formula = "foodexp ~ income"
        measures = ["estimate"]
        [[analysis]]
        name = "test"
        model = "mean"
        column = "income"
        null = 1050
        measures = ["power"]
        """,
            engel_csv=engel.to_csv(index=False),
        )
        .set_index(["analysis", "measure", "parameter"])["value"]
        .sort_index()
    )
    np.testing.assert_allclose(summary["EL", "estimate"], smf.ols("foodexp ~ income", engel).fit().params)
    np.testing.assert_allclose(summary["Bayes", "posterior_sd", "income"], 0.001, rtol=0.1)
    assert summary["test", "power", "mean"] == (
        -2 * root_log_ratio(engel[["income"]].to_numpy() - 1050) > 3.841
    )
    draws = jaxel.load(folder).draws.query("parameter == 'income'")
    np.testing.assert_allclose(draws["value"].mean(), summary["Bayes", "estimate", "income"])


def replayed(write_config, text, replication=3):
    """One replication's data, and its numbers by analysis, quantity and parameter."""
    found = jaxel.replay(write_config(text), replication)
    assert not found.failures
    return found.data, found.values.set_index(["analysis", "quantity", "parameter"])["value"].sort_index()


def test_least_squares_and_2sls_match_the_textbook(write_config):
    measures = 'measures = ["estimate", "std_error", "p_value", "lower"]'
    analyses = [
        f'formula = "y ~ x + I(z1**2)"\nmethod = "ols"\nnull = 0\n{measures}',
        f'formula = "y ~ x"\nmethod = "ols"\nerrors = "robust"\n{measures}',
        f'model = "iv"\nmethod = "2sls"\n{measures}',
    ]
    data, values = replayed(write_config, config(*analyses, data='design = "weak_iv"', n=40, truth=None))
    data = pd.DataFrame(data)
    plain, robust = smf.ols("y ~ x + I(z1**2)", data).fit(), smf.ols("y ~ x", data).fit(cov_type="HC1")
    for quantity, expected in {
        "estimate": plain.params,
        "std_error": plain.bse,
        "lower": plain.conf_int()[0],
    }.items():
        np.testing.assert_allclose(values["0", quantity], expected.sort_index())
    np.testing.assert_allclose(values["0", "p_value"]["joint"], plain.f_test(np.eye(3)).pvalue)
    np.testing.assert_allclose(values["1", "std_error"], robust.bse)
    second = smf.ols("y ~ x", data.assign(x=smf.ols("x ~ z1 + z2 + z3", data).fit().fittedvalues)).fit()
    residuals = data["y"] - second.params["Intercept"] - second.params["x"] * data["x"]
    np.testing.assert_allclose(values["2", "estimate"], second.params)
    np.testing.assert_allclose(
        values["2", "std_error"], second.bse * (residuals @ residuals / second.ssr) ** 0.5
    )


def test_hotelling_is_exact_and_welch_matches_scipy(run, write_config):
    data = 'distribution = "Normal"\ncolumns = 2\nloc = 3'
    hotelling = 'model = "mean"\nmethod = "hotelling"\nmeasures = ["coverage"]'
    assert_within_error(run(config(hotelling, data=data, n=5, replications=20_000, truth=None)), 0.95)
    welch = 'model = "two_sample"\nmethod = "t"\nmeasures = ["p_value"]'
    x, values = replayed(write_config, config(welch, data=data, truth=None))
    np.testing.assert_allclose(values.item(), stats.ttest_ind(*x.T, equal_var=False).pvalue)


def test_a_profile_in_a_batch_is_that_of_an_eager_fit(write_config):
    analysis = 'formula = "y ~ x"\nparameter = "x"\nmeasures = ["bias", "p_value", "length", "coverage"]'
    data, values = replayed(
        write_config, config(analysis, data='design = "heteroscedastic"', n=50, truth=None)
    )
    fit = jaxel.fit(jaxel.models.regression("y ~ x", data), calibration="chi2")
    p_value, length = fit.test("x = 2").p_value, np.ptp(fit.confint("x"))
    np.testing.assert_allclose(values["0"], [p_value > 0.05, fit.params[1] - 2, length, p_value], rtol=1e-6)


def test_a_table_stands_for_the_population(run):
    analysis = 'model = "mean"\ncolumn = "income"\nmethod = "t"\nmeasures = ["bias", "mse"]'
    summary = run(
        config(analysis, data='dataset = "engel"\nresample = true', replications=20_000, n=30, truth=None)
    )
    assert_within_error(summary, [0, jaxel.datasets.engel()["income"].var(ddof=0) / 30])


def test_estimators_that_are_not_traced(run):
    curve = 'model = "kaplan_meier"\nat = 1.0\nmeasures = ["mean", "coverage"]'
    summary = run(config(curve, data='design = "censored"', n=60, replications=200, truth=None))
    assert_within_error(summary, [np.exp(-1), 0.95])


def test_a_posterior_is_calibrated_when_the_truth_comes_from_its_prior(run):
    data = 'distribution = "Normal"\nloc = { draw = "Normal", scale = 0.1 }'
    analyses = (
        f"""model = "mean"\nsampler = "quadrature"
        prior = {{ distribution = "Normal", loc = {loc}, scale = 0.1 }}
        measures = ["calibration", "posterior_sd"]"""
        for loc in (0, 0.3)
    )
    right, sd, wrong, _ = run(config(*analyses, data=data, n=100, replications=300, truth=None))["value"]
    assert right < stats.kstwo.ppf(0.999, 300) < 0.5 < wrong
    assert sd == pytest.approx(200**-0.5, rel=0.03)


def test_coverage_and_length_describe_one_interval(run, folder):
    """With weak instruments the test's set has gaps, which the interval fills."""
    analysis = 'model = "iv"\nparameter = "x"\nmeasures = ["coverage", "size", "lower", "upper"]'
    data = 'design = "weak_iv"\ninstruments = 1\nconcentration = 0.5\nendogeneity = 0.9'
    run(config(f"{analysis}\nlevel = 0.8", data=data, n=50, replications=60, truth=None))
    rows = jaxel.load(folder).replications.query("`0/status` == 0")
    covered, rejected, lower, upper = (
        rows[f"0/x/{name}"] for name in ("covered", "rejected", "lower", "upper")
    )
    assert (covered == ((lower <= 1) & (upper >= 1))).all()
    assert (covered & rejected).any()


def test_a_one_sided_test_has_a_one_sided_interval(write_config):
    analysis = 'model = "mean"\nalternative = "greater"\nmeasures = ["lower", "upper"]'
    x, values = replayed(write_config, config(analysis, data='distribution = "Normal"', n=20))
    lower, upper = values["0"]
    assert (lower < x.mean(), upper) == (True, np.inf)
    np.testing.assert_allclose(-2 * root_log_ratio(x[:, None] - lower), stats.norm.ppf(0.95) ** 2, rtol=1e-6)


def test_the_set_for_weak_instruments_covers_where_its_test_accepts(run, folder):
    analysis = 'model = "iv"\nparameter = "x"\ntest = "weak_iv"\nmeasures = ["coverage", "size", "length"]'
    data = 'design = "weak_iv"\ninstruments = 1\nconcentration = 0.5\nendogeneity = 0.9'
    run(config(f"{analysis}\nlevel = 0.6", data=data, n=50, replications=20, truth=None))
    rows = jaxel.load(folder).replications.query("`0/status` == 0")
    assert (rows["0/x/covered"] != rows["0/x/rejected"]).all()
    assert np.isinf(rows["0/x/length"][rows["0/x/rejected"].astype(bool)]).any()  # The truth is in a gap.
