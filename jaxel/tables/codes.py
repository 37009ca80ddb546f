"""Stata's value labels. They name a factor's levels, or only a number's special codes or a scale's ends."""

import collections
from collections.abc import Mapping

import pandas as pd

from jaxel.tables.options import how_to_set


def _as_factor(codes: pd.Series, labels: Mapping[float, str]) -> pd.Series:
    """In the codes' order. As in Stata, two codes with one label are two levels."""
    levels = {code: labels.get(code, f"{code:.15g}") for code in sorted(codes.dropna().unique())}
    uses = collections.Counter(levels.values())
    levels = {code: name if uses[name] == 1 else f"{name} ({code:.15g})" for code, name in levels.items()}
    return codes.map(levels).astype(pd.CategoricalDtype(list(levels.values())))


def with_value_labels(codes: pd.Series, labels: Mapping[float, str], is_factor: bool) -> pd.Series:
    """A factor, or the numbers as they are. `is_factor` is the user's word for it."""
    present = codes.dropna()
    labelled = present[present.isin(list(labels))]
    if labelled.empty or present.isin([0, 1]).all():  # 0 and 1 serve as they are, even as a response.
        return codes
    if is_factor or (2 * len(labelled) > len(present) and 2 * labelled.nunique() > present.nunique()):
        return _as_factor(codes, labels)
    name, code = str(codes.name), labelled.iloc[0]
    raise ValueError(
        f"column {name!r} has {labels[code]!r} in row {labelled.index[0]}, as the label of {code:.15g}, "
        f"among numbers without labels. If it means no value, say {how_to_set('na', f'{code:.15g}')}; if it "
        f"counts as a number, {how_to_set('numbers', name)}; for a factor, {how_to_set('labels', name)}"
    )
