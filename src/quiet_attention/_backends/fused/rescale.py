"""The one rule that turns any softmax kernel into quiet attention.

From the kernel's output `o` and log-sum-exp `l`, with sink `s`:

    o' = o * sigmoid(l - s)         l' = logaddexp(l, s)
    dq, dk, dv = the kernel's own backward, handed o' and l' in place of o and l
    ds = -exp(s - l') * delta       delta = rowsum(dO * o')

In the code `l` is `lse`, `l'` is `lse_with_sink`, and the sigmoid is the `gate`. Sink keys add terms to `l'`,
and their values add terms to `o'`. Autograd through the first line would be wrong, because a kernel's `l`
carries no gradient. docs/maths.md derives the rule.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core import compat
from ..._core.call import Call
from ..._core.checks import accumulation_dtype, sink_tensor
from .kernel import Kernel, State

Results = tuple[Tensor, Tensor, Tensor | None, State]  # `o'`, the gate, `l'` in training, the kernel's state


def forward(kernel: Kernel, call: Call, training: bool) -> Results:
    """Run the kernel and apply the sink."""
    if call.sink_keys is not None:
        return _with_sink_keys(kernel, call, training)
    (output, lse, state), sink, in_place = kernel.forward(call), call.sink, compat.may_overwrite()
    if type(sink) is float and sink == -math.inf:
        return output, torch.ones_like(lse), lse, state
    if type(sink) is float and sink == 0.0:
        # This is `logaddexp(lse, 0)`. softplus returns its argument above 40, which is exact in float64.
        lse_with_sink = F.softplus(lse, 1, 40) if training else None
        gate = lse.sigmoid_().unsqueeze_(3) if in_place else lse.sigmoid().unsqueeze(3)
    else:
        lse_with_sink = torch.logaddexp(lse, sink_tensor(sink, lse)) if training else None
        gate = (lse - sink).sigmoid().unsqueeze(3)
    # With `output` on the left, the product keeps the layout that the backward kernel expects.
    return output.mul_(gate) if in_place else (output * gate).to(output.dtype), gate, lse_with_sink, state


def _true_lse(kernel: Kernel, call: Call, lse: Tensor) -> Tensor:
    """The log-sum-exp with -inf for each row that has no weight to give, where a kernel reports 0 or +inf."""
    if (masked_rows := call.fully_masked_rows()) is not None:
        lse = lse.masked_fill(masked_rows, -math.inf)
    if not compat.on_accelerator(lse) and compat.readable(lse) and not lse.all():
        # A row's logits may all be -inf without any mask. Only such a row averages values of 1 to 0.
        average = kernel.forward(call._replace(value=torch.ones_like(call.value)))[0]
        lse = lse.masked_fill(average[..., 0] == 0, -math.inf)
    return lse


def _with_sink_keys(kernel: Kernel, call: Call, training: bool) -> Results:
    assert call.sink_keys is not None
    output, lse, state = kernel.forward(call)
    query, key, value = _sink_key_operands(call)
    lse, mask, sink = _true_lse(kernel, call, lse).unsqueeze(3), call.sink_keys.mask, call.sink
    no_sink, in_place = not isinstance(sink, Tensor) and sink == -math.inf, compat.may_overwrite()

    # `lse` stands for all the sequence's keys as one logit, beside those of the sink keys and the sink.
    logits = torch.cat([lse, _sink_key_logits(call, query, key)], 3)
    if mask is not None or not no_sink:
        column = sink_tensor(sink, lse).expand(lse.shape[:3]).unsqueeze(3)
        if mask is not None:  # A row that sees nothing gets zeros, and not 0 / 0.
            column = column.masked_fill(logits.amax(3, keepdim=True) == -math.inf, 0.0)
        logits = torch.cat([logits, column], 3)
    shares, lse_with_sink = torch.special.softmax(logits, 3), logits.logsumexp(3) if training else None
    gate, weights = shares.narrow(3, 0, 1), shares.narrow(3, 1, key.shape[2])
    if call.dropout_p > 0.0:
        dropout = F.dropout(torch.ones_like(weights), call.dropout_p)
        weights, state = weights * dropout, (*state, dropout)
    result = output.mul_(gate) if in_place else output * gate
    if value is not None:
        result = _add_product(result, weights, value)
    return result.to(output.dtype), gate, lse_with_sink, state


def backward(
    kernel: Kernel, call: Call, grad: Tensor, saved: tuple[Tensor, ...], mask_grad: bool, sink_grad: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of `call.tensors()`, not summed over broadcasts. `saved` is `o'`, `l'` and the state."""
    (output, lse_with_sink), state, dropout = saved[:2], saved[2:], None
    if call.sink_keys is not None and call.dropout_p > 0.0:
        state, dropout = state[:-1], state[-1]
    dq, dk, dv, dmask = kernel.backward(call, grad, output, lse_with_sink, state, mask_grad)
    if not sink_grad and call.sink_keys is None:
        return dq, dk, dv, dmask, *[None] * 6
    sink_weight = (call.sink - lse_with_sink).exp_() if sink_grad else None
    if call.sink_keys is None:
        assert sink_weight is not None
        # In this order no product is in half precision, and there is one temporary of the output's size.
        return dq, dk, dv, dmask, -(grad * sink_weight.unsqueeze(3)).mul_(output).sum(3), *[None] * 5

    # The kernel never saw the sink keys, so the rest is attention's usual backward, written out for them.
    def sum_over_groups(tensor: Tensor) -> Tensor:
        batch, _, count, width = tensor.shape
        return tensor.reshape(batch, call.key.shape[1], -1, count, width).sum(2)

    (query, key, value), grad = _sink_key_operands(call), grad.to(lse_with_sink.dtype)
    delta = (grad * output).sum(3)
    dsink = None if sink_weight is None else -sink_weight * delta
    weights = (_sink_key_logits(call, query, key) - lse_with_sink.unsqueeze(3)).exp_()
    dlogits, dvalue, dquery = -weights * delta.unsqueeze(3), None, None
    if value is not None:
        weights = weights if dropout is None else weights * dropout
        dlogits = dlogits + weights * (grad @ value.mT)
        dvalue = sum_over_groups(weights.mT @ grad)
    if call.sink_keys.query is None:
        dq = _add_product(dq, dlogits, key * call.scale).to(dq.dtype)
    else:
        dquery = dlogits @ (key * call.scale)
    dkey = sum_over_groups(dlogits.mT @ query) * call.scale
    return dq, dk, dv, dmask, dsink, dkey, dvalue, dquery, None, None


def _sink_key_operands(call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
    """The sink keys' query, keys and values, with one head for each query head, in float32 or wider."""
    assert call.sink_keys is not None
    key, value, query, _ = call.sink_keys
    query = call.query if query is None else query
    dtype, group_size = accumulation_dtype(query.dtype), query.shape[1] // key.shape[1]
    if query.dtype != dtype:
        query, key, value = query.to(dtype), key.to(dtype), None if value is None else value.to(dtype)
    if group_size > 1:
        key = key.repeat_interleave(group_size, 1)
        value = None if value is None else value.repeat_interleave(group_size, 1)
    return query, key, value


def _sink_key_logits(call: Call, query: Tensor, key: Tensor) -> Tensor:
    assert call.sink_keys is not None
    logits, mask = query @ (key * call.scale).mT, call.sink_keys.mask
    return logits if mask is None else torch.where(mask, logits, -math.inf)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, in place if that is allowed."""
    if not compat.may_overwrite():
        return total + left @ right
    return total.addcmul_(left, right) if left.shape[3] == 1 else total.add_(left @ right)
