import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxel
from jaxel import Status
from tests.oracles import T3

LOG_RATIO = np.log(8 / 9)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"g": [1, np.inf, -1]}, "non-finite.*row 1"),
        ({"g": []}, "no rows"),
        ({"g": np.zeros((3, 0))}, "no columns"),
        ({"g": 1.0}, "scalar"),
        ({"g": [[1, 2], [3]]}, "rectangular"),
        ({"g": ["a", "b"]}, "numbers"),
        ({"g": [1j, -1]}, "complex"),
        ({"g": np.ma.masked_greater(T3, 1)}, "masked"),
        ({"g": T3, "counts": [1, -1, 1]}, "non-negative.*row 1"),
        ({"g": T3, "counts": [1, 1, np.nan]}, "finite.*row 2"),
        ({"g": T3, "counts": [0, 0, 0]}, "all zero"),
        ({"g": T3, "counts": [1, 1]}, "each of the 3 rows"),
        ({"g": np.ones((2, 3, 1)), "counts": np.ones((4, 3))}, "batch axes"),
        ({"g": T3, "method": "elt"}, "unknown method 'elt'"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        jaxel.solve(**arguments)


@pytest.mark.parametrize("method", ["el", "etel"])
def test_traced_faults_become_statuses(method):
    g = jnp.array([T3, T3, T3, [np.nan, 1, -1], [np.inf, 1, -1], [np.nan, 1, -1]])[..., None]
    counts = jnp.array([[1, 1, 1], [3, -0.1, 3], [0, 0, 0], [1, 1, 1], [1, 1, 1], [0, 1, 1]])
    s = jax.jit(jax.vmap(lambda g, counts: jaxel.solve(g, method, counts)))(g, counts)
    assert s.status.tolist() == [Status.CONVERGED] + [Status.BAD_COUNTS] * 2 + [Status.NON_FINITE] * 3
    assert np.isnan(s.log_ratio[1:]).all()


def test_an_eager_failure_is_an_error():
    # The second multiplier rests on two rows whose tilted weights underflow.
    g = [[-1e-3, 0], [1, 0], [1e4, 1], [1e4, -2]]
    with pytest.raises(jaxel.NumericalError, match="too close to the edge"):
        jaxel.solve(g, "etel")


@pytest.mark.parametrize(
    "g", [T3, T3.tolist(), T3.astype(int), np.float32(T3), pd.Series(T3), pd.DataFrame(T3)]
)
def test_host_input_is_float64_and_comes_back_as_numpy(g):
    s = jaxel.solve(g)
    assert type(s.statistic) is np.float64
    assert type(s.probabilities) is type(s.multiplier) is np.ndarray
    np.testing.assert_allclose(s.log_ratio, LOG_RATIO, rtol=1e-13)
    assert not jax.config.jax_enable_x64


def test_float64_inside_a_float32_trace_and_in_other_threads():
    g, found = T3 * 1e-60, []

    @jax.jit
    def traced(x):
        found.append(jaxel.solve(g).probabilities[0])
        return x + g

    traced(1.0)
    thread = threading.Thread(target=lambda: found.append(jaxel.solve(g).probabilities[0]))
    thread.start()
    thread.join()
    np.testing.assert_allclose(found, [4 / 9] * 2, rtol=1e-10)


def test_jax_input_keeps_its_dtype_whatever_the_flag():
    with jax.enable_x64(True):
        wide = jnp.asarray(T3)
        assert jax.jit(jaxel.solve)(jnp.float32(T3)).log_ratio.dtype == jnp.float32
    statistic = jaxel.solve(wide).statistic
    assert isinstance(statistic, jax.Array)
    np.testing.assert_allclose(np.asarray(statistic), -2 * LOG_RATIO, rtol=1e-13)


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.bfloat16])
def test_narrow_jax_input_is_widened_to_float32(dtype):
    np.testing.assert_allclose(jaxel.solve(jnp.asarray(T3, dtype)).log_ratio, LOG_RATIO, rtol=1e-5)


def test_a_users_strict_promotion_settings():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        slope = jax.jit(jax.grad(lambda theta: jaxel.solve(jnp.float32(T3) - theta, "etel").log_ratio))(0.0)
        np.testing.assert_allclose(jaxel.solve(T3).log_ratio, LOG_RATIO)
    np.testing.assert_allclose(slope, 0.764567, rtol=1e-4)


def test_probabilities_are_never_read_from_a_changed_array():
    g = T3.copy()
    s = jaxel.solve(g)
    g += 0.001
    with pytest.raises(ValueError, match="changed in place"):
        _ = s.probabilities


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.strip()


def test_solving_loads_no_heavy_library():
    heavy = {"pandas", "scipy.stats", "formulaic", "numpyro", "blackjax", "matplotlib"}
    assert (
        run_python(f"import sys, jaxel; jaxel.solve([-1, 2]); print({heavy} & set(sys.modules))") == "set()"
    )


def test_a_batch_sharded_over_devices():
    code = """
import jax, numpy as np, jaxel
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_platforms", "cpu")
mesh, split = jax.sharding.Mesh(jax.devices(), "batch"), jax.P("batch")
g = jax.device_put(np.tile([[-1.0], [0], [2]], (4, 1, 1)), jax.NamedSharding(mesh, split))
log_ratio = lambda g: jaxel.solve(g).log_ratio
mapped = jax.shard_map(log_ratio, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
print(*jax.jit(mapped)(g), *jaxel.solve(g).log_ratio)
"""
    np.testing.assert_allclose(np.array(run_python(code).split(), float), [LOG_RATIO] * 8, rtol=1e-5)
