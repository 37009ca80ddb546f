"""The models have the shapes of the manual's examples, so that they share compiled code."""

import functools

import numpyro.distributions as dist
import pytest
from matplotlib import pyplot

import jaxel
from tests.textbook import chi2_fit


@pytest.fixture(autouse=True)
def _figures_off_screen():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def drawn():
    """Finds the one artist on some axes that has a label."""

    def find(ax, label):
        (artist,) = (child for child in ax.get_children() if child.get_label() == label)
        return artist

    return find


@pytest.fixture
def engel():
    return jaxel.datasets.engel()


@pytest.fixture
def households(engel):
    return engel.iloc[::8]


@pytest.fixture
def line(engel):
    return chi2_fit(jaxel.models.regression("foodexp ~ income", engel))


@pytest.fixture
def means(households):
    return chi2_fit(jaxel.models.mean(households))


@pytest.fixture
def arms():
    return dict(list(jaxel.datasets.leukaemia().groupby("treatment")))


@functools.cache
def _posterior():
    model = jaxel.models.quantile_regression("foodexp ~ income", jaxel.datasets.engel(), [0.1, 0.9])
    return jaxel.sample(model, {"Intercept": dist.Normal(0, 200), "income": dist.Beta(4, 4)})


@pytest.fixture
def posterior():
    """Not of session scope, which would compile it before the optimisations are turned off."""
    return _posterior()
