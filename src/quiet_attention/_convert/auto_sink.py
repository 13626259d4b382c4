"""`sink="auto"`: for each head, the highest sink that takes at most 1% of any query's weight on an example.

A sink that starts much lower has gradients under Adam's `eps`, and does not learn. One that is fitted to a
mean share of 1% ruins the model, since a few queries, such as the first token's, then give it most of theirs.

`hf.to_sink_model` also fits sinks to what attention does on an example, and uses the last two functions.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core import events
from .._core.position_bias import HIDDEN
from .._trace.model_state import inspecting
from .._trace.stack import running_module
from .._trace.weights import log_sum_exps
from .softmax_layout import head_index

ByModule = dict[nn.Module, Tensor]

_LARGEST_SHARE = 0.01
# Each round puts the sinks this far below their limit, so that a tiny drift does not need another round.
_MARGIN = 0.01
# In the first rounds a sink may move either way. After those it only goes down, which makes the fit converge.
_FREE_ROUNDS, _MOST_ROUNDS = 2, 20


def fit(model: nn.Module, args: Any, kwargs: Any, heads: dict[nn.Module, int]) -> ByModule:
    """The sinks for the converted modules in `heads`. Their fixed sinks are overwritten along the way.

    A sink moves the logits of the later layers, so the fit is repeated until every head is within its share.
    """
    sinks: ByModule = {}
    for done in range(_MOST_ROUNDS):
        least = _least_lse(model, args, kwargs, heads)
        limits = {module: sink_for_share(lse, _LARGEST_SHARE) for module, lse in least.items()}
        if done >= _FREE_ROUNDS and all(x in sinks and (sinks[x] <= limits[x]).all() for x in limits):
            # A module that the example did not reach starts as low as any head did.
            lowest = min(float(x.min()) for x in sinks.values())
            return {x: sinks.get(x, torch.full((count,), lowest, device="cpu")) for x, count in heads.items()}
        for module, limit in limits.items():
            highest = limit if done < _FREE_ROUNDS else sinks.get(module, limit)
            sinks[module] = vars(module)["_quiet"].sink = torch.minimum(limit - _MARGIN, highest)
    raise ValueError('sink="auto" needs a model that gives the same logits each time, got one that does not')


def _least_lse(model: nn.Module, args: Any, kwargs: Any, heads: dict[nn.Module, int]) -> ByModule:
    """For each head, the least log-sum-exp of any query that sees a key."""
    least: ByModule = {}
    names = {module: name for name, module in model.named_modules()}

    def update(module: nn.Module, event: events.Event) -> None:
        if module not in heads or event.output.numel() == 0:
            return
        if event.output.is_meta:
            raise ValueError('sink="auto" needs a model and an example that hold values, got meta tensors')
        if event.call is not None:
            lse = log_sum_exps(event.call)
            index: Tensor | None = torch.arange(lse.shape[1], device="cpu").view(-1, 1)
        elif event.route == "softmax1" and event.input is not None:
            lse, index = event.input.float().logsumexp(event.dim, True), head_index(module, event.input.shape)
        else:
            return
        if index is None or index.max() + 1 != heads[module]:
            raise ValueError(
                f'sink="auto" needs to see all {heads[module]} heads of {names[module] or "model"}, got '
                f"logits for rows of shape {tuple(lse.shape)}: pass a number as sink"
            )
        lse = lse.float().cpu()
        lse = lse.masked_fill(lse <= HIDDEN, math.inf)
        before = least.get(module, lse.new_full((heads[module],), math.inf))
        least[module] = before.scatter_reduce(0, index.expand(lse.shape).flatten(), lse.flatten(), "amin")

    observe_attention(model, args, kwargs, update)
    if not least or not all(x.isfinite().all() for x in least.values()):
        raise ValueError('sink="auto" needs an example that gives each head some finite logits, got none')
    return least


def sink_for_share(lse: Tensor, share: Tensor | float) -> Tensor:
    """The sink that takes this share of a query's weight, beside keys with this log-sum-exp."""
    return lse + torch.as_tensor(share, dtype=lse.dtype, device=lse.device).logit(eps=1e-6)


def observe_attention(model: nn.Module, args: Any, kwargs: Any, observer: Callable[..., None]) -> None:
    """Run the model without changing it, and give `observer` each converted module's events."""
    converted = {module: name for name, module in model.named_modules() if "_quiet" in vars(module)}

    def subscriber(event: events.Event) -> None:
        if (module := running_module(converted)) is not None:
            observer(module, event)

    with inspecting(model), events.subscribed(subscriber):
        model(*args, **kwargs)
