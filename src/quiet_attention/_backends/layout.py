"""The memory layout of an output. SDPA gives it the query's, on which programs count to `view` it."""

import torch
from torch import Tensor

from .._core import compat


def empty_like_query(query: Tensor, width: int) -> Tensor:
    """An uninitialised (B, H, L, width) tensor with the query's layout."""
    shape = (*query.shape[:3], width)
    return torch.empty_permuted(shape, _order(query), dtype=query.dtype, device=query.device)


def laid_out_like(query: Tensor, output: Tensor) -> Tensor:
    """The output with the query's layout. It is copied if it has another."""
    order = _order(query)
    output, must_copy = output.permute(order), compat.exporting()  # An exporter may change SDPA's layout.
    output = output.clone(memory_format=torch.contiguous_format) if must_copy else output.contiguous()
    return output.permute([order.index(axis) for axis in range(4)])


def _order(query: Tensor) -> list[int]:
    """The axes from the outermost to the innermost. An axis with a stride of 0 stays in place."""
    order, strides = [0, 1, 2, 3], query.stride()
    for place in (0, 1, 0):  # This is a bubble sort, since `sorted` cannot take symbolic strides.
        outer, inner = strides[order[place]], strides[order[place + 1]]
        if compat.statically_true(outer > 0) and compat.statically_true(outer < inner):
            order[place], order[place + 1] = order[place + 1], order[place]
    return order
