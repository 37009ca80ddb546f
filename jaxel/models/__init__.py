"""Estimating equations with their data: `Model`, and ready-made ones."""

from jaxel.models.catalogue.instruments import iv
from jaxel.models.catalogue.location import conditional_mean, mean, two_sample
from jaxel.models.catalogue.quantile_regression import quantile_regression
from jaxel.models.catalogue.quantiles import quantile
from jaxel.models.catalogue.regression import regression
from jaxel.models.catalogue.score import score
from jaxel.models.catalogue.shape import correlation, kurtosis, skewness, variance
from jaxel.models.likelihood import Likelihood
from jaxel.models.model import Model

__all__ = [
    "Likelihood",
    "Model",
    "conditional_mean",
    "correlation",
    "iv",
    "kurtosis",
    "mean",
    "quantile",
    "quantile_regression",
    "regression",
    "score",
    "skewness",
    "two_sample",
    "variance",
]
