import json
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxel
from jaxel import Status
from jaxel.studies.reporting.measures import MEASURES, by_subsampling
from jaxel.studies.storage.sums import Sums
from tests.studies.pieces import FIRST, OWN, assert_within_error, config


def test_normal_theory_and_the_report(run, folder):
    summary = run("""
        seed = 3
        replications = 4e4
        [data]
        distribution = "Normal"
        loc = 1e6
        [grid]
        data.n = [5, 12]
        "data.scale" = [2.0]
        analysis.level = [0.9]
        [[analysis]]
        name = "t"
        model = "mean"
        method = "t"
        null = 1_000_001
        measures = ["coverage", "bias", "mse", "rmse", "sd", "median",
                    "median_absolute_error", "power", "length"]
    """)
    contract = ["analysis", "parameter", "measure", "value", "mcse", "replications", "failures"]
    assert list(summary) == ["data.n", "data.scale", "analysis.level", *contract, "dominated"]
    pd.testing.assert_frame_equal(pd.read_csv(folder / "summary.csv"), summary, check_dtype=False)
    pd.testing.assert_frame_equal(jaxel.load(folder).summary, summary)
    assert (summary[["replications", "failures", "dominated"]] == [40_000, 0, False]).all(axis=None)
    quartile = stats.norm.ppf(0.75)
    for n, rows in summary.groupby("data.n"):
        se, t = 2 / np.sqrt(n), stats.t.ppf(0.95, n - 1)
        power = stats.nct.sf(t, n - 1, 1 / se) + stats.nct.cdf(-t, n - 1, 1 / se)
        length = 2 * t * se * stats.chi.mean(n - 1) / np.sqrt(n - 1)
        assert_within_error(rows, [0.9, 0, se**2, se, se, 1e6, quartile * se, power, length])
        of_medians = [se * (np.pi / 2) ** 0.5, se / (4 * stats.norm.pdf(quartile))]
        errors = np.array([0.3, se, 2**0.5 * se**2, se / 2**0.5, se / 2**0.5, *of_medians]) / 200
        np.testing.assert_allclose(rows["mcse"][:7], errors, rtol=0.2)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format_version"], "seed = 3" in manifest["config"]) == (1, True)
    page = (folder / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 9
    assert f"jaxel {jaxel.__version__}" in page


def test_the_error_of_a_median_of_a_million():
    value, error = by_subsampling(
        MEASURES["median"].of_rows, x := np.random.default_rng(0).normal(size=10**6 + 1)
    )
    assert (value, error) == (np.median(x), pytest.approx((np.pi / 2e6) ** 0.5, rel=0.15))


def test_paired_differences_have_the_paired_error(run):
    measures = 'measures = ["mse", "rmse", "median_absolute_error"]'
    analyses = f'function = "own:first"\nversus = "1"\n{measures}', f'function = "own:average"\n{measures}'
    summary = run(config(*analyses, n=2, replications=40_000), own_py=OWN).query("analysis == '0 - 1'")
    assert_within_error(summary, [0.5, 1 - 0.5**0.5, stats.norm.ppf(0.75) * (1 - 0.5**0.5)])
    # The squares have variances 2 and 1/2, and covariance 1/2. Unpaired, the variance would be 5/2.
    np.testing.assert_allclose(summary["mcse"].iloc[0], (1.5 / 40_000) ** 0.5, rtol=0.05)


def test_size_adjusted_power_removes_a_liberal_tests_advantage(run):
    analysis = """function = "own:liberal_test"\nnull = 0\nnull_cell = { data.shift = 0 }
        measures = ["power", "size_adjusted_power"]"""
    summary = run(config(analysis, n=4, replications=40_000, grid="data.shift = [0, 0.5]"), own_py=OWN)
    z, adjusted = stats.norm.ppf(0.95), summary["value"][1]
    assert_within_error(summary.drop(index=1), stats.norm.sf([z / 2, z / 2 - 1, z - 1]))
    assert adjusted == pytest.approx(0.05)


def test_a_mean_that_a_few_replications_make_is_flagged(run, folder):
    analyses = (
        f'function = "own:{name}"\nmeasures = ["mean", "mse", "median"]' for name in ("ratio", "first")
    )
    summary = run(config(*analyses, replications=20_000), own_py=OWN)
    assert summary["dominated"].tolist() == [True, True, False, False, False, False]
    assert (folder / "summary.md").read_text().count("†") == 3


def test_failures_are_counted_and_in_the_report(run, folder):
    fragile = 'function = "own:fragile"\nmeasures = ["mean", "size"]'
    raises = 'function = "own:fragile_numpy"\ntraced = false\nmeasures = ["mean"]'
    summary = run(config(FIRST, fragile, raises, replications=1000), own_py=OWN)
    results = jaxel.load(folder)
    x = results.replications["0/theta/estimate"]
    assert summary["failures"].tolist() == [0, (x > 1).sum(), (x > 1).sum(), (x > -1).sum()]
    np.testing.assert_allclose(summary["value"][[1, 3]], [x[x <= 1].mean(), x[x <= -1].mean()])
    assert_within_error(summary[summary["measure"] == "size"], 0.05)
    assert set(results.replications["2/status"]) == {Status.CONVERGED, Status.RAISED}
    listed = results.failures.sort_values("analysis")[["reason", "replications", "first"]].to_numpy().tolist()
    assert listed == [
        ["NON_FINITE", (x > 1).sum(), (x > 1).argmax()],
        ["KeyError", (x > -1).sum(), (x > -1).argmax()],
    ]
    assert "too large&#39; (own.py, line" in (folder / "report.html").read_text()


def test_means_use_every_replication_though_only_the_first_rows_are_kept(run, folder):
    text = config('function = "own:first"\nmeasures = ["mean", "sd", "median"]', replications=1000)
    run(text, own_py=OWN)
    values = jaxel.load(folder).replications["0/theta/estimate"]
    summary = run(f"rows_kept = 301\n{text}")
    assert len(jaxel.load(folder).replications) == 301
    np.testing.assert_allclose(
        summary["value"], [values.mean(), values.std(), values[:301].median()], rtol=1e-12
    )
    sd_error = values.std() / 2 * np.sqrt((stats.kurtosis(values) + 3 - 997 / 999) / 1000)
    np.testing.assert_allclose(summary["mcse"][:2], [values.sem(), sd_error], rtol=1e-10)


@pytest.mark.parametrize(("centre", "unit"), [(0, 1), (1e9, 1), (0, 1e250), (0, 1e-250)])
def test_sums_keep_their_digits(centre, unit):
    values = (centre + np.random.default_rng(0).exponential(size=500)) * unit
    sums = Sums.of(values[:123]).plus(Sums.of(np.append(values[123:], np.nan)))
    exact = [Fraction(value) / Fraction(unit) for value in values]
    mean = sum(exact) / 500
    second, fourth = (sum((x - mean) ** k for x in exact) for k in (2, 4))
    expected = float(mean) * unit, math.sqrt(second / 499) * unit, float(500 * fourth / second**2)
    np.testing.assert_allclose([sums.mean, sums.sd, sums.kurtosis], expected, rtol=1e-12)


def test_a_users_analysis_gets_the_level_and_a_null_that_defaults_to_the_truth(run):
    z_test = 'function = "own:z_test"\nlevel = 0.8\n'
    analyses = z_test + 'measures = ["coverage", "size"]', z_test + 'null = 1\nmeasures = ["power"]'
    text = config(*analyses, n=4, replications=20_000, truth='"shift"', grid="data.shift = [1.5, 2.0]")
    powers = stats.ncx2.sf(stats.chi2.ppf(0.8, 1), 1, [1, 4])
    assert_within_error(run(text, own_py=OWN), [0.8, 0.2, powers[0], 0.8, 0.2, powers[1]])


def test_the_null_for_a_resampled_table_is_its_own_estimate(run):
    analysis = 'function = "own:echo_null"\ncolumn = "income"\nmeasures = ["std_error"]'
    summary = run(config(analysis, data='dataset = "engel"\nresample = true', truth=None), own_py=OWN)
    assert summary["value"].item() == pytest.approx(jaxel.datasets.engel()["income"].mean())
    with pytest.raises(ValueError, match="missing key 'null'"):
        run(config('function = "own:echo_null"\nmeasures = ["std_error"]', truth=None))


def test_size_adjusted_power_is_undefined_if_too_many_true_nulls_leave_the_hull(run, folder):
    """That happens to a quarter of samples of 3, and to 1 in 128 of samples of 8."""
    analysis = 'model = "mean"\nnull = 0\nnull_cell = { data.shift = 0 }\nmeasures = ["size_adjusted_power"]'
    text = config(analysis, replications=2000, grid="data.n = [3, 8]\ndata.shift = [0, 9]")
    np.testing.assert_allclose(run(text, own_py=OWN)["value"], [np.nan, np.nan, 0.05, 1])
    assert (folder / "summary.md").read_text().count("undefined") == 3


def test_chains_that_have_not_mixed_are_counted(run, folder):
    short = 'sampler = "random_walk"\nchains = 2\ndraws = 100\nwarmup = 50\nmeasures = ["rhat"]'
    summary = run(config(f'model = "mean"\n{short}', FIRST, n=30, replications=40), own_py=OWN)
    count = (jaxel.load(folder).replications["0/mean/rhat"] > 1.05).sum()
    assert 0 < count < 40
    assert summary["unmixed"].tolist() == [count, 0]
    table = (folder / "summary.md").read_text()
    assert (f"| {count} |" in table, "R-hat above 1.05" in table, "no failures" in table) == (
        True,
        True,
        False,
    )


def test_a_failed_picture_leaves_the_tables_and_the_rest_of_the_report(run, folder, monkeypatch):
    monkeypatch.setattr("jaxel.plots.studies.measure_by_cell", lambda *arguments: 1 / 0)
    summary = run(config(FIRST), own_py=OWN)
    np.testing.assert_allclose(pd.read_csv(folder / "summary.csv")["value"], summary["value"])
    page = (folder / "report.html").read_text()
    assert ("<td>theta</td>" in page, "ZeroDivisionError" in page, "<img" in page) == (True, True, False)
