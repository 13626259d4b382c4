"""Runs a model on `convert`'s example, to find the modules in which ordinary attention runs."""

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core import compat, events
from .._trace import axes
from .._trace.flow import Role, Tag
from .._trace.softmaxes import TracedSoftmax, has_zero_key
from .._trace.stack import Frame, Line, running_lines
from .._trace.tracer import TracedAttention, Tracer, trace_attention
from .heads import module_heads
from .question import MIXES, Doubt, IsBlock, reason_to_leave
from .softmax_layout import follows_product, site_name, softmax_arguments, without_repeats

_SHIFTED = (
    "subtracts the largest score before its softmax, which would tie the sink to that score: "
    "remove the subtraction, which softmax does not need"
)
_RENORMALISED = (
    "divides its attention weights by their sum, which would cancel the sink: leave it out with where"
)
_HAS_SINK = "has a sink already, as {}, and would get a second: turn that off, or leave it out with where"
_ZERO_KEY = _HAS_SINK.format("a key whose value is zero throughout the example")
_NO_CALL_TO_REDIRECT = (
    "computes attention ({}) without calling F.scaled_dot_product_attention or softmax in its own code: "
    "call quiet_attention, softmax1 or apply_sink there"
)


class Finding(NamedTuple):
    """What is known of a module that is attention, or may be."""

    seen_in: nn.Module | None = None  # The example showed the attention there: in this module, or its twin.
    heads: int | None = None  # Those of its SDPA calls.
    problem: str | None = None  # Why it cannot be converted.
    doubt: Doubt | None = None  # Why the user must say whether it is attention.


Findings = dict[nn.Module, Finding]
Classes = tuple[type, ...]


class _SoftmaxCall(NamedTuple):
    """A Python call of softmax, which a converted block can redirect."""

    entry: dict[str, Any]  # The block's record of it, if it is attention. See `softmax_layout.py`.
    is_projected: bool


@dataclass
class ExampleRun:
    """What an example showed. With no example, everything is empty."""

    found: Findings = field(default_factory=dict)
    # Each module that ran, with the lines that were running whenever it called softmax, `exp` or SDPA.
    modules: dict[nn.Module, set[Line]] = field(default_factory=dict)
    harmless_lines: set[Line] = field(default_factory=set)  # These ran, and never around an attention.
    has_quiet_attention: bool = False
    calls: dict[TracedSoftmax, _SoftmaxCall] = field(default_factory=dict)
    owners: dict[TracedSoftmax, nn.Module] = field(default_factory=dict)  # Each attention has its block.

    def layout(self, block: nn.Module, blocks: Container[nn.Module]) -> dict[str, Any]:
        """The softmax calls that `block` will see, which are those outside the `blocks` within it."""
        passes = defaultdict(list)
        for softmax in (x for x in self.calls if block in (frame.module for frame in x.running)):
            frame = next(x for x in softmax.running[::-1] if x.module is block or x.module in blocks)
            if frame.module is block:
                passes[frame].append(self._entry(softmax, block))
        longest, *others = sorted(passes.values(), key=len, reverse=True) or [[]]
        more = [x for calls in others for x in calls if x not in longest]
        return {"calls": without_repeats(longest + more)}

    def _entry(self, softmax: TracedSoftmax, block: nn.Module) -> dict[str, Any]:
        entry, is_projected = self.calls[softmax]
        attends = self.owners.get(softmax) is block
        heads = entry["heads"] if attends else None
        if heads is not None:
            # The module's own count must confirm two cases. A projection's features may be learned queries
            # and not heads, and what looks like a single head may be one turn of a loop over them.
            count, stated = math.prod(count for _, count, _ in heads), module_heads(block)
            is_doubtful = is_projected if count > 1 else stated is not None
            heads = None if is_doubtful and count != stated else heads
        return {**entry, "attends": attends, "heads": heads}


def run_example(model: nn.Module, args: Any, kwargs: Any, is_block: IsBlock, listed: Classes) -> ExampleRun:
    """Only blocks are reported, and `listed` are the classes in the user's `blocks`."""
    recorder = _Recorder(is_block, listed)
    recorder.watch(model, args, kwargs)
    if model.training and any(x.reason is None for x in recorder.run.calls):
        recorder.watch(model, args, kwargs, evaluation=True)  # A block may take another softmax there.
    return recorder.conclude()


class _Recorder(TorchFunctionMode):
    """Records the Python calls that a converted block would redirect, beside what the tracer sees."""

    tracer: Tracer

    def __init__(self, is_block: IsBlock, listed: Classes) -> None:
        super().__init__()
        self.is_block, self.listed, self.run = is_block, listed, ExampleRun()
        self.in_sdpa = self.after_product = False
        self.softmaxes: dict[TracedSoftmax, set[Line]] = {}  # Each has the lines that were running.
        self.attentions: list[TracedAttention] = []
        self.sdpa_owners: dict[frozenset[Any], nn.Module] = {}  # By the projections of queries and keys.

    def watch(self, model: nn.Module, args: Any, kwargs: Any, evaluation: bool = False) -> None:
        with trace_attention(model, self.add_attention, self.add_softmax, evaluation) as self.tracer, self:
            model(*args, **kwargs)

    def add_attention(self, attention: TracedAttention) -> None:
        if attention.ours or (self.is_block(attention.module) and not self.in_sdpa):
            self.attentions.append(attention)

    def add_softmax(self, softmax: TracedSoftmax) -> None:
        if self.is_block(softmax.running[-1].module):
            self.softmaxes[softmax] = running_lines()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if events.is_muted():
            return func(*args, **kwargs)
        running, name, is_sdpa = self.tracer.running, getattr(func, "__name__", ""), func is compat.STOCK_SDPA
        lines = running_lines() if is_sdpa or "softmax" in name or name in ("exp", "exp_") else set()
        for frame in running:
            self.run.modules.setdefault(frame.module, set()).update(lines)
        self.after_product = follows_product(name, args, self.after_product)
        self.in_sdpa = is_sdpa and self.is_block(running[-1].module)
        if self.in_sdpa:
            self.add_sdpa(running, **{**compat.by_name(("query", "key", "value"), args), **kwargs})
        result = func(*args, **kwargs)
        self.in_sdpa = False
        if arguments := softmax_arguments(func, args, kwargs):
            logits, dim, _ = arguments
            scores = self.tracer.flow.tag_of(logits)
            for softmax in filter(self.softmaxes.__contains__, self.tracer.flow.tag_of(result).sources):
                entry = {"ndim": logits.ndim, "dim": dim, "product": self.after_product}
                entry |= {"site": site_name(softmax.line), "heads": _head_layout(logits, scores, dim)}
                self.run.calls[softmax] = _SoftmaxCall(entry, scores.role == Role.PROJECTED)
        return result

    def add_sdpa(self, running: list[Frame], query: Tensor, key: Tensor, value: Tensor, **_: Any) -> None:
        module = self.innermost_listed(running) or running[-1].module
        heads = query.shape[1] if query.ndim == 4 else None
        before = self.run.found.get(module, Finding(module, heads))
        with events.muted():
            has_sink = not query.is_nested and has_zero_key(value, query.shape[-2])
        problem = before.problem or (_ZERO_KEY if has_sink else None)
        self.run.found[module] = Finding(module, heads if heads == before.heads else None, problem)
        self.sdpa_owners[frozenset(self.tracer.flow.tag_of(x).projection for x in (query, key))] = module

    def innermost_listed(self, frames: list[Frame]) -> nn.Module | None:
        return next((x.module for x in frames[::-1] if isinstance(x.module, self.listed)), None)

    def conclude(self) -> ExampleRun:
        run, left = self.run, []
        for softmax in (x for x in self.softmaxes if not x.ours):
            owners = softmax.owners()
            owner = self.innermost_listed(owners)
            if reason_to_leave(softmax, self.is_block):
                left.append(softmax)
            elif owner is not None or softmax.is_attention:
                self.claim(softmax, owners[0].module if owner is None else owner)
            else:
                finding = run.found.get(owners[0].module, Finding())
                run.found[owners[0].module] = finding._replace(doubt=Doubt(MIXES, softmax.line))

        attending = set(run.found)
        for softmax in left:
            listed = self.innermost_listed(softmax.running)
            # These are the weights of an SDPA call, computed again to be shown.
            shown = self.sdpa_owners.get(frozenset(softmax.factors)) if all(softmax.factors) else None
            if shown is not None and any(frame.module is shown for frame in softmax.running):
                self.claim(softmax, shown)
            elif listed is not None and attending.isdisjoint(listed.modules()):
                beside = (x for x in left if any(frame.module is listed for frame in x.running))
                if softmax.used_in or not any(x.used_in for x in beside):
                    self.claim(softmax, listed)

        for attention in self.attentions:
            if not (attention.ours or attention.softmaxes):
                run.found[attention.module] = Finding(problem=_NO_CALL_TO_REDIRECT.format(attention.route))
        run.has_quiet_attention = any(x.ours for x in self.attentions)
        suspect = (lines for x, lines in self.softmaxes.items() if x in run.owners or not x.reason)
        run.harmless_lines = set().union(*run.modules.values()).difference(*suspect)
        return run

    def claim(self, softmax: TracedSoftmax, block: nn.Module) -> None:
        """This softmax is the block's attention."""
        self.run.owners[softmax] = block
        finding = self.run.found.get(block, Finding())
        problem = _problem(softmax) if softmax in self.run.calls else _NO_CALL_TO_REDIRECT.format("a softmax")
        self.run.found[block] = finding._replace(seen_in=block, problem=finding.problem or problem)


def _problem(softmax: TracedSoftmax) -> str | None:
    if softmax.is_shifted or softmax.is_renormalised:
        return _SHIFTED if softmax.is_shifted else _RENORMALISED
    if 0 < softmax.mixed_keys == softmax.keys - 1:
        return _HAS_SINK.format("a logit whose weight it drops")
    return _ZERO_KEY if softmax.has_zero_key else None


def _head_layout(logits: Tensor, scores: Tag, dim: int) -> list[list[Any]] | None:
    """Where the heads lie in the logits, in the form that `softmax_layout.py` gives, or None if unknown."""
    if scores.axis is None:
        return None
    heads: list[list[Any]] = []
    for part in axes.parts(logits, scores.axis):
        size = logits.shape[part.dim]
        layout = "whole" if part.size == size else "inner" if part.inner == 1 else "outer"
        fits = size % part.size == 0 and (layout != "outer" or part.size * part.inner == size)
        if not fits or part.dim == dim or any(part.dim == entry[0] for entry in heads):
            return None
        heads.append([part.dim, part.size, layout])
    return heads
