"""What the weights at the estimate give: probabilities, other standard errors, and the LM and J tests."""

import jax
from jaxtyping import Array, Float

from jaxel.dual.basis import Gram
from jaxel.dual.divergences import Euclidean
from jaxel.dual.root import all_probabilities, find_root
from jaxel.inference.objective import Objective
from jaxel.models.estimate import jacobian, linearise
from jaxel.runtime.arrays import in_turn, product, stop_gradient, xp
from jaxel.runtime.compiling import compiled, stepwise
from jaxel.runtime.execute import Effort
from jaxel.runtime.implicit import solve_square


@stepwise()
def implied_probabilities(objective: Objective) -> tuple[Float[Array, " n"], Float[Array, " q"]]:
    """Of the model's own rows, and the multiplier in the sign convention of EL. Any support has the rest."""
    objective.likelihood.require_rows("weighing the observations")
    return (_implied if objective.suits_numpy else compiled(_implied))(objective)


def _implied(objective: Objective) -> tuple[Float[Array, " n"], Float[Array, " q"]]:
    problem, method = objective.model.rows(objective.estimate.params), objective.solver_method
    problem = problem.keeping(objective.estimate.varies)
    multiplier = find_root(problem, method).multiplier
    shares, n = all_probabilities(problem, method, multiplier), len(problem.g)
    weights = shares[:n] * xp.sign(problem.row_counts)
    unobserved = 0 if problem.support is None else shares[n:].sum()
    return weights / (weights.sum() + unobserved), objective.multiplier_sign * multiplier


@jax.jit
def score_statistics(objective: Objective) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """LM = n λ'Sλ and J = n ḡ'S⁻¹ḡ, where S is the moments' covariance under the implied probabilities.

    Euclidean probabilities may be negative, so there S is unweighted.
    """
    problem = objective.model.rows(objective.estimate.params)
    shares, multiplier = implied_probabilities(objective)
    if isinstance(objective.solver_method, Euclidean):
        shares = problem.row_counts / problem.size
    gram = Gram.of(problem.g.T, shares * problem.size, objective.estimate.varies)
    return problem.size * product(shares, product(problem.g, multiplier) ** 2), gram.norm(problem.total)


@jax.jit
def implied_covariance(objective: Objective) -> Float[Array, "p p"]:
    """The sandwich, with both of its means taken under the implied probabilities."""
    model, params = objective.model, objective.estimate.params
    problem = model.rows(params)
    weights = implied_probabilities(objective)[0] * problem.size
    rooted = problem.g * xp.sqrt(weights)[:, None]
    scale = linearise(params, rooted, jacobian(model, params, weights), problem.support).estimate.scale
    return product(scale, scale.T)


@jax.jit
def robust_covariance(objective: Objective) -> Float[Array, "p p"]:
    """Adds up the squared effect of each row's count on the estimate, which assumes nothing of the model.

    For ETEL this equals the sandwich of Schennach (2007).
    """
    params, scale = objective.estimate.params, stop_gradient(objective.estimate.scale)
    counts = objective.model.rows(params).row_counts

    def slope(z: Array, counts: Array) -> Array:
        return jax.grad(lambda z: objective.root(params + product(scale, z), Effort.FULL, counts).log_ratio)(
            z
        )

    _, pull_back = jax.vjp(slope, xp.zeros_like(params), counts)
    curvature, effects = in_turn(pull_back, xp.eye(len(params), dtype=params.dtype))
    influence = product(scale, solve_square(curvature, effects))
    return product(influence * counts, influence.T)
