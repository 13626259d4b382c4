"""Attention that is written out as matmul, softmax, matmul: which of a block's softmax calls it is.

A block's layout is plain JSON, so that it can be pickled and saved as it is:

    {"calls": [{"ndim": 4, "dim": 3, "product": true, "site": "forward+7", "attends": true,
                "heads": [[1, 12, "whole"]]}]}

`calls` has an entry for each softmax that the example reached, with the rank of its input and the dimension
that it normalises. `product` says whether it came straight after a product of activations. `site` is the
function that calls it and the line within that function. Conversions from before 0.4.0 lack those two.

`heads` lists `[dimension, count, layout]` for each dimension that holds
heads: it is empty for a single head, and null where the heads could not be told. A dimension holds only
heads ("whole"), or the batch too, with heads varying fastest ("inner") or slowest ("outer").
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._sinks import settings_of
from .._trace.stack import Line

PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum", "mm", "mv")


def softmax_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, int, Any] | None:
    """The input, dimension and dtype, if `func` is one of the three usual spellings of softmax."""
    if not (func is Tensor.softmax or func is torch.softmax or func is nn.functional.softmax):
        return None
    logits = args[0] if args else kwargs.get("input")
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    if not isinstance(logits, Tensor) or logits.ndim == 0 or "out" in kwargs:
        return None
    if dim is None:  # This is what F.softmax chooses.
        dim = 0 if logits.ndim in (1, 3) else 1
    dtype = args[-1] if len(args) > 2 and isinstance(args[-1], torch.dtype) else kwargs.get("dtype")
    return logits, dim + logits.ndim if dim < 0 else dim, dtype


def follows_product(name: str, args: Sequence[Any], before: bool) -> bool:
    """Whether the latest product is one of activations, once the function of this name has run.

    A matrix of weights has two dimensions, so factors that both have more are taken for activations. Scores
    must not be shifted by their maximum, so that ends them as a linear layer does.
    """
    if name in PRODUCTS:
        return all(x.ndim > 2 for x in args[-2:] if isinstance(x, Tensor))
    return before and name not in ("linear", "scaled_dot_product_attention", "amax", "max")


def site_name(line: Line) -> str:
    code, number = line
    return f"{code.co_name}+{number - code.co_firstlineno}"


def signature(call: dict[str, Any], product: bool = False) -> tuple[int, int, bool]:
    """What tells one call from another where their sites are unknown, as they are in compiled code."""
    return call["ndim"], call["dim"], call.get("product", product)


def agree(calls: list[dict[str, Any]]) -> bool:
    return all((x["attends"], x["heads"]) == (calls[0]["attends"], calls[0]["heads"]) for x in calls)


def without_repeats(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A loop's calls need one entry, unless only their order could tell them from another call."""
    kept: list[dict[str, Any]] = []
    for call in calls:
        if call not in kept or not agree([x for x in calls if signature(x) == signature(call)]):
            kept.append(call)
    return kept


def is_written_out(layout: dict[str, Any] | None) -> bool:
    return layout is not None and any(call["attends"] for call in layout["calls"])


def heads_of(layout: dict[str, Any]) -> int | None:
    """The number of heads, if every attention of the block has the same."""
    each = [call["heads"] for call in layout["calls"] if call["attends"]]
    counts = {None if heads is None else math.prod(count for _, count, _ in heads) for heads in each}
    return counts.pop() if len(counts) == 1 else None


def broadcast_by_head(values: Tensor, heads: list[list[Any]], shape: Sequence[int]) -> Tensor | None:
    """One value a head, laid out to broadcast against logits of this shape. None if they do not fit."""
    if math.prod([count for _, count, _ in heads]) != len(values):
        return None
    sizes = [1] * len(shape)
    for dim, count, _ in heads:
        sizes[dim] = count
    values = values.reshape(sizes)
    for dim, count, layout in heads:
        if shape[dim] % count != 0 or (layout == "whole" and shape[dim] != count):
            return None
        if layout != "whole":  # Repeat the values for each sequence that shares this dimension.
            place = dim if layout == "inner" else dim + 1
            stretched = [-1] * (len(shape) + 1)
            stretched[place] = shape[dim] // count
            values = values.unsqueeze(place).expand(stretched).flatten(dim, dim + 1)
    return values


def head_index(block: nn.Module, shape: Sequence[int]) -> Tensor | None:
    """The head of each row of a converted block's logits, to broadcast against them, where it is known."""
    settings = settings_of(block)
    if settings is None or settings.softmax is None or (count := heads_of(settings.softmax)) is None:
        return None
    for call in settings.softmax["calls"]:
        if call["attends"] and call["ndim"] == len(shape):
            return broadcast_by_head(torch.arange(count), call["heads"], shape)
    return None
