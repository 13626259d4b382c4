"""Quiet attention as ordinary SDPA over one more key, whose value is zero. For any device."""

import contextlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._core import compat
from .._core.band import to_additive
from .._core.call import Call, SinkKeys
from .._core.checks import sink_tensor

_ALIGNMENT = 8  # SDPA's CUDA kernels need a head width that is a multiple of this.


def refusals(call: Call) -> list[str]:
    reasons = []
    if call.softcap is not None:
        reasons.append("SDPA has no softcap")
    if compat.forward_mode():
        reasons.append("SDPA's kernels have no forward-mode derivative")
    return reasons


def zero_key_attention(call: Call) -> Tensor:
    """SDPA over the zero key, then the sink keys, then the sequence's keys."""
    query, sink, width = call.query, call.sink, call.value.shape[3]
    if call.sink_keys is not None and call.sink_keys.query is not None:
        return zero_key_attention(_merge_sink_query(call))[..., :width]
    sink_key, sink_value, _, sink_mask = call.sink_keys or (None,) * 4
    no_sink = not isinstance(sink, Tensor) and sink == -math.inf
    no_mask = call.mask is sink_mask is call.packing is None and call.band.is_full_or_causal()
    # With a sink of -inf, the zero key serves only rows that see no other key. Some devices give those NaN.
    every_row_sees_a_key = no_mask or (sink_key is not None and sink_mask is None)
    zero_keys = 0 if no_sink and every_row_sees_a_key else 1
    added = zero_keys if sink_key is None else zero_keys + sink_key.shape[2]
    key, value = _prepend(added, sink_key, call.key), _prepend(added, sink_value, call.value)
    if not no_sink and (isinstance(sink, Tensor) or sink != 0.0):
        query, key, value = _with_sink_columns(call, key, value)

    if no_mask and call.band.is_full():
        output = _sdpa(call, query, key, value)
    elif no_mask:
        # One dummy query for each added key keeps the diagonal in place, so all real queries see those keys.
        output = _sdpa(call, _prepend(added, None, query), key, value, is_causal=True)[:, :, added:]
    else:
        mask = _additive_mask(call, sink_mask)
        if no_sink and zero_keys:
            fully_masked = mask.detach().amax(3, keepdim=True) == -math.inf
            mask = torch.cat([to_additive(fully_masked, mask.dtype), mask], 3)
        else:
            mask = F.pad(mask, (added if sink_mask is None else zero_keys, 0))
        if mask.dtype != query.dtype and (not query.is_cpu or compat.exporting()):
            # Only on the CPU does SDPA take a float32 mask with inputs in half precision.
            query, key, value = query.float(), key.float(), value.float()
        output = _sdpa(call, query, key, value, mask).to(call.query.dtype)
    return output if value.shape[3] == width else output[..., :width]


def _additive_mask(call: Call, sink_mask: Tensor | None) -> Tensor:
    """The additive mask of the sequence's keys, after that of the sink keys if they have one."""
    mask = call.full_mask()
    mask = call.query.new_zeros(1, 1, 1, 1) if mask is None else to_additive(mask, call.query.dtype)
    mask = mask.expand(-1, -1, -1, call.key.shape[2])
    if sink_mask is None:
        return mask
    rows = torch.broadcast_shapes(mask.shape[:3], sink_mask.shape[:3])
    return torch.cat([to_additive(sink_mask, mask.dtype).expand(*rows, -1), mask.expand(*rows, -1)], 3)


def _prepend(count: int, front: Tensor | None, tensor: Tensor) -> Tensor:
    """`tensor` with `count` more rows in front. The last of them are `front`, and the others are zeros."""
    batch, heads, _, width = tensor.shape
    rows = [tensor] if front is None else [front.expand(batch, -1, -1, -1), tensor]
    zeros = count if front is None else count - front.shape[2]
    return torch.cat([tensor.new_zeros(batch, heads, zeros, width), *rows], 2) if count else tensor


def _with_sink_columns(call: Call, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Widen the heads, so that the zero key's logit is the sink. A mask would take H x L x S memory for that.

    The new columns hold `sink / (unit * scale)` in each query, `unit` in the zero key, and 0 in other keys.
    `unit` is about `1 / scale`, so that the query's column is about the sink, which float16 can hold.
    """
    query, dtype, width = call.query, call.query.dtype, call.query.shape[3]
    sink = sink_tensor(call.sink, query)
    unit = (torch.ones((), dtype=sink.dtype, device=sink.device) / call.scale).clamp(1e-3, 1e4).to(dtype)
    limit = min(torch.finfo(dtype).max, 1e30)  # Infinity times the other keys' zeros would be NaN.
    exact = (sink / (unit.to(sink.dtype) * call.scale)).clamp(-limit, limit)
    exact = exact.expand(query.shape[:3]).unsqueeze(3)
    columns = [exact.to(dtype)]
    if dtype != exact.dtype:  # In half precision, a second column holds the rounding error of the first.
        columns.append((exact - columns[0]).to(dtype))
    extra = len(columns) + (0 if compat.exporting() else -(width + len(columns)) % _ALIGNMENT)
    key_column = (torch.arange(key.shape[2], device=key.device) == 0).unsqueeze(1) * unit
    return (
        torch.cat([query, *columns, query.new_zeros(*query.shape[:3], extra - len(columns))], 3),
        torch.cat([key, key_column.expand(*key.shape[:3], extra)], 3),
        F.pad(value, (0, extra)) if value.shape[3] == width else value,  # Fused kernels need equal widths.
    )


def _merge_sink_query(call: Call) -> Call:
    """Join the query and the sink keys' query as `[q, sink_q]`, over keys `[k, 0]` and `[0, sink_k]`."""
    assert call.sink_keys is not None and call.sink_keys.query is not None
    (key, value, _, mask), more = call.sink_keys, (0, call.query.shape[3])
    sink_keys = SinkKeys(F.pad(key, more[::-1]), None if value is None else F.pad(value, more), None, mask)
    query, key, value = torch.cat([call.query, call.sink_keys.query], 3), call.key, call.value
    return call._replace(query=query, key=F.pad(key, more), value=F.pad(value, more), sink_keys=sink_keys)


def _sdpa(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    if query.stride(-1) == 1 and not query.is_contiguous() and 1 in query.stride()[:-1]:
        query = query.contiguous()  # With overlapping rows, the CPU kernel lays its output out wrongly.
    if torch.jit.is_tracing() and query.shape[1] != key.shape[1]:
        # TorchScript's ONNX exporter refuses `enable_gqa`, so each query head gets a copy of its KV head.
        group_size = int(query.shape[1] // key.shape[1])
        key, value = (x.unsqueeze(2).expand(-1, -1, group_size, -1, -1).flatten(1, 2) for x in (key, value))
    # The conditional turns the compiler's symbolic bool into a plain one.
    enable_gqa = True if query.shape[1] != key.shape[1] else False  # noqa: SIM210
    # `vmap` hides from SDPA that the mask needs a gradient, which only its math kernel can give.
    needs_math = mask is not None and compat.needs_grad(mask) and not mask.requires_grad
    with sdpa_kernel(SDPBackend.MATH) if needs_math else contextlib.nullcontext():
        # A converted block redirects `F.scaled_dot_product_attention`, and would add a second sink.
        return torch.ops.aten.scaled_dot_product_attention(
            query, key, value, mask, call.dropout_p, is_causal, scale=call.scale, enable_gqa=enable_gqa
        )
