"""Whatever defines `root` is obeyed by `fit`, `sample` and studies alike."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxel
from jaxel.dual.root import Root
from tests.oracles import root_log_ratio

X = np.random.default_rng(0).exponential(2, size=40)


def deviation(theta, x):
    return x - theta


class Penalised(jaxel.Model):
    """Its peak is not where its equations balance."""

    def __init__(self, x, penalty):
        super().__init__(deviation, x, x.mean())
        self.penalty = penalty

    def root(self, flat, method, careful=True):
        root = super().root(flat, method, careful)
        return root._replace(log_ratio=root.log_ratio - self.penalty * flat[0] ** 2)


@jax.tree_util.register_pytree_node_class
class Halved(jaxel.Model):
    def root(self, flat, method, careful=True):
        root = super().root(flat, method, careful)
        return root._replace(log_ratio=root.log_ratio / 2)


class Normal(jaxel.models.Likelihood):
    """Of a mean, with variance 1. It has nothing in common with the likelihood of its equations."""

    def __init__(self, x):
        super().__init__(jaxel.models.mean(x))
        self.mean, self.size = x.mean(), len(x)

    def root(self, flat, method, careful=True):
        log_ratio = -self.size * (flat[0] - self.mean) ** 2 / 2
        return Root(log_ratio, jnp.zeros_like(flat), jnp.int32(1), jnp.int32(jaxel.Status.CONVERGED))


def test_estimates_tests_and_intervals_obey_an_overridden_root(compilations):
    def check(penalty):
        def statistic(theta):
            return -2 * (root_log_ratio(X[:, None] - theta) - penalty * theta**2)

        best = optimize.minimize_scalar(statistic, bounds=(1, 3), options={"xatol": 1e-10})
        fit = jaxel.fit(Penalised(X, penalty), calibration="chi2")
        np.testing.assert_allclose(fit.params, best.x, rtol=1e-5)
        np.testing.assert_allclose(fit.test(1.5).statistic, statistic(1.5) - best.fun, rtol=1e-6)
        ends = [statistic(end) - best.fun for end in fit.confint("theta")]
        np.testing.assert_allclose(ends, stats.chi2.ppf(0.95, 1), rtol=1e-6)

    with jaxel.compilation("never"):
        check(0.5)
        with compilations() as seen:
            check(0.25)
    assert not seen


def test_what_would_go_round_an_overridden_root_is_refused():
    model = Halved(deviation, X, 2.0)
    fit = jaxel.fit(model, calibration="chi2")
    np.testing.assert_allclose(fit.test(1.5).statistic, -root_log_ratio(X[:, None] - 1.5), rtol=1e-6)
    for question in lambda: fit.test(1.5, calibration="bootstrap"), lambda: jaxel.fit(model, "gmm"):
        with pytest.raises(ValueError, match="independent rows"):
            question()


def test_a_likelihood_without_rows():
    x = (X > 2) * 1.0  # Their mean alone would have support, and the binomial likelihood.
    error, model = 1 / np.sqrt(40), Normal(x)
    ends = stats.norm.interval(0.95, x.mean(), error)
    np.testing.assert_allclose(jaxel.fit(model, calibration="chi2").confint("mean"), ends, rtol=1e-6)
    posterior = jaxel.sample(Normal(X))
    np.testing.assert_allclose([posterior.mean[0], posterior.sd[0]], [X.mean(), error], atol=0.1 * error)


def test_a_subclass_is_a_pytree_with_its_own_attributes():
    model = Penalised(X, 0.5)
    right = root_log_ratio(X[:, None] - 2) - 2
    np.testing.assert_allclose(jax.jit(lambda model: model.log_ratio(2.0))(model), right, rtol=1e-4)
    assert jax.tree.structure(jax.tree.map(lambda _: 0, model)) == jax.tree.structure(model)
    censored = jaxel.npmle.censored_mean(X, np.ones(40))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(censored)).log_ratio(2.0), right + 2, rtol=1e-6)


def test_a_study_obeys_an_overridden_root(write_config, tmp_path):
    config = write_config(
        """
        replications = 4000
        data = { function = "doubled:simulate", n = 200 }
        truth = 0
        analysis = [{ name = "EL", model = "doubled:build", measures = ["coverage"] }]
        """,
        doubled_py="""
        import jax, jaxel

        class Doubled(jaxel.Model):
            def root(self, flat, method, careful=True):
                root = super().root(flat, method, careful)
                return root._replace(log_ratio=2 * root.log_ratio)

        def simulate(key, n):
            return jax.random.normal(key, (n,))

        def build(x):
            return Doubled(lambda theta, x: x - theta, x, 0.0)
        """,
    )
    summary, right = jaxel.run(config, tmp_path), stats.chi2.cdf(stats.chi2.ppf(0.95, 1) / 2, 1)
    np.testing.assert_array_less(abs(summary["value"] - right), 3.5 * summary["mcse"])
