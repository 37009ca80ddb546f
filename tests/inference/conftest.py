import numpy as np
import pandas as pd
import pytest

import jaxel
from tests.textbook import chi2_fit


@pytest.fixture(scope="session")
def wages():
    """Of the same shape as the stored regression cases, so that they share compiled code."""
    rng = np.random.default_rng(11)
    frame = pd.DataFrame(
        {"educ": rng.normal(size=120), "exper": rng.normal(size=120), "union": rng.integers(0, 2, 120)}
    )
    noise = (rng.exponential(size=120) - 1) * (1 + 0.5 * frame.union)
    return frame.assign(wage=1 + 0.8 * frame.educ + 0.5 * frame.exper + 0.1 * frame.union + noise)


@pytest.fixture(scope="session")
def wage_fit(wages):
    return chi2_fit(jaxel.models.regression("wage ~ educ + exper + union", wages))
