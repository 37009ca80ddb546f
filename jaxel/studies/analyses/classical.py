"""The normal-theory baselines: Student's t, Hotelling's T², least squares and two-stage least squares."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxel.inference.calibration import Fisher
from jaxel.models.estimate import inverse_root
from jaxel.models.model import Model
from jaxel.runtime.arrays import product
from jaxel.runtime.execute import Effort
from jaxel.studies.analyses.base import Findings
from jaxel.studies.analyses.catalogue import ROW_OPTIONS
from jaxel.studies.analyses.of_model import ModelSettings, OfModel
from jaxel.studies.analyses.wald import wald_findings
from jaxel.studies.config.settings import Table, choice

BASELINES = {
    "t": ("mean", "two_sample"),
    "hotelling": ("mean",),
    "ols": ("regression", "iv"),
    "least_squares": ("regression", "iv"),
    "2sls": ("iv",),
}
"""The models that each is for."""

_Estimate = tuple[Float[Array, " p"], Float[Array, "p p"], Any]  # With its covariance and residual df.


class _ClassicalSettings(ModelSettings, kw_only=True):
    errors: str = "classical"


def _mean(x: Float[Array, "n *d"]) -> _Estimate:
    x = x.reshape(len(x), -1)
    deviations = x - (mean := x.mean(0))
    cov = (deviations[:, :, None] * deviations[:, None]).sum(0) / (len(x) * (len(x) - 1))
    return mean, cov, len(x) - 1


def _welch(data: dict[str, Any]) -> _Estimate:
    split = int((data["second"] == 0).sum())
    (first, a, a_df), (second, b, b_df) = _mean(data["x"][:split]), _mean(data["x"][split:])
    df = (a + b) ** 2 / (a**2 / a_df + b**2 / b_df)
    return jnp.hstack([first, second - first]), jnp.block([[a, -a], [-a, a + b]]), df.reshape(())


def _least_squares(data: dict[str, Any], instrumented: bool, robust: bool) -> _Estimate:
    y, x = data["y"] - data.get("offset", 0), jnp.asarray(data["x"])
    fitted, df = x, len(x) - x.shape[1]
    if instrumented:
        basis = product(z := jnp.asarray(data["z"]), inverse_root(z)[0])
        fitted = product(basis, product(basis.T, x))
    root, exists = inverse_root(fitted)
    effects = jnp.where(exists.all(), product(root, product(fitted, root).T), jnp.nan)
    params = product(effects, y)
    squares = (y - product(x, params)) ** 2
    return params, product(effects * (squares if robust else squares.mean()), effects.T) * len(x) / df, df


class ClassicalAnalysis(OfModel):
    def configure(self, table: Table) -> Any:
        settings = self.read_model(table, _ClassicalSettings)
        self.baseline = choice(settings.method, BASELINES, "method")
        self.robust = choice(settings.errors, ["classical", "robust"], "errors") == "robust"
        if self.model_name not in (served := BASELINES[self.baseline]):
            raise ValueError(f"method = {self.baseline!r} needs the model {' or '.join(map(repr, served))}")
        if str(self.extras.get("family", "gaussian")).lower() != "gaussian":
            raise ValueError('least squares has no family; for a GLM\'s usual test, set test = "wald"')
        if any(getattr(settings, key) for key in (*ROW_OPTIONS, "block")):
            raise ValueError('the baselines need independent, equal rows; use test = "wald" instead')
        return settings

    def _estimate(self, model: Model) -> _Estimate:
        if model.num_independent_rows <= (1 if self.baseline == "t" else len(model.names)):
            raise ValueError(f"too few observations for {self.baseline!r}: {model.num_independent_rows} rows")
        if self.entry.takes_formula:
            return _least_squares(model.data, self.baseline == "2sls", self.robust)
        return _mean(jnp.asarray(model.data)) if self.model_name == "mean" else _welch(model.data)

    def find(self, key: Any, data: Any, effort: Effort) -> Findings:
        target, contrasts = self.target(model := self.model(data).equations)
        params, cov, df = self._estimate(model)
        k = len(target.names)
        each = Fisher(df + 1, 1) if self.baseline != "hotelling" or k == 1 else None
        joint = (
            Fisher(df + 1, k if self.baseline == "hotelling" else 1)
            if self.baseline != "t" and k > 1
            else None
        )
        return wald_findings(self, target, contrasts, params, cov, each, joint)

    def population_truth(self, population: Any) -> Any:
        model = self.model(population).equations
        return dict(zip(model.names, self._estimate(model)[0], strict=True))
