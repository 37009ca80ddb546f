"""What the shards say about one cell."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxel.studies.storage.columns import JOINT, UNMIXED, Column
from jaxel.studies.storage.manifest import CellRecord
from jaxel.studies.storage.shards import Shard
from jaxel.studies.storage.sums import Sums
from jaxel.studies.storage.tally import Tally, joined


class StoredCell:
    def __init__(self, record: CellRecord, shards: Sequence[Shard]) -> None:
        self.record, self._shards = record, shards
        self.replications = sum(shard.end - shard.first for shard in shards)
        nothing = Tally(0, 0, [Sums()] * len(record.columns), [], [], {})
        total = joined([nothing, *map(Shard.tally, shards)])
        self.sums, self.failures = dict(zip(record.columns, total.sums, strict=True)), total.failures

    def parameters(self, analysis: str) -> list[str]:
        names = dict.fromkeys(column.parameter for column in self.sums if column.analysis == analysis)
        return sorted(filter(None, names), key=lambda name: name == JOINT)

    def unmixed(self, analysis: str) -> int | None:
        """The replications whose draws failed their diagnostic, if the analysis has draws."""
        sums = self.sums.get(Column(analysis, JOINT, UNMIXED))
        return None if sums is None else int(sums.powers[1])

    def kept(self, column: Column) -> Float[np.ndarray, " kept"]:
        """NaN where the analysis failed."""
        parts = (shard.read([column.label])[0].cast("float64").to_numpy() for shard in self._shards)
        return np.concatenate([[], *parts])

    def rows(self) -> pd.DataFrame:
        labels = ["replication", *(column.label for column in self.sums)]
        frames = [shard.read(labels).to_pandas() for shard in self._shards]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=labels)

    def draws(self, analysis: str) -> Float[np.ndarray, "chains draws p"] | None:
        """They are kept only for a table that is analysed once."""
        if self.record.replications != 1 or not self._shards:
            return None
        found = self._shards[0].read([f"{analysis}/draws"])
        return np.array(found[0][0].as_py()) if found.num_columns else None
