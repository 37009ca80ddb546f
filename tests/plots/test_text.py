"""Tables for notebooks, and users' names, which stay text in those and in pictures."""

import dataclasses
import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import polars as pl
import pytest

import jaxel
from jaxel import npmle
from jaxel.runtime.text import html_table
from tests.textbook import chi2_fit

NAMES = "$x^$", "_<script>&"


def cells(result):
    html = result if isinstance(result, str) else result._repr_html_()
    return [["".join(cell.itertext()) for cell in row] for row in ElementTree.fromstring(html).iter("tr")]


def written(axes):
    """As SVG, literal text is kept whole, and malformed TeX is an error."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        np.ravel(axes)[0].figure.savefig(image := io.StringIO(), format="svg")
    return {element.text for element in ElementTree.fromstring(image.getvalue()).findall(".//{*}text")}


@pytest.fixture
def named_fit(households):
    return chi2_fit(jaxel.models.mean(pl.DataFrame(dict(zip(NAMES, households.to_numpy().T, strict=True)))))


@pytest.fixture
def named_posterior(posterior):
    return dataclasses.replace(posterior, names=(*NAMES, "c", "d"))


@pytest.mark.parametrize("kind", ["profile", "intervals", "region"])
def test_names_stay_text_in_a_fits_pictures(named_fit, kind):
    assert set(NAMES) <= written(named_fit.plot(kind=kind))


@pytest.mark.parametrize("kind", ["densities", "pairs", "traces"])
def test_names_stay_text_in_a_posteriors_pictures(named_posterior, kind):
    assert set(NAMES) <= written(named_posterior.plot(kind=kind, which=NAMES))


def test_labels_stay_text_in_a_legend(arms):
    ax = None
    for name, arm in zip(NAMES, arms.values(), strict=True):
        ax = npmle.kaplan_meier(arm["weeks"], arm["relapsed"]).plot(ax, label=name)
    assert set(NAMES) <= written(ax)


def test_a_fit_from_polars_shows_as_the_table_of_that_from_pandas(named_fit, means):
    _, *rows = cells(named_fit)
    assert tuple(row[0] for row in rows) == NAMES
    expected = np.c_[means.params, means.std_errors, means.confint()]
    np.testing.assert_allclose(np.array([row[1:5] for row in rows], float), expected, atol=0.05)
    assert "<script" not in named_fit._repr_html_()


def test_a_posterior_shows_as_a_table(named_posterior):
    header, *rows = cells(named_posterior)
    assert tuple(row[0] for row in rows) == named_posterior.names
    shown = [float(row[header.index("mean")]) for row in rows]
    np.testing.assert_allclose(shown, named_posterior.draws.mean((0, 1)), rtol=1e-3)


def test_the_other_results_show_as_tables(arms, engel):
    weeks, relapsed = arms["control"]["weeks"], arms["control"]["relapsed"]
    _, (name, estimate, *_) = cells(jaxel.weighted_estimate(weeks, jaxel.families.Exponential(), "single"))
    weights = weeks**-21.0 * np.exp(-weeks.sum() / weeks)
    assert name == "rate"
    assert float(estimate) == pytest.approx(np.average(1 / weeks, weights=weights), abs=1e-4)

    assert cells(npmle.kaplan_meier(weeks, relapsed))[1][:4] == ["1", "21", "2", f"{19 / 21:.3f}"]

    _, first, *_, last = cells(npmle.log_concave(np.log(engel["income"])))
    assert (first[2], last[2]) == ("0.0000", "1.0000")


def test_a_long_table_loses_its_middle():
    html = html_table("heading", [["name"], *([row] for row in range(100))])
    assert [row[0] for row in cells(html)[1:]] == [*map(str, range(30)), "…", *map(str, range(70, 100))]
    assert "middle 40 rows" in html
