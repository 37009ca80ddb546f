"""Kaplan-Meier against SciPy, and its intervals against their definition, one time at a time."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxel
from jaxel.npmle import kaplan_meier


def simulate(n, censoring, decimals=12):
    life, limit = np.random.default_rng(n).exponential([[1], [censoring]], (2, n)).round(decimals)
    return np.minimum(life, limit), life <= limit


def interval(time, event, t, level, counts=1):
    times = np.unique(time[event & (time <= t)])
    deaths = (counts * (event & (time == times[:, None]))).sum(1)
    at_risk = (counts * (time >= times[:, None])).sum(1)
    left = at_risk - deaths

    def excess(shift):
        terms = (
            special.xlogy(left, left)
            - special.xlogy(left, left + shift)
            + at_risk * np.log1p(shift / at_risk)
        )
        return 2 * terms.sum() - stats.chi2.ppf(level, 1)

    lower = optimize.brentq(excess, -left[-1] * (1 - 1e-15), 0, xtol=1e-14) if left[-1] else 0
    return [
        np.prod(1 - deaths / (at_risk + shift))
        for shift in (lower, optimize.brentq(excess, 0, 1e12, xtol=1e-14))
    ]


@pytest.mark.parametrize(
    "data",
    [simulate(30, 2), simulate(500, 0.5, 1), simulate(3000, 100), simulate(4000, 0.05)],
    ids=["small", "tied", "light", "heavy"],
)
def test_the_curve_and_its_intervals_at_every_time(data):
    time, event = data
    curve, points = kaplan_meier(time, event), np.r_[-1, time, time * (1 + 1e-7)]
    theirs = stats.ecdf(stats.CensoredData.right_censored(time, ~event)).sf
    np.testing.assert_allclose(curve.survival(points), theirs.evaluate(points), rtol=1e-11)
    for level in 0.95, 0.9999:
        chosen = np.unique(np.r_[0:8, -8:0, np.linspace(0, len(curve.times) - 1, 25).astype(int)])
        expected = [interval(time, event, t, level) for t in curve.times[chosen]]
        np.testing.assert_allclose(curve.confint(None, level, "chi2")[chosen], expected, rtol=1e-8)
        np.testing.assert_allclose(
            curve.confint(curve.times[chosen][::-1], level, "chi2"), expected[::-1], rtol=1e-8
        )
    np.testing.assert_array_equal(curve.confint([-1, np.nan], calibration="chi2"), [[1, 1], [np.nan, np.nan]])


@pytest.mark.parametrize("size", [0.25, 1, 1e6])
def test_counts(size):
    time, event = simulate(400, 2)
    counts = size * (1 + np.arange(400) % 3)
    curve = kaplan_meier(time, event, counts)
    repeated = kaplan_meier(*(values.repeat(1 + np.arange(400) % 3) for values in (time, event)))
    np.testing.assert_allclose(curve.survival(time), repeated.survival(time), atol=1e-14)
    np.testing.assert_allclose(
        curve.confint([0.1, 1]), [interval(time, event, t, 0.95, counts) for t in (0.1, 1)], rtol=1e-6
    )


def test_quantiles_and_a_censored_tail():
    trial = jaxel.datasets.leukaemia()
    (_, treated), (_, control) = trial.groupby("treatment")
    curve = kaplan_meier(treated.weeks, treated.relapsed)
    assert curve.quantile([0.25, 0.5, 0.75]).tolist() == [13, 23, np.inf]
    assert "largest time, 35, was censored" in str(curve)
    for part in treated, control:
        time, event = part.weeks.to_numpy(), part.relapsed.to_numpy() == 1
        curve = kaplan_meier(time, event)
        times = np.append(np.unique(time[event]), np.inf)
        accepted = np.flatnonzero(
            [np.searchsorted(interval(time, event, t, 0.9), 0.5) == 1 for t in times[:-1]]
        )
        assert curve.quantile_confint(level=0.9).tolist() == [times[accepted[0]], times[accepted[-1] + 1]]
    assert not curve.largest_censored
    assert curve.summary().loc[8].tolist() == pytest.approx([12, 4, 8 / 21, *interval(time, event, 8, 0.95)])
    assert kaplan_meier(np.arange(10), np.ones(10)).quantile([0.3, 0.5]).tolist() == [2, 4]


def test_the_curve_can_be_traced():
    time, event = (values.reshape(4, 50) for values in simulate(200, 2, 1))
    found = jax.jit(jax.vmap(lambda time, event: kaplan_meier(time, event).survival(0.55)))(time, event)
    np.testing.assert_allclose(
        found, [kaplan_meier(*pair).survival(0.55) for pair in zip(time, event, strict=True)], rtol=1e-5
    )


def test_a_drop_where_no_event_was_seen():
    time, event = np.r_[1, 2, np.full(20, 3), 9, 9], np.arange(24) < 2
    curve = kaplan_meier(time, event)

    def statistic(survival):  # With hazards at 1, at 2, and at 5, where two are at risk.
        def loss(hazards):
            last = survival / (1 - hazards).prod()
            return -(np.log(hazards).sum() + [23, 22] @ np.log1p(-hazards) + 2 * np.log(last))

        least = optimize.minimize(loss, [0.04, 0.04], method="Nelder-Mead", tol=1e-12).fun
        return 2 * (least + np.log([1 / 24, 1 / 23]).sum() + [23, 22] @ np.log([23 / 24, 22 / 23]))

    np.testing.assert_allclose(statistic(curve.confint(5)[0]), stats.chi2.ppf(0.95, 1), rtol=1e-7)
    np.testing.assert_allclose(curve.confint(2.5), interval(time, event, 2.5, 0.95))
    exact = stats.binomtest(24, 24, alternative="greater").proportion_ci()
    np.testing.assert_allclose(curve.confint([0.5, 10]), [exact, [0, curve.confint(2)[1]]])
    assert curve.quantile_confint([0.05, 0.5]).tolist() == [[0, np.inf], [3, np.inf]]


@pytest.mark.parametrize(("n", "mean_censoring_time"), [(10, 1e9), (25, 0.5)])
def test_intervals_cover_in_small_and_heavily_censored_samples(n, mean_censoring_time):
    survival, missed = np.array([0.97, 0.9, 0.5, 0.17]), []
    for life, limit in np.random.default_rng(0).exponential([[1], [mean_censoring_time]], (400, 2, n)):
        curve = kaplan_meier(np.minimum(life, limit), life <= limit)
        ends = np.vstack([curve.confint(-np.log(survival)), curve.quantile_confint()])
        truth = np.append(survival, np.log(2))
        missed.append((truth < ends[:, 0]) | (truth > ends[:, 1]))
    np.testing.assert_array_less(np.mean(missed, 0), 0.075)


@pytest.mark.parametrize("unit", [365.25, 10])
def test_rounding_error_breaks_no_ties(unit, x64):
    rng = np.random.default_rng(0)
    days, event, entry = rng.integers(1, 6, 200) * 3, rng.random(200) < 0.6, rng.integers(0, 20_000, 200)
    time, points = (entry + days) / unit - entry / unit, np.arange(16)
    assert len(set(time)) > 5
    theirs, curve = stats.ecdf(stats.CensoredData.right_censored(days, ~event)).sf, kaplan_meier(time, event)
    traced = jax.jit(lambda time: kaplan_meier(time, event).survival(points / unit))(time)
    np.testing.assert_allclose([curve.survival(points / unit), traced], [theirs.evaluate(points)] * 2)
    np.testing.assert_allclose(curve.confint(points / unit), kaplan_meier(days, event).confint(points))
    model = jaxel.npmle.censored_mean(time, event, lambda t: t[:, None] > points / unit)
    np.testing.assert_allclose(model.init, theirs.evaluate(points))
