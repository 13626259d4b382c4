"""Compares an implementation's results with a case's answers."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ._arguments import BLOCK_SIZE, Array, RowSlices
from ._case import Case
from ._tolerances import Answer, Answers

# These results have a row for each query. The other gradients are sums over all the queries.
PER_QUERY = ("output", "grad_query")
_SMALL_CASE = 2**13  # A failure with at most this many logits keeps all its rows.
_KEPT_ROWS = 8


@dataclass(frozen=True, eq=False)
class Failure:
    """A failed case. It has either wrong numbers in `actual`, or a `fault` that needs no diagnosis."""

    case: Case
    quantity: str = "output"  # Which result is wrong: "output", "grad_NAME" or, for them all, "gradients".
    actual: Array | None = None
    answers: Answers = field(default_factory=dict)
    block: RowSlices | None = None  # Set if `actual` and its answer hold only these rows.
    fault: str | None = None
    detail: str = ""
    error: Exception | None = None
    mode: str = ""  # Set if the case failed only with gradients enabled, or only without.

    @property
    def exception_kind(self) -> str:
        """The message of fn's exception, if it raised one, without the numbers that differ by case."""
        return re.sub(r"\d+", "", self.detail) if self.fault in ("raises", "backward-raises") else ""


Verdict = Failure | float  # A case that passes gives its largest error, as a share of the tolerance.


def compare(case: Case, answers: Answers, results: Mapping[str, Array]) -> Verdict:
    """Compare the results in their order, and stop at the first that is wrong."""
    worst = 0.0
    for quantity, actual in results.items():
        ratio = answers[quantity].error_ratio(actual)
        worst = max(worst, float(ratio.max(initial=0.0)))
        if worst > 1:
            # A fault's model can predict a sum over the queries only from all the rows, so more are kept.
            limit = _SMALL_CASE if quantity in PER_QUERY else BLOCK_SIZE
            if case.op == "softmax1" or _logit_count(case) <= limit:
                return Failure(case, quantity, actual, answers)
            # Of a long case only a few rows are kept, so that diagnosis stays small and quick.
            rows = _rows_around_worst(ratio)
            actual, *answer = (np.array(array[rows]) for array in (actual, *answers[quantity]))
            return Failure(case, quantity, actual, {quantity: Answer(*answer)}, rows)
    return worst


def _logit_count(case: Case) -> int:
    return math.prod(case.arguments["query"].shape[:-1]) * case.arguments["key"].shape[2]


def _rows_around_worst(ratio: Array) -> RowSlices:
    """A few rows of one batch, with all its heads. The gradient of a sink or a shared mask is kept whole."""
    if ratio.ndim != 4:
        return tuple(slice(0, size) for size in ratio.shape)
    _, heads, length, _ = ratio.shape
    batch, _, row, _ = map(int, np.unravel_index(ratio.argmax(), ratio.shape))
    first = max(min(row - _KEPT_ROWS // 2, length - _KEPT_ROWS), 0)
    return slice(batch, batch + 1), slice(0, heads), slice(first, min(first + _KEPT_ROWS, length))
