"""What every attention kernel's adapter offers."""

import torch
from torch import Tensor

from ..._core.call import Call

State = tuple[Tensor, ...]  # What a kernel's backward needs to draw the same dropout mask.
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
# Kernels by name, each with whether it must run on blocks, and the reasons if there is none.
Candidates = tuple[list[tuple[str, bool]], list[str]]


class Kernel:
    """Ordinary softmax attention that reports its log-sum-exp, and its backward.

    It ignores a call's sink and sink keys. It is never given an empty tensor or a bool mask. Unless it sets
    `takes_window`, the band is full or top-left causal.
    """

    name: str
    takes_mask = True
    gives_mask_grad = False
    takes_groups = True  # It takes fewer KV heads than query heads.
    takes_window = False
    takes_documents = False
    alignment = 1  # The head width, and the offset of each row, must be multiples of this many elements.
    needs_one_width = False  # The values must be as wide as the keys.
    is_blocked = False  # It calls another kernel on blocks.
    needs_custom_op = False  # `torch.compile` must not trace it. See `operators.py`.

    def forward(self, call: Call) -> tuple[Tensor, Tensor, State]:
        """The output (B, H, L, Ev), the log-sum-exp (B, H, L), and what `backward` needs back untouched.

        A row with no key has a zero output, and a log-sum-exp that is anything but -inf or NaN.
        """
        raise NotImplementedError

    def backward(
        self, call: Call, grad: Tensor, output: Tensor, lse: Tensor, state: State, mask_grad: bool
    ) -> Gradients:
        """The gradients of query, key, value and, with `mask_grad`, the (B, H, L, S) mask."""
        raise NotImplementedError

    def state_without_dropout(self) -> State:
        """A state that `backward` accepts for any call without dropout, in place of `forward`'s."""
        return ()


def dense_rows(tensor: Tensor, multiple: int = 1) -> Tensor:
    """The tensor, or a copy if its rows are strided, overlap, or start at no multiple of `multiple`.

    PyTorch's private operators do not check this. They return garbage or crash.
    """
    strides = tensor.stride()
    fits = strides[3] == 1 and (strides[2] >= tensor.shape[3] or tensor.shape[2] == 1)
    if fits and multiple > 1:
        offset = 0 if torch.compiler.is_compiling() else tensor.storage_offset()
        fits = all(step % multiple == 0 for step in (*strides[:3], offset))
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def dense_query(query: Tensor, multiple: int = 1) -> Tensor:
    """As `dense_rows`. Kernels lay their output out like the query, so no other axis may be innermost."""
    shape, strides = query.shape, query.stride()
    if (shape[0] > 1 and strides[0] < shape[3]) or (shape[1] > 1 and strides[1] < shape[3]):
        return query.clone(memory_format=torch.contiguous_format)
    return dense_rows(query, multiple)
