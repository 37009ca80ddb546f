"""How often a profile misses its least value, against a dense scan of the intercept of a simple regression.

Usage: python experiments/local_minima.py
"""

import itertools

import numpy as np
from scipy import stats

import jaxel

RNG = np.random.default_rng(0)
DESIGNS = {
    "normal": lambda n: (x := RNG.normal(size=n), RNG.normal(size=n) * np.sqrt((1 + x**2) / 2)),
    "skewed regressor": lambda n: (x := RNG.lognormal(size=n), RNG.normal(size=n) * x),
    "skewed errors": lambda n: (x := RNG.uniform(0, 3, n), (RNG.lognormal(size=n) - 1.65) * (0.2 + x)),
    "heavy tails": lambda n: (RNG.standard_t(4, n), RNG.standard_t(3, n)),
}


def scanned(x: np.ndarray, y: np.ndarray, slope: float) -> float:
    """At evenly spaced quantiles of the residuals, since the intercept must lie among them."""
    residuals = y - slope * x
    residuals = residuals - np.quantile(residuals, np.linspace(0, 1, 800))[:, None]
    return np.nanmin(jaxel.solve(np.stack([residuals, residuals * x], -1)).statistic)


def main() -> None:
    missed: dict[str, list[bool]] = {"interval ends": [], "4 standard errors": [], "10 standard errors": []}
    for n, draw, _ in itertools.product([16, 32, 64, 256], DESIGNS.values(), range(100)):
        x, errors = draw(n)
        y = x + errors
        fit = jaxel.fit(jaxel.models.regression("y ~ x", {"x": x, "y": y}), calibration="chi2")
        missed["interval ends"] += [
            scanned(x, y, end) < stats.chi2.ppf(0.95, 1) - 1e-3 for end in fit.confint("x")
        ]
        for distance in 4, -4, 10, -10:
            slope = fit.params[1] + distance * fit.std_errors[1]
            found = fit.test({"x": slope}).statistic
            missed[f"{abs(distance)} standard errors"].append(scanned(x, y, slope) < found - 1e-3)
    for where, misses in missed.items():
        print(f"{where}: {sum(misses)} of {len(misses)} missed")


if __name__ == "__main__":
    main()
