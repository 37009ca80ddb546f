"""The `method` argument: its two kinds, and their names."""

from collections.abc import Iterable

from jaxel.dual.augmentations import Adjusted, Augmentation, Balanced
from jaxel.dual.divergences import EL, ET, ETEL, CressieRead, Divergence, Euclidean
from jaxel.dual.regularized import Regularized

Method = Divergence | Augmentation

METHODS: dict[str, Method] = {
    "el": EL(),
    "et": ET(),
    "etel": ETEL(),
    "hellinger": CressieRead(-0.5),
    "euclidean": Euclidean(),
    "cue": Euclidean(),
    "adjusted": Adjusted(),
    "balanced": Balanced(),
    "regularized": Regularized(),
}
_LIMITS = {-1.0: "el", 0.0: "et", 1.0: "euclidean"}


def check_takes_support(method: object) -> None:
    if not isinstance(method, EL):
        raise ValueError(
            f"support is for method='el', not {type(method).__name__}: tilting and least squares give no "
            "probability to a row that was not observed, and the other methods reach beyond the data in "
            "their own way. Use 'el', or leave out the support"
        )


def as_method(method: str | Method, other_names: Iterable[str] = ()) -> Method:
    """The object that a `method` argument abbreviates. A caller that knows more names lists them."""
    if type(method) is CressieRead and method.gamma in _LIMITS:
        method = _LIMITS[method.gamma]
    if isinstance(method, Method):
        return method
    if isinstance(method, str) and method.lower() in METHODS:
        return METHODS[method.lower()]
    names = ", ".join(map(repr, [*METHODS, *other_names]))
    raise ValueError(
        f"unknown method {method!r}: use one of {names}, or an instance of jaxel.Divergence or "
        "jaxel.Augmentation"
    )
