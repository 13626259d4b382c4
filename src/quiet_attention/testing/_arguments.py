"""The references' arguments: how they become NumPy arrays, are checked, and are split into blocks of rows."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._core.call import sink_keys_of
from .._core.checks import check_integer
from .._core.options import Options, RawCall, check_arguments

Array = NDArray[Any]
Arrays = dict[str, Array]
RowSlices = tuple[slice, ...]  # A range of each batch dimension, of the heads and of the queries.

BLOCK_SIZE = 2**20  # How many logits are held at once.
KEYS_AND_VALUES = ("key", "value", "sink_key", "sink_value")
_OPTIONAL_ARRAYS = ("attn_mask", "sink_key", "sink_value")


class AttentionArguments:
    """The checked arguments of `reference_attention`.

    Each query's row is independent of the others, so a large call is computed one block of rows at a time.
    """

    def __init__(self, query: Any, key: Any, value: Any, sink: Any = 0.0, **others: Any) -> None:
        given = {"query": query, "key": key, "value": value, "sink": as_sink(sink)}
        given |= {x: array for x in _OPTIONAL_ARRAYS if (array := others.pop(x, None)) is not None}
        self.arrays = {k: as_float64(k, x) if k != "attn_mask" else _as_mask(x) for k, x in given.items()}
        others |= {flag: bool(others.get(flag)) for flag in ("is_causal", "enable_gqa")}  # NumPy's are fine.
        offset, options = others.pop("query_offset", None), Options(**others)
        # The library's own checks judge the arguments, by tensors that have their shapes and no values.
        blank = {name: torch.empty(x.shape, device="meta") for name, x in self.arrays.items()}
        tensors: Any = map(blank.get, ("query", "key", "value", "attn_mask", "sink"))
        sink_keys = sink_keys_of(blank.get("sink_key"), blank.get("sink_value"))
        batch = check_arguments(RawCall._make((*tensors, options, offset, sink_keys, None))).leading_shape
        if options.dropout_p != 0:
            raise ValueError(f"dropout_p must be 0, as the reference draws nothing; got {options.dropout_p}")
        self.shapes = {name: array.shape for name, array in self.arrays.items()}
        if self.shapes["sink"] not in ((), batch[-1:]):
            raise ValueError(f"sink must be a scalar or have shape {batch[-1:]}, got {self.shapes['sink']}")

        (queries, width), self.key_length = self.shapes["query"][-2:], self.shapes["key"][-2]
        self.scale = max(width, 1) ** -0.5 if options.scale is None else float(options.scale)
        self.query_offset = 0 if offset is None else check_integer("query_offset", offset)
        self.options = options._replace(softcap=None if options.softcap is None else float(options.softcap))
        self.rows = (*batch, queries)
        self.shapes["output"] = (*self.rows, self.shapes["value"][-1])

    def blocks(self) -> Iterator[RowSlices]:
        """Cover the rows with blocks of about BLOCK_SIZE logits, taking queries first and then heads."""
        width = self.shapes["query"][-1] + self.shapes["value"][-1]
        room, spans = BLOCK_SIZE // max(self.key_length, width, 1), []
        for axis, size in enumerate(reversed(self.rows)):
            # A block has all the heads or a single one, so that it never holds parts of two GQA groups.
            one_head = axis == 1 and self.options.enable_gqa and room < size
            step = 1 if one_head else max(room, 1)
            spans.append([slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)])
            # A head's keys and values take as much room as `width` rows of logits, even for a single query.
            room //= max(size, width if axis == 0 else 1, 1)
        return itertools.product(*reversed(spans))

    def view(self, name: str, array: Array, block: RowSlices) -> Array:
        """The part that belongs to `block` of an array that is shaped like the argument or result `name`."""
        array = array[..., None, None] if name == "sink" else np.atleast_2d(array)
        # A broadcast or grouped dimension is smaller than the rows' own, so its range is scaled down.
        index = [
            slice(span.start * size // max(whole, 1), -(-span.stop * size // max(whole, 1)))
            for span, whole, size in zip(block[::-1], self.rows[::-1], array.shape[-2::-1], strict=False)
        ]
        if name in KEYS_AND_VALUES:
            index[0] = slice(None)  # Every block of queries reads all the keys.
        return array[tuple(index[::-1])]

    def accumulate(self, totals: dict[str, Array], block: RowSlices, results: Mapping[str, Array]) -> None:
        """Add one block's output and gradients, by name, into `totals`, which may start empty."""
        for name, array in results.items():
            if name not in totals:
                totals[name] = np.zeros(self.shapes[name])
            self.view(name, totals[name], block)[...] += array


def as_float64(name: str, value: Any) -> Array:
    return _as_array(name, value).astype(np.float64, copy=False)


def as_sink(value: Any) -> Array:
    sink = as_float64("sink", value)
    if not (sink < np.inf).all():
        raise ValueError(f"sink must be finite or -inf, got {sink}")
    return sink


def as_grad_output(value: Any, shape: tuple[int, ...]) -> Array:
    grad_output = as_float64("grad_output", value)
    if grad_output.shape != shape:
        raise ValueError(f"grad_output must have the output's shape {shape}, got {grad_output.shape}")
    return grad_output


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        if type(value).__name__ == "CausalBias":
            raise TypeError(f"{name} is a CausalBias, which holds no values: pass is_causal and query_offset")
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {type(value).__name__} of dtype {array.dtype}")
    return array


def _as_mask(value: Any) -> Array:
    mask = _as_array("attn_mask", value)
    if mask.dtype.kind not in "bf":
        raise TypeError(f"attn_mask must be bool or floating point, got dtype {mask.dtype}")
    return mask if mask.dtype == bool else mask.astype(np.float64, copy=False)
