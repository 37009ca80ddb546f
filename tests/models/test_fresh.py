"""A user's function is read each time that it is given, and what is built from it keeps that reading."""

import pickle
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpyro import distributions

import jaxel
from jaxel.runtime.execute import run_one
from jaxel.runtime.fingerprints import fingerprint
from jaxel.runtime.functions import Function
from tests.oracles import root_log_ratio

X = np.random.default_rng(0).exponential(2, size=40)
THETA = 0.9

cut = 1.0
cuts = np.ones(2)
constants = types.ModuleType("constants")
settings = types.SimpleNamespace(cut=1.0)


@pytest.fixture
def set_cut(monkeypatch):
    def change(value):
        monkeypatch.setitem(globals(), "cut", value)
        cuts[:] = settings.cut = constants.cut = Capped.cut = CAPPED.own = value

    yield change
    change(1.0)


def capped(theta, x):
    return jnp.minimum(x, cut) - theta


class Capped:
    cut = own = 1.0

    def __call__(self, theta, x):
        return jnp.minimum(x, self.cut) - theta

    def method(self, theta, x):
        return jnp.minimum(x, self.own) - theta


class CappedModule(eqx.Module):
    cuts: np.ndarray

    def __call__(self, theta, x):
        return jnp.minimum(x, self.cuts[0]) - theta


CAPPED = Capped()
SHARING = {
    "global": lambda: capped,
    "helper": lambda: lambda theta, x: capped(theta, x),
    "array changed in place": lambda: lambda theta, x: jnp.minimum(x, cuts).mean() - theta,
    "attribute": lambda: lambda theta, x: jnp.minimum(x, settings.cut) - theta,
    "attribute of a module": lambda: lambda theta, x: jnp.minimum(x, constants.cut) - theta,
    "class attribute": lambda: CAPPED,
    "method": lambda: CAPPED.method,
    "module": lambda: CappedModule(cuts),
    "custom derivative of JAX": lambda: lambda theta, x: x - jax.nn.relu(x - cut) - theta,
    "nested jit": lambda: lambda theta, x: jax.jit(lambda a, b: jnp.minimum(a, b))(x, cut) - theta,
}
COMPILING = {
    "branch": lambda: lambda theta, x: jax.lax.cond(x > cut, lambda: cut + 0 * x, lambda: x) - theta,
    "inside jit": lambda: lambda theta, x: jax.jit(lambda a: jnp.minimum(a, cut))(x) - theta,
}


def expected(cut):
    return root_log_ratio(np.minimum(X, cut)[:, None] - THETA)


@pytest.mark.parametrize("kind", [*SHARING, *COMPILING])
def test_each_model_keeps_the_value_that_it_read(kind, set_cut):
    models = {}
    for value in 1.0, 2.0, 3.0:
        set_cut(value)
        models[value] = jaxel.Model((SHARING | COMPILING)[kind](), X, 0.0)
    set_cut(9.0)
    for value, model in models.items():
        np.testing.assert_allclose(model.log_ratio(THETA), expected(value), rtol=1e-9)
    assert (len({jax.tree.structure(model) for model in models.values()}) == 1) == (kind in SHARING)


def test_a_loop_over_whole_numbers_in_new_lambdas_compiles_nothing(compilations):
    def estimate(cut):
        return jaxel.fit(
            jaxel.Model(lambda theta, x: jnp.clip(x, 0, cut) - theta, X, 1.0, smooth=True)
        ).params

    estimate(1)
    with compilations() as seen:
        found = [estimate(2), estimate(3)]
        jaxel.fit(jaxel.Model(lambda mean, y: jnp.clip(y, 0, 4) - mean, X, 1.0, smooth=True))
    assert not seen
    np.testing.assert_allclose(np.ravel(found), [X.clip(0, 2).mean(), X.clip(0, 3).mean()])


def test_one_model_in_both_precisions(set_cut):
    def moments(theta, x):
        return capped(theta, x), jnp.finfo(theta.dtype).bits + 0 * x

    set_cut(1.1)
    model = jaxel.Model(moments, X, 0.0)
    set_cut(9.0)
    narrow = jax.jit(lambda model: model.rows(jnp.zeros(1)).g)(model)
    with jax.enable_x64(True):
        wide, mixed = (np.asarray(model.rows(jnp.zeros(1, kind)).g) for kind in (jnp.float64, jnp.float32))
    np.testing.assert_array_equal(wide, np.c_[np.minimum(X, 1.1), np.full(40, 64)])
    for g in narrow, mixed:
        np.testing.assert_array_equal(g, np.c_[np.minimum(X, 1.1), np.full(40, 32)].astype(np.float32))


def test_a_function_that_needs_float64_is_refused_only_in_float32():
    def moments(theta, x):
        assert theta.dtype == np.float64, "too narrow"
        return jnp.minimum(x.astype(jnp.float64), 1.0) - theta

    model = jaxel.Model(moments, X, 0.0)
    np.testing.assert_allclose(model.log_ratio(THETA), expected(1), rtol=1e-9)
    with pytest.raises(AssertionError, match="too narrow"):
        jax.jit(model.log_ratio)(THETA)


def test_a_pickled_model_keeps_its_reading(set_cut, monkeypatch, compilations):
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(capped=capped))
    model = jaxel.Model(capped, X, 0.0)
    model.log_ratio(THETA)
    stored = pickle.dumps(model)
    set_cut(2.0)
    with compilations() as seen:
        np.testing.assert_allclose(pickle.loads(stored).log_ratio(THETA), expected(1), rtol=1e-9)
    assert not seen
    with jax.enable_x64(True):
        np.testing.assert_array_equal(pickle.loads(stored).moments(np.float64(0), np.float64(5)), 1)
    sys.modules[__name__].capped = lambda theta, x: x - theta
    with pytest.raises(ValueError, match="has since changed"):
        pickle.loads(stored).moments(np.float32(0), np.float32(5))


def test_a_module_pickles_as_a_function_and_as_a_parameter():
    network = eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))
    function = pickle.loads(pickle.dumps(Function.read(network, np.zeros(()))))
    np.testing.assert_allclose(function(jnp.float32(2)), network(jnp.float32(2)))
    of_network = pickle.loads(pickle.dumps(Function.read(eqx.nn.Linear.__call__, network, np.zeros(()))))
    np.testing.assert_allclose(of_network(network, jnp.float32(2)), network(jnp.float32(2)))


@jax.custom_jvp
def steeper(x):
    return x


steeper.defjvp(lambda primals, tangents: (primals[0], cut * tangents[0]))


@jax.custom_vjp
def steeper_backwards(x):
    return x


steeper_backwards.defvjp(lambda x: (x, None), lambda _, cotangent: (cut * cotangent,))


def apply(function, x):
    return function(x)


slope = jax.jit(jax.grad(lambda x, function: function(x)))


@pytest.mark.parametrize("function", [steeper, steeper_backwards], ids=["jvp", "vjp"])
def test_a_custom_derivative_is_read_too(function, set_cut, compilations):
    for value in 2.0, 3.0:
        set_cut(value)
        assert slope(1.0, Function.read(lambda x: function(x), np.zeros(()))) == value
    with compilations() as seen:
        slope(1.0, Function.read(lambda x: function(x), np.zeros(())))
    assert not seen


def test_a_backward_rule_that_has_changed_is_refused(set_cut):
    function = Function.read(steeper_backwards, np.zeros(()))
    set_cut(2.0)
    with pytest.raises(ValueError, match="has changed since"):
        slope(1.0, function)


def test_callbacks_are_told_apart():
    def calling(callback):
        result = jax.ShapeDtypeStruct((), np.float32)
        return Function.read(lambda x: jax.pure_callback(callback, result, x), np.zeros(()))

    assert [jax.jit(apply)(calling(lambda x, k=k: k * x), 1.0) for k in (2, 3)] == [2, 3]


@pytest.mark.parametrize(
    ("value", "use"),
    [
        (lambda k: jax.random.key(k), jax.random.uniform),
        (lambda k: np.array([k * 1j]), lambda z: jnp.imag(z)[0]),
        (lambda k: np.array([2**60 + k]), lambda n: (jnp.asarray(n)[0] % 4).astype(float)),
        (lambda k: k * 1e300, lambda size: jnp.log(size)),
        (lambda k: k / 2, lambda power: jnp.asarray(3.0) ** power),
    ],
    ids=["key", "complex", "long", "huge", "exponent"],
)
def test_values_that_cannot_be_arguments(value, use):
    def read(captured):
        return Function.read(lambda x: x + use(captured), np.zeros(()))

    for k in 1, 2:
        with jax.enable_x64(True):
            right = float(use(value(k)))
        np.testing.assert_allclose(run_one(apply, (read(value(k)), 0.0)), right)


def test_a_constant_has_no_tangent():
    function = Function.read(lambda x: x + jnp.sqrt(0.0), np.zeros(()))
    assert jax.jvp(apply, (function, 1.0), (jax.tree.map(np.zeros_like, function), 1.0))[1] == 1


def test_scores_added_moments_hypotheses_and_priors(set_cut):
    def log_density(theta, x):
        return -((jnp.minimum(x, cut) - theta) ** 2) / 2

    def prior(theta):
        return -cut * theta

    def multiple(theta):
        return cut * theta

    mean = jaxel.models.mean(X)
    fit = jaxel.fit(mean, calibration="chi2")
    for value in 1.0, 2.0:
        set_cut(value)
        score, more = (
            jaxel.models.score(log_density, X, 0.0),
            mean.with_moments(lambda _, x: capped(THETA, x)),
        )
        posterior, ends = jaxel.log_posterior(mean, prior), fit.confint(multiple)
        lifetime = jaxel.npmle.censored_mean(X, np.ones(40), lambda t: jnp.minimum(t, cut))
        set_cut(9.0)
        both = root_log_ratio(np.c_[X - 2, np.minimum(X, value) - THETA])
        np.testing.assert_allclose(score.log_ratio(THETA), expected(value), rtol=1e-9)
        np.testing.assert_allclose(more.log_ratio(2.0), both, rtol=1e-9)
        np.testing.assert_allclose(posterior(2.0), root_log_ratio(X[:, None] - 2) - 2 * value, rtol=1e-9)
        np.testing.assert_allclose(ends, value * fit.confint("mean"), rtol=1e-6)
        np.testing.assert_allclose(lifetime.init, np.minimum(X, value).mean())


def test_densities_distributions_and_fits_of_the_weighted_estimator(set_cut):
    def fit(rows):
        return cut * rows.mean()

    families = [
        jaxel.families.FromDensity(lambda x, theta: stats.norm.logpdf(x, theta, cut)),
        jaxel.families.FromDistribution(lambda theta: distributions.Normal(theta, cut)),
    ]
    for value in 1.0, 2.0:
        set_cut(value)
        right = -(((X[:, None] - THETA) / value) ** 2) / 2 - np.log(value * np.sqrt(2 * np.pi))
        for family in families:
            np.testing.assert_allclose(jaxel.log_likelihood_matrix(X, family, [THETA]), right)
            np.testing.assert_allclose(family.log_density(X, THETA), right[:, 0])
        wide = jaxel.families.Normal(100.0)
        found = jaxel.weighted_estimate(X, wide, "leave_one_out", fit=fit, corrected=False)
        np.testing.assert_allclose(found.candidates, value * (X.sum() - X) / 39)


def test_support_of_another_dtype_and_with_fewer_columns():
    data = {"k": np.array([1, 2, 2, 3]), "unread": np.ones(4)}
    model = jaxel.Model(lambda theta, row: row["k"] - theta, data, 2.0, support={"k": [0.5, 3.5]})
    with jax.enable_x64(True):
        np.testing.assert_array_equal(model.rows(jnp.zeros(1)).support, [[0.5], [3.5]])
    with pytest.raises(ValueError, match=r"support must hold rows like.*unread"):
        model.with_moments(lambda theta, row: row["unread"] - 1)


def test_only_what_is_provably_unchanged_skips_tracing(tmp_path):
    for function in capped, CAPPED, CAPPED.method, CappedModule(cuts):
        assert fingerprint(function) == fingerprint(function) is not None
    path = tmp_path / "cut.txt"
    name = str(path)
    for function in (
        lambda: np.loadtxt(name),
        lambda: np.random.default_rng(),
        lambda: input(),
        lambda: sys.argv,
    ):
        assert fingerprint(function) is None
    for value in 1, 2:
        path.write_text(str(value))
        assert Function.read(lambda x: x + np.loadtxt(name), np.zeros(()))(jnp.zeros(())) == value
