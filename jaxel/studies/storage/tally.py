"""What a run of consecutive replications leaves behind."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxel.runtime.status import Status
from jaxel.studies.storage.columns import FLAGS, Column
from jaxel.studies.storage.sums import Sums


class Failures(NamedTuple):
    """Those of one analysis that have one reason."""

    analysis: str
    reason: str
    replications: int
    first: int
    message: str
    """That of the first."""


def _message(status: Status) -> str:
    return (
        "the data or a result has NaN or infinite values" if status == Status.NON_FINITE else status.message
    )


def merge_failures(failures: Iterable[Failures]) -> list[Failures]:
    merged: dict[tuple[str, str], Failures] = {}
    for one in sorted(failures, key=lambda one: (one.first, one.analysis)):
        earlier = merged.get(kind := (one.analysis, one.reason), one._replace(replications=0))
        merged[kind] = earlier._replace(replications=earlier.replications + one.replications)
    return list(merged.values())


class Tally(NamedTuple):
    first: int
    end: int
    sums: list[Sums]
    """For each column, over all these replications."""
    rows: list[Float[np.ndarray, "columns replications"]]
    """Of those that are kept, in pieces."""
    failures: list[Failures]
    draws: Mapping[str, Float[np.ndarray, "chains draws p"]]

    @classmethod
    def of(
        cls,
        first: int,
        table: Float[np.ndarray, "columns replications"],
        columns: Sequence[Column],
        rows_kept: int,
        raised: Iterable[Failures],
        draws: Mapping[str, np.ndarray],
    ) -> "Tally":
        sums, failures = [], list(raised)
        for column, values in zip(columns, table, strict=True):
            if column.quantity != "status":
                sums.append(Sums.of_flags(values) if column.quantity in FLAGS else Sums.of(values))
                continue
            sums.append(Sums())
            for code in np.unique(values[values > Status.INFEASIBLE]):
                if (status := Status(int(code))) != Status.RAISED:
                    places = np.flatnonzero(values == code)
                    where = len(places), first + int(places[0])
                    failures.append(Failures(column.analysis, status.name, *where, _message(status)))
        rows = [table[:, : rows_kept - first]] if first < rows_kept else []
        return cls(first, first + table.shape[1], sums, rows, merge_failures(failures), draws)

    def then(self, later: "Tally") -> "Tally":
        sums, failures = map(Sums.plus, self.sums, later.sums), merge_failures(self.failures + later.failures)
        return Tally(self.first, later.end, list(sums), self.rows + later.rows, failures, self.draws)


def joined(tallies: Iterable[Tally]) -> Tally:
    return functools.reduce(Tally.then, tallies)
