"""The BFGS update of an inverse Hessian (Nocedal and Wright, chapter 6)."""

from typing import Any

from jaxtyping import Array, Float

from jaxel.runtime.arrays import product, xp


def updated_inverse(
    inverse: Float[Array, "p p"],
    move: Float[Array, " p"],
    gradient_change: Float[Array, " p"],
    if_concave: Any = 0,
) -> Float[Array, "p p"]:
    """The nearest symmetric matrix that takes `gradient_change` to `move`, which is the secant condition.

    None is positive definite unless the function curves upwards along the move. Then `if_concave` is added
    instead. An update that is not finite is skipped.
    """
    curvature, image = product(move, gradient_change), product(inverse, gradient_change)
    square, cross = xp.outer(move, move), xp.outer(move, image)
    change = ((1 + product(gradient_change, image) / curvature) * square - cross - cross.T) / curvature
    updated = inverse + xp.where(curvature > 0, change, if_concave)
    return xp.where(xp.isfinite(updated).all(), updated, inverse)
