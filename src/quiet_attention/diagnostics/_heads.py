"""Reads the weights of an attention that has run, head by head, and which of its tokens are real."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._convert.heads import stated_heads
from .._convert.softmax_layout import head_index
from .._core import compat, events
from .._core.call import Call
from .._core.position_bias import HIDDEN
from .._modules import QuietAttention
from .._softmax import normalise
from .._trace.model_state import no_fast_path
from .._trace.stack import running_calls
from .._trace.tracer import TracedAttention, trace_attention
from .._trace.weights import all_logits, documents, query_blocks
from ._structure import cross_attention_source, named_arguments
from ._tokens import TokenTracker

RowBlocks = Iterable[tuple[slice, Tensor]]  # A map over queries and keys, a range of its rows at a time.


class Maps(NamedTuple):
    """One batch of one module's attention."""

    weights: RowBlocks  # (B, H, rows, S)
    real_queries: Tensor  # (B, L)
    visible_keys: Tensor  # (B, S), True where some real query may look.
    real_keys: Tensor  # (B, S). A visible key is padding if the model does not mask its padding.
    key_ids: Tensor | None  # (B, S)


class LogSumExpRecorder(compat.DispatchMode):
    """Keeps the latest log-sum-exp that the model has computed.

    Granite's eager attention takes an ordinary softmax, and then applies its sinks by scaling the output with
    sigmoid(lse - module.sinks). The weights that meet the values do not show that.
    """

    latest: Tensor | None = None

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func is torch.ops.aten.logsumexp.default:
            self.latest = result
        return result


def stock_sinks(module: nn.Module) -> Tensor | None:
    """The sink logits of a stock transformers module that has them."""
    sinks = getattr(module, "sinks", None)
    return sinks if isinstance(sinks, Tensor) else None


class Observer:
    """Runs a model, and hands its attention's weights and its modules' outputs to a subclass."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.tracker = model, TokenTracker(model)
        self._pending: list[MapReader] = []
        self._lse = LogSumExpRecorder()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_sinks = any(stock_sinks(module) is not None for module in self.model.modules())
        tracing = trace_attention(self.model, self._on_attention, evaluation=True)
        with no_fast_path(), self.tracker.tracking(self._on_output), tracing:  # noqa: SIM117
            with self._lse if has_sinks else contextlib.nullcontext():
                self.model(*args, **kwargs)

    def on_weights(self, reader: "MapReader") -> None:
        """An attention has run, and the module around it has returned."""

    def on_output(self, name: str, args: Any, output: Any) -> None:
        """The module of this name has returned."""

    def _on_attention(self, attention: TracedAttention) -> None:
        # Its weights are read when a module returns, since `apply_sink` may yet give it another sink.
        self._pending.append(MapReader(attention, self.tracker, self._lse.latest))
        self._lse.latest = None

    def _on_output(self, name: str, args: Any, output: Any) -> None:
        with events.muted():
            while self._pending:
                self.on_weights(self._pending.pop(0))
            self.on_output(name, args, output)


class MapReader:
    """Made while an attention's module is running, since it needs the arguments of the running modules."""

    def __init__(self, attention: TracedAttention, tracker: TokenTracker, lse: Tensor | None) -> None:
        self.lse = lse
        self.attention, self.tracker, self.context = attention, tracker, tracker.context()
        self.call, self.weights = attention.call, attention.weights  # The tracer will drop its references.
        calls = reversed(running_calls(tracker.stack.names))
        arguments = [named_arguments(call.module, call.args, call.kwargs) for call in calls]
        self.masks = [x for given in arguments for name, x in given.items() if "mask" in name]
        source = cross_attention_source(attention.module, arguments[0]) if arguments else None
        self.is_cross_attention = source is not None
        self.key_context = self.context if source is None else tracker.context_of.get(source, tracker.outside)

    def size(self) -> int:
        """The number of weights."""
        if self.call is None:
            return 0 if self.weights is None else self.weights.numel()
        return self.call.query.shape[:3].numel() * self.call.key.shape[2]

    def read(self) -> Iterator[Maps]:
        """The maps of the batch, or of each document if it is packed."""
        keys = sequence_keys(self.attention.module)
        if self.weights is not None:
            weights = _by_head(self.weights, self.attention.module, self.context.real)[..., keys]
            if weights.numel():
                weights, whole = self._with_stock_sinks(weights), slice(None)
                visible = self._eager_mask(weights)
                yield self._maps([(whole, weights)], [(whole, visible)], visible.shape, weights.device)
        elif self.call is not None:
            sink = self.attention.sink  # `apply_sink` may have changed it since the kernel ran.
            if "apply_sink" in self.attention.route:
                sink = sink.reshape(1, -1, 1) if isinstance(sink, Tensor) and sink.ndim < 3 else sink
                self.call = self.call._replace(sink=sink)
            for call in documents(self.call):
                shape = torch.Size([len(call.query), call.query.shape[2], call.key[:, :, keys].shape[2]])
                if shape.numel():
                    seen = ((rows, _visible(part)[..., keys]) for rows, part in query_blocks(call))
                    blocks = ((rows, _weights(part)[..., keys]) for rows, part in query_blocks(call))
                    yield self._maps(blocks, seen, shape, call.query.device)
            if self.call.packing is not None:
                self.tracker.real_queries = None
        else:
            raise ValueError(
                f"model must run attention whose weights can be seen, got {self.attention.route} in "
                f"{self.attention.name!r}: switch it to SDPA or eager attention for the measurement"
            )

    def _maps(self, weights: RowBlocks, visible: RowBlocks, shape: torch.Size, device: torch.device) -> Maps:
        batch, queries, keys = shape
        declared, previous = self.context.real_tokens(batch, queries), self.tracker.real_queries
        is_same = previous is not None and previous.shape == shape[:2]
        if declared is None and self.is_cross_attention and is_same:
            declared = previous  # Cross-attention follows the self-attention of the same queries.
        real = torch.ones(batch, queries, dtype=torch.bool, device=device)
        if declared is not None:
            real &= declared.to(device)
        visible_keys = torch.zeros(batch, keys, dtype=torch.bool, device=device)
        for rows, block in visible:
            real[:, rows] &= block.any(2)
            visible_keys |= (block & real[:, rows, None]).any(1)
        if declared is None and queries == keys and not self.is_cross_attention:
            real &= visible_keys  # In self-attention, a token that is hidden from every query is padding.
        self.tracker.real_queries = real
        real_keys = self.key_context.real_tokens(batch, keys)
        real_keys = visible_keys if real_keys is None else visible_keys & real_keys.to(device)
        ids = self.tracker.ids(self.attention.name, self.key_context, (batch, keys))
        return Maps(weights, real, visible_keys, real_keys, ids)

    def _with_stock_sinks(self, weights: Tensor) -> Tensor:
        """The weights, scaled as the output will be if the module has yet to apply its sinks."""
        sinks = stock_sinks(self.attention.module)
        if sinks is None or self.lse is None or self.lse.shape != weights.shape[:3] or self.attention.ours:
            return weights
        return weights * (self.lse - sinks.view(1, -1, 1)).sigmoid().unsqueeze(3)

    def _eager_mask(self, weights: Tensor) -> Tensor:
        """(B, L, S), the mask that eager attention has applied. True is where some head may look.

        A weight of zero may be underflow, so it proves nothing alone. A mask among the modules' arguments
        counts if all that it hides has no weight, which also settles whether True means hidden in it.
        """
        batch, _, queries, keys = weights.shape
        candidates = [mask[:, None] for mask in self.tracker.masks]
        for mask in self.masks:
            if isinstance(mask, Tensor) and mask.ndim in (3, 4):
                readings = [mask > HIDDEN] if (mask < 0).any() else [mask != 0, mask == 0]
                candidates += [x.any(1) if x.ndim == 4 else x for x in readings]
        has_weight = (weights != 0).any(1)
        visible = torch.ones_like(has_weight)
        for mask in candidates:
            if mask.shape[0] in (1, batch) and mask.shape[1] in (1, queries) and mask.shape[2] == keys:
                mask = mask.to(weights.device)
                # Softmax spreads a fully hidden row over all its keys, so such a row is no evidence.
                if mask.any() and not (has_weight & ~mask & mask.any(2, keepdim=True)).any():
                    visible &= mask
        return visible


def check_heads(name: str, sums: Tensor | None, heads: int) -> None:
    if sums is not None and sums.shape[-1] != heads:
        raise ValueError(f"model must run one number of heads in {name!r}, got {sums.shape[-1]} and {heads}")


def sequence_keys(module: nn.Module) -> slice:
    """Which of an attention's keys are the sequence's. Weight on the others is abstention."""
    if isinstance(module, nn.MultiheadAttention) and not isinstance(module, QuietAttention):
        return slice(-(module.add_zero_attn + (module.bias_k is not None)) or None)
    return slice(None)


def _weights(call: Call) -> Tensor:
    sink = call.sink.unsqueeze(-1) if isinstance(call.sink, Tensor) else call.sink
    return normalise(all_logits(call), 3, sink)[..., : call.key.shape[2]]


def _visible(call: Call) -> Tensor:
    """(B, L, S), True where some head may look."""
    mask = call.full_mask()
    if mask is None:
        mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=call.query.device)
    visible = (mask if mask.dtype == torch.bool else mask > HIDDEN).any(1)
    return visible.expand(call.query.shape[0], call.query.shape[2], call.key.shape[2])


def sorted_by_head(rows: Tensor, heads: Tensor) -> Tensor:
    """Rows (B * H, ...) in any order as (B, H, ...). `heads`, on the CPU, gives the head of each row."""
    order = heads.argsort(stable=True).to(rows.device, non_blocking=True)
    return rows[order].unflatten(0, (int(heads.max()) + 1, -1)).transpose(0, 1)


def _by_head(weights: Tensor, module: nn.Module, padding_mask: Tensor | None) -> Tensor:
    """Eager weights as (B, H, L, S). They reach the tracer with the batch and the heads merged."""
    if weights.ndim == 2:
        return weights[None, None]
    base, merged = weights._base, len(weights)
    is_flattened_view = base is not None and base.ndim > 3 and math.prod(base.shape[:-2]) == merged
    shape = base.shape if base is not None and is_flattened_view else weights.shape
    index = head_index(module, shape)  # `convert` has found the layout of the attention that it redirects.
    if index is not None and index.shape[-2:] == (1, 1):
        return sorted_by_head(weights, index.expand(*shape[:-2], 1, 1).flatten())
    if is_flattened_view:
        return weights.unflatten(0, (shape[0], -1))
    if (heads := stated_heads(module)) and merged % heads == 0:
        return weights.unflatten(0, (-1, heads))
    if padding_mask is not None and merged % len(padding_mask) == 0:
        return weights.unflatten(0, (len(padding_mask), -1))
    return weights.unsqueeze(1)
