"""The censored likelihood ratio: the most likely distribution on the event times under which E g = 0.

With masses p, and S_i the mass after row i, the log likelihood Σ events log p + Σ censored log S is concave.
An ordinary solve with the Kaplan-Meier masses as counts decides feasibility and gives a start. From there
Newton's method takes a few steps of O(n) each, where EM would take hundreds.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxel.dual.basis import Gram
from jaxel.dual.divergences import EL
from jaxel.dual.newton import safe_step, step_tolerance
from jaxel.dual.root import Problem, Root, find_root, probabilities
from jaxel.npmle.lifetimes import after, before, product_limit, share
from jaxel.runtime.arrays import product
from jaxel.runtime.implicit import known_optimum, known_root, solve_square
from jaxel.runtime.status import RUNNING, Status, first_verdict

_MAX_STEPS = 300
_LAST_STEP = 2e-4  # In any mass, relative to it. The log ratio is then off by the fourth power of this.


class Sample(NamedTuple):
    """Rows in order of time. Some event must follow every censored row."""

    g: Float[Array, "n q"]
    events: Float[Array, " n"]
    censored: Float[Array, " n"]

    @property
    def size(self) -> Float[Array, ""]:
        return (self.events + self.censored).sum()

    def kaplan_meier(self) -> Float[Array, " n"]:
        _, hazard, survival = product_limit(self.events, self.censored)
        return jnp.asarray(hazard * before(survival, 1))


def _lagrangian(solution: Float[Array, " n+q"], sample: Sample) -> Float[Array, ""]:
    """log R at the solution, which is the masses and then λ. The multiplier of Σp = 1 is known to be n."""
    masses, multiplier = jnp.split(solution, [len(sample.g)])
    unconstrained = sample.kaplan_meier()

    def gain(counts: Array, new: Array, old: Array) -> Array:
        return product(counts, jnp.log(jnp.where(counts > 0, share(new, old), 1)))

    likelihood = gain(sample.events, masses, unconstrained) + gain(
        sample.censored, after(masses), after(unconstrained)
    )
    return (
        likelihood
        - sample.size * (masses - unconstrained).sum()
        - product(masses, product(sample.g, multiplier))
    )


def _conditions(solution: Float[Array, " n+q"], sample: Sample) -> Float[Array, " n+q"]:
    """The gradient of the Lagrangian."""
    masses, multiplier = jnp.split(solution, [len(sample.g)])
    pull = share(sample.events, masses) + before(share(sample.censored, after(masses)).cumsum(), 0)
    return jnp.append(pull - sample.size - product(sample.g, multiplier), -product(masses, sample.g))


def _inverse_curvature(
    sample: Sample, masses: Float[Array, " n"], vectors: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """H⁻¹ vectors, where -H is the Hessian of the log likelihood in the masses.

    Write the answer as x_i = v_i (vector_i - m_i), with v = p² / events. Then the changes t of S satisfy
    t_i = t_(i+1) + x_(i+1), and m_(i+1) = m_i + w_i t_i with w = censored / S². In the order m_1, t_1, m_2,
    ... that is tridiagonal, with only v and w on its diagonal, so nothing cancels however small p is.
    """
    size, (n, k) = sample.size, vectors.shape
    v, w = share(masses**2, sample.events), share(sample.censored, after(masses) ** 2)
    # Row 2i says v_i m_i + t_(i-1) - t_i = v_i vector_i, and row 2i + 1 says w_i t_i + m_i - m_(i+1) = 0.
    diagonal = jnp.stack([v * size, w / size], 1).ravel().at[jnp.array([0, -1])].set(1)
    targets = jnp.stack([(v[:, None] * vectors).at[0].set(0), jnp.zeros_like(vectors)], 1).reshape(2 * n, k)
    inner = jnp.ones(2 * n, v.dtype).at[jnp.array([0, -1])].set(0)  # The ends say m_1 = 0 and t_n = 0.
    m = size * lax.linalg.tridiagonal_solve(inner, diagonal, -inner, targets)[::2]
    return v[:, None] * (vectors - m)


def _newton_step(
    solution: Array, arguments: tuple[Sample, Gram], conditions: Float[Array, " n+q"], linear: bool = True
) -> Float[Array, " n+q"]:
    """The change in the solution that cancels `conditions`. The moments are used in the given basis.

    One solve is faster than two, but then JAX cannot see that the result is `linear` in the conditions.
    """
    (sample, basis), n = arguments, len(arguments[0].g)
    whitened, solve = (
        product(sample.g, basis.transform.T),
        functools.partial(_inverse_curvature, sample, solution[:n]),
    )
    vectors = conditions[:n, None], whitened
    free, responses = map(solve, vectors) if linear else jnp.split(solve(jnp.hstack(vectors)), [1], 1)
    system = product(whitened.T, responses) + jnp.diag(~basis.kept).astype(free.dtype)
    change = solve_square(system, product(free[:, 0], whitened) - product(basis.transform, conditions[n:]))
    return jnp.append(free[:, 0] - product(responses, change), product(change, basis.transform))


def _maximise(sample: Sample, careful: bool) -> tuple[Float[Array, " n+q"], Gram, Root]:
    start = Problem(sample.g, sample.kaplan_meier() * sample.size)
    root = find_root(start, EL(), careful)
    feasible = root.status == Status.CONVERGED
    multiplier = jnp.where(feasible, root.multiplier, 0)
    masses, n = probabilities(start, EL(), multiplier), len(sample.g)
    basis = Gram.of(sample.g.T, share(masses**2, sample.events))

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        solution, last_size, _, steps = state
        move = _newton_step(solution, (sample, basis), _conditions(solution, sample), linear=False)
        change = share(move[:n], solution[:n])
        size = abs(change).max()
        # Small steps shrink quadratically, unless only rounding is left.
        settled = (size < max(_LAST_STEP, step_tolerance(size.dtype))) | (
            (size < 0.01) & (size > last_size / 2)
        )
        stuck = ~(size < jnp.inf) | (steps >= _MAX_STEPS)
        status = first_verdict([(settled, Status.CONVERGED), (stuck, Status.MAX_STEPS)], RUNNING)
        return solution + safe_step(-change.min()) * move, size, status, steps + 1

    status: Int[Array, ""] = jnp.where(feasible, RUNNING, root.status)
    state = jnp.append(masses, multiplier), jnp.array(jnp.inf, masses.dtype), status, jnp.int32(0)
    solution, _, status, _ = lax.while_loop(lambda state: state[2] == RUNNING, step, state)
    return jnp.where(status == Status.CONVERGED, solution, state[0]), basis, root._replace(status=status)


def censored_root(sample: Sample, careful: bool) -> Root:
    """As `find_root`. It is differentiable to any order in g and the counts."""
    solution, basis, root = _maximise(lax.stop_gradient(sample), careful)

    def optimum(arguments: tuple[Sample, Gram, Array]) -> Array:
        *context, solution = arguments
        return known_root(
            lambda x, context: _conditions(x, context[0]), solution, tuple(context), _newton_step
        )

    log_ratio = known_optimum(
        lambda x, arguments: _lagrangian(x, arguments[0]),
        optimum,
        _lagrangian(*lax.stop_gradient((solution, sample))),
        (sample, basis, solution),
    )
    return root._replace(log_ratio=log_ratio, multiplier=solution[len(sample.g) :]).masked()
