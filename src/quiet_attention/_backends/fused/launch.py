"""Puts a call into the form that its kernel takes, runs it, and restores the shape of the output."""

import torch.nn.functional as F
from torch import Tensor

from ..._core.band import FULL
from ..._core.call import Call, SinkKeys
from ..layout import laid_out_like
from . import autograd, rescale
from .choice import KernelChoice
from .kernel import Kernel


def launch_kernel(choice: KernelChoice, original: Call) -> tuple[Tensor, Tensor]:
    """The output, and the gate that the kernel's own output was multiplied by."""
    kernel, fold_gqa, needs_autograd, is_traced = choice
    call = _fold_gqa(original) if fold_gqa else original
    if not kernel.is_blocked:
        if not (kernel.takes_window or call.band.is_full_or_causal()):
            call = call._replace(mask=call.full_mask(), band=FULL)
        if call.mask is not None:
            call = call.with_additive_mask()
    elif needs_autograd:  # A blocked kernel takes a bool mask as it is, and reads it again in backward.
        call = call.with_copied_mask()
    if kernel.alignment > 1 or call.query.shape[3] != call.value.shape[3]:
        call = _repeat_and_pad_heads(call, kernel)

    if needs_autograd:
        output, gate = autograd.differentiable_attention(kernel, call, is_traced)
    else:
        output, gate, _, _ = rescale.forward(kernel, call, training=False)

    if call.query is original.query and call.value is original.value:
        return output, gate
    batch, heads, queries, _ = original.query.shape
    is_padded = output.shape[3] != original.value.shape[3]
    if is_padded:
        output = output[..., : original.value.shape[3]]
    if fold_gqa:
        output = output.reshape(batch, heads, queries, -1)
    if is_padded or queries != 1:  # With one query, heads first and tokens first are the same layout.
        output = laid_out_like(original.query, output)
    return output, gate


def _repeat_and_pad_heads(call: Call, kernel: Kernel) -> Call:
    """Repeat the KV heads for a kernel without grouped heads, and pad the widths to those that it takes."""
    group_size = 1 if kernel.takes_groups else call.query.shape[1] // call.key.shape[1]
    least = max(call.query.shape[3], call.value.shape[3]) if kernel.needs_one_width else 0

    def pad(tensor: Tensor) -> Tensor:
        width = max(tensor.shape[3], least)
        missing = width - tensor.shape[3] + -width % kernel.alignment
        return tensor if missing == 0 else F.pad(tensor, (0, missing))

    def repeat_and_pad(tensor: Tensor) -> Tensor:
        return pad(tensor if group_size == 1 else tensor.repeat_interleave(group_size, 1))

    sink_keys = call.sink_keys
    if sink_keys is not None:
        key, value, query, mask = sink_keys
        value = None if value is None else repeat_and_pad(value)
        sink_keys = SinkKeys(repeat_and_pad(key), value, None if query is None else pad(query), mask)
    key, value = repeat_and_pad(call.key), repeat_and_pad(call.value)
    return call._replace(query=pad(call.query), key=key, value=value, sink_keys=sink_keys)


def _fold_gqa(call: Call) -> Call:
    """The call with each group of query heads as one head, which has all the queries of the group.

    The kernel then reads each KV head once. The queries lose their positions, so the band becomes a mask.
    """
    query, key, value, mask, sink, band, scale, dropout_p, _, _, sink_keys = call
    batch, heads, queries, width = query.shape
    kv_heads = key.shape[1]

    mask = mask if band.is_full() else call.full_mask()
    sink_keys = sink_keys and sink_keys.map_queries(lambda x: _fold_heads(x, call))
    query = query.reshape(batch, kv_heads, heads // kv_heads * queries, width)
    mask = None if mask is None else _fold_heads(mask, call)
    sink = _fold_heads(sink, call) if isinstance(sink, Tensor) else sink
    return Call(query, key, value, mask, sink, FULL, scale, dropout_p, None, None, sink_keys)


def _fold_heads(tensor: Tensor, call: Call) -> Tensor:
    """(B, H or 1, L or 1, ...) to (B, G or 1, H / G * L or 1, ...)."""
    batch, given_heads, given_queries, *rest = tensor.shape
    if given_heads == 1 and given_queries == 1:
        return tensor
    (_, heads, queries, _), kv_heads = call.query.shape, call.key.shape[1]
    folded_heads, group_size = 1 if given_heads == 1 else kv_heads, heads // kv_heads
    if given_heads == 1 or given_queries != queries:
        tensor = tensor.expand(batch, folded_heads * group_size, queries, *rest)
    return tensor.reshape(batch, folded_heads, group_size * queries, *rest)
