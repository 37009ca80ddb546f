"""Estimating equations with their data: `Model`, and ready-made ones."""

from jaxel.models.location import mean
from jaxel.models.model import Model
from jaxel.models.regression import regression

__all__ = ["Model", "mean", "regression"]
