"""The definition, in plain PyTorch. It takes every call, on any device, to any order of derivative."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.call import Call
from .._core.checks import accumulation_dtype, sink_tensor


def output_and_weights(call: Call, keys_only: bool = False) -> tuple[Tensor, Tensor]:
    """The output (B, H, L, Ev), and the weights that made it: of the keys, the sink keys, then the sink.

    With `keys_only` they are those of the keys, in the query's dtype. The output is then computed from that
    very tensor, so that it can be differentiated by it.
    """
    columns = [logits(call)] if call.sink_keys is None else [logits(call), sink_logits(call)]
    sink = sink_tensor(call.sink, columns[0]).unsqueeze(-1).expand(*columns[0].shape[:3], 1)
    may_see_no_key = call.sink_keys is None or call.sink_keys.mask is not None
    if may_see_no_key and (isinstance(call.sink, Tensor) or call.sink == -math.inf):
        # With a sink of -inf, a row that sees no key would be 0 / 0. Any finite sink gives it zeros.
        hidden = torch.cat([(x == -math.inf).all(3, keepdim=True) for x in columns], 3)
        sink = torch.where(hidden.all(3, keepdim=True), 0.0, sink)
    columns.append(sink)

    # softmax1 is softmax over one more logit, whose value is zero.
    weights = torch.special.softmax(torch.cat(columns, 3), 3)
    if call.dropout_p > 0.0:
        weights = F.dropout(weights, call.dropout_p)
    parts = weights.split([x.shape[3] for x in columns], 3)
    if keys_only:
        weights = parts[0].to(call.query.dtype).contiguous()
    output = _grouped_matmul(weights.to(parts[0].dtype) if keys_only else parts[0], call.value)
    if call.sink_keys is not None and call.sink_keys.value is not None:
        output = output + _grouped_matmul(parts[1], call.sink_keys.value)
    return output.to(call.query.dtype), weights


def attention_output(call: Call) -> Tensor:
    return output_and_weights(call)[0]


def logits(call: Call) -> Tensor:
    """(B, H, L, S), scaled, capped and masked, in float32 or wider."""
    scores, mask = _scores(call, call.query, call.key), call.with_copied_mask().full_mask()
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask


def sink_logits(call: Call) -> Tensor:
    """(B, H, L, P), the same for the sink keys, which only their own mask hides."""
    assert call.sink_keys is not None
    key, _, query, mask = call.sink_keys
    scores = _scores(call, call.query if query is None else query, key)
    return scores if mask is None else torch.where(mask, scores, -math.inf)


def _scores(call: Call, query: Tensor, key: Tensor) -> Tensor:
    scores = _grouped_matmul(query.to(accumulation_dtype(query.dtype)) * call.scale, key.transpose(2, 3))
    return scores if call.softcap is None else call.softcap * torch.tanh(scores / call.softcap)


def _grouped_matmul(left: Tensor, grouped: Tensor) -> Tensor:
    """`left @ grouped`, where each head of `grouped` serves a group of `left`'s heads."""
    heads, kv_heads = left.shape[1], grouped.shape[1]
    grouped = grouped.to(left.dtype)
    return left @ (grouped if kv_heads in (1, heads) else grouped.repeat_interleave(heads // kv_heads, 1))
