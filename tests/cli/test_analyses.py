"""The commands run in this process, on one shape of data, so that each model is compiled once."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.emplike.descriptive import DescStat
from typer.testing import CliRunner

from jaxel.cli import startup
from jaxel.cli.main import app
from tests.oracles import root_log_ratio

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "cost": RNG.gamma(4, size=24).round(2),
        "age": RNG.integers(20, 70, 24),
        "k": RNG.integers(1, 4, 24),
        "town": np.repeat(list("abcdefgh"), 3),
        "smoker": np.tile(["yes", "no"], 12),
    }
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("costs.csv", index=False)
    # These settings would outlast the command.
    monkeypatch.setattr(startup, "keep_compiled_code", lambda: None)
    monkeypatch.setattr(startup, "collect_garbage_rarely", lambda: None)
    rough = jax.config.read("jax_disable_most_optimizations")
    yield lambda line, stdin=None: CliRunner().invoke(app, shlex.split(line), stdin, catch_exceptions=False)
    jax.config.update("jax_disable_most_optimizations", rough)


@pytest.fixture
def answer(run):
    """The JSON, with a frame for its parameters."""

    def parsed(line, stdin=None):
        finished = run(f"{line} --json", stdin)
        assert finished.exit_code == 0, finished.stderr
        document = json.loads(finished.stdout)
        return document, pd.DataFrame(document["parameters"]).set_index("name")

    return parsed


def ends(parameters):
    return parameters[["lower", "upper"]].to_numpy().ravel()


def test_a_mean_matches_statsmodels(answer):
    document, found = answer("fit costs.csv cost --level 0.9 --test 'mean = 4' --calibration chi2")
    assert (document["n"], found.estimate["mean"]) == (24, pytest.approx(FRAME.cost.mean()))
    peer = DescStat(FRAME.cost.to_numpy())
    np.testing.assert_allclose(ends(found), peer.ci_mean(sig=0.1), rtol=1e-6)
    assert document["tests"][0]["statistic"] == pytest.approx(-2 * root_log_ratio(FRAME[["cost"]].values - 4))


def test_the_f_calibration(answer):
    _, found = answer("fit costs.csv cost --calibration f")
    for end in ends(found):
        assert -2 * root_log_ratio(FRAME[["cost"]].values - end) == pytest.approx(stats.f.ppf(0.95, 1, 23))


@pytest.mark.parametrize(
    ("option", "moments"),
    [
        ("--counts k", lambda mean: (FRAME.cost - mean).repeat(FRAME.k)),
        ("--sampling-weights k", lambda mean: (FRAME.cost - mean) * FRAME.k),
        ("--cluster town", lambda mean: (FRAME.cost - mean).groupby(FRAME.town).sum()),
    ],
)
def test_options_that_name_a_column(option, moments, answer):
    _, found = answer(f"fit costs.csv cost {option} --calibration chi2")
    for end in ends(found):
        assert -2 * root_log_ratio(moments(end).to_numpy()[:, None]) == pytest.approx(stats.chi2.ppf(0.95, 1))


@pytest.mark.parametrize("term", ["age", "smoker", "np.log(age)", "I(age ** 12)"])
def test_a_regression_matches_statsmodels(term, answer):
    ols = smf.ols(f"cost ~ {term}", FRAME.astype({"age": float})).fit(method="qr")
    _, found = answer(f"fit costs.csv 'cost ~ {term}'")
    np.testing.assert_allclose(found.estimate, ols.params, rtol=1e-6)


def test_a_resaved_file_on_standard_input_gives_the_same_answer_and_compiles_nothing(answer, compilations):
    _, clean = answer("fit costs.csv 'cost ~ age'")
    text = FRAME.rename(columns={"cost": " Coût ", "age": "ÂGE"}).to_csv(sep=";", decimal=",", index=False)
    content = f"Coûts\r\n\r\n{text};50;1;a;no\nTotal;;;;\n".encode("cp1252")
    with compilations() as seen:
        document, found = answer("fit - 'coût ~ âge' --missing drop --totals drop", content)
    np.testing.assert_array_equal(found, clean)
    assert (document["n"], document["rows_dropped"], document["totals_dropped"], seen) == (24, 1, 1, [])


def test_names_stay_text(run, answer):
    name = "=1+1 <script>[/bold]\x1b[31m $\\x$"
    FRAME.rename(columns={"age": name}).to_csv("odd.csv", index=False)
    line = f"fit odd.csv 'cost ~ `{name}`'"
    shown = run(f"{line} --plot odd.png").stdout
    assert "\x1b" not in shown
    assert shown.count(name.replace("\x1b", r"\x1b")) == 2
    assert list(answer(line)[1].index) == ["Intercept", name]


def test_a_posterior_matches_quadrature(answer):
    grid = np.linspace(2.5, 5.5, 61)
    density = np.exp([root_log_ratio(FRAME[["cost"]].values - mean) for mean in grid])
    density *= stats.norm.pdf(grid, 3, 0.5)
    line = "sample costs.csv cost --prior 'mean=Normal(3, 0.5)' --sampler independence"
    _, found = answer(f"{line} --plot posterior.png")
    assert found.estimate["mean"] == pytest.approx(np.average(grid, weights=density), abs=0.02)
    assert Path("posterior.png").read_bytes().startswith(b"\x89PNG")
    assert not answer(f"{line} --seed 1")[1].equals(found)


def test_a_weighted_estimate_matches_its_definition(answer):
    x = FRAME.cost.to_numpy()
    likelihoods = stats.cauchy.pdf(x[:, None], x, 2).prod(0)
    _, found = answer(
        "weighted costs.csv COST --family cauchy --scale 2 --candidates single --plot weights.pdf"
    )
    assert found.estimate.item() == pytest.approx(np.average(x, weights=likelihoods))
    assert Path("weights.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit absent.csv cost", "absent.csv: cannot open the file"),
        ("fit costs.csv costs", "did you mean 'cost'"),
        ("fit costs.csv town", "'town' must hold numbers, but has 'a' in row 2"),
        ("fit costs.csv 'smoker ~ age'", "I(smoker == 'yes') ~"),
        ("fit costs.csv 'cost ~ '", "ends early"),
        ("fit costs.csv 'cost ~ net age'", "`backticks`"),
        ("fit costs.csv 'cost ~ age' --family binomial", "row 2 has"),
        ("fit costs.csv 'cost ~ age' --family poisson --quantile 0.5", "cannot be combined"),
        ("fit costs.csv cost --method tilted", "unknown method"),
        ("fit costs.csv cost --level 95", "such as 0.95"),
        ("fit costs.csv cost --plot cost.doc", ".png, .pdf or .svg"),
        ("sample costs.csv cost --prior 'Normal(0, -1)'", "bad prior"),
        ("sample costs.csv cost --prior 'Normal(0, print(1))'", "plain numbers"),
        ("sample costs.csv cost --prior 'Distribution()'", "unknown distribution"),
        ("weighted costs.csv cost --family student_t", "needs --df"),
        ("weighted costs.csv cost --family cauchy --df 3", "takes no --df"),
    ],
)
def test_a_fault_is_one_message(line, cause, run):
    finished = run(line)
    assert (finished.exit_code, finished.stdout, finished.stderr.count("\n")) == (1, "", 1)
    assert cause in finished.stderr


def test_the_quick_start_is_copied_without_overwriting(run):
    Path("quickstart").mkdir()
    Path("quickstart/engel.toml").write_text("mine")
    assert run("quickstart").exit_code == 0
    configs = Path(__file__).parents[2] / "configs" / "quickstart"
    expected = {path.name: path.read_text() for path in configs.iterdir()} | {"engel.toml": "mine"}
    assert {path.name: path.read_text() for path in Path("quickstart").iterdir()} == expected


def test_help_has_examples_and_needs_no_jax():
    code = """if True:
        import sys
        from jaxel.cli.main import app
        for command in "fit", "sample", "weighted":
            app([command, "--help"], standalone_mode=False)
        sys.exit("jax" in sys.modules or "pandas" in sys.modules)
    """
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (finished.returncode, finished.stdout.count("Examples:")) == (0, 3)
