"""Runs `zero_key` and `reference` in blocks, where they would otherwise build an L x S tensor."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from .._core import compat
from .._core.call import Call
from .._core.checks import accumulation_dtype
from . import reference
from .blocks import Block, assemble, sequences
from .layout import empty_like_query
from .zero_key import zero_key_attention

_BLOCK_QUERIES = 256
_MAX_UNSPLIT_LOGITS = 2**21  # `reference` runs a call with no more logits than this in one piece.
_MIN_BLOCK_LOGITS = 2**17  # This holds on the CPU. An accelerator needs larger blocks to keep busy.
_MIN_SPLIT_QUERY = 2**21  # From this many elements in the query, `zero_key` takes a few heads at a time.


def by_document_or_window(attention: Callable[[Call], Tensor], call: Call) -> Tensor:
    """`attention(call)`, on one packed document at a time, or on blocks of queries with their windows."""
    (low, high), keys = call.band, call.key.shape[2]
    if call.packing is not None:
        if call.packing.host_offsets is None:
            return attention(call)
        blocks = sequences(call)
    elif low is None or high is None or compat.tracing() or keys < 2 * (high - low + _BLOCK_QUERIES):
        return attention(call)
    elif call.mask is not None and call.mask.shape[2] > 1 and compat.needs_grad(call.mask):
        return attention(call)  # Backward would build a gradient of the whole mask's size for each block.
    else:
        blocks = list(sequences(call)[0].by_queries(_BLOCK_QUERIES))
    query_slices = _slices(call.query, [block.queries for block in blocks])
    key_slices, value_slices = (_slices(x, [block.keys for block in blocks]) for x in (call.key, call.value))
    parts = zip(blocks, query_slices, key_slices, value_slices, strict=True)
    calls = (block.slice_call(call)._replace(query=q, key=k, value=v) for block, q, k, v in parts)
    return torch.cat([attention(x) for x in calls], 2)


def _slices(tensor: Tensor, spans: list[range]) -> Iterator[Tensor]:
    """`tensor[:, :, span]` for each span, made from one `split`.

    The backward of each slice would build a gradient of the whole tensor's size, which takes quadratic time.
    """
    edges = sorted({0, tensor.shape[2], *(edge for span in spans for edge in (span.start, span.stop))})
    pieces = tensor.split([stop - start for start, stop in pairwise(edges)] or [0], 2)
    index_of = {edge: index for index, edge in enumerate(edges)}
    for span in spans:
        covered = pieces[index_of[span.start] : index_of[span.stop]] or (pieces[0][:, :, :0],)
        yield covered[0] if len(covered) == 1 else torch.cat(covered, 2)


def zero_key_in_blocks(call: Call) -> Tensor:
    """`zero_key` copies its inputs. In inference, taking a few heads at a time keeps the copies small."""
    if call.is_empty():  # A document or a window may have no keys.
        return reference.attention_output(call)
    is_small = compat.tracing() or call.query.numel() < _MIN_SPLIT_QUERY
    if is_small or call.needs_grad() or call.packing is not None:
        return zero_key_attention(call)
    blocks = sequences(call)[0].by_heads(max(call.key.shape[1] // 4, 1))
    return torch.cat([zero_key_attention(block.slice_call(call)).contiguous() for block in blocks], 1)


def reference_in_blocks(call: Call) -> Tensor:
    """`reference`, in blocks whose logits are smaller than the output. Backward computes each block again."""
    (batch, heads, queries, _), (_, kv_heads, keys, width) = call.query.shape, call.value.shape
    if compat.tracing() or call.packing is not None or batch * heads * queries * keys <= _MAX_UNSPLIT_LOGITS:
        return reference.attention_output(call)
    budget = max(batch * heads * queries * width // 2, _MIN_BLOCK_LOGITS * (1 if call.query.is_cpu else 256))
    logits_per_query = batch * heads // kv_heads * keys  # This counts the query heads of one KV head.
    block_queries = min(max(budget // logits_per_query, 16), _BLOCK_QUERIES, queries)
    block_kv_heads = max(budget // (logits_per_query * block_queries), 1)
    # Keys and values are cast first, so that the blocks' gradients add up in float32.
    dtype, (whole,) = accumulation_dtype(call.query.dtype), sequences(call)
    call = call._replace(key=call.key.to(dtype), value=call.value.to(dtype))
    if compat.eager_modes() is None:  # `torch.func` and forward-mode AD cannot use `_Recomputed`.
        # The last blocks of a causal call are the largest. If they run first, the others reuse their memory.
        blocks = list(whole.by_queries(block_queries))[::-1]
        return torch.cat([reference.attention_output(block.slice_call(call)) for block in blocks][::-1], 2)
    blocks = [block for part in whole.by_heads(block_kv_heads) for block in part.by_queries(block_queries)]
    return _Recomputed.apply(call, blocks, *call.with_copied_mask().tensors())


class _Recomputed(torch.autograd.Function):
    """Activation checkpointing of each block, which allocates nothing that outlives the block.

    `torch.utils.checkpoint` would keep a small output and graph amid each block's freed logits. The next
    block of a causal call is larger and would not fit the gaps, so resident memory would grow quadratically.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, blocks: list[Block], *tensors: Any) -> Tensor:
        ctx.call, ctx.blocks = call.without_tensors(), blocks
        ctx.save_for_backward(*tensors)
        if call.dropout_p > 0.0:
            ctx.random_state = torch.get_rng_state(), *get_device_states(call.query)
        parts = ([reference.attention_output(block.slice_call(call))] for block in blocks)
        return assemble([empty_like_query(call.query, call.value.shape[3])], blocks, parts)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.call.dropout_p == 0.0:
            return None, None, *_gradients(ctx, grad)
        state, devices, device_states = ctx.random_state
        kind = grad.device.type if devices else "cuda"
        with torch.random.fork_rng(devices, device_type=kind):  # The blocks must drop the same weights again.
            torch.set_rng_state(state)
            set_device_states(devices, device_states, device_type=kind)
            return None, None, *_gradients(ctx, grad)


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The gradient of each of `Call.tensors()`, summed over the blocks."""
    tensors, needed, create_graph = ctx.saved_tensors, ctx.needs_input_grad[2:], torch.is_grad_enabled()
    # `jacobian(vectorize=True)` batches `grad`, and `grad.new_zeros` makes the sums batched too.
    pairs = zip(tensors, needed, strict=True)
    sums = [grad.new_zeros(x.shape, dtype=accumulation_dtype(x.dtype)) if need else None for x, need in pairs]
    call = ctx.call.with_tensors(tensors)
    # In this call each sum takes the place of its tensor, so that a block slices both in the same way.
    call_of_sums = ctx.call.with_tensors([x if y is None else y for x, y in zip(tensors, sums, strict=True)])
    indices = [index for index, need in enumerate(needed) if need]
    for block in ctx.blocks:
        with torch.enable_grad(), compat.without_autocast(grad.device):
            part = block.slice_call(call)
            # If one tensor is passed as two arguments, separate views keep their gradients apart.
            views = [x.view_as(x) if need else x for x, need in zip(part.tensors(), needed, strict=True)]
            output = reference.attention_output(part.with_tensors(views))
            inputs = [views[index] for index in indices]
            grads = torch.autograd.grad(output, inputs, block.slice_queries(grad), create_graph=create_graph)
        block_sums = block.slice_call(call_of_sums).tensors()
        for index, block_grad in zip(indices, grads, strict=True):
            block_sums[index].add_(block_grad)
    return sums
