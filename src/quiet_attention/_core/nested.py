"""Attention over nested tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .options import RawCall


def map_sequences(attention: Callable[[RawCall], Tensor], raw: RawCall) -> Tensor:
    """Call `attention` on each sequence of nested (B, H, ragged, E) inputs."""
    query: Any = raw.query
    if not all(isinstance(x, Tensor) and x.is_nested and x.size(0) == query.size(0) for x in raw[:3]):
        raise ValueError("query, key and value must all be nested, with one batch size, if any of them is")
    if raw.mask is not None:
        raise ValueError(f"attn_mask must be None with nested inputs, got {type(raw.mask).__name__}")
    sequences = zip(*(x.unbind() for x in raw[:3]), strict=True)
    outputs = [attention(raw._replace(query=q, key=k, value=v)) for q, k, v in sequences]
    if query.layout != torch.jagged:
        return torch.nested.as_nested_tensor(outputs)
    if query.lengths() is not None:
        raise ValueError("a jagged query must have no holes, got one with lengths; call contiguous() on it")
    tokens = torch.cat([output.transpose(0, -2) for output in outputs])
    # Jagged tensors can be added only if they share one offsets tensor, as a residual connection needs.
    return torch.nested.nested_tensor_from_jagged(tokens, query.offsets()).transpose(1, -2)
