"""The commands that analyse one file. They import JAX and pandas only once they run."""

import contextlib
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxel
from jaxel.cli import startup
from jaxel.cli.display import complain, faults_as_messages, status
from jaxel.cli.options import (
    KnownParameters,
    ModelChoice,
    Output,
    Seed,
    Source,
    of_method,
    of_model,
    with_groups,
)

if TYPE_CHECKING:
    from jaxel.cli.results import Result

_METHODS = "el, et, etel, hellinger, euclidean, adjusted, balanced"


def _report(analyse: Callable[[], "Result"], output: Output, spinner: bool = True) -> None:
    """Nothing reaches standard output unless all went well."""
    startup.collect_garbage_rarely()
    with (
        faults_as_messages(),
        status("Working") if spinner else contextlib.nullcontext(),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", UserWarning)
        from jaxel.cli import results
        from jaxel.runtime.checks import check_level

        check_level(output.level)
        if output.plot:
            results.check_picture(output.plot)
        startup.keep_compiled_code()
        result = analyse()
        if output.plot:
            results.save_picture(result, output.plot)
    cautions = list(dict.fromkeys(str(one.message) for one in caught))
    typer.echo(
        results.as_json(result, output.level, cautions)
        if output.json
        else results.as_text(result, output.level)
    )
    for caution in cautions:
        complain("warning", caution)


def _describe(choice: ModelChoice, model: "jaxel.Model") -> tuple[dict[str, Any], list[str]]:
    """The facts and notes that any result of a model has."""
    facts: dict[str, Any] = {"formula": choice.formula}
    notes = []
    if model.sampling.counts is not None:
        facts["total_count"] = model.sampling.counts.sum()
        notes.append(f"The rows stand for {facts['total_count']:.10g}.")
    if model.sampling.clustered:
        facts["clusters"] = model.num_independent_rows
        notes.append(f"The rows are in {facts['clusters']} clusters.")
    return facts, notes


def _test_facts(test: "jaxel.HypothesisTest") -> dict[str, Any]:
    return {
        "statistic": test.statistic,
        "df": test.df,
        "p_value": test.p_value,
        "chi2_p_value": test.chi2_p_value,
    }


def fit(
    source: Source,
    choice: ModelChoice,
    output: Output,
    method: Annotated[str, of_method(f"{_METHODS}, regularized, extended or gmm.", "NAME")] = "el",
    calibration: Annotated[str, of_method("auto, chi2, f, bartlett or bootstrap.", "NAME")] = "auto",
    test: Annotated[list[str] | None, of_method('Such as "a = b = 0". Repeatable.', "HYPOTHESIS")] = None,
    resamples: Annotated[int, of_method("For the bootstrap.", "N")] = 1999,
    seed: Seed = 0,
) -> None:
    r"""Estimates, intervals and tests that assume no distribution.

    Examples:
      jaxel fit costs.csv cost --plot cost.png
      jaxel fit costs.csv "cost ~ age + smoker" --family gamma --json
      jaxel fit wages.dta "wage ~ age + \[school ~ distance]" --cluster town
    """

    def analyse() -> "Result":
        from jaxel.cli.inputs import read_model
        from jaxel.cli.results import Result
        from jaxel.tables import rows_as_in_file

        table, model = read_model(source, choice)
        is_light = calibration.lower() != "bootstrap" and model.traits.smooth and not output.plot
        startup.hurry_fit(len(table) * len(model.names) ** 2 if is_light else float("inf"))
        reference: dict[str, Any] = {"calibration": calibration, "resamples": resamples, "key": seed}
        with rows_as_in_file(table):
            fitted = jaxel.fit(model, method, calibration if calibration.lower() == "auto" else "chi2")
        parameters = fitted.summary(output.level, **reference)
        facts, notes = _describe(choice, model)
        facts |= {"method": method, "calibration": calibration, "notes": list(fitted.notes)}
        notes += fitted.notes
        if fitted._fitted.objective.overidentified:
            facts["overidentification"] = _test_facts(overidentification := fitted.overidentification)
            notes.append(f"Over-identification: {overidentification}")
        if tests := {text: fitted.test(text, **reference) for text in test or ()}:
            facts["tests"] = [{"hypothesis": text, **_test_facts(one)} for text, one in tests.items()]
            notes += [f"{text}: {one}" for text, one in tests.items()]
        title = f"{method} fit of {choice.formula}, {calibration} calibration"
        return Result(
            title, table, parameters, facts, notes, lambda: fitted.plot(level=output.level, **reference)
        )

    _report(analyse, output)


def sample(
    source: Source,
    choice: ModelChoice,
    output: Output,
    prior: Annotated[
        list[str] | None,
        of_model('"Normal(0, 10)", or for one parameter "age=Normal(0, 1)". Repeatable.', "LAW"),
    ] = None,
    method: Annotated[str, of_method(f"{_METHODS} or regularized.", "NAME")] = "el",
    sampler: Annotated[
        str, of_method("hmc, nuts, independence, random_walk, amis or prior.", "NAME")
    ] = "auto",
    chains: Annotated[int, of_method("The number of chains.", "N")] = 4,
    draws: Annotated[int, of_method("Kept from each chain.", "N")] = 1000,
    warmup: Annotated[int, of_method("Transitions that tune each chain.", "N")] = 600,
    seed: Seed = 0,
) -> None:
    """Posterior means and credible intervals from the empirical likelihood. The default prior is flat.

    Examples:
      jaxel sample costs.csv "cost ~ age + smoker" --plot posterior.png
      jaxel sample costs.csv cost --prior "Normal(1000, 500)" --method etel
    """

    def analyse() -> "Result":
        from jaxel.cli.inputs import read_model, read_prior
        from jaxel.cli.results import Result
        from jaxel.tables import rows_as_in_file

        table, model = read_model(source, choice)
        belief = read_prior(prior or (), model.names)
        with rows_as_in_file(table):
            posterior = jaxel.sample(model, belief, method, sampler, chains, draws, seed, warmup=warmup)
        parameters = posterior.summary(output.level).rename(columns={"mean": "estimate"})
        facts, notes = _describe(choice, model)
        faults = {
            "divergences": int(posterior.divergences),
            "solver_failures": int(posterior.solver_failures),
        }
        facts |= {"method": method, "sampler": posterior.sampler, "chains": chains, "draws": draws, **faults}
        counted = "".join(f", {count} {name.replace('_', ' ')}" for name, count in faults.items() if count)
        notes.append(f"{posterior.sampler}: {chains} chains of {draws} draws{counted}")
        facts["notes"] = list(posterior.notes)
        notes += posterior.notes
        title = f"{method} posterior of {choice.formula}"
        return Result(title, table, parameters, facts, notes, lambda: posterior.plot(level=output.level))

    _report(analyse, output, spinner=False)  # A long run shows its own bar.


def weighted(
    source: Source,
    column: Annotated[str, typer.Argument(help="The name of the sample's column.")],
    known: KnownParameters,
    output: Output,
    family: Annotated[
        str,
        of_model(
            "cauchy, exponential, gamma, generalized_laplace, laplace, logistic, normal or student_t.", "NAME"
        ),
    ],
    candidates: Annotated[
        str, of_method("auto, single, subsets, leave_one_out or bootstrap.", "NAME")
    ] = "auto",
    num_candidates: Annotated[int, of_method("How many random ones to make.", "N")] = 2000,
    seed: Seed = 0,
) -> None:
    """The likelihood-weighted estimate of a family's parameters, other than those given.

    Examples:
      jaxel weighted costs.csv cost --family cauchy --plot weights.png
      jaxel weighted costs.csv cost --family student_t --df 4 --scale 300
    """

    def analyse() -> "Result":
        import numpy as np
        import pandas as pd

        from jaxel.cli.inputs import read_column, read_family
        from jaxel.cli.results import Result
        from jaxel.tables import rows_as_in_file

        law = read_family(family, known)
        table, x = read_column(source, column)
        with rows_as_in_file(table):
            found = jaxel.weighted_estimate(x, law, candidates, seed, num_candidates=num_candidates)
        values = np.column_stack([found.estimate, found.sd, found.interval(output.level).reshape(-1, 2)])
        parameters = pd.DataFrame(values, list(found.names), ["estimate", "sd", "lower", "upper"])
        facts = {"column": column, "family": family, "candidates": len(found.weights), "ess": found.ess}
        notes = [
            f"{len(found.weights)} candidates, with an effective number of {found.ess:.1f}",
            *found.notes,
        ]
        title = f"{family} weighted estimate of {column}"
        return Result(
            title, table, parameters, facts, notes, lambda: found.plot(x=x, family=law, level=output.level)
        )

    _report(analyse, output)


def register(app: typer.Typer) -> None:
    for command in fit, sample, weighted:
        app.command()(with_groups(command))
