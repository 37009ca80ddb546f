"""What a study costs beyond its compiled kernel, in time and memory.

Run it on a quiet machine: python experiments/benchmarks/studies.py
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import spawn

from jaxel.runtime.cores import in_threads
from jaxel.studies.run import plan
from jaxel.studies.running.workers import local_devices

REPEATS = 3
STUDIES = {
    "EL coverage, n = 20": (
        '{ distribution = "LogNormal", n = 20 }',
        'model = "mean", measures = ["coverage"]',
    ),
    "weighted estimate, n = 50": (
        '{ distribution = "Exponential", n = 50 }',
        'family = "exponential", measures = ["bias", "mse", "median"]',
    ),
}


def write_config(folder: Path, data: str, analysis: str, replications: int) -> Path:
    text = f'replications = {replications}\ndata = {data}\nanalysis = [{{ name = "a", {analysis} }}]'
    (path := folder / "study.toml").write_text(text)
    return path


def seconds(config: Path) -> tuple[float, float]:
    """Of the kernel called in a bare loop on every core, and of the run with its files and report."""
    with tempfile.TemporaryDirectory() as out:
        (study,) = plan([config], Path(out))
        (cell,) = study.cells
        with study.active():
            kernel, batch = cell.program.executable(local_devices()[0])

        def call(first: int) -> np.ndarray:
            return np.asarray(kernel(np.int64(0), {}, np.arange(first, first + batch), None)[0])

        next(in_threads(call, [0]))
        began = time.perf_counter()
        for _ in in_threads(call, range(0, cell.replications, batch)):
            pass
        between = time.perf_counter()
        study.run()
        return between - began, time.perf_counter() - between


def peak_megabytes(config: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        return spawn(
            [sys.executable, "-c", "import sys, jaxel; jaxel.run(*sys.argv[1:])", config, out]
        ).megabytes


if __name__ == "__main__":
    print("| study | replications | kernel | whole run | ratio | peak memory |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        sizes = [(name, count) for name in STUDIES for count in (10**6, 10**7)]
        # First, because a child's peak starts at its parent's size.
        peaks = [peak_megabytes(write_config(Path(scratch), *STUDIES[name], count)) for name, count in sizes]
        for (name, count), peak in zip(sizes, peaks, strict=True):
            bare, whole = np.median(
                [seconds(write_config(Path(scratch), *STUDIES[name], count)) for _ in range(REPEATS)], 0
            )
            print(
                f"| {name} | {count:,} | {bare:.2f} s | {whole:.2f} s | {whole / bare:.2f} | {peak:.0f} MB |"
            )
