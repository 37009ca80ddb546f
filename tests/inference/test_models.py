"""The catalogue, users' own equations, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, special, stats

import jaxel
from jaxel import Status, models
from tests.oracles import CRITICAL, el_statistic, least, table
from tests.textbook import chi2_fit

X = table("skewed.csv").x.to_numpy()


@pytest.mark.parametrize(("name", "power", "excess"), [("skewness", 3, 0), ("kurtosis", 4, 3)])
def test_shape(name, power, excess):
    fit = chi2_fit(getattr(models, name)(1e6 + X))
    np.testing.assert_allclose(fit.params[2], {3: stats.skew, 4: stats.kurtosis}[power](X))

    def statistic(free, value):
        u = (X - free[0]) / free[1]
        return el_statistic(np.c_[u, u**2 - 1, u**power - value - excess])

    for end in fit.confint(name):
        mean, variance, _ = fit.test({name: end}).params
        np.testing.assert_allclose(
            least(lambda free, v=end: statistic(free, v), [mean - 1e6, variance**0.5], 0.01)[0],
            CRITICAL,
            rtol=1e-5,
        )


def test_a_conditional_mean_is_the_mean_of_its_subgroup():
    where = np.arange(40) % 3 > 0
    ends = chi2_fit(models.conditional_mean(X, where)).confint("mean")
    np.testing.assert_allclose([el_statistic(X[where] - end) for end in ends], CRITICAL, rtol=1e-7)


def test_probit_with_factors_and_an_interaction_matches_statsmodels():
    frame, formula = table("binary.csv"), "y ~ x1 * C(x3)"
    fit, theirs = (
        chi2_fit(models.regression(formula, frame, "probit")),
        smf.probit(formula, frame).fit(disp=0, cov_type="HC0", tol=1e-12),
    )
    np.testing.assert_allclose(
        [fit.params, fit.std_errors], [theirs.params[list(fit.names)], theirs.bse[list(fit.names)]], rtol=1e-7
    )


@pytest.mark.parametrize("option", ["counts", "sampling_weights", "cluster", "block"])
def test_a_regression_with_weighted_or_dependent_rows(option):
    frame = table("line.csv").assign(k=lambda frame: 1 + frame.index % 3, g=lambda frame: frame.index // 3)
    value = {"cluster": "g", "block": 3}.get(option, "k")
    fit = chi2_fit(models.regression("y ~ x", frame, **{option: value}))
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": frame.g, "use_correction": False}}
    theirs = {
        "counts": lambda: smf.ols("y ~ x", frame.loc[frame.index.repeat(frame.k)]).fit(cov_type="HC0"),
        "sampling_weights": lambda: smf.wls("y ~ x", frame, weights=frame.k).fit(cov_type="HC0"),
    }.get(option, lambda: smf.ols("y ~ x", frame).fit(**clustered))()
    np.testing.assert_allclose([fit.params, fit.std_errors], [theirs.params, theirs.bse])


def test_a_score_model_gives_the_mle_although_its_code_has_branches():
    def log_density(theta, x):
        return jax.scipy.stats.logistic.logpdf(
            x, theta["location"], jnp.exp(theta["log_scale"])
        ) + jnp.maximum(x, 0)

    fit = chi2_fit(models.score(log_density, X, {"location": 0.0, "log_scale": 1.0}))
    location, scale = stats.logistic.fit(X)
    np.testing.assert_allclose(fit.params, [location, np.log(scale)], rtol=1e-7)


def test_regression_through_the_origin_keeps_the_moment_of_the_intercept():
    frame = table("line.csv")
    x, y = frame.x.to_numpy(), frame.y.to_numpy()
    fit = chi2_fit(
        models.regression("y ~ 0 + x", frame).with_moments(lambda beta, row: row["y"] - row["x"] @ beta)
    )
    value, place = least(
        lambda b: el_statistic((y - b * x)[:, None] * np.c_[x, np.ones(len(x))]), x @ y / (x @ x), 0.01
    )
    np.testing.assert_allclose(
        [fit.overidentification.statistic, fit.params[0]], [value, place[0]], rtol=1e-6
    )


def test_a_known_population_rate():
    """The fertility table of Chaudhuri, Mondal and Yin (2017), whose likelihood has a closed form."""
    cells = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "count": [5903, 230, 5157, 350]})
    model = models.regression("y ~ x", cells, "binomial", counts="count")
    fit = chi2_fit(model.with_moments(lambda beta, y: y - 0.06179, cells.y))
    np.testing.assert_allclose(
        [*fit.params, fit.overidentification.statistic], [-3.017307, 0.554960, 30.6523], rtol=2e-6
    )
    rates = special.expit(np.cumsum(fit.params))
    share = (0.06179 - rates[0]) / (rates[1] - rates[0])
    np.testing.assert_allclose(
        fit.probabilities, (np.c_[1 - rates, rates] * [[1 - share], [share]]).ravel(), rtol=1e-7
    )


def euler(theta, row):
    return (theta["discount"] * row["growth"] ** -theta["risk"] * row["return"] - 1) * row["instruments"]


@pytest.fixture(scope="module")
def economy():
    rng = np.random.default_rng(8)
    signal, noise = rng.normal(size=(2, 380)), rng.normal(size=(2, 380))
    log_growth = 0.02 + 0.015 * signal[0] + 0.005 * signal[1] + 0.01 * noise[0]
    returns = np.exp(2 * log_growth + 0.05 * noise[1] - 0.05**2 / 2) / 0.97
    return {"growth": np.exp(log_growth), "return": returns, "instruments": np.c_[np.ones(380), signal.T]}


def euler_statistic(economy, discount, risk):
    columns = {name: values.reshape(380, -1) for name, values in economy.items()}
    return el_statistic(euler({"discount": discount, "risk": risk}, columns))


def test_an_euler_equation_with_a_pytree_parameter_and_bounds(economy):
    def fit_within(**bounds):
        return chi2_fit(jaxel.Model(euler, economy, {"discount": 0.5, "risk": 10.0}, bounds=bounds))

    fit = fit_within(discount=(0, 1.5), risk=(0, None))
    minimum, place = least(lambda theta: euler_statistic(economy, *theta), [0.97, 2], [0.001, 0.1])
    np.testing.assert_allclose([fit.overidentification.statistic, *fit.params], [minimum, *place], rtol=1e-6)
    ends = fit.confint()
    for end in ends[1]:
        np.testing.assert_allclose(
            least(lambda d, r=end: euler_statistic(economy, d[0], r), 0.97, 0.001)[0] - minimum,
            CRITICAL,
            rtol=1e-6,
        )

    # A bound that the interval reaches is its end, and holds the nuisance parameter at the other's end.
    ceiling = place[0] + 0.001
    capped = fit_within(discount=(0, ceiling)).confint()
    assert capped[0, 1] == ceiling
    np.testing.assert_allclose(capped[:, 0], ends[:, 0], rtol=1e-7)
    np.testing.assert_allclose(euler_statistic(economy, ceiling, capped[1, 1]) - minimum, CRITICAL, rtol=1e-6)

    # An estimate on a bound.
    floor = place[1] + 0.1
    pinned = fit_within(risk=(floor, None))
    on_bound, (discount,) = least(lambda d: euler_statistic(economy, d[0], floor), 0.97, 0.001)
    assert pinned.params[1] == pinned.confint("risk")[0] == floor
    np.testing.assert_allclose(
        [pinned.params[0], pinned.overidentification.statistic], [discount, on_bound], rtol=1e-7
    )
    np.testing.assert_allclose(pinned.test({"risk": floor}).statistic, 0, atol=1e-8)
    for end in pinned.confint("discount"):
        found = optimize.minimize_scalar(
            lambda r, d=end: euler_statistic(economy, d, r),
            bounds=(floor, floor + 1),
            options={"xatol": 1e-10},
        )
        np.testing.assert_allclose(found.fun - on_bound, CRITICAL, rtol=1e-5)


def test_a_start_at_a_false_optimum_is_left():
    """In the design of Hall and Horowitz, θ = 0 satisfies every moment but one."""
    x = np.random.default_rng(1).normal(0, 0.4, (190, 2))

    def moments(theta, x):
        return (jnp.exp(-0.72 - theta * x.sum() + 3 * x[1]) - 1) * jnp.array([1, x[1]])

    def statistic(theta):
        return el_statistic(
            (np.exp(-0.72 - theta * x.sum(1) + 3 * x[:, 1]) - 1)[:, None] * np.c_[np.ones(190), x[:, 1]]
        )

    np.testing.assert_allclose(
        chi2_fit(jaxel.Model(moments, x, 0.0)).params, least(statistic, 3, 0.1)[1], rtol=1e-6
    )


def test_a_group_that_does_not_vary_is_known_exactly():
    for known, other, sign in (np.zeros(8), X, 1), (np.full(8, 0.1), X, -1):
        fit = chi2_fit(models.two_sample(*[known, other][::sign]))
        ends = known[0] + sign * fit.confint("difference")
        np.testing.assert_allclose([el_statistic(X - end) for end in ends], CRITICAL, rtol=1e-7)
    fit = chi2_fit(models.two_sample(np.zeros(8), X))
    assert (fit.test({"mean": 0.1}).status, fit.test({"mean": 0}).p_value) == (Status.INFEASIBLE, 1)


def failures():
    frame = table("binary.csv").assign(g=lambda frame: np.where(frame.index % 9 == 0, "rare", "usual"))
    no_events = frame.assign(y=frame.y * (frame.g != "rare"))
    regression, iv = models.regression, models.iv
    yield (
        lambda: regression("y ~ x1 + x2 + z", frame.assign(z=frame.y - 0.5 + 0.01 * frame.x1), "logit"),
        "separation: 'z' can",
    )
    yield (
        lambda: regression("y ~ x1 + x2 + z", no_events.assign(z=1 * (frame.g == "rare")), "logit"),
        "separation: 'z' can",
    )
    yield (
        lambda: regression("y ~ x1 + x2 + g", no_events, "poisson"),
        r"separation: 'Intercept', 'g\[T.usual\]' can",
    )
    yield lambda: regression("y ~ x1 + x2 + I(x1 - 2 * x2)", frame), "collinear with 'x1', 'x2'"
    yield (
        lambda: models.quantile_regression("y ~ x1 + z", frame.assign(z=1 * (frame.index == 7))),
        "row 7, .* singled out by 'z'",
    )
    yield lambda: regression("x1 ~ x2", frame, "poisson"), "must be non-negative, but row"
    yield lambda: regression("I(2 * y) ~ x2", frame, "binomial"), "between 0 and 1"
    yield lambda: regression("y ~ x1", frame, "poison"), "did you mean 'poisson'"
    yield lambda: regression("y ~ [x1 ~ x2]", frame), "jaxel.models.iv"
    yield lambda: iv("y ~ x1", frame), "needs instruments"
    yield lambda: iv("y ~ [x1 + x2 ~ x3]", frame), "fewer moments than parameters.*'x1', 'x2'"
    yield lambda: iv("y ~ x1 + [x1 ~ x2]", frame), "also an instrument"
    yield lambda: iv("y ~ [x1 ~ x2 + I(2 * x2)]", frame), "instrument .* is collinear with 'x2'"
    yield (
        lambda: jaxel.Model(lambda theta, x: x - theta.sum(), X, [0.0, 0.0]),
        "fewer moments than parameters",
    )
    yield (
        lambda: jaxel.Model(lambda theta, x: (x - theta[0], x**2 - theta[0]), X, [0.0, 0.0]),
        r"do not identify 'theta\[1\]'",
    )
    yield (
        lambda: jaxel.Model(lambda theta, x: x + jnp.cosh(theta), X, 1.0),
        "no parameter was found|do not identify",
    )
    yield (
        lambda: jaxel.Model(lambda theta, x: x - jnp.log(theta), X, -1.0),
        "at theta = -1, the moment function has a non-finite",
    )
    yield lambda: models.mean(X, cluster=np.zeros(40)), "too few observations.*clusters"
    yield lambda: models.mean(X, cluster=X, block=2), "not both"
    yield lambda: models.variance(X > 3), "too few distinct values"
    yield lambda: models.correlation(X, np.ones(40)), "y does not vary"
    yield lambda: models.two_sample(X, [1.0]), "too few observations"
    yield lambda: models.conditional_mean(X, X < 0), "false in every row"
    yield lambda: models.quantile(X, 50), "between 0 and 1"
    yield lambda: models.mean(X).with_moments(lambda theta, x: x, X[:5]), "data has 5 rows"
    yield lambda: X, "expected a jaxel.Model"


@pytest.mark.parametrize(("build", "cause"), list(failures()))
def test_a_model_without_an_estimate_names_the_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        chi2_fit(build())


def test_constant_data_have_a_test_but_no_interval():
    fit = chi2_fit(models.mean(np.full(40, 0.1)))
    assert (fit.params[0], fit.test(0.1).p_value, fit.test(0.2).p_value) == (0.1, 1, 0)
    with pytest.raises(ValueError, match="do not vary"):
        fit.confint()


def test_the_intercept_of_an_iv_formula_is_for_the_outer_part_to_decide():
    frame = table("iv.csv")
    for formula, names, instruments in [
        ("y ~ w + [x ~ 0 + z1]", ("Intercept", "w", "x"), 3),
        ("y ~ 0 + [x ~ z1 + z2]", ("x",), 2),
        ("y ~ [x + I(x**2) ~ z1 + z2 + C(z4, levels=[0, 1])] - 1", ("x", "I(x ** 2)"), 4),
    ]:
        model = models.iv(formula, frame)
        assert (model.names, model.data["z"].shape[1]) == (names, instruments)
