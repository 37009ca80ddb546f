"""Frames of other libraries, and columns of other types, give the model that plain pandas gives."""

import datetime
import decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxel
from jaxel.formulas.frames import design_from_formula
from jaxel.formulas.traced import traced_design

COLUMNS = {"y": [1.5, 2.0, 4.0, 3.5, 7.0, 6.5], "g": list("cabcab"), "on": [x == "y" for x in "yynnny"]}
LEAST_SQUARES = np.linalg.lstsq(
    np.c_[np.ones(6), [0, 0, 1] * 2, [1, 0, 0] * 2, COLUMNS["on"]], COLUMNS["y"], rcond=None
)[0]


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS, schema_overrides={"g": pl.Categorical}),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        pd.DataFrame(COLUMNS | {"y": list(map(decimal.Decimal, COLUMNS["y"]))}).astype({"on": object}),
    ],
)
def test_a_formula_reads_any_frame(frame):
    model = jaxel.models.regression("y ~ g + on", frame)
    assert model.names == ("Intercept", "g[T.b]", "g[T.c]", "on")
    np.testing.assert_allclose(model.parameters.start, LEAST_SQUARES)


def test_polars_columns_name_the_means():
    assert jaxel.models.mean(pl.DataFrame({"a": [1, 2, 4], "b": [0.5, 0.1, 0.2]})).names == ("a", "b")


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (pl.LazyFrame({"y": [1, 2, 4], "x": [1, 3, 2]}), "collect"),
        (pl.DataFrame({"y": [1, 2, 4], "x": [True, None, False]}), "'x' has a missing value .* row 1"),
        (pl.DataFrame({"y": [1, 2, 4], "x": [datetime.date(2020, 1, day) for day in (1, 2, 3)]}), "dates"),
    ],
)
def test_a_frame_that_cannot_serve_is_refused(frame, cause):
    with pytest.raises(ValueError, match=cause):
        jaxel.models.regression("y ~ x", frame)


ODD = pd.DataFrame(COLUMNS | {"1": [3, 1, 4, 1, 5, 9], "Intercept": [2, 7, 1, 8, 2, 8], "same": "a"})
ODD["day"] = [datetime.date(2020, 1, day) for day in (1, 2, 3)] * 2


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y ~ g.map({'a': 'u', 'c': 'v'})", "no value at row 2"),
        ("y ~ C(np.floor(np.sqrt(3 - y)))", "no value at row 2"),
        ("y ~ C(g, levels=['a', 'b'])", "'c' is not among the levels"),
        ("y ~ `1`", "cannot be told from the intercept"),
        ("y ~ .", "cannot be told from the intercept"),
        ("y ~ Intercept + g", "two columns named 'Intercept'"),
        ("y ~ 0 + 2:g", "multiplies a factor"),
        ("y ~ day", "dates"),
        ("y ~ g + Intercept^2", r"write I\(Intercept\*\*2\)"),
        ("y ~ log(Intercept) ** 2", "is only itself"),
        ("y ~ I(on + (Intercept > 1))", "adds true-or-false values"),
        ("y ~ np.where(on, 'u', 'v')", r"put it in C\(\)"),
        ("same ~ y", "same is a factor"),
        ("y ~ on + same", "same has only one level in the rows used, 'a'"),
        ("y ~ on + on:C(y > 0)", r"C\(y > 0\) has only one level"),
        ("y ~ C(class)", "such as class, goes in `backticks`"),
        ("y | on ~ g", "must have the form"),
    ],
)
def test_what_formulaic_would_misread_is_refused(formula, cause):
    with pytest.raises(ValueError, match=cause):
        jaxel.models.regression(formula, ODD)


def test_a_factor_of_small_integers_also_serves_in_arithmetic():
    frame = ODD.assign(dose=np.array([100, 200, 300] * 2, np.int16))
    columns = design_from_formula("y ~ C(dose, Sum) + on:I(dose**2)", frame, {}, "raise").regressors
    assert columns.names[1] == "C(dose, Sum)[S.100]"
    assert columns.values[:, -1].tolist() == [1e4, 4e4, 0, 0, 0, 9e4]


@pytest.mark.parametrize("name", ["class", "yield", "None", "C", "I", "np", "center", "x", "e", "a b"])
def test_a_column_may_have_any_name(name):
    x, g = np.array([1.0, 2, 2, 4, 1, 4]), np.array(COLUMNS["g"])
    frame = pd.DataFrame({"y": COLUMNS["y"], name: x, "g": g})
    terms = f"`{name}` + np.exp(`{name}`) + C(g) + I(`{name}` ** 2) + center(`{name}`) + C(`{name}`)"
    columns = design_from_formula(f"y ~ 0 + {terms}", frame, {}, "raise").regressors
    expected = [x, np.exp(x), *(g == level for level in "abc"), x**2, x - x.mean(), x == 2, x == 4]
    np.testing.assert_allclose(columns.values.T, expected)
    assert (columns.names[0], columns.names[-1]) == (name, f"C(`{name}`)[T.4.0]")
    response = design_from_formula(f"np.log(`{name}`) ~ .", frame, {}, "raise")
    assert response.regressors.names == ["Intercept", "y", "g[T.b]", "g[T.c]"]
    np.testing.assert_allclose(response.response, np.log(x))


def test_a_column_hides_no_function_of_its_name():
    data = {"y": np.arange(1.0, 5), "I": np.array([1.0, 3, 4, 2]), "yield": np.array([2.0, 1, 5, 3])}
    formula, expected = (
        "y ~ 0 + I + I(I**2) + log(`yield`)",
        np.c_[data["I"], data["I"] ** 2, np.log(data["yield"])],
    )
    np.testing.assert_allclose(design_from_formula(formula, data, {}, "raise").regressors.values, expected)
    traced = jax.jit(lambda data: traced_design(formula, data, {}).regressors.values)(data)
    np.testing.assert_allclose(traced, expected, rtol=1e-6)
