"""`fit_many`, and with it the coverage of intervals for weighted and dependent rows."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxel
from jaxel import Status, models


def two_groups(row):
    """A sparse gene fitted by itself would otherwise be taken for 0/1 data."""
    return models.two_sample(row[:15], row[15:], support=False)


def null_genes(rng, count):
    means, shapes = np.exp(rng.uniform(-2, 7, (count, 1))), np.exp(rng.uniform(-1, 3, (count, 1)))
    return rng.poisson(rng.gamma(shapes, means / shapes, (count, 30)))


def test_null_genes_give_no_discoveries_and_real_ones_are_found():
    rng = np.random.default_rng(0)
    genes = null_genes(rng, 20_000)
    fits = jaxel.fit_many(two_groups, genes)
    test = fits.test({"difference": 0})
    has_a_constant_group = (np.ptp(genes.reshape(-1, 2, 15), axis=2) == 0).any(1)
    np.testing.assert_array_equal(test.status == Status.NO_VARIATION, has_a_constant_group)
    np.testing.assert_array_equal(np.isnan(test.p_value), has_a_constant_group)
    assert not (test.q_value < 0.1).any()
    assert 0.025 < (test.p_value < 0.05).mean() < 0.055
    plain = fits.test({"difference": 0}, calibration="chi2")
    assert set(plain.status) == {Status.CONVERGED, Status.INFEASIBLE}
    assert (plain.q_value < 0.1).sum() > 10

    genes = genes * 1.0
    genes[:200] = rng.poisson(np.repeat([50, 75], 15), (200, 30))
    genes[200, 3], genes[201] = np.nan, 0
    fits = jaxel.fit_many(two_groups, genes)
    test = fits.test({"difference": 0})
    assert (test.q_value[:200] < 0.05).all()
    assert (test.q_value[201:] < 0.05).sum() < 20
    assert fits.status[200] == test.status[200] == Status.NON_FINITE
    assert np.isnan([*fits.params[200], test.p_value[200], test.q_value[200]]).all()
    assert test.status[201] == Status.NO_VARIATION
    tested = ~np.isnan(test.p_value)
    np.testing.assert_allclose(test.q_value[tested], stats.false_discovery_control(test.p_value[tested]))

    test = fits.test({"difference": 0}, calibration="f")
    assert test.p_value[201] == 1
    for i in range(190, 400, 7):
        fit = jaxel.fit(two_groups(genes[i]))
        one = fit.test({"difference": 0}, calibration="f")
        np.testing.assert_allclose(
            [*fits.params[i], test.statistic[i], test.p_value[i]],
            [*fit.params, one.statistic, one.p_value],
            1e-6,
            1e-12,
        )


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda row: models.mean(np.log(row)), "must use jax.numpy"),
        (lambda row: row, "expected a jaxel.Model"),
        (lambda row: models.mean([1, 2, 3]), "does not depend"),
    ],
)
def test_a_bad_builder_is_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        jaxel.fit_many(build, np.ones((3, 5)))


def coverage(build, data, truth):
    return (jaxel.fit_many(build, data).test(truth, calibration="chi2").p_value > 0.05).mean()


def designs():
    """For each option: data on which ignoring it gives poor coverage, and the option's value."""
    rng, shape = np.random.default_rng(1), (2000, 600)
    noise = rng.normal(size=shape)
    labels = rng.integers(0, 100, 600)
    yield (
        "cluster",
        noise + rng.normal(size=(2000, 100))[:, labels],
        np.array([f"school {label}" for label in labels]),
    )
    yield "block", noise + np.roll(noise, 1, 1) + np.roll(noise, 2, 1) * 0.3, 12
    chances = np.repeat([4.0, 1.0], [480, 120])  # Two equal strata with means 1 and -1; one is oversampled.
    yield "sampling_weights", noise + np.sign(chances - 2), 1e3 / chances


@pytest.mark.parametrize(
    ("option", "x", "value"), list(designs()), ids=["cluster", "block", "sampling_weights"]
)
def test_coverage_of_dependent_and_weighted_rows(option, x, value):
    if option == "sampling_weights":  # Each row's stratum is drawn too.
        first = np.random.default_rng(2).random(x.shape) < 0.8
        data = x - np.sign(1e3 / value - 2) + np.where(first, 1, -1), np.where(first, 250.0, 1000.0)
        found = coverage(lambda pair: models.mean(pair[0], sampling_weights=pair[1]), data, 0.0)
        x = data[0]
    else:
        found = coverage(lambda x: models.mean(x, **{option: value}), x, 0.0)
    np.testing.assert_allclose(found, 0.94, atol=0.02)
    assert coverage(models.mean, x, 0.0) < 0.87


def test_coverage_and_table_of_a_logistic_slope_from_counts():
    """Four rows with counts stand for each sample of 400."""
    cells = np.array([[1, 0], [1, 0], [1, 1], [1, 1.0]]), np.array([0, 1, 0, 1.0])
    counts = np.random.default_rng(3).multinomial(400, [0.3, 0.2, 0.2, 0.3], 2000)
    fits = jaxel.fit_many(lambda k: models.regression(cells[1], cells[0], "binomial", counts=k), counts)
    log_odds = np.log(counts) @ [1, -1, -1, 1]
    arms = counts.reshape(-1, 2, 2)
    leverage = 1 / arms.sum(2)
    woolf = ((1 / arms).sum(2) / (1 - leverage)).sum(1)
    np.testing.assert_allclose([fits.params[:, 1], fits.std_errors[:, 1]], [log_odds, woolf**0.5], atol=1e-8)
    lower, upper = fits.confint("beta[1]").T
    np.testing.assert_allclose(((lower < np.log(2.25)) & (np.log(2.25) < upper)).mean(), 0.95, atol=0.015)
    assert jnp.shape(fits.probabilities) == (2000, 4)


def test_a_second_batch_compiles_nothing(compilations):
    samples = np.random.default_rng(0).normal(size=(2, 3, 40))
    jaxel.fit_many(models.mean, samples[0]).test(0.1)
    with compilations() as seen:
        jaxel.fit_many(models.mean, samples[1]).test(0.1)
    assert not seen
