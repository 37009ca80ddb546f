"""The literature's pictures: `python experiments/pictures.py [NAME ...] [--out FOLDER] [--quick]`."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

import jaxel
from jaxel.families import Cauchy, GeneralizedLaplace, Normal


def laplace_likelihoods(quick: bool) -> Figure:
    """Likelihoods with an infinite spike or a cusp at every observation, and the weighted estimates."""
    figure, (spiked, cusped, plane) = pyplot.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    for ax, family, title in (
        (spiked, GeneralizedLaplace(0.2, skew=-1.0), "shape 0.2: infinite at each observation"),
        (cusped, GeneralizedLaplace(0.75), "shape 0.75: a cusp at each observation"),
    ):
        x = family.sample(2018, 10, 0.0)
        points = np.linspace(x.min() - 0.2, x.max() + 0.2, 200 if quick else 4000)
        heights = jaxel.log_likelihood_matrix(x, family, points).sum(0)
        ax.plot(points, heights, linewidth=1, label="log likelihood")
        ax.plot(x, np.full(len(x), heights.min()), "|", color="0.3", label="observations")
        ax.axvline(
            jaxel.weighted_estimate(x, family, "single").estimate, color="C1", label="weighted estimate"
        )
        ax.set(title=title, xlabel="location")
    spiked.legend(frameon=False)

    family = GeneralizedLaplace(0.55, skew=[2.0, 3.0], cov=[[1.0, 1.5], [1.5, 3.0]])
    x = family.sample(2018, 10, [0.0, 0.0])
    side = np.linspace(-1.5, 2, 20 if quick else 250)
    heights = jaxel.log_likelihood_matrix(x, family, jaxel.product_grid(side, side)).sum(0)
    levels = np.unique(np.quantile(heights, 1 - np.geomspace(1, 1e-3, 14)))
    plane.contourf(side, side, heights.reshape(len(side), -1).T, levels, cmap="Blues", extend="max")
    plane.plot(*x.T, ".", color="0.2")
    plane.plot(*jaxel.weighted_estimate(x, family, "single").estimate, "x", color="C1", markeredgewidth=2)
    plane.set(title="shape 0.55, in two dimensions", xlim=side[[0, -1]], ylim=side[[0, -1]])
    return figure


def posterior_and_sampling(quick: bool) -> Figure:
    """One sample's posterior about its estimate, beside the estimate's own spread about the truth."""
    sizes, rng = [50] if quick else [5, 10, 50], np.random.default_rng(2018)
    figure, axes = pyplot.subplots(2, len(sizes), figsize=(11, 5.5), squeeze=False, layout="constrained")
    families = {"normal": (Normal(scale=1.0), rng.normal), "Cauchy": (Cauchy(scale=1.0), rng.standard_cauchy)}
    for row, (name, (family, draw)) in zip(axes, families.items(), strict=True):
        for ax, n in zip(row, sizes, strict=True):
            samples = draw(size=(2000 if quick else 20_000, n))
            with jax.enable_x64(True):
                estimates = jax.vmap(
                    lambda x, family=family: jaxel.weighted_estimate(x, family, "single").estimate
                )(samples)
            points = np.linspace(-6, 6, 61) / n**0.5
            shares = np.histogram(estimates, points)[0] / len(samples)
            ax.stairs(shares / np.diff(points), points, fill=True, alpha=0.4, label="sampling distribution")
            for number, x in enumerate(samples[:5]):
                if not (one := jaxel.weighted_estimate(x, family, "single")).collapsed:
                    label = None if number else "posteriors of five samples"
                    ax.plot(points, one.density(one.estimate + points), "C1", linewidth=1, label=label)
            ax.set(title=f"{name}, n = {n}", yticks=[])
    axes[0, 0].legend(frameon=False, fontsize="small")
    return figure


def regions(quick: bool) -> Figure:
    """EL regions lean with the data's skew, where Hotelling's ellipses cannot."""
    households = jaxel.datasets.engel().sample(25, random_state=1857)
    fit = jaxel.fit(jaxel.models.mean(households[["income", "foodexp"]]), calibration="chi2")
    figure, ax = pyplot.subplots(figsize=(6, 4.5), layout="constrained")
    jaxel.plots.region(fit, levels=[0.95] if quick else [0.5, 0.9, 0.99], ax=ax)
    return figure


def least_favourable_family(quick: bool) -> Figure:
    """EL is the likelihood of a family of reweightings, in which the mean is as hard to find as in all."""
    x = np.sort(jaxel.datasets.engel()["income"].to_numpy())
    fit, error = jaxel.fit(jaxel.models.mean(x)), x.std() / len(x) ** 0.5
    figure, (members, curves) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for mean in x.mean() + error * np.array([-3, -1.5, 0, 1.5, 3]):
        members.plot(x, len(x) * fit.probabilities_under(mean), ".-", markersize=3, label=f"mean {mean:.0f}")
    members.set(xlabel="income", ylabel="n × probability", yscale="log")
    means = x.mean() + error * np.linspace(-3, 3, 13 if quick else 121)
    ratios = [-2 * np.log(len(x) * fit.probabilities_under(mean)).sum() for mean in means]
    curves.plot(means, ratios, label="likelihood ratio in the family")
    curves.plot(means, ((means - x.mean()) / error) ** 2, "--", label="from the sample mean's variance")
    curves.set(xlabel="mean", ylabel="−2 log ratio")
    members.legend(frameon=False)
    curves.legend(frameon=False)
    return figure


PICTURES: dict[str, Callable[[bool], Figure]] = {
    draw.__name__: draw
    for draw in (laplace_likelihoods, posterior_and_sampling, regions, least_favourable_family)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(PICTURES)}. By default all.")
    parser.add_argument("--out", type=Path, default=Path("results/pictures"))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PICTURES):
        parser.error(f"no picture is called {unknown.pop()}")
    matplotlib.use("Agg")
    warnings.simplefilter("ignore", jaxel.CollapseWarning)  # Samples of five are part of the point.
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or PICTURES:
        PICTURES[name](options.quick).savefig(path := options.out / f"{name}.png", dpi=90)
        print(path)
