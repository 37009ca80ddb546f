"""Whether enough distinct candidates carry the weight to say anything about uncertainty."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxel.runtime.precision import AnyArray, numpy_for
from jaxel.weighted.result import WeightedEstimate

WHOLE_INTERVAL = 0.975  # A value with this much of the weight is both ends of the 95% interval.

_SMALLEST_ESS = 5
_SMALLEST_ESS_OF_A_SCALAR = 1.05


def squared_totals(rows: Float[AnyArray, "m *p"], weights: Float[AnyArray, " m"]) -> Any:
    """The sum, over distinct rows, of the square of each one's total weight."""
    numpy, rows = numpy_for(rows, weights), rows.reshape(len(rows), -1)
    order = numpy.lexsort(rows.T)
    rows, weights = rows[order], weights[order]
    is_first, earlier = numpy.append(True, (rows[1:] != rows[:-1]).any(1)), weights.cumsum() - weights
    in_earlier_copies = earlier - numpy.maximum.accumulate(numpy.where(is_first, earlier, 0))
    return (weights * (weights + 2 * numpy.where(is_first, 0, in_earlier_copies))).sum()


def judged(result: WeightedEstimate, may_have_ties: bool) -> WeightedEstimate:
    """With tied candidates counted once in `ess`, and with no `sd` if the weight has collapsed."""
    numpy, weights, ess = numpy_for(result), result.weights, result.ess
    entries = result.candidates.reshape(len(weights), -1)
    collapsed = result.collapsed
    if may_have_ties:
        # Sorting is dear, and in a large sample most weights are 0. Only NumPy can leave them out.
        kept = weights > 0 if numpy is np else slice(None)
        ess = 1 / squared_totals(entries[kept], weights[kept])
        as_the_best = entries == entries[weights.argmax()]
        collapsed |= (((weights[:, None] * as_the_best).sum(0) > WHOLE_INTERVAL) & ~as_the_best.all(0)).any()
    collapsed |= ess < (_SMALLEST_ESS if entries.shape[1] > 1 else _SMALLEST_ESS_OF_A_SCALAR)
    return dataclasses.replace(
        result, sd=numpy.where(collapsed, np.nan, result.sd), ess=ess, collapsed=collapsed
    )
