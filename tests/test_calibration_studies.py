"""The default calibration holds its level in the designs of configs/calibration, and keeps its power."""

import re
from pathlib import Path

import pytest

import jaxel
from jaxel.studies import run

CONFIGS = Path(__file__).parents[1] / "configs" / "calibration"
CASE = re.compile(r'\[\[grid\.case\]\]\nname = "(.*)"\n(?:.+\n)+')
QUICK = "lognormal mean, n = 30", "3% events in two arms of 60", "normal mean, n = 10"
REGULAR = (
    "normal mean, n = 10",
    "normal mean, n = 1000",
    "30% events, n = 100",
    "two normal samples of 15",
    "normal correlation, n = 50",
    "500 rows, 6 coefficients",
    "4 of 40 clusters treated",
    "5 slopes at once, 100 rows",
    "logit, n = 200",
    "3 strong instruments, n = 200",
    "median, n = 50",
    "median regression, n = 200",
)
DESIGNS = [
    pytest.param(path, name, id=name, marks=[] if name in QUICK else pytest.mark.slow)
    for path in sorted(CONFIGS.glob("*.toml"))
    for name in CASE.findall(path.read_text("utf-8"))
]


def test_the_designs_named_here_exist():
    assert {*QUICK, *REGULAR} <= {design.id for design in DESIGNS}


@pytest.mark.parametrize(("path", "name"), DESIGNS)
def test_size_and_power(path, name, write_config, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "as_report", lambda results: "")
    text = CASE.sub(lambda case: case[0] * (case[1] == name), path.read_text("utf-8"))
    modules = {f"{module.stem}_py": module.read_text("utf-8") for module in CONFIGS.glob("*.py")}
    summary = jaxel.run(write_config(text, **modules), tmp_path / "out", quick=True)
    assert summary["failures"].max() <= 10
    rate, error = (summary.set_index(["data.effect", "analysis"])[column] for column in ("value", "mcse"))
    assert rate[0, "auto"] <= 0.075 + 2 * error[0, "auto"]
    if name in QUICK:
        assert rate[0, "chi2"] > rate[0, "auto"] + 0.02
    if name in REGULAR:
        assert rate[1, "auto"] >= 0.85 * rate[1, "standard"] - 2 * error[1, "auto"]
