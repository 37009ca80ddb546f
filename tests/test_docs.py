"""Each Python example in the manual runs, and prints the text shown below it."""

import re
from pathlib import Path

import numpy as np
import pytest

from jaxel.studies.run import plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = r"-?\d+\.?\d*(?:e[-+]?\d+)?"


def examples(language):
    pattern = rf"```{language}\n(.*?)```(?:\s*```text\n(.*?)```)?"
    found = [
        (page, match) for page in PAGES for match in re.findall(pattern, page.read_text("utf-8"), re.DOTALL)
    ]
    return [pytest.param(*match, id=page.stem) for page, match in found]


@pytest.mark.parametrize(("code", "shown"), examples("python"))
def test_python_examples(code, shown, capsys):
    exec(code, {})
    printed = capsys.readouterr().out
    assert re.sub(NUMBER, "#", printed).split() == re.sub(NUMBER, "#", shown).split()
    found, expected = (np.array(re.findall(NUMBER, text), float) for text in (printed, shown))
    if "sample(" in code:  # A chain's path, and its rare divergences, depend on the machine's rounding.
        np.testing.assert_array_less(abs(found - expected), np.where(expected == 0, 5, 0.2 * abs(expected)))
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(("config", "shown"), examples("toml"))
def test_config_examples_are_valid(config, shown, write_config, tmp_path):
    assert plan([write_config(config)], tmp_path / "out")[0].cells
