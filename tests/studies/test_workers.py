"""Real processes: kills, a scheduler on loopback, and simulated devices."""

import contextlib
import os
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import distributed
import pandas as pd
import pytest
from distributed import LocalCluster

import jaxel
from jaxel.studies.running import workers
from tests.studies.pieces import FIRST, NUMPY_DATA, OWN, assert_within_error, config, logged

ROOT = str(Path(jaxel.__file__).parents[1])


def callers(log):
    return log.read_text().split() if log.exists() else []


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": ROOT} | environment) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_killed_run_resumes_to_the_same_summary(run, write_config, folder, tmp_path):
    text = config(logged(log := tmp_path / "log", 0.002), data=NUMPY_DATA, replications=600)
    code = (
        "import sys, jaxel, jaxel.studies.storage.shards as shards; shards._MOST_ROWS = 50; "
        "jaxel.run(*sys.argv[1:], workers=1)"
    )
    with python(code, write_config(text, own_py=OWN), folder.parent):
        wait_until(lambda: len(list(folder.glob("*.parquet"))) >= 2)
    stored = jaxel.load(folder).summary["replications"][0]
    log.unlink()
    resumed = run(text)
    assert 100 <= stored < 600
    assert len(callers(log)) == 600 - stored + 1  # With one to check the config.
    pd.testing.assert_frame_equal(resumed, run(text, out=tmp_path / "unbroken"), check_exact=True)


def test_a_scheduler_with_two_workers_one_of_them_killed(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ROOT)
    text = config(logged(log := tmp_path / "log", 0.004), FIRST, replications=500, grid="data.shift = [0, 1]")
    cluster = LocalCluster(host="127.0.0.1", n_workers=0, dashboard_address="127.0.0.1:0", silence_logs=60)
    code = "import sys; from distributed.cli.dask_worker import main; main(sys.argv[1:])"
    options = "--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1"
    arguments = code, cluster.scheduler_address, *options
    with cluster, python(*arguments) as victim, python(*arguments) as survivor:

        def kill_in_mid_run():
            wait_until(lambda: callers(log).count(str(victim.pid)) > 12)
            victim.kill()

        wait_until(lambda: len(cluster.scheduler.workers) == 2)
        (killer := threading.Thread(target=kill_in_mid_run)).start()
        summary = run(text, own_py=OWN, scheduler=cluster.scheduler_address)
        killer.join()
        assert (victim.wait() != 0, survivor.poll()) == (True, None)
    assert callers(log).count(str(os.getpid())) == 2  # Checking each cell.
    pd.testing.assert_frame_equal(
        summary, run(text.replace("0.004", "0"), out=tmp_path / "here"), check_exact=True
    )


def test_a_lost_scheduler_gives_a_plain_error(monkeypatch):
    def run_order(order, span):
        return types.SimpleNamespace(first=span.start, end=span.stop), 1.0

    monkeypatch.setattr(workers, "run_order", run_order)
    monkeypatch.setattr(workers.Order, "of", lambda cell, run: None)
    task = workers.Task(type("Cell", (), {"chunk": 1})(), range(20))
    places = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, silence_logs=60, **places
    ) as cluster:
        client = distributed.Client(cluster, set_as_default=False)
        monkeypatch.setattr(distributed, "Client", lambda *address, **options: client)
        next(outcomes := workers.on_cluster([task], cluster.scheduler_address))
        client.close()  # As Dask does when it cannot reconnect.
        with pytest.raises(OSError, match=r"lost the scheduler .* resumes"):
            list(outcomes)


def test_slow_python_moves_to_processes(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ROOT)
    text = config(logged(log := tmp_path / "log"), data=NUMPY_DATA)
    expected = run(text, own_py=OWN, out=tmp_path / "here")
    monkeypatch.setattr(workers, "_TIMED_FOR", 0)
    monkeypatch.setattr(workers, "_WORTH_PROCESSES", 0)
    pd.testing.assert_frame_equal(run(text, workers=2), expected, check_exact=True)
    assert len(set(callers(log))) > 1


def test_every_device_gets_work(run, write_config, folder, tmp_path):
    code = """
import sys, jaxel
from jaxel.studies.running import program
from jaxel.studies import run
run.as_report = lambda results: ""
used, compile_for = set(), program.BatchProgram.executable
def executable(self, *arguments):
    found = compile_for(self, *arguments)
    used.update(found[0].output_shardings[0].device_set)
    return found
program.BatchProgram.executable = executable
jaxel.run(*sys.argv[1:])
assert len(used) == 3, used
"""
    text = config(FIRST, replications=5000)
    with python(
        code, write_config(text, own_py=OWN), folder.parent, JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu"
    ) as process:
        assert process.wait() == 0
    pd.testing.assert_frame_equal(jaxel.load(folder).summary, run(text, out=tmp_path / "one"), rtol=1e-12)


def test_a_batch_shrinks_to_fit_memory(run, tmp_path, monkeypatch):
    from jaxel.studies.running import program

    text = config('function = "own:by_qr"\nmeasures = ["mean"]', replications=200_000, n=16)
    # Batched linear algebra, which can deadlock if every thread calls it at once.
    assert_within_error(expected := run(text, own_py=OWN), 4)
    sizes, compile_one = [], program.BatchProgram._compile
    monkeypatch.setattr(program, "_WORKING_BYTES", 100_000)
    monkeypatch.setattr(program, "_SHARE_OF_A_DEVICE", 0)
    monkeypatch.setattr(
        program.BatchProgram, "_compile", lambda *call: sizes.append(compile_one(*call)) or sizes[-1]
    )
    pd.testing.assert_frame_equal(run(text, out=tmp_path / "small"), expected, rtol=1e-12)
    assert sizes[0][0].memory_analysis().temp_size_in_bytes <= 100_000


@pytest.mark.parametrize("options", [{"shard": "4/3"}, {"shard": "one"}, {"workers": 0}, {"chunk": -1}])
def test_bad_options_are_named(options, run):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        run(config(FIRST), own_py=OWN, **options)
