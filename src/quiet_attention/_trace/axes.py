"""Follows one axis of a tensor, such as a projection's features, through views, copies and broadcasts.

Sizes cannot tell axes apart: there may be as many queries as features, or as many heads as sequences.
So an axis is known by the strides that it covers, which every view of the same storage shares.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

# An axis is a few ranges of strides, in bytes. One of n elements that lie s bytes apart is ((s, s * n),).
Spans = tuple[tuple[int, int], ...]


class Part(NamedTuple):
    """The share that an axis has of one dimension: `size` places, which lie `inner` elements apart."""

    dim: int
    size: int
    inner: int = 1


def parts(tensor: Tensor, spans: Spans) -> list[Part]:
    """Where an axis lies among this view's dimensions."""
    found = []
    for dim, size in enumerate(tensor.shape):
        step = tensor.stride(dim) * tensor.itemsize
        for low, high in spans if step else ():
            low, high = max(low, step), min(high, step * size)
            if high >= 2 * low:
                found.append(Part(dim, high // low, low // step))
    return found


def spans_of(tensor: Tensor, shares: Iterable[Part]) -> Spans:
    """The inverse of `parts`."""
    merged: list[tuple[int, int]] = []
    steps = ((tensor.stride(x.dim) * tensor.itemsize * x.inner, x.size) for x in shares if x.size > 1)
    for step, size in sorted(steps):
        low = merged.pop()[0] if merged and merged[-1][1] == step else step
        merged.append((low, step * size))
    return tuple(merged)


def size(spans: Spans) -> int:
    return math.prod(high // low for low, high in spans)


def of_dim(tensor: Tensor, dim: int) -> Spans:
    return spans_of(tensor, [Part(dim, tensor.shape[dim])])


def covers(tensor: Tensor, spans: Spans | None, dim: int) -> bool:
    return any(part.dim == dim % tensor.ndim for part in parts(tensor, spans or ()))


def in_result(tensor: Tensor, spans: Spans, result: Tensor, *, may_resize: bool) -> Spans | None:
    """The same axis in an operator's result, or None if it is gone. `may_resize` is for `cat` or `topk`."""
    shares = []
    for part in parts(tensor, spans):
        dim = part.dim + result.ndim - tensor.ndim
        if result.shape[dim] == tensor.shape[part.dim]:
            shares.append(part._replace(dim=dim))
        elif may_resize and part.size == tensor.shape[part.dim]:
            shares.append(Part(dim, result.shape[dim]))
        else:
            return None
    return spans_of(result, shares)
