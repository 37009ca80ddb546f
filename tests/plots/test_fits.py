import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import optimize, stats

import jaxel
from jaxel import plots
from tests.oracles import el_statistic
from tests.textbook import chi2_fit, chi2_fit_many


def span(patch):
    return patch.get_x(), patch.get_x() + patch.get_width()


def test_the_profile_of_a_mean_is_that_of_an_independent_solver(means, households, drawn):
    ax, x = means.plot(which="income", level=0.9), households["income"].to_numpy()
    values, heights = ax.lines[0].get_data()
    np.testing.assert_allclose(heights, [el_statistic(x - value) for value in values], atol=1e-6)
    at_ends = [el_statistic(x - end) for end in span(drawn(ax, "90% confidence set"))]
    np.testing.assert_allclose(at_ends, stats.chi2.ppf(0.9, 1), rtol=1e-5)
    np.testing.assert_allclose(drawn(ax, "critical value").get_ydata(), stats.chi2.ppf(0.9, 1))
    np.testing.assert_allclose(drawn(ax, "estimate").get_xdata(), households["income"].mean())


def test_a_calibration_moves_both_the_critical_value_and_the_interval(line, drawn):
    axes = line.plot(calibration="f")
    assert [ax.get_xlabel() for ax in axes] == ["Intercept", "income"]
    for ax, ends in zip(axes, line.confint(calibration="f"), strict=True):
        critical = drawn(ax, "critical value").get_ydata()[0]
        assert critical == pytest.approx(234 / 233 * stats.f.ppf(0.95, 1, 233))
        np.testing.assert_allclose(span(drawn(ax, "95% confidence set")), ends)
        np.testing.assert_allclose(np.interp(ends, *ax.lines[0].get_data()), critical, rtol=1e-5)


def test_a_profile_has_a_gap_beyond_the_hull(means):
    heights = plots.profile(means, "income", values=[0, 1000, 1e5]).lines[0].get_ydata()
    assert np.isnan(heights).tolist() == [True, False, True]


def test_a_weak_instrument_has_two_shaded_pieces_and_arrows():
    z, u, v = np.random.default_rng(10).normal(size=(3, 60))
    x = 0.1 * z + u + 0.5 * v
    fit = chi2_fit(jaxel.models.iv(x + u, x[:, None], z[:, None]))
    (_, below), (above, _) = fit.confidence_set("beta[0]")
    ax = fit.plot()
    left, right = map(span, ax.patches)
    np.testing.assert_allclose([left[1], right[0]], [below, above])
    for end in left[1], right[0]:
        assert el_statistic(z * (x + u - end * x)) == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-4)
    assert ax.get_title().startswith("(−∞, ")
    assert ax.get_title().endswith(", ∞)")
    with pytest.warns(jaxel.PiecesWarning):
        ax = fit.plot(kind="intervals")
    assert {"<", ">"} <= {mark.get_marker() for mark in ax.lines}


def test_a_region_and_hotellings_ellipse_are_contours_of_their_tests(means, households, drawn):
    ax, x = means.plot(kind="region", levels=0.9), households.to_numpy()
    n = len(x)
    np.testing.assert_array_equal(drawn(ax, "observations").get_offsets(), x)
    assert [ax.get_xlabel(), ax.get_ylabel()] == list(households)

    outline = drawn(ax, "likelihood ratio: 90%").get_xydata()
    p_values = [stats.chi2.sf(el_statistic(x - point), 2) for point in outline[::10]]
    np.testing.assert_allclose(p_values, 0.1, rtol=1e-4)

    offsets = drawn(ax, "Hotelling").get_xydata() - x.mean(0)
    t_squared = n * np.einsum("ki,ij,kj->k", offsets, np.linalg.inv(np.cov(x.T)), offsets)
    np.testing.assert_allclose(stats.f.sf(t_squared * (n - 2) / (2 * (n - 1)), 2, n - 2), 0.1)


def test_the_weights_under_a_hypothesis_are_owens(means, households):
    ax = means.plot(kind="weights", hypothesis={"income": 1100}, against=households["income"])
    g = households["income"].to_numpy() - 1100
    multiplier = optimize.brentq(lambda at: np.sum(g / (1 + at * g)), -0.99 / g.max(), -0.99 / g.min())
    expected = np.c_[households["income"], 1 / (len(g) * (1 + multiplier * g))]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected, rtol=1e-5)
    assert ax.get_xlabel() == "income"


def test_counted_rows_weigh_as_their_copies_would(drawn):
    fit = chi2_fit(jaxel.models.mean([-1.0, 5.0, 2.0], counts=[3, 0, 1]))
    ax = plots.weights(fit, 0.0)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[-1, 2 / 9], [2, 1 / 3]], rtol=1e-6)
    np.testing.assert_allclose(drawn(ax, "equal weights").get_ydata(), 1 / 4)


def test_rows_end_at_the_intervals(line):
    ax = plots.intervals(line, level=0.8, standardise=False)
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], line.confint(level=0.8))
    ax = plots.intervals(line, "income")
    np.testing.assert_allclose(ax.collections[0].get_segments()[0][:, 0], line.confint("income"))
    assert ax.texts[0].get_text() == "0.485 (0.396, 0.574)"


def test_rows_of_very_different_units_are_standardised(line):
    ax = plots.intervals(line)
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends * line.std_errors[:, None], line.confint())
    assert ax.get_xlabel().endswith("in standard errors")


def test_many_fits_are_ranked_and_their_failures_counted(drawn):
    rows = np.random.default_rng(0).normal(size=(8, 30))
    rows[3] = np.nan
    ax = chi2_fit_many(jaxel.models.mean, rows).plot()
    np.testing.assert_allclose(drawn(ax, "estimate").get_ydata(), np.sort(rows.mean(1))[:-1])
    assert "1 failed" in ax.get_xlabel()


@pytest.mark.parametrize("kind", [None, "intervals", "region", "weights"])
def test_the_callers_axes_are_used_and_returned(means, kind):
    ax = Figure().subplots()
    assert means.plot(ax, kind) is ax
    assert ax.lines
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda fit: fit.plot(kind="regions"), "unknown kind.*region"),
        (lambda fit: fit.plot(kind="intervals", which="incme"), "not a parameter.*income"),
        (lambda fit: fit.plot(which=[]), "which is empty"),
        (lambda fit: fit.plot("region"), "ax must be Matplotlib axes"),
        (lambda fit: plots.profile(fit, ax=Figure().subplots()), "2 panels, but ax has 1"),
        (lambda fit: plots.region(fit, data=np.ones(3)), r"shape \(n, 2\)"),
        (lambda fit: plots.weights(fit, against=[1, 2]), r"shape \(30,\)"),
        (lambda fit: plots.weights(fit, {"income": -1}), "no positive weights"),
        (plots.quantile_lines, "need a model from"),
        (plots.traces, "cannot be drawn from a Fit"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_figure(means, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(means)
    assert not pyplot.get_fignums()
