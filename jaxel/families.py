"""Parametric families for `jaxel.weighted_estimate`."""

from jaxel.weighted.families import Cauchy, Exponential, Family, Normal

__all__ = ["Cauchy", "Exponential", "Family", "Normal"]
