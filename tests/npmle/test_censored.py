"""The censored mean, against stored answers and plain EM."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize
from statsmodels.duration.survfunc import SurvfuncRight

import jaxel
from jaxel import Status
from jaxel.npmle import censored_mean
from tests.oracles import CRITICAL, REFERENCE, el_statistic, table
from tests.textbook import chi2_fit

TIME = np.array([1, 1.5, 2, 3, 4, 5, 6, 5, 4, 1, 2, 4.5])
EVENT = np.array([1, 1, 0, 1, 0, 1, 1, 1, 1, 0, 0, 1])


def em_statistic(time, event, moments):
    """Each censored row shares its weight among the later event times, and the weights are balanced again."""
    event = (event == 1) | (time == time.max())
    support, deaths = np.unique(time[event], return_counts=True)
    later = support > time[~event][:, None]

    def log_likelihood(g):
        masses, multiplier = np.full(len(support), 1 / len(support)), np.zeros(g.shape[1])
        for _ in range(3000):
            counts = deaths + masses * (later / (later @ masses)[:, None]).sum(0)
            scores = g / (1 + g @ multiplier)[:, None]
            step = np.linalg.lstsq(scores.T * counts @ scores, counts @ scores)[0]
            multiplier += step / (1 + max(0, -(scores @ step).min()))
            masses = counts / (1 + g @ multiplier) / len(time)
        return deaths @ np.log(masses) + np.log(later @ masses).sum()

    g = np.reshape(moments(support), (len(support), -1))
    return 2 * (log_likelihood(0 * g) - log_likelihood(g))


@pytest.mark.parametrize(
    "case", [case for case in REFERENCE.values() if case["kind"] == "censored"], ids=lambda case: case["id"]
)
def test_stored_answers(case):
    frame, inputs = table(case["data"]), case["inputs"]
    of = {
        "mean": None,
        "probability": lambda t: t > inputs["t0"],
        "restricted_mean": lambda t: jnp.minimum(t, inputs["t0"]),
    }
    fit = chi2_fit(censored_mean(frame.time, frame.event, of[inputs["functional"]]))
    found = {
        "estimate": fit.params[0],
        "statistic": fit.test(inputs["value"]).statistic,
        "interval": fit.confint("mean", calibration="chi2"),
    }
    for field, expected in case["expected"].items():
        np.testing.assert_allclose(found[field], expected, **case["tolerance"][field])


def test_the_small_example_by_the_mean_and_by_a_probability():
    fit = chi2_fit(censored_mean(TIME, EVENT))
    np.testing.assert_allclose([fit.params[0], fit.test(3.5).statistic], [4.065923, 1.246634], atol=1e-6)
    fit = chi2_fit(censored_mean(TIME, EVENT == 1, lambda t: t > 3))
    np.testing.assert_allclose([fit.params[0], fit.test(0.5).statistic], [0.707143, 1.675727], atol=1e-6)
    greenwood = fit.params[0] * np.sqrt(sum(1 / (r * (r - 1)) for r in (12, 10, 7)))
    np.testing.assert_allclose(fit.std_errors, greenwood)
    np.testing.assert_allclose(
        fit.confint("mean", calibration="chi2"), jaxel.npmle.kaplan_meier(TIME, EVENT).confint(3), rtol=1e-7
    )


def test_up_to_the_edge_of_the_event_times():
    fit = chi2_fit(censored_mean(TIME, EVENT))
    for mean in 1 + 1e-9, 1.2, 5.999:
        np.testing.assert_allclose(
            fit.test(mean).statistic, em_statistic(TIME, EVENT, lambda t, m=mean: t - m), rtol=1e-7
        )
    assert [fit.test(mean).status for mean in (0, 1, 6)] == [Status.INFEASIBLE] * 3


def test_no_censoring_is_ordinary_el_and_counts_are_repeated_rows():
    np.testing.assert_allclose(censored_mean(TIME, np.ones(12)).log_ratio(4), -el_statistic(TIME - 4) / 2)
    counts = np.array([1, 0, 2, 3, 1, 1, 0, 2, 1, 4, 1, 1])  # The largest time is among those absent.
    expected = em_statistic(TIME.repeat(counts), EVENT.repeat(counts), lambda t: t - 3)
    np.testing.assert_allclose(censored_mean(TIME, EVENT, counts=counts).log_ratio(3), -expected / 2)


def test_several_constraints_at_once():
    fit = chi2_fit(censored_mean(TIME, EVENT, {"mean": lambda t: t, "late": lambda t: t > 4}))
    test = fit.test({"mean": 3.5, "late": 0.5})
    np.testing.assert_allclose(
        [test.statistic, test.df], [em_statistic(TIME, EVENT, lambda t: np.c_[t - 3.5, (t > 4) - 0.5]), 2]
    )
    np.testing.assert_allclose(fit.test({"mean": 3.5}).statistic, 1.246634, atol=1e-6)


def test_a_difference_between_groups_and_the_note_on_a_censored_tail():
    trial = jaxel.datasets.leukaemia()
    fit = chi2_fit(censored_mean(trial.weeks, trial.relapsed, group=trial.treatment))
    treated, control = (
        (part.weeks.to_numpy(), part.relapsed.to_numpy()) for _, part in trial.groupby("treatment")
    )
    end = fit.confint("difference", calibration="chi2")[1]
    found = optimize.minimize_scalar(
        lambda mean: em_statistic(*treated, lambda t: t - mean) + el_statistic(control[0] - mean - end),
        bounds=(15, 25),
        options={"xatol": 1e-4},
    )
    np.testing.assert_allclose([found.fun, fit.params.sum()], [CRITICAL, control[0].mean()], rtol=1e-6)
    assert (
        "restricted mean: that of min(T, 35)" in str(fit).splitlines()[-1] == fit.summary().attrs["notes"][0]
    )
    assert not chi2_fit(censored_mean(TIME, EVENT)).notes


def test_survival_to_the_end_of_follow_up_in_one_and_two_samples():
    life, group = np.ceil(np.random.default_rng(0).exponential(30, 60)), np.arange(60) % 2
    life[:2] = 20  # Events and survivors share the last time.
    time, event = np.minimum(life, 20), (life <= 20) & (np.arange(60) % 7 != 3)
    whole, first, second = (
        SurvfuncRight(time[rows], event[rows]) for rows in (group < 2, group == 0, group == 1)
    )
    fit = chi2_fit(censored_mean(time, event, lambda t: t > 20))
    np.testing.assert_allclose(
        [fit.params[0], fit.std_errors[0]], [whole.surv_prob[-1], whole.surv_prob_se[-1]], rtol=0.01
    )
    np.testing.assert_allclose(
        fit.confint("mean", calibration="chi2"), jaxel.npmle.kaplan_meier(time, event).confint(20), rtol=1e-6
    )
    both = chi2_fit(censored_mean(time, event, lambda t: t > 20, group=group))
    np.testing.assert_allclose(both.params.cumsum(), [first.surv_prob[-1], second.surv_prob[-1]])
    assert not fit.notes
    assert not both.notes
    assert not censored_mean(time, event, lambda t: np.minimum(t, 20)).notes


def test_both_groups_means_are_restricted_to_the_shorter_follow_up():
    model = censored_mean([1, 2, 4, 1, 3, 9], [1, 1, 0, 1, 1, 1], group=[0, 0, 0, 1, 1, 1])
    np.testing.assert_allclose(model.init, [7 / 3, 1 / 3])
    assert "min(T, 4)" in model.notes[0]


def test_a_traced_function_that_varies_beyond_the_data_has_a_status(x64):
    def fitted(event):
        fit = chi2_fit(censored_mean(TIME, event, lambda t: t))
        return fit.params[0], fit.status

    params, statuses = jax.jit(jax.vmap(fitted))(np.stack([EVENT, EVENT * (TIME < 6)]))
    np.testing.assert_allclose(params, [4.065923, np.nan], atol=1e-6)
    assert statuses.tolist() == [Status.CONVERGED, Status.UNIDENTIFIED]


def test_derivatives_under_vmap_with_a_faulty_problem_in_the_batch(x64):
    def log_ratio(mean, event):
        return censored_mean(TIME, event).log_ratio(mean)

    def second_order(event):
        return log_ratio(3.5, event), *jax.jvp(lambda mean: jax.grad(log_ratio)(mean, event), (3.5,), (1.0,))

    found = np.array(jax.jit(jax.vmap(second_order))(np.stack([EVENT, 0 * EVENT, EVENT + 1])))
    below, at, above = (
        -em_statistic(TIME, EVENT, lambda t, m=mean: t - m) / 2 for mean in (3.499, 3.5, 3.501)
    )
    np.testing.assert_allclose(
        found[:, 0], [at, (above - below) / 2e-3, (above - 2 * at + below) / 1e-6], rtol=1e-5
    )
    assert np.isnan(found[0, 1:]).all()


def test_the_posterior_matches_quadrature():
    model, grid = censored_mean(TIME, np.where(TIME == 6, 0, EVENT)), np.linspace(1, 6, 202)[1:-1]
    posterior = jaxel.sample(model, dist.Normal(3, 2), draws=2000)
    density = np.exp([model.log_ratio(mean) - (mean - 3) ** 2 / 8 for mean in grid])
    mean = np.average(grid, weights=density)
    sd = np.average((grid - mean) ** 2, weights=density) ** 0.5
    np.testing.assert_allclose(
        [posterior.mean[0], posterior.sd[0]], [mean, sd], atol=4 * sd / posterior.ess[0] ** 0.5
    )
    assert "largest time was censored" in str(posterior)


def test_coverage_in_a_study(write_config, tmp_path):
    config = write_config(
        """
        replications = 4000
        data = { function = "survival:simulate", n = 100 }
        truth = 0.6321205588
        analysis = [{ name = "EL", model = "survival:build", measures = ["coverage", "bias"] }]
        """,
        survival_py="""
        import jax, jax.numpy as jnp, jaxel

        def simulate(key, n):
            life, limit = jax.random.exponential(key, (2, n))
            return {"time": jnp.minimum(life, limit), "event": life <= limit}

        def build(data):
            return jaxel.npmle.censored_mean(data["time"], data["event"], lambda t: jnp.minimum(t, 1))
        """,
    )
    summary = jaxel.run(config, tmp_path)
    np.testing.assert_array_less(abs(summary["value"] - [0.95, 0]), 3.5 * summary["mcse"])
    assert not summary["failures"].any()


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (lambda: censored_mean(TIME, 0 * EVENT), "no events"),
        (lambda: censored_mean(TIME, EVENT, counts=1 - EVENT), "no events"),
        (lambda: censored_mean(TIME, EVENT + 1), "row 0 has 2.*pass event == 2"),
        (lambda: censored_mean(TIME, ["dead"] * 12), "event must be"),
        (lambda: censored_mean(np.where(EVENT, TIME, np.inf), EVENT), "time has a non-finite.*row 2"),
        (lambda: censored_mean(TIME, EVENT[:5]), "one entry for each"),
        (lambda: censored_mean(TIME, EVENT, lambda t: t.mean()), "a row for each"),
        (
            lambda: censored_mean(TIME, EVENT, lambda t: jnp.log(5.5 - t)),
            r"of\(time\) has a non-finite.*row 6",
        ),
        (lambda: censored_mean(TIME, TIME < 6, np.log), "6, was censored, and `of` varies beyond it"),
        (
            lambda: censored_mean(TIME, TIME < 6, {"a": lambda t: t > 6, "b": lambda t: t > 6.01}),
            "identify 'b'",
        ),
        (lambda: censored_mean(TIME, EVENT, lambda t: t > 5, group=TIME > 2), "one group, 2, was censored"),
        (lambda: censored_mean(TIME, EVENT, group=TIME), "two different labels"),
        (lambda: censored_mean(TIME, EVENT, group=EVENT), "no events in the group 0"),
        (lambda: censored_mean(TIME, EVENT, cluster=TIME), "not calibrated with cluster"),
        (lambda: chi2_fit(censored_mean(TIME, EVENT), "etel"), "a method other than EL needs"),
        (lambda: chi2_fit(censored_mean(TIME, EVENT)).test(3, calibration="bootstrap"), "independent rows"),
        (lambda: chi2_fit(censored_mean(TIME, EVENT)).probabilities, "independent rows"),
    ],
)
def test_bad_input_names_its_cause(job, cause):
    with pytest.raises(ValueError, match=cause):
        job()
