"""Pictures of posteriors, weighted estimates, survival curves and densities."""

import numpy as np
import pytest
from scipy import integrate, stats

import jaxel
from jaxel import npmle, plots


def area(polygon):
    x, y = polygon.get_xy().T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def test_densities_have_the_draws_and_the_prior_on_one_scale(posterior, drawn):
    priors = {"Intercept": stats.norm(0, 200), "income": stats.beta(4, 4)}
    axes = posterior.plot(level=0.8)
    assert tuple(ax.get_xlabel() for ax in axes) == posterior.names
    for ax, draws in zip(axes, posterior.draws.reshape(-1, 4).T, strict=True):
        points, heights = drawn(ax, "prior").get_data()
        np.testing.assert_allclose(heights, priors[ax.get_xlabel().split("[")[0]].pdf(points), rtol=1e-5)
        assert area(drawn(ax, "posterior")) == pytest.approx(1, abs=0.003)
        ends = drawn(ax, "mean, 80% interval").get_xdata()
        np.testing.assert_allclose(ends, np.quantile(draws, [0.1, 0.9]))


def test_pairs_traces_and_rows_show_the_chosen_parameters(posterior):
    slopes = posterior.draws[..., [1, 3]]
    grid = posterior.plot(kind="pairs", which="income")
    np.testing.assert_array_equal(grid[1, 0].collections[0].get_offsets(), slopes.reshape(-1, 2))
    assert (grid[1, 0].get_xlabel(), grid[1, 0].get_ylabel()) == ("income[0.1]", "income[0.9]")

    ax = posterior.plot(kind="traces", which="income[0.9]")
    np.testing.assert_array_equal([chain.get_ydata() for chain in ax.lines], slopes[..., 1])

    ends = np.array(posterior.plot(kind="intervals", which="income").collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends.T, np.quantile(slopes, [0.025, 0.975], axis=(0, 1)))


@pytest.mark.parametrize("along", ["name", "array"])
def test_each_quantile_line_has_its_share_of_the_data_below(posterior, engel, drawn, along):
    ax = plots.quantile_lines(posterior, "income" if along == "name" else engel["income"])
    np.testing.assert_allclose(ax.collections[0].get_offsets(), engel[["income", "foodexp"]])
    for level in 0.1, 0.9:
        fitted = np.interp(engel["income"], *drawn(ax, f"quantile {level}").get_data())
        assert (engel["foodexp"] < fitted).mean() == pytest.approx(level, abs=0.02)


def test_each_candidate_stands_at_the_height_of_the_likelihood(arms, drawn):
    x, family = arms["control"]["weeks"].to_numpy(), jaxel.families.Exponential()
    estimate = jaxel.weighted_estimate(x, family, "single")
    ax = estimate.plot(x=x, family=family)
    for label in "likelihood", "weighted candidates":
        rates, heights = drawn(ax, label).get_data()
        expected = (rates * x.mean()) ** len(x) * np.exp(len(x) - rates * x.sum())
        np.testing.assert_allclose(heights, np.where(rates > 0, expected, 0), rtol=1e-3)
    np.testing.assert_allclose(drawn(ax, "mean, 95% interval").get_xdata(), estimate.interval())

    points, heights = drawn(ax, "smoothed posterior").get_data()
    width = 1.06 * estimate.sd * estimate.ess**-0.2
    smoothed = stats.norm.pdf(points[:, None], 1 / x, width) @ estimate.weights
    np.testing.assert_allclose(heights, smoothed / smoothed.max(), atol=1e-9)
    with pytest.raises(ValueError, match="both x and family"):
        estimate.plot(x=x)


def test_too_many_parameters_for_panels_are_drawn_as_rows():
    x, family = np.random.default_rng(0).normal(size=(8, 10)), jaxel.families.Normal(scale=1.0)
    ax = jaxel.weighted_estimate(x, family, x.mean(0) + 0.01 * x).plot(x=x, family=family)
    np.testing.assert_allclose(ax.lines[0].get_xdata(), x.mean(0), atol=0.02)


def test_a_survival_curve_is_scipys_with_its_band_and_ticks(arms):
    time, event = arms["6-MP"]["weeks"].to_numpy(), arms["6-MP"]["relapsed"].to_numpy(bool)
    curve = npmle.kaplan_meier(time, event)
    ax = curve.plot(level=0.9)
    steps, ticks = ax.lines
    theirs = stats.ecdf(stats.CensoredData.right_censored(time, ~event)).sf
    assert steps.get_drawstyle() == "steps-post"
    assert steps.get_xdata().tolist() == [0, *np.unique(time[event]), time.max()]
    np.testing.assert_array_equal(ticks.get_xdata(), np.unique(time[~event]))
    for artist in steps, ticks:
        np.testing.assert_allclose(artist.get_ydata(), theirs.evaluate(artist.get_xdata()))

    (band,) = ax.collections[0].get_paths()
    for t in 8, 14.5, 30:
        lower, upper = curve.confint(t, 0.9)
        heights = lower - 1e-3, lower + 1e-3, upper - 1e-3, upper + 1e-3
        assert [band.contains_point((t, height)) for height in heights] == [False, True, True, False]


def test_a_log_concave_fit_has_unit_area_and_the_samples_mean(engel, drawn):
    x = np.log(engel["income"])
    ax = npmle.log_concave(x).plot(x=x)
    points, heights = drawn(ax, "log-concave fit").get_data()
    assert integrate.trapezoid(heights, points) == pytest.approx(1, abs=1e-4)
    assert integrate.trapezoid(points * heights, points) == pytest.approx(x.mean(), rel=1e-4)
    assert area(drawn(ax, "observations")) == pytest.approx(1)
