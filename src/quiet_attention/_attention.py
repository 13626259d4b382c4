"""The attention functions. Each call is checked by `prepare` and then run by `dispatch`."""

from __future__ import annotations  # torch 2.9 cannot compile the unions in a nested signature

import math
from typing import Any

import torch
from torch import Tensor

from ._backends import dispatch
from ._cache import KVCache, Step
from ._cached_step import attend_cached, split_padding
from ._core import compat, events
from ._core.call import SinkKeys
from ._core.checks import (
    Backend,
    Sink,
    Window,
    accumulation_dtype,
    check_attention_sink,
    check_device,
    check_floating,
)
from ._core.distributed import is_dtensor, map_shards
from ._core.events import Event
from ._core.nested import is_nested, map_sequences
from ._core.options import Options
from ._core.packing import Packing, make_packing
from ._core.prepare import prepare


def quiet_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    sink: Sink = 0.0,
    window: Window | None = None,
    query_offset: int | None = None,
    softcap: float | None = None,
    backend: Backend = "auto",
    sink_key: Tensor | None = None,
    sink_value: Tensor | None = None,
    cache: KVCache | None = None,
) -> Tensor:
    """`softmax1(query @ key.mT * scale + mask, sink=sink) @ value`, in place of SDPA.

    Args:
        query: (..., H, L, E).
        key: (..., G, S, E). Batch dimensions and heads broadcast.
        value: (..., G, S, Ev).
        attn_mask: Broadcasts to (..., H, L, S): bool (True attends), float (added to the logits),
            or torch's `causal_lower_right` or `causal_upper_left`. Combines with `is_causal` and `window`.
        dropout_p: Dropout on the weights, applied whenever it is above 0.
        is_causal: Hide the keys after each query's position.
        scale: Multiplies the logits, but not the sink. The default is `1 / sqrt(E)`.
        enable_gqa: Let G divide H, each KV head serving a group of query heads.
        sink: The extra logit: a float, or a tensor that is a scalar, (H,) or (..., H, L). 0 is softmax1,
            and -inf is ordinary softmax.
        window: `(left, right)` keys around each query's position, inclusive; None is unbounded.
        query_offset: Query `i` stands at key position `i + query_offset`. Decoding passes `S - L`.
        softcap: Replace each scaled logit `x` by `softcap * tanh(x / softcap)` before the mask.
        backend: "auto", or "fused", "zero_key" or "reference", each of which runs or raises.
        sink_key: (G, P, E), after any batch dimensions: P more keys for each KV head. Every query sees
            them, whatever the mask and window. The sink logit still counts beside them.
        sink_value: (G, P, Ev), their values. None is zeros.
        cache: Holds the earlier tokens, so that query, key and value are the new ones alone. `attn_mask`
            covers all the tokens so far, or is (N, 1, 1, L) for the new ones' padding, which is remembered.

    Returns:
        (..., H, L, Ev). A query that sees no key gets zeros.

    Example:
        >>> query, key, value = torch.zeros(1, 3, 8), torch.zeros(1, 3, 8), torch.ones(1, 3, 1)
        >>> quiet_attention(query, key, value, is_causal=True).flatten()  # n / (n + 1) for n equal keys
        tensor([0.5000, 0.6667, 0.7500])
    """
    options = Options(dropout_p, is_causal, scale, enable_gqa, window, softcap, backend)
    sink_keys = None if sink_key is None and sink_value is None else SinkKeys(sink_key, sink_value)  # type: ignore[arg-type]
    if cache is None:
        return prepare_and_dispatch(query, key, value, attn_mask, sink, options, query_offset, sink_keys)
    mask, padding, stands_alone = split_padding(attn_mask, query)
    step = Step(query, key, value, mask, padding, sink, sink_keys, options, query_offset, stands_alone)
    return attend_cached(cache, step)[0]


def prepare_and_dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sink: Sink,
    options: Options,
    query_offset: int | None = None,
    sink_keys: SinkKeys | None = None,
    packing: Packing | None = None,
) -> Tensor:
    """What every attention entry point calls. Unlike them, it takes `SinkKeys` with a query or a mask."""
    for tensor in (query, key, value):
        # The first test is quick, and rules out both kinds for an ordinary tensor.
        if (type(tensor) is not Tensor or tensor.is_nested) and (is_dtensor(tensor) or is_nested(tensor)):
            return _for_dtensors_or_nested(query, key, value, mask, sink, options, query_offset, sink_keys)
    call, checked = prepare(query, key, value, mask, sink, options, query_offset, sink_keys, packing)
    output = dispatch(call, options.backend, checked)
    leading = checked.leading_shape
    return output if len(leading) == 2 else output.reshape(*leading, *output.shape[2:])


def _for_dtensors_or_nested(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sink: Sink,
    options: Options,
    query_offset: int | None,
    sink_keys: SinkKeys | None,
) -> Tensor:
    """Attend with plain tensors: this rank's shard of DTensors, or each sequence of nested tensors."""
    sink_key, sink_value, sink_query, sink_mask = sink_keys or (None,) * 4
    if sink_query is not None or sink_mask is not None:
        raise ValueError(
            "sink keys with a query or a mask of their own need plain tensors, got DTensors or nested ones"
        )

    def attention(query: Any, key: Any, value: Any, mask: Any, sink: Any, *sink_kv: Any) -> Tensor:
        local_keys = None if sink_keys is None else SinkKeys(*sink_kv)
        return prepare_and_dispatch(query, key, value, mask, sink, options, query_offset, local_keys)

    if is_dtensor(query) or is_dtensor(key) or is_dtensor(value):
        return map_shards(attention, query, key, value, mask, sink, options.enable_gqa, sink_key, sink_value)
    if mask is not None:
        raise ValueError(f"attn_mask must be None with nested inputs, got {type(mask).__name__}")
    return map_sequences(
        lambda q, k, v: attention(q, k, v, None, sink, sink_key, sink_value), query, key, value
    )


def quiet_varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    sink: Sink = 0.0,
    window: Window | None = None,
    backend: Backend = "auto",
    sink_key: Tensor | None = None,
    sink_value: Tensor | None = None,
) -> Tensor:
    """`quiet_attention` within each of many documents packed end to end, laid out as for `varlen_attn`.

    Args:
        query: (Tq, H, E).
        key: (Tk, G, E).
        value: (Tk, G, Ev).
        cu_seq_q: (documents + 1,) integer offsets from 0 to Tq. Documents may be empty.
        cu_seq_k: The same, from 0 to Tk. Offsets kept on the CPU are checked without waiting for a GPU.
        max_q: At least the most queries in a document.
        max_k: At least the most keys in a document.

    The keywords are those of `quiet_attention`. A document's queries stand at the positions of its last
    keys, so `is_causal` and `window` align bottom-right, as in flash-attn and `varlen_attn`.

    Returns:
        (Tq, H, Ev).

    Example:
        >>> query, value = torch.zeros(3, 1, 8), torch.ones(3, 1, 1)
        >>> offsets = torch.tensor([0, 2, 3])  # a document of two tokens, then a document of one
        >>> quiet_varlen_attention(query, query, value, offsets, offsets, 2, 2, is_causal=True).flatten()
        tensor([0.5000, 0.6667, 0.5000])
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_floating(name, tensor)
        if tensor.ndim != 3:
            raise ValueError(f"{name} must have shape (tokens, heads, width), got {tuple(tensor.shape)}")
        if is_dtensor(tensor):
            raise TypeError(f"{name} must be a plain tensor, got a DTensor; pass its to_local()")
    packing = make_packing(cu_seq_q, cu_seq_k, max_q, max_k, query.shape[0], key.shape[0], query.device)
    options = Options(0.0, is_causal, scale, enable_gqa, window, None, backend)
    sink_keys = None if sink_key is None and sink_value is None else SinkKeys(sink_key, sink_value)  # type: ignore[arg-type]
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    return (
        prepare_and_dispatch(q, k, v, None, sink, options, 0, sink_keys, packing).squeeze(0).transpose(0, 1)
    )


def apply_sink(output: Tensor, lse: Tensor, sink: Sink = 0.0) -> Tensor:
    """`output * sigmoid(lse - sink)`: turns another kernel's softmax attention into quiet attention.

    Args:
        output: (..., H, L, Ev), from ordinary softmax over all the keys. Merge split results first.
        lse: (..., H, L), each row's log-sum-exp in natural logarithms. Either infinity marks a row
            with no key, which gets zeros.
        sink: A float, or a tensor that is a scalar, (H,) or (..., H, L).

    Raises:
        ValueError: If `output` needs a gradient and `lse` carries none, as from most fused kernels.
            The gradients of query and key would be wrong.

    Example:
        >>> output, lse = torch.ones(1, 2, 1), torch.tensor([[1.0, 3.0]]).log()
        >>> apply_sink(output, lse).flatten()
        tensor([0.5000, 0.7500])
    """
    check_floating("output", output)
    check_floating("lse", lse)
    check_device("lse", lse, output.device)
    if output.ndim < 2 or lse.shape != output.shape[:-1]:
        raise ValueError(
            "output and lse must have shapes (..., H, L, Ev) and (..., H, L), "
            f"got {tuple(output.shape)} and {tuple(lse.shape)}"
        )
    if lse.dtype != accumulation_dtype(lse.dtype):
        raise TypeError(
            f"lse must be float32 or float64, as rounding it changes the sink's share, got {lse.dtype}"
        )
    if compat.needs_grad(output) and not _carries_gradient(lse):
        raise ValueError(
            "output needs a gradient but lse carries none, so the gradients of query and key would be wrong: "
            "use quiet_attention or a kernel whose lse is differentiable, or run under torch.no_grad()"
        )
    dtype = torch.promote_types(output.dtype, lse.dtype)
    sink = check_attention_sink(sink, lse.shape, output.device, dtype)
    if isinstance(sink, Tensor) and sink.ndim > 0:
        sink = sink.flatten() if lse.ndim == 1 else sink[:, None] if sink.ndim == 1 else sink
    if events.wanted():
        return events.publish(
            lambda: Event("apply_sink", sink, _rescale(output, lse.to(dtype), sink), None, output)
        )
    return _rescale(output, lse.to(dtype), sink)


def _carries_gradient(lse: Tensor) -> bool:
    if not compat.needs_grad(lse):
        return False
    if torch.compiler.is_compiling():
        return True
    # The lse of torch's `varlen_attn` requires a gradient, but its backward discards that. So look for that
    # operator behind any views and casts.
    node = lse.grad_fn
    while node is not None and "varlen_attn" not in node.name():
        sources = [source for source, _ in node.next_functions if source is not None]
        node = sources[0] if len(sources) == 1 else None
    return node is None


def _rescale(output: Tensor, lse: Tensor, sink: Sink) -> Tensor:
    empty = lse.abs() == math.inf
    gate = (lse.masked_fill(empty, 0.0) - sink).sigmoid()
    return (output.masked_fill(empty.unsqueeze(-1), 0.0) * gate.unsqueeze(-1)).to(output.dtype)
