"""Looks on `convert`'s example for a position bias that a sink would not ignore."""

from typing import Any

from torch import nn

from .._core import events
from .._core.position_bias import can_judge, drifts
from .._trace.stack import running_module
from .._trace.tracer import trace_attention
from .softmax_layout import is_written_out


def drifting_module(model: nn.Module, args: Any, kwargs: Any, modules: set[nn.Module]) -> nn.Module | None:
    """The first of these converted modules whose bias drifts on the example.

    The model runs with every product of queries and keys set to zero, so that the logits are the bias alone.
    """
    faulty = []

    def check_call(event: events.Event) -> None:
        if (call := event.call) is not None:
            bias, is_causal, shape = call.mask, call.band.high == 0, (call.query.shape[2], call.key.shape[2])
        elif event.route == "softmax1" and event.input is not None and event.input.ndim > 1:
            bias, is_causal = event.input.movedim(event.dim, -1), False
            shape = (bias.shape[-2], bias.shape[-1])
        else:
            return
        if bias is not None and can_judge(bias, shape[0]) and drifts(bias, *shape, is_causal):
            faulty.append(running_module(modules))

    with events.subscribed(check_call), trace_attention(model, lambda attention: None) as tracer:
        tracer.zero_scores_in = {x for x in modules if is_written_out(vars(x)["_quiet"].softmax)}
        model(*args, **kwargs)
    return next((module for module in faulty if module is not None), None)
