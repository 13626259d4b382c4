"""The keys and values that an attention keeps from one decoding step to the next."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._backends import attend, attend_with_weights
from ._core import compat
from ._core.band import to_additive
from ._core.checks import autocast_to, check_integer, check_window
from ._core.module_masks import merged_mask
from ._core.options import RawCall
from ._core.prepare import prepare

_MIN_SPARE = 16  # A new buffer has at least this many free positions.
_ROLLBACK = 16  # A key is dropped this many tokens after it leaves the window, so a draft can be cropped.
CACHES: "weakref.WeakValueDictionary[int, KVCache]" = weakref.WeakValueDictionary()  # Each is under its id.


class Step(NamedTuple):
    """A call on the new tokens alone. The columns of its mask are all the tokens so far."""

    raw: RawCall
    padding: Tensor | None  # It is (N, new tokens) or (N, all so far), and additive. The cache remembers it.
    mask_has_padding: bool = False  # The mask stands alone, without the padding that is remembered.
    need_weights: bool = False


def attend_uncached(raw: RawCall, need_weights: bool) -> list[Tensor]:
    """The output, and then the weights if they are needed."""
    if not need_weights:
        return [attend(raw)]
    output, weights = attend_with_weights(prepare(raw)[0], raw.options.backend)
    return [output, weights.to(output.dtype)]


class Held(NamedTuple):
    """The tokens that a cache holds. Their keys and values are positions `start:stop` of two buffers."""

    buffers: tuple[Tensor, ...]  # Each is (..., capacity, width).
    start: int
    stop: int
    padding: Tensor | None  # (N, stop - start), added to the logits

    def keys_and_values(self) -> list[Tensor]:
        return [buffer.narrow(-2, self.start, self.stop - self.start) for buffer in self.buffers]

    def narrowed(self, start: int, stop: int) -> "Held":
        padding = None if self.padding is None else self.padding[:, start - self.start : stop - self.start]
        return Held(self.buffers, start, stop, padding)

    def copied(self, spare: int) -> "Held":
        """The same tokens in new buffers, which have this many free positions."""
        buffers = tuple(F.pad(x, (0, 0, 0, spare)).contiguous() for x in self.keys_and_values())
        return Held(buffers, 0, self.stop - self.start, self.padding)


class KVCache:
    """What one attention has seen so far. Pass it as `cache=`, with only the new tokens.

    Each call continues the sequence, so each layer needs a cache of its own.

    Example:
        >>> import torch
        >>> from quiet_attention import KVCache, quiet_attention
        >>> cache, x = KVCache(), torch.randn(1, 2, 5, 8)
        >>> prompt, token = x.split([4, 1], 2)
        >>> _ = quiet_attention(prompt, prompt, prompt, is_causal=True, cache=cache)
        >>> step = quiet_attention(token, token, token, is_causal=True, cache=cache)
        >>> cache.length, torch.allclose(step, quiet_attention(x, x, x, is_causal=True)[:, :, 4:], atol=1e-6)
        (5, True)
    """

    def __init__(self) -> None:
        self._length = 0
        self._held: Held | None = None
        self._lookback: int | None = None  # A query sees this many earlier keys, or all of them for None.
        self._has_gradients = False  # Autograd may follow the held tokens.
        self._owner: weakref.ref[nn.Module] | None = None
        self._handle: Tensor | None = None  # A compiled graph finds the cache by this.
        if not torch.compiler.is_compiling():
            with torch.inference_mode(False):
                self._handle, CACHES[id(self)] = torch.tensor([id(self)], device="cpu"), self

    @property
    def length(self) -> int:
        """The number of tokens seen, padding included, which is the position of the next one."""
        return self._length

    # The count is kept as a tensor's size. The compiler would take an int for a constant, and compile each
    # step anew, where it finds the cache in a module or a global. It does the same with sizes below 2.
    @property
    def _length(self) -> int:
        return self._counter.shape[0] - 2

    @_length.setter
    def _length(self, length: int) -> None:
        self._counter = torch.empty(length + 2, 0, device="cpu")

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Keep these rows of the batch, in this order. A row may be picked more than once, as for beams."""
        compat.break_graph()
        if (held := self._held) is not None:
            rows = check_rows(indices, held.buffers[0])
            buffers = tuple(x.index_select(0, rows) for x in held.buffers)
            padding = None if held.padding is None else held.padding.index_select(0, rows)
            self._held = Held(buffers, held.start, held.stop, padding)

    def crop(self, length: int) -> None:
        """Go back to the first `length` tokens. With a window, only the last 16 are sure to be removable."""
        removed, held = self._length - self._check_crop(length), self._held
        if held is not None and removed:
            is_full = held.stop == held.buffers[0].shape[-2]  # Autograd may have saved such a buffer.
            held = held.narrowed(held.start, max(held.stop - removed, held.start))
            self._length, self._held = self._length - removed, held.copied(0) if is_full else held

    def reset(self) -> None:
        """Forget every token, to start again with any batch."""
        compat.break_graph()
        self._length, self._held, self._owner, self._has_gradients = 0, None, None, False

    def __repr__(self) -> str:
        return f"KVCache(length={self._length})"

    def __getstate__(self) -> dict[str, Any]:
        held = self._held and self._held.copied(0)
        return {"length": self._length, "_held": held, "lookback": self._lookback}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KVCache.__init__(self)
        self._length, self._held, self._lookback = state["length"], state["_held"], state.get("lookback")
        self._has_gradients = self._held is not None and any(x.requires_grad for x in self._held.buffers)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> "KVCache":
        """A copy belongs to the same module, or to that module's copy if one has been made."""
        other, owner = KVCache(), self._owner and self._owner()
        other.__setstate__(self.__getstate__())
        other._owner = None if owner is None else weakref.ref((memo or {}).get(id(owner), owner))
        return other

    __copy__ = __deepcopy__

    def _check_crop(self, length: Any) -> int:
        compat.break_graph()
        length = check_integer("length", length.item() if isinstance(length, Tensor) else length)
        if not 0 <= length <= self._length:
            raise ValueError(f"length must be from 0 to the cache's length {self._length}, got {length}")
        if length < self._length and not self._has_keys_before(length, self._lookback):
            raise ValueError(
                f"length must not need keys that the window has dropped, got {length} of {self._length} "
                f"tokens: crop at most {_ROLLBACK}, or reset the cache"
            )
        return length

    def _has_keys_before(self, position: int, lookback: int | None) -> bool:
        """Whether the cache holds all the earlier keys that a query at this position sees."""
        first = 0 if lookback is None else max(position - lookback, 0)
        return first == position or self._held is None or first >= self._dropped()

    def _dropped(self) -> int:
        return 0 if self._held is None else self._length - (self._held.stop - self._held.start)

    def _needs_autograd(self, step: Step) -> bool:
        if compat.forward_mode() or compat.transforming():
            return True
        tensors = (*step.raw[:5], step.padding, *(step.raw.sink_keys or ()))
        return torch.is_grad_enabled() and (self._has_gradients or any(map(compat.needs_grad, tensors)))

    def _attend(self, step: Step) -> list[Tensor]:
        """The output, and the weights if the step needs them. After an error the cache is as it was."""
        query, key, value, mask, sink, options, _, sink_keys, _ = step.raw
        lookback = (check_window(options.window) or (None,))[0]
        autocast = compat.autocast_dtype(key.device)
        key, value = autocast_to(key, autocast), autocast_to(value, autocast)
        self._check_step(step, key, value, lookback)
        new, dropped, is_tracked = key.shape[-2], self._dropped(), self._needs_autograd(step)
        held = self._appended(key, value, step.padding, is_tracked or compat.tracing())
        mask = None if mask is None else mask[..., dropped:]
        if held.padding is not None and not step.mask_has_padding:
            mask = merged_mask(None if mask is None else to_additive(mask, query.dtype), held.padding)
        key, value = held.keys_and_values()
        raw = RawCall(query, key, value, mask, sink, options, self._length - dropped, sink_keys)
        output, *weights = attend_uncached(raw, step.need_weights)

        if lookback is not None and held.stop - held.start > lookback + _ROLLBACK:
            held = held.narrowed(held.stop - lookback - _ROLLBACK, held.stop)
        if not is_tracked and held.stop == held.buffers[0].shape[-2]:
            held = held.copied(max((held.stop - held.start) // 2, _MIN_SPARE))  # Growing by half is cheap.
        self._length, self._held, self._lookback = self._length + new, held, lookback
        self._has_gradients = any(x.requires_grad for x in held.buffers)
        return [output, *(F.pad(x, (dropped, 0)) for x in weights)]

    def _check_step(self, step: Step, key: Tensor, value: Tensor, lookback: int | None) -> None:
        new, total = key.shape[-2], self._length + key.shape[-2]
        offset, mask = step.raw.query_offset, step.raw.mask
        if offset is not None and offset != self._length:
            raise ValueError(
                f"query_offset must be None or the cache's length {self._length}, got {offset!r}"
            )
        if mask is not None and mask.shape[-1:] != (total,):
            raise ValueError(
                f"attn_mask must cover the {total} tokens so far, got {tuple(mask.shape)}: pass the new "
                "tokens alone, with is_causal=True in place of a causal mask"
            )
        if step.padding is not None and (given := step.padding.shape[1]) not in (new, total):
            raise ValueError(f"key_padding_mask must cover {new} new tokens or all {total}, got {given}")
        if not compat.tracing() and compat.in_backward():
            raise ValueError(
                "cache would take this step's tokens twice, as gradient checkpointing is running it again: "
                "pass no cache to a checkpointed call"
            )
        if self._held is not None and (was := _layout(*self._held.buffers)) != (now := _layout(key, value)):
            raise ValueError(f"cache holds (batch size, heads, width, dtype, device) = {was}, got {now}")
        if not self._has_keys_before(self._length, lookback):
            raise ValueError(f"cache has dropped {self._dropped()} keys, which a wider window now needs")

    def _appended(self, key: Tensor, value: Tensor, padding: Tensor | None, is_tracked: bool) -> Held:
        """The held tokens and then the new ones. What lies past `stop` in a buffer is free to be written."""
        new = key.shape[-2]
        buffers, start, stop, earlier = self._held or Held((key[..., :0, :], value[..., :0, :]), 0, 0, None)
        count = stop - start + new
        if padding is not None and padding.shape[1] >= count:  # It is copied, since the caller may reuse it.
            padding = padding[:, padding.shape[1] - count :].clone()
        elif earlier is not None:
            padding = F.pad(earlier, (0, new)) if padding is None else torch.cat([earlier, padding], 1)
        elif padding is not None:
            padding = F.pad(padding, (count - new, 0))
        # Autograd and `vmap` would not follow a write in place, and an inference tensor refuses one.
        is_fixed = is_tracked or (buffers[0].is_inference() and not torch.is_inference_mode_enabled())
        if is_fixed or stop + new > buffers[0].shape[-2]:
            pairs = zip(buffers, (key, value), strict=True)
            return Held(tuple(torch.cat([x[..., start:stop, :], y], -2) for x, y in pairs), 0, count, padding)
        buffers[0].narrow(-2, stop, new).copy_(key)
        buffers[1].narrow(-2, stop, new).copy_(value)
        return Held(buffers, start, stop + new, padding)


def check_rows(indices: Any, batch: Tensor) -> Tensor:
    """`reorder`'s argument, as a tensor on the device of the batch."""
    rows = torch.tensor(indices) if isinstance(indices, (list, tuple, range)) else indices
    if not isinstance(rows, Tensor) or rows.dtype not in (torch.int32, torch.int64) or rows.ndim != 1:
        raise TypeError(f"indices must be a list or a 1-D tensor of integers, got {indices!r:.80}")
    count = len(batch) if batch.ndim > 2 else 0
    if rows.is_cpu and ((rows < 0) | (rows >= count)).any():
        raise ValueError(f"indices must pick among the cache's {count} rows, got {rows.tolist()!r:.80}")
    return rows.to(batch.device)


def _layout(*tensors: Tensor) -> list[tuple[Any, ...]]:
    return [(*x.shape[:-2], x.shape[-1], x.dtype, x.device) for x in tensors]
