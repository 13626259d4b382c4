"""The CPU flash kernel. A row with no key has a log-sum-exp of 0."""

import torch
from torch import Tensor

from ..._core import compat
from ..._core.call import Call
from .kernel import Candidates, Gradients, Kernel, State, dense_query, dense_rows
from .schedule import blocks_may_be_faster


class CpuFlash(Kernel):
    name = "cpu_flash"
    needs_one_width = True

    def forward(self, call: Call) -> tuple[Tensor, Tensor, State]:
        query, key, value, mask = _operands(call)
        output, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, call.band.is_causal(), attn_mask=mask, scale=call.scale
        )
        return output, lse, ()

    def backward(
        self, call: Call, grad: Tensor, output: Tensor, lse: Tensor, state: State, mask_grad: bool
    ) -> Gradients:
        query, key, value, mask = _operands(call)
        output, is_causal = dense_rows(output), call.band.is_causal()
        dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad, query, key, value, output, lse, 0.0, is_causal, attn_mask=mask, scale=call.scale
        )
        return dq, dk, dv, None


def candidates(call: Call, fold_gqa: bool, keys_trimmed: bool) -> Candidates:
    reasons = []
    if call.dropout_p > 0.0:
        reasons.append(f"the CPU kernel has no dropout, got dropout_p={call.dropout_p}")
    if compat.needs_grad(call.mask):
        reasons.append("the CPU kernel gives no gradient for attn_mask")
    if not _flash_enabled():
        reasons.append("sdpa_kernel has turned flash attention off")
    needs_blocks = call.packing is not None or not (fold_gqa or call.band.is_full_or_causal())
    return [] if reasons else [(CpuFlash.name, needs_blocks or blocks_may_be_faster(call))], reasons


@compat.run_while_compiling
def _flash_enabled() -> bool:
    return torch.backends.cuda.flash_sdp_enabled()  # Despite its name, this applies to the CPU kernel too.


def _operands(call: Call) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    query, key, value, mask = call.query, call.key, call.value, call.mask
    if mask is not None and mask.stride(3) != 1:
        mask = mask.contiguous()
    if query.is_contiguous() and key.is_contiguous() and value.is_contiguous() and query.shape[3] > 1:
        return query, key, value, mask
    return dense_query(query), dense_rows(key), dense_rows(value), mask
