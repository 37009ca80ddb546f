import subprocess
import sys

POOLS = """
import multiprocessing
import jaxel

def log_ratio(shift):
    return float(jaxel.solve([[-1.0], [shift]]).log_ratio)

def in_a_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(log_ratio, [1.0]).get(timeout=120)

jaxel.solve  # Importing alone starts no threads.
print(in_a_fork() == log_ratio(1.0))
in_a_fork()
"""


def test_a_fork_works_before_any_computing_and_is_refused_after_it():
    done = subprocess.run([sys.executable, "-c", POOLS], capture_output=True, text=True)
    assert done.stdout == "True\n"
    assert 'get_context("spawn")' in done.stderr.splitlines()[-1]
