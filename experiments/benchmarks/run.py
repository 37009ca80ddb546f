"""Checks jaxel's answers against its peers', then prints both times and their ratio as a Markdown table.

Usage: python experiments/benchmarks/run.py [PREFIX ...]      such as: solve coverage
"""

import platform
import shutil
import sys

import jax
import numpy as np
from workloads import WORKLOADS

from jaxel.runtime.cores import default_platform, num_workers


def duration(seconds: float) -> str:
    units = [("s", 1), ("ms", 1e-3), ("µs", 1e-6)]
    name, size = next((unit for unit in units if seconds >= unit[1]), ("ns", 1e-9))
    return f"{float(f'{seconds / size:.3g}'):g} {name}"


def main(prefixes: list[str]) -> None:
    names = [name for name in WORKLOADS if name.startswith(tuple(prefixes) or "")]
    if not names:
        sys.exit(f"no workload starts with {' or '.join(prefixes)}; there are: {', '.join(WORKLOADS)}")
    jax.config.update("jax_enable_x64", True)
    device = f"{num_workers()} cores" if default_platform() == "cpu" else jax.devices()[0].device_kind
    without_r = "" if shutil.which("Rscript") else " Rscript was not found, so the R packages are left out."
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {device}, float64.{without_r}\n")
    print("| workload | through | jaxel | fastest peer | its time | ratio | compiling | other peers |")
    print("| --- " * 8 + "|")
    for name in names:
        for workload, ours, peers in WORKLOADS[name](np.random.default_rng(2027)):
            fastest, *others = sorted(peers, key=lambda peer: peer.seconds)
            cells = [workload, ours.route, duration(ours.seconds), fastest.route, duration(fastest.seconds)]
            cells += [f"{fastest.seconds / ours.seconds:.2f}×", f"{ours.compiling:.1f} s"]
            cells += ["; ".join(f"{peer.route} {duration(peer.seconds)}" for peer in others)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
