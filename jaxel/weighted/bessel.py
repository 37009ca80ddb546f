"""The modified Bessel function of the second kind, for a real order. JAX has none."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from jaxel.runtime import precision

_NODES = 256
_TAIL = 45  # The integrand is cut off where it has fallen by exp(-45).
_DEGREE = 11
_PIECES_PER_DOUBLING = 8
_DOUBLINGS = 8  # 4 + |log z| runs from 4 to 1024.


def _by_quadrature(order: Array, log_z: Array) -> Array:
    """The trapezoid rule for K = ∫ exp(-z cosh t) cosh(order t) dt, which converges geometrically."""
    root = jnp.exp(log_z / 2)
    end = jnp.zeros_like(root)
    for _ in range(8):
        end = 2 * jnp.arcsinh(jnp.sqrt((_TAIL + abs(order) * end) / 2) / root)
    step = lax.stop_gradient(end) / (_NODES - 1)
    t = step[..., None] * np.arange(_NODES, dtype=step.dtype)
    growth, rising = jnp.expm1(t / 2), abs(order)[..., None] * t
    exponent = rising - (root[..., None] * growth * (1 + 1 / (1 + growth))) ** 2 / 2  # 2z sinh²(t / 2).
    top = lax.stop_gradient(exponent.max(-1))
    terms = jnp.exp(exponent - top[..., None]) * (1 + jnp.exp(-2 * rising))
    return top + jnp.log((terms.sum(-1) - terms[..., 0] / 2) * step / 2)


def _near_zero(order: Array, log_z: Array) -> Array:
    """The two leading powers of z, arranged so that nothing cancels as the order tends to 0."""
    order, log_half = jnp.maximum(abs(order), 1e-15), log_z - math.log(2)
    low = jnp.minimum(order, 0.9)
    series = 2 * low * (np.euler_gamma + 0.40068563438653143 * low**2 + 0.20738555102867398 * low**4)
    gap = jnp.where(low < 0.01, series, gammaln(1 - low) - gammaln(1 + low))
    second = jnp.where(order < 0.9, jnp.log(-jnp.expm1(gap + 2 * low * log_half)), 0)
    return gammaln(1 + order) - jnp.log(2 * order) - order * log_half + second + jnp.exp(log_z)


def log_scaled_bessel_k(order: Any, log_z: Any) -> Array:
    """log(K(z) exp(z)), from log z. It is differentiable in both arguments."""
    order, log_z = jnp.broadcast_arrays(jnp.asarray(order, log_z.dtype), log_z)
    switch = jnp.where(abs(order) > 1.5, np.log(1e-8), np.log(1e-16)).astype(log_z.dtype)
    small, near = log_z < switch, _near_zero(order, jnp.where(log_z < switch, log_z, switch))
    return jnp.where(small, near, _by_quadrature(order, jnp.where(small, switch, log_z)))


@jax.jit
def _log_bessel_k(order: Array, z: Array) -> Array:
    return jnp.where(z == 0, jnp.inf, log_scaled_bessel_k(order, jnp.log(jnp.where(z == 0, 1, z))) - z)


def log_bessel_k(order: Any, z: Any) -> Float[Array, "..."]:
    """log K_order(z) for z ≥ 0, differentiable in both. The arguments broadcast."""
    return precision.call(_log_bessel_k, precision.as_numbers(order, "order"), precision.as_numbers(z, "z"))


def tabulated(order: Any, dtype: Any) -> Callable[[Array], Array]:
    """`log_scaled_bessel_k` at one order, as piecewise polynomials in log z.

    The pieces widen with |log z| as floating-point numbers do, so a number's leading bits name its piece.
    """
    info, per_side = jnp.finfo(dtype), _PIECES_PER_DOUBLING * _DOUBLINGS
    bits, shift = jnp.dtype(f"int{info.bits}"), info.nmant - 3
    first_piece = int(np.array(4, dtype).view(bits)) >> shift
    edges = ((first_piece + np.arange(per_side + 1)) << shift).astype(bits).view(dtype).astype(float)
    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    sizes = edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2 - 4
    largest = 1.9 * np.log(float(info.max))  # Beyond any z, yet short of where its square root overflows.
    values = log_scaled_bessel_k(order, jnp.asarray(np.r_[np.minimum(sizes, largest), -sizes], dtype))
    # Going through Chebyshev coefficients, less one value, keeps the rounding of the fit near eps.
    chebyshev = np.polynomial.chebyshev
    to_series = np.linalg.inv(chebyshev.chebvander(nodes, _DEGREE)).astype(dtype)
    to_powers = np.array(
        [np.pad(chebyshev.cheb2poly(row), (0, _DEGREE - i)) for i, row in enumerate(np.eye(_DEGREE + 1))],
        dtype,
    )
    series = jnp.matmul(to_series, (values - values[:, :1]).T, precision="highest")
    coefficients = jnp.matmul(to_powers.T, series, precision="highest").at[0].add(values[:, 0])

    def evaluate(log_z: Array) -> Array:
        size = jnp.minimum(4 + jnp.where(log_z < 0, -log_z, log_z), float(edges[-1]) - 1)
        leading = lax.bitcast_convert_type(lax.stop_gradient(size), bits) >> shift
        start, end = (lax.bitcast_convert_type(edge << shift, dtype) for edge in (leading, leading + 1))
        position = 2 * (size - start) / (end - start) - 1
        piece = jnp.clip((leading - first_piece).astype(jnp.int32), 0, per_side - 1) + per_side * (
            log_z < 0
        ).astype(jnp.int32)
        own = coefficients.T.at[piece].get(mode="promise_in_bounds", wrap_negative_indices=False)
        value = own[..., _DEGREE]
        for power in reversed(range(_DEGREE)):
            value = value * position + own[..., power]
        return value

    return evaluate
