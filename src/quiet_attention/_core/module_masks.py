"""`nn.MultiheadAttention`'s masks, in the form that an attention call takes."""

import math

import torch
from torch import Tensor

from . import compat
from .checks import check_device, check_integer, is_causal_bias
from .host_cache import read_on_host


def resolve_causality(
    query: Tensor, key: Tensor, attn_mask: Tensor | None, is_causal: bool, offset: int | None
) -> tuple[bool, int | None]:
    """The `is_causal` and `query_offset` to attend with, given those that the module was called with."""
    if offset is not None:
        return is_causal, check_integer("query_offset", offset)
    queries, keys = query.shape[2], key.shape[2]
    if not is_causal:
        return False, None
    if queries >= keys:
        if attn_mask is not None and torch.jit.is_tracing():
            # The trace may later get more keys than queries. Aligned bottom-right, `is_causal` then hides no
            # key that a causal `attn_mask` shows.
            return True, (keys - queries).clamp(min=0)  # type: ignore[attr-defined]
        return True, None
    if attn_mask is None:
        raise ValueError(
            f"is_causal=True is ambiguous with {queries} queries and {keys} keys: pass query_offset, "
            f"{keys - queries} if the queries are the last positions or 0 if they are the first"
        )
    return False, None  # As in the stock module, `is_causal` is then only a hint about the mask.


def additive_mask(
    mask: Tensor | None, query: Tensor, keys: int | None, is_causal: bool, offset: int | None
) -> Tensor | None:
    """`attn_mask`, in which True is blocked, as an additive mask for (N, H, L, S).

    `keys` is None with a cache, which checks the number of columns itself.
    """
    if mask is None:
        return None
    if is_causal_bias(mask):
        raise TypeError("attn_mask must be a tensor, got a CausalBias; pass is_causal=True and query_offset")
    batch, heads, queries, _ = query.shape
    columns = _check_mask("attn_mask", mask, query, keys, (queries,), (batch * heads, queries))
    if mask.ndim == 3:
        return _additive(mask, query).reshape(batch, heads, queries, columns)
    if is_causal and keys is None and mask.shape == (1, 1) and offset != 0:  # It is for one new token alone.
        return None
    fits = keys is not None or (not compat.tracing() and columns == (offset or 0) + queries)
    is_redundant = is_causal and fits and _hides_only_the_future(mask, offset or 0)
    return None if is_redundant else _additive(mask, query)


def additive_padding(padding: Tensor | None, key: Tensor, keys: int | None, batched: bool) -> Tensor | None:
    """`key_padding_mask` as an additive (N, S). It goes with `key`'s rows, dtype and device."""
    if padding is None:
        return None
    _check_mask("key_padding_mask", padding, key, keys, (key.shape[0],) if batched else ())
    return _additive(padding if batched else padding.unsqueeze(0), key)


def merged_mask(attn_mask: Tensor | None, padding: Tensor | None) -> Tensor | None:
    if padding is None:
        return attn_mask
    padding = padding[:, None, None]
    return padding if attn_mask is None else attn_mask + padding


def _check_mask(name: str, mask: Tensor, query: Tensor, keys: int | None, *rows: tuple[int, ...]) -> int:
    """Check a mask that may have any of these rows, and return its number of columns."""
    check_device(name, mask, query.device)
    columns = (mask.shape or (0,))[-1] if keys is None else keys
    shapes = [(*x, columns) for x in rows]
    if not any(mask.ndim == len(shape) and mask.shape == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {tuple(mask.shape)}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or floating-point, got {mask.dtype}")
    return columns


def _additive(mask: Tensor, query: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.where(mask, -math.inf, query.new_zeros(()))
    return mask if mask.dtype in (query.dtype, torch.float32) else mask.to(query.dtype)


def _hides_only_the_future(mask: Tensor, diagonal: int) -> bool:
    """Whether `is_causal` makes the mask redundant.

    `nn.TransformerEncoder` passes both, and flash attention can run only if the mask is dropped.
    """
    if compat.tracing() or compat.transforming() or compat.forward_mode() or compat.needs_grad(mask):
        return False
    causal = read_on_host(f"causal {diagonal}", lambda: not mask.tril(diagonal).any(), mask)
    if causal and compat.capturing(mask.device):
        compat.assert_in_graph(
            ~mask.tril(diagonal).any(), "attn_mask must hide only the future, as at warm-up"
        )
    return bool(causal)
