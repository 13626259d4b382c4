"""The attention functions. Each packs its arguments into a `RawCall`, which `_backends.attend` runs."""

import math

import torch
from torch import Tensor

from ._backends import attend
from ._cache import KVCache
from ._cached_step import attend_cached, step_of
from ._core import compat, events
from ._core.call import sink_keys_of
from ._core.checks import Backend, Sink, Window, check_attention_sink, check_device, check_floating
from ._core.distributed import is_dtensor
from ._core.events import Event
from ._core.options import Options, RawCall
from ._core.packing import make_packing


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
    raw = RawCall(
        query, key, value, attn_mask, sink, options, query_offset, sink_keys_of(sink_key, sink_value)
    )
    return attend(raw) if cache is None else attend_cached(cache, step_of(raw))[0]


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
    packing = make_packing(cu_seq_q, cu_seq_k, (query.shape[0], key.shape[0], max_q, max_k), query.device)
    options = Options(0.0, is_causal, scale, enable_gqa, window, None, backend)
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    raw = RawCall(q, k, v, None, sink, options, 0, sink_keys_of(sink_key, sink_value), packing)
    return attend(raw).squeeze(0).transpose(0, 1)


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
    if lse.itemsize < 4:
        raise TypeError(
            f"lse must be float32 or float64, as rounding it changes the sink's share, got {lse.dtype}"
        )
    if compat.needs_grad(output) and not _carries_gradient(lse):
        raise ValueError(
            "output needs a gradient but lse carries none, so the gradients of query and key would be wrong: "
            "use quiet_attention or a kernel whose lse is differentiable, or run under torch.no_grad()"
        )
    lse = lse.to(torch.promote_types(output.dtype, lse.dtype))
    sink = check_attention_sink(sink, lse.shape, output.device, lse.dtype)
    if isinstance(sink, Tensor) and sink.ndim > 0:
        sink = sink.flatten() if lse.ndim == 1 else sink[:, None] if sink.ndim == 1 else sink
    if events.wanted():
        return events.publish(lambda: Event("apply_sink", sink, _rescale(output, lse, sink), None, output))
    return _rescale(output, lse, sink)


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
