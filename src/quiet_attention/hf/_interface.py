"""Attention for transformers' `AttentionInterface`, computed as a model's eager path defines it.

`read_call` turns what a layer passes into a `LayerCall`, and `attend_layer` computes that. Together they
are `attn_implementation="fused_sinks"`, which keeps no state and needs no patch. A converted model changes
the `LayerCall` between the two, in `_converted.py`.
"""

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from .. import _backends
from .._core import compat
from .._core.band import FULL, Band, combine
from .._core.call import Call, SinkKeys
from .._core.checks import Backend, Sink, Window, accumulation_dtype
from .._core.options import Options, RawCall
from .._core.packing import Packing, make_packing
from .._core.prepare import prepare
from . import _masks

FUSED_SINKS = "fused_sinks"  # No name may hold "flash" or "sdpa", which transformers treats specially.

# This is private to transformers. Without it, weights are returned only to a layer that asks for them.
_COLLECTOR: Any = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)


class LayerCall(NamedTuple):
    """What one layer attends to. A query sees the keys that `mask`, `band` and `packing` all allow."""

    query: Tensor  # (B, H, L, E)
    key: Tensor  # (B, G, S, E)
    value: Tensor  # (B, G, S, Ev)
    mask: Tensor | None
    band: Band
    packing: Packing | None  # It counts the rows end to end. With it there is no mask and no bias.
    bias: Tensor | None  # It is added to the logits.
    sink: Sink  # The architecture's own, or -inf if the layer has none.
    dropout: float
    scale: float | None
    softcap: float | None
    is_asked: bool  # The layer asks for the weights.
    is_collected: bool  # The model collects the weights with a hook.
    backend: Backend = "auto"
    sink_keys: SinkKeys | None = None

    def needs_weights(self) -> bool:
        return self.is_asked or self.is_collected


def fused_sinks(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    return attend_layer(read_call(module, *args, **kwargs))


def read_call(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    sinks: Tensor | None = None,
    output_attentions: bool | None = False,
    packing: Packing | None = None,
    **kwargs: Any,
) -> LayerCall:
    """`s_aux` is an architecture's sink for each head, and `sinks` (B, H, L, 1) its sink for each query.

    The other keywords that models pass say again what the mask says, or do not concern attention. `packing`
    is ours, and replaces the documents of the mask.
    """
    # A sparse layer passes the keys that it has picked. One with `indices` has put them into its mask too.
    for name in ("block_indices", "indices") if attention_mask is None else ("block_indices",):
        if kwargs.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} was given {name} and no mask of the keys that they pick, so only "
                "transformers' own attention functions can run it"
            )
    sink: Sink = s_aux.reshape(-1) if isinstance(s_aux, Tensor) else -math.inf
    sink = sink if sinks is None else sinks.squeeze(-1)
    weights = bool(output_attentions), _weights_are_collected()

    # Where a band, a padding mask and documents say the same as the dense mask, that is never built.
    mask, band, queries, keys = attention_mask, FULL, query.shape[2], key.shape[2]
    if attention_mask is not None:
        band, exact, _, mask, documents = _masks.structure_of(attention_mask)
        if exact and documents is not None and packing is None:
            exact = mask is position_bias is sinks is None and queries == keys and not any(weights)
            tokens, (offsets, longest) = query.shape[0] * queries, documents
            limits = tokens, tokens, longest, longest
            packing = make_packing(offsets, offsets, limits, query.device) if exact else None
        mask = mask if exact else _masks.dense(attention_mask)
    if packing is not None and not (mask is position_bias is None):  # The packed kernels take no mask.
        mask, packing = combine(mask, packing.mask(FULL, queries, keys, query.device)), None
    options = dropout, scaling, softcap, *weights
    return LayerCall(query, key, value, mask, band, packing, position_bias, sink, *options)


def attend_layer(call: LayerCall) -> tuple[Tensor, Tensor | None]:
    """The output, (B, L, H, Ev), and the weights, (B, H, L, S), if they are wanted."""
    query, key, value, mask, band, packing, bias, sink = call[:8]
    (rows, _, queries, _), sink_keys, weights = query.shape, call.sink_keys, None
    if bias is not None:
        mask = bias + mask if mask is not None and mask.dtype != torch.bool else combine(bias, mask)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        mask = mask.to(accumulation_dtype(query.dtype))
    if packing is not None and rows > 1:  # The kernels take packed documents as one row.
        query, key, value = (_join_rows(x, rows) for x in (query, key, value))
        sink_keys = sink_keys and sink_keys.map_queries(lambda x: _join_rows(x, rows))
    causal = band.is_causal()
    window, offset = (None, None) if causal else _as_window(band)
    options = Options(call.dropout, causal, call.scale, True, window, call.softcap, call.backend)
    raw = RawCall(query, key, value, mask, sink, options, offset, sink_keys, packing)
    if call.needs_weights():
        output, weights = _output_and_weights(prepare(raw)[0], call)
    else:
        output = _backends.attend(raw)
    output = output.transpose(1, 2).contiguous()
    return output if packing is None else output.view(rows, queries, *output.shape[2:]), weights


def _join_rows(x: Tensor, rows: int) -> Tensor:
    """(B or 1, H, L, E) as one row, (1, H, B * L, E)."""
    return x.expand(rows, -1, -1, -1).transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2)


def _output_and_weights(call: Call, layer: LayerCall) -> tuple[Tensor, Tensor]:
    if layer.is_asked or not any(compat.checkpoint_scope()):
        return _backends.attend_with_weights(call, "reference", keys_only=True)
    # Activation checkpointing runs this layer again with no collector, and both runs must save the same
    # tensors for the backward pass. So the weights are computed on the side.
    output = _backends.dispatch(call, layer.backend)
    with torch.no_grad():
        return output, _backends.attend_with_weights(call._replace(dropout_p=0.0), "reference", True)[1]


def _as_window(band: Band) -> tuple[Window | None, int | None]:
    """The `window` and `query_offset` that are equivalent to this band."""
    if band.is_full():
        return None, None
    low, high = band
    offset = high if high is not None else low  # This gives every decode step the same window.
    assert offset is not None
    return (None if low is None else offset - low, None if high is None else high - offset), offset


def _weights_are_collected() -> bool:
    """Many models do not pass `output_attentions` down, but collect the weights with hooks."""
    if _COLLECTOR is None or (torch.compiler.is_compiling() and not _COLLECTOR.compiling):
        return False
    names = _COLLECTOR.get()
    return bool(names) and any(name.endswith("attentions") for name in names)


# Without a mask function under the same name, models are given no mask and decoders see the future.
AttentionInterface.register(FUSED_SINKS, fused_sinks)
AttentionMaskInterface.register(FUSED_SINKS, _masks.additive_mask)
