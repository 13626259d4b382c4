"""Reads a failing kernel's weights, and says which keys it saw and what sink it applied.

With one-hot values, a kernel's output is its weights. With queries of zero its logits are equal, so every
key that it sees gets a weight, and what the keys leave is the sink's.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ._arguments import Array
from ._builders import rng_for
from ._case import Case, oracle_of, roundoff
from ._oracle import AttentionOracle

RunKernel = Callable[[Case], Array | None]  # It gives the kernel's output, or None if that is no array.

_MOST_CALLS, _MOST_LOGITS = 80, 2**20
_ROWS, _COLUMNS = 8, 16  # These are the most that a picture shows.
_NOTICEABLE = 1e-4  # A key that should get less weight than this may be lost to underflow.


class Probe(NamedTuple):
    fault: str | None  # It is set if the kernel saw other keys than it should.
    sentence: str
    picture: list[str]


def read_weights(call: RunKernel, case: Case) -> Probe | None:
    """What the weights show. The result is None if they cannot be read, or if they are right."""
    if case.op != "attention":
        return None
    query, value = np.zeros_like(case.arguments["query"]), case.arguments["value"]
    keys, width = value.shape[2:]
    if not (0 < keys <= _MOST_CALLS * width and 0 < query[..., 0].size * keys <= _MOST_LOGITS):
        return None

    def output_for(values: Array) -> Any:
        inputs = {**case.arguments, "query": query, "value": np.broadcast_to(values, value.shape)}, None
        return call(replace(case, _make=lambda: inputs))

    # Each call reads as many keys as a value has columns.
    parts = [output_for(np.eye(keys, width, -first)) for first in range(0, keys, width)]
    mixed = output_for(others := rng_for("probe").uniform(-1, 1, (keys, width)))
    if any(x is None or not np.isfinite(x).all() for x in (*parts, mixed)):
        return None
    actual, right = np.concatenate(parts, 3)[..., :keys], oracle_of(case, query=query)
    if np.abs(actual @ others - mixed).max() > 0.05 * np.abs(mixed).max():
        return None  # These are not its weights. The kernel mishandles values, as by swapping their columns.
    assert isinstance(right, AttentionOracle)
    dropped, seen = (actual == 0) & (right.weights > _NOTICEABLE), (actual != 0) & (right.logits == -np.inf)
    if not (actual.any() and (dropped | seen).any()):  # An output of zeros says nothing of keys.
        return _read_sink(actual, right, case.dtype)
    head = np.unravel_index((dropped | seen).any((2, 3)).argmax(), actual.shape[:2])
    visible, offset = right.logits[head] > -np.inf, case.arguments.get("query_offset")
    sentences = [
        f"{_which_keys(wrong[head], among, right.distance, offset)} are {verb}"
        for wrong, among, verb in ((dropped, visible, "dropped"), (seen, ~visible, "wrongly seen"))
        if wrong[head].any()
    ]
    fault = "keys-dropped" if dropped[head].any() else "keys-wrongly-seen"
    return Probe(fault, ", and ".join(sentences), _picture(actual[head] != 0, visible, head))


def _which_keys(wrong: Array, among: Array, distance: Array, offset: int | None) -> str:
    """Name the `wrong` keys, (L, S), by a range of places or distances that holds no other of `among`."""
    position = np.broadcast_to(np.arange(wrong.shape[1]), wrong.shape)
    if offset is not None and (wrong == (among & (position < offset))).all():
        return "the keys before the offset"
    for values, words in ((distance, "{} from their query"), (position, "positions {}")):
        low, high = values[wrong].min(), values[wrong].max()
        if (wrong == (among & (values >= low) & (values <= high))).all():
            sign = "+" if values is distance else ""
            span = f"{low:{sign}}" if low == high else f"{low:{sign}} to {high:{sign}}"
            return f"the keys at {words.format(span)}"
    return "some keys"


def _read_sink(actual: Array, right: AttentionOracle, dtype: str) -> Probe | None:
    """The sink that would leave the keys this much weight, in the row where that is furthest from right."""
    kept, expected = actual.sum(3), right.weights.sum(3)
    row = np.unravel_index(np.abs(kept - expected).argmax(), kept.shape)
    noise = 8 * max(roundoff(dtype), 1e-6)
    if abs(kept[row] - expected[row]) <= noise or not 0 < kept[row] <= 1 + noise:
        return None
    sink = right.replace(sink=-np.inf).lse[row][0] + np.log(1 / kept[row] - 1)
    applied = "no sink" if kept[row] > 1 - noise else f"a sink of {sink:.3g}"
    return Probe(None, f"query {row[2]} of head {row[1]} got {applied}, for {right.sink[row][0]:.3g}", [])


def _picture(actual: Array, right: Array, head: tuple[np.intp, ...]) -> list[str]:
    """Both maps of one head side by side, from just before their first difference."""
    row, column = np.argwhere(actual != right)[0]
    top = max(min(row - 1, len(right) - _ROWS), 0)
    left = max(min(column - _COLUMNS // 2, right.shape[1] - _COLUMNS), 0)
    sides = [
        [" ".join(".x"[int(x)] for x in keys) for keys in y[top : top + _ROWS, left : left + _COLUMNS]]
        for y in (actual, right)
    ]
    width = max(len(sides[0][0]), len("your kernel")) + 4
    title = f"batch {head[0]}, head {head[1]}, from query {top} and key {left}; x is a key that is seen"
    rows = zip(["your kernel", *sides[0]], ["the reference", *sides[1]], strict=True)
    return [title, *(f"  {ours:{width}}{theirs}" for ours, theirs in rows)]
