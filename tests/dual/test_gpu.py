"""The GPU code, checked without a GPU: lowered for CUDA, and run by Pallas's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxel
from jaxel import Status
from jaxel.dual import gpu, schedule
from tests.oracles import root_log_ratio

pytestmark = pytest.mark.usefixtures("x64")

HAS_KERNEL = jax.__version_info__ >= (0, 11)


def lowered_for_cuda(shape, method="el", dtype=jnp.float64):
    function = jax.jit(jax.vmap(jax.value_and_grad(lambda g: jaxel.solve(g, method).log_ratio)))
    return function.trace(jax.ShapeDtypeStruct(shape, dtype)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("shape", "method", "dtype"),
    [
        ((512, 128, 2), "el", jnp.float64),
        ((512, 1024, 5), "el", jnp.float64),
        ((9, 100, 1), "etel", jnp.float32),
    ],
)
def test_a_plain_vmap_lowers_to_the_kernel_where_jax_has_it(shape, method, dtype):
    assert ("mosaic_gpu" in lowered_for_cuda(shape, method, dtype)) == HAS_KERNEL


@pytest.mark.parametrize("shape", [(64, 8192, 10), (64, 8192, 2), (64, 20, 1)])
def test_problems_that_do_not_suit_registers_lower_to_plain_xla(shape):
    assert "mosaic_gpu" not in lowered_for_cuda(shape)


def check(solve, divergence, method, q):
    g = np.random.default_rng(0).exponential(size=(4, 100, q)) - 1
    g[3] += 2
    outcome = jax.jit(lambda g: solve(schedule.Batch(g, None), divergence))(g)
    assert outcome.status.tolist() == [Status.CONVERGED] * 3 + [Status.INFEASIBLE]
    log_ratio = divergence.log_ratio(tuple(outcome.totals[:3].T), 100)
    np.testing.assert_allclose(log_ratio, [root_log_ratio(one, method) for one in g[:3]], rtol=1e-8)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12")
@pytest.mark.parametrize(("divergence", "method"), [(jaxel.EL(), "el"), (jaxel.ETEL(), "etel")])
def test_the_kernel_gives_the_right_answers(divergence, method):
    from jax.experimental.pallas import mosaic_gpu

    check(lambda *problem: gpu.solve_fused(*problem, mosaic_gpu.InterpretGPUParams()), divergence, method, 2)


@pytest.mark.parametrize("q", [2, 10])
def test_the_accelerator_schedule_gives_the_right_answers(q):
    check(lambda *problem: schedule.solve_quickly(*problem, schedule.ACCELERATOR), jaxel.EL(), "el", q)
