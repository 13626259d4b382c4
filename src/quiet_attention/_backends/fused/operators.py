"""Kernels as custom operators, which `torch.compile` calls without looking inside.

The loop over blocks depends on sizes, masks and offsets, so it cannot be traced. A CUDA kernel's backward
could be, but Inductor would pad the strides of the output and log-sum-exp that it is handed, and the
kernel reads both as its forward laid them out.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core.band import Band
from ..._core.call import Call
from ..._core.packing import Packing
from ..layout import laid_out_like
from .blocked import Blocked, empty_results, zero_gradient
from .kernel import Gradients, Kernel, State
from .registry import KERNELS


class CustomOpKernel(Kernel):
    """Stands in for a kernel while `torch.compile` traces, and calls it through the operators below."""

    def __init__(self, kernel: Kernel) -> None:
        self.name, self.is_blocked, self.alignment = kernel.name, kernel.is_blocked, kernel.alignment
        self.takes_groups, self.takes_window = kernel.takes_groups, kernel.takes_window
        self.needs_one_width = kernel.needs_one_width

    def forward(self, call: Call) -> tuple[Tensor, Tensor, State]:
        if not self.is_blocked:
            return KERNELS[self.name].forward(call)
        output, lse = _blocked_forward(self.name, *_flatten(call))
        return output, lse, ()

    def backward(
        self, call: Call, grad: Tensor, output: Tensor, lse: Tensor, state: State, mask_grad: bool
    ) -> Gradients:
        operator = _blocked_backward if self.is_blocked else _whole_backward
        grads = operator(self.name, *_flatten(call), grad, output, lse, list(state), mask_grad)
        return grads[0], grads[1], grads[2], grads[3] if mask_grad else None


# An operator takes only tensors and numbers. This schema, `_flatten` and `_unflatten` must agree.
_CALL = (
    "str name, Tensor query, Tensor key, Tensor value, Tensor? mask, SymInt? low, SymInt? high, "
    "float scale, float dropout_p, Tensor? offsets, SymInt max_q, SymInt max_k"
)


def _flatten(call: Call) -> tuple[Any, ...]:
    packing = (None, 0, 0) if call.packing is None else call.packing[:3]
    return call.query, call.key, call.value, call.mask, *call.band, call.scale, call.dropout_p, *packing


def _unflatten(flat: tuple[Any, ...]) -> Call:
    query, key, value, mask, low, high, scale, dropout_p, offsets, max_q, max_k = flat
    packing = None if offsets is None else Packing(offsets, max_q, max_k, False)
    return Call(query, key, value, mask, 0.0, Band(low, high), scale, dropout_p, None, packing)


def _forward_in_blocks(name: str, *flat: Any) -> tuple[Tensor, Tensor]:
    output, lse, _ = Blocked(name).forward(_unflatten(flat))
    return laid_out_like(flat[0], output), lse.contiguous()  # The layouts must match `empty_results`.


def _backward_in_blocks(name: str, *flat: Any) -> list[Tensor]:
    """`flat` is the flattened call, and then the five other arguments of `Kernel.backward`."""
    grads = Blocked(name).backward(_unflatten(flat[:-5]), *flat[-5:])[:3]
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in grads]  # The layout of `zero_gradient`.


def _backward_in_one_call(name: str, *flat: Any) -> list[Tensor]:
    return [x for x in KERNELS[name].backward(_unflatten(flat[:-5]), *flat[-5:]) if x is not None]


def _define_operator(name: str, schema: str, function: object, fake: object, *tags: torch.Tag) -> Any:
    operator = torch.library.custom_op(  # type: ignore[call-overload]  # torch 2.9 does not declare `tags`
        f"quiet_attention::{name}",
        function,
        mutates_args=(),
        schema=schema,
        tags=(torch.Tag.needs_exact_strides, *tags),
    )
    operator.register_fake(fake)
    return operator


_BACKWARD = f"({_CALL}, Tensor grad, Tensor output, Tensor lse, Tensor[] state, bool mask_grad) -> Tensor[]"
_blocked_forward = _define_operator(
    "blocked_forward",
    f"({_CALL}) -> (Tensor, Tensor)",
    _forward_in_blocks,
    lambda name, *flat: empty_results(_unflatten(flat)),
    torch.Tag.cudagraph_unsafe,  # It reads the offsets on the host.
)
_blocked_backward = _define_operator(
    "blocked_backward",
    _BACKWARD,
    _backward_in_blocks,
    lambda name, *flat: [zero_gradient(x, x.dtype, x) for x in flat[:3]],
    torch.Tag.cudagraph_unsafe,
)
_whole_backward = _define_operator("whole_backward", _BACKWARD, _backward_in_one_call, _backward_in_one_call)
