"""The names and descriptions of all faults, and those faults that show only as NaN or inf.

The faults that give wrong finite numbers are in `_fault_models.py`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ._arguments import Array
from ._case import Case, max_finite
from ._fault_models import MODELLED_FAULTS
from ._oracle import Oracle, finite_or_zero, row_max


class NonFiniteFault(NamedTuple):
    """A fault that shows only as NaN or inf, so it is known by the rows in which those appear."""

    name: str
    description: str
    rows: Callable[[Case, Oracle], Array]  # Marks the rows that the fault would spoil.
    gives_zeros: bool = False  # It may also leave 0, from a division by inf.


def _exp_limit(case: Case) -> float:
    """The least argument at which exp may overflow, in this dtype or in float32."""
    return math.log(min(max_finite(case.dtype), max_finite("float32")))


def _nothing_in_the_row(case: Case, correct: Oracle) -> Array:
    return correct.max_logit == -np.inf


def _first_tile_hidden(case: Case, correct: Oracle) -> Array:
    return (correct.logits[..., :1] == -np.inf).any(-1, keepdims=True) & (row_max(correct.logits) > -np.inf)


def _sink_far_above(case: Case, correct: Oracle) -> Array:
    return correct.sink - row_max(correct.logits) > _exp_limit(case)


def _far_from_zero(case: Case, correct: Oracle) -> Array:
    return np.abs(finite_or_zero(correct.max_logit)) > _exp_limit(case)


def _nan_elsewhere(case: Case, correct: Oracle) -> Array:
    return np.full(correct.sink.shape, not (correct.logits < np.inf).all())


NON_FINITE_FAULTS = [
    NonFiniteFault("empty-row-nan", "no visible key and a sink of -inf give NaN, not 0", _nothing_in_the_row),
    NonFiniteFault(
        "max-omits-sink",
        "the max leaves out the sink: a row with no visible key, or with none near the sink, overflows",
        _sink_far_above,
        gives_zeros=True,
    ),
    NonFiniteFault(
        "no-max-shift", "the max is not subtracted, so exp overflows", _far_from_zero, gives_zeros=True
    ),
    NonFiniteFault("hidden-tile-nan", "a row whose first keys are hidden gives NaN", _first_tile_hidden),
    NonFiniteFault("nan-spreads", "a NaN or inf in one row spreads to other rows", _nan_elsewhere),
]

DESCRIPTIONS = {
    **{fault.name: fault.description for fault in MODELLED_FAULTS},
    **{fault.name: fault.description for fault in NON_FINITE_FAULTS},
    # These are seen while a case runs, and need no diagnosis.
    "input-overwritten": "an input is overwritten",
    "assumes-contiguous": "strides are mishandled: the same values pass when they are contiguous",
    "reads-unused-slots": "NaN in the cache's slots past the last query reaches the output",
    "wrong-type": "the result is not a tensor (if it is a tuple, wrap fn to return the output alone)",
    "wrong-shape": "the output has the wrong shape",
    "wrong-dtype": "the output has the wrong dtype",
    "wrong-device": "the output is on the wrong device",
    "no-backward": "the output carries no gradient (for an inference kernel, pass backward=False)",
    "empty-input": "an empty dimension raises an exception",
    "raises": "fn raises an exception (leave out unsupported calls with features, dtypes or skip)",
    "backward-raises": "the backward pass raises an exception (for an inference kernel, pass backward=False)",
    # These describe wrong numbers that no known fault explains.
    "keys-dropped": "keys that a query should see get no weight",
    "keys-wrongly-seen": "keys that should be hidden get some weight",
    "nan-hidden": "a NaN logit does not make its row NaN",
    "imprecise": "the output is near but too far off: a step in lower precision, or a stray epsilon",
    "wrong-denominator": "the weights are in the right proportions but their denominator is wrong",
    "not-finite": "the result holds NaN or inf, and no known fault explains it",
    "wrong-output": "the output is wrong, and no known fault explains it",
    "wrong-gradient": "the output is right but a gradient is wrong",
}
