"""The rescaling rule as an autograd function: eager, compiled, and under `torch.func`.

Each function takes the tensors of `Call.tensors()` as separate arguments, and the rest in a `_Setup`.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core import compat
from ..._core.call import TENSORS, Call
from ..._core.checks import sink_tensor
from .. import reference
from . import rescale
from .kernel import Kernel

_COUNT = len(TENSORS)
_NEVER_BROADCAST = ("query", "key", "value", "sink_query")


def differentiable_attention(kernel: Kernel, call: Call, is_traced: bool) -> tuple[Tensor, Tensor]:
    """The output of `rescale.forward`, recorded for autograd, and its gate."""
    setup = _Setup(kernel, call.without_tensors())
    if not is_traced:
        output = _EagerAttention.apply(setup, call, *call.tensors())
        return output, setup.__dict__.pop("gate")
    tensors = call._replace(sink=sink_tensor(call.sink, call.query)).tensors()
    if torch.compiler.is_compiling():  # The compiler refuses one tensor that is passed twice.
        tensors = tuple(None if x is None else x.view_as(x) for x in tensors)
    return _TraceableAttention.apply(setup, *tensors)[:2]


class _Setup:
    """A kernel and a call without its tensors, in an object that `torch.func` does not take apart."""

    def __init__(self, kernel: Kernel, call: Call) -> None:
        self.kernel, self.call = kernel, call


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The gradient of each of the call's tensors."""
    saved, needed = ctx.saved_tensors, compat.by_name(TENSORS, ctx.needs_input_grad[-_COUNT:])
    # `_Gradients.apply` is slower, and is needed only if this backward is itself differentiated or vmapped.
    is_recorded = (torch.is_grad_enabled() or compat.transforming()) and not torch.compiler.is_compiling()
    gradients = _Gradients.apply if is_recorded else _Gradients.forward
    dq, dk, dv, *others = gradients(ctx.setup, needed["mask"], needed["sink"], grad, *saved)
    pairs = zip(others, saved[3:_COUNT], strict=True)
    return [dq, dk, dv, *(x if x is None else x.sum_to_size(like.shape).to(like.dtype) for x, like in pairs)]


class _EagerAttention(torch.autograd.Function):
    """The function for plain eager calls. It does what `_TraceableAttention` does, with less overhead.

    With a `setup_context`, `apply` would inspect the signature on every call. The gate is handed back on
    `setup`, since backward would allocate a zero gradient for a second output.
    """

    @staticmethod
    def forward(ctx: Any, setup: Any, call: Call, *tensors: Any) -> Tensor:
        output, setup.gate, lse_with_sink, state = rescale.forward(setup.kernel, call, training=True)
        output = output.detach()  # Kernels return views, and autograd forbids changing a Function's view.
        ctx.setup = setup
        ctx.save_for_backward(*tensors, output, lse_with_sink, *state)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, grad)


class _TraceableAttention(torch.autograd.Function):
    """The function for `torch.compile` and `torch.func`, which must see all that is saved as outputs."""

    @staticmethod
    def forward(setup: _Setup, *tensors: Any) -> tuple[Any, ...]:
        call = setup.call.with_tensors(tensors)
        output, gate, lse_with_sink, state = rescale.forward(setup.kernel, call, training=True)
        return output if torch.compiler.is_compiling() else output.detach(), gate, lse_with_sink, *state

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.setup = inputs[0]
        ctx.save_for_backward(*inputs[1:], output[0], *output[2:])
        ctx.mark_non_differentiable(*output[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, grad)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], setup: _Setup, *tensors: Any) -> tuple[Any, Any]:
        batch = _VmapBatch(info.batch_size, tensors[0], dims[1])
        results = _TraceableAttention.apply(setup, *batch.fold_inputs(tensors, dims[1:]))
        return (*map(batch.unfold, results[:3]), *results[3:]), (0, 0, 0, *[None] * len(results[3:]))


class _Gradients(torch.autograd.Function):
    """The backward as an operation of its own, so that it can be vmapped and differentiated."""

    @staticmethod
    def forward(setup: _Setup, mask_grad: bool, sink_grad: bool, grad: Tensor, *saved: Any) -> Any:
        call = setup.call.with_tensors(saved[:_COUNT])
        return rescale.backward(setup.kernel, call, grad, saved[_COUNT:], mask_grad, sink_grad)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.setup, ctx.count = inputs[0], len(inputs)
        ctx.save_for_backward(*inputs[3 : 4 + _COUNT])  # These are `grad` and the call's tensors.

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        """No kernel has a second derivative, so it comes from the reference, which builds L x S weights."""
        if ctx.setup.call.dropout_p > 0.0:
            raise RuntimeError("the kernels have no second derivative with dropout: pass backend='reference'")
        grad, *tensors = ctx.saved_tensors
        indices = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]

        def reference_output(*given: Tensor) -> Tensor:
            replaced = dict(enumerate(tensors)) | dict(zip(indices, given, strict=True))
            return reference.attention_output(ctx.setup.call.with_tensors(replaced.values()))

        def gradients(grad: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
            # `forward` leaves a gradient unsummed, as if its tensor had been expanded.
            expanded = (x.expand(cotangents[index].shape) for index, x in zip(indices, given, strict=True))
            return torch.func.vjp(reference_output, *expanded)[1](grad)

        with compat.without_autocast(grad.device):
            pullback = torch.func.vjp(gradients, grad, *(tensors[index] for index in indices))[1]
            dgrad, *others = pullback(tuple(cotangents[index].to(tensors[index].dtype) for index in indices))
        found = dict(zip(indices, others, strict=True))
        return None, None, None, dgrad, *map(found.get, range(ctx.count - 4))

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], setup: _Setup, *arguments: Any) -> tuple[Any, Any]:
        if setup.call.dropout_p > 0.0:
            raise RuntimeError("the kernels cannot vmap a backward with dropout: pass backend='reference'")
        flags, grad, saved = arguments[:2], arguments[2], arguments[3:]
        batch, saved_dims = _VmapBatch(info.batch_size, grad, dims[3]), dims[4:]
        tensors = batch.fold_inputs(saved[:_COUNT], saved_dims[:_COUNT])
        tensors += [batch.fold(saved[i], saved_dims[i]) for i in (_COUNT, _COUNT + 1)]
        grads = _Gradients.apply(setup, *flags, batch.fold(grad, dims[3]), *tensors, *saved[_COUNT + 2 :])
        return tuple(batch.unfold(x) for x in grads), tuple(None if x is None else 0 for x in grads)


class _VmapBatch:
    """Folds the dimension that `vmap` maps over into the kernel's batch."""

    def __init__(self, size: int, example: Tensor, dim: int | None) -> None:
        if size == 0:
            raise ValueError("the fused kernels cannot vmap over 0 elements: pass backend='reference'")
        self.shape = (size, example.shape[1 if dim == 0 else 0])

    def fold(self, tensor: Tensor, dim: int | None) -> Tensor:
        tensor = tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)
        return tensor.expand(*self.shape, *tensor.shape[2:]).flatten(0, 1)

    def fold_inputs(self, tensors: tuple[Any, ...], dims: tuple[int | None, ...]) -> list[Any]:
        """Fold each of `Call.tensors()`, except those that are not mapped over and can simply broadcast."""
        folded = []
        for name, tensor, dim in zip(TENSORS, tensors, dims, strict=True):
            broadcasts = name not in _NEVER_BROADCAST and dim is None
            shared = tensor is None or (broadcasts and (name == "offsets" or tensor.shape[:1] in ((), (1,))))
            folded.append(tensor if shared else self.fold(tensor, dim))
        return folded

    def unfold(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.unflatten(0, self.shape)
