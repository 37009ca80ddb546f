"""Parametric families for `jaxel.weighted_estimate`. Each estimates the parameters not given to it."""

from jaxel.weighted.bessel import log_bessel_k
from jaxel.weighted.custom import FromDensity, FromDistribution
from jaxel.weighted.family import Family
from jaxel.weighted.gamma import Exponential, Gamma
from jaxel.weighted.generalized_laplace import GeneralizedLaplace
from jaxel.weighted.location_scale import Laplace, Logistic, Normal
from jaxel.weighted.student import Cauchy, StudentT

__all__ = [
    "BY_NAME",
    "Cauchy",
    "Exponential",
    "Family",
    "FromDensity",
    "FromDistribution",
    "Gamma",
    "GeneralizedLaplace",
    "Laplace",
    "Logistic",
    "Normal",
    "StudentT",
    "log_bessel_k",
]

BY_NAME: dict[str, type[Family]] = {
    "cauchy": Cauchy,
    "exponential": Exponential,
    "gamma": Gamma,
    "generalized_laplace": GeneralizedLaplace,
    "laplace": Laplace,
    "logistic": Logistic,
    "normal": Normal,
    "student_t": StudentT,
}
