"""Names for the entries of an array of parameters."""

import numpy as np


def entry_names(stem: str, shape: tuple[int, ...]) -> list[str]:
    return [stem + (f"[{', '.join(map(str, index))}]" if index else "") for index in np.ndindex(shape)]
