"""softmax1 and its logarithm.

`_formula` is the definition. `_fastest_forward` gets the same numbers from PyTorch's fused softmax.

The library calls that as `torch.special.softmax`. Inside a converted block the other spellings are
redirected to `softmax1`, which would add a second sink.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ._core import checks, compat, events
from ._core.checks import Sink, accumulation_dtype, check_floating, check_integer, check_sink, sink_tensor
from ._core.events import Event

_MAX_PADDED_LOGITS = 2**17  # Up to this size, padding the logits is faster than rescaling the result.


def softmax1(input: Tensor, dim: int = -1, *, sink: Sink = 0.0, dtype: torch.dtype | None = None) -> Tensor:
    """`exp(x_i) / (exp(sink) + sum_j exp(x_j))` along `dim`.

    Args:
        input: Logits of any shape. A row of -inf gives zeros; a row with NaN or +inf gives NaN.
        dim: The dimension to normalise.
        sink: The extra logit: 0 is softmax1 and -inf is ordinary softmax. A tensor broadcasts
            against `input` with `dim` of size 1, and may require a gradient.
        dtype: If given, `input` is cast to it first.

    Returns:
        Weights shaped like `input`, whose rows sum to `sigmoid(logsumexp(input) - sink)`.

    Example:
        >>> softmax1(torch.tensor([[0.0, 0.0, 0.0], [-9.0, -9.0, -9.0]]))
        tensor([[2.5000e-01, 2.5000e-01, 2.5000e-01],
                [1.2336e-04, 1.2336e-04, 1.2336e-04]])
    """
    return _check_and_normalise(input, dim, sink, dtype, log=False)


def log_softmax1(
    input: Tensor, dim: int = -1, *, sink: Sink = 0.0, dtype: torch.dtype | None = None
) -> Tensor:
    """`x_i - log(exp(sink) + sum_j exp(x_j))` along `dim`. The arguments are those of `softmax1`.

    Example:
        >>> log_softmax1(torch.zeros(3)).exp()
        tensor([0.2500, 0.2500, 0.2500])
    """
    return _check_and_normalise(input, dim, sink, dtype, log=True)


def _check_and_normalise(input: Tensor, dim: int, sink: Sink, dtype: torch.dtype | None, log: bool) -> Tensor:
    if dtype is not None:
        checks.check_tensor("input", input)
        if dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype!r}")
        input = input.to(dtype)
    check_floating("input", input)
    if dtype is None and input.is_cuda and compat.autocast_dtype(input.device) is not None:
        input = input.to(accumulation_dtype(input.dtype))  # CUDA autocast does this for `torch.softmax`.

    rank, dim = input.ndim, check_integer("dim", dim)
    if not -(rank or 1) <= dim < (rank or 1):
        raise ValueError(f"dim is out of range for input of shape {tuple(input.shape)}, got {dim}")
    logits, dim = (input, dim % rank) if rank else (input.unsqueeze(0), 0)
    sink = check_sink(sink, input.device, input.dtype)
    if type(sink) is not float and isinstance(sink, Tensor):  # `isinstance` alone is slow on a float.
        rows = (*logits.shape[:dim], 1, *logits.shape[dim + 1 :])
        if not checks.broadcasts_to(sink.shape, rows):
            wanted = f"{rows}, the input's shape with dim of size 1"
            raise ValueError(f"sink must broadcast to {wanted}, got {tuple(sink.shape)}")
    if events.wanted():
        route, run = "log_softmax1" if log else "softmax1", lambda: normalise(logits, dim, sink, log)
        output = events.publish(lambda: Event(route, sink, run(), None, logits, dim))
    else:
        output = normalise(logits, dim, sink, log)
    return output if rank else output.squeeze(0)


def normalise(logits: Tensor, dim: int, sink: Sink, log: bool = False) -> Tensor:
    """`softmax1` or `log_softmax1`, for checked arguments."""
    if compat.eager_modes() is None:
        sink = sink_tensor(sink, logits)
        if compat.transforming() or compat.forward_mode() or compat.exporting():
            # Nested transforms and exported graphs would silently lose a custom derivative.
            return _formula(logits, dim, sink, log)[0]
    elif not (torch.is_grad_enabled() and (logits.requires_grad or getattr(sink, "requires_grad", False))):
        return _fastest_forward(logits, dim, sink, log)[0]
    return _Normalise.apply(logits, dim, sink, log)[0]


def _fastest_forward(logits: Tensor, dim: int, sink: Sink, log: bool) -> tuple[Tensor, Tensor | None]:
    """The result, and the sink's own weight. That may be None unless the sink is a tensor."""
    if log or not compat.may_overwrite() or (size := logits.numel()) == 0:
        return _formula(logits, dim, sink_tensor(sink, logits), log)
    if size <= _MAX_PADDED_LOGITS and type(sink) is float and sink != -math.inf and logits.itemsize >= 4:
        # This is softmax over one more logit. Half precision is left out, as it would round the sink.
        shape = logits.shape
        padded = torch.constant_pad_nd(logits, (0, 0) * (len(shape) - 1 - dim) + (0, 1), sink)
        return torch.special.softmax(padded, dim).narrow_copy(dim, 0, shape[dim]), None
    return _rescaled_softmax(logits, dim, sink_tensor(sink, logits))


def _formula(logits: Tensor, dim: int, sink: Tensor, log: bool) -> tuple[Tensor, Tensor]:
    """The result, and the sink's own weight."""
    x = logits.to(accumulation_dtype(logits.dtype))
    largest = x.detach().amax(dim, keepdim=True) if x.shape[dim] else x.detach().sum(dim, keepdim=True)
    shift = torch.maximum(largest, sink.detach()).clamp_min(torch.finfo(x.dtype).min)
    x = x - shift
    terms = x.exp()
    sink_term = (sink - shift).exp()
    total = terms.sum(dim, keepdim=True) + sink_term
    total = total.masked_fill(total == 0, 1.0)  # Every logit is -inf, and so is the sink.
    output = x - total.log() if log else terms * total.reciprocal()
    return output.to(logits.dtype).contiguous(), sink_term / total


def _rescaled_softmax(logits: Tensor, dim: int, sink: Tensor) -> tuple[Tensor, Tensor]:
    """`_formula` in fewer passes, as `softmax(x) / (1 + odds)` with `odds = exp(sink) / sum(exp(x))`.

    Softmax's largest weight is `1 / sum(exp(x - max))`, which recovers that sum without another `exp`.
    """
    weights = torch.special.softmax(logits, dim, dtype=sink.dtype)
    largest = logits.amax(dim, keepdim=True).to(sink.dtype)
    empty = largest == -math.inf
    odds = (weights.amax(dim, keepdim=True) * (sink - largest).exp()).masked_fill(empty, math.inf)
    weights.mul_((1 + odds).reciprocal())
    # A row of -inf has NaN weights. On the CPU, looking for such a row is faster than filling every time.
    if not (logits.is_cpu and compat.readable(logits)) or empty.any():
        weights.masked_fill_(empty, 0.0)
    return weights.to(logits.dtype), (1 + odds.reciprocal()).reciprocal()


class _Normalise(torch.autograd.Function):
    """softmax1 with a backward that needs only the output, as that of `torch.softmax` does.

    If the sink needs a gradient, its weight in each row is saved too, since `1 - sum(output)` would lose a
    small one to rounding. That weight is then a second output, so that second derivatives pass through it.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, dim: int, sink: Sink, log: bool) -> tuple[Tensor, ...]:
        output, sink_weight = _fastest_forward(logits, dim, sink, log)
        ctx.dim, ctx.log = dim, log
        if not (isinstance(sink, Tensor) and sink.requires_grad):
            ctx.save_for_backward(output)
            return (output,)
        assert sink_weight is not None
        ctx.sink_shape = sink.shape
        ctx.save_for_backward(output, sink_weight)
        return output, sink_weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *grad_sink_weight: Tensor) -> tuple[Tensor | None, ...]:
        output, *more = ctx.saved_tensors
        grad_logits = compat.softmax_backward(grad, output, ctx.dim, ctx.log)
        if not more:
            return grad_logits, None, None, None
        (sink_weight,) = more
        output = output.to(sink_weight.dtype)
        through_weight = grad_sink_weight[0] * sink_weight  # This is zero, except in a second derivative.
        delta = (grad.to(sink_weight.dtype) if ctx.log else grad * output).sum(ctx.dim, keepdim=True)
        grad_sink = through_weight - sink_weight * (delta + through_weight)
        grad_logits = grad_logits - (output.exp() if ctx.log else output) * through_weight
        return grad_logits.to(grad.dtype), None, grad_sink.sum_to_size(ctx.sink_shape), None
