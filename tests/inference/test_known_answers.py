"""The stored cases, with default settings."""

import functools

import numpy as np
import pytest

import jaxel
from jaxel import Status, models
from tests.oracles import HARD, REFERENCE, table
from tests.textbook import chi2_fit


def reference(*kinds):
    found = [case for case in REFERENCE.values() if case["kind"] in kinds]
    return pytest.mark.parametrize("case", found, ids=lambda case: case["id"])


def hard(*operations):
    found = [case for case in HARD.values() if case["query"]["op"] in operations]
    return pytest.mark.parametrize("case", found, ids=lambda case: case["id"])


def check(case, **found):
    """Every expected field must have been found."""
    for field, expected in case["expected"].items():
        np.testing.assert_allclose(found[field], expected, **case["tolerance"][field], err_msg=field)


def fields(test):
    return {"statistic": test.statistic, "df": test.df, "p_value": test.p_value}


@reference("ci_mean", "ci_mean_adjusted")
def test_mean_intervals(case):
    frame, inputs = table(case["data"]), case["inputs"]
    model = models.mean(frame["x"], counts=frame.get("count"))
    fit = chi2_fit(model, jaxel.Adjusted(inputs["a"]) if "a" in inputs else "el")
    check(case, interval=fit.confint("mean", inputs["level"]))


@functools.cache
def glm(data, family):
    frame = table(data)
    offset = np.log(frame["exposure"]) if "exposure" in frame else None
    return chi2_fit(models.regression("y ~ x1 + x2 + x3", frame, family, offset))


@reference("variance", "correlation", "two_sample", "dispersion")
def test_one_parameter_among_others(case):
    frame = table(case["data"])
    name, fit = {
        "variance": lambda: ("variance", chi2_fit(models.variance(frame.x))),
        "correlation": lambda: ("correlation", chi2_fit(models.correlation(frame.x1, frame.x2))),
        "two_sample": lambda: (
            "difference",
            chi2_fit(models.two_sample(frame.y[frame.group == 1], frame.y[frame.group == 2])),
        ),
        "dispersion": lambda: ("dispersion", glm(case["data"], "quasipoisson")),
    }[case["kind"]]()
    test = fit.test({name: case["inputs"].get("value", 0)})
    check(case, estimate=fit.params[fit.names.index(name)], interval=fit.confint(name), **fields(test))


@reference("quantile")
def test_quantiles(case):
    inputs = case["inputs"]
    fit = chi2_fit(models.quantile(table(case["data"]).x, inputs["tau"]))
    check(case, statistic=fit.test(inputs["value"]).statistic, interval=fit.confint("quantile"))


@reference("glm_coefficients")
def test_glm_coefficients(case):
    fit = glm(case["data"], case["inputs"]["family"])
    tests = [fields(fit.test({name: 0})) for name in fit.names[:4]]
    check(
        case,
        estimate=fit.params[:4],
        dispersion=fit.params[-1],
        **{key: [test[key] for test in tests] for key in tests[0]},
    )


@reference("glm_intervals")
def test_glm_intervals(case):
    check(case, interval=glm(case["data"], case["inputs"]["family"]).confint()[:4])


@reference("glm_hypothesis")
def test_glm_hypotheses(case):
    inputs = case["inputs"]
    fit = glm(case["data"], inputs["family"])
    test = fit.test(lhs=np.pad(inputs["lhs"], [(0, 0), (0, len(fit.names) - 4)]), rhs=inputs["rhs"])
    check(case, constrained_estimate=test.params[:4], **fields(test))


@reference("lm_units")
def test_units(case):
    frame, inputs = table(case["data"]), case["inputs"]
    frame["x2"] = inputs["x2_scale"] * frame["x2"] + inputs["x2_shift"]
    fit = chi2_fit(models.regression("y ~ x1 + x2 + x3", frame))
    check(
        case, statistic=[fit.test({name: 0}).statistic for name in fit.names[1:]], interval=fit.confint("x1")
    )


@reference("anova")
def test_anova(case):
    test = chi2_fit(models.regression("y ~ C(group)", table(case["data"]))).test(
        "C(group)[T.2] = C(group)[T.3] = 0"
    )
    check(case, common_mean=test.params[0], **fields(test))


def iv_fit(case, method):
    return chi2_fit(models.iv("y ~ [x ~ z1 + z2 + z3 + z4] + w", table(case["data"])), method)


@reference("gmm_two_step")
def test_two_step_gmm(case):
    fit = iv_fit(case, "gmm")
    first_step = models.iv("y ~ [x ~ z1 + z2 + z3 + z4] + w", table(case["data"])).init
    test = fit.overidentification
    check(
        case,
        first_step=first_step,
        estimate=fit.params,
        se=fit.std_errors,
        j_statistic=test.statistic,
        df=test.df,
    )


@reference("gel")
def test_overidentified_fits(case):
    kind = case["inputs"]["type"]
    fit = iv_fit(case, "hellinger" if kind == "HD" else kind)
    found = {f"{kind}_statistic": fit.overidentification_test(kind).statistic for kind in ("lr", "lm", "j")}
    found |= {"se_implied": fit.implied_std_errors} if "se_implied" in case["expected"] else {}
    found["l"] = fit.multiplier[[0, 5, 1, 2, 3, 4]]  # The case lists w before the excluded instruments.
    check(case, estimate=fit.params, se=fit.std_errors, **found, **fields(fit.overidentification))


@reference("gel_interval")
def test_overidentified_interval(case):
    check(case, interval=iv_fit(case, "el").confint("x"))


def check_hard(case, **found):
    for field, expected in case["expect"].items():
        if field == "df":
            assert found[field] == expected
        elif field != "status":
            value = np.array(expected["value"], float)
            np.testing.assert_allclose(found[field], value, expected.get("rtol", 0), expected.get("atol", 0))


CAUSES = {
    "too_few_observations": "too few observations",
    "non_finite_data": "non-finite",
    "separation": "separation.*'x'",
}


def expecting(case, job):
    """Runs `job`, and checks an error or what it finds."""
    outcome = case.get("also_accept", case["expect"])
    if outcome["status"] == "error":
        with pytest.raises(ValueError, match=CAUSES[outcome["cause"]]):
            job()
    elif outcome["status"] == "infeasible":
        test = job()
        assert (test.status, test.statistic, test.p_value) == (Status.INFEASIBLE, np.inf, 0)
    else:
        found = job()
        check_hard(case, **(found if isinstance(found, dict) else fields(found)))


@hard("mean_test", "etel_mean_test", "mean_interval")
def test_hard_means(case):
    data, query = case["data"], case["query"]

    def job():
        model = models.mean(np.array(data["x"], float), counts=data.get("weights"))
        fit = chi2_fit(model, "etel" if query["op"].startswith("etel") else "el")
        return fit.test(query["mu"]) if "mu" in query else {"interval": fit.confint("mean", query["level"])}

    expecting(case, job)


@hard("slope_test", "slope_interval", "logistic_fit")
def test_hard_regressions(case):
    query = case["query"]

    def job():
        fit = chi2_fit(
            models.regression(
                "y ~ x", case["data"], "binomial" if query["op"] == "logistic_fit" else "gaussian"
            )
        )
        return fit.test({"x": query["slope"]}) if "slope" in query else {"interval": fit.confint("x")}

    expecting(case, job)


def hard_iv(name):
    y, x, z = (np.array(HARD[name]["data"][key]) for key in "yxz")
    return chi2_fit(models.iv(y, x[:, None], z.reshape(len(y), -1)))


def test_the_better_of_two_optima():
    fit = hard_iv("two-optima-iv")
    check_hard(HARD["two-optima-iv"], estimate=fit.params[0], **fields(fit.overidentification))


def test_a_set_of_two_half_lines():
    fit = hard_iv("unbounded-set-iv")
    check_hard(HARD["unbounded-set-iv"], set=fit.confidence_set())
    with pytest.warns(jaxel.PiecesWarning, match="in pieces"):
        np.testing.assert_array_equal(fit.confint(), [[-np.inf, np.inf]])
