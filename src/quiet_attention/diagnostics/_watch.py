"""`watch`: each head's abstention, from the attention that the user's own steps run."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._backends import dispatch
from .._convert.heads import stated_heads
from .._convert.softmax_layout import head_index, is_written_out
from .._core import compat, events
from .._core.call import Call, SinkKeys
from .._core.checks import accumulation_dtype
from .._core.events import Event
from .._core.position_bias import HIDDEN
from .._modules import Softmax1
from .._sinks import settings_of
from .._trace.model_state import no_compile
from .._trace.stack import running_calls
from ._heads import check_heads, sequence_keys, sorted_by_head
from ._structure import check_model, named_arguments
from ._tokens import TokenContext

# Small operators cost several times less in a row than between a model's large ones. So the calls' figures
# wait to be summed together, until there are this many calls or this many numbers.
_MOST_WAITING, _MOST_ELEMENTS = 64, 2**20


@contextlib.contextmanager
def watch(model: nn.Module) -> Iterator["Watcher"]:
    """Collect each head's mean abstention from the steps that run inside the `with`.

    It adds no hook to the model and waits for the device only in `read`. Padding
    is left out, and a checkpointed layer counts once. Keep each step's backward inside the `with` too.
    Compiled code runs uncompiled there, so watch only some steps of a compiled model.

    Args:
        model: Converted or absorbed, or one that calls `quiet_attention` or `softmax1` itself.

    Example:
        >>> import torch
        >>> from quiet_attention import QuietAttention
        >>> from quiet_attention.diagnostics import watch
        >>> model = torch.nn.ModuleDict({"attn": QuietAttention(8, 2, batch_first=True)})
        >>> x = torch.zeros(1, 3, 8)  # three keys and the sink share each row equally
        >>> with watch(model) as watcher:
        ...     model["attn"](x, x, x)[0].sum().backward()
        >>> watcher.read()
        {'attn/0': 0.25, 'attn/1': 0.25}
    """
    check_model("model", model)
    watcher = Watcher(model)
    # A compiled graph does not say which module is running.
    with no_compile(), events.subscribed(watcher._on_event):
        yield watcher
    if not watcher._has_seen:
        warnings.warn(
            f"watch saw no quiet attention run in the {type(model).__name__}: convert the model, and call it "
            "inside the `with`. For a stock model, use measure",
            stacklevel=3,
        )


class Watcher:
    """The running means that `watch` collects."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {x: name for name, x in model.named_modules() if not isinstance(x, Softmax1)}
        self._sums: dict[str, tuple[Tensor, Tensor | int]] = {}  # Each head's sum, and the count of queries.
        self._waiting: list[tuple[str, Tensor, Tensor | None]] = []
        self._elements, self._has_seen = 0, False

    def read(self) -> dict[str, float]:
        """`{"<module>/<head>": abstention}`, as a mean over the real queries since the last `read`."""
        self._sum_waiting()
        sums, self._sums = self._sums, {}
        means = {name or "(model)": total / count for name, (total, count) in sums.items() if count > 0}
        return {f"{name}/{head}": x for name in means for head, x in enumerate(means[name].tolist())}

    def _running_module(self) -> tuple[nn.Module | None, TokenContext]:
        """The model's innermost running module, if this run counts, and what is known of the tokens there."""
        if compat.in_backward():  # A checkpoint is repeating calls that have been counted.
            return None, TokenContext()
        calls = running_calls(self._names)
        context, inner = TokenContext(), []
        for call in reversed(calls):  # Search outwards for a mask that describes the queries.
            given = named_arguments(call.module, call.args, call.kwargs)
            alone = context.entering(given, may_sync=False)
            if alone.real is not None and alone.real_keys is None:
                context = alone
                break
            inner.append(given)
        for given in reversed(inner):
            context = context.entering(given, may_sync=False)
        return calls[-1].module if calls else None, context

    def _on_event(self, event: Event) -> None:
        if compat.transforming() or compat.exporting() or event.output.numel() == 0:
            return
        module, context = self._running_module()
        if module is None:
            return
        with torch.no_grad():
            if event.call is not None:
                self._add_call(module, context, event.call, kept_share(module, event).detach())
            elif event.route == "softmax1" and (kept := _row_sums(module, event)) is not None:
                self._add(module, kept, context.real_tokens(len(kept), kept.shape[2]))

    def _add_call(self, module: nn.Module, context: TokenContext, call: Call, kept: Tensor) -> None:
        (batch, _, queries), mask = kept.shape, call.mask
        real = context.real_tokens(batch, queries)
        if context.mask_name is None and mask is not None and queries == call.key.shape[2]:
            # In self-attention, a token that the mask hides from every query is padding.
            real = (mask if mask.dtype == torch.bool else mask > HIDDEN).any((1, 2)).expand(batch, queries)
        self._add(module, kept, real)

    def _add(self, module: nn.Module, kept: Tensor, real: Tensor | None) -> None:
        """Take the shares (B, H, L) that went to keys, and the real queries (B, L)."""
        self._waiting.append((self._names[module], kept.contiguous(), real))
        self._elements += kept.numel()
        self._has_seen = True
        if len(self._waiting) >= _MOST_WAITING or self._elements >= _MOST_ELEMENTS:
            self._sum_waiting()

    def _sum_waiting(self) -> None:
        waiting, self._waiting, self._elements = self._waiting, [], 0
        for name, kept, real in waiting:
            abstention = 1 - kept.to(accumulation_dtype(kept.dtype))
            count: Tensor | int = len(kept) * kept.shape[2]
            if real is not None:
                real = real.to(kept.device, non_blocking=not kept.is_cpu)
                abstention, count = torch.where(real.unsqueeze(1), abstention, 0), real.sum()
            total, before = self._sums.get(name, (None, 0))
            check_heads(name, total, kept.shape[1])
            self._sums[name] = abstention.sum((0, 2)) + (0 if total is None else total), count + before


def kept_share(module: nn.Module, event: Event) -> Tensor:
    """(B, H, L), the share of an attention's weight that went to the sequence's own keys."""
    call, keys = event.call, sequence_keys(module)
    assert call is not None
    if event.kept is not None and keys == slice(None):
        return event.kept()
    # Attending again, over values of 1 and without dropout, gives the sum of the weights.
    dtype, mask, sink_keys = accumulation_dtype(call.query.dtype), call.mask, call.sink_keys
    ones = torch.zeros_like(call.key, dtype=dtype)
    ones[:, :, keys] = 1.0
    if sink_keys is not None:
        query = None if sink_keys.query is None else sink_keys.query.to(dtype)
        sink_keys = SinkKeys(sink_keys.key.to(dtype), None, query, sink_keys.mask)
    mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    call = call._replace(query=call.query.to(dtype), key=call.key.to(dtype), value=ones, mask=mask)
    return dispatch(call._replace(dropout_p=0.0, sink_keys=sink_keys), "auto")[..., 0]


def _row_sums(module: nn.Module, event: Event) -> Tensor | None:
    """(B, H, L), the sums of what `softmax1` returned. None if that does not look like attention."""
    weights, dim, shape, settings = event.output, event.dim, event.output.shape, settings_of(module)
    is_attention = settings is not None and is_written_out(settings.softmax)
    by_rows = weights.ndim > 2 and dim == weights.ndim - 1
    if not (is_attention or (by_rows and (weights.ndim == 4 or shape[-1] == shape[-2]))):
        return None
    sums = weights.sum(dim, keepdim=True, dtype=accumulation_dtype(weights.dtype))
    index = head_index(module, shape)
    queries = shape[-2] if by_rows and (index is None or index.shape[-2] == 1) else 1
    if index is None:
        heads = shape[1] if by_rows and weights.ndim == 4 else stated_heads(module) or 1
        return sums.reshape(-1, heads if sums.numel() % (heads * queries) == 0 else 1, queries)
    return sorted_by_head(sums.reshape(-1, queries), index.expand(sums.shape).reshape(-1, queries)[:, 0])
