"""The CUDA flash, memory-efficient and cuDNN kernels.

|                    | flash                | efficient                       | cuDNN              |
|--------------------|----------------------|---------------------------------|--------------------|
| log-sum-exp        | (B,H,L); packed (H,T)| (B,H,L up to 32), +inf padding  | (B,H,L,1)          |
| of a row with no key | +inf               | 0                               | undocumented       |
| band aligned       | bottom-right         | top-left                        | top-left           |
| mask               | none                 | (B,H,L,S), strides multiples of 8 | broadcasts on B, H |

On ROCm the log-sum-exp is not padded, a window counts from the top-left, a side of -1 is not always
unbounded, and the causal flag's corner depends on the release. So no band is passed there unless L = S.
ROCm has no kernel at all for a mask beside the causal flag, and leaves the output unwritten.

Backward arguments go by position, because the names of the RNG state differ between releases.
"""

import math
import os

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.band import combine, to_additive, to_bool
from ..._core.call import Call
from .kernel import Gradients, Kernel, State, dense_query, dense_rows

aten = torch.ops.aten
ALIGNMENT = 8
ROCM = torch.version.hip is not None
CUDNN_RAGGED = os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1"


class _CudaKernel(Kernel):
    alignment = ALIGNMENT
    needs_custom_op = True


class Flash(_CudaKernel):
    name = "cuda_flash"
    takes_mask = False
    takes_window = True

    def forward(self, call: Call) -> tuple[Tensor, Tensor, State]:
        causal, window = _flash_band(call)
        inputs = *map(self._tokens_first, _operands(call)), *self._offsets_and_lengths(call)
        output, lse, *rng, _ = aten._flash_attention_forward(
            *inputs, call.dropout_p, causal, False, scale=call.scale, **window
        )
        return self._heads_first(output), lse.unsqueeze(0) if self.takes_documents else lse, tuple(rng)

    def backward(
        self, call: Call, grad: Tensor, output: Tensor, lse: Tensor, state: State, mask_grad: bool
    ) -> Gradients:
        causal, window = _flash_band(call)
        lse = (lse.squeeze(0) if self.takes_documents else lse).contiguous()  # The kernel ignores strides.
        tensors = *map(self._tokens_first, (grad, *_operands(call), output)), lse
        options = *self._offsets_and_lengths(call), call.dropout_p, causal
        dq, dk, dv = aten._flash_attention_backward(*tensors, *options, *state, scale=call.scale, **window)
        return self._heads_first(dq), self._heads_first(dk), self._heads_first(dv), None

    def _tokens_first(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2)

    def _heads_first(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2)

    def _offsets_and_lengths(self, call: Call) -> tuple[Tensor | None, Tensor | None, int, int]:
        return None, None, call.query.shape[2], call.key.shape[2]


class PackedFlash(Flash):
    """Flash attention over packed documents, which it takes as (tokens, H, E)."""

    name = "cuda_packed_flash"
    takes_documents = True

    def _tokens_first(self, tensor: Tensor) -> Tensor:
        return tensor.squeeze(0).transpose(0, 1)

    def _heads_first(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).unsqueeze(0)

    def _offsets_and_lengths(self, call: Call) -> tuple[Tensor | None, Tensor | None, int, int]:
        assert call.packing is not None
        offsets = call.packing.offsets.to(call.query.device, non_blocking=True)
        # With max_q = 1 the kernel assumes that no document is empty. It caps a window's sides at max_k.
        max_q = max(call.packing.max_q, 2)
        return offsets[0], offsets[1], max_q, max(call.packing.max_k, max_q)


def _flash_band(call: Call) -> tuple[bool, dict[str, int]]:
    """The band as flash's causal flag and window, which count from the bottom-right diagonal."""
    low, high = call.band
    queries, keys = call.query.shape[2], call.key.shape[2]
    diagonal = keys - queries if call.packing is None else 0  # A packed call's band is bottom-right.
    if low is None and (high is None or high == diagonal):
        return high is not None, {}
    left, right = keys if low is None else diagonal - low, queries if high is None else high - diagonal
    return False, {"window_size_left": left, "window_size_right": right}


def flash_takes_band(low: int | None, high: int | None, queries: int, keys: int) -> bool:
    """Flash reads a negative side as unbounded, and caps both sides at the number of keys."""
    diagonal = keys - queries
    if diagonal < 0 or (ROCM and diagonal > 0):
        return False
    return (low is None or low <= diagonal) and (high is None or high >= diagonal)


class Efficient(_CudaKernel):
    name = "cuda_efficient"
    gives_mask_grad = True
    takes_groups = torch.__version__ >= "2.14" and not ROCM

    def forward(self, call: Call) -> tuple[Tensor, Tensor, State]:
        mask, causal = self._mask(call)
        output, lse, *rng = aten._scaled_dot_product_efficient_attention(
            *_operands(call), mask, True, call.dropout_p, causal, scale=call.scale
        )
        return output, lse.narrow(2, 0, output.shape[2]), tuple(rng)

    def backward(
        self, call: Call, grad: Tensor, output: Tensor, lse: Tensor, state: State, mask_grad: bool
    ) -> Gradients:
        mask, causal = self._mask(call)
        if not ROCM and (lse.shape[2] % 32 or lse.storage_offset() % ALIGNMENT):
            # The kernel reads `lse` in aligned vectors, so it needs the padding that forward gave it.
            lse = F.pad(lse, (0, -lse.shape[2] % 32), value=math.inf)
        output = output.transpose(1, 2).contiguous().transpose(1, 2)  # The kernel assumes this layout.
        tensors = grad, *_operands(call), mask, output, lse.contiguous(), *state
        dq, dk, dv, dmask = aten._scaled_dot_product_efficient_attention_backward(
            *tensors, call.dropout_p, [True, True, True, mask_grad], causal, scale=call.scale
        )
        if not mask_grad:
            return dq, dk, dv, None
        # A causal kernel leaves the mask's gradient unwritten above the diagonal.
        return dq, dk, dv, dmask.tril() if call.band.is_causal() else dmask

    def _mask(self, call: Call) -> tuple[Tensor | None, bool]:
        (batch, heads, queries, _), keys = call.query.shape, call.key.shape[2]
        mask, causal = call.mask, call.band.is_causal()
        if ROCM and causal and (mask is not None or queries != keys):
            mask, causal = combine(mask, call.band.mask(queries, keys, call.query.device)), False
        return _aligned_mask(mask, call, batch, heads), causal

    def state_without_dropout(self) -> State:
        return (torch.zeros((), dtype=torch.int64, device="cpu"),) * 2


class Cudnn(_CudaKernel):
    name = "cuda_cudnn"

    def forward(self, call: Call) -> tuple[Tensor, Tensor, State]:
        mask, causal = self._mask(call)
        output, lse, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *_operands(call), mask, True, call.dropout_p, causal, False, scale=call.scale
        )
        lse = lse.reshape(output.shape[:3])
        if mask is not None:  # cuDNN does not say what a row with no key gets, so make it zero.
            empty = ~to_bool(mask.amax(-1))
            output = torch.empty_like(output).copy_(output).masked_fill_(empty.unsqueeze(-1), 0.0)
            lse = lse.masked_fill(empty, 0.0)
        return output, lse, (seed, offset)

    def backward(
        self, call: Call, grad: Tensor, output: Tensor, lse: Tensor, state: State, mask_grad: bool
    ) -> Gradients:
        mask, causal = self._mask(call)
        query, key, value = _operands(call)
        # Some builds cache a plan without the strides of the output, `grad` and `lse`, so those must be as in
        # forward. There the output has the query's layout, which `torch.compile` may since have changed.
        order = sorted(range(4), key=query.stride, reverse=True)
        if not output.permute(order).is_contiguous():
            like = torch.empty_permuted(output.shape, order, dtype=output.dtype, device=output.device)
            output = like.copy_(output)
        if grad.stride() != output.stride():
            grad = torch.empty_like(output).copy_(grad)
        tokens_first = (x.transpose(1, 2).is_contiguous() for x in (query, key, value))
        if CUDNN_RAGGED and mask is None and all(tokens_first):  # In that mode its layout is (B, L, H).
            lse = lse.transpose(1, 2).contiguous().transpose(1, 2)
        else:
            lse = lse.contiguous()
        tensors = grad, query, key, value, output, lse.unsqueeze(-1), *state, mask
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, None, None, query.shape[2], key.shape[2], call.dropout_p, causal, scale=call.scale
        )
        return dq, dk, dv, None

    def _mask(self, call: Call) -> tuple[Tensor | None, bool]:
        """The mask and the causal flag to pass. cuDNN takes only one of them at a time."""
        query, mask = call.query, call.mask
        if mask is None:
            return None, call.band.is_causal()
        mask = combine(mask, call.band.mask(query.shape[2], call.key.shape[2], query.device))
        assert mask is not None
        return _aligned_mask(mask, call, query.shape[0], mask.shape[1]), False


def _operands(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    query = dense_query(call.query, ALIGNMENT)
    return query, dense_rows(call.key, ALIGNMENT), dense_rows(call.value, ALIGNMENT)


def _aligned_mask(mask: Tensor | None, call: Call, batch: int, heads: int) -> Tensor | None:
    """The mask as a (batch, heads, L, S) view, each of whose rows starts at an aligned address."""
    if mask is None:
        return None
    queries, keys = call.query.shape[2], call.key.shape[2]
    mask = to_additive(mask, call.query.dtype).expand(-1, -1, -1, keys)
    # The compiler does not say at which column a view starts, so there the mask is always copied.
    if torch.compiler.is_dynamo_compiling() or keys % ALIGNMENT != 0:
        mask = F.pad(mask, (0, ALIGNMENT - keys % ALIGNMENT))
    return dense_rows(mask, ALIGNMENT).narrow(3, 0, keys).expand(batch, heads, queries, keys)
