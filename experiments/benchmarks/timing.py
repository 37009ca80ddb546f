"""Clocks, and the check that comes before any time is printed."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxel


class Timing(NamedTuple):
    """`answer` is None for a route that solves other data than ours."""

    route: str
    seconds: float
    answer: Any
    compiling: float = 0.0


class Row(NamedTuple):
    workload: str
    ours: Timing
    peers: list[Timing]


def measure(route: str, job: Callable[[], Any], units: float = 1) -> Timing:
    """Seconds per unit in the best of five passes, and how much longer the first call took.

    Searches are compiled whole at that call. `wait.py` times the default, which puts that off.
    """

    def timed(calls: int) -> tuple[float, Any]:
        start = time.perf_counter()
        with jaxel.compilation("always"):
            for _ in range(calls):
                answer = jax.block_until_ready(job())
        return (time.perf_counter() - start) / calls, answer

    first, answer = timed(1)
    second, _ = timed(1)
    best = min(second, *(timed(math.ceil(0.15 / second))[0] for _ in range(4)))
    return Timing(route, best / units, answer, max(first - best, 0))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def megabytes(usage: Any) -> float:
    """The peak, from `getrusage`."""
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def spawn(command: list[Any], environment: dict[str, str] | None = None) -> Cost:
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes(usage))


def checked(workload: str, ours: Timing, peers: list[Timing], rtol: float) -> Row:
    """Peers may have answered only the first few of our problems."""
    comparable = [peer for peer in peers if peer.answer is not None]
    assert comparable, f"{workload}: no peer gave an answer to check"
    for peer in comparable:
        theirs = np.ravel(peer.answer)
        message = f"{workload}: {ours.route} against {peer.route}"
        np.testing.assert_allclose(np.ravel(ours.answer)[: len(theirs)], theirs, rtol, err_msg=message)
    return Row(workload, ours, peers)
