"""The tests that a careful analyst would use instead, written without jaxel. A null not given is 0."""

from typing import Any

import jax
import jax.numpy as jnp
from designs import Table, cluster_labels
from jax.scipy import special, stats
from jaxtyping import Array, Float, PRNGKeyArray

Result = dict[str, Array]

_SCORING_STEPS = 25


def _by_f(statistic: Array, df: Any, spare: Any) -> Result:
    """`statistic` is `df` times an F variable."""
    return {"p_value": special.betainc(spare / 2, df / 2, spare / (spare + statistic))}


def _by_chi2(statistic: Array, df: int = 1) -> Result:
    return {"p_value": stats.chi2.sf(statistic, df)}


def student(key: PRNGKeyArray, x: Float[Array, "n *d"]) -> Result:
    """For several columns, Hotelling's."""
    x = x.reshape(len(x), -1)
    (n, d), mean = x.shape, x.mean(0)
    statistic = n * mean @ jnp.linalg.solve(jnp.cov(x.T).reshape(d, d), mean)
    return _by_f(statistic * (n - d) / (n - 1), d, n - d)


def weighted_student(key: PRNGKeyArray, data: Table, domain: bool = False) -> Result:
    """By linearisation, as survey software does."""
    weights, n = data["weight"] * (data["where"] if domain else 1), len(data["x"])
    mean = weights @ data["x"] / weights.sum()
    variance = ((weights * (data["x"] - mean)) ** 2).sum() / weights.sum() ** 2 * n / (n - 1)
    return _by_f(mean**2 / variance, 1, n - 1)


def welch(key: PRNGKeyArray, data: Table) -> Result:
    x, y = data["x"], data["y"]
    first, second = x.var(ddof=1) / len(x), y.var(ddof=1) / len(y)
    df = (first + second) ** 2 / (first**2 / (len(x) - 1) + second**2 / (len(y) - 1))
    return _by_f((y.mean() - x.mean()) ** 2 / (first + second), 1, df)


def wilson(key: PRNGKeyArray, x: Array, null: float) -> Result:
    return _by_chi2(len(x) * (x.mean(dtype=float) - null) ** 2 / (null * (1 - null)))


def pearson(key: PRNGKeyArray, data: Table) -> Result:
    x, y = data["x"] * 1.0, data["y"] * 1.0
    pooled = jnp.concatenate([x, y]).mean()
    variance = pooled * (1 - pooled) * (1 / len(x) + 1 / len(y))
    return _by_chi2(jnp.where(variance > 0, (y.mean() - x.mean()) ** 2 / variance, 0))


def sign(key: PRNGKeyArray, x: Float[Array, " n"], null: float, quantile: float = 0.5) -> Result:
    mass = stats.binom.pmf(counts := jnp.arange(len(x) + 1), len(x), quantile)
    tails = mass @ (counts <= (x <= null).sum()), mass @ (counts >= (x < null).sum())
    return {"p_value": jnp.minimum(2 * jnp.minimum(*tails), 1)}


def log_variance(key: PRNGKeyArray, x: Float[Array, " n"], null: float) -> Result:
    """Wald's test of the logarithm, with the sample's kurtosis."""
    n, kurtosis = len(x), ((x - x.mean()) ** 4).mean() / x.var() ** 2
    return _by_f(jnp.log(x.var(ddof=1) / null) ** 2 * n / (kurtosis - (n - 3) / (n - 1)), 1, n - 1)


def normal_theory(key: PRNGKeyArray, x: Float[Array, " n"], power: int) -> Result:
    """Each half of Jarque and Bera's test."""
    moment = (((x - x.mean()) / x.std()) ** power).mean()
    return _by_chi2(len(x) * (moment**2 / 6 if power == 3 else (moment - 3) ** 2 / 24))


def correlation_t(key: PRNGKeyArray, data: Table) -> Result:
    square, spare = jnp.corrcoef(data["x"], data["y"])[0, 1] ** 2, len(data["x"]) - 2
    return _by_f(spare * square / (1 - square), 1, spare)


def classical(key: PRNGKeyArray, data: Table, every_slope: bool = False) -> Result:
    """The F test of the first slope or of all, for equal variances."""
    n, p = (x := data["x"]).shape
    tested = p - 1 if every_slope else 1
    slopes = slice(1, 1 + tested)
    bread = jnp.linalg.inv(x.T @ x)
    beta = bread @ x.T @ data["y"]
    variance = ((data["y"] - x @ beta) ** 2).sum() / (n - p)
    return _by_f(
        beta[slopes] @ jnp.linalg.solve(bread[slopes, slopes], beta[slopes]) / variance, tested, n - p
    )


def cluster_f(key: PRNGKeyArray, data: Table, clusters: int) -> Result:
    """Wald's test of every slope, with the CR1 variance and one degree of freedom fewer than the clusters."""
    (n, p), y = (x := data["x"]).shape, data["y"]
    effects = jnp.linalg.solve(x.T @ x, x.T)
    beta = effects @ y
    terms = (effects * (y - x @ beta))[1:] @ jax.nn.one_hot(cluster_labels(n, clusters), clusters)
    cov = terms @ terms.T * clusters / (clusters - 1) * (n - 1) / (n - p)
    return _by_f(beta[1:] @ jnp.linalg.solve(cov, beta[1:]), p - 1, clusters - 1)


def bell_mccaffrey(key: PRNGKeyArray, data: Table, clusters: int = 0, unequal: bool = False) -> Result:
    """Wald's test with the HC2 or CR2 variance, on its own degrees of freedom."""
    x, y, n = data["x"], data["y"], len(data["y"])
    effects = jnp.linalg.solve(x.T @ x, x.T)
    annihilator = jnp.eye(n) - x @ effects
    if clusters:
        members = jax.nn.one_hot(cluster_labels(n, clusters, unequal), clusters)
        values, vectors = jnp.linalg.eigh(annihilator * (members @ members.T))
        loadings = members * (vectors / jnp.sqrt(values) @ (effects[1] @ vectors))[:, None]
        gram, terms = loadings.T @ annihilator @ loadings, annihilator @ y @ loadings
    else:
        loadings = effects[1] / jnp.sqrt(annihilator.diagonal())
        gram, terms = annihilator * jnp.outer(loadings, loadings), annihilator @ y * loadings
    return _by_f((effects[1] @ y) ** 2 / (terms @ terms), 1, jnp.trace(gram) ** 2 / (gram**2).sum())


def glm_wald(key: PRNGKeyArray, data: Table, kind: str) -> Result:
    """With the model's own variance, and Pearson's dispersion where this kind of model has one."""
    (n, p), y = (x := data["x"]).shape, data["y"]
    mean_of = {"logit": jax.nn.sigmoid, "probit": special.ndtr}.get(kind, jnp.exp)

    def scoring(beta: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        mean, slope = jax.jvp(mean_of, (x @ beta,), (jnp.ones(n),))
        variance = mean * (1 - mean) if kind in ("logit", "probit") else mean ** (1 + (kind == "gamma"))
        cov = jnp.linalg.inv(x.T * (slope**2 / variance) @ x)
        step = cov @ ((y - mean) * slope / variance @ x)
        return beta + step / jnp.maximum(abs(step).max(), 1), (cov[1, 1], ((y - mean) ** 2 / variance).sum())

    beta, (variances, pearsons) = jax.lax.scan(scoring, jnp.zeros(p), length=_SCORING_STEPS)
    if kind in ("quasipoisson", "gamma"):
        return _by_f(beta[1] ** 2 / variances[-1] / pearsons[-1] * (n - p), 1, n - p)
    return _by_chi2(beta[1] ** 2 / variances[-1])


def anderson_rubin(key: PRNGKeyArray, data: Table) -> Result:
    return classical(key, {"y": data["y"], "x": data["z"]}, every_slope=True)


def two_stage(key: PRNGKeyArray, data: Table) -> Result:
    x, y, z = data["x"], data["y"], data["z"]
    fitted, spare = z @ jnp.linalg.solve(z.T @ z, z.T @ x), len(y) - 2
    bread = jnp.linalg.inv(fitted.T @ fitted)
    beta = bread @ fitted.T @ y
    return _by_f(beta[1] ** 2 / bread[1, 1] / ((y - x @ beta) ** 2).sum() * spare, 1, spare)


def sargan(key: PRNGKeyArray, data: Table) -> Result:
    x, y, z = data["x"], data["y"], data["z"]
    basis = jnp.linalg.qr(z)[0]
    residuals = y - x @ jnp.linalg.lstsq(basis.T @ x, basis.T @ y)[0]
    return _by_chi2(((residuals @ basis) ** 2).sum() / (residuals**2).mean(), z.shape[1] - x.shape[1])


def rank_score(key: PRNGKeyArray, data: Table, quantile: float = 0.5) -> Result:
    """Of the slope in a quantile regression on one regressor (Gutenbrunner and Jurečková 1992)."""
    x, n = data["x"][:, 1] - data["x"][:, 1].mean(), len(data["y"])
    scores = jnp.clip(data["y"].argsort().argsort() + 1 - n * quantile, 0, 1)
    return _by_chi2((x @ scores) ** 2 / (quantile * (1 - quantile) * x @ x))


def greenwood(key: PRNGKeyArray, data: Table, null: float, time: float, restricted: bool = False) -> Result:
    """Wald's test of the restricted mean, or of the survival probability on the log-log scale."""
    order = data["time"].argsort()
    times, at_risk = jnp.minimum(data["time"][order], time), jnp.arange(len(order), 0, -1)
    events = data["event"][order] & (times < time)
    survival, terms = jnp.cumprod(1 - events / at_risk), events / (at_risk * jnp.maximum(at_risk - 1, 1))
    if restricted:
        later = jnp.cumsum((survival * jnp.diff(times, append=time))[::-1])[::-1]
        return _by_chi2((times[0] + later[0] - null) ** 2 / (terms @ later**2))
    logs = jnp.log(survival[-1])
    return _by_chi2(jnp.nan_to_num((jnp.log(logs / jnp.log(null)) * logs) ** 2 / terms.sum()))
