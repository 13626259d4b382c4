"""`verify`: run a model and prove which attention it used. `convert` makes the same check on its example."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._core import events
from .._core.checks import Sink, check_module
from .._core.position_bias import can_judge, drifts
from .._sinks import is_converted, settings_of
from .._trace.batches import unpack_batch
from .._trace.softmaxes import TracedSoftmax
from .._trace.stack import running_module
from .._trace.tracer import TracedAttention, trace_attention
from .blocks import QuietBlock
from .question import MIXES, Doubt, question, reason_to_leave
from .softmax_layout import is_written_out


class _Run(NamedTuple):
    attention: list[TracedAttention]
    doubts: list[tuple[str, nn.Module, Doubt]]
    left_alone: list[tuple[str, str]]  # A module's name, and why its softmax is not attention.


class Row(NamedTuple):
    module: str
    backend: str
    sink: str


class Table(tuple[Row, ...]):
    """The attention that ran, in order and without repeats, and then each softmax that was left alone."""

    def __repr__(self) -> str:
        rows = [Row("module", "back end", "sink"), *self]
        widths = [max(len(row[column]) for row in rows) for column in range(2)]
        return "\n".join(f"{row.module:{widths[0]}}  {row.backend:{widths[1]}}  {row.sink}" for row in rows)


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Table:
    """Run `model(*args, **kwargs)` and return a printable table of its attention: module, back end, sink.

    The last rows are the softmax calls that meet activations and are not attention, each with the reason.

    A batch may also be given as one dict of keywords or one tuple of arguments, as to
    `diagnostics.measure`. It is unpacked if the model does not accept it whole.

    The model runs in its present mode, without gradients, which is when torch takes its fast paths.
    Its buffers, its attributes and the random number generators are left as they were.

    Raises:
        RuntimeError: If ordinary attention ran outside the modules that `where` left out, if none ran,
            or if a softmax may be attention and `convert` has not been told.
        TypeError: If the attention is in an exported or TorchScript graph, which cannot be read.

    Example:
        >>> import torch
        >>> from quiet_attention import convert, verify
        >>> layer = convert(torch.nn.TransformerEncoderLayer(8, 2, dropout=0.0), sink=1.5)
        >>> verify(layer, torch.randn(5, 1, 8))
        module     back end  sink
        self_attn  fused     1.5
    """
    check_runnable(model)
    try:
        ran = _trace(model, args, kwargs)
    except Exception:
        # Some models, such as detectors, take a dict or a list whole. So it is unpacked only if that fails.
        if kwargs or len(args) != 1 or not isinstance(args[0], (Mapping, tuple, list)):
            raise
        ran = _trace(model, *unpack_batch(args[0], "the batch"))
    _check_quiet(model, ran, [x for x in ran.attention if _is_off(x.sink) and not x.sink_keys])
    rows = [(x.name, x.route, _sink_column(x)) for x in ran.attention]
    rows += [(name, "softmax", f"none: {reason}") for name, reason in ran.left_alone]
    return Table(dict.fromkeys(Row(name or type(model).__name__, *rest) for name, *rest in rows))


def check_converted(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """`verify`, as `convert` needs it: a sink of -inf passes, since the user asked for it."""
    ran = _trace(model, args, kwargs)
    _check_quiet(model, ran, [x for x in ran.attention if not x.ours])


def check_runnable(model: nn.Module) -> None:
    check_module("model", model)
    if any(nn.parameter.is_lazy(x) for x in (*model.parameters(), *model.buffers())):
        raise ValueError("model must be initialised, got one with lazy parameters: run it once first")


def _trace(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run:
    seen: list[TracedAttention | TracedSoftmax] = []
    with trace_attention(model, seen.append, seen.append) as tracer:
        model(*args, **kwargs)
    ran = _Run([], [], [])
    for x in seen:
        if isinstance(x, TracedSoftmax):
            _judge(x, tracer.names, ran)
        elif not x.softmaxes:
            ran.attention.append(x)
    return ran


def _judge(softmax: TracedSoftmax, names: dict[nn.Module, str], ran: _Run) -> None:
    """Put a softmax where it belongs in `ran`, by `convert`'s rule."""
    module, route = softmax.owners()[0].module, "softmax1" if softmax.ours else "matmul-softmax-matmul"
    name, sink, is_quiet = names[module], softmax.sink, softmax.ours and not softmax.is_renormalised
    if softmax.ours:
        if not (softmax.mixed_keys or any(is_converted(frame.module) for frame in softmax.running)):
            return
        if not is_quiet:
            route, sink = "softmax1, and then divided by the sum of its weights", -math.inf
    elif reason := reason_to_leave(softmax, lambda x: isinstance(x, QuietBlock) or not is_converted(x)):
        return ran.left_alone.extend([(name, reason)] if softmax.used_in else [])
    elif not (softmax.is_attention or _is_left_out(module, names)):
        return ran.doubts.append((name, module, Doubt(MIXES, softmax.line)))
    ran.attention.append(TracedAttention(name, module, route, sink, ours=is_quiet))


def _is_left_out(module: nn.Module, names: dict[nn.Module, str]) -> bool:
    """The innermost module with settings around this one says whether `where` left it out."""
    around = (x for x, name in names.items() if not name or f"{names[module]}.".startswith(f"{name}."))
    settings = [found for x in around if (found := settings_of(x)) is not None]
    return bool(settings) and settings[-1].by_where


def _check_quiet(model: nn.Module, ran: _Run, ordinary: list[TracedAttention]) -> None:
    """Raise if no attention ran, or if some that is or may be ordinary was not left out by `where`."""
    names, faults = {module: name for name, module in model.named_modules()}, []
    for attention in (x for x in ordinary if not _is_left_out(x.module, names)):
        route = f"{attention.route} with sink=-inf" if attention.ours else attention.route
        faults.append(f"{attention.name or type(model).__name__} ({route})")
    if faults:
        raise RuntimeError(
            f"ordinary softmax attention ran in {', '.join(dict.fromkeys(faults))}. "
            "Call convert(model, example=batch), or use quiet_attention or softmax1 there"
        )
    if ran.doubts:
        raise RuntimeError(f"verify cannot tell which of these are attention:\n{question(ran.doubts)}")
    if not ran.attention:
        raise RuntimeError(f"no attention ran in {type(model).__name__}, so there is nothing to verify")


def _sink_column(attention: TracedAttention) -> str:
    if _is_off(attention.sink):
        return "sink keys" if attention.sink_keys else "none: left out by where"
    return _describe(attention.sink) + (" and sink keys" if attention.sink_keys else "")


def _is_off(sink: Sink) -> bool:
    return bool(sink.isneginf().all()) if isinstance(sink, Tensor) else sink == -math.inf


def _describe(sink: Sink) -> str:
    if not isinstance(sink, Tensor):
        return "written by hand" if math.isnan(sink) else f"{sink:g}"
    low, high = sink.min().item(), sink.max().item()
    span = f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
    return span if sink.numel() == 1 else f"{span} ({sink.numel()} values)"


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
