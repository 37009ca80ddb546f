"""Inference by weighting, on JAX."""

from typing import TYPE_CHECKING

from jaxel.runtime.lazy import loader

if TYPE_CHECKING:
    from jaxel import bayes, datasets, families, models, npmle, plots
    from jaxel.bayes.density import log_posterior
    from jaxel.bayes.posterior import MixingWarning, Posterior
    from jaxel.bayes.sample import sample
    from jaxel.dual.augmentations import Adjusted, Augmentation, Balanced
    from jaxel.dual.divergences import EL, ET, ETEL, CressieRead, Divergence, Euclidean
    from jaxel.dual.regularized import Regularized
    from jaxel.dual.solve import Solution, solve
    from jaxel.inference.fit import fit, fit_many
    from jaxel.inference.objective import GMM, Extended
    from jaxel.inference.result import Fit, PiecesWarning
    from jaxel.inference.testing import HypothesisTest
    from jaxel.models.model import Model
    from jaxel.runtime.compiling import compilation
    from jaxel.runtime.status import NumericalError, Status
    from jaxel.studies.replay import replay
    from jaxel.studies.reporting.results import load
    from jaxel.studies.run import run
    from jaxel.weighted.candidates import product_grid
    from jaxel.weighted.estimate import TiesWarning, weighted_estimate
    from jaxel.weighted.likelihood import log_likelihood_matrix
    from jaxel.weighted.result import CollapseWarning, WeightedEstimate

__version__ = "0.2.0"

__all__ = [
    "EL",
    "ET",
    "ETEL",
    "GMM",
    "Adjusted",
    "Augmentation",
    "Balanced",
    "CollapseWarning",
    "CressieRead",
    "Divergence",
    "Euclidean",
    "Extended",
    "Fit",
    "HypothesisTest",
    "MixingWarning",
    "Model",
    "NumericalError",
    "PiecesWarning",
    "Posterior",
    "Regularized",
    "Solution",
    "Status",
    "TiesWarning",
    "WeightedEstimate",
    "bayes",
    "compilation",
    "datasets",
    "families",
    "fit",
    "fit_many",
    "load",
    "log_likelihood_matrix",
    "log_posterior",
    "models",
    "npmle",
    "plots",
    "product_grid",
    "replay",
    "run",
    "sample",
    "solve",
    "weighted_estimate",
]

_HOMES = {
    "bayes.density": ["log_posterior"],
    "bayes.posterior": ["MixingWarning", "Posterior"],
    "bayes.sample": ["sample"],
    "dual.augmentations": ["Adjusted", "Augmentation", "Balanced"],
    "dual.divergences": ["EL", "ET", "ETEL", "CressieRead", "Divergence", "Euclidean"],
    "dual.regularized": ["Regularized"],
    "dual.solve": ["Solution", "solve"],
    "inference.fit": ["fit", "fit_many"],
    "inference.objective": ["GMM", "Extended"],
    "inference.result": ["Fit", "PiecesWarning"],
    "inference.testing": ["HypothesisTest"],
    "models.model": ["Model"],
    "runtime.compiling": ["compilation"],
    "runtime.status": ["NumericalError", "Status"],
    "studies.reporting.results": ["load"],
    "studies.replay": ["replay"],
    "studies.run": ["run"],
    "weighted.estimate": ["TiesWarning", "weighted_estimate"],
    "weighted.candidates": ["product_grid"],
    "weighted.result": ["CollapseWarning", "WeightedEstimate"],
    "weighted.likelihood": ["log_likelihood_matrix"],
}
__getattr__ = loader(__name__, _HOMES, ["bayes", "datasets", "families", "models", "npmle", "plots"])


def __dir__() -> list[str]:
    return __all__
