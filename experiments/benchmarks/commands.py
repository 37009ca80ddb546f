"""The command line and studies, on the features that they reach, at the sizes of surface.py.

Usage: python experiments/benchmarks/commands.py

A command is set beside T, the time to import JAX, pandas and formulaic. A study is timed per replication,
with its data, files and report, and is set beside statsmodels' test of one mean on as many rows.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from run import duration
from startup import IMPORTS
from statsmodels.emplike.descriptive import DescStat
from studies import write_config
from surface import SIZES, draw
from timing import measure, spawn

from jaxel.studies.run import plan
from jaxel.studies.running.workers import local_devices

COMMANDS = ["fit|x", "fit|z ~ x|--family=poisson", "sample|y ~ x + z", "weighted|x|--family=cauchy|--scale=1"]
SKEWED, LINE = 'distribution = "LogNormal"', 'design = "heteroscedastic"'
STUDIES = {  # The data, the analysis, and the rows of all the replications together.
    "mean, coverage": (SKEWED, 'model = "mean", measures = ["coverage"]', 10**8),
    "mean, interval": (SKEWED, 'model = "mean", measures = ["length"]', 10**7),
    "regression, intervals": (LINE, 'formula = "y ~ x", measures = ["length"]', 10**6),
    "censored mean, test": ('design = "censored"', 'model = "censored_mean", measures = ["size"]', 10**6),
    "posterior, quadrature": (SKEWED, 'model = "mean", sampler = "quadrature", measures = ["mean"]', 10**5),
    "weighted, Cauchy": (
        'distribution = "Cauchy"',
        'family = "cauchy", scale = 1.0, measures = ["sd"]',
        10**6,
    ),
}


def time_commands(folder: Path) -> None:
    print("| command | n | empty cache | afterwards | peak memory |\n" + "| --- " * 5 + "|")
    environment = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "pyc")}
    for verb, *arguments in (command.split("|") for command in COMMANDS):
        for n in SIZES:
            data = draw(np.random.default_rng(2027), n)
            pd.DataFrame({name: data[name] for name in "xyz"}).to_csv(folder / "data.csv", index=False)
            command = [sys.executable, "-m", "jaxel", verb, str(folder / "data.csv"), *arguments]
            if n == SIZES[0]:  # Writes the bytecode.
                spawn(command, os.environ | environment | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)})
            fresh = os.environ | environment | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)}
            cold, imports, warm = (spawn(one, fresh) for one in (command, IMPORTS, command))
            ratios = " | ".join(f"{one.seconds / imports.seconds:.1f} T" for one in (cold, warm))
            print(f"| {verb} {' '.join(arguments)} | {n} | {ratios} | {cold.megabytes:.0f} MB |", flush=True)


def time_studies(folder: Path) -> None:
    print("\n| study | n | a replication | ratio | compiling |\n" + "| --- " * 5 + "|")
    for name, (data, analysis, rows) in STUDIES.items():
        for n in SIZES:
            config = write_config(folder, f"{{ {data}, n = {n} }}", analysis, rows // n)
            began = time.perf_counter()
            (study,) = plan([config], Path(tempfile.mkdtemp(dir=folder)))
            with study.active():
                study.cells[0].program.executable(local_devices()[0])
            compiled = time.perf_counter()
            study.run()
            each = (time.perf_counter() - compiled) / (rows // n)
            x = np.random.default_rng(2027).gamma(4, size=n)
            ratio = measure("baseline", lambda x=x: DescStat(x).test_mean(4)).seconds / each
            print(
                f"| {name} | {n} | {duration(each)} | {ratio:.3g}× | {compiled - began:.1f} s |", flush=True
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)  # From statsmodels.
    with tempfile.TemporaryDirectory() as scratch:
        time_commands(Path(scratch))  # First, because a child's peak memory starts at its parent's size.
        time_studies(Path(scratch))
