"""Finds the attention that a model really runs, by watching operators.

It is a dispatch mode, because a function mode or a module's hook would turn off torch's fast paths, and so
hide what it is looking for. The library's own calls reach it as events.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat, events
from .._core.call import Call
from .._core.checks import Sink
from .._core.events import Event
from .._core.options import Options, RawCall
from .._core.prepare import prepare
from .._sinks import is_converted
from .flow import Flow, Role, Tag, Weights
from .model_state import inspecting
from .softmaxes import TracedSoftmax
from .stack import Frame, ModuleStack

Hook = Callable[[Any], Any]

_MATMULS = {"mm": 0, "mv": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # Each has its first factor's position.
KERNEL_WORDS = ("attention", "flash_attn", "varlen_attn", "sageattn", "transformer_encoder_layer")


@dataclass
class TracedAttention:
    """One attention that ran. It has `call` or `weights` unless a kernel hid both."""

    name: str  # The innermost running module's name, as in `named_modules`.
    module: nn.Module
    route: str  # A back end of ours, "softmax1", or the way that ordinary attention ran.
    sink: Sink  # It is -inf for ordinary attention.
    call: Call | None = None
    weights: Tensor | None = None  # They are (L, S) or (batch * heads, L, S), as they met the values.
    ours: bool = False  # This library computed it, or it is a quiet softmax written by hand.
    sink_keys: bool = False
    softmaxes: tuple[TracedSoftmax, ...] = ()  # For attention that is written out, those that made `weights`.

    @property
    def is_withdrawn(self) -> bool:
        """Whether operators that ran after the report showed it to be Soft MoE or linear attention."""
        return bool(self.softmaxes) and not self.ours and all(x.reason for x in self.softmaxes)


@contextlib.contextmanager
def trace_attention(
    model: nn.Module, report: Hook, on_softmax: Hook = id, evaluation: bool = False
) -> Iterator["Tracer"]:
    """Call `report` after each attention that this thread runs. What `report` itself runs is not watched.

    The model is left as it was, as by `inspecting`.
    A later `apply_sink` on a reported result rewrites that report's `route` and `sink`.
    `on_softmax` is given each softmax as it runs. What becomes of its result is filled in later.
    """
    with inspecting(model, evaluation=evaluation):
        tracer = Tracer(model, report, on_softmax)
        with events.subscribed(tracer.on_event), contextlib.closing(tracer.stack), tracer:
            yield tracer
    if tracer.graph_name is not None:
        raise TypeError(
            f"model must run its attention in Python, got an exported or TorchScript graph at "
            f"{tracer.graph_name or type(model).__name__}, where a sink looks like an ordinary key: "
            "pass the model that the graph was made from"
        )


def is_recorded_graph(module: nn.Module) -> bool:
    """Whether the module replays operators. `torch.fx.symbolic_trace` records Python calls, which is fine."""
    if isinstance(module, torch.jit.ScriptModule):
        return True
    graph = getattr(module, "graph", None)
    return isinstance(graph, torch.fx.Graph) and any(compat.is_operator(x.target) for x in graph.nodes)


class Tracer(compat.DispatchMode):
    def __init__(self, model: nn.Module, report: Hook, on_softmax: Hook) -> None:
        super().__init__()
        self.on_attention, self.thread = report, threading.get_ident()
        self.stack = ModuleStack(model, Frame(model), lambda _, call: Frame(call.module))
        self.names, self.flow = self.stack.names, Flow(model, self.stack.states, on_softmax)
        self.graph_name: str | None = None  # The name of a recorded graph in which attention ran.
        self.zero_scores_in: set[nn.Module] = set()  # In these, a product of two activations gives zeros.

    @property
    def running(self) -> list[Frame]:
        """The model, and then each of its modules that this thread is inside."""
        return self.stack.states()

    def report(self, result: Any, route: str, sink: Sink, **fields: Any) -> None:
        module = self.running[-1].module
        if is_recorded_graph(module):  # The error is raised later, since TorchScript would change its type.
            self.graph_name = self.names[module]
            return
        if route == "native fast path" and isinstance(module, nn.TransformerEncoderLayer):
            module = module.self_attn
        attention = TracedAttention(self.names[module], module, route, sink, **fields)
        with events.muted():
            self.on_attention(attention)
        attention.call = attention.weights = None  # A report that is kept must not keep these alive.
        self.flow.tag(result, Tag(Role.OUTPUT, sources=(attention,)))

    def on_event(self, event: Event) -> None:
        """Take note of one of the library's own calls."""
        if threading.get_ident() != self.thread:
            return
        if event.call is not None:
            has_keys = event.call.sink_keys is not None
            return self.report((), event.route, event.sink, call=event.call, ours=True, sink_keys=has_keys)
        assert event.input is not None
        if event.route == "apply_sink":
            tag = self.flow.tag_of(event.input)
            finished = tag.sources if tag.role == Role.OUTPUT else ()
            for attention in finished:
                attention.route, attention.sink = f"{attention.route} + apply_sink", event.sink
                attention.ours = True
                for softmax in attention.softmaxes:
                    softmax.ours, softmax.sink = True, event.sink
            if not finished:
                self.report(event.output, event.route, event.sink, ours=True)
        else:  # In a converted block, `softmax1` is attention whatever it looks like.
            is_converted_call = any(is_converted(frame.module) for frame in self.running)
            is_router = not is_converted_call and self.flow.is_router(event.input, event.dim)
            quiet = {"sink": event.sink, "ours": True}
            self.flow.after_softmax(event.output, event.input, event.dim, is_router, **quiet)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if events.is_muted():
            return func(*args, **kwargs)
        if not any(getattr(x, "is_nested", False) for x in args) and compat.is_composite(func):
            with self:  # `linear` arrives whole on MPS, and `matmul` too in a model's own inference mode.
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        if any(word in name for word in KERNEL_WORDS):
            native = name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
            route = "native fast path" if native else "SDPA" if "scaled_dot_product" in name else name
            with events.muted():
                call = _kernel_call(func, args, kwargs) if route == "SDPA" else None
            self.report(result, route, -math.inf, call=call)
        elif name in _MATMULS:
            first = _MATMULS[name]
            if weights := self.flow.after_matmul(result, *args[first : first + 2]):
                self.report_written_out(result, weights)
            elif self.zero_scores_in and self.should_zero(result):
                zeroed = (*args[:first], torch.zeros_like(args[first]), *args[first + 1 :])
                result.copy_(func(*zeroed, **kwargs))
        elif getattr(func, "is_view", False) or name == "_unsafe_view":
            if isinstance(args[0], nn.Parameter):  # Offloading or FSDP may have just made it.
                self.flow.tag(result, self.flow.tag_of(args[0]))
        else:
            pointwise = torch.Tag.pointwise in getattr(func, "tags", ())
            if weights := self.flow.after_other(name, pointwise, args, kwargs, result):
                self.report_written_out(result, weights)
        return result

    def report_written_out(self, result: Tensor, weights: Weights) -> None:
        tag, matrix = weights.tag, weights.matrix
        route = "softmax1" if tag.ours else "matmul-softmax-matmul"
        self.report(result, route, tag.sink, weights=matrix, ours=tag.ours, softmaxes=tag.sources)
        query_axis = weights.query_axis if tag.projection else None
        output = self.flow.tag_of(result)._replace(projection=tag.projection or weights.values)
        self.flow.tag(result, output._replace(query_axis=query_axis))

    def should_zero(self, product: Tensor) -> bool:
        is_scores = self.flow.tag_of(product).role == Role.SCORES
        return is_scores and any(frame.module in self.zero_scores_in for frame in self.running)


def _kernel_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """The arguments of one of SDPA's kernels, as a call with no sink."""
    given = {**compat.by_name(compat.argument_names(func), args), **kwargs}
    if args[0].is_nested:
        return None
    query, key, value = args[:3]
    mask = given.get("attn_mask", given.get("attn_bias"))
    bottom_right = func.__name__.partition(".")[0] == "_scaled_dot_product_flash_attention"
    options = Options(is_causal=given.get("is_causal", False), scale=given.get("scale"), enable_gqa=True)
    offset = key.shape[-2] - query.shape[-2] if bottom_right else 0
    return prepare(RawCall(query, key, value, mask, -math.inf, options, offset))[0]
