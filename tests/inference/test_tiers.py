"""A search gives the same answers whether NumPy drives it or it is compiled whole."""

import ast
import contextlib
import signal
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxel
from jaxel import models
from jaxel.runtime.compiling import Call, run_now
from jaxel.runtime.precision import float64_scope

rng = np.random.default_rng(5)
Z, SKEWED = rng.normal(size=(90, 3)), rng.exponential(size=90)
X = np.c_[np.ones(90), Z.sum(1) + SKEWED]
Y = X @ [1, 0.5] + SKEWED - 1
DATA = {"y": Y, "x": X[:, 1], "a": Z[:, 0], "b": Z[:, 1], "c": Z[:, 2]}

CASES = {
    "clustered": lambda: jaxel.fit(models.regression(Y, X, cluster=np.arange(90) // 3)),
    "overidentified": lambda: jaxel.fit(models.iv("y ~ [x ~ a + b + c]", DATA), "et"),
    "bounded": lambda: jaxel.fit(models.regression(Y, X, bounds=[(0, 0.9), (0, 9)], counts=1 + (Y > 2))),
    "gmm": lambda: jaxel.fit(models.iv("y ~ [x ~ a + b + c]", DATA), "gmm"),
    "steps": lambda: jaxel.fit(models.quantile_regression(Y, X, 0.5)),
}


@pytest.mark.parametrize("case", CASES)
def test_both_ways_agree(case):
    answers = []
    for policy in "never", "always":
        with jaxel.compilation(policy):
            fit = CASES[case]()
            answers.append(np.c_[fit.params, fit.std_errors, fit.confint(), fit.p_values()])
    np.testing.assert_allclose(*answers, rtol=1e-6, atol=1e-8)


def test_a_first_summary_compiles_only_the_moments_and_a_loop_compiles_the_search(compilations):
    def ask(shift):
        x = np.c_[np.ones(1100), np.random.default_rng(0).normal(size=(1100, 4))]
        return jaxel.fit(models.regression(shift + np.sin(np.arange(1100)), x), calibration="chi2")

    with compilations() as first:
        ask(0).summary()
    with compilations() as second:
        ask(1).summary()
    with compilations() as loop:
        estimates = [ask(shift).params[0] for shift in range(20)]
    assert (len(first), len(second), len(loop)) == (2, 0, 1)
    np.testing.assert_allclose(np.diff(estimates), 1, atol=1e-10)


def test_an_unknown_policy_is_refused():
    with pytest.raises(ValueError, match=r"unknown policy 'alway'.*'always'"), jaxel.compilation("alway"):
        pass


def test_ctrl_c_is_heard_while_a_call_compiles():
    released = threading.Event()

    def core():
        with contextlib.suppress(KeyboardInterrupt):  # As deaf as XLA.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            released.wait(10)
        return jnp.zeros(())

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt), float64_scope():
            run_now(Call(core, (), jax.tree.structure(())), [])
    finally:
        released.set()
        signal.signal(signal.SIGINT, before)


def test_code_that_may_run_in_numpy_changes_no_array_in_place():
    root = Path(jaxel.__file__).parent
    for path in [*root.glob("search/*.py"), *root.glob("inference/*.py"), *root.glob("numerics/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        if any(isinstance(node, ast.Name) and node.id == "xp" for node in nodes):
            assert not [node.lineno for node in nodes if isinstance(node, ast.AugAssign)], path
