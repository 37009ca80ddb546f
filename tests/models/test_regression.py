import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import jaxel
from jaxel.models import regression
from jaxel.models.catalogue.regression import FAMILIES
from tests.oracles import root_log_ratio

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"x": RNG.uniform(1, 3, 60), "g": np.tile(["a", "b", "c"], 20), "k": RNG.integers(1, 4, 60)}
)
FRAME["y"] = 1 + FRAME.x + RNG.normal(size=60) * FRAME.x


def test_engel_is_the_published_table():
    pd.testing.assert_frame_equal(jaxel.datasets.engel(), sm.datasets.engel.load_pandas().data)


@pytest.mark.parametrize(
    "formula",
    ["y ~ x", "y ~ 0 + x", "y ~ x * C(g)", "np.abs(y) ~ np.log(x) + I(x ** 2)", "y ~ center(x) + C(k)"],
)
def test_a_formula_matches_statsmodels(formula):
    model, ols = regression(formula, FRAME), smf.ols(formula, FRAME).fit()
    order = [ols.model.exog_names.index(name) for name in model.names]
    x, estimate = ols.model.exog[:, order], ols.params.to_numpy()[order]
    np.testing.assert_allclose(model.init, estimate, rtol=1e-9)
    beta = estimate + 0.03
    expected = root_log_ratio(x * (ols.model.endog - x @ beta)[:, None])
    np.testing.assert_allclose(model.log_ratio(beta), expected, rtol=1e-8)


def test_a_dot_stands_for_the_other_columns():
    assert regression("y ~ .", FRAME[["y", "x", "k"]]).names == ("Intercept", "x", "k")


def test_a_calendar_year_changes_nothing():
    shifted = FRAME.assign(x=FRAME.x + 2e6)
    expected = regression("y ~ x", FRAME).log_ratio([1, 1])
    np.testing.assert_allclose(regression("y ~ x", shifted).log_ratio([1 - 2e6, 1]), expected, rtol=1e-7)


def test_options_may_name_columns():
    repeated = FRAME.loc[FRAME.index.repeat(FRAME.k)]
    x = np.c_[np.ones(len(repeated)), repeated.x]
    expected = root_log_ratio(x * (repeated.y.to_numpy() - x @ [1, 1.1])[:, None])
    np.testing.assert_allclose(
        regression("y ~ x", FRAME, offset="x", counts="k").log_ratio([1, 0.1]), expected
    )
    np.testing.assert_allclose(regression("y ~ x", repeated).log_ratio([1, 1.1]), expected)


def test_missing_rows_are_dropped_only_when_asked_and_are_counted():
    gappy = FRAME.assign(x=FRAME.x.mask(FRAME.index < 3), unused=np.nan)
    with pytest.raises(ValueError, match=r"column 'x' has a missing value \(NaN\) at row 0"):
        regression("y ~ x", gappy)
    model = regression("y ~ x", gappy, counts=FRAME.k.to_numpy(), missing="drop")
    assert model.rows_dropped == 3
    assert model.log_ratio([1, 1]) == regression("y ~ x", FRAME[3:], counts="k").log_ratio([1, 1])


def test_the_array_form_is_traceable():
    x, responses = np.c_[np.ones(60), FRAME.x], np.stack([FRAME.y, FRAME.y + 0.2])
    found = jax.jit(jax.vmap(lambda y: regression(y, x).log_ratio(jnp.ones(2))))(responses)
    expected = [root_log_ratio(x * (y - x.sum(1))[:, None]) for y in responses]
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("formula", "frame", "cause"),
    [
        ("y ~ X", FRAME, "no column 'X': did you mean 'x'"),
        ("y ~ RNG", FRAME, "no column 'RNG'"),
        ("y ~ x + z", FRAME.assign(z=2 * FRAME.x), "'z' is collinear with 'x'"),
        ("y ~ x", FRAME[:2], "too few observations"),
        ("y ~ x", FRAME[:0], "no rows"),
        ("y ~ np.log(x)", FRAME.assign(x=FRAME.x.mask(FRAME.index == 4, -1)), r"row 4, column 'np.log\(x\)'"),
        ("y ~ x", FRAME.assign(x=FRAME.x.astype(object).mask(FRAME.index == 7, "n/a")), "'n/a' at row 7"),
        ("g ~ x", FRAME, "one numeric column"),
        ("x + k", FRAME, "must have the form"),
        ("y ~ x +* (", FRAME, "cannot read"),
        ("y ~ nonsense(x)", FRAME, "cannot evaluate"),
        (FRAME.y, FRAME.x, "shape"),
    ],
)
def test_bad_input_names_its_cause(formula, frame, cause):
    with pytest.raises(ValueError, match=cause):
        regression(formula, frame)


def test_powers_of_whole_numbers_do_not_overflow():
    x = np.arange(1, 30) * 100_000
    model = jaxel.models.regression("y ~ 0 + I(x**4) + x:z", {"y": x % 7, "x": x, "z": (x * 10**8)[::-1]})
    np.testing.assert_allclose(model.data["x"], np.c_[(x * 1.0) ** 4, x * 1e8 * x[::-1]])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_pickles_and_keeps_its_compiled_code(family):
    model = regression("y ~ x", FRAME.assign(y=1.0 * (FRAME.y > 3)), family)
    loaded = pickle.loads(pickle.dumps(model))
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    jax.tree.map(np.testing.assert_array_equal, loaded, model)


DOSES = pd.DataFrame(
    {"x": np.arange(6.0), "trials": [30, 25, 40, 30, 20, 35], "events": [0, 5, 9, 17, 14, 35]}
)
DOSES["y"] = DOSES.events / DOSES.trials


@pytest.mark.parametrize(
    ("family", "remedy"), [("logit", "two rows"), ("probit", "two rows"), ("quasipoisson", "offset")]
)
def test_an_average_with_its_size_as_the_count_is_refused(family, remedy):
    with pytest.raises(ValueError, match=f"row 1 has the {family} response 0.2 and the count 25.*{remedy}"):
        regression("y ~ x", DOSES, family, counts="trials")


def test_the_remedies_for_averages_give_the_right_likelihoods():
    x, beta = np.c_[np.ones(6), DOSES.x], np.array([-3.0, 1.1])
    chance = 1 / (1 + np.exp(-x @ beta))
    split = pd.concat([DOSES.assign(y=1, k=DOSES.events), DOSES.assign(y=0, k=DOSES.trials - DOSES.events)])
    single_trials = np.vstack([x * (1 - chance)[:, None], x * -chance[:, None]]).repeat(split.k, 0)
    found = regression("y ~ x", split, "logit", counts="k").log_ratio(beta)
    np.testing.assert_allclose(found, root_log_ratio(single_trials))

    beta = np.array([-2.3, 0.47])
    expected = root_log_ratio(x * (DOSES.events - DOSES.trials * np.exp(x @ beta)).to_numpy()[:, None])
    for formula, option in (
        ("y ~ x", {"sampling_weights": "trials"}),
        ("events ~ x", {"offset": np.log(DOSES.trials)}),
    ):
        np.testing.assert_allclose(regression(formula, DOSES, "poisson", **option).log_ratio(beta), expected)


def test_traced_proportions_with_counts_have_no_likelihood():
    x, counts = np.c_[np.ones(6), DOSES.x], DOSES.trials.to_numpy()
    responses = np.stack([DOSES.y, [0, 1, 0, 1, 0, 1]])
    found = jax.vmap(lambda y: regression(y, x, "logit", counts=counts).log_ratio(jnp.zeros(2)))(responses)
    expected = root_log_ratio((x * (responses[1] - 0.5)[:, None]).repeat(counts, 0))
    np.testing.assert_allclose(found, [np.nan, expected], rtol=1e-4)


def test_fractional_responses_without_counts_are_valid():
    x, beta = np.c_[np.ones(6), DOSES.x], np.array([-3.0, 1.1])
    expected = root_log_ratio(x * (DOSES.y.to_numpy() - 1 / (1 + np.exp(-x @ beta)))[:, None])
    np.testing.assert_allclose(regression("y ~ x", DOSES, "logit").log_ratio(beta), expected)
