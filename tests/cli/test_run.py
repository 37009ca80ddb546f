import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from jaxel.cli import studies
from jaxel.cli.main import app

QUICKSTART = Path(__file__).parents[2] / "configs" / "quickstart"


@pytest.fixture
def jaxel_command(tmp_path):
    def run(*arguments):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, "-m", "jaxel", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)

    return run


def test_the_quick_start_gives_the_known_figures(jaxel_command, tmp_path):
    finished = jaxel_command("run", QUICKSTART)
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("100%") == finished.stdout.count("Report:") == 4

    def values(study, query):
        assert "data:image/png" in (tmp_path / "results" / study / "report.html").read_text()
        return pd.read_csv(tmp_path / "results" / study / "summary.csv").query(query)["value"]

    # Least squares gives 0.485, with a sandwich error of 0.052.
    np.testing.assert_allclose(
        values("engel", "parameter == 'income' and measure == 'estimate'"), 0.485, atol=0.01
    )
    assert values("engel", "measure == 'rhat'").max() < 1.01
    # The rest come from separate simulations in NumPy and R, and are known to these tolerances.
    np.testing.assert_allclose(values("exponential_rate", "measure == 'median'")[:2], [2.19, 2.38], atol=0.03)
    np.testing.assert_allclose(
        values("cauchy_location", "measure == 'coverage'"), [0.73, 0.82, 0.91, 0.93], atol=0.02
    )
    np.testing.assert_allclose(values("lognormal_coverage", "analysis == 'EL'").iloc[0], 0.865, atol=0.007)
    if sys.platform == "linux":
        assert any((tmp_path / "cache" / "jaxel").iterdir())


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(studies, "keep_compiled_code", lambda: None)
    monkeypatch.setattr(studies, "collect_garbage_rarely", lambda: None)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


SMALL = """
    replications = 10
    data = { distribution = "Normal" }
    grid.data.n = [5]
    analysis = [{ name = 'NAME', model = "mean", method = "t", measures = ["bias"] }]
"""


def test_names_stay_text(in_process, write_config, tmp_path):
    name, folder = r"=1+1 <script>[/bold] $\x$", tmp_path / "here" / "study"
    finished = in_process("run", write_config(SMALL.replace("NAME", name)), "--out", "here")
    assert name in finished.stdout
    assert "<script>" not in (folder / "report.html").read_text()
    assert pd.read_csv(folder / "summary.csv")["analysis"][0] == f"'{name}"
    latex = r"=1+1 \textless{}script\textgreater{}{[}/bold] \$\textbackslash{}x\$"
    assert latex in (folder / "summary.tex").read_text()
    assert r"=1+1 &lt;script&gt;\[/bold\] \$\\x\$" in (folder / "summary.md").read_text()


def test_rows_dropped_from_a_file_are_counted(in_process, write_config):
    text = """
        data = { file = "costs.csv", missing = "drop" }
        analysis = [{ name = "t", model = "mean", method = "t", column = "cost", measures = ["estimate"] }]
    """
    printed = in_process(
        "run", write_config(text, costs_csv="Ward 3\nid;Cost \n1;1,5\n2;\n3;2,5\n4;8,0\n")
    ).stdout
    assert re.search(r"mean +4\s.*costs.csv: 3 rows used, 1 dropped as missing", printed, re.S)


def test_a_config_can_skip_descriptions_and_name_missing_codes(in_process, write_config):
    text = """
        data = { file = "costs.csv", skip = 1, na = [-9, "refused"], missing = "drop" }
        analysis = [{ name = "t", model = "mean", method = "t", column = "cost", measures = ["estimate"] }]
    """
    config = write_config(text, costs_csv="id cost\n- euros\n1 1.5\n2 -9\n3 2.5\n4 refused\n5 8\n")
    assert re.search(r"mean +4\s.*3 rows used, 2 dropped", in_process("run", config).stdout, re.S)


def test_a_dry_run_lists_what_is_left_and_writes_nothing(in_process, write_config, tmp_path):
    config = write_config(SMALL)
    assert re.search(r"0 +5 +10 +0 .*Estimated time", in_process("run", config, "--dry-run").stdout, re.S)
    assert not (tmp_path / "results").exists()
    assert "--shard merges" in in_process("run", config, "--shard", "1/2").stdout
    assert re.search(r"0 +5 +10 +5 ", in_process("run", config, "--dry-run").stdout)


def test_replaying_saves_the_data_behind_a_number(in_process, write_config, tmp_path):
    arguments = "replay", write_config(SMALL), 7, "--data", "seven.csv"
    printed = float(in_process(*arguments).stdout.split()[-1])
    assert printed == pytest.approx(pd.read_csv(tmp_path / "seven.csv")["data"].mean())
    assert "File exists" in in_process(*arguments).stderr
    assert "no replication 10" in in_process(*arguments[:2], 10).stderr


@pytest.mark.parametrize(("text", "cause"), [("sed = 1", "did you mean 'seed'"), (None, "no such file")])
def test_a_fault_is_one_message(text, cause, in_process, write_config):
    finished = in_process("run", "absent.toml" if text is None else write_config(text))
    assert (finished.exit_code, finished.stdout) == (1, "")
    assert cause in finished.stderr


def test_help_does_not_wait_for_jax():
    code = "import sys, jaxel.cli.main; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
