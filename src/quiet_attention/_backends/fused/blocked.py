"""A kernel that is called on blocks, so that it never computes most of the keys that a query cannot see.

This gives windows and packed documents to a kernel that knows neither. The CPU kernel also computes every
key that a mask hides, and up to 511 keys beyond the causal diagonal, so those calls are split as well.

Forward writes blocks of queries side by side. It never merges blocks of keys, since a kernel's log-sum-exp
does not show that all of a block's logits were -inf. Backward is given the final output and log-sum-exp, and
so the gradients of any blocks add up to the whole call's.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._core import compat
from ..._core.band import FULL, to_additive
from ..._core.call import Call
from ..._core.checks import accumulation_dtype
from ..blocks import Block, assemble
from ..layout import empty_like_query
from .kernel import Gradients, Kernel, State
from .registry import KERNELS
from .schedule import schedule


class Blocked(Kernel):
    """Unlike other kernels it takes a bool mask. It takes no dropout, and gives no gradient for a mask."""

    takes_window = True
    takes_documents = True
    is_blocked = True
    needs_custom_op = True

    def __init__(self, name: str) -> None:
        self.name, self.kernel = name, KERNELS[name]
        self.takes_groups, self.alignment = self.kernel.takes_groups, self.kernel.alignment
        self.needs_one_width = self.kernel.needs_one_width

    def forward(self, call: Call) -> tuple[Tensor, Tensor, State]:
        blocks = schedule(call, backward=False)
        if blocks is None:
            return self.kernel.forward(call.with_additive_mask())
        parts = (self.kernel.forward(part)[:2] for _, part in _block_calls(call, blocks))
        is_whole = len(blocks) == 1 and blocks[0].rows() == call.query.shape[:3].numel()
        output, lse = next(parts) if is_whole else assemble(empty_results(call), blocks, parts)
        return output, lse, ()

    def backward(
        self, call: Call, grad: Tensor, output: Tensor, lse: Tensor, state: State, mask_grad: bool
    ) -> Gradients:
        blocks, state = schedule(call, backward=True), self.kernel.state_without_dropout()
        if blocks is None:
            return self.kernel.backward(call.with_additive_mask(), grad, output, lse, state, False)
        # Blocks along a band may share keys, so `dk` and `dv` are then summed in float32 or wider. In half
        # precision no other blocks share keys, and none share queries.
        bands = (call.band, *(block.band for block in blocks))
        dtype = grad.dtype if all(x.is_full_or_causal() for x in bands) else accumulation_dtype(grad.dtype)
        dq, dk, dv = None, zero_gradient(call.key, dtype, grad), zero_gradient(call.value, dtype, grad)
        for block, part in _block_calls(call, blocks):
            given = block.slice_queries(grad), block.slice_queries(output), block.slice_queries(lse)
            grads = self.kernel.backward(part, *given, state, False)
            if dq is None and grads[0].shape == call.query.shape and compat.may_overwrite():
                dq = grads[0]
            else:
                dq = zero_gradient(call.query, grad.dtype, grad) if dq is None else dq
                block.slice_queries(dq).add_(grads[0])
            block.slice_keys(dk).add_(grads[1])
            block.slice_keys(dv).add_(grads[2])
            del grads  # The next block can then reuse their memory.
        dq = zero_gradient(call.query, grad.dtype, grad) if dq is None else dq
        return dq, dk.to(grad.dtype), dv.to(grad.dtype), None


def _block_calls(call: Call, blocks: Sequence[Block]) -> Iterator[tuple[Block, Call]]:
    """Each block, and the kernel's call for it. A band that is neither full nor causal becomes a mask."""
    query, key, value, given = call[:4]
    band_mask, made_for = query, None  # The first block that needs a mask replaces these.
    for block in blocks:
        band, queries, keys = block.band, len(block.queries), len(block.keys)
        mask = None if given is None else to_additive(block.slice_mask(given), query.dtype)
        if not band.is_full_or_causal():
            # Blocks whose bands agree when counted from their last key can share the last columns of a mask.
            pattern = (queries, band.shifted(-keys))
            if made_for != pattern or band_mask.shape[3] < keys:
                band_mask, made_for = band.additive_mask(queries, keys, query), pattern
            columns = band_mask if band_mask.shape[3] == keys else band_mask[..., -keys:]
            mask, band = columns if mask is None else mask + columns, FULL
        part = block.slice_queries(query), block.slice_keys(key), block.slice_keys(value)
        yield block, Call(*part, mask, 0.0, band, call.scale)


def zero_gradient(like: Tensor, dtype: torch.dtype, grad: Tensor) -> Tensor:
    """Zeros shaped as `like`, in the (B, L, H, E) layout of the kernels' own gradients.

    `jacobian(vectorize=True)` batches `grad`, and `grad.new_zeros` makes the result batched too.
    """
    batch, heads, length, width = like.shape
    return grad.new_zeros(batch, length, heads, width, dtype=dtype).transpose(1, 2)


def empty_results(call: Call) -> tuple[Tensor, Tensor]:
    """An uninitialised output and log-sum-exp."""
    lse = call.query.new_empty(call.query.shape[:3], dtype=accumulation_dtype(call.query.dtype))
    return empty_like_query(call.query, call.value.shape[3]), lse
