"""A first estimate and its spread, by iterated GMM. It needs no feasible point to start from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxel.dual.basis import orthogonalise, rank_tolerance
from jaxel.models.model import Model
from jaxel.models.parameters import flatten

_MAX_STEPS = 200
_MAX_HALVINGS = 60
_TOLERANCE = 1e-6  # In standard errors.


class FirstEstimate(NamedTuple):
    """`sensitivity.T @ sensitivity` is the inverse of the estimate's sandwich covariance."""

    params: Float[Array, " p"]
    sensitivity: Float[Array, "q p"]
    moments_vary: Bool[Array, ""]
    solves_equations: Bool[Array, ""]


def inverse_root(matrix: Float[Array, "m k"]) -> tuple[Float[Array, "k k"], Bool[Array, " k"]]:
    """S such that `matrix @ S` has orthonormal columns, whatever their units, and which of them exist."""
    basis = orthogonalise(matrix.T, jnp.ones(matrix.shape[1], bool), rank_tolerance(matrix.dtype))
    return basis.transform.T, basis.kept


def first_estimate(model: Model) -> FirstEstimate:
    """Gauss-Newton steps from `model.init`, halved until the weighted moments shrink."""
    lower, upper = model.bounds

    def totals(flat: Array) -> tuple[Array, tuple[Array, Array]]:
        g, counts = model.rows(flat)
        if counts is None:
            return g.sum(0), (g.sum(0), g)
        return counts @ g, (counts @ g, g * jnp.sqrt(counts)[:, None])

    def step(state: tuple[FirstEstimate, Array, Array]) -> tuple[FirstEstimate, Array, Array]:
        (flat, *_), _, steps = state
        jacobian, (total, g) = jax.jacfwd(totals, has_aux=True)(flat)
        whiten, varies = inverse_root(g)
        sensitivity, residual = whiten.T @ jacobian, whiten.T @ total
        root, _ = inverse_root(sensitivity)
        reducible = (sensitivity @ root).T @ residual

        def moved(length: Array) -> Array:
            return jnp.clip(flat - length * root @ reducible, lower, upper)

        def too_long(length: Array) -> Array:
            shrinks = jnp.linalg.norm(whiten.T @ totals(moved(length))[0]) < jnp.linalg.norm(residual)
            return ~shrinks & (length > 0.5**_MAX_HALVINGS)

        going = jnp.linalg.norm(reducible) > _TOLERANCE
        length = lax.while_loop(
            lambda length: going & too_long(length), lambda length: length / 2, jnp.ones((), g.dtype)
        )
        going &= length > 0.5**_MAX_HALVINGS
        solved = (jnp.linalg.norm(residual) < 1e3 * _TOLERANCE) & jnp.isfinite(total).all()
        return (
            FirstEstimate(jnp.where(going, moved(length), flat), sensitivity, varies.any(), solved),
            going,
            steps + 1,
        )

    start = jnp.clip(flatten(model.init, model.init), lower, upper)
    num_moments = jax.eval_shape(totals, start)[0].size
    nothing = FirstEstimate(start, jnp.zeros((num_moments, start.size), start.dtype), *[jnp.array(False)] * 2)
    state = nothing, jnp.array(True), jnp.array(0)
    return lax.while_loop(lambda state: state[1] & (state[2] < _MAX_STEPS), step, state)[0]
