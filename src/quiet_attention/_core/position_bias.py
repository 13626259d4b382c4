"""Finds a causal attention whose position bias is not measured from the query.

Softmax ignores a number that is added to a whole row, so ALiBi is often added as one row for all queries,
measured from the last key or the first. A sink does not ignore it. From the last key, a token's output would
depend on how many tokens follow it. From the first, the sink would vanish along the sequence. Either shows as
a drift: the bias on each query's own key climbs by the same step from row to row.
"""

from typing import Any

import torch
from torch import Tensor, nn

from . import compat

PROBLEM = (
    "adds a position bias that is measured from one end of the sequence, which a sink does not ignore as "
    "softmax does. Measure the bias from each query, as slope * (key - query), or leave it out with where"
)
HIDDEN = -9e3  # An additive mask at or below this hides its key. Old models add -1e4, less in bfloat16.


def check_once(module: nn.Module, bias: Any, queries: int, keys: int, is_causal: bool) -> None:
    """Check the first bias that a converted module gets, since `convert` may have had no example."""
    name = type(module).__name__
    if torch.compiler.is_compiling() and not compat.exporting() and _is_bias(bias, queries):
        # The assertion keeps the operator in the graph. The next call is compiled without either.
        compat.assert_in_graph(_checked(bias.detach(), queries, keys, is_causal, name), PROBLEM)
    elif can_judge(bias, queries):
        _check(bias, queries, keys, is_causal, name)
    else:
        return
    compat.self_contained(_mark_checked, module)


def _mark_checked(module: Any) -> None:
    module._quiet.bias_is_unchecked = False


def _check(bias: Tensor, queries: int, keys: int, is_causal: bool, name: str) -> Tensor:
    if drifts(bias, queries, keys, is_causal):
        raise RuntimeError(f"the converted {name} {PROBLEM}")
    return bias.new_ones(())


_checked = torch.library.custom_op("quiet_attention::check_position_bias", _check, mutates_args=())
_checked.register_fake(lambda bias, *unused: bias.new_empty(()))


def _is_bias(bias: Any, queries: int) -> bool:
    return type(bias) in (Tensor, nn.Parameter) and bias.is_floating_point() and queries >= 3


def can_judge(bias: Any, queries: int) -> bool:
    return _is_bias(bias, queries) and compat.readable(bias) and not compat.transforming()


def drifts(bias: Tensor, queries: int, keys: int, is_causal: bool) -> bool:
    """Whether a bias that broadcasts to (..., queries, keys) drifts."""
    bias = bias.detach().expand(*bias.shape[:-2], queries, keys)
    visible = (bias > HIDDEN).tril() if is_causal else bias > HIDDEN
    # A causal query's own key is the last that it sees, wherever a cache or a prefix puts that.
    last = keys - 1 - visible.flip(-1).byte().argmax(-1, keepdim=True)
    diagonal, last = (x.reshape(-1, queries).cpu().double() for x in (bias.gather(-1, last), last))
    sees_a_key = diagonal > HIDDEN
    diagonal = diagonal.masked_fill(~sees_a_key, 0.0)
    # Two rows are compared only if the second sees exactly one key further.
    is_next = (last.diff() == 1) & sees_a_key[:, 1:] & sees_a_key[:, :-1]
    steps = diagonal.diff().masked_fill(~is_next, 0.0)
    bends = steps.diff().masked_fill(~(is_next[:, 1:] & is_next[:, :-1]), 0.0)
    count, rise = is_next.sum(1), steps.sum(1).abs()
    # The bias may have been computed in half precision, so allow for the coarsest dtype that holds it.
    halves = (x for x in (torch.bfloat16, torch.float16) if (diagonal.to(x) == diagonal).all())
    rounding = 2 * torch.finfo(next(halves, torch.float32)).eps * diagonal.abs().amax(1)
    is_straight = bends.abs().amax(1) <= rounding + 0.05 * rise / count.clamp(min=1)
    is_even = (bends == 0).all(1) & (rise > 0)  # Rounding does not give equal steps, however small they are.
    return bool(is_straight.all() and ((is_even | (rise > 4 * rounding)) & (count >= 2)).any())
