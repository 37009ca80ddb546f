"""Fits whose answers are those of the textbooks and of other packages: chi-square, with no correction."""

import functools

import jaxel

chi2_fit = functools.partial(jaxel.fit, calibration="chi2")
chi2_fit_many = functools.partial(jaxel.fit_many, calibration="chi2")
