"""Small real data sets, each with its source and terms."""

from importlib import resources

import pandas as pd

__all__ = ["engel"]


def engel() -> pd.DataFrame:
    """Annual `income` and `foodexp` (food expenditure) of 235 Belgian working-class households, in francs.

    Source: Ernst Engel's study of 1857, as used by Koenker and Bassett (1982), "Robust tests for
    heteroscedasticity based on regression quantiles", Econometrica 50, 43-61. The values are those of
    `statsmodels.datasets.engel`, which credits Roger Koenker's R package quantreg.

    Terms: public domain, as statsmodels records.
    """
    with resources.files(__name__).joinpath("engel.csv").open() as file:
        return pd.read_csv(file)
