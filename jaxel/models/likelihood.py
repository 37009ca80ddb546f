"""`Likelihood`: all that `fit`, `sample` and studies ask of a model."""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
from jaxtyping import Array, Float, PyTree

from jaxel.dual.methods import Method, as_method
from jaxel.dual.root import Root
from jaxel.models.parameters import as_parameter, flatten
from jaxel.models.traits import Traits
from jaxel.runtime import precision
from jaxel.runtime.checks import check_finite
from jaxel.runtime.data import count_rows
from jaxel.runtime.execute import Effort, until_decided
from jaxel.runtime.functions import Function
from jaxel.runtime.status import NumericalError, Status

if TYPE_CHECKING:
    from jaxel.models.model import Model


@functools.cache
def _register(kind: type) -> None:
    with contextlib.suppress(ValueError):  # Its author has done so.
        jax.tree_util.register_pytree_node_class(kind)


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, float) or any(map(eqx.is_array, jax.tree.leaves(value)))


class Likelihood(abc.ABC):
    """A log likelihood ratio for θ. Every estimate, test, interval and posterior takes its value from `root`.

    A subclass defines `root`. It is a pytree: its floats and arrays are leaves, and new values of them
    compile nothing. Any global that `root` reads is fixed when it is compiled.

    Args:
        equations: Estimating equations for θ. They name and bound it, and give its first estimate and its
            standard errors. A `Model` is its own.
    """

    _LEAVES: ClassVar[tuple[str, ...]] = ("equations",)
    _FIXED: ClassVar[tuple[str, ...]] = ()

    def __init__(self, equations: "Model") -> None:
        # What is known of the equations' own likelihood, such as an exact test, need not hold for this one.
        traits = Traits(equations.traits.smooth)
        self.equations = equations.replace(
            moments=Function.of(equations.moments), traits=traits, support=None
        )

    def __repr__(self) -> str:
        rows, dropped = count_rows(self.equations.data), self.equations.rows_dropped
        size = f"{rows} rows" + (f" ({dropped} dropped as missing)" if dropped else "")
        return "\n".join([f"Model({size}; parameters {', '.join(self.names)})", *self.notes])

    @abc.abstractmethod
    def root(self, flat: Float[Array, " p"], method: Method, careful: bool = True) -> Root:
        """The log ratio at a flat θ, which is at most 0, with its multiplier and status. It is traced.

        Unless `careful`, it may leave a hard problem `UNDECIDED`, to be asked again.
        """

    @property
    def has_rows(self) -> bool:
        """Whether `root` does nothing but solve the rows of `equations`.

        Only then may they be resampled, weighed or solved in another way instead of calling it.
        """
        return False

    def require_rows(self, purpose: str) -> None:
        if not self.has_rows:
            raise ValueError(
                f"{purpose} needs a likelihood of independent rows, which this model does not have"
            )

    @property
    def names(self) -> tuple[str, ...]:
        return self.equations.parameters.names

    @property
    def init(self) -> PyTree:
        return self.equations.parameters.init

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of any result should know about these data."""
        return ()

    def log_ratio(self, theta: Any, method: str | Method = "el") -> Float[Array, ""]:
        """log R(θ), differentiable in θ and the data. It is -inf, with gradient 0, where infeasible."""
        return evaluate(_log_ratio, self, theta, as_method(method))

    def replace(self, **attributes: Any) -> Self:
        """A copy with these attributes."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **attributes)
        return copy

    def with_moments(self, moments: Callable[[PyTree, PyTree], Any], data: Any = None) -> Self:
        raise ValueError(
            "adding moments needs a likelihood of independent rows, which this model does not have"
        )

    def with_equations(self, equations: "Model") -> Self:
        """The same likelihood, with a changed copy of its `equations`."""
        return self.replace(equations=equations)

    def knowing(self, **traits: Any) -> Self:
        """The same with these `Traits`."""
        return self.with_equations(self.equations.replace(traits=self.equations.traits._replace(**traits)))

    def under(self, method: object) -> Self:
        """As this method sees it."""
        return self

    def padded(self) -> Self:
        """With its size rounded up, if that can be done, so that nearby sizes share compiled code."""
        return self

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        _register(cls)
        return super().__new__(cls)

    def tree_flatten(self) -> tuple[list[Any], tuple]:
        attributes, leaves, fixed = vars(self), self._LEAVES, self._FIXED
        if len(attributes) > len(leaves) + len(fixed):  # A subclass has some of its own.
            # JAX rebuilds a pytree with stand-ins for leaves, so what was a leaf must be remembered.
            leaves = attributes.get("_leaves", leaves)
            others = sorted(attributes.keys() - {*leaves, *fixed, "_leaves"})
            leaves += tuple(name for name in others if _holds_numbers(attributes[name]))
            fixed += tuple(name for name in others if name not in leaves)
        return [attributes[name] for name in leaves], (leaves, *[(name, attributes[name]) for name in fixed])

    @classmethod
    def tree_unflatten(cls, description: tuple, leaves: Sequence[Any]) -> Self:
        (names, *fixed), attributes = description, vars(likelihood := object.__new__(cls))
        attributes.update(zip(names, leaves, strict=True))
        attributes.update(fixed)
        if len(names) > len(cls._LEAVES):
            attributes["_leaves"] = names
        return likelihood


def check_is_likelihood(model: Any) -> None:
    if not isinstance(model, Likelihood):
        raise ValueError(f"expected a jaxel.Model, such as jaxel.models.mean(x), not {type(model).__name__}")
    if not hasattr(model, "equations"):
        raise ValueError(f"{type(model).__name__} must pass its equations to Likelihood.__init__")


def evaluate(core: Callable, likelihood: Likelihood, theta: Any, method: Method, *extras: PyTree) -> Array:
    """The value of a jitted `core(method, careful, likelihood, flat θ, *extras) -> (value, status)`."""
    flat = flatten(as_parameter(theta, "theta"), likelihood.init)
    if precision.is_traced(likelihood, flat, extras):
        return precision.call(functools.partial(core, method, True), likelihood, flat, *extras)[0]

    def at_once(likelihood: Likelihood, *others: PyTree) -> Array:
        def attempt(effort: Effort) -> tuple[Array, Any]:
            value, status = core(method, effort == Effort.FULL, likelihood.padded(), *others)
            return value, precision.fetch(status)

        value, status = until_decided(attempt, lambda result: result[1])
        if (verdict := Status(int(status))) == Status.NON_FINITE:
            check_finite(flat, "theta")
            check_finite(likelihood.equations.rows(others[0]).g, f"at theta = {flat}, the moment function")
        if verdict not in (Status.CONVERGED, Status.INFEASIBLE):
            raise NumericalError(f"at theta = {flat}, {verdict.message}")
        return value

    return precision.call(at_once, likelihood, flat, *extras)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_ratio(method: Method, careful: bool, likelihood: Likelihood, flat: Array) -> tuple[Array, Array]:
    root = likelihood.root(flat, method, careful)
    return root.log_ratio, root.status
