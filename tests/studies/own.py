"""A user's module, which the tests copy beside their configs."""

import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxel


def simulate(key, n, shift=0.0):
    return shift + jax.random.normal(key, (n,))


def simulate_numpy(key, n, shift=0.0):
    return shift + np.random.default_rng(key).normal(size=n)


def branching(key, n, shift=0.0, doubled=0):
    return shift + jax.random.normal(key, (n,)) * (2 if doubled else 1)


def first(key, x):
    return {"estimate": x[0]}


def first_numpy(key, x):
    value = float(x[0])
    x.sort()
    return {"estimate": value}


def average(key, x):
    return {"estimate": x.mean()}


def ratio(key, x):
    return {"estimate": x[0] / x[1]}


def liberal_test(key, x):
    """It takes the spread for half of what it is."""
    return {"p_value": jax.scipy.stats.norm.sf(2 * x.sum() / len(x) ** 0.5)}


def fragile(key, x):
    return {"estimate": jnp.where(x[0] > 1, jnp.nan, x[0]), "p_value": jax.random.uniform(key)}


def fragile_numpy(key, x):
    if x[0] > -1:
        raise KeyError("too large")
    return {"estimate": x[0]}


def slow(key, x, log, seconds=0.0):
    """Leaves a line for each call, with the process that made it."""
    import os

    with Path(log).open("a") as stream:
        stream.write(f"{os.getpid()}\n")
    time.sleep(seconds)
    return {"estimate": x[0]}


def twice(x, factor):
    return jaxel.Model(lambda t, x: [x - t[0], factor * (x - t[1])], x, [0, 0], names=["a", "b"])


def by_qr(key, x):
    return {"estimate": jnp.linalg.qr(x.reshape(4, 4), mode="r")[0, 0] ** 2}


class Tilted(jaxel.ETEL):
    pass


def z_test(key, x, **settings):
    """For data whose standard deviation is 1."""
    error, normal = len(x) ** -0.5, jax.scipy.stats.norm
    half = error * normal.ppf((1 + settings["level"]) / 2)
    p_value = 2 * normal.sf(abs(x.mean() - settings["null"]) / error)
    return {"estimate": x.mean(), "lower": x.mean() - half, "upper": x.mean() + half, "p_value": p_value}


def echo_null(key, x, null):
    return {"estimate": x.mean(), "std_error": null}
