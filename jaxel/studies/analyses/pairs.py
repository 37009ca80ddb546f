"""Comparisons of two analyses on the same data sets, which `versus` asks for."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxel.runtime.checks import suggestion
from jaxel.studies.analyses.base import Analysis
from jaxel.studies.storage.columns import JOINT, Column, Pair


def pairs_of(
    analysis: Analysis, columns: Sequence[Column], bases_of_evidence: Mapping[str, Any]
) -> list[Pair]:
    """Parameters are paired by name, or else if each analysis has only one."""
    name, rival = analysis.name, analysis.settings.versus
    if rival is None:
        return []
    if rival not in (others := [other for other in bases_of_evidence if other != name]):
        raise ValueError(f"versus must name another analysis, not {rival!r}: {suggestion(rival, others)}")
    if (label := f"{name} - {rival}") in others:
        raise ValueError(f"the difference from {rival!r} is called {label!r}, and so is an analysis")
    own, theirs = (
        {column.parameter for column in columns if column.analysis == one} - {"", JOINT}
        for one in (name, rival)
    )
    renamed = dict(zip(own, theirs, strict=True)) if len(own) == len(theirs) == 1 else {}
    quantities, known, pairs = set(analysis.wanted) - set(analysis.always_kept), set(columns), []
    for left in columns:
        right = Column(rival, renamed.get(left.parameter, left.parameter), left.quantity)
        if left.analysis == name and left.quantity in quantities and right in known:
            pairs.append(Pair(Column(label, left.parameter, f"{left.quantity}_difference"), left, right))
    evidence = [pair for pair in pairs if pair.left.quantity == "log_evidence"]
    if evidence and bases_of_evidence[name] != bases_of_evidence[rival]:
        raise ValueError(
            f"its evidence cannot be compared with that of {rival!r}, which has another method or number of "
            "moments; give both all the moments, and use slack for those in doubt"
        )
    if "preferred" in analysis.measures:
        if not evidence:
            raise ValueError(f"the measure 'preferred' needs 'log_evidence' among the measures of {rival!r}")
        pairs.append(evidence[0]._replace(column=Column(name, JOINT, "preferred")))
    if not pairs:
        raise ValueError(f"it shares no measure of any parameter with {rival!r}")
    return pairs
