"""One checked attention call, in the single form that every back end takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import compat
from .band import Band, combine, to_additive, to_bool
from .checks import Sink
from .packing import Packing


class SinkKeys(NamedTuple):
    """Keys outside the sequence that every query sees. The shapes are those that they have in a `Call`.

    Only absorbed models use the last two fields, which `quiet_attention` does not offer.
    """

    key: Tensor  # (B or 1, G, P, E)
    value: Tensor | None = None  # (B or 1, G, P, Ev). None means zeros.
    query: Tensor | None = None  # (B, H, L, E). If given, it scores these keys in place of the call's query.
    mask: Tensor | None = None  # (B or 1, 1, L or 1, P), bool. If given, it hides the keys that are False.

    def map_queries(self, function: Callable[[Tensor], Tensor]) -> "SinkKeys":
        """Apply a function to the tensors that have a row for each query."""
        return SinkKeys(self.key, self.value, *(None if x is None else function(x) for x in self[2:]))


# The names of `Call.tensors()`, in their order.
TENSORS = ("query", "key", "value", "mask", "sink", *(f"sink_{x}" for x in SinkKeys._fields), "offsets")


def sink_keys_of(key: Any, value: Tensor | None) -> SinkKeys | None:
    return None if key is None and value is None else SinkKeys(key, value)


class Call(NamedTuple):
    """The tensors and options of one attention call, after `prepare` has checked and reshaped them.

    The methods that a decode step passes through call `Call(...)`, since `_replace` is slower.
    """

    query: Tensor  # (B, H, L, E)
    key: Tensor  # (B, G, S, E), where G divides H
    value: Tensor  # (B, G, S, Ev)
    mask: Tensor | None  # 4-D, and broadcasts to (B, H, L, S). It is bool (True attends) or additive.
    sink: Sink  # A tensor is 3-D, has the logits' dtype, and broadcasts to (B, H, L).
    band: Band
    scale: float  # Always positive.
    dropout_p: float = 0.0
    softcap: float | None = None
    packing: Packing | None = None  # With it, B is 1, there is no mask, and the band holds in each document.
    sink_keys: SinkKeys | None = None

    def is_empty(self) -> bool:
        return self.query.numel() == 0 or self.value.numel() == 0

    def needs_grad(self) -> bool:
        return any(compat.needs_grad(tensor) for tensor in self.tensors())

    def tensors(self) -> tuple[Any, ...]:
        """Each of `TENSORS`, or None. An autograd function sees only tensors that are its own arguments."""
        query, key, value, mask, sink, _, _, _, _, packing, sink_keys = self
        offsets = None if packing is None else packing.offsets
        sinks = sink if isinstance(sink, Tensor) else None
        return query, key, value, mask, sinks, *(sink_keys or (None,) * 4), offsets

    def with_tensors(self, tensors: Any) -> "Call":
        """The same call on other tensors, which come in the order of `tensors()`."""
        query, key, value, mask, sinks, *sink_key_tensors, offsets = tensors
        _, _, _, _, sink, band, scale, dropout_p, softcap, packing, _ = self
        if sinks is not None or isinstance(sink, Tensor):
            sink = sinks
        if packing is not None:
            packing = Packing(offsets, *packing[1:])
        sink_keys = None if sink_key_tensors[0] is None else SinkKeys(*sink_key_tensors)
        return Call(query, key, value, mask, sink, band, scale, dropout_p, softcap, packing, sink_keys)

    def without_tensors(self) -> "Call":
        """The call's options alone, which an autograd context can hold without keeping memory alive."""
        return self.with_tensors((None,) * len(TENSORS))

    def with_additive_mask(self) -> "Call":
        query, key, value, mask, *rest = self
        if mask is None or mask.dtype != torch.bool:
            return self
        return Call(query, key, value, to_additive(mask, query.dtype), *rest)  # type: ignore[arg-type]

    def with_copied_mask(self) -> "Call":
        """The call with a copy of its bool mask, for a back end that keeps the mask until backward.

        SDPA keeps only an additive copy, so its callers may refill a bool mask or make it in inference mode.
        """
        mask = self.mask
        if mask is None or mask.dtype != torch.bool or compat.exporting() or not self.needs_grad():
            return self
        is_opaque = torch.compiler.is_compiling() and not compat.transforming()
        return self._replace(mask=_opaque_copy(mask) if is_opaque else mask.clone())

    def full_mask(self) -> Tensor | None:
        """One mask that holds the band and the document boundaries too."""
        queries, keys, device = self.query.shape[2], self.key.shape[2], self.query.device
        if self.packing is not None:
            return self.packing.mask(self.band, queries, keys, device)
        return combine(self.mask, self.band.mask(queries, keys, device))

    def without_unseen_keys(self) -> "Call":
        """The same call on views of only those keys that are in some query's band."""
        if self.band.is_full() or self.packing is not None or compat.exporting():
            return self
        query, key, value, mask, sink, band, *rest = self
        queries, keys = query.shape[2], key.shape[2]
        first, last = band.key_range(0, queries, keys)
        if last - first != keys:
            key, value = key[:, :, first:last], value[:, :, first:last]
            mask = mask if mask is None or mask.shape[3] == 1 else mask[..., first:last]
        return Call(query, key, value, mask, sink, band.within(0, queries, first, last), *rest)  # type: ignore[arg-type]

    def fully_masked_rows(self) -> Tensor | None:
        """True, broadcasting to (B, H, L), for a query that sees no key of the sequence. None if all see one.

        The kernels' log-sum-exp cannot tell: for such a row it is 0 or +inf.
        """
        (low, high), mask = self.band, self.mask
        queries, keys, device = self.query.shape[2], self.key.shape[2], self.query.device
        if self.packing is not None:
            return self.packing.fully_masked_rows(self.band, queries, device)
        if mask is None:
            if (low is None or low + queries <= keys) and (high is None or high >= 0):
                return None
            first, last = self.band.key_ranges(torch.arange(queries, device=device), keys)
            return first >= last
        mask = to_bool(mask)
        if self.band.is_full():
            return ~mask.any(3)
        if mask.shape[2] != 1:
            return ~(mask & self.band.mask(queries, keys, device)).any(3)  # type: ignore[operator]
        # All queries share this mask, so counting the visible keys before each position avoids an L x S one.
        first, last = self.band.key_ranges(torch.arange(queries, device=device), keys)
        before = torch.nn.functional.pad(mask[:, :, 0].expand(-1, -1, keys).cumsum(2), (1, 0))
        return before[:, :, first] >= before[:, :, last]


@torch.library.custom_op("quiet_attention::opaque_copy", mutates_args=())
def _opaque_copy(tensor: Tensor) -> Tensor:
    """A copy that the compiler keeps. It would drop a `clone`, and have backward read the original."""
    return tensor.clone()


_opaque_copy.register_fake(torch.empty_like)
