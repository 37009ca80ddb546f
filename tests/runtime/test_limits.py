import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxel
from jaxel import models
from jaxel.runtime import precision

ROWS = 20_000
FRAME = pd.DataFrame({"y": np.arange(ROWS) % 7.0, "id": np.arange(ROWS), "a": np.arange(ROWS) % 101})
FRAME = FRAME.assign(name="person " + FRAME["id"].astype(str), b=FRAME["id"] % 103)
X = np.arange(10.0)
TALL = np.broadcast_to(1.0, (10**11, 5))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: jaxel.solve(np.ones((5, 20_000))), "moments: 20,000 is over the limit of 1,000"),
        (lambda: models.mean(np.ones((5, 1001))), "parameters: 1,001"),
        (lambda: jaxel.fit(jaxel.Model(lambda t, x: jnp.full(5000, x - t), X, 0.0)), "moments: 5,000"),
        (lambda: models.regression(X, np.ones((10, 2000))), "columns of x: 2,000"),
        (lambda: models.regression("y ~ a + name", FRAME), "20,001.*'name'.*cluster"),
        (lambda: models.regression("y ~ C(id)", FRAME), r"'C\(id\)'"),
        (lambda: models.regression("y ~ C(a) * C(b)", FRAME), r"'C\(a\):C\(b\)'"),
        (lambda: jaxel.solve(TALL), "at least 12,000.0 GB of memory"),
        (lambda: jaxel.sample(models.mean(np.arange(1e6)), chains=10**6, draws=10), "chains would need"),
        (lambda: jaxel.npmle.log_concave(X).sample(0, 10**13), "draws would need"),
        (lambda: jaxel.product_grid(*[np.arange(10_000.0)] * 3), "GB of memory"),
        (
            lambda: jaxel.log_likelihood_matrix(np.arange(2e6), jaxel.families.Cauchy(scale=1.0)),
            "GB of memory",
        ),
    ],
)
def test_a_problem_past_a_limit_is_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_chains_that_only_arrange_weighted_draws_need_no_memory_for_rows(monkeypatch):
    def reached(*arguments, **settings):
        raise LookupError

    monkeypatch.setattr(importlib.import_module("jaxel.bayes.sample"), "run_sampler", reached)
    with pytest.raises(LookupError):
        jaxel.sample(models.mean(np.arange(1e6)), sampler="amis", chains=10**6, draws=10)


def test_running_out_of_memory_is_an_error_and_not_an_abort():
    def enormous(x):
        return jax.lax.fori_loop(0, 2, lambda _, y: y + 1, jnp.broadcast_to(x, (10**13, 10)))

    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        precision.call(jax.jit(enormous), X)


def test_a_factor_made_by_a_comparison_has_only_its_own_levels():
    assert len(models.regression("y ~ C(id > 5000)", FRAME).names) == 2


def test_a_study_whose_data_cannot_fit_is_refused(write_config, tmp_path):
    config = write_config("""
        replications = 10
        data = { distribution = "Normal", n = 100_000_000, columns = 100_000 }
        analysis = [{ name = "shrunk", model = "james_stein", measures = ["mse"] }]
    """)
    with pytest.raises(ValueError, match="one data set would need"):
        jaxel.run(config, tmp_path / "out")
