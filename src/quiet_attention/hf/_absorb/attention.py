"""The attention of an absorbed layer: a converted layer's, with the prefix's stored keys as sink keys."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core import compat, events
from ..._core.call import SinkKeys
from ..._core.distributed import local_heads
from .._converted import converted_call
from .._interface import LayerCall, attend_layer
from .freshness import FirstAttention

_MOST_COPIED = 2**17  # Up to this many elements, copying the keys costs less than sink keys' small operators.


def converted_or_absorbed(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """The registered attention function. `quiet_placement` says where the tokens stand behind the prefix."""
    stored = module._modules.get("sink_keys")
    placement: Any = kwargs.get("quiet_placement")
    if stored is None or isinstance(placement, str):  # A string says that the prefix itself is running.
        return attend_layer(converted_call(module, *args, **kwargs))
    if isinstance(placement, FirstAttention):
        call = converted_call(module, *args, **kwargs)
        placement.args = call.key, call.value
        raise placement
    if "read_index" in kwargs and placement.window is not None:  # This is continuous batching.
        kwargs["sliding_window"] = min(kwargs.get("sliding_window") or placement.window, placement.window)
    call = converted_call(module, *args, **kwargs)
    sink_keys, kv_heads = stored(call.query, placement), call.key.shape[1]
    if sink_keys.key.shape[1] != kv_heads:  # Tensor parallelism has split the heads.
        key, value = (local_heads(module, x[0], kv_heads)[None] for x in sink_keys[:2])
        sink_keys = sink_keys._replace(key=key, value=value)
    # The sink keys stand for the prefix, so its own tokens are hidden or cut off.
    mask, band, idle = call.mask, call.band, 0
    if placement.start is not None:
        needs_all_keys = call.needs_weights() or events.subscribers or not (mask is call.bias is None)
        keys, is_packed = call.key.shape[2], call.packing is not None
        mask, band, idle = placement.restrict(mask, band, call.query, keys, is_packed, not needs_all_keys)
        if mask is band.low is None and not needs_all_keys and _is_plain_step(call, sink_keys):
            return placement.fill_idle(_plain_step(call, sink_keys, idle)), None
    call = call._replace(mask=mask, band=band, sink_keys=sink_keys)
    output, weights = (_attend_behind(call, idle), None) if idle else attend_layer(call)
    return placement.fill_idle(output).contiguous(), weights


def _is_plain_step(call: LayerCall, sink_keys: SinkKeys) -> bool:
    """Whether this is a short decode step that is ordinary attention over the prefix and all of the text."""
    if compat.eager_modes() is None or torch.is_grad_enabled() or compat.function_modes():
        return False
    if call.query.shape[2] != 1 or call.key.numel() > _MOST_COPIED:
        return False
    sees_all = call.band.high is None or call.band.high >= call.key.shape[2] - 1
    has_no_sink = isinstance(call.sink, float) and call.sink == -math.inf
    has_no_option = call.softcap is call.packing is sink_keys.query is sink_keys.mask is None
    return sees_all and has_no_sink and has_no_option and call.dropout == 0 and call.backend == "auto"


def _plain_step(call: LayerCall, sink_keys: SinkKeys, idle_keys: int) -> Tensor:
    """The one special path: SDPA, with the prefix copied in front of the text."""
    assert sink_keys.value is not None
    rows, kv_heads, _, width = call.key.shape
    key = torch.cat([sink_keys.key.expand(rows, -1, -1, -1), call.key[:, :, idle_keys:]], 2)
    value = torch.cat([sink_keys.value.expand(rows, -1, -1, -1), call.value[:, :, idle_keys:]], 2)
    query = call.query.reshape(rows, kv_heads, -1, width)  # A group's heads run faster as one head's queries.
    output = F.scaled_dot_product_attention(query, key, value, scale=call.scale)
    return output.reshape(rows, 1, call.query.shape[1], -1)


def _attend_behind(call: LayerCall, idle_keys: int) -> Tensor:
    """Attend without the first keys, which are the prefix or padding in every row, and their queries."""
    assert call.sink_keys is not None
    cached = call.key.shape[2] - call.query.shape[2] if call.band.high is None else call.band.high
    idle_queries = max(idle_keys - cached, 0)
    query, (key, value) = call.query[:, :, idle_queries:], (x[:, :, idle_keys:] for x in call[1:3])
    sink_keys = call.sink_keys.map_queries(lambda x: x[:, :, idle_queries:])
    band = call.band.shifted(idle_queries - idle_keys)
    output, _ = attend_layer(call._replace(query=query, key=key, value=value, band=band, sink_keys=sink_keys))
    return F.pad(output, (0, 0, 0, 0, idle_queries, 0)) if idle_queries else output
