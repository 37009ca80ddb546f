"""Names that load on first use, so that `jaxel --help` does not wait for JAX, nor `solve` for pandas."""

import importlib
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

IMPORTED_AT = time.time()
"""When jaxel was. A file edited since then may or may not have been loaded."""


def loader(
    package: str, homes: Mapping[str, Sequence[str]], modules: Sequence[str] = ()
) -> Callable[[str], Any]:
    """A package's `__getattr__`. `homes` lists the names in each of its modules."""

    def load(name: str) -> Any:
        home = (
            name if name in modules else next((home for home, names in homes.items() if name in names), None)
        )
        if home is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{home}")
        setattr(sys.modules[package], name, found := module if name in modules else getattr(module, name))
        return found

    return load
